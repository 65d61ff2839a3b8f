"""Write a few lines of Python that reproduce a failure."""

import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np

from gradoracle._candidate.candidate import Candidate
from gradoracle._candidate.probes import ZERO
from gradoracle._core.arrays import cut, strides_of, to_data
from gradoracle._core.case import Arrays, Case
from gradoracle._core.formats import FLOAT8_DTYPES, widen
from gradoracle._core.report import Cause, Finding
from gradoracle.adapters.base import storage

_MAX_PRINTED = 64
"""Inputs with more elements than this in total are described in a comment, and not printed."""
_POSITIONAL = (Cause.LAYOUT, Cause.REGION, Cause.TRANSPOSED, Cause.SHIFTED, Cause.IN_PLACE)


def _literal(array: np.ndarray) -> str:
    """Source for an array with the same numbers and the same strides."""
    if not array.size:
        return f"np.zeros({array.shape}, {array.dtype.name!r})"
    if array.flags.f_contiguous and not array.flags.c_contiguous:
        return f"{_literal(array.T)}.T"
    if strides := strides_of(array):
        steps = tuple(stride * array.itemsize for stride in strides)
        buffer = _literal(storage(to_data(array, bits=True)).astype(array.dtype))
        return f"np.lib.stride_tricks.as_strided({buffer}, {array.shape}, {steps})"
    items = re.sub(r"(inf|nan)j", r"\1*1j", repr(widen(array).tolist()))
    items = items.replace("inf", "np.inf").replace("nan", "np.nan")
    name = array.dtype.name
    dtype = f"ml_dtypes.{name}" if name in ("bfloat16", *FLOAT8_DTYPES) else repr(name)
    return f"np.array({items}, {dtype})"


def _span(array: np.ndarray) -> int:
    strides = strides_of(array) or ()
    return max(array.size, sum((n - 1) * stride for n, stride in zip(array.shape, strides)) // 4)


def _entry(entry: Arrays) -> str:
    return _literal(entry[0]) if len(entry) == 1 else f"({', '.join(map(_literal, entry))})"


def _shrunk(case: Case, finding: Finding, observer: Callable[[Case], Candidate]) -> Case | None:
    """Return the case of the worst element alone, if the candidate fails on that too."""
    if not case.elementwise or finding.index is None or finding.cause in _POSITIONAL:
        return None
    position = np.ravel_multi_index(finding.index, case.inputs[0].shape) if finding.index else 0
    bounds = [bound for k, error, bound in finding.errors if k == position and not error <= bound]
    if not bounds or finding.probe not in (None, ZERO):
        return None
    place = tuple(slice(k, k + 1) for k in finding.index)
    small = case.map_arrays(lambda array: np.array(cut(array, place)).reshape(1))
    small = replace(small, device=None, strides=())
    part = finding._part
    trials = [small.cotangents[: part.order]]
    if finding.probe:
        zeros = [tuple(map(np.zeros_like, entry)) for entry in trials[0]]
        trials = [(*trials[0][:k], zeros[k], *trials[0][k + 1 :]) for k in range(part.order)]
    try:
        candidate = observer(small)
        results: list[Any] = [candidate.values()[part.output or 0]]
        if part.mode == "forward":
            results = [candidate.forward(small.tangents[: part.order])[part]]
        elif part.order:
            results = [candidate.reverse(cotangents)[part] for cotangents in trials]
        errors = [abs((0 if y is None else widen(y).item()) - finding.expected) for y in results]
    except Exception:  # The kernel may need its own sizes.
        return None
    return None if all(error <= bounds[0] for error in errors) else small


def reproducer(
    case: Case,
    finding: Finding,
    op: str,
    arguments: dict[str, str],
    observer: Callable[[Case], Candidate],
) -> str:
    """Code that calls `compare` again. `op` and `arguments` are the source text for the call.

    `observer` runs the candidate on a smaller case.
    """
    with suppress(Exception):  # The verdict stands, whatever goes wrong here.
        return _code(_shrunk(case, finding, observer) or case, finding, op, arguments)
    return ""


def _code(case: Case, finding: Finding, op: str, arguments: dict[str, str]) -> str:
    order = max(finding.order, 1)
    defaults = tuple(i for i, x in enumerate(case.inputs) if x.dtype.kind not in "biu")
    mixed = finding.cause is Cause.FORWARD_OVER_REVERSE
    options: dict[str, Any] = {
        "order": order if order > 1 else None,
        "mode": "both" if mixed else finding.mode if finding.mode == "forward" else None,
        "params": dict(case.params) or None,
        "wrt": list(case.wrt) if case.wrt != defaults else None,
        "precision": case.claimed.argument,
        "strict": case.strict or None,
        "in_place": case.in_place or None,
        "seed": case.seed,
    }
    texts = {**arguments, **{key: repr(v) for key, v in options.items() if v is not None}}
    printed = not case.device and sum(map(_span, case.inputs)) <= _MAX_PRINTED
    if printed:
        lines = [f"inputs = [{', '.join(map(_literal, case.inputs))}]"]
        lines += [f"inputs[{i}] = inputs[{first}]" for first, *rest in case.aliases for i in rest]
        cotangents = case.cotangents[:order] if finding.order and finding.mode == "reverse" else ()
        if 0 < sum(_span(v) for entry in cotangents for v in entry) <= 2 * _MAX_PRINTED:
            lines.append(f"cotangents = [{', '.join(map(_entry, cotangents))}]")
            texts["cotangents"] = "cotangents"
    else:
        arrays = ", ".join(f"{x.dtype.name}{list(x.shape)}" for x in case.inputs)
        lines = [f"# inputs, and any cotangents, as in the failing call: {arrays}"]
    needed = {"ml_dtypes": "ml_dtypes.", "numpy as np": "np."}
    modules = [module for module, mark in needed.items() if any(mark in line for line in lines)]
    lines.insert(0, f"import {', '.join(['gradoracle', *modules])}")
    call = ", ".join([op, "inputs", *(f"{key}={text}" for key, text in texts.items())])
    return "\n".join([*lines, f"print(gradoracle.compare({call}))"])
