"""Pooling over the last one, two or three axes, with PyTorch's parameters."""

from collections.abc import Callable
from functools import reduce
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from gradoracle._catalogue._tensors import Sizes, per_axis, tied
from gradoracle._core.domains import Sample
from gradoracle._core.op import Op, define


class _Windows(NamedTuple):
    """The windows along one axis."""

    size: int
    stride: int
    padding: int
    dilation: int
    length: int
    ceil_mode: bool

    @property
    def span(self) -> int:
        return self.dilation * (self.size - 1) + 1

    @property
    def starts(self) -> np.ndarray:
        """Where each window begins. Under `ceil_mode` the last may hang over the padding."""
        last = self.length + self.padding - self.span
        if self.ceil_mode:
            last = min(last + self.stride - 1, self.length - 1)
        return np.arange(-self.padding, last + 1, self.stride)

    def counts(self, with_padding: bool) -> np.ndarray:
        """How many elements each window holds."""
        border = self.padding if with_padding else 0
        ends = np.minimum(self.starts + self.size, self.length + border)
        return ends - np.maximum(self.starts, -border)


def _windows(
    x: Array,
    rank: int,
    size: Sizes,
    stride: Sizes | None,
    padding: Sizes,
    dilation: Sizes,
    ceil_mode: bool,
) -> list[_Windows]:
    _check_rank(x, rank)
    options = zip(
        per_axis("kernel_size", size, rank),
        per_axis("stride", size if stride is None else stride, rank),
        per_axis("padding", padding, rank, 0),
        per_axis("dilation", dilation, rank),
        x.shape[-rank:],
    )
    windows = [_Windows(*option, ceil_mode) for option in options]
    if any(2 * w.padding > w.span or not len(w.starts) for w in windows):
        raise ValueError("the window must fit the padded input, and be twice the padding or more")
    return windows


def _check_rank(x: Array, rank: int) -> None:
    if x.ndim < rank:
        raise ValueError(f"x must have at least {rank} dimensions")


def _reduce(x: Array, start: float, combine: Callable[..., Any], windows: list[_Windows]) -> Array:
    ones = [1] * (x.ndim - len(windows))
    pads = [(w.padding, max(0, int(w.starts[-1]) + w.span - w.length)) for w in windows]
    return lax.reduce_window(
        x,
        start,
        combine,
        ones + [w.size for w in windows],
        ones + [w.stride for w in windows],
        [(0, 0)] * len(ones) + pads,
        window_dilation=ones + [w.dilation for w in windows],
    )


def _max_pool(rank: int, *samples: Sample) -> Op:
    @define(name=f"max_pool{rank}d", samples=samples)
    def pool(
        x: Array,
        *,
        kernel_size: Sizes,
        stride: Sizes | None = None,
        padding: Sizes = 0,
        dilation: Sizes = 1,
        ceil_mode: bool = False,
    ) -> Array:
        """The largest element of each window. The stride is by default the window's size."""
        windows = _windows(x, rank, kernel_size, stride, padding, dilation, ceil_mode)
        return _reduce(x, -np.inf, lax.max, windows)

    return pool


def _avg_pool(rank: int, *samples: Sample) -> Op:
    @define(name=f"avg_pool{rank}d", samples=samples)
    def pool(
        x: Array,
        *,
        kernel_size: Sizes,
        stride: Sizes | None = None,
        padding: Sizes = 0,
        ceil_mode: bool = False,
        count_include_pad: bool = True,
    ) -> Array:
        """The mean of each window. The stride is by default the window's size."""
        windows = _windows(x, rank, kernel_size, stride, padding, 1, ceil_mode)
        counts = reduce(np.multiply.outer, [w.counts(count_include_pad) for w in windows])
        return _reduce(x, 0.0, lax.add, windows) / counts.astype(float)

    return pool


def _adaptive(kind: str, combine: Callable[..., Array], rank: int, *samples: Sample) -> Op:
    def pool(x: Array, *, output_size: Sizes) -> Array:
        _check_rank(x, rank)
        for axis, new in enumerate(per_axis("output_size", output_size, rank), x.ndim - rank):
            old = x.shape[axis]
            ranges = [(i * old // new, -(-(i + 1) * old // new)) for i in range(new)]
            parts = [combine(lax.slice_in_dim(x, *ends, axis=axis), axis) for ends in ranges]
            x = jnp.stack(parts, axis)
        return x

    pool.__doc__ = f"The {combine.__name__} of each of `output_size` windows that cover x."
    return define(name=f"adaptive_{kind}_pool{rank}d", samples=samples)(pool)


max_pool1d = _max_pool(
    1,
    Sample((2, 2, 7), kernel_size=2),
    Sample((1, 2, 8), kernel_size=3, stride=2, padding=1, dilation=2, ceil_mode=True),
)
max_pool2d = _max_pool(
    2,
    Sample((1, 2, 4, 5), kernel_size=2),
    Sample((1, 1, 5, 5), kernel_size=3, stride=2, padding=1),
    Sample((1, 1, 4, 4), kernel_size=2, prepare=tied, label="ties"),
)
max_pool3d = _max_pool(3, Sample((1, 1, 3, 4, 4), kernel_size=2, stride=(1, 2, 2)))
avg_pool1d = _avg_pool(
    1,
    Sample((2, 2, 7), kernel_size=2),
    Sample((1, 2, 8), kernel_size=3, stride=2, padding=1, ceil_mode=True),
)
avg_pool2d = _avg_pool(
    2,
    Sample((1, 2, 4, 5), kernel_size=2),
    Sample((1, 1, 5, 5), kernel_size=3, stride=2, padding=1, count_include_pad=False),
)
avg_pool3d = _avg_pool(3, Sample((1, 1, 3, 4, 4), kernel_size=2, stride=(1, 2, 2)))
adaptive_avg_pool1d = _adaptive("avg", jnp.mean, 1, Sample((2, 2, 7), output_size=3))
adaptive_avg_pool2d = _adaptive(
    "avg", jnp.mean, 2, Sample((1, 2, 5, 4), output_size=(3, 2)), Sample((2, 3, 3), output_size=1)
)
adaptive_max_pool1d = _adaptive("max", jnp.max, 1, Sample((2, 2, 7), output_size=3))
adaptive_max_pool2d = _adaptive("max", jnp.max, 2, Sample((1, 2, 5, 4), output_size=(3, 2)))
