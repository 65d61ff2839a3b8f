"""Hand a caller's candidate to the driver. Fixtures are checked here, so it needs no JAX."""

import inspect
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from gradoracle._candidate.candidate import Candidate
from gradoracle._candidate.frameworks import choose
from gradoracle._core.answers import Oracle, Target
from gradoracle._core.arrays import Array
from gradoracle._core.case import Case
from gradoracle._core.report import Report
from gradoracle._diagnosis.reproduce import reproducer
from gradoracle._driver.check import check
from gradoracle._judge.integers import Integers
from gradoracle.adapters import canonical_forms
from gradoracle.adapters._load import adapter_source
from gradoracle.adapters.base import Adapter


def adapter_for(candidate: Any, framework: Any, inputs: list[Any], device: str | None) -> Adapter:
    """Check the `candidate` argument, and choose the adapter that runs it."""
    if isinstance(candidate, str) and ":" not in candidate:
        forms = "'module:function' or 'file.py:function'"
        raise ValueError(
            f"candidate must be a function, or text such as {forms}, not {candidate!r}"
        )
    if isinstance(candidate, tuple):
        framework = framework or "numpy"
    elif candidate is not None and not callable(candidate) and not isinstance(candidate, str):
        raise TypeError(f"candidate must be a function, not {candidate!r}")
    return choose(framework, inputs, device)


def try_candidate(
    case: Case,
    oracle: Oracle,
    adapter: Adapter,
    candidate: Any,
    devices: Sequence[str | None] = (),
    source: str | None = None,
    integers: Integers | None = None,
) -> Report:
    """Run a candidate, judge it against the oracle's answers, and add a reproducer if it fails.

    `source` is the operator's name in the reproducer. It is None for a catalogue operator.
    `integers` gives the targets of the integer and boolean outputs.
    """
    kernel = candidate
    if source is None and callable(candidate) and adapter.name in ("jax", "torch"):
        kernel = canonical_forms.WRAPPERS.get(case.op, lambda kernel: kernel)(candidate)
    observer = partial(Candidate, adapter, candidate=kernel, devices=devices)
    report = check(observer(case), oracle, integers)
    notes = adapter.notes()
    if candidate is None and case.op in adapter.compositions:
        composed = "this checked gradoracle's own composition of its other operators"
        notes = [*notes, f"{adapter.name} has no {case.op} operator, so {composed}"]
    report = report._with_notes(*notes)
    if not report.findings:
        return report
    device = adapter.device or next((d for d in devices if d not in (None, "cpu", "cpu:0")), None)
    framework = repr(adapter) if adapter.python else adapter_source(adapter.name, None, device)
    arguments = {"framework": framework}
    if candidate is not None:
        arguments["candidate"] = source_name(candidate, "my_kernel")
    first = min(report.findings, key=lambda found: found.verdict is not report.verdict)
    code = reproducer(case, first, source or repr(case.op), arguments, observer)
    return replace(report, reproducer=code)


def integers_by_running(
    case: Case, function: Any, devices: Sequence[str | None], _: Sequence[Array]
) -> list[Target]:
    """The integer outputs of a PyTorch definition whose recording lacks them.

    Its ties are then unknown, so another answer is neither right nor wrong.
    """
    definition = Candidate(choose("torch", [], None), case, function, devices)
    definition.values()
    return [Target(y, None, low=-np.inf, high=np.inf) for y in definition.integers]


def source_name(function: Any, fallback: str) -> str:
    """Guess the name that the caller's code has for a function, for use in a reproducer."""
    if isinstance(function, str):
        return repr(function)
    if isinstance(function, tuple):
        return f"({', '.join(source_name(member, fallback) for member in function)})"
    function = inspect.unwrap(function)
    name, owner = getattr(function, "__name__", ""), getattr(function, "__self__", None)
    if not name.isidentifier():
        return fallback
    return f"{owner.__name__}.{name}" if isinstance(owner, type) else name
