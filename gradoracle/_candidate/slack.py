"""What a probe may cost a correct kernel in accuracy and in range."""

import math
from typing import Any

from gradoracle._candidate.candidate import Candidate
from gradoracle._candidate.consistency import finite_mean
from gradoracle._candidate.plan import has_float16_range
from gradoracle._candidate.probes import Observed, Probe
from gradoracle._candidate.results import Results, Slack
from gradoracle._candidate.uses import Way
from gradoracle._core import arrays, bits
from gradoracle._core.arrays import Array
from gradoracle._core.case import Part
from gradoracle._core.formats import FLOAT32, FLOAT64, has_format

_OTHER_ROUTE = 4
"""Forward mode over reverse mode, or a sum of two passes, has only about the plain call's σ."""
_LOGARITHMS = 32
"""The backward of logcumsumexp takes the cotangent's logarithm, which is 21 at a scale of 2⁻³⁰.
It then loses that many roundings of float32 or float64."""


def slack(results: Results, probe: Probe, part: Part) -> Slack:
    """How much wider the bound of a part is under a probe."""
    format = results.case.format_of(part)
    if probe.has(Way.MIXED) or probe.has(Way.MASKED):
        got = results.main.get(part)
        typical = 0.0 if got is None else float(arrays.measure(_typical, got))
        return Slack(_OTHER_ROUTE, _OTHER_ROUTE * format.unit * typical)
    if (factor := probe.scale) == 1 or not part.order:
        return Slack()
    underflow = FLOAT32.floor / factor * _reach(results, probe) if factor < 1 else 0.0
    if format is FLOAT64 and factor > 1:
        # The backward of matrix_exp adds the cotangent to numbers near 1, and loses as many digits
        # as the scale has. Nobody scales a float64 loss, so only a clamp or a cast should fail.
        return Slack(factor)
    return Slack(_LOGARITHMS if format.unit <= FLOAT32.unit else 1.0, underflow)


def _typical(xp: Any, array: Array) -> Array:
    return finite_mean(xp, abs(array).astype(float))


def scale_may_explain(results: Results, candidate: Candidate, probe: Probe, got: Observed) -> bool:
    """Whether a probe's scale may have taken a correct kernel out of its dtype's range."""
    gradients = [y for part, y in got.items() if part.order and y is not None]
    if (factor := probe.scale) == 1 or not gradients:
        return False
    sizes = list(map(bits.extent, gradients))
    if factor < 1:
        underflow = FLOAT32.floor / factor * _reach(results, probe)
        return underflow > FLOAT32.unit * min(size.largest for size in sizes)
    if all(size.is_finite for size in sizes):
        return False
    return has_float16_range(candidate) or _reach(results, probe) * factor > FLOAT32.largest


def _reach(results: Results, probe: Probe) -> float:
    """How far from 1 the values inside a kernel may lie, which limits how far they can be scaled.

    They are taken to be sums of products of the case's numbers, or of their reciprocals, with one
    more factor than the order.
    """
    order, vectors = len(probe.cotangents), [v for entry in probe.cotangents for v in entry]
    given = [x for x in (*results.case.inputs, *vectors) if has_format(x.dtype)]
    found = [y for part, y in results.main.items() if part.order <= order and y is not None]
    sizes = [bits.extent(x).largest for x in given + found]
    reach = max(1.0, *sizes, *(1 / bits.extent(x).smallest for x in given))
    return math.prod([reach] * (order + 1)) * sum(x.size for x in given)
