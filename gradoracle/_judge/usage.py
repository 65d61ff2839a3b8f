"""What a correct kernel may do under a probe, and what the report says about how it behaves."""

from dataclasses import replace

import numpy as np

from gradoracle._candidate.observe import Observer
from gradoracle._candidate.plan import has_float16_range
from gradoracle._candidate.probes import Probe
from gradoracle._candidate.uses import Way
from gradoracle._core.answers import Expected, Target
from gradoracle._core.case import Part
from gradoracle._core.formats import FLOAT32, widen

OVERWRITES = "the candidate overwrites {} without telling its framework"
_OTHER_ROUTE = 4
"""Forward mode over reverse mode multiplies in another order, so its σ is only about the same."""


def allowing(candidate: Observer, probe: Probe, part: Part, expected: Expected) -> Target | None:
    """Return a wider target if a probe's uses can cost a correct kernel accuracy."""
    target, case = expected.targets[part], candidate.case
    if probe.has(Way.MIXED):
        finite = abs(target.value[np.isfinite(target.value)])
        typical = case.format_of(part).unit * (finite.mean() if finite.size else 0.0)
        return replace(target, sigma=_OTHER_ROUTE * (target.sigma + typical))
    if not (scale := probe.has(Way.SCALED)) or not part.order:
        return None
    # Scaling is exact unless something inside leaves float32's range. A sum of products of two of
    # the case's numbers, or of their reciprocals, bounds how far from 1 those inner values lie.
    arrays = [*case.inputs, *probe.cotangents[0]]
    results = [t.value for p, t in expected.targets.items() if p.order < 2]
    reach = max(1.0, *map(_largest, arrays + results), *(_largest(1 / widen(x)) for x in arrays))
    reach, factor = reach * reach * sum(x.size for x in arrays), 2.0 ** int(scale.how)
    if factor < 1:
        return replace(target, sigma=widen(target.sigma) + FLOAT32.floor / factor * reach)
    if reach * factor > FLOAT32.largest or has_float16_range(candidate):
        return replace(target, may_be_nonfinite=np.broadcast_to(True, target.value.shape))
    return None


def _largest(array: np.ndarray) -> float:
    size = abs(widen(array).astype(complex if array.dtype.kind == "c" else float, copy=False))
    return float(np.max(size, initial=0.0, where=np.isfinite(size)))


def overwritten(candidate: Observer) -> str:
    """Name what the plain call wrote into unknown to its framework, or return ""."""
    names = {
        "input": "input {}",
        "cotangent": "the cotangent of output {}",
        "saved": "what it saved",
    }
    written = dict.fromkeys(map(tuple, candidate.written))
    return " and ".join(names[kind].format(k) for kind, k in written if kind in names)


def dtype_notes(candidate: Observer) -> list[str]:
    """Note each output whose dtype is not that of an input, nor its real or complex partner."""
    partners = {"complex64": "float32", "complex128": "float64"}
    given = sorted({x.dtype for x in candidate.job.inputs if x.floating})
    usual = {partners.get(name, name) for name in given}
    usual |= {"float32"} if {"bfloat16", "float16"} <= usual else set()
    return [
        f"output {k} is {dtype}, though the inputs are {' and '.join(given)}"
        for k, (dtype, _) in enumerate(candidate.outputs)
        if partners.get(dtype, dtype) not in usual
    ]
