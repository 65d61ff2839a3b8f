"""The error of linear algebra, of a Fourier transform, and of any primitive without a rule.

A good routine gives the exact result for slightly different operands, whose difference is called
its backward error. So the routine is run on operands that are disturbed by that much. Only the
size of the effect is kept, since a kernel built on other factorisations has other correlations.
"""

import math
from functools import reduce

import numpy as np

from gradoracle._core.formats import is_floating
from gradoracle._core.thresholds import DIRECT_ROUNDINGS, ROUTINE_ROUNDINGS
from gradoracle._graph.matrices import lapack
from gradoracle._graph.program import Program
from gradoracle._graph.types import Array, Namespace
from gradoracle._rounding.arithmetic import larger
from gradoracle._rounding.interpreter import CONTROL, OTHER, RULES, StepContext, rule
from gradoracle._rounding.tracked import (
    Error,
    Tracked,
    is_inexact,
    magnitude,
    quadrature,
    root_sum_square,
)

_TRIANGULAR = {"cholesky", "triangular_solve"}
"""No scaling of a matrix's rows and columns changes the relative errors of these."""
_ELIMINATIONS = {"cofactors", "det", "exponential", "slogdet", "solve"}
"""Nor of these in a careful library. Another may build them on QR or the SVD."""
_DIRECT = _TRIANGULAR | _ELIMINATIONS - {"exponential"} | {"fft", "geqrf", "lu", "qr"}
"""These take a fixed number of steps, and are more accurate than those that iterate."""
_ON_MATRICES = _DIRECT - {"fft"} | {"eig", "eigh", "exponential", "hessenberg", "rayleigh"}
_ON_MATRICES |= {"householder_product", "recompose", "schur", "svd", "tridiagonal"}
_SOLVES = ("solve", "triangular_solve")
"""These treat each column of the right-hand side alone."""
_LINEAR = {*_SOLVES, "cofactors", "exponential", "rayleigh", "recompose"}
"""These are linear in each operand after the first."""


def is_normwise(name: str) -> bool:
    """Whether a primitive's error is estimated from whole arrays, as in linear algebra."""
    return name not in CONTROL and name not in RULES


def has_normwise_steps(program: Program) -> bool:
    """Whether a program has linear algebra, a Fourier transform, or a step without a rule."""
    bodies = [step.params["body"] for step in program.steps if step.name == "scan"]
    floating = [s.name for s in program.steps if any(map(is_floating, (t.dtype for t in s.types)))]
    return any(map(is_normwise, set(floating) - {"iota"})) or any(map(has_normwise_steps, bodies))


@rule(OTHER)
def estimate(ctx: StepContext, *operands: Tracked) -> list[Tracked]:
    xp, name, first = ctx.xp, ctx.step.name, operands[0].value
    exact = ctx.apply_all(*(x.value for x in operands))
    rank = 2 if name in _ON_MATRICES else len(ctx.step.params.get("fft_lengths", ()))
    batch = first.ndim - rank if rank else 0  # Each matrix or signal has its own scale of error.
    zeros = [_zero(ctx, operands, y, batch) for y in exact]
    if not ctx.track_error or not any(map(is_inexact, exact)):
        return [ctx.settled(Tracked(y, zero=zero)) for y, zero in zip(exact, zeros)]
    length = max(first.shape[batch:]) if rank else first.size
    roundings = DIRECT_ROUNDINGS if name in _DIRECT else ROUTINE_ROUNDINGS
    roundings *= math.log2(2 + length) ** 0.5
    unit = larger(roundings * ctx.accumulator.unit, ctx.format.unit)
    is_scaled = name in _TRIANGULAR or (name in _ELIMINATIONS and ctx.strict)

    def size(x: Array) -> Array:
        """What each element's error is a few roundings of: itself, or else the array's size."""
        own = xp.where(xp.isfinite(x), abs(x), 0.0)
        typical = _rms(xp, own, tuple(range(batch, x.ndim)))
        if is_scaled and x.ndim > batch + 1:
            columns = xp.where(typical > 0, _rms(xp, own, (-2,)) / typical, 0.0)
            return xp.maximum(own, _rms(xp, own, (-1,)) * columns)
        # A matrix counts with the length of its typical row, and its eigenvalues with theirs.
        is_matrix = name in _ON_MATRICES and x.ndim > batch
        return xp.maximum(own, typical * length**0.5 if is_matrix else typical)

    def disturbed(k: int, x: Tracked) -> Tracked:
        if not is_inexact(x.value):
            return x
        error = unit * (abs(x.value) if k and name in _SOLVES else size(x.value))
        return Tracked(x.value, quadrature(xp, x.sigma, error), x.runs)

    def result(y: Array, response: Error, zero: Array | None) -> Tracked:
        error = unit * (abs(y) if name in (*_SOLVES, "slogdet") else size(y))
        if name in ("cofactors", "det") and not ctx.strict:
            error = error * _room_for_determinants(xp, first, y, len(operands) - 1, unit)
        if name == "fft":  # A pure tone's errors are periodic, and gather at a few frequencies.
            peak = xp.max(abs(y), tuple(range(batch, y.ndim)), keepdims=True, initial=0.0)
            error = xp.maximum(error, ctx.accumulator.unit * peak / 2)
        sigma = quadrature(xp, response, error)
        return ctx.rounded(y, xp.where(xp.isnan(sigma), np.inf, sigma), zero=zero)

    responses = ctx.interpreter.responses(ctx, [disturbed(*x) for x in enumerate(operands)], exact)
    return [
        result(y, response, zero) if is_inexact(y) else Tracked(y)
        for y, response, zero in zip(exact, responses, zeros)
    ]


def _rms(xp: Namespace, x: Array, axes: tuple[int, ...]) -> Array:
    count = max(math.prod(x.shape[axis] for axis in axes), 1)
    return root_sum_square(xp, lambda terms: xp.sum(terms, axes, keepdims=True), x) / count**0.5


def _room_for_determinants(
    xp: Namespace, a: Array, y: Array, directions: int, unit: float
) -> Array:
    """JAX adds up the logarithms of the pivots, and PyTorch differentiates det(a) · a⁻¹.

    That loses a factor of the condition number in each derivative. Where it loses every
    digit, it is a fault.
    """
    inverse = abs(lapack(xp, "inv", a))
    condition = _rms(xp, magnitude(a), (-2, -1)) * _rms(xp, inverse, (-2, -1)) * a.shape[-1]
    growth = xp.where(condition * unit < 1, condition, 1.0) ** max(directions, 1)
    growth = growth if y.ndim == a.ndim else 1.0
    return growth * xp.where(y == 0, 1.0, xp.hypot(1.0, xp.log(abs(y)) / 2))


def _zero(ctx: StepContext, operands: tuple[Tracked, ...], y: Array, batch: int) -> Array | None:
    """Where a result is a structural zero, because all of an operand that it is linear in is."""
    xp, name = ctx.xp, ctx.step.name
    linear = operands[1:] if name in _LINEAR else operands if name == "fft" else ()
    masks = [xp.broadcast_to(x.zero, x.value.shape) for x in linear if x.zero is not None]
    if not masks:
        return None
    whole = reduce(xp.logical_or, (xp.all(m, tuple(range(batch, m.ndim))) for m in masks))
    return xp.broadcast_to(xp.expand_dims(whole, tuple(range(batch, y.ndim))), y.shape)
