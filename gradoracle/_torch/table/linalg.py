"""Matrix factorisations, linear systems and Fourier transforms."""

from typing import Any

import jax
import jax.numpy as jnp
import jax.scipy.linalg as jsl
import numpy as np
from jax import Array, lax

from gradoracle._catalogue import lookup
from gradoracle._torch.table import lower_all, lowers, straight_through


def _adjoint(a: Any) -> Any:
    return a.conj().swapaxes(-1, -2)


def _hermitian(a: Array, upper: bool) -> Array:
    """PyTorch reads one triangle of a Hermitian matrix, and shares the gradient between both."""
    half = jnp.triu(a, 1) if upper else jnp.tril(a, -1)
    filled = half + _adjoint(half) + jnp.where(np.eye(a.shape[-1], dtype=bool), a.real, 0.0)
    return straight_through((a + _adjoint(a)) / 2, filled)


def _phases(vectors: Array, recorded: np.ndarray) -> Array:
    """The sign or phase for each column that turns it into the one that PyTorch chose."""
    overlap = lax.stop_gradient(jnp.sum(vectors.conj() * recorded, -2, keepdims=True))
    return overlap / abs(overlap) if jnp.iscomplexobj(overlap) else jnp.where(overlap < 0, -1, 1)


def _completed(vectors: Array, recorded: np.ndarray) -> Array:
    """Any columns that complete a basis are right, so these are PyTorch's, with no gradient."""
    return jnp.concatenate([vectors, recorded[..., vectors.shape[-1] :]], -1)


def _triangular(a: Array, b: Array, lower: bool, unit: bool = False, left: bool = True) -> Array:
    batch = jnp.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    a, b = (jnp.broadcast_to(x, (*batch, *x.shape[-2:])) for x in (a, b))
    return lax.linalg.triangular_solve(a, b, left_side=left, lower=lower, unit_diagonal=unit)


def _cholesky(a: Array, upper: bool = False, check_errors: bool = False) -> Array:
    return lookup("cholesky")(_hermitian(a, upper), upper=upper)


def _cholesky_solve(b: Array, factor: Array, upper: bool = False) -> Array:
    factor = _adjoint(factor) if upper else factor
    return _triangular(_adjoint(factor), _triangular(factor, b, True), False)


def _solve(a: Array, b: Array, left: bool = True, check_errors: bool = False) -> Array:
    if b.ndim == 1 or b.shape == a.shape[:-1]:
        return jnp.linalg.solve(a, b[..., None])
    return jnp.linalg.solve(a, b) if left else jnp.linalg.solve(a.mT, b.mT).mT


def _lu_unpack(lu: Array, pivots: Any, unpack_data: bool = True, unpack_pivots: bool = True) -> Any:
    (m, n), k = lu.shape[-2:], min(lu.shape[-2:])
    rows = lax.linalg.lu_pivots_to_permutation(pivots.astype(np.int32) - 1, m)
    p = np.arange(m)[:, None] == rows[..., None, :]
    factors = jnp.tril(lu[..., :k], -1) + np.eye(m, k), jnp.triu(lu[..., :k, :n])
    return p, *factors


def _lu_factor(a: Array, check_errors: bool = False) -> tuple[Array, Array]:
    lu, pivots, _ = lax.linalg.lu(a)
    return lu, pivots + 1


def _lu_solve(lu: Array, pivots: Array, b: Array, left: bool = True, adjoint: bool = False) -> Any:
    p, lower, upper = _lu_unpack(lu, pivots)
    a = _adjoint(p @ lower @ upper) if adjoint else p @ lower @ upper
    return jnp.linalg.solve(a, b) if left else jnp.linalg.solve(a.mT, b.mT).mT


def _reflections(vectors: Array, tau: Array) -> Array:
    """The square product of the Householder reflections that `geqrf` stores."""
    m, n = vectors.shape[-2:]
    vectors, q = jnp.tril(vectors, -1) + np.eye(m, n), jnp.eye(m)
    for k in range(tau.shape[-1]):
        v = vectors[..., k : k + 1]
        q = q - tau[..., k, None, None] * (q @ v) @ _adjoint(v)
    return q


@lowers("ormqr")
def _ormqr(a: Array, tau: Array, b: Array, left: bool = True, transpose: bool = False) -> Array:
    q = _adjoint(_reflections(a, tau)) if transpose else _reflections(a, tau)
    return q @ b if left else b @ q


lower_all(
    {
        "linalg_cross": lambda a, b, dim=-1: lookup("cross")(a, b, axis=dim),
        "linalg_matrix_exp": lambda a: jsl.expm(a) if a.size else a,
        "cholesky": _cholesky,
        "cholesky_solve": _cholesky_solve,
        "cholesky_inverse": lambda factor, upper=False: _cholesky_solve(
            jnp.eye(factor.shape[-1], dtype=factor.dtype), factor, upper
        ),
        "linalg_solve_triangular": lambda a, b, upper, left=True, unitriangular=False: _triangular(
            a, b, not upper, unitriangular, left
        ),
        "triangular_solve": lambda b, a, upper=True, transpose=False, unitriangular=False: (
            _triangular(a.mT if transpose else a, b, upper == transpose, unitriangular),
            a,
        ),
        "linalg_householder_product": lambda a, tau: _reflections(a, tau)[..., : a.shape[-1]],
        "lu_unpack": _lu_unpack,
        "linalg_lu": lambda a: _lu_unpack(*_lu_factor(a)),
        "linalg_lu_solve": _lu_solve,
    }
)
lower_all(
    {
        "_linalg_det": lookup("det"),
        "linalg_inv_ex": lambda a, check_errors=False: lookup("inv")(a),
        "linalg_cholesky_ex": _cholesky,
        "_linalg_solve_ex": _solve,
    },
    outputs=1,
)
lower_all({"_linalg_slogdet": lookup("slogdet"), "linalg_lu_factor_ex": _lu_factor}, outputs=2)


@lowers("_linalg_eigh")
def _eigh(a: Array, UPLO: str = "L", compute_v: bool = True, *, recorded: Any) -> Any:
    values, vectors = jnp.linalg.eigh(_hermitian(a, UPLO.upper() == "U"))
    return values, vectors * _phases(vectors, recorded[1]) if compute_v else recorded[1]


@lowers("_linalg_svd")
def _svd(
    a: Array,
    full_matrices: bool = False,
    compute_uv: bool = True,
    driver: Any = None,
    *,
    recorded: Any,
) -> Any:
    if not compute_uv:
        return recorded[0], jnp.linalg.svdvals(a), recorded[2]
    u, s, vh = jnp.linalg.svd(a, full_matrices=False)
    phases = _phases(u, recorded[0][..., : s.shape[-1]])
    v = _completed(_adjoint(vh) * phases, _adjoint(recorded[2]))
    return _completed(u * phases, recorded[0]), s, _adjoint(v)


@lowers("linalg_qr")
def _qr(a: Array, mode: str = "reduced", *, recorded: Any) -> tuple[Any, Array]:
    q, r = jnp.linalg.qr(a)
    diagonals = [jnp.diagonal(lax.stop_gradient(x), 0, -2, -1).real for x in (r, recorded[1])]
    signs = jnp.where(diagonals[0] * diagonals[1] < 0, -1, 1)
    r = _completed((signs[..., None] * r).mT, recorded[1].mT).mT
    return recorded[0] if mode == "r" else _completed(q * signs[..., None, :], recorded[0]), r


@jax.custom_jvp
def _eigenpairs(a: Array, values: Array, vectors: Array) -> tuple[Array, Array]:
    """The eigenpairs of a matrix, in the order and with the phases of some approximate ones."""
    own, columns = jnp.linalg.eig(a)
    order = jnp.argmin(abs(own[..., None, :] - values[..., None]), -1)
    columns = jnp.take_along_axis(columns, order[..., None, :], -1)
    return jnp.take_along_axis(own, order, -1), columns * _phases(columns, vectors)  # type: ignore


@_eigenpairs.defjvp
def _eigenpairs_jvp(primals: Any, tangents: Any) -> Any:
    values, vectors = _eigenpairs(*primals)
    change, own = jnp.linalg.solve(vectors, tangents[0] @ vectors), np.eye(values.shape[-1]) > 0
    gaps = jnp.where(own, 1.0, values[..., None, :] - values[..., None])
    moved = vectors @ jnp.where(own, 0.0, change / gaps)
    moved -= vectors * jnp.sum(vectors.conj() * moved, -2, keepdims=True).real  # Norms stay 1.
    return (values, vectors), (jnp.diagonal(change, 0, -2, -1), moved)


lowers("linalg_eig")(lambda a, *, recorded: _eigenpairs(a, *map(jnp.asarray, recorded)))


@lowers("linalg_pinv")
def _pinv(
    a: Array,
    atol: Any = None,
    rtol: Any = None,
    hermitian: bool = False,
    *,
    recorded: Any,
) -> Array:
    """The pseudo-inverse at the rank that PyTorch found, which is the trace of a⁺ a."""
    a = _hermitian(a, upper=False) if hermitian else a
    ranks = jnp.round(jnp.sum(recorded[0].mT * lax.stop_gradient(a), (-2, -1)).real)
    return _at_rank(a, ranks)


@jax.custom_jvp
def _at_rank(a: Array, ranks: Array) -> Array:
    u, s, vh = jnp.linalg.svd(a, full_matrices=False)
    inverted = jnp.where(np.arange(s.shape[-1]) < ranks[..., None], 1 / s, 0.0)
    return _adjoint(vh) * inverted[..., None, :] @ _adjoint(u)


@_at_rank.defjvp
def _at_rank_jvp(primals: Any, tangents: Any) -> tuple[Array, Array]:
    """Golub and Pereyra's derivative, which holds while the rank stays the same."""
    a, da, p = primals[0], tangents[0], _at_rank(*primals)
    left, right = p @ _adjoint(p) @ _adjoint(da), _adjoint(da) @ _adjoint(p) @ p
    return p, left - left @ a @ p + right - p @ a @ right - p @ da @ p


@lowers("linalg_lstsq", outputs=2)
def _lstsq(a: Array, b: Array, rcond: Any = None, driver: Any = None, *, recorded: Any) -> Any:
    b = b[..., None] if b.ndim == 1 or b.shape == a.shape[:-1] else b
    full = np.full(a.shape[:-2], min(a.shape[-2:]))
    x = _at_rank(a, jnp.asarray(recorded[2] if recorded[2].size else full, float)) @ b
    residuals = a @ x - b
    return x, jnp.sum((residuals * residuals.conj()).real, -2)


_FORWARD_NORMS = ("backward", "ortho", "forward")
"""ATen's `normalization` of 0, 1 and 2 divides by 1, √n and n."""


@lowers("_fft_c2c")
def _fft(x: Array, dims: Any, scaling: int, forward: bool) -> Array:
    if forward:
        return jnp.fft.fftn(x, axes=dims, norm=_FORWARD_NORMS[scaling])
    return jnp.fft.ifftn(x, axes=dims, norm=_FORWARD_NORMS[2 - scaling])


@lowers("_fft_r2c")
def _rfft(x: Array, dims: Any, scaling: int, onesided: bool) -> Array:
    return (jnp.fft.rfftn if onesided else jnp.fft.fftn)(x, axes=dims, norm=_FORWARD_NORMS[scaling])


@lowers("_fft_c2r")
def _irfft(x: Array, dims: Any, scaling: int, length: int) -> Array:
    sizes = [*(x.shape[k] for k in dims[:-1]), length]
    return jnp.fft.irfftn(x, sizes, dims, _FORWARD_NORMS[2 - scaling])
