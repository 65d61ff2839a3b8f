"""Operators that rearrange, repeat, pad or resample an array."""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from gradoracle._catalogue._tensors import Axis, Sizes, along, one_of, per_axis
from gradoracle._core.domains import Sample
from gradoracle._core.op import define


@define(samples=[Sample((3, 4), shape=(2, -1)), Sample((), shape=(1, 1))], complex=True)
def reshape(x: Array, *, shape: Sizes) -> Array:
    """The same elements in another shape."""
    return jnp.reshape(x, shape)


@define(
    samples=[Sample((2, 3, 4), axes=(1, 2, 0)), Sample((3, 3))], aliases=["permute"], complex=True
)
def transpose(x: Array, *, axes: Sequence[int] | None = None) -> Array:
    """The axes in another order, by default reversed."""
    return jnp.transpose(x, axes)


@define(samples=[Sample((3, 1, 4), axis=1), Sample((1, 3, 1))])
def squeeze(x: Array, *, axis: Axis = None) -> Array:
    """x without axes of length 1."""
    return jnp.squeeze(x, axis)


@define(samples=[Sample((3, 4), axis=1), Sample((), axis=0)], aliases=["unsqueeze"])
def expand_dims(x: Array, *, axis: int) -> Array:
    """x with a new axis of length 1."""
    return jnp.expand_dims(x, axis)


@define(
    samples=[Sample((3, 1), shape=(2, 3, 4)), Sample((), shape=(5,))],
    aliases=["expand"],
    complex=True,
)
def broadcast_to(x: Array, *, shape: Sequence[int]) -> Array:
    """x, repeated to fill a shape."""
    return jnp.broadcast_to(x, shape)


@define(samples=[Sample((3, 4), ())])
def full_like(x: Array, fill_value: Array) -> Array:
    """`fill_value`, repeated to fill the shape of x."""
    return jnp.broadcast_to(fill_value, x.shape)


@define(samples=[Sample((3, 5))], aliases=["cast"])
def astype(x: Array, *, dtype: str = "float32") -> Array:
    """The same numbers in another floating-point dtype."""
    one_of("dtype", dtype, "bfloat16", "float16", "float32", "float64")
    return x.astype(dtype)


@define(samples=[Sample((3, 4), axis=1), Sample((2, 3))])
def flip(x: Array, *, axis: Axis = None) -> Array:
    """x reversed along some axes, by default all."""
    return jnp.flip(x, axis)


@define(samples=[Sample((3, 5), shift=2, axis=1), Sample((2, 3), shift=-1)])
def roll(x: Array, *, shift: Sizes, axis: Axis = None) -> Array:
    """x shifted cyclically."""
    return jnp.roll(x, shift, axis)


@define(samples=[Sample((2, 3), reps=(2, 3)), Sample((3,), reps=(2, 1))])
def tile(x: Array, *, reps: Sizes) -> Array:
    """Copies of the whole of x, side by side."""
    return jnp.tile(x, reps)


@define(
    samples=[Sample((2, 3), repeats=3, axis=1), Sample((2, 2), repeats=2)],
    aliases=["repeat_interleave"],
)
def repeat(x: Array, *, repeats: int, axis: int | None = None) -> Array:
    """Each element of x several times in a row."""
    return jnp.repeat(x, repeats, axis)


@define(
    samples=[Sample((2, 3), (4, 3)), Sample((2, 1), (2, 3), (2, 2), axis=1)],
    aliases=["concat", "cat"],
    complex=True,
)
def concatenate(*arrays: Array, axis: int = 0) -> Array:
    """The inputs joined along an axis."""
    return jnp.concatenate(arrays, axis)


@define(samples=[Sample((2, 3), (2, 3)), Sample((4,), (4,), (4,), axis=-1)])
def stack(*arrays: Array, axis: int = 0) -> Array:
    """The inputs joined along a new axis."""
    return jnp.stack(arrays, axis)


@define(
    samples=[
        Sample((4, 3), indices_or_sections=2),
        Sample((2, 5), indices_or_sections=(1, 3), axis=1),
    ]
)
def split(x: Array, *, indices_or_sections: Sizes, axis: int = 0) -> list[Array]:
    """x cut into that many equal parts, or at those indices."""
    return jnp.split(x, indices_or_sections, axis)


@define(
    name="slice",
    samples=[Sample((5, 3), start=1, stop=4), Sample((2, 7), start=-6, step=2, axis=1)],
)
def slice_axis(
    x: Array, *, start: int | None = None, stop: int | None = None, step: int = 1, axis: int = 0
) -> Array:
    """x[start:stop:step] along an axis."""
    x, axis = along(x, axis)
    return x[(slice(None),) * axis + (slice(start, stop, step),)]


@define(
    samples=[
        Sample((2, 3), pad_width=((1, 0), (2, 1))),
        *(
            Sample((2, 3, 4), pad_width=((0, 0), (1, 2), (2, 1)), mode=mode)
            for mode in ("reflect", "edge", "wrap")
        ),
    ]
)
def pad(x: Array, *, pad_width: Any, mode: str = "constant") -> Array:
    """x with a border of zeros, or of its own elements. `pad_width` is as in NumPy."""
    one_of("mode", mode, "constant", "reflect", "edge", "wrap")
    return jnp.pad(x, pad_width, mode)


@define(samples=[Sample((3, 4)), Sample((2, 3, 3), k=-1)])
def tril(x: Array, *, k: int = 0) -> Array:
    """x with zeros above the k-th diagonal."""
    return jnp.tril(x, k)


@define(samples=[Sample((3, 4)), Sample((2, 3, 3), k=1)])
def triu(x: Array, *, k: int = 0) -> Array:
    """x with zeros below the k-th diagonal."""
    return jnp.triu(x, k)


@define(samples=[Sample((3, 4)), Sample((2, 3, 4), offset=1, axis1=1, axis2=2)])
def diagonal(x: Array, *, offset: int = 0, axis1: int = 0, axis2: int = 1) -> Array:
    """The elements x[i, i + offset] of two axes, along a new last axis."""
    return jnp.diagonal(x, offset, axis1, axis2)


@define(samples=[Sample((1, 8, 2, 3), upscale_factor=2)])
def pixel_shuffle(x: Array, *, upscale_factor: int) -> Array:
    """(…, C·r², H, W) rearranged to (…, C, H·r, W·r)."""
    r, (*batch, channels, height, width) = upscale_factor, x.shape
    blocks = x.reshape(*batch, channels // r**2, r, r, height, width)
    return jnp.moveaxis(blocks, (-4, -3), (-3, -1)).reshape(*batch, -1, height * r, width * r)


@define(
    samples=[
        Sample((1, 2, 3, 4), size=(5, 8)),
        Sample((1, 2, 3, 4), size=(5, 7), mode="linear"),
        Sample((2, 1, 7), size=4, mode="linear", align_corners=True),
    ]
)
def interpolate(
    x: Array, *, size: Sizes, mode: str = "nearest", align_corners: bool = False
) -> Array:
    """(N, C, …) resampled to `size`, as PyTorch does it without antialiasing."""
    one_of("mode", mode, "nearest", "linear", "bilinear", "trilinear")
    if x.ndim < 3:
        raise ValueError("x must be (N, C, …), with at least one axis to resample")
    for axis, new in enumerate(per_axis("size", size, x.ndim - 2), 2):
        old, steps = x.shape[axis], np.arange(new)
        if mode == "nearest":
            x = jnp.take(x, steps * old // new, axis)
            continue
        scale, half = ((old - 1) / max(new - 1, 1), 0.0) if align_corners else (old / new, 0.5)
        exact = (steps + half) * scale - half
        low = np.clip(np.floor(exact), 0, old - 1).astype(int)
        # A kernel rounds the position too. Computing it in jnp makes that rounding count.
        position = jnp.multiply(steps + half, scale) - half
        weight = jnp.where(exact > 0, position - low, 0.0)
        weight = lax.expand_dims(weight, range(1, x.ndim - axis))
        above = jnp.take(x, np.minimum(low + 1, old - 1), axis)
        x = (1 - weight) * jnp.take(x, low, axis) + weight * above
    return x
