"""How error passes through linear systems, and through the Cholesky and QR factorisations."""

import math

import jax.scipy.linalg
import numpy as np
import scipy.linalg

from gradoracle._graph.matrices import adjoint, lapack, transpose
from gradoracle._graph.types import Array, Namespace
from gradoracle._rounding.elementwise import _near_pole
from gradoracle._rounding.interpreter import OTHER, RULES, StepContext, rule
from gradoracle._rounding.linalg.backward_error import (
    all_zero,
    noise,
    norm,
    result,
    rms,
    shared,
    through,
    unit,
)
from gradoracle._rounding.tracked import Tracked, quadrature


def _eliminated(ctx: StepContext, a: Tracked) -> Array:
    """The backward error of elimination, on a or on its transpose.

    Unless `strict` is set, it also covers the normwise error of a solver built on QR or the SVD.
    """
    xp, value = ctx.xp, a.value
    finite = xp.where(xp.isfinite(value), value, 0.0)

    def envelope(x: Array) -> Array:
        lu = (
            scipy.linalg.lu
            if xp is np
            else xp.vectorize(jax.scipy.linalg.lu, signature="(n,n)->(n,n),(n,n),(n,n)")
        )
        p, lower, upper = lu(x)
        return abs(p) @ through(xp, lower, upper)

    size = xp.maximum(envelope(finite), transpose(envelope(transpose(finite))))
    if not ctx.strict:
        size = xp.maximum(size, rms(xp, value))
    return noise(xp, a, unit(ctx, value, 1.5) * size)


def _solved(ctx: StepContext, x: Array, inverse: Array, error: Array, b: Tracked) -> Array:
    """σ of x = inverse · b, where `error` is that of the matrix."""
    xp = ctx.xp
    # A kernel that multiplies by the inverse gains nothing from terms that cancel in x.
    size = xp.maximum(abs(x), through(xp, inverse, b.value))
    residual = noise(xp, b, through(xp, error, size), unit(ctx, inverse) * abs(b.value))
    return through(xp, inverse, residual) * _near_singular(xp, inverse, error)


def _near_singular(xp: Namespace, inverse: Array, error: Array) -> Array | float:
    return _near_pole(xp, norm(xp, transpose(inverse) * error))


@rule("solve", normwise=True)
def _solve(ctx: StepContext, a: Tracked, b: Tracked) -> Tracked:
    xp, sigma = ctx.xp, None
    x = lapack(xp, "solve", a.value, b.value)
    if ctx.track_error:
        sigma = _solved(ctx, x, lapack(xp, "inv", a.value), _eliminated(ctx, a), b)
    return result(ctx, x, sigma, zero=all_zero(xp, b, -2))


@rule("slogdet", normwise=True)
def _slogdet(ctx: StepContext, a: Tracked) -> Tracked:
    xp, n = ctx.xp, a.value.shape[-1]
    sign, logarithm = lapack(xp, "slogdet", a.value)
    y = xp.stack([sign, logarithm], -1)
    if not ctx.track_error:
        return result(ctx, y)
    moved = norm(xp, transpose(lapack(xp, "inv", a.value)) * _eliminated(ctx, a))
    error = quadrature(xp, moved * _near_pole(xp, moved), n * shared(xp, a))[..., 0, 0]
    # The logarithms of the pivots may be large, and cancel in their sum.
    pivots = [xp.log(xp.max(abs(a.value), axis))[..., None] for axis in (-2, -1)]
    terms = quadrature(xp, *(norm(xp, x)[..., 0, 0] for x in pivots), logarithm, math.sqrt(n))
    own = unit(ctx, a.value)
    if a.value.dtype.kind == "c":
        turned = quadrature(xp, error, own * math.sqrt(n))
    else:
        turned = xp.where(error < 1 / 8, 0.0, 1.0)
    return result(ctx, y, xp.stack([turned, quadrature(xp, error, own * terms)], -1))


def _substitute(xp: Namespace, a: Array, b: Array, lower: bool) -> Array:
    """a⁻¹ b for a triangular a. Elimination swaps no rows of an upper triangle."""
    if lower:
        return _substitute(xp, a[..., ::-1, ::-1], b[..., ::-1, :], False)[..., ::-1, :]
    return lapack(xp, "solve", a, b)


def _invert(xp: Namespace, a: Array, lower: bool) -> Array:
    return _substitute(xp, a, xp.broadcast_to(xp.eye(a.shape[-1], dtype=a.dtype), a.shape), lower)


@rule("triangular_solve", normwise=True)
def _triangular_solve(ctx: StepContext, a: Tracked, b: Tracked) -> Tracked:
    xp, params, sigma = ctx.xp, ctx.step.params, None
    read = np.tri(a.value.shape[-1], k=-params["unit_diagonal"], dtype=bool)
    read = read if params["lower"] else read.T
    flips = params["transpose_a"] == params["left_side"]

    def as_used(x: Array, diagonal: float) -> Array:
        x = xp.where(read, x, diagonal * np.eye(len(read)))
        return transpose(x) if flips else x

    def on_the_left(x: Array) -> Array:
        return x if params["left_side"] else transpose(x)

    matrix = as_used(a.value.conj() if params["conjugate_a"] else a.value, 1.0)
    lower, rhs = params["lower"] != flips, on_the_left(b.value)
    x = _substitute(xp, matrix, rhs, lower)
    if ctx.track_error:
        error = as_used(noise(xp, a, unit(ctx, a.value) * abs(a.value)), 0.0)
        given = Tracked(rhs, on_the_left(noise(xp, b)))
        sigma = on_the_left(_solved(ctx, x, _invert(xp, matrix, lower), error, given))
    zero = all_zero(xp, b, -2 if params["left_side"] else -1)
    return result(ctx, on_the_left(x), sigma, zero=zero)


@rule("cholesky", normwise=True)
def _cholesky(ctx: StepContext, a: Tracked) -> Tracked:
    xp, sigma = ctx.xp, None
    factor = lapack(xp, "cholesky", xp.tril(a.value) + adjoint(xp.tril(a.value, -1)))
    if ctx.track_error:
        error = noise(xp, a, unit(ctx, factor) * through(xp, factor, adjoint(factor)))
        inverse = _invert(xp, factor, lower=True)
        relative = xp.tril(through(xp, inverse, error, adjoint(inverse)))
        pivots = norm(xp, xp.triu(relative))
        sigma = through(xp, factor, relative) * _near_pole(xp, pivots)
    return result(ctx, factor, sigma)


@rule("qr", normwise=True)
def _qr(ctx: StepContext, a: Tracked, *rest: Tracked) -> Tracked | list[Tracked]:
    xp, (m, n), params = ctx.xp, a.value.shape[-2:], ctx.step.params
    if params["pivoting"] or (params["full_matrices"] and m > n) or not a.value.size:
        return RULES[OTHER](ctx, a, *rest)
    q, r = lapack(xp, "qr", a.value)
    if not ctx.track_error:
        return [result(ctx, q), result(ctx, r)]
    own, k = unit(ctx, a.value, 2.0), min(m, n)
    size = rms(xp, a.value, (-2,))
    if not ctx.strict:
        size = xp.maximum(size, rms(xp, a.value))
    error = noise(xp, a, own * size, own * abs(a.value))
    moved = through(xp, error[..., :k], _invert(xp, r[..., :k], lower=False))
    inside = through(xp, adjoint(q), moved)
    turn = xp.tril(inside, 0 if q.dtype.kind == "c" else -1)
    turn = xp.maximum(turn, transpose(turn))
    growth = _near_pole(xp, norm(xp, xp.triu(xp.tril(inside))[..., : k - (m <= n)]))
    of_q = quadrature(xp, through(xp, q, turn), moved if m > n else None) * growth
    of_r = quadrature(xp, through(xp, adjoint(q), error), through(xp, turn, r), own * abs(r))
    return [
        result(ctx, q, of_q, own / math.sqrt(m), own * abs(q)),
        result(ctx, r, xp.triu(of_r * growth)),
    ]
