"""Backward error: a sound routine returns the exact answer for a slightly different matrix."""

import math
from functools import reduce
from operator import matmul
from typing import Any

import numpy as np

from gradoracle._rounding.interpreter import StepContext
from gradoracle._rounding.tracked import Tracked, quadrature, root_sum_square

MATRIX = (-2, -1)


def unit(ctx: StepContext, a: Any, roundings: float = 1.0) -> float:
    """The relative error of a routine on a, whose sums grow with the size of the matrix."""
    growth = math.sqrt(math.log2(2 * max(*a.shape[-2:], 1)) * (2 if a.dtype.kind == "c" else 1))
    return max(roundings * growth * ctx.accumulator.unit, ctx.format.unit)


def norm(xp: Any, x: Any, axes: Any = MATRIX) -> Any:
    """√Σ |x|² along some axes, which are kept."""
    return root_sum_square(xp, lambda terms: xp.sum(terms, axes, keepdims=True), abs(x))


def rms(xp: Any, x: Any, axes: tuple[int, ...] = MATRIX) -> Any:
    """The root mean square along some axes, which are kept."""
    return norm(xp, x, axes) / math.sqrt(max(math.prod(x.shape[axis] for axis in axes), 1))


def through(xp: Any, *factors: Any) -> Any:
    """The size of a matrix product, one of whose factors is an error with random signs."""
    return root_sum_square(xp, lambda *terms: reduce(matmul, terms), *map(abs, factors))


def noise(xp: Any, x: Tracked, *own: Any) -> Any:
    """An operand's σ together with a routine's own errors, in the operand's shape."""
    sigma = quadrature(xp, x.sigma, *own)
    return xp.broadcast_to(0.0 if sigma is None else sigma, x.value.shape)


def shared(xp: Any, x: Tracked, axes: Any = MATRIX) -> Any:
    """The relative error that all elements may have in common, such as that of a scale."""
    error = norm(xp, noise(xp, x), axes)
    return xp.where(error > 0, error / xp.maximum(norm(xp, x.value, axes), error), 0.0)


def all_zero(xp: Any, x: Tracked, axes: Any = MATRIX) -> Any:
    """Where an operand is a structural zero along whole axes, which are kept."""
    if x.zero is None:
        return None
    return xp.all(xp.broadcast_to(x.zero, x.value.shape), axes, keepdims=True)


def result(ctx: StepContext, y: Any, *errors: Any, zero: Any = None) -> Tracked:
    """A routine's result. An error that could not be computed is unbounded."""
    xp = ctx.xp
    zero = None if zero is None else xp.broadcast_to(zero, y.shape)
    if not ctx.track_error:
        return ctx.rounded(y, zero=zero)
    ctx.interpreter.estimated = True
    sigma = quadrature(xp, *errors)
    return ctx.rounded(y, xp.where(xp.isnan(sigma), np.inf, sigma), zero=zero)
