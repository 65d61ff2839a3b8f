"""Linear algebra, Fourier transforms and complex numbers, written out in mpmath."""

import itertools
from collections.abc import Callable
from functools import reduce
from typing import Any

import mpmath as mp
import numpy as np

from tests.catalogue.tensors import certify_operator, each, exact

conj, real, imag = each(mp.conj), each(mp.re), each(mp.im)


def _stacked(function: Callable[..., Any]) -> Callable[..., Any]:
    """A function of one matrix, applied to each of a batch."""

    def apply(a: np.ndarray, **params: Any) -> Any:
        if a.ndim == 2:
            return function(a, **params)
        found = [apply(matrix, **params) for matrix in a]
        if isinstance(found[0], tuple):
            return tuple(np.array(column, object) for column in zip(*found))
        return np.array(found, object)

    return apply


def _through(function: Callable[..., Any], a: np.ndarray) -> np.ndarray:
    """One of mpmath's matrix functions. It stores a complex 0 as a real one."""
    return np.array(function(mp.matrix(a.tolist())).tolist(), object) + 0 * a.flat[0]


def _adjoint(a: np.ndarray) -> np.ndarray:
    return conj(a).swapaxes(-1, -2)


def _eye(n: int) -> np.ndarray:
    return exact(np.eye(n))


def _length(x: np.ndarray) -> Any:
    return mp.sqrt(mp.fsum(abs(z) ** 2 for z in x.flat))


def _det(a: np.ndarray) -> Any:
    """Leibniz's sum, which divides by nothing."""
    return sum(
        (-1) ** sum(i > j for i, j in itertools.combinations(columns, 2))
        * mp.fprod(a[row, column] for row, column in enumerate(columns))
        for columns in itertools.permutations(range(len(a)))
    )


def _slogdet(a: np.ndarray) -> tuple[Any, Any]:
    d = _det(a)
    return d / abs(d), mp.log(abs(d))


inv = _stacked(lambda a: _through(mp.inverse, a))


def _solve_triangular(a: np.ndarray, b: np.ndarray, lower: bool, unit_diagonal: bool) -> Any:
    n = a.shape[-1]
    read = np.tri(n, k=-unit_diagonal, dtype=int)
    return inv(a * (read if lower else read.T) + unit_diagonal * _eye(n)) @ b


def _cholesky(a: np.ndarray, upper: bool) -> np.ndarray:
    rest, factor = (a + _adjoint(a)) / 2, 0 * a
    for j in range(len(a)):
        factor[j:, j] = rest[j:, j] * (1 / mp.sqrt(mp.re(rest[j, j])))
        rest = rest - np.outer(factor[:, j], conj(factor[:, j]))
    return _adjoint(factor) if upper else factor


def _cho_solve(factor: np.ndarray, b: np.ndarray) -> np.ndarray:
    lower = factor * np.tri(factor.shape[-1], dtype=int)
    return inv(lower @ _adjoint(lower)) @ b


def _qr(a: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Gram and Schmidt."""
    columns: list[np.ndarray] = []
    for column in a.T[: min(a.shape)]:
        for q in columns:
            column = column - q * (conj(q) @ column)
        columns.append(column * (1 / _length(column)))
    q = np.array(columns, object).T
    return q, _adjoint(q) @ a


def _eigh(a: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    values, vectors = mp.eigh(mp.matrix(((a + _adjoint(a)) / 2).tolist()))
    vectors = np.array(vectors.tolist(), object) + 0 * a.flat[0]
    return real(np.array(list(values), object)), vectors * conj(vectors.sum(0))


def _svd(a: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """From the eigenvectors of a aᴴ, which carry the factor Σ ū already."""
    squares, u = _eigh(a @ _adjoint(a))
    s, u = each(mp.sqrt)(squares[::-1][: min(a.shape)]), u[:, ::-1][:, : min(a.shape)]
    return u, s, _adjoint(u) @ a / s[:, None]


def _matrix_norm(a: np.ndarray, ord: Any) -> Any:
    return _length(a) if ord == "fro" else {"nuc": sum, 2: max}[ord](_svd(a)[1])


def _pinv(a: np.ndarray) -> np.ndarray:
    if a.shape[-2] < a.shape[-1]:
        return _adjoint(a) @ inv(a @ _adjoint(a))
    return inv(_adjoint(a) @ a) @ _adjoint(a)


def _cross(a: np.ndarray, b: np.ndarray, axis: int) -> np.ndarray:
    return np.roll(a, -1, axis) * np.roll(b, 1, axis) - np.roll(a, 1, axis) * np.roll(b, -1, axis)


def _transform(x: np.ndarray, n: int | None, axis: int, norm: str | None, sign: int) -> np.ndarray:
    x = np.moveaxis(x, axis, -1)
    n = n or x.shape[-1]
    roots = np.array([mp.mpc(mp.expjpi(mp.mpf(2 * sign * j) / n)) for j in range(n)], object)
    divided = (norm == "forward") == (sign < 0)
    scale = 1 / mp.sqrt(n) if norm == "ortho" else mp.mpf(1) / n if divided else mp.mpf(1)
    x = x[..., :n]
    y = x @ roots[np.outer(range(x.shape[-1]), range(n)) % n] * scale
    return np.moveaxis(y, -1, axis)


def _fft(x: np.ndarray, n: int | None, axis: int, norm: str | None) -> np.ndarray:
    return _transform(x, n, axis, norm, -1)


def _ifft(x: np.ndarray, n: int | None, axis: int, norm: str | None) -> np.ndarray:
    return _transform(x, n, axis, norm, 1)


def _rfft(x: np.ndarray, n: int | None, axis: int, norm: str | None) -> np.ndarray:
    y = _fft(x, n, axis, norm)
    return np.take(y, range(y.shape[axis] // 2 + 1), axis)


def _irfft(x: np.ndarray, n: int | None, axis: int, norm: str | None) -> np.ndarray:
    """Each term but the constant and the alternating one also stands for its conjugate."""
    n, x = n or 2 * (x.shape[axis] - 1), np.moveaxis(x, axis, -1)
    weights = [0 if 2 * k > n else 1 if 2 * k in (0, n) else 2 for k in range(x.shape[-1])]
    return np.moveaxis(real(_ifft(x * np.array(weights), n, -1, norm)), -1, axis)


def _twice(first: Callable[..., Any], second: Callable[..., Any]) -> Callable[..., Any]:
    return lambda x, axes, norm: second(first(x, None, axes[1], norm), None, axes[0], norm)


TRUTHS: dict[str, Callable[..., Any]] = {
    "det": _stacked(_det),
    "slogdet": _stacked(_slogdet),
    "inv": inv,
    "solve": lambda a, b: inv(a) @ b,
    "solve_triangular": _solve_triangular,
    "cholesky": _stacked(_cholesky),
    "cho_solve": _cho_solve,
    "qr": _stacked(_qr),
    "eigh": _stacked(_eigh),
    "eigvalsh": _stacked(lambda a: _eigh(a)[0]),
    "svd": _stacked(_svd),
    "svdvals": _stacked(lambda a: _svd(a)[1]),
    "matrix_norm": _stacked(_matrix_norm),
    "pinv": _pinv,
    "expm": _stacked(lambda a: _through(mp.expm, a)),
    "matrix_power": lambda a, n: reduce(np.matmul, [a if n > 0 else inv(a)] * abs(n)),
    "cross": _cross,
    "kron": np.kron,
    "vecdot": lambda a, b, axis: np.sum(conj(a) * b, axis),
    "dot": np.dot,
    "outer": np.outer,
    "tensordot": np.tensordot,
    "trace": np.trace,
    "fft": _fft,
    "ifft": _ifft,
    "rfft": _rfft,
    "irfft": _irfft,
    "fft2": _twice(_fft, _fft),
    "ifft2": _twice(_ifft, _ifft),
    "rfft2": _twice(_rfft, _fft),
    "real": real,
    "imag": imag,
    "conj": conj,
    "angle": each(mp.arg),
    "complex": each(mp.mpc),
    "polar": each(lambda radius, angle: mp.mpc(radius * mp.cos(angle), radius * mp.sin(angle))),
}
NAMES = set(TRUTHS)


def certify(name: str, full: bool) -> float:
    """The worst relative error of an operator's reference, at orders 0 to 3."""
    return certify_operator(name, TRUTHS[name], full)
