"""MXNet's operators: those of `mx.nd`, then those of `mx.np` and Gluon that it lacks."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import mxnet as mx
import numpy as np
from mxnet import gluon, nd

from ._tables import Operator, named, only_with, per_axis, require, rows

_need = partial(require, "MXNet")
_only_with = partial(only_with, "MXNet")


def _fit(y: Any, shape: Sequence[int]) -> Any:
    """Reshape `y`. This also mends scalars, to which `mx.nd` gives the shape (1,)."""
    return y if y.shape == tuple(shape) else y.as_np_ndarray().reshape(shape).as_nd_ndarray()


def _numpy(name: str) -> Operator:
    """An operator of `mx.np`, which older releases may lack."""

    def call(*arrays: Any, **params: Any) -> Any:
        function = getattr(mx.np, name, None) or getattr(mx.np.linalg, name, None)
        _need(function, f"{name} in version {mx.__version__}")
        y = function(*(x.as_np_ndarray() for x in arrays), **params)  # type: ignore[misc]
        return [x.as_nd_ndarray() for x in y] if isinstance(y, list) else y.as_nd_ndarray()

    return call


def _binary(same: Operator, broadcast: Operator) -> Operator:
    """Choose between MXNet's two kernels. Only the one for equal shapes has higher orders."""
    return lambda a, b: (same if a.shape == b.shape else broadcast)(a, b)


def _reduction(reduce: Operator) -> Operator:
    def call(x: Any, axis: Any, keepdims: bool, **params: Any) -> Any:
        _need(x.size and axis != (), "reduction of an empty array, or over no axes")
        shape = np.broadcast_to(False, x.shape).any(axis, keepdims=keepdims).shape
        return _fit(reduce(_fit(x, x.shape or (1,)), axis=axis, keepdims=keepdims, **params), shape)

    return call


def _norm(x: Any, ord: float, **params: Any) -> Any:
    _need(ord in (1, 2), "norm but the first and the second")
    return _reduction(nd.norm)(x, ord=int(ord), **params)


def _moment(name: str) -> Operator:
    def call(x: Any, correction: float, **params: Any) -> Any:
        _need(correction == int(correction), "fractional correction")
        return _numpy(name)(x, ddof=int(correction), **params)

    return call


def _rectifier(kind: str, x: Any, *slopes: Any, **params: Any) -> Any:
    _need(x.size, "LeakyReLU of an empty array")
    return _fit(nd.LeakyReLU(_fit(x, x.shape or (1,)), *slopes, act_type=kind, **params), x.shape)


def _clip(x: Any, min: float | None, max: float | None) -> Any:
    return nd.clip(x, -math.inf if min is None else min, math.inf if max is None else max)


def _where(condition: Any, a: Any, b: Any) -> Any:
    if condition.shape == a.shape == b.shape:
        return nd.where(condition.astype(a.dtype), a, b)
    return _numpy("where")(condition, a, b)


def _take(x: Any, indices: Any, axis: int | None) -> Any:
    _need(indices.ndim and indices.size, "take with empty or scalar indices")
    return nd.take(x.reshape(-1) if axis is None else x, indices, axis or 0, "wrap")


def _pad(x: Any, pad_width: Any, mode: str) -> Any:
    widths = np.broadcast_to(pad_width, (x.ndim, 2))
    untouched = int(np.argmax(np.append(widths.any(1), True)))
    leading = [1] * max(0, 2 - untouched, 4 - x.ndim)  # It takes (N, C, …) of 4 or 5 axes.
    _need(mode != "wrap" and len(leading) + x.ndim < 6, "such padding")
    flat = (0, 0) * len(leading) + tuple(widths.ravel().tolist())
    return _fit(nd.pad(_fit(x, (*leading, *x.shape)), mode, flat), tuple(x.shape + widths.sum(1)))


def _split(x: Any, indices_or_sections: Any, axis: int) -> Any:
    return _numpy("split")(x, indices_or_sections=indices_or_sections, axis=axis % x.ndim)


def _matmul(a: Any, b: Any) -> Any:
    _need(a.size and b.size, "product of empty matrices")
    if a.ndim == b.ndim == 3 and len(a) == len(b):
        return nd.batch_dot(a, b)
    if b.ndim <= 2:
        return _fit(nd.dot(a, b), a.shape[:-1] + b.shape[1:])
    return _numpy("matmul")(a, b)


def _linear(x: Any, weight: Any, bias: Any = None) -> Any:
    options = {"num_hidden": len(weight), "no_bias": bias is None, "flatten": x.ndim == 2}
    return nd.FullyConnected(x, weight, bias, **options)


def _convolution(rank: int, *, transposed: bool = False) -> Operator:
    def call(x: Any, weight: Any, bias: Any = None, *, groups: int, **params: Any) -> Any:
        _need(params["padding"] != "same", "padding='same'")
        names = {"padding": "pad", "dilation": "dilate", "output_padding": "adj"}
        sizes = {
            names.get(k, k): per_axis(0 if v == "valid" else v, rank) for k, v in params.items()
        }
        y = (nd.Deconvolution if transposed else nd.Convolution)(
            _fit(x, (1, *x.shape)[-rank - 2 :]),
            weight,
            bias,
            kernel=weight.shape[2:],
            num_filter=weight.shape[1] * groups if transposed else len(weight),
            num_group=groups,
            no_bias=bias is None,
            **sizes,
        )
        return _fit(y, y.shape[-x.ndim :])

    return call


def _pool(kind: str, rank: int) -> Operator:
    def call(x: Any, kernel_size: Any, stride: Any, padding: Any, **params: Any) -> Any:
        _need(set(per_axis(params.pop("dilation", 1), rank)) == {1}, "dilated pooling")
        kernel, stride, pad = (
            per_axis(v, rank) for v in (kernel_size, stride or kernel_size, padding)
        )
        full = params.pop("ceil_mode")
        # MXNet keeps a last window that starts past the input, and the catalogue drops it.
        sizes = zip(x.shape[-rank:], kernel, stride, pad)
        beyond = any(math.ceil((n + 2 * p - k) / s) * s >= n + p for n, k, s, p in sizes)
        _need(not (full and beyond), "ceil_mode that drops a window outside the input")
        images = x if x.ndim == rank + 2 else x.reshape((1, -1, *x.shape[-rank:]))
        options = {"pooling_convention": "full" if full else "valid", **params}
        y = nd.Pooling(images, kernel=kernel, pool_type=kind, stride=stride, pad=pad, **options)
        return _fit(y, x.shape[:-rank] + y.shape[2:])

    return call


def _adaptive_pool(x: Any, output_size: Any) -> Any:
    size = per_axis(output_size, 2)
    y = nd.contrib.AdaptiveAvgPooling2D(_fit(x, (1, math.prod(x.shape[:-2]), *x.shape[-2:])), size)
    return _fit(y, x.shape[:-2] + size)


def _weights(x: Any, size: int, weight: Any = None, bias: Any = None) -> tuple[Any, Any]:
    return (
        nd.ones(size, x.context, x.dtype) if weight is None else _fit(weight, (size,)),
        nd.zeros(size, x.context, x.dtype) if bias is None else _fit(bias, (size,)),
    )


def _layer_norm(x: Any, *affine: Any, eps: float, normalized_shape: Any) -> Any:
    own = affine[0].shape if affine else x.shape[-1:]
    size = int(np.prod(own if normalized_shape is None else normalized_shape))
    flat = x if x.shape[-1] == size else x.reshape((-1, size))
    return _fit(nd.LayerNorm(flat, *_weights(x, size, *affine), eps=eps), x.shape)


def _batch_norm(x: Any, *affine: Any, eps: float) -> Any:
    variance, mean = _weights(x, x.shape[1])
    state = [*_weights(x, x.shape[1], *affine), mean, variance]
    wide = np.result_type(x.dtype, np.float32)  # Beside float16, these must be float32.
    return nd.BatchNorm(x, *(each.astype(wide, False) for each in state), eps, fix_gamma=False)


def _group_norm(x: Any, *affine: Any, num_groups: int, eps: float) -> Any:
    _need(not affine or num_groups == x.shape[1], "weight for each channel of a group")
    return nd.GroupNorm(x, *_weights(x, num_groups, *affine), num_groups=num_groups, eps=eps)


def _local_response_norm(x: Any, size: int, alpha: float, beta: float, k: float) -> Any:
    _need(size % 2 and x.dtype == np.float32, "LRN but in float32, and of an odd size")
    images = _fit(x, (*x.shape[:2], math.prod(x.shape[2:]), 1))
    return _fit(nd.LRN(images, alpha=alpha, beta=beta, knorm=k, nsize=size), x.shape)


def _reduce(losses: Any, reduction: str) -> Any:
    return losses if reduction == "none" else _fit(getattr(nd, reduction)(losses), ())


def _loss(make: Operator) -> Operator:
    """A loss of Gluon's, which averages each row, and so is given rows of one element."""

    def call(x: Any, target: Any, reduction: str, **params: Any) -> Any:
        _need(x.shape == target.shape, "loss that broadcasts")
        losses = make(**params)(x.reshape((-1, 1)), target.astype(x.dtype, False).reshape((-1, 1)))
        return _reduce(_fit(losses, x.shape), reduction)

    return call


def _cross_entropy(x: Any, target: Any, *weight: Any, reduction: str, ignore_index: int) -> Any:
    sparse = np.dtype(target.dtype).kind != "f"
    _need(not weight and x.ndim == 2, "cross entropy with weights, or of other than rows")
    _need(not sparse or ignore_index not in target.asnumpy(), "ignore_index")
    return _reduce(gluon.loss.SoftmaxCrossEntropyLoss(sparse_label=sparse)(x, target), reduction)


def _symmetric(a: Any) -> Any:
    return (a + nd.swapaxes(a, a.ndim - 2, a.ndim - 1)) / 2


def _cholesky(a: Any, upper: bool) -> Any:
    factor = nd.linalg.potrf(_symmetric(a))
    return nd.swapaxes(factor, a.ndim - 2, a.ndim - 1) if upper else factor


def _eigh(a: Any) -> Any:
    vectors, values = nd.linalg.syevd(_symmetric(a))
    return values, nd.swapaxes(vectors * vectors.sum(-1, keepdims=True), a.ndim - 2, a.ndim - 1)


def _qr(a: Any) -> Any:
    _need(a.shape[-2] >= a.shape[-1], "QR of a wide matrix")
    axes = (a.ndim - 2, a.ndim - 1)
    basis, lower = nd.linalg.gelqf(nd.swapaxes(a, *axes))
    signs = nd.stop_gradient(nd.sign(nd.linalg.extractdiag(lower)))
    q, r = basis * signs.expand_dims(-1), lower * signs.expand_dims(-2)
    return nd.swapaxes(q, *axes), nd.swapaxes(r, *axes)


def _solve(function: Operator) -> Operator:
    def call(a: Any, b: Any, **params: Any) -> Any:
        _need(a.shape[:-2] == b.shape[:-2], "solve that broadcasts")
        return _fit(function(a, b if b.ndim > 1 else b.reshape((-1, 1)), **params), b.shape)

    return call


_losses = gluon.loss

OPERATORS: dict[str, Operator] = {
    # Elementwise maths
    **named(nd, "sin cos tan sinh cosh tanh arcsin arccos arctan arcsinh arccosh arctanh"),
    **named(nd, "exp expm1 log log2 log10 log1p sqrt cbrt rsqrt rcbrt square reciprocal"),
    **named(nd, "negative abs radians degrees floor ceil trunc sign erf erfinv gamma gammaln"),
    **rows(_numpy, "arctan2 copysign"),
    "add": _binary(nd.elemwise_add, nd.broadcast_add),
    "subtract": _binary(nd.elemwise_sub, nd.broadcast_sub),
    "multiply": _binary(nd.elemwise_mul, nd.broadcast_mul),
    "divide": _binary(nd.elemwise_div, nd.broadcast_div),
    "hypot": nd.broadcast_hypot,
    "maximum": nd.broadcast_maximum,
    "minimum": nd.broadcast_minimum,
    "mod": nd.broadcast_mod,
    "power": nd.broadcast_power,
    "ldexp": lambda x, exponent: _numpy("ldexp")(x, exponent.astype(x.dtype)),
    "clip": _clip,
    # Activations
    **named(nd, "relu sigmoid softsign"),
    "elu": lambda x, alpha: _rectifier("elu", x, slope=alpha),
    "gelu": _only_with(lambda x: _rectifier("gelu", x), approximate="none"),
    "hardsigmoid": lambda x: nd.hard_sigmoid(x, 1 / 6, 0.5),
    "hardtanh": lambda x, min_val, max_val: nd.clip(x, min_val, max_val),
    "leaky_relu": lambda x, negative_slope: _rectifier("leaky", x, slope=negative_slope),
    "prelu": lambda x, weight: _rectifier("prelu", x, weight),
    "relu6": lambda x: nd.clip(x, 0, 6),
    "selu": lambda x: _rectifier("selu", x),
    "silu": lambda x: gluon.nn.Swish()(x),
    "softplus": _only_with(lambda x: nd.Activation(x, "softrelu"), beta=1),
    # Reductions, scans and ordering
    **rows(lambda name: _reduction(getattr(nd, name)), "sum mean prod max min"),
    **rows(_moment, "var std"),
    "norm": _norm,
    "cumsum": _only_with(_numpy("cumsum"), exclusive=False, reverse=False),
    "diff": _numpy("diff"),
    "sort": lambda x, axis, descending: nd.topk(x, axis, x.shape[axis], "value", not descending),
    "top_k": lambda x, k, axis, largest: nd.topk(x, axis, k, "value", not largest),
    # Shapes and indexing
    **named(nd, "expand_dims repeat stack"),
    **rows(_numpy, "broadcast_to diagonal flip roll squeeze tile transpose tril"),
    "astype": lambda x, dtype: nd.cast(x, dtype),
    "concatenate": lambda *arrays, axis: nd.concat(*arrays, dim=axis),
    "reshape": lambda x, shape: _numpy("reshape")(x, newshape=shape),
    "pad": _pad,
    "slice": lambda x, start, stop, step, axis: nd.slice(
        x, *((None,) * (axis % x.ndim) + (value,) for value in (start, stop, step))
    ),
    "split": _split,
    "take": _take,
    "where": _where,
    "embedding": _only_with(
        lambda indices, w: nd.Embedding(indices % len(w), w, *w.shape, dtype=w.dtype),
        padding_idx=None,
    ),
    # Layers
    **named(nd, "softmax log_softmax softmin"),
    **{f"conv{rank}d": _convolution(rank) for rank in (1, 2, 3)},
    **{f"conv_transpose{rank}d": _convolution(rank, transposed=True) for rank in (1, 2, 3)},
    **{f"{kind}_pool{rank}d": _pool(kind, rank) for kind in ("max", "avg") for rank in (1, 2, 3)},
    "adaptive_avg_pool2d": _adaptive_pool,
    "batch_norm": _batch_norm,
    "group_norm": _group_norm,
    "instance_norm": lambda x, *rest, eps: nd.InstanceNorm(x, *_weights(x, x.shape[1], *rest), eps),
    "layer_norm": _layer_norm,
    "linear": _linear,
    "local_response_norm": _local_response_norm,
    "matmul": _matmul,
    # Losses
    "binary_cross_entropy": _loss(lambda: _losses.SigmoidBCELoss(from_sigmoid=True)),
    "binary_cross_entropy_with_logits": _loss(_losses.SigmoidBCELoss),
    "cross_entropy": _only_with(_cross_entropy, label_smoothing=0),
    "huber_loss": _loss(lambda delta: _losses.HuberLoss(delta, weight=delta)),
    "l1_loss": _loss(_losses.L1Loss),
    "mse_loss": _loss(lambda: _losses.L2Loss(weight=2)),
    "smooth_l1_loss": _loss(lambda beta: _losses.HuberLoss(beta) if beta else _losses.L1Loss()),
    "soft_margin_loss": _loss(_losses.LogisticLoss),
    # Linear algebra
    **rows(_numpy, "dot outer tensordot trace"),
    "cholesky": _cholesky,
    "det": lambda a: _fit(nd.linalg.det(a), a.shape[:-2]),
    "eigh": _eigh,
    "eigvalsh": lambda a: nd.linalg.syevd(_symmetric(a))[1],
    "inv": nd.linalg.inverse,
    "qr": _qr,
    "slogdet": lambda a: [_fit(y, a.shape[:-2]) for y in nd.linalg.slogdet(a)],
    "solve": _solve(_numpy("solve")),
    "solve_triangular": _only_with(_solve(nd.linalg.trsm), unit_diagonal=False),
}
if mx.__version__.startswith("1.6."):
    del OPERATORS["conv_transpose3d"], OPERATORS["diagonal"], OPERATORS["solve"]
