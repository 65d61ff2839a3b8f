"""Convolutions, in PyTorch's layout: x is (N, C, …), or (C, …) without a batch."""

from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from gradoracle._catalogue._tensors import Sizes, one_of, per_axis
from gradoracle._core.domains import Sample
from gradoracle._core.op import Op, define


def _correlate(x: Array, weight: Array, bias: Array | None, **options: Any) -> Array:
    batched = x.ndim == weight.ndim
    x = (x if batched else x[None]).astype(jnp.result_type(x, weight))
    y = lax.conv_general_dilated(x, weight.astype(x.dtype), **options)
    y = y if bias is None else y + bias.reshape(y.shape[1], *[1] * (y.ndim - 2))
    return y if batched else y[0]


def _check_ranks(x: Array, weight: Array, rank: int) -> None:
    if weight.ndim != rank + 2 or x.ndim not in (rank + 1, rank + 2):
        raise ValueError(f"x and weight must have {rank + 2} dimensions")


def _convolution(rank: int, *samples: Sample) -> Op:
    @define(name=f"conv{rank}d", samples=samples)
    def convolve(
        x: Array,
        weight: Array,
        bias: Array | None = None,
        *,
        stride: Sizes = 1,
        padding: Sizes | str = 0,
        dilation: Sizes = 1,
        groups: int = 1,
    ) -> Array:
        """The cross-correlation of x with weight, which is (out, in / groups, …), plus bias."""
        _check_ranks(x, weight, rank)
        if isinstance(padding, str):
            one_of("padding", padding, "same", "valid")
        return _correlate(
            x,
            weight,
            bias,
            window_strides=per_axis("stride", stride, rank),
            padding=padding.upper()
            if isinstance(padding, str)
            else [(p, p) for p in per_axis("padding", padding, rank, 0)],
            rhs_dilation=per_axis("dilation", dilation, rank),
            feature_group_count=groups,
        )

    return convolve


def _transposed(rank: int, *samples: Sample) -> Op:
    @define(name=f"conv_transpose{rank}d", samples=samples)
    def convolve(
        x: Array,
        weight: Array,
        bias: Array | None = None,
        *,
        stride: Sizes = 1,
        padding: Sizes = 0,
        output_padding: Sizes = 0,
        groups: int = 1,
        dilation: Sizes = 1,
    ) -> Array:
        """The adjoint of a convolution with weight, which is (in, out / groups, …), plus bias."""
        _check_ranks(x, weight, rank)
        inputs, outputs, *window = weight.shape
        grouped = weight.reshape(groups, inputs // groups, outputs, *window).swapaxes(1, 2)
        weight = jnp.flip(grouped.reshape(groups * outputs, -1, *window), range(2, rank + 2))
        spacing = per_axis("dilation", dilation, rank)
        cuts = per_axis("padding", padding, rank, 0)
        edges = [d * (size - 1) - cut for size, d, cut in zip(window, spacing, cuts)]
        extras = per_axis("output_padding", output_padding, rank, 0)
        return _correlate(
            x,
            weight,
            bias,
            window_strides=(1,) * rank,
            padding=[(edge, edge + extra) for edge, extra in zip(edges, extras)],
            lhs_dilation=per_axis("stride", stride, rank),
            rhs_dilation=spacing,
            feature_group_count=groups,
        )

    return convolve


conv1d = _convolution(
    1,
    Sample((2, 2, 6), (3, 2, 3), (3,)),
    Sample((1, 4, 7), (4, 1, 2), stride=2, padding=1, dilation=2, groups=4),
)
conv2d = _convolution(
    2,
    Sample((2, 2, 4, 3), (2, 2, 3, 2), (2,), padding=1),
    Sample((1, 4, 5, 4), (2, 2, 2, 2), stride=(2, 1), dilation=(1, 2), groups=2),
    Sample((1, 3, 4), (2, 1, 3, 3), padding="same"),
)
conv3d = _convolution(3, Sample((1, 2, 3, 3, 3), (2, 2, 2, 1, 2), (2,), stride=(1, 2, 1)))
conv_transpose1d = _transposed(
    1,
    Sample((2, 2, 4), (2, 3, 3), (3,)),
    Sample((1, 4, 3), (4, 1, 2), stride=2, padding=1, output_padding=1, groups=2, dilation=2),
)
conv_transpose2d = _transposed(
    2, Sample((1, 2, 3, 2), (2, 2, 3, 2), (2,), stride=2, padding=(1, 0))
)
conv_transpose3d = _transposed(3, Sample((1, 2, 2, 2, 2), (2, 1, 2, 1, 2), (1,), stride=(1, 2, 1)))
