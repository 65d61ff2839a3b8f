"""TVM Relax's operators, under the catalogue's names and arguments."""

import math
from typing import Any

import numpy as np
from tvm import relax
from tvm.relax import op

from ._tables import Operator, named, only_with, per_axis
from .base import Unsupported


def _shape(x: Any) -> tuple[int, ...]:
    return tuple(map(int, x.ty.shape))


def _like(x: Any, value: float) -> Any:
    return relax.const(value, str(x.ty.dtype))


def emit(expression: Any) -> Any:
    """Bind an expression to a variable in the function being built, which gives it a type."""
    return relax.BlockBuilder.current().emit(expression)


def _var(x: Any, axis: Any, keepdims: bool, correction: float) -> Any:
    y = emit(op.variance(x, axis, keepdims))
    count = math.prod(_shape(x)) // max(math.prod(_shape(y)), 1)
    return y * _like(x, count) / _like(x, max(count - correction, 0)) if correction else y


def _take(x: Any, indices: Any, axis: int | None) -> Any:
    """Relax's gradient reads and writes out of bounds unless axis and indices count from 0."""
    if axis is None:
        x, axis = emit(op.reshape(x, (math.prod(_shape(x)),))), 0
    shape, axis = _shape(x), axis % x.ty.ndim
    rows = op.take(x, op.floor_mod(op.flatten(indices), _like(indices, shape[axis])), axis, "clip")
    full = (*shape[:axis], *_shape(indices), *shape[axis + 1 :])
    return rows if indices.ty.ndim == 1 else op.reshape(rows, full)


def _cross_entropy(x: Any, target: Any, *weight: Any, label_smoothing: float, **rest: Any) -> Any:
    logs = op.nn.log_softmax(x, min(1, x.ty.ndim - 1))
    if label_smoothing:
        raise Unsupported("Relax has no label smoothing")
    if "int" in str(target.ty.dtype):
        return op.nn.nll_loss(logs, target, *weight, **rest)
    if weight or rest["reduction"] != "mean" or x.ty.ndim > 2:
        raise Unsupported("Relax's cross entropy of probabilities is a plain mean over rows")
    return op.nn.cross_entropy_with_logits(logs, target)


def _batched(function: Operator) -> Operator:
    """Relax's images have exactly four axes, and the catalogue's any number of leading ones."""

    def call(x: Any, *arrays: Any, **params: Any) -> Any:
        shape = _shape(x)
        if len(shape) == 4:
            return function(x, *arrays, **params)
        images = emit(op.reshape(x, (math.prod(shape[:-3]), *(1, *shape)[-3:])))
        y = emit(function(images, *arrays, **params))
        return op.reshape(y, (*shape[:-3], *_shape(y)[1:][-len(shape) :]))

    return call


def _conv2d(
    x: Any, weight: Any, bias: Any = None, *, stride: Any, padding: Any, dilation: Any, groups: int
) -> Any:
    stride, dilation = per_axis(stride, 2), per_axis(dilation, 2)
    if padding == "same":
        sizes = zip(_shape(x)[2:], _shape(weight)[2:], stride, dilation)
        totals = [max(d * (k - 1) - (n - 1) % s, 0) for n, k, s, d in sizes]
        pads = [t // 2 for t in totals] + [t - t // 2 for t in totals]
    else:
        pads = list(per_axis(0 if padding == "valid" else padding, 2))
    y = op.nn.conv2d(x, weight, stride, pads, dilation, groups)
    return y if bias is None else y + op.reshape(bias, (*_shape(bias), 1, 1))


def _pool(function: Operator) -> Operator:
    def pool(
        x: Any, kernel_size: Any, stride: Any, padding: Any, dilation: Any = 1, **rest: Any
    ) -> Any:
        sizes = (per_axis(v, 2) for v in (kernel_size, stride or kernel_size, padding, dilation))
        return function(x, *sizes, **rest)

    return _batched(pool)


OPERATORS: dict[str, Operator] = {
    # Elementwise
    **named(op, "abs cos exp log negative sigmoid sin sqrt tanh add subtract multiply"),
    **named(op, "divide power maximum minimum where astype full_like"),
    **named(op.nn, "relu silu"),
    "masked_fill": lambda x, mask, value: op.where(mask, op.full_like(x, _like(x, value)), x),
    # Reductions
    **named(op, "mean sum"),
    "cumsum": only_with("Relax", op.cumsum, reverse=False),
    "var": _var,
    # Shapes and indexing
    **named(op, "broadcast_to expand_dims split triu"),
    "concatenate": lambda *arrays, axis: op.concat(arrays, axis),
    "embedding": only_with("Relax", lambda indices, w: _take(w, indices, 0), padding_idx=None),
    "reshape": lambda x, shape: op.reshape(x, np.ravel(shape).tolist()),
    "take": _take,
    "transpose": op.permute_dims,
    # Layers and losses
    **named(op, "linear matmul"),
    **named(op.nn, "softmax log_softmax nll_loss"),
    "avg_pool2d": _pool(op.nn.avg_pool2d),
    "conv2d": _batched(_conv2d),
    "cross_entropy": _cross_entropy,
    "dot": op.matmul,
    "max_pool2d": _pool(op.nn.max_pool2d),
}
