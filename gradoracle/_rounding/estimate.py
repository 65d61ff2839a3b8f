"""The rule for a primitive that has none of its own: a normwise error on operands and results."""

import math

from gradoracle._graph.types import Array
from gradoracle._rounding.interpreter import OTHER, StepContext, rule
from gradoracle._rounding.linalg import fourier, functions, spectra, systems  # noqa: F401
from gradoracle._rounding.linalg.backward_error import noise, result, rms
from gradoracle._rounding.tracked import Tracked, is_inexact

_ROUNDINGS = 8.0
"""Noise on the operands, and again on the results, in roundings of the accumulator."""
_ON_MATRICES = {"eig", "eigh", "geqrf", "hessenberg", "householder_product", "lu", "qr", "schur"}
"""Primitives that work on a batch of matrices, each of which has its own scale of error."""
_ON_MATRICES |= {"svd", "tridiagonal"}


def _own(ctx: StepContext, value: Array, batch: int) -> Array:
    """Return a routine's own error: a few roundings of the array's RMS, or of a larger element."""
    xp, axes = ctx.xp, tuple(range(batch, value.ndim))
    magnitude = xp.where(xp.isfinite(value), abs(value), 0.0)
    growth = math.sqrt(math.log2(2 * max(math.prod(value.shape[batch:]), 1)))
    unit = _ROUNDINGS * ctx.accumulator.unit
    return unit * xp.maximum(growth * rms(xp, magnitude, axes), magnitude)


@rule(OTHER)
def estimate(ctx: StepContext, *operands: Tracked) -> list[Tracked]:
    exact = ctx.apply_all(*(x.value for x in operands))
    if not ctx.track_error or not any(map(is_inexact, exact)):
        return [Tracked(y) for y in exact]
    batch = operands[0].value.ndim - 2 if ctx.step.name in _ON_MATRICES else 0
    disturbed = [
        Tracked(x.value, noise(ctx.xp, x, _own(ctx, x.value, batch))) if is_inexact(x.value) else x
        for x in operands
    ]
    responses = ctx.interpreter.responses(ctx, disturbed, exact)
    return [
        result(ctx, y, response, _own(ctx, y, batch)) if is_inexact(y) else Tracked(y)
        for y, response in zip(exact, responses)
    ]
