"""Make matrix factorisations unique, so that two correct implementations can be compared.

An eigenvector, for example, is defined only up to its sign or phase. Each wrapper fixes such a
freedom as the catalogue does, using only methods that NumPy, PyTorch and JAX arrays share.
"""

from collections.abc import Callable
from typing import Any

Kernel = Callable[..., Any]


def symmetric(kernel: Kernel) -> Kernel:
    """A kernel for Hermitian matrices, as a function of (a + aᴴ) / 2."""
    return lambda a, **params: kernel((a + a.conj().swapaxes(-1, -2)) / 2, **params)


def eigh(kernel: Kernel) -> Kernel:
    """Multiply each eigenvector v by Σ v̄."""

    def canonical(a: Any, **params: Any) -> Any:
        values, vectors = kernel(a, **params)
        return values, vectors * vectors.sum(-2).conj()[..., None, :]

    return symmetric(canonical)


def svd(kernel: Kernel) -> Kernel:
    """Keep the reduced factors, and multiply each pair of singular vectors u and v by Σ ū."""

    def canonical(a: Any, **params: Any) -> Any:
        u, s, vh = kernel(a, **params)
        u, vh = u[..., : s.shape[-1]], vh[..., : s.shape[-1], :]
        sums = u.sum(-2)
        return u * sums.conj()[..., None, :], s, sums[..., None] * vh

    return canonical


def qr(kernel: Kernel) -> Kernel:
    """Make the diagonal of R positive."""

    def canonical(a: Any, **params: Any) -> Any:
        q, r = kernel(a, **params)
        signs = 1 - 2 * (r.diagonal(0, -2, -1).real < 0)
        return q * signs[..., None, :], signs[..., None] * r

    return canonical


WRAPPERS: dict[str, Callable[[Kernel], Kernel]] = {
    "cholesky": symmetric,
    "eigh": eigh,
    "eigvalsh": symmetric,
    "qr": qr,
    "svd": svd,
}
"""For each operator that needs it, what turns a plain kernel into the catalogue's function."""
