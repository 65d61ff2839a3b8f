"""Running reductions and differences. As in NumPy, `axis=None` flattens the array."""

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from gradoracle._catalogue._tensors import along, masked, spread, tied, with_zeros
from gradoracle._core.domains import Sample
from gradoracle._core.op import define

_SHAPES = [Sample((3, 5), axis=1), Sample((4, 3), axis=0), Sample((2, 3))]
_EMPTY = Sample((0, 3), axis=1, label="empty")
_TIES = Sample((2, 5), axis=1, prepare=tied, label="ties")


@define(
    samples=[
        *_SHAPES,
        Sample((3, 67), axis=-1, exclusive=True),
        Sample((4, 3), axis=0, reverse=True),
        _EMPTY,
    ],
    aliases=["cumulative_sum"],
    complex=True,
)
def cumsum(
    x: Array, *, axis: int | None = None, exclusive: bool = False, reverse: bool = False
) -> Array:
    """yᵢ = Σ xⱼ over j ≤ i; over j < i if `exclusive`; from the far end if `reverse`."""
    x, axis = along(x, axis)
    if exclusive and x.shape[axis]:
        shift = (-1, 1, 0) if reverse else (1, -1, 0)
        pads = [shift if k == axis else (0, 0, 0) for k in range(x.ndim)]
        x = lax.pad(x, np.zeros((), x.dtype), pads)
    return lax.cumsum(x, axis, reverse)


@define(
    domain=(-2, 2),
    samples=[*_SHAPES, Sample((3, 4), axis=1, prepare=with_zeros, label="zeros"), _EMPTY],
    aliases=["cumulative_prod"],
    complex=True,
)
def cumprod(x: Array, *, axis: int | None = None) -> Array:
    """yᵢ = Π xⱼ over j ≤ i."""
    return lax.cumprod(*along(x, axis))


@define(samples=[*_SHAPES, _TIES])
def cummax(x: Array, *, axis: int | None = None) -> Array:
    """yᵢ = max xⱼ over j ≤ i."""
    return lax.cummax(*along(x, axis))


@define(samples=[*_SHAPES, _TIES])
def cummin(x: Array, *, axis: int | None = None) -> Array:
    """yᵢ = min xⱼ over j ≤ i."""
    return lax.cummin(*along(x, axis))


@define(
    samples=[
        *_SHAPES,
        Sample((3, 5), axis=1, prepare=spread, label="saturated"),
        Sample((3, 5), axis=1, prepare=masked, label="masked"),
        _TIES,
    ],
    aliases=["cumlogsumexp"],
)
def logcumsumexp(x: Array, *, axis: int | None = None) -> Array:
    """yᵢ = log Σ exp(xⱼ) over j ≤ i."""
    return lax.cumlogsumexp(*along(x, axis))


@define(samples=[Sample((3, 5)), Sample((4, 3), n=2, axis=0)], complex=True)
def diff(x: Array, *, n: int = 1, axis: int = -1) -> Array:
    """yᵢ = xᵢ₊₁ − xᵢ, taken n times."""
    return jnp.diff(x, n, axis)
