"""tinygrad's operators, under the catalogue's names and arguments."""

from __future__ import annotations

from functools import partial
from typing import Any

import numpy as np
from tinygrad import Tensor, nn

from . import _tables
from ._tables import Operator, affine, along, axes_of, named, only_with, per_axis, require, scan

_own = partial(named, Tensor)
_need = partial(require, "tinygrad")


def _reduction(name: str) -> Operator:
    return lambda x, axis, keepdims, **rest: getattr(x, name)(axis, keepdims, **rest)


def _cumsum(x: Any, axis: int | None, exclusive: bool, reverse: bool) -> Any:
    _need(not exclusive, "exclusive cumsum")
    x, axis = along(x, axis)
    return x.flip(axis).cumsum(axis).flip(axis) if reverse else x.cumsum(axis)


def _conv(kernel: Operator) -> Operator:
    """tinygrad's "2d" kernels take any number of axes, and a padding of pairs, the last first."""

    def conv(x: Any, weight: Any, bias: Any = None, *, padding: Any, **params: Any) -> Any:
        _need(padding != "same", "padding 'same'")
        padding = per_axis(0 if padding == "valid" else padding, weight.ndim - 2)
        pairs = tuple(p for p in padding[::-1] for _ in range(2))
        y = kernel(x if x.ndim == weight.ndim else x[None], weight, bias, padding=pairs, **params)
        return y if x.ndim == weight.ndim else y[0]

    return conv


def _pool(kernel: Operator, rank: int) -> Operator:
    return lambda x, kernel_size, **params: kernel(x, per_axis(kernel_size, rank), **params)


def _layer_norm(x: Any, *weights: Any, eps: float, normalized_shape: Any) -> Any:
    axes = tuple(range(-_tables.normalized_rank(weights, normalized_shape), 0))
    return affine(x.layernorm(axes, eps), *weights)


def _rms_norm(x: Any, *weights: Any, eps: float, normalized_shape: Any) -> Any:
    rows = x.flatten(-_tables.normalized_rank(weights, normalized_shape))
    layer = nn.RMSNorm(rows.shape[-1], eps, elementwise_affine=False)
    return affine(layer(rows).reshape(x.shape), *weights)


def _channel_norm(make: Operator) -> Operator:
    def norm(x: Any, *weights: Any, **params: Any) -> Any:
        y = make(x.shape[1], affine=False, **params)(x)
        return affine(y, *(a.reshape(-1, *[1] * (x.ndim - 2)) for a in weights))

    return norm


def _attention(q: Any, k: Any, v: Any, mask: Any = None, *, is_causal: bool, scale: Any) -> Any:
    _need(mask is None or not is_causal, "causal attention with a mask")
    q = q if scale is None else q * (scale * q.shape[-1] ** 0.5)
    grouped = min(q.ndim, k.ndim) > 2 and q.shape[-3] > k.shape[-3]
    return q.scaled_dot_product_attention(k, v, mask, is_causal=is_causal, enable_gqa=grouped)


def _cross_entropy(x: Any, target: Any, weight: Any = None, **params: Any) -> Any:
    _need(weight is None, "cross entropy with class weights")
    ignore_index = params.pop("ignore_index")
    if target.is_floating_point():
        return x.cross_entropy(target, **params)
    # tinygrad takes −1 to mean that nothing is ignored.
    _need(ignore_index != -1, "cross entropy that ignores the class −1")
    x = x.permute(0, *range(2, x.ndim), 1) if x.ndim > 2 else x
    return x.sparse_categorical_crossentropy(target, ignore_index, **params)


def _wrapped(indices: Any, size: int) -> Any:
    """Make negative indices positive, since tinygrad's gather and scatter ignore them."""
    return (indices < 0).where(indices + size, indices)


def _pad(x: Any, pad_width: Any, mode: str) -> Any:
    pairs = tuple(map(tuple, np.broadcast_to(pad_width, (x.ndim, 2)).tolist()))
    return x.pad(pairs, {"edge": "replicate", "wrap": "circular"}.get(mode, mode))


def _split(x: Any, indices_or_sections: Any, axis: int) -> Any:
    return x.split(list(map(len, np.split(np.arange(x.shape[axis]), indices_or_sections))), axis)


def _qr(a: Any) -> Any:
    (q, r), rank = a.qr(), min(a.shape[-2:])
    signs = (r.diagonal(0, -2, -1) < 0).where(-1, 1)
    return q[..., :rank] * signs.unsqueeze(-2), signs.unsqueeze(-1) * r[..., :rank, :].triu()


OPERATORS: dict[str, Operator] = {
    # Elementwise maths
    **_own("sin cos tan sinh cosh tanh exp exp2 log log2 log10 sqrt rsqrt square reciprocal abs"),
    **_own("add mod fmod maximum minimum copysign logaddexp lerp floor ceil trunc round sign erf"),
    "arccos": Tensor.acos,
    "arccosh": Tensor.acosh,
    "arcsin": Tensor.asin,
    "arcsinh": Tensor.asinh,
    "arctan": Tensor.atan,
    "arctanh": Tensor.atanh,
    "clip": lambda x, min, max: x.clip(min, max),
    "divide": Tensor.div,
    "multiply": Tensor.mul,
    "negative": Tensor.neg,
    "power": Tensor.pow,
    "subtract": Tensor.sub,
    # Activations
    **_own("relu relu6 elu selu celu silu mish sigmoid softplus softsign gelu quick_gelu"),
    **_own("hardsigmoid hardswish hardtanh"),
    "leaky_relu": lambda x, negative_slope: x.leaky_relu(negative_slope),
    "log_sigmoid": Tensor.logsigmoid,
    # Reductions, scans and order
    **_tables.rows(_reduction, "sum mean prod max min var std logsumexp"),
    "cummax": lambda x, axis: Tensor.cummax(*along(x, axis))[0],
    "cummin": lambda x, axis: Tensor.cummin(*along(x, axis))[0],
    "cumprod": scan(Tensor.cumprod),
    "cumsum": _cumsum,
    "logcumsumexp": scan(Tensor.logcumsumexp),
    "sort": lambda x, axis, descending: x.sort(axis, descending)[0],
    "top_k": lambda x, k, axis, largest: x.topk(k, axis, largest)[0],
    # Shapes and indexing
    **_own("where masked_fill"),
    "broadcast_to": lambda x, shape: x.expand(tuple(shape)),
    "concatenate": lambda *arrays, axis: Tensor.cat(*arrays, dim=axis),
    "diagonal": lambda x, offset, axis1, axis2: x.diagonal(offset, axis1, axis2),
    "embedding": only_with("tinygrad", lambda indices, weight: weight[indices], padding_idx=None),
    "expand_dims": lambda x, axis: x.unsqueeze(axis),
    "flip": lambda x, axis: x.flip(axes_of(x, axis)),
    "gather": lambda x, indices, axis: x.gather(axis, _wrapped(indices, x.shape[axis])),
    "pad": _pad,
    "repeat": lambda x, repeats, axis: x.repeat_interleave(repeats, axis),
    "reshape": lambda x, shape: x.reshape(shape),
    "roll": lambda x, shift, axis: x.roll(shift, axis),
    "scatter": lambda x, indices, source, axis: x.scatter(
        axis, _wrapped(indices, x.shape[axis]), source
    ),
    "scatter_add": lambda x, indices, source, axis: x.scatter_reduce(
        axis, _wrapped(indices, x.shape[axis]), source, "sum"
    ),
    "slice": _tables.slice_axis,
    "split": _split,
    "squeeze": lambda x, axis: x.reshape(np.broadcast_to(0, x.shape).squeeze(axis).shape),
    "stack": lambda *arrays, axis: Tensor.stack(*arrays, dim=axis),
    "take": _tables.take_by_indexing,
    "tile": lambda x, reps: x.repeat([1] * (x.ndim - np.size(reps)) + np.ravel(reps).tolist()),
    "transpose": lambda x, axes: x.permute(tuple(range(x.ndim)[::-1] if axes is None else axes)),
    "tril": lambda x, k: x.tril(k),
    "triu": lambda x, k: x.triu(k),
    # Layers and losses
    **_own("matmul dot softmax log_softmax softmin nll_loss"),
    **{f"conv{n}d": _conv(Tensor.conv2d) for n in (1, 2, 3)},
    **{f"conv_transpose{n}d": _conv(Tensor.conv_transpose2d) for n in (1, 2, 3)},
    **{f"avg_pool{n}d": _pool(Tensor.avg_pool2d, n) for n in (1, 2, 3)},
    **{f"max_pool{n}d": _pool(Tensor.max_pool2d, n) for n in (1, 2, 3)},
    "attention": _attention,
    "batch_norm": _channel_norm(partial(nn.BatchNorm, track_running_stats=False)),
    "binary_cross_entropy": Tensor.binary_crossentropy,
    "binary_cross_entropy_with_logits": Tensor.binary_crossentropy_logits,
    "cross_entropy": _cross_entropy,
    "group_norm": _channel_norm(
        lambda size, num_groups, **rest: nn.GroupNorm(num_groups, size, **rest)
    ),
    "instance_norm": _channel_norm(nn.InstanceNorm),
    "interpolate": lambda x, size, mode, align_corners: x.interpolate(
        per_axis(size, x.ndim - 2), mode if mode == "nearest" else "linear", align_corners
    ),
    "layer_norm": _layer_norm,
    "linear": lambda x, weight, bias=None: x.linear(weight.T, bias),
    "normalize": lambda x, p, axis, eps: x.normalize(p, axis, eps),
    "qr": _qr,
    "rms_norm": _rms_norm,
}
