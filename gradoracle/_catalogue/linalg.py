"""Linear algebra. Where a factorisation leaves signs or phases open, the outputs are free of them.

Operators on symmetric or Hermitian matrices read (a + aᴴ) / 2, so that no triangle is preferred.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import jax.scipy.linalg as jsl
import numpy as np
from jax import Array

from gradoracle._core.domains import Reals, Sample
from gradoracle._core.op import define
from gradoracle._graph.matrices import adjoint

_Prepare = Callable[..., list[np.ndarray]]
_UNIT = Reals(-1.0, 1.0)


def _full_rank(a: np.ndarray, *rest: np.ndarray) -> list[np.ndarray]:
    """The same singular vectors, with singular values spread evenly from 2 to 0.7."""
    u, s, vh = np.linalg.svd(a, full_matrices=False)
    return [u * np.linspace(2.0, 0.7, s.shape[-1]) @ vh, *rest]


def _hermitian(low: float, high: float) -> _Prepare:
    def prepare(a: np.ndarray) -> list[np.ndarray]:
        q = np.linalg.qr(a)[0]
        a = q * np.linspace(low, high, a.shape[-1]) @ adjoint(q)
        return [(a + adjoint(a)) / 2]

    return prepare


def _dominant(a: np.ndarray, *rest: np.ndarray) -> list[np.ndarray]:
    return [a / 2 + 1.5 * np.eye(a.shape[-1]), *rest]


def _factor(a: np.ndarray, b: np.ndarray) -> list[np.ndarray]:
    return [np.tril(a, -1) / 2 + (1.5 + a.real / 2) * np.eye(a.shape[-1]), b]


def _singular(a: np.ndarray) -> list[np.ndarray]:
    return [a * (np.arange(a.shape[-1]) != 1)]


def _each(prepare: _Prepare, *shapes: tuple[int, ...], **params: Any) -> list[Sample]:
    return [Sample(shape, prepare=prepare, **params) for shape in shapes]


def _matrices(*samples: Sample, **options: Any) -> Any:
    return define(domain=_UNIT, samples=samples, complex=True, **options)


_SQUARE = _each(_full_rank, (4, 4), (2, 3, 3))
_ANY = _each(_full_rank, (4, 3), (2, 3, 3), (2, 4))
_SYMMETRIC = _each(_hermitian(-1.0, 2.0), (4, 4), (2, 3, 3))


@_matrices(*_SQUARE, Sample((4, 4), prepare=_singular, label="singular"))
def det(a: Array) -> Array:
    """The determinant."""
    return jnp.linalg.det(a)


@_matrices(*_SQUARE)
def slogdet(a: Array) -> tuple[Array, Array]:
    """The sign or phase of the determinant, and the logarithm of its magnitude."""
    sign, logarithm = jnp.linalg.slogdet(a)
    return sign, logarithm


@_matrices(*_SQUARE, aliases=("inverse",))
def inv(a: Array) -> Array:
    """a⁻¹."""
    return jnp.linalg.inv(a)


@_matrices(
    Sample((4, 4), (4, 2), prepare=_full_rank),
    Sample((3, 3), (3,), prepare=_full_rank),
    Sample((2, 3, 3), (1, 3, 2), prepare=_full_rank),
)
def solve(a: Array, b: Array) -> Array:
    """a⁻¹ b."""
    return jnp.linalg.solve(a, b)


@_matrices(
    Sample((4, 4), (4, 2), prepare=_dominant),
    Sample((2, 3, 3), (2, 3, 2), prepare=_dominant, lower=True),
    Sample((3, 3), (3, 2), prepare=_dominant, lower=True, unit_diagonal=True),
    aliases=("triangular_solve",),
)
def solve_triangular(
    a: Array, b: Array, *, lower: bool = False, unit_diagonal: bool = False
) -> Array:
    """a⁻¹ b, for one triangle of a."""
    return jsl.solve_triangular(a, b, lower=lower, unit_diagonal=unit_diagonal)


@_matrices(
    *_each(_hermitian(1.0, 3.0), (4, 4), (2, 3, 3)),
    *_each(_hermitian(1.0, 3.0), (3, 3), upper=True),
)
def cholesky(a: Array, *, upper: bool = False) -> Array:
    """The lower triangular L with L Lᴴ = (a + aᴴ) / 2, or its adjoint."""
    return jnp.linalg.cholesky(a, upper=upper)


@_matrices(Sample((4, 4), (4, 2), prepare=_factor), Sample((2, 3, 3), (2, 3, 1), prepare=_factor))
def cho_solve(factor: Array, b: Array) -> Array:
    """(L Lᴴ)⁻¹ b, where L is the lower triangle of `factor`."""
    half = jsl.solve_triangular(factor, b, lower=True)
    return jsl.solve_triangular(factor, half, lower=True, trans="C")


@_matrices(*_ANY)
def qr(a: Array) -> tuple[Array, Array]:
    """The reduced Q and R, with the diagonal of R positive."""
    q, r = jnp.linalg.qr(a)
    signs = jnp.where(jnp.diagonal(r, 0, -2, -1).real < 0, -1.0, 1.0)
    return q * signs[..., None, :], signs[..., None] * r


@_matrices(*_SYMMETRIC)
def eigh(a: Array) -> tuple[Array, Array]:
    """The rising eigenvalues of (a + aᴴ) / 2, and each eigenvector v as the column v · Σ v̄."""
    values, vectors = jnp.linalg.eigh(a)
    return values, vectors * vectors.sum(-2, keepdims=True).conj()


@_matrices(*_SYMMETRIC)
def eigvalsh(a: Array) -> Array:
    """The rising eigenvalues of (a + aᴴ) / 2."""
    return jnp.linalg.eigvalsh(a)


@_matrices(*_ANY)
def svd(a: Array) -> tuple[Array, Array, Array]:
    """The reduced U, S and Vᴴ, with each pair of singular vectors u and v multiplied by Σ ū."""
    u, s, vh = jnp.linalg.svd(a, full_matrices=False)
    sums = u.sum(-2)
    return u * sums.conj()[..., None, :], s, sums[..., None] * vh


@_matrices(*_ANY)
def svdvals(a: Array) -> Array:
    """The falling singular values."""
    return jnp.linalg.svdvals(a)


@_matrices(*_ANY, *_each(_full_rank, (3, 4), ord="nuc"), *_each(_full_rank, (3, 4), ord=2))
def matrix_norm(a: Array, *, ord: int | str = "fro") -> Array:
    """The Frobenius norm, the nuclear one ("nuc"), the spectral one (2), or another of NumPy's."""
    return jnp.linalg.matrix_norm(a, ord=ord)


@jax.custom_jvp
def _left_inverse(a: Array) -> Array:
    # From an SVD, repeated singular values would leave the factors undetermined.
    q, r = jnp.linalg.qr(a)
    return jsl.solve_triangular(r, adjoint(q))


@_left_inverse.defjvp
def _left_inverse_jvp(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    (a,), (da,) = primals, tangents
    p = _left_inverse(a)
    across = p @ adjoint(p) @ adjoint(da)
    return p, across - across @ a @ p - p @ da @ p


def _normwise_pinv(a: Array) -> Array:
    """An SVD rounds every entry at the size of the whole matrix, as adding and removing it does."""
    size = 4 * jnp.linalg.matrix_norm(jax.lax.stop_gradient(a), keepdims=True)
    size = size / max(*a.shape[-2:], 1) ** 0.5
    return pinv(a + size - size)


@_matrices(*_ANY, aliases=("pinverse",), formulas=[_normwise_pinv])
def pinv(a: Array) -> Array:
    """The pseudo-inverse of a matrix of full rank. At any other it is not continuous."""
    if a.ndim < 2:
        raise ValueError("it needs a matrix")
    return _left_inverse(a) if a.shape[-2] >= a.shape[-1] else _left_inverse(a.mT).mT


@_matrices(
    Sample((4, 4)),
    Sample((2, 3, 3), prepare=lambda a: [a * np.array([0.1, 3.0])[:, None, None]]),
    Sample((3, 3), prepare=lambda a: [0 * a], label="zero"),
    aliases=("matrix_exp",),
)
def expm(a: Array) -> Array:
    """The matrix exponential."""
    return jsl.expm(a)


@_matrices(
    *_each(_full_rank, (4, 4), n=3), *_each(_full_rank, (2, 3, 3), n=-2), Sample((3, 3), n=6)
)
def matrix_power(a: Array, *, n: int = 2) -> Array:
    """aⁿ."""
    return jnp.linalg.matrix_power(a, n)


@_matrices(Sample((4, 3), (4, 3)), Sample((3, 2), (3, 1), axis=0))
def cross(a: Array, b: Array, *, axis: int = -1) -> Array:
    """The cross product of vectors of three elements."""
    return jnp.linalg.cross(a, b, axis=axis)


@_matrices(Sample((2, 3), (3, 2)), Sample((3,), (2, 2)))
def kron(a: Array, b: Array) -> Array:
    """The Kronecker product."""
    return jnp.kron(a, b)


@_matrices(Sample((3, 5), (3, 5)), Sample((4, 2), (4, 1), axis=0))
def vecdot(a: Array, b: Array, *, axis: int = -1) -> Array:
    """Σ ā b along an axis."""
    return jnp.linalg.vecdot(a, b, axis=axis)


@_matrices(Sample((7,), (7,)))
def dot(a: Array, b: Array) -> Array:
    """Σ a b, for two vectors."""
    return jnp.dot(a, b)


@_matrices(Sample((3,), (5,)))
def outer(a: Array, b: Array) -> Array:
    """a bᵀ, for two vectors."""
    return jnp.outer(a, b)


@_matrices(Sample((2, 3, 4), (3, 4, 2)), Sample((2, 3), (3, 2, 2), axes=1))
def tensordot(a: Array, b: Array, *, axes: int = 2) -> Array:
    """Σ a b over the last `axes` axes of a and the first of b."""
    return jnp.tensordot(a, b, axes)


@_matrices(Sample((4, 4)), Sample((3, 5)))
def trace(a: Array) -> Array:
    """The sum of a matrix's diagonal."""
    return jnp.trace(a)
