"""JAX's primitives in NumPy, which needs no compilation and does not flush subnormals to zero."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import scipy.special

from gradoracle._graph import lapack
from gradoracle._graph.types import Array

Ints = Sequence[int]


def _broadcast_in_dim(x: Array, *, shape: Ints, broadcast_dimensions: Ints, **_: Any) -> Array:
    spread = [1] * len(shape)
    for size, axis in zip(x.shape, broadcast_dimensions):
        spread[axis] = size
    return np.broadcast_to(x.reshape(spread), shape)


def _reshape(x: Array, *, new_sizes: Ints, dimensions: Any, **_: Any) -> Array:
    return (x if dimensions is None else x.transpose(dimensions)).reshape(new_sizes)


def _slice(x: Array, *, start_indices: Ints, limit_indices: Ints, strides: Any) -> Array:
    return x[tuple(map(slice, start_indices, limit_indices, strides or [1] * x.ndim))]


def _window(shape: Ints, starts: Sequence[Array], sizes: Ints) -> tuple[slice, ...]:
    """XLA moves a window that sticks out back inside."""
    firsts = (min(max(int(start), 0), n - size) for start, n, size in zip(starts, shape, sizes))
    return tuple(slice(first, first + size) for first, size in zip(firsts, sizes))


def _dynamic_update_slice(x: Array, update: Array, *starts: Array) -> Array:
    result = np.array(x, np.result_type(x, update))
    result[_window(x.shape, starts, update.shape)] = update
    return result


def _pad(x: Array, fill: Array, *, padding_config: Any) -> Array:
    shape, place, crop = [], [], []
    for size, (low, high, gap) in zip(x.shape, padding_config):
        start, span = max(low, 0), max(size + (size - 1) * gap, 0)
        shape.append(start + span + max(high, 0))
        place.append(slice(start, start + span, gap + 1))
        crop.append(slice(max(-low, 0), shape[-1] + min(high, 0)))
    padded = np.full(shape, fill, np.result_type(x, fill))
    padded[tuple(place)] = x
    return padded[tuple(crop)]


def _select_n(which: Array, *cases: Array) -> Array:
    result = cases[0]
    for k, case in enumerate(cases[1:], 1):
        result = np.where(which if which.dtype == bool else which == k, case, result)
    return result


def _dot_general(a: Array, b: Array, *, dimension_numbers: Any, **_: Any) -> Array:
    (a_sum, b_sum), (a_batch, b_batch) = dimension_numbers
    a_free = [k for k in range(a.ndim) if k not in (*a_sum, *a_batch)]
    b_free = [k for k in range(b.ndim) if k not in (*b_sum, *b_batch)]

    def stack(x: Array, *groups: Ints) -> Array:
        sizes = [int(np.prod([x.shape[k] for k in group])) for group in groups]
        return x.transpose([k for group in groups for k in group]).reshape(sizes)

    shape = [a.shape[k] for k in (*a_batch, *a_free)] + [b.shape[k] for k in b_free]
    return (stack(a, a_batch, a_free, a_sum) @ stack(b, b_batch, b_sum, b_free)).reshape(shape)


def _cumsum(x: Array, *, axis: int, reverse: bool) -> Array:
    if reverse:
        return np.flip(np.cumsum(np.flip(x, axis), axis, x.dtype), axis)
    return np.cumsum(x, axis, x.dtype)


def _iota(*, dtype: Any, shape: Ints, dimension: int, **_: Any) -> Array:
    ramp = np.arange(shape[dimension]).astype(dtype)
    return _broadcast_in_dim(ramp, shape=shape, broadcast_dimensions=(dimension,))


def _extreme(reduce: Callable[..., Any], sign: int) -> Callable[..., Any]:
    def apply(x: Array, *, axes: Ints, **_: Any) -> Any:
        start = {"initial": -sign * np.inf} if x.dtype.kind == "f" else {}
        return reduce(x, tuple(axes), **start)

    return apply


def _logistic(x: Array) -> Array:
    if x.dtype.kind != "c":
        return scipy.special.expit(x)
    small = np.exp(np.where(x.real < 0, x, -x))
    return np.where(x.real < 0, small, 1.0) / (1 + small)


def _log1p(x: Array) -> Array:
    """NumPy's forms 1 + x for a complex x, and so loses the real part of a small one."""
    if x.dtype.kind != "c":
        return np.log1p(x)
    return np.where(np.abs(x) < 0.5, scipy.special.log1p(x), np.log(x - -1))


def _ignoring_params(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda *operands, **_: function(*operands)


_SAME_NAME = "abs acos acosh asin asinh atan atan2 atanh cbrt ceil conj cos cosh exp exp2 expm1"
_SAME_NAME += " floor imag log real sign sin sinh sqrt square tan tanh"
_RENAMED: dict[str, Callable[..., Any]] = {
    "add": np.add,
    "add_any": np.add,
    "and": np.bitwise_and,
    "bessel_i0e": scipy.special.i0e,
    "bessel_i1e": scipy.special.i1e,
    "copy": np.asarray,
    "digamma": scipy.special.digamma,
    "eq": np.equal,
    "erf": scipy.special.erf,
    "erf_inv": scipy.special.erfinv,
    "erfc": scipy.special.erfc,
    "ge": np.greater_equal,
    "gt": np.greater,
    "is_finite": np.isfinite,
    "le": np.less_equal,
    "lgamma": scipy.special.gammaln,
    "log1p": _log1p,
    "logistic": _logistic,
    "lt": np.less,
    "max": np.maximum,
    "min": np.minimum,
    "mul": np.multiply,
    "ne": np.not_equal,
    "neg": np.negative,
    "not": np.invert,
    "or": np.bitwise_or,
    "pow": np.power,
    "rem": np.fmod,
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "select_n": _select_n,
    "stop_gradient": np.asarray,
    "sub": np.subtract,
    "xor": np.bitwise_xor,
}

PRIMITIVES: dict[str, Callable[..., Any]] = {
    **{name: _ignoring_params(getattr(np, name)) for name in _SAME_NAME.split()},
    **{name: _ignoring_params(function) for name, function in _RENAMED.items()},
    **lapack.PRIMITIVES,
    "broadcast_in_dim": _broadcast_in_dim,
    "concatenate": lambda *xs, dimension: np.concatenate(xs, dimension),
    "cumsum": _cumsum,
    "dot_general": _dot_general,
    "dynamic_slice": lambda x, *starts, slice_sizes: x[_window(x.shape, starts, slice_sizes)],
    "dynamic_update_slice": _dynamic_update_slice,
    "integer_pow": lambda x, *, y: x**y,
    "iota": _iota,
    "pad": _pad,
    "reduce_and": lambda x, *, axes, **_: np.bitwise_and.reduce(x, tuple(axes)),
    "reduce_max": _extreme(np.max, 1),
    "reduce_min": _extreme(np.min, -1),
    "reduce_or": lambda x, *, axes, **_: np.bitwise_or.reduce(x, tuple(axes)),
    "reduce_sum": lambda x, *, axes, **_: np.sum(x, tuple(axes), x.dtype),
    "reshape": _reshape,
    "rev": lambda x, *, dimensions: np.flip(x, tuple(dimensions)),
    "slice": _slice,
    "split": lambda x, *, sizes, axis: np.split(x, np.cumsum(sizes)[:-1], axis),
    "squeeze": lambda x, *, dimensions: np.squeeze(x, tuple(dimensions)),
    "stack": lambda *xs, axis: np.stack(xs, axis),
    "transpose": lambda x, *, permutation: x.transpose(permutation),
    "unstack": lambda x, *, axis: list(np.moveaxis(x, axis, 0)),
}
