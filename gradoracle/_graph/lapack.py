"""JAX's linear algebra primitives in NumPy, and the freedom that their vectors have."""

from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from gradoracle._graph.matrices import adjoint, decompose, lapack, transpose
from gradoracle._graph.types import Array, Namespace

_VECTORS = {"eig": (1, None), "eigh": (0, None), "qr": (0, 1), "svd": (1, 2)}
"""The result whose columns may have any phase, and the one whose rows then turn with them."""


def aligned(xp: Namespace, name: str, runs: list[Array], exact: Sequence[Array]) -> list[Array]:
    """Give the vectors in each run of a factorisation the phases of the exact ones."""
    left, right = _VECTORS.get(name, (len(runs), None))
    if left >= len(runs):
        return runs
    overlap = xp.sum(runs[left].conj() * exact[left], -2, keepdims=True)
    phase, runs = xp.where(overlap == 0, 1.0, overlap / abs(overlap)), list(runs)
    runs[left] = runs[left] * phase
    if right and runs[right].shape[-2] == phase.shape[-1]:
        runs[right] = runs[right] * adjoint(phase)
    return runs


def _fft(x: Array, *, fft_type: Any, fft_lengths: Sequence[int]) -> Array:
    transform = getattr(np.fft, f"{fft_type.name.lower()}n")
    return transform(x, fft_lengths, range(-len(fft_lengths), 0))


def _triangular_solve(a: Array, b: Array, *, left_side: bool, lower: bool, **params: Any) -> Array:
    read = np.tri(a.shape[-1], k=-params["unit_diagonal"], dtype=bool)
    a = np.where(read if lower else read.T, a, np.eye(len(read)))
    a = a.conj() if params["conjugate_a"] else a
    if params["transpose_a"] == left_side:
        a, lower = transpose(a), not lower
    b = b if left_side else transpose(b)
    order = slice(None, None, -1 if lower else 1)  # Elimination swaps no rows of an upper triangle.
    x = lapack(np, "solve", a[..., order, order], b[..., order, :])[..., order, :]
    return x if left_side else transpose(x)


def _eigh(a: Array, **params: Any) -> list[Array]:
    if not a.size or not params["lower"] or params["subset_by_index"]:
        return list(map(np.asarray, lax.linalg.eigh_p.bind(jnp.asarray(a), **params)))
    return list(decompose(np, a, hermitian=True)[:2])


def _svd(a: Array, **params: Any) -> list[Array]:
    if not a.size or params["subset_by_index"]:
        return list(map(np.asarray, lax.linalg.svd_p.bind(jnp.asarray(a), **params)))
    u, s, vh = lapack(np, "svd", a, full_matrices=params["full_matrices"])
    return [s, u, vh] if params["compute_uv"] else [s]


def _qr(a: Array, **params: Any) -> list[Array]:
    if not a.size or params["pivoting"]:
        return list(map(np.asarray, lax.linalg.qr_p.bind(jnp.asarray(a), **params)))
    return list(lapack(np, "qr", a, mode="complete" if params["full_matrices"] else "reduced"))


PRIMITIVES: dict[str, Callable[..., Any]] = {
    "cholesky": lambda a: lapack(np, "cholesky", np.tril(a) + adjoint(np.tril(a, -1))),
    "eigh": _eigh,
    "fft": _fft,
    "qr": _qr,
    "svd": _svd,
    "triangular_solve": _triangular_solve,
}
