"""How error passes through the determinant, the matrix exponential and their derivatives."""

import math
from collections.abc import Sequence
from functools import reduce

import numpy as np

from gradoracle._graph import matrices
from gradoracle._graph.matrices import largest, transpose
from gradoracle._graph.types import Array, Namespace
from gradoracle._rounding.elementwise import _near_pole
from gradoracle._rounding.interpreter import StepContext, rule
from gradoracle._rounding.linalg.backward_error import (
    all_zero,
    noise,
    norm,
    result,
    rms,
    shared,
    unit,
)
from gradoracle._rounding.tracked import Tracked, quadrature

_PROBES = 4
_STEP = 1e-6
"""The size of a random perturbation: far above float64's rounding, yet in the linear range."""


def _any_zero(xp: Namespace, directions: Sequence[Tracked]) -> Array | None:
    zeros = [zero for t in directions if (zero := all_zero(xp, t)) is not None]
    return reduce(xp.logical_or, zeros) if zeros else None


def _minors(xp: Namespace, u: Array, s: Array, v: Array, order: int) -> Array:
    """The size of a derivative of the cofactors along `order − 1` random directions of size 1.

    Each of its terms multiplies all but `order` singular values. The largest ones dominate.
    """
    n = s.shape[-1]
    if order > n:
        return xp.zeros_like(s[..., :1])
    weights = xp.where(s > s[..., n - order, None], s[..., n - order, None] / s, 1.0)
    count = xp.sum(weights**2, -1, keepdims=True)
    terms = math.prod(count - j for j in range(order))
    spread = norm(xp, u * weights, -1) * transpose(norm(xp, v * weights, -1)) / count
    return xp.prod(s[..., : n - order], -1, keepdims=True) * xp.sqrt(terms) * spread


def _normwise(
    ctx: StepContext, a: Tracked, y: Array, directions: Sequence[Tracked], order: int
) -> Array:
    """σ of y, the derivative of det(a) of some order, from a normwise backward error."""
    xp, n, own = ctx.xp, a.value.shape[-1], unit(ctx, a.value, 2.0)
    u, s, v = matrices.decompose(xp, a.value, hermitian=False)
    s = s[..., None, :]
    error = largest(xp, noise(xp, a, own * largest(xp, a.value)))
    sizes = [largest(xp, noise(xp, t, t.value)) for t in directions]
    moved = error * _minors(xp, u, s + error, v, order + 1)
    if not order:
        return quadrature(xp, norm(xp, moved), y * n * shared(xp, a), y * own * math.sqrt(n))
    relative = sum(
        xp.where(size > 0, largest(xp, noise(xp, t)) / size, 0.0) + own
        for t, size in zip(directions, sizes)
    )
    sigma = quadrature(xp, moved, (own + relative) * _minors(xp, u, s + error, v, order))
    if order > 1 and not ctx.strict:
        # Derivatives of det(a) · a⁻¹ cancel among powers of the least singular value. Where that
        # value is itself rounding noise, that formula fails, and does not widen the bound.
        least = s[..., -1:]
        weights = least / s
        spread = norm(xp, u * weights, -1) * transpose(norm(xp, v * weights, -1))
        spread = xp.maximum(spread, rms(xp, spread))
        term = xp.prod(s[..., :-1], -1, keepdims=True) * spread * math.factorial(order)
        term = term * (norm(xp, weights) / least) ** (order - 1)
        sigma = quadrature(xp, sigma, xp.where(least > error, own * term, 0.0))
    kept = norm(xp, error / (s + error)[..., : max(n - order, 0)])
    size = xp.maximum(abs(y), rms(xp, y))
    return quadrature(xp, sigma * math.prod(sizes), size * (kept + relative + n * shared(xp, a)))


def _determinant_error(ctx: StepContext, a: Tracked, y: Array, order: int) -> Array:
    """Return σ of det(a) or its gradient, for a kernel that copes with badly scaled rows."""
    xp = ctx.xp
    balanced, whole, each = matrices.balance(xp, a.value)
    scale = each if order else whole
    sigma = None if a.sigma is None else a.sigma * each / whole
    sigma = _normwise(ctx, Tracked(balanced, sigma), y / scale, (), order) * scale
    if ctx.strict:
        return sigma
    # A kernel may add up the logarithms of the pivots.
    logarithm = xp.log(xp.where(whole > 0, whole, 1.0))
    logs = norm(xp, xp.log(xp.where(each > 0, each / whole, 1.0))) / math.sqrt(each.shape[-1])
    own = unit(ctx, a.value) * (abs(logarithm) + logs) * abs(y)
    return quadrature(xp, xp.maximum(sigma, _normwise(ctx, a, y, (), order)), own)


@rule("det", normwise=True)
def _det(ctx: StepContext, a: Tracked) -> Tracked:
    xp = ctx.xp
    balanced, scale, _ = matrices.balance(xp, a.value)
    y = matrices.lapack(xp, "det", balanced)[..., None, None] * scale
    sigma = _determinant_error(ctx, a, y, 0)[..., 0, 0] if ctx.track_error else None
    return result(ctx, y[..., 0, 0], sigma)


@rule("cofactors", normwise=True)
def _cofactors(ctx: StepContext, a: Tracked, *directions: Tracked) -> Tracked:
    xp, sigma = ctx.xp, None
    y = matrices.cofactors(xp, a.value, *(t.value for t in directions))
    if ctx.track_error and directions:
        sigma = _normwise(ctx, a, y, directions, len(directions) + 1)
    elif ctx.track_error:
        sigma = _determinant_error(ctx, a, y, 1)
    return result(ctx, y, sigma, zero=_any_zero(xp, directions))


@rule("exponential", normwise=True)
def _exponential(ctx: StepContext, a: Tracked, *directions: Tracked) -> Tracked:
    xp, strict, zero = ctx.xp, ctx.strict, _any_zero(ctx.xp, directions)
    y = matrices.exponential(xp, a.value, *(t.value for t in directions))
    if not ctx.track_error:
        return result(ctx, y, zero=zero)

    own, operands = unit(ctx, a.value, 2.0), (a, *directions)
    errors = [
        noise(xp, x, own * abs(x.value), None if strict else own * rms(xp, x.value))
        for x in operands
    ]
    sizes = [1.0, *(largest(xp, noise(xp, t, t.value)) for t in directions)]
    relative = sum(xp.where(s > 0, largest(xp, e) / s, 0.0) for e, s in zip(errors, sizes))
    step = _STEP / xp.maximum(relative, own)
    signs = np.random.default_rng(0).normal(size=(len(operands), _PROBES, *y.shape[-2:]))
    signs = signs.reshape(*signs.shape[:2], *[1] * (y.ndim - 2), *y.shape[-2:])
    moved = [x.value + sign * error * step for x, sign, error in zip(operands, signs, errors)]
    response = rms(xp, matrices.exponential(xp, *moved) - y, (0,))[0] / step
    # A few perturbations estimate the error of a row or a matrix, but not that of one element.
    lines = xp.minimum(rms(xp, response, (-1,)), rms(xp, response, (-2,)))
    response = xp.maximum(response, lines if strict else rms(xp, response))
    # Each squaring doubles the relative error, and their number grows with the norm.
    doubled = own * (1 + largest(xp, xp.sum(abs(a.value), -2, keepdims=True)))
    if not strict:  # A kernel may exponentiate one block matrix, which holds the directions too.
        doubled = doubled + own * len(directions) * y.shape[-1] / 2
    common = doubled + relative + largest(xp, a.value) * shared(xp, a) * y.shape[-1]
    size = xp.abs(y) if strict else xp.maximum(xp.abs(y), rms(xp, y))
    growth = _near_pole(xp, xp.minimum(largest(xp, errors[0]), 1.0))
    return result(ctx, y, response * growth, common * size, zero=zero)
