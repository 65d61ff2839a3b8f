"""autograd's operators, under the catalogue's names and arguments."""

from __future__ import annotations

from functools import partial
from importlib import import_module
from typing import Any

import autograd.numpy as anp
import numpy as np

from ._tables import (
    Operator,
    full_index,
    named,
    only_with,
    require,
    rows,
    slice_axis,
    take_by_indexing,
)
from .base import Unsupported

_need = partial(require, "autograd")


def _scipy(name: str, module: str = "special") -> Operator:
    """A function of `autograd.scipy`, which needs SciPy, as the rest of autograd does not."""

    def call(*inputs: Any, **params: Any) -> Any:
        try:
            found = import_module(f"autograd.scipy.{module}")
        except ModuleNotFoundError as error:
            raise Unsupported(f"autograd's {name} needs SciPy") from error
        return getattr(found, name)(*inputs, **params)

    return call


def _sort(x: Any, axis: int, descending: bool) -> Any:
    """autograd differentiates the sorting of a vector only."""
    x = anp.swapaxes(x, axis, -1)
    lines = [-anp.sort(-v) if descending else anp.sort(v) for v in x.reshape(-1, x.shape[-1])]
    return anp.swapaxes(anp.reshape(anp.stack(lines), x.shape), axis, -1)


def _diagonal(x: Any, offset: int, axis1: int, axis2: int) -> Any:
    """autograd differentiates the main diagonal of a square in the last two axes only."""
    x = anp.moveaxis(x, (axis1, axis2), (-2, -1))[..., max(-offset, 0) :, max(offset, 0) :]
    size = min(x.shape[-2:])
    return anp.diagonal(x[..., :size, :size], 0, -1, -2)


def _norm(x: Any, ord: float, axis: Any, keepdims: bool) -> Any:
    _need(np.ndim(axis) == 0 or (np.size(axis), ord) == (2, 2), "such norm of several axes")
    y = anp.linalg.norm(anp.ravel(x) if axis is None else x, None if ord == 2 else ord, axis)
    return anp.reshape(y, np.sum(np.zeros(x.shape), axis, keepdims=keepdims).shape)


def _hermitian(a: Any) -> Any:
    return (a + anp.conj(anp.swapaxes(a, -1, -2))) / 2


def _cholesky(a: Any, upper: bool) -> Any:
    factor = anp.linalg.cholesky(_hermitian(a))
    return anp.conj(anp.swapaxes(factor, -1, -2)) if upper else factor


def _eigh(a: Any) -> Any:
    values, vectors = anp.linalg.eigh(_hermitian(a))
    return values, vectors * anp.conj(anp.sum(vectors, -2, keepdims=True))


def _svd(a: Any) -> Any:
    u, s, vh = anp.linalg.svd(a, full_matrices=False)
    sums = anp.sum(u, -2)
    return u * anp.conj(sums)[..., None, :], s, sums[..., None] * vh


def _solve_triangular(a: Any, b: Any, lower: bool, unit_diagonal: bool) -> Any:
    _need(a.ndim == 2 and not unit_diagonal, "batched or unit triangular solve")
    return _scipy("solve_triangular", "linalg")(a, b, lower=lower)


OPERATORS: dict[str, Operator] = {
    # Elementwise maths
    **named(anp, "sin cos tan sinh cosh tanh arcsin arccos arctan arcsinh arccosh arctanh"),
    **named(anp, "exp exp2 expm1 log log2 log10 log1p sqrt square reciprocal abs negative"),
    **named(anp, "add subtract multiply divide power mod maximum minimum fmax fmin"),
    **named(anp, "arctan2 hypot logaddexp logaddexp2 sinc radians degrees"),
    **named(anp, "floor ceil trunc round sign"),
    "clip": lambda x, min, max: anp.clip(x, min, max),
    # Special functions
    **rows(_scipy, "erf erfc erfinv gamma gammaln digamma beta betaln gammainc gammaincc i0 i1"),
    "log_ndtr": _scipy("logcdf", "stats.norm"),
    "logit": lambda x, eps: _scipy("logit")(x if eps is None else anp.clip(x, eps, 1 - eps)),
    "multigammaln": lambda x, d: _scipy("multigammaln")(x, d),
    "ndtr": _scipy("cdf", "stats.norm"),
    "polygamma": lambda x, n: _scipy("polygamma")(n, x),
    "sigmoid": _scipy("expit"),
    # Reductions, scans and order
    **named(anp, "sum mean prod max min diff"),
    "cumsum": only_with("autograd", anp.cumsum, exclusive=False, reverse=False),
    "logsumexp": _scipy("logsumexp"),
    "norm": _norm,
    "sort": _sort,
    "std": lambda x, correction, **params: anp.std(x, ddof=correction, **params),
    "var": lambda x, correction, **params: anp.var(x, ddof=correction, **params),
    # Shapes and indexing
    **named(anp, "transpose squeeze expand_dims roll tile repeat tril triu where"),
    "broadcast_to": lambda x, shape: anp.broadcast_to(
        anp.reshape(x, (1,) * (len(shape) - x.ndim) + x.shape), shape
    ),
    "concatenate": lambda *arrays, axis: anp.concatenate(arrays, axis),
    "diagonal": _diagonal,
    "gather": lambda x, indices, axis: x[full_index(indices, axis)],
    "pad": only_with(
        "autograd", lambda x, pad_width: anp.pad(x, pad_width, "constant"), mode="constant"
    ),
    "reshape": lambda x, shape: anp.reshape(x, shape),
    "slice": slice_axis,
    "split": lambda x, indices_or_sections, axis: list(anp.split(x, indices_or_sections, axis)),
    "stack": lambda *arrays, axis: anp.stack(arrays, axis),
    "take": take_by_indexing,
    # Linear algebra
    **named(anp, "matmul dot outer tensordot trace kron cross"),
    **named(anp.linalg, "det inv pinv solve"),
    "cholesky": _cholesky,
    "eigh": _eigh,
    "eigvalsh": lambda a: anp.linalg.eigh(_hermitian(a))[0],
    "matrix_norm": lambda a, ord: anp.linalg.norm(a, ord, (a.ndim - 2, a.ndim - 1)),
    "slogdet": lambda a: tuple(anp.linalg.slogdet(a)),
    "solve_triangular": _solve_triangular,
    "svd": _svd,
    "svdvals": lambda a: anp.linalg.svd(a, compute_uv=False),
    # Complex numbers and Fourier transforms
    **named(anp, "real imag conj angle"),
    **named(anp.fft, "fft ifft rfft irfft fft2 ifft2 rfft2"),
}
