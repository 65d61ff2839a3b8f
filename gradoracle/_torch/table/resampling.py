"""Pooling and interpolation."""

import itertools
from functools import partial, reduce
from operator import mul
from typing import Any

import jax.numpy as jnp
import numpy as np
import torch
from jax import Array, lax

from gradoracle._catalogue import lookup
from gradoracle._graph.primitives import above
from gradoracle._torch.table import lowers


def _max_pool(rank: int, x: Array, kernel_size: Any, stride: Any = None, **options: Any) -> Array:
    return lookup(f"max_pool{rank}d")(x, kernel_size=kernel_size, stride=stride or None, **options)


def _avg_pool(
    rank: int, x: Array, kernel_size: Any, stride: Any = None, *, op: Any, **options: Any
) -> Array:
    pool = partial(lookup(f"avg_pool{rank}d"), x, kernel_size=kernel_size, stride=stride or None)
    if not (divisor := options.pop("divisor_override", None)):
        return pool(**options)
    ones = torch.ones(1, *x.shape[-rank:])
    counts = op(ones, kernel_size, stride or (), divisor_override=1, **options)[0].double().numpy()
    return pool(**{**options, "count_include_pad": False}) * counts / divisor


def _adaptive(kind: str, x: Array, sizes: Any) -> Array:
    for axis, size in enumerate(sizes, -len(sizes)):
        x = lookup(f"adaptive_{kind}_pool1d")(x.swapaxes(axis, -1), output_size=size)
        x = x.swapaxes(axis, -1)
    return x


for _rank in (2, 3):
    lowers(f"max_pool{_rank}d_with_indices", outputs=1)(partial(_max_pool, _rank))
    lowers(f"avg_pool{_rank}d")(partial(_avg_pool, _rank))
    lowers(f"adaptive_max_pool{_rank}d", outputs=1)(partial(_adaptive, "max"))
    lowers(f"_adaptive_avg_pool{_rank}d")(partial(_adaptive, "avg"))


@lowers("fractional_max_pool2d fractional_max_pool3d", outputs=1)
def _fractional(x: Array, _window: Any, sizes: Any, _draws: Any, *, recorded: Any) -> Array:
    planes = x.shape[: -len(sizes)]
    return jnp.take_along_axis(x.reshape(*planes, -1), recorded[1].reshape(*planes, -1), -1)


def _cubic(t: Any, near: Any, a: float) -> Array:
    """Keys' kernel at a distance t, which is up to 1 where `near` holds and else up to 2."""
    return jnp.where(near, ((a + 2) * t - (a + 3)) * t * t + 1, (((t - 5) * t + 8) * t - 4) * a)


def _weights(old: int, new: int, step: float, half: float, cubic: bool, smooth: bool) -> Array:
    """The (new, old) matrix that resamples one axis."""
    width = max(step, 1.0) if smooth else 1.0
    exact = (np.arange(new)[:, None] + half) * step - half
    # The position is traced too, because a kernel rounds it.
    position = jnp.multiply(np.arange(new)[:, None] + half, step) - half
    # Without antialiasing, the taps that lie beyond an edge read the edge.
    taps = np.arange(old) if smooth else np.arange(-2, old + 2)
    distance = abs(exact - taps) / width
    t = np.sign(exact - taps) * (position - taps) / width
    weights = _cubic(t, distance <= 1, -0.5 if smooth else -0.75) if cubic else 1 - t
    weights = jnp.where(distance <= 1 + cubic, weights, 0.0)
    if smooth:
        return weights / weights.sum(1, keepdims=True)
    return weights @ np.eye(old)[np.clip(taps, 0, old - 1)]


@lowers("upsample_linear1d upsample_bilinear2d upsample_trilinear3d upsample_bicubic2d")
@lowers("_upsample_bilinear2d_aa _upsample_bicubic2d_aa")
def _interpolate(x: Array, sizes: Any, align_corners: bool, *, op: Any, **scales: float) -> Array:
    names = ["scales"] if len(sizes) == 1 else ["scales_d", "scales_h", "scales_w"][-len(sizes) :]
    cubic, smooth = "cubic" in op.name(), "_aa" in op.name()
    for axis, (new, name) in enumerate(zip(sizes, names), 2):
        old = x.shape[axis]
        if old == new and not (name in scales and (cubic or smooth)):
            continue
        step = 1 / scales[name] if name in scales else old / new
        step = (old - 1) / (new - 1) if align_corners and new > 1 else step * (not align_corners)
        half = 0.0 if align_corners and not smooth else 0.5
        weights = _weights(old, new, step, half, cubic, smooth)
        x = jnp.moveaxis(lax.dot_general(x, weights, (((axis,), (1,)), ((), ()))), -1, axis)
    return x


def _padded(position: Array, size: int, padding: int, align_corners: bool) -> Array:
    """A position under the padding modes 0, 1 and 2, which are zeros, border and reflection."""
    low, span = (0.0, size - 1) if align_corners else (-0.5, size)
    if padding == 2 and span:
        position = low + span - abs(jnp.mod(position - low, 2 * span) - span)
    return jnp.clip(position, 0, size - 1) if padding else position


def _taps(grid: Array, size: int, mode: int, padding: int, align_corners: bool) -> list[Any]:
    """The indices and weights along one axis, in the modes bilinear, nearest and bicubic."""
    position = (grid + 1) * ((size - 1) / 2) if align_corners else ((grid + 1) * size - 1) / 2
    position = position if mode == 2 else _padded(position, size, padding, align_corners)
    low = jnp.round(position) if mode == 1 else jnp.floor(position)
    # Halfway between whole numbers, the cast is far from any jump of its own.
    first = (low + jnp.where(above(0.0, low), -0.5, 0.5)).astype(int)
    taps = []
    for k in ((0, 1), (0,), (-1, 0, 1, 2))[mode]:
        t = position - low - k if k <= 0 else low + k - position
        weight = (1 - t, 1.0, _cubic(t, k in (0, 1), -0.75))[mode]
        index = first + k
        if mode == 2 and padding == 2:
            period = max(2 * (size - align_corners), 1)
            index = jnp.minimum(index % period, period - index % period - (not align_corners))
        inside = (index >= 0) & (index < size) | bool(padding)
        taps.append((jnp.clip(index, 0, size - 1), jnp.where(inside, weight, 0.0)))
    return taps


@lowers("grid_sampler_2d grid_sampler_3d")
def _grid_sample(x: Array, grid: Array, *options: Any) -> Array:
    axes = [_taps(grid[..., -1 - k], size, *options) for k, size in enumerate(x.shape[2:])]
    batch, x = np.arange(len(x)).reshape(-1, *[1] * len(axes)), jnp.moveaxis(x, 1, -1)
    corners = (zip(*corner) for corner in itertools.product(*axes))
    terms = [x[batch, *places] * reduce(mul, weights)[..., None] for places, weights in corners]
    return jnp.moveaxis(sum(terms[1:], terms[0]), -1, 1)
