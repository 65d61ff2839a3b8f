"""Judge results that were recorded, with no probes and no second set of cotangents."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch

from gradoracle import _oracle
from gradoracle._api import call
from gradoracle._api.inputs import copy_of
from gradoracle._candidate import results
from gradoracle._core.answers import Oracle, Question
from gradoracle._core.arrays import Array
from gradoracle._core.blocks import BLOCK, blocks
from gradoracle._core.case import Case, Part
from gradoracle._core.op import Specialized, Untraceable
from gradoracle._core.report import FAILURES, Report, Verdict
from gradoracle._core.thresholds import ELEMENT_SIGMAS
from gradoracle._diagnosis.window import Window
from gradoracle._driver.check import report_on
from gradoracle._torch import from_torch
from gradoracle._torch.tape import dtype_name
from gradoracle._watch.results import Result
from gradoracle.adapters._torch_settings import Settings

_PICTURE = 48
"""The most rows and columns in the picture of a tensor's errors."""


class Defined(NamedTuple):
    """A PyTorch function, recorded as a definition."""

    call: call.Call
    is_random: bool
    narrowings: list[tuple[str, str]]
    """The narrower arithmetic that it has run with, as in `Adapter.narrowings`."""


class _Halves(Settings):
    """Also notes the 16-bit dtypes that results have."""

    def __init__(self) -> None:
        super().__init__()
        self.dtypes: set[Any] = set()

    def read(self, operator: str, device: str, dtype: Any) -> None:
        super().read(operator, device, dtype)
        self.dtypes.add(dtype)


def define(
    function: Callable[..., Any],
    name: str,
    inputs: Sequence[Any],
    dtypes: Sequence[Any] = (),
    *,
    keeps_stops: bool = True,
    **options: Any,
) -> Defined:
    """Record a function, or raise `Untraceable`. The real run has also had these `dtypes`."""
    settings, found = _Halves(), list[Specialized]()

    def watched(*given: Any) -> Any:
        with settings:
            return function(*given)

    op = replace(from_torch(watched), name=name, _keeps_stops=keeps_stops)
    prepared = call.prepare(op, list(inputs), accept=found.append, on_device=True, **options)
    if problem := found[0].problem or found[0].hidden:
        raise Untraceable(problem)
    narrowings = settings.narrowings()
    met = {*settings.dtypes, *dtypes, *(x.dtype for x in inputs)}
    halves = [dtype_name(dtype) for dtype in (torch.bfloat16, torch.float16) if dtype in met]
    if halves and any(inputs[k].element_size() > 2 for k in prepared.case.wrt):
        # A float32 weight then gets its gradient from 16-bit activations.
        narrowings.append((halves[0], f"it computes with {halves[0]} tensors"))
    return Defined(prepared, found[0].random, narrowings)


class Judged(NamedTuple):
    """A report, with what the page and a fixture need."""

    report: Report
    errors: dict[Part, float]
    """The relative error of each gradient that is more than noise."""
    pictures: dict[Part, list[list[float]]]
    stored: tuple[Case, Any] | None = None

    def add_to(self, result: Result) -> None:
        report = self.report
        parts = [check._part for check in report.checks]
        errors = [self.errors[part] for part in parts if part in self.errors]
        result.error = max([result.error or 0.0, *errors]) or None
        if report.verdict in FAILURES and not result.failed:
            result.stored = self.stored
            result.picture = self.pictures.get(report.findings[0]._part, [])
        elif report.verdict not in FAILURES and not report.ok:
            result.reason = f"the check was {report.verdict}: {'; '.join(report.notes)}"
        result.add(report)


@np.errstate(all="ignore")
def judge(
    defined: Defined,
    names: Sequence[str],
    cotangents: Sequence[Sequence[Any]],
    got: Mapping[Part, Any],
    asking: Callable[[Oracle, Question], Any] = lambda oracle, question: oracle.ask(question),
) -> Judged:
    """Judge some of a definition's parts, given the cotangents for each order. None is zeros.

    Each question goes to the oracle through `asking`.
    """
    case, definition, devices = defined.call

    def array(tensor: Any) -> Array:
        return copy_of(tensor.detach().contiguous(), "a tensor", None, case.device).array

    vectors = tuple(tuple(map(array, entry)) for entry in cotangents)
    case = replace(case, cotangents=vectors, conjugate=True)
    device = _oracle.devices.choose_device(None, devices)
    oracle = _oracle.answer.oracle(definition, case, device, second_set=False)
    ask = partial(asking, oracle)
    observed = results.Results(case, oracle.shapes, "torch", lambda: defined.narrowings)
    arrays = {part: None if y is None else array(y) for part, y in got.items()}
    for part, y in arrays.items():
        observed.add(results.Result(part, y, run=arrays))
    report, summaries, passing = report_on(observed, oracle._replace(ask=ask))
    errors, pictures, failed = {}, {}, {found._part for found in report.findings}
    for own, summary in summaries.items():
        if own.part.order and (piece := summary.window):
            first = piece.block(blocks(piece.value.shape, BLOCK)[0])
            window = Window.of(own.got, replace(summary, window=first))
            resolved = np.linalg.norm(window.nearest) > np.linalg.norm(window.sigma)
            if resolved and window.relative_error < np.inf:
                errors[own.part] = window.relative_error
        if own.part in failed and summary.window:
            pictures[own.part] = _picture(Window.of(own.got, summary))
    report = _named(_imprecise(report) if passing else report, names)
    return Judged(report, errors, pictures, (case, definition))


def _imprecise(report: Report) -> Report:
    """Change every failing verdict to `imprecise`, since narrower arithmetic explains it."""

    def milder(part: Any) -> Any:
        return replace(part, verdict=Verdict.IMPRECISE) if part.verdict in FAILURES else part

    return milder(report._with_parts(milder))


def _named(report: Report, names: Sequence[str]) -> Report:
    """A report in which inputs go by their names, in its notes and findings too."""

    def named(text: str) -> str:
        return re.sub(r"\binput (\d+)", lambda found: names[int(found[1])], text)

    findings = [replace(x, detail=named(x.detail), where=named(x.where)) for x in report.findings]
    report = replace(report, findings=tuple(findings), notes=tuple(map(named, report.notes)))
    return report._with_names(names)


def _picture(window: Window) -> list[list[float]]:
    ratio = (window.ratio / ELEMENT_SIGMAS).clip(max=1e9).reshape(window.got.shape)
    ratio = ratio.reshape(-1, ratio.shape[-1] if ratio.ndim else 1)
    for axis, length in enumerate(ratio.shape):
        ratio = np.maximum.reduceat(ratio, range(0, length, -(-length // _PICTURE)), axis)
    return ratio.astype(float).round(2).tolist()
