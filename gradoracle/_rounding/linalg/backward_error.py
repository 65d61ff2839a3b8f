"""Helpers for backward error: a good routine is exact for a slightly different matrix."""

import math
from functools import reduce
from operator import matmul

import numpy as np

from gradoracle._graph.types import Array, Namespace
from gradoracle._rounding.arithmetic import larger
from gradoracle._rounding.interpreter import StepContext
from gradoracle._rounding.tracked import Error, Tracked, magnitude, quadrature, root_sum_square

MATRIX = (-2, -1)


def unit(ctx: StepContext, a: Array, roundings: float = 1.0) -> float:
    """Return the relative error of a routine on the matrix `a`. It grows slowly with the size."""
    growth = math.sqrt(math.log2(2 * max(*a.shape[-2:], 1)) * (2 if a.dtype.kind == "c" else 1))
    return larger(roundings * growth * ctx.accumulator.unit, ctx.format.unit)


def norm(xp: Namespace, x: Array, axes: int | tuple[int, ...] = MATRIX) -> Array:
    """√Σ |x|² along some axes, which are kept."""
    return root_sum_square(xp, lambda terms: xp.sum(terms, axes, keepdims=True), magnitude(x))


def rms(xp: Namespace, x: Array, axes: tuple[int, ...] = MATRIX) -> Array:
    """The root mean square along some axes, which are kept."""
    return norm(xp, x, axes) / math.sqrt(max(math.prod(x.shape[axis] for axis in axes), 1))


def through(xp: Namespace, *factors: Array) -> Array:
    """Estimate the size of a matrix product, one of whose factors is an error with random signs."""
    return root_sum_square(xp, lambda *terms: reduce(matmul, terms), *map(magnitude, factors))


def noise(xp: Namespace, x: Tracked, *own: Error) -> Array:
    """Combine an operand's σ with a routine's own errors, in the operand's shape."""
    sigma = quadrature(xp, x.sigma, *own)
    return xp.broadcast_to(0.0 if sigma is None else sigma, x.value.shape)


def shared(xp: Namespace, x: Tracked, axes: int | tuple[int, ...] = MATRIX) -> Array:
    """The relative error that all elements may have in common, such as that of a scale."""
    error = norm(xp, noise(xp, x), axes)
    return xp.where(error > 0, error / xp.maximum(norm(xp, x.value, axes), error), 0.0)


def all_zero(xp: Namespace, x: Tracked, axes: int | tuple[int, ...] = MATRIX) -> Array | None:
    """Where an operand is a structural zero along whole axes, which are kept."""
    if x.zero is None:
        return None
    return xp.all(xp.broadcast_to(x.zero, x.value.shape), axes, keepdims=True)


def result(ctx: StepContext, y: Array, *errors: Error, zero: Array | None = None) -> Tracked:
    """Make a routine's result from its errors. An error that came out as NaN becomes infinite."""
    xp = ctx.xp
    zero = None if zero is None else xp.broadcast_to(zero, y.shape)
    if not ctx.track_error:
        return ctx.rounded(y, zero=zero)
    ctx.interpreter.estimated = True
    sigma = quadrature(xp, *errors)
    return ctx.rounded(y, xp.where(xp.isnan(sigma), np.inf, sigma), zero=zero)
