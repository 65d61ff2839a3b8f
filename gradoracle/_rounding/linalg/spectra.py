"""How error passes through eigenvalues, singular values and their vectors."""

import math
from typing import Any, NamedTuple

import numpy as np

from gradoracle._graph import matrices
from gradoracle._graph.matrices import adjoint, largest, transpose
from gradoracle._graph.types import Array, Namespace
from gradoracle._rounding.interpreter import OTHER, RULES, StepContext, rule
from gradoracle._rounding.linalg.backward_error import (
    all_zero,
    noise,
    norm,
    result,
    shared,
    through,
    unit,
)
from gradoracle._rounding.tracked import Tracked, quadrature

_ROUNDINGS = 3.0
_SVD_DEFLATION = 6.0
"""In float64, LAPACK's SVD neglects off-diagonal entries of up to a hundred roundings."""


class _Spectrum(NamedTuple):
    """A decomposition, and the angles by which rounding can turn its vectors."""

    u: Any
    s: Any
    v: Any
    sigma: Any
    """σ of s, as a row."""
    own: float
    """How far the vectors are from orthonormal."""
    together: Any
    """For each pair of close values, the angle by which U and V rotate together."""
    against: Any
    """For each pair of small singular values, the angle by which U and V rotate oppositely."""
    outside: Any
    """For each singular value, the angle by which its longer vector leaves the range of a."""


def _angle(xp: Namespace, error: Array, gap: Array) -> Array:
    """error / gap, which grows quickly to a full turn as the gap closes."""
    return xp.where(gap > 4 * error, error / (gap - 3 * error), 1.0)


def _spectrum(ctx: StepContext, a: Tracked, hermitian: bool) -> _Spectrum:
    xp, (m, n) = ctx.xp, a.value.shape[-2:]
    u, s, v = matrices.decompose(xp, a.value, hermitian)
    row, column, eye = s[..., None, :], s[..., None], np.eye(min(m, n), dtype=bool)
    own = unit(ctx, a.value, _ROUNDINGS)
    inherited = through(xp, adjoint(u), noise(xp, a), v)
    error = quadrature(xp, inherited, transpose(inherited), own * largest(xp, row))
    sigma = quadrature(xp, xp.diagonal(error, 0, -2, -1)[..., None, :], shared(xp, a) * row)
    if not hermitian and ctx.interpreter.arithmetic.is_float64:
        error = quadrature(xp, error, _SVD_DEFLATION * own * xp.maximum(row, column))
    gap = xp.abs(row - column)
    together = xp.where(eye, 0.0, _angle(xp, error, gap))
    # A value within rounding error of its neighbour takes on the neighbour's error too.
    sigma = xp.maximum(sigma, xp.max(together * error, -2, keepdims=True))
    against, outside = xp.zeros_like(together), xp.zeros_like(row)
    if not hermitian:
        against = _angle(xp, error, row + column)
        against = xp.where(eye & (a.value.dtype.kind != "c"), against**2, against)
    if m != n:
        spill = xp.maximum(xp.max(error, -2, keepdims=True), largest(xp, noise(xp, a)))
        outside = _angle(xp, spill, row)
    return _Spectrum(u, s, v, sigma, own, together, against, outside)


def _vectors(ctx: StepContext, found: _Spectrum, vectors: Array) -> Tracked:
    xp, length = ctx.xp, vectors.shape[-2]
    turned = through(xp, vectors, quadrature(xp, found.together, found.against))
    # A turn by θ also shortens a vector's own component, by θ² / 2.
    shortened = abs(vectors) * (found.own + xp.minimum(norm(xp, found.together, -2), 1.0) ** 2)
    outside = found.outside if length > vectors.shape[-1] else None
    return result(ctx, vectors, turned, shortened, outside, found.own / 2)


def _adjoint(x: Tracked) -> Tracked:
    return Tracked(adjoint(x.value), None if x.sigma is None else transpose(x.sigma))


@rule("eigh", normwise=True)
def _eigh(ctx: StepContext, a: Tracked) -> Tracked | list[Tracked]:
    params = ctx.step.params
    if not a.value.size or not params["lower"] or ctx.step.types[0].shape != a.value.shape:
        return RULES[OTHER](ctx, a)
    if not ctx.track_error:
        return [result(ctx, y) for y in matrices.decompose(ctx.xp, a.value, True)[:2]]
    found = _spectrum(ctx, a, hermitian=True)
    return [_vectors(ctx, found, found.v), result(ctx, found.s, found.sigma[..., 0, :])]


@rule("svd", normwise=True)
def _svd(ctx: StepContext, a: Tracked) -> Tracked | list[Tracked]:
    (m, n), shapes = a.value.shape[-2:], [t.shape for t in ctx.step.types]
    reduced = [(m, min(m, n)), (min(m, n), n)] * ctx.step.params["compute_uv"]
    if not a.value.size or shapes[0][-1] != min(m, n) or [x[-2:] for x in shapes[1:]] != reduced:
        return RULES[OTHER](ctx, a)
    if ctx.track_error:
        found = _spectrum(ctx, a, hermitian=False)
        s = result(ctx, found.s, found.sigma[..., 0, :])
        u, v = _vectors(ctx, found, found.u), _vectors(ctx, found, found.v)
    else:
        u, s, v = (result(ctx, y) for y in matrices.decompose(ctx.xp, a.value, False))
    return [s, u, _adjoint(v)][: len(shapes)]


@rule("rayleigh", normwise=True)
def _rayleigh(ctx: StepContext, a: Tracked, t: Tracked) -> Tracked:
    xp, hermitian = ctx.xp, ctx.step.params["hermitian"]
    y, zero = matrices.rayleigh(xp, a.value, t.value, hermitian), all_zero(xp, t)
    zero = None if zero is None else zero[..., 0]
    if not ctx.track_error:
        return result(ctx, y, zero=zero)
    found = _spectrum(ctx, a, hermitian)
    inner = adjoint(found.u) @ t.value @ found.v
    pairs = quadrature(
        xp,
        (found.together + found.against) * (abs(inner) + abs(transpose(inner))),
        found.together**2 * (y[..., None] - y[..., None, :]),
    )
    inherited = through(xp, adjoint(found.u), noise(xp, t), found.v)
    sigma = quadrature(
        xp,
        norm(xp, pairs, -2),
        xp.diagonal(inherited, 0, -2, -1)[..., None, :],
        (found.outside + found.own) * norm(xp, t.value) / math.sqrt(y.shape[-1]),
        (found.own + shared(xp, t)) * y[..., None, :],
    )
    return result(ctx, y, sigma[..., 0, :], zero=zero)


@rule("recompose", normwise=True)
def _recompose(ctx: StepContext, a: Tracked, g: Tracked) -> Tracked:
    xp, hermitian = ctx.xp, ctx.step.params["hermitian"]
    y, zero = matrices.recompose(xp, a.value, g.value, hermitian), all_zero(xp, g, -1)
    zero = None if zero is None else zero[..., None]
    if not ctx.track_error:
        return result(ctx, y, zero=zero)
    found, row, spread = _spectrum(ctx, a, hermitian), g.value[..., None, :], noise(xp, g)
    spread = spread[..., None, :]
    apart = quadrature(xp, row - transpose(row), spread, transpose(spread))
    mixed = found.together * apart
    against = found.against * (abs(row) + abs(transpose(row)))
    own = quadrature(xp, spread, 2 * found.own * row, norm(xp, found.together * mixed, -2))
    inner = quadrature(xp, mixed, against, own * np.eye(row.shape[-1]))
    inside = through(xp, found.u, inner, adjoint(found.v))
    # Vectors that are not quite orthonormal, or that leave the range, affect every element.
    stray = (found.outside + found.own / 2) * row
    rows, columns = norm(xp, found.u * stray, -1), norm(xp, found.v * stray, -1)
    scaled = shared(xp, g, -1)[..., None] * xp.abs(y)
    return result(ctx, y, inside, rows, transpose(columns), scaled, zero=zero)
