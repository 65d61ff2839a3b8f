"""MLX's operators, under the catalogue's names and arguments."""

from __future__ import annotations

from functools import partial
from typing import Any

import mlx.core as mx
import numpy as np
from mlx import nn

from . import _tables
from ._tables import (
    Operator,
    affine,
    at_axis,
    named,
    normalized_rank,
    only_with,
    require,
    slice_axis,
)

_need = partial(require, "MLX")
_channels_last = partial(_tables.channels_last, mx.transpose)


def _conv(x: Any, weight: Any, bias: Any = None, *, padding: Any, **params: Any) -> Any:
    _need(padding != "same", "padding 'same'")
    rank, filters = weight.ndim - 2, mx.moveaxis(weight, 1, -1)
    kernel = partial(getattr(mx, f"conv{rank}d"), padding=0 if padding == "valid" else padding)
    return _channels_last(lambda x: affine(kernel(x, filters, **params), bias=bias), x, rank)


def _conv_transpose(x: Any, weight: Any, bias: Any = None, **params: Any) -> Any:
    rank, (inputs, outputs, *window) = weight.ndim - 2, weight.shape
    grouped = weight.reshape(params["groups"], -1, outputs, *window)
    filters = mx.moveaxis(grouped, 1, -1).reshape(-1, *window, inputs // params["groups"])
    kernel = getattr(mx, f"conv_transpose{rank}d")
    return _channels_last(lambda x: affine(kernel(x, filters, **params), bias=bias), x, rank)


def _pool(kind: str, rank: int) -> Operator:
    def pool(x: Any, kernel_size: Any, stride: Any, padding: Any, **params: Any) -> Any:
        plain = np.max(params.get("dilation", 1)) == 1 and not params["ceil_mode"]
        _need(plain, "pooling with dilation or ceil_mode")
        _need(params.get("count_include_pad", True) or not np.any(padding), "such average")
        layer = getattr(nn, f"{kind}Pool{rank}d")(kernel_size, stride, padding)
        return _channels_last(layer, x, rank)

    return pool


def _over_last_axes(kernel: Operator, count: int) -> Operator:
    """A kernel that normalises the last axis, with `count` optional arrays, for several axes."""

    def norm(x: Any, *weights: Any, eps: float, normalized_shape: Any) -> Any:
        axes = normalized_rank(weights, normalized_shape)
        flat = [a.flatten() for a in weights] + [None] * (count - len(weights))
        return kernel(x.flatten(-axes), *flat, eps).reshape(x.shape)

    return norm


def _channel_norm(make: Operator) -> Operator:
    def norm(x: Any, weight: Any = None, bias: Any = None, **params: Any) -> Any:
        layer, rows = make(x.shape[1], affine=False, **params), x.reshape(*x.shape[:2], -1)
        return _channels_last(lambda x: affine(layer(x), weight, bias), rows, 1).reshape(x.shape)

    return norm


def _attention(q: Any, k: Any, v: Any, mask: Any = None, *, is_causal: bool, scale: Any) -> Any:
    _need(q.ndim == 4, "attention on other than four axes")
    if is_causal:
        _need(mask is None, "causal attention with a mask")
        # MLX's own causal mask aligns the last query with the last key.
        square = q.shape[-2] == k.shape[-2]
        mask = "causal" if square else mx.tri(q.shape[-2], k.shape[-2], 0, mx.bool_)
    scale = q.shape[-1] ** -0.5 if scale is None else scale
    return mx.fast.scaled_dot_product_attention(q, k, v, scale=scale, mask=mask)


def _rope(x: Any, *tables: Any, base: float, interleaved: bool) -> Any:
    _need(not tables, "rope with tables of cosines and sines")
    rows = x.reshape(-1, *x.shape[-2:])
    y = mx.fast.rope(rows, x.shape[-1], traditional=interleaved, base=base, scale=1.0, offset=0)
    return y.reshape(x.shape)


def _interpolate(x: Any, size: Any, mode: str, align_corners: bool) -> Any:
    factors = np.divide(size, x.shape[2:])
    whole = not np.any(factors % 1)
    _need(whole or mode != "nearest", "nearest resampling by a fraction with this rounding")
    _need(not np.any(np.floor(factors * x.shape[2:]) - size), "resampling to this size")
    mode = mode if mode == "nearest" else "linear"
    return _channels_last(nn.Upsample(tuple(factors.tolist()), mode, align_corners), x, x.ndim - 2)


def _class_loss(kernel: Operator) -> Operator:
    def loss(x: Any, target: Any, weight: Any = None, *, ignore_index: int, **params: Any) -> Any:
        _need(weight is None, "class weights")
        if not mx.issubdtype(target.dtype, mx.floating):
            _need(not (target == ignore_index).any().item(), "ignore_index")
        elif target.ndim > 2:
            target = mx.moveaxis(target, 1, -1)
        return kernel(mx.moveaxis(x, 1, -1) if x.ndim > 2 else x, target, **params)

    return loss


def _norm(x: Any, ord: float, axis: Any, keepdims: bool) -> Any:
    if axis is None:
        y = mx.linalg.norm(x.flatten(), ord)
        return y.reshape((1,) * x.ndim) if keepdims else y
    _need(np.size(axis) == 1 or (np.size(axis), ord) == (2, 2), "such norm of several axes")
    return mx.linalg.norm(x, ord if np.size(axis) == 1 else "fro", axis, keepdims)


def _sort(x: Any, axis: int, descending: bool) -> Any:
    return mx.flip(mx.sort(x, axis), axis) if descending else mx.sort(x, axis)


def _top_k(x: Any, k: int, axis: int, largest: bool) -> Any:
    return _sort(mx.topk(x, k, axis) if largest else -mx.topk(-x, k, axis), axis, largest)


def _kthvalue(x: Any, k: int, axis: int, keepdims: bool) -> Any:
    y = mx.take(mx.partition(x, k - 1, axis), k - 1, axis)
    return mx.expand_dims(y, axis) if keepdims else y


def _full_index(indices: Any, axis: int) -> tuple[Any, ...]:
    return tuple(map(mx.array, _tables.full_index(indices, axis)))


def _cropped(source: Any, indices: Any) -> Any:
    return source[tuple(map(slice, indices.shape))] if source.ndim else source


def _pad(x: Any, pad_width: Any, mode: Any) -> Any:
    _need(mode != "wrap", "padding in mode 'wrap'")
    return mx.pad(x, list(map(tuple, np.broadcast_to(pad_width, (x.ndim, 2)).tolist())), mode)


def _fourier(name: str) -> Operator:
    return lambda x, norm, **params: getattr(mx.fft, name)(x, norm=norm or "backward", **params)


OPERATORS: dict[str, Operator] = {
    # Elementwise maths
    **named(mx, "sin cos tan sinh cosh tanh arcsin arccos arctan arcsinh arccosh arctanh"),
    **named(mx, "exp expm1 log log2 log10 log1p sqrt rsqrt square reciprocal abs negative"),
    **named(mx, "add subtract multiply divide power maximum minimum arctan2 logaddexp"),
    **named(mx, "radians degrees floor ceil trunc round sign erf erfinv sigmoid"),
    "clip": lambda x, min, max: mx.clip(x, min, max),
    "mod": mx.remainder,
    # Activations
    **named(nn, "relu relu6 leaky_relu elu selu celu silu mish log_sigmoid softsign"),
    **named(nn, "hardswish softshrink"),
    "gelu": lambda x, approximate: (nn.gelu_approx if approximate == "tanh" else nn.gelu)(x),
    "hardshrink": nn.hard_shrink,
    "hardtanh": nn.hard_tanh,
    "prelu": lambda x, weight: nn.prelu(
        x, weight.reshape(() if weight.size == 1 else (-1, *[1] * (x.ndim - 2)))
    ),
    "quick_gelu": nn.gelu_fast_approx,
    "softplus": lambda x, beta: nn.softplus(x) if beta == 1 else nn.softplus(beta * x) / beta,
    "squared_relu": nn.relu2,
    # Reductions, scans and order
    **named(mx, "sum mean prod max min logsumexp median cumprod cummax cummin logcumsumexp diff"),
    "cumsum": lambda x, axis, exclusive, reverse: mx.cumsum(
        x, axis, reverse=reverse, inclusive=not exclusive
    ),
    "kthvalue": _kthvalue,
    "norm": _norm,
    "sort": _sort,
    "std": lambda x, axis, keepdims, correction: mx.std(x, axis, keepdims, correction),
    "top_k": _top_k,
    "var": lambda x, axis, keepdims, correction: mx.var(x, axis, keepdims, correction),
    # Shapes and indexing
    **named(mx, "squeeze expand_dims broadcast_to flip roll repeat split tril triu diagonal"),
    **named(mx, "where take take_along_axis"),
    "concatenate": lambda *arrays, axis: mx.concatenate(list(arrays), axis),
    "embedding": only_with("MLX", lambda indices, weight: weight[indices], padding_idx=None),
    "gather": lambda x, indices, axis: x[_full_index(indices, axis)],
    "index_add": lambda x, indices, source, axis, alpha: x.at[at_axis(x, axis, indices)].add(
        alpha * source
    ),
    "pad": _pad,
    "reshape": lambda x, shape: x.reshape(np.ravel(shape).tolist()),
    "scatter": lambda x, indices, source, axis: mx.put_along_axis(
        x, indices, _cropped(source, indices), axis
    ),
    "scatter_add": lambda x, indices, source, axis: x.at[_full_index(indices, axis)].add(
        _cropped(source, indices)
    ),
    "slice": slice_axis,
    "stack": lambda *arrays, axis: mx.stack(list(arrays), axis),
    "tile": lambda x, reps: mx.tile(x, reps),
    "transpose": lambda x, axes: x.T if axes is None else mx.transpose(x, axes),
    # Layers and losses
    **named(nn, "log_softmax softmin glu"),
    **named(nn.losses, "mse_loss l1_loss huber_loss smooth_l1_loss margin_ranking_loss"),
    **{f"conv{n}d": _conv for n in (1, 2, 3)},
    **{f"conv_transpose{n}d": _conv_transpose for n in (1, 2, 3)},
    **{f"avg_pool{n}d": _pool("Avg", n) for n in (1, 2, 3)},
    **{f"max_pool{n}d": _pool("Max", n) for n in (1, 2, 3)},
    "attention": _attention,
    "batch_norm": _channel_norm(partial(nn.BatchNorm, track_running_stats=False)),
    "binary_cross_entropy": partial(nn.losses.binary_cross_entropy, with_logits=False),
    "binary_cross_entropy_with_logits": nn.losses.binary_cross_entropy,
    "cosine_similarity": lambda a, b, axis, eps: nn.losses.cosine_similarity_loss(
        *mx.broadcast_arrays(a, b), axis, eps
    ),
    "cross_entropy": _class_loss(nn.losses.cross_entropy),
    "gaussian_nll_loss": lambda x, target, var, reduction: nn.losses.gaussian_nll_loss(
        *mx.broadcast_arrays(x, target, var[..., None] if var.shape == x.shape[:-1] else var),
        eps=0.0,
        reduction=reduction,
    ),
    "group_norm": _channel_norm(
        lambda dims, num_groups, **rest: nn.GroupNorm(
            num_groups, dims, pytorch_compatible=True, **rest
        )
    ),
    "instance_norm": _channel_norm(nn.InstanceNorm),
    "interpolate": _interpolate,
    "layer_norm": _over_last_axes(mx.fast.layer_norm, 2),
    "linear": lambda x, weight, bias=None: (
        x @ weight.T if bias is None else mx.addmm(bias, x, weight.T)
    ),
    "matmul": mx.matmul,
    "nll_loss": _class_loss(nn.losses.nll_loss),
    "rms_norm": _over_last_axes(mx.fast.rms_norm, 1),
    "rope": _rope,
    "softmax": mx.softmax,
    # Linear algebra. No factorisation has a gradient.
    **named(mx, "kron vecdot outer tensordot trace"),
    "cross": mx.linalg.cross,
    "dot": mx.inner,
    "matrix_norm": lambda a, ord: mx.linalg.norm(a, ord, [-2, -1]),
    # Complex numbers and Fourier transforms
    **named(mx, "real imag conj"),
    **{name: _fourier(name) for name in ["fft", "ifft", "rfft", "irfft", "fft2", "ifft2", "rfft2"]},
}
