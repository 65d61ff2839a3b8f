"""Sorting and order statistics. Each returns the values alone, without their indices."""

import math

import jax.numpy as jnp
from jax import Array, lax

from gradoracle._catalogue._tensors import along, tied
from gradoracle._core.domains import Sample
from gradoracle._core.op import define


def _check_rank(k: int, size: int) -> None:
    if not 1 <= k <= size:
        raise ValueError(f"k must be from 1 to the length of the axis, {size}, not {k}")


@define(
    samples=[
        Sample((3, 5)),
        Sample((4, 3), axis=0, descending=True),
        Sample((2, 5), prepare=tied, label="ties"),
    ]
)
def sort(x: Array, *, axis: int = -1, descending: bool = False) -> Array:
    """The elements in order."""
    return jnp.sort(x, axis, descending=descending)


@define(
    samples=[
        Sample((3, 7), k=3),
        Sample((4, 3), k=2, axis=0, largest=False),
        Sample((2, 5), k=2, prepare=tied, label="ties"),
    ],
    aliases=["topk"],
)
def top_k(x: Array, *, k: int, axis: int = -1, largest: bool = True) -> Array:
    """The k largest elements, largest first, or the k smallest, smallest first."""
    x, axis = along(x, axis)
    _check_rank(k, x.shape[axis])
    return lax.top_k(x, k, axis=axis)[0] if largest else -lax.top_k(-x, k, axis=axis)[0]


@define(samples=[Sample((3, 5), k=2), Sample((4, 3), k=4, axis=0, keepdims=True)])
def kthvalue(x: Array, *, k: int, axis: int = -1, keepdims: bool = False) -> Array:
    """The k-th smallest element, counting from 1."""
    x, axis = along(x, axis)
    _check_rank(k, x.shape[axis])
    return lax.index_in_dim(jnp.sort(x, axis), k - 1, axis, keepdims)


@define(samples=[Sample((3, 5), q=0.3), Sample((4, 3), q=0.75, axis=0, keepdims=True)])
def quantile(x: Array, *, q: float, axis: int | None = None, keepdims: bool = False) -> Array:
    """The q-th quantile, interpolated linearly between the two nearest elements."""
    if not 0 <= q <= 1:
        raise ValueError(f"q must be from 0 to 1, not {q!r}")
    flat, index = along(x, axis)
    ranked, last = jnp.sort(flat, index), flat.shape[index] - 1
    low = math.floor(q * last)
    y = lax.index_in_dim(ranked, low, index, keepdims)
    if q * last > low:
        weight = jnp.multiply(q, last) - low  # In jnp, so that its rounding counts.
        y = y + weight * (lax.index_in_dim(ranked, low + 1, index, keepdims) - y)
    return y.reshape((1,) * x.ndim) if keepdims and axis is None else y


@define(
    samples=[
        Sample((3, 5)),
        Sample((3, 5), axis=1, keepdims=True),
        Sample((4, 3), axis=0),
        Sample((2, 5), axis=1, prepare=tied, label="ties"),
    ]
)
def median(x: Array, *, axis: int | None = None, keepdims: bool = False) -> Array:
    """The middle element or, as in NumPy, the mean of the middle two."""
    return quantile(x, q=0.5, axis=axis, keepdims=keepdims)
