"""Dense matrix computations in NumPy or jax.numpy, which give NaN where they cannot answer."""

import math
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from gradoracle._graph.types import Array, Namespace

_MOST_SQUARINGS = 60


def transpose(a: Array) -> Array:
    """aᵀ."""
    return a.swapaxes(-1, -2)


def adjoint(a: Array) -> Array:
    """aᴴ."""
    return transpose(a).conj()


def largest(xp: Namespace, a: Array) -> Array:
    """The largest magnitude in each matrix, in a shape that broadcasts against it."""
    return xp.max(abs(a), (-2, -1), keepdims=True, initial=0.0)


def lapack(xp: Namespace, name: str, a: Array, *operands: Array, **options: Any) -> Any:
    """A function of `xp.linalg`. One bad matrix neither raises nor spoils the rest of its batch."""
    finite = xp.isfinite(a).all((-2, -1))
    a = xp.where(finite[..., None, None], a, xp.eye(*a.shape[-2:]))
    try:
        result = getattr(xp.linalg, name)(a, *operands, **options)
    except np.linalg.LinAlgError:
        result = jax.tree.map(np.asarray, getattr(jnp.linalg, name)(a, *operands, **options))

    def nan_if_not_finite(y: Array) -> Array:
        return xp.where(xp.reshape(finite, finite.shape + (1,) * (y.ndim - finite.ndim)), y, np.nan)

    return jax.tree.map(nan_if_not_finite, result)


def decompose(xp: Namespace, a: Array, hermitian: bool) -> tuple[Array, Array, Array]:
    """U, s and V with a = U diag(s) Vᴴ. A Hermitian matrix is read from its lower triangle."""
    if hermitian:
        lower = xp.tril(a, -1)
        w, v = lapack(xp, "eigh", lower + adjoint(lower) + xp.triu(xp.tril(a.real)))
        return v, w, v
    u, s, vh = lapack(xp, "svd", a, full_matrices=False)
    return u, s, adjoint(vh)


def rayleigh(xp: Namespace, a: Array, t: Array, hermitian: bool) -> Array:
    """Re diag(Uᴴ t V): the derivative along t of the eigenvalues or singular values of a."""
    u, _, v = decompose(xp, a, hermitian)
    return xp.sum(u.conj() * (t @ v), -2).real


def recompose(xp: Namespace, a: Array, g: Array, hermitian: bool) -> Array:
    """U diag(g) Vᴴ: the matrix a, with g in place of its eigenvalues or singular values."""
    u, _, v = decompose(xp, a, hermitian)
    return u * g[..., None, :] @ adjoint(v)


# A mixed derivative along t₁ … tₖ is one coefficient of f(a + Σ εᵢ tᵢ), where εᵢ² = 0. Such a
# polynomial is an array whose first axis has an entry for each subset of the εᵢ, read as bits.


@cache
def _disjoint_pairs(count: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    left, right = np.nonzero(np.arange(count)[:, None] & np.arange(count) == 0)
    return left, right, (np.arange(count)[:, None] == left | right).astype(float)


def _times(xp: Namespace, x: Array, y: Array) -> Array:
    left, right, gather = _disjoint_pairs(len(x))
    return xp.tensordot(gather, x[left] @ y[right], 1)


def _polynomial(xp: Namespace, constant: Array, slopes: Sequence[Array]) -> Array:
    terms = {0: constant, **{1 << i: t for i, t in enumerate(slopes)}}
    zero = xp.zeros_like(constant)
    return xp.stack([terms.get(subset, zero) for subset in range(1 << len(slopes))])


def _repeat(xp: Namespace, count: Any, advance: Callable[[Any, Any], Any], state: Any) -> Any:
    if xp is not np:
        return lax.fori_loop(0, count, advance, state)
    for turn in range(count):
        state = advance(turn, state)
    return state


def exponential(xp: Namespace, a: Array, *directions: Array) -> Array:
    """The derivative of exp(a) along each direction in turn, transposed: the gradient of its trace.

    Scaling and squaring, with a Taylor series that is long enough for that derivative.
    """
    norm = largest(xp, xp.sum(abs(a), -2, keepdims=True))
    halvings = xp.clip(xp.frexp(norm)[1] + 1, 0, None)
    halvings = xp.where(halvings > _MOST_SQUARINGS, -1, halvings)
    x = _polynomial(xp, a, directions) * xp.where(
        halvings < 0, np.nan, 0.5 ** halvings.astype(float)
    )
    one = _polynomial(
        xp, xp.zeros_like(a) + xp.eye(a.shape[-1]), [xp.zeros_like(a)] * len(directions)
    )
    degree = 15 + len(directions)
    y = _repeat(xp, degree, lambda j, y: one + _times(xp, x, y) / (degree - j), one)
    turns = xp.max(halvings, initial=0)
    y = _repeat(xp, turns, lambda j, y: xp.where(j < halvings, _times(xp, y, y), y), y)
    return transpose(y[-1])


def balance(xp: Namespace, a: Array) -> tuple[Array, Array, Array]:
    """a with its rows, then its columns, scaled to size 1; and the powers of two that undo it."""
    rows = xp.frexp(xp.max(abs(a), -1, keepdims=True, initial=0.0))[1].clip(-1000, 1000)
    a = a * 0.5 ** rows.astype(float)
    columns = xp.frexp(xp.max(abs(a), -2, keepdims=True, initial=0.0))[1].clip(-1000, 1000)
    a = a * 0.5 ** columns.astype(float)
    whole = xp.sum(rows, -2, keepdims=True) + xp.sum(columns, -1, keepdims=True)
    return a, 2.0 ** whole.astype(float), 2.0 ** (whole - rows - columns).astype(float)


def determinant(xp: Namespace, a: Array) -> Array:
    """det(a), however badly its rows and columns are scaled."""
    balanced, scale, _ = balance(xp, a)
    return lapack(xp, "det", balanced) * scale[..., 0, 0]


def cofactors(xp: Namespace, a: Array, *directions: Array) -> Array:
    """The gradient of det(a), differentiated along each direction in turn, at any rank."""
    if directions:
        return _cofactors(xp, a, directions)
    balanced, _, scale = balance(xp, a)
    return _cofactors(xp, balanced, ()) * scale


def _cofactors(xp: Namespace, a: Array, directions: Sequence[Array]) -> Array:
    """Derivatives of det(a) · a⁻¹ in the basis of the singular vectors.

    That formula cancels if one of the `order` least singular values is much below the others.
    The result is a polynomial of degree `order` in a shift of those values, so it equals its mean
    over `order + 1` shifts on a circle, and the circle is wide enough that nothing cancels.
    """
    n, order = a.shape[-1], len(directions) + 1
    if order > n:
        return xp.zeros_like(a)
    u, s, v = decompose(xp, a, hermitian=False)
    # LAPACK's factors miss a by up to a hundred roundings. These rows of Vᴴ make up for it.
    significant = s[..., None] > 1e-8 * s[..., :1, None]
    rows = xp.where(
        significant, adjoint(u) @ a / xp.where(significant, s[..., None], 1), adjoint(v)
    )
    v = lapack(xp, "inv", rows)
    least, radius = np.arange(n) >= n - order, s[..., n - order, None]
    circle = 2 * np.exp(2j * np.pi * np.arange(order + 1) / (order + 1))
    shifted = s / xp.where(radius > 0, radius, 1) + circle.reshape(-1, *[1] * s.ndim)
    inverse = xp.where(least, 1 / shifted, radius / xp.where(s > 0, s, 1))
    zero = xp.zeros((*inverse.shape, n), complex)
    x = _polynomial(xp, zero, [-inverse[..., None] * (adjoint(u) @ t @ v) for t in directions])
    power = series = _polynomial(xp, zero + xp.eye(n), [zero] * len(directions))
    term = determinant = power[..., :1, :1]
    logarithm = xp.zeros_like(term)
    for j in range(1, order):
        power = _times(xp, power, x)
        series = series + power
        logarithm = logarithm - xp.trace(power, axis1=-2, axis2=-1)[..., None, None] / j
    for j in range(1, order):
        term = _times(xp, term, logarithm)
        determinant = determinant + term / math.factorial(j)
    weight = xp.prod(xp.where(least, shifted, s), -1)[..., None, None]
    inner = xp.mean(xp.sum(determinant[::-1] * series, 0) * inverse[..., None, :] * weight, 0)
    phase = lapack(xp, "det", u @ rows)[..., None, None]
    result = transpose(phase * (v @ inner @ adjoint(u)))
    return result if a.dtype.kind == "c" else result.real
