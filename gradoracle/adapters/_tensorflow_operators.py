"""TensorFlow's operators, under the catalogue's names and arguments."""

from __future__ import annotations

from functools import partial
from typing import Any

import numpy as np
import tensorflow as tf
from tensorflow import linalg, math, nn, signal
from tensorflow import raw_ops as ops
from tensorflow.experimental import numpy as tnp

from . import _tables
from ._tables import Operator, affine, named, only_with, per_axis, require, rows, slice_axis

_need = partial(require, "TensorFlow")
_channels_last = partial(_tables.channels_last, tf.transpose)  # The CPU kernels take no other.

# Without a named layout, several eager gradients raise AttributeError.
_LAYOUTS = {1: "NWC", 2: "NHWC", 3: "NDHWC"}


def _clip(x: Any, min: float | None, max: float | None) -> Any:
    return tf.clip_by_value(x, -np.inf if min is None else min, np.inf if max is None else max)


def _along(x: Any, axis: int | None) -> tuple[Any, int]:
    return (tf.reshape(x, [-1]), 0) if axis is None else (x, axis % x.ndim)


def _as_last(function: Operator, x: Any, axis: int, *others: Any) -> Any:
    """A function of the last axis, applied along another."""
    order = list(range(x.ndim))
    order[axis], order[-1] = order[-1], order[axis]
    return tf.transpose(function(*(tf.transpose(a, order) for a in (x, *others))), order)


def _conv(x: Any, weight: Any, bias: Any = None, **params: Any) -> Any:
    rank, padding = weight.ndim - 2, params["padding"]
    strides, dilations = per_axis(params["stride"], rank), per_axis(params["dilation"], rank)
    _need(params["groups"] == 1, "gradient of a grouped convolution on the CPU")
    _need(max(dilations) == 1 or max(strides) == 1, "convolution with stride and dilation")
    filters = tf.transpose(weight, [*range(2, rank + 2), 1, 0])

    def convolve(x: Any) -> Any:
        if not isinstance(padding, str):
            x = tf.pad(x, [(p, p) for p in (0, *per_axis(padding, rank), 0)])
        edge = "SAME" if padding == "same" else "VALID"
        return affine(
            nn.convolution(x, filters, strides, edge, _LAYOUTS[rank], dilations), bias=bias
        )

    return _channels_last(convolve, x, rank)


def _conv_transpose(x: Any, weight: Any, bias: Any = None, **params: Any) -> Any:
    rank = weight.ndim - 2
    strides, cuts = per_axis(params["stride"], rank), per_axis(params["padding"], rank)
    plain = params["groups"] == 1 == np.max(params["dilation"])
    _need(plain, "grouped or dilated transposed convolution on the CPU")
    extras = np.array(per_axis(params["output_padding"], rank))
    full = (np.array(x.shape[-rank:]) - 1) * strides + weight.shape.as_list()[2:] + extras
    filters = tf.transpose(weight, [*range(2, rank + 2), 1, 0])

    def convolve(x: Any) -> Any:
        y = nn.conv_transpose(
            x, filters, [len(x), *full, weight.shape[1]], strides, "VALID", _LAYOUTS[rank]
        )
        return affine(y[(slice(None), *map(slice, cuts, (full - cuts).tolist()))], bias=bias)

    return _channels_last(convolve, x, rank)


def _pool(kernel: Operator, rank: int) -> Operator:
    def pool(x: Any, kernel_size: Any, stride: Any, padding: Any, **params: Any) -> Any:
        plain = np.max(params.get("dilation", 1)) == 1 and not params["ceil_mode"]
        _need(plain and not np.any(padding), "pooling with this padding, dilation or ceil_mode")
        sizes = per_axis(kernel_size, rank), per_axis(stride or kernel_size, rank)
        return _channels_last(lambda x: kernel(x, *sizes, "VALID", _LAYOUTS[rank]), x, rank)

    return pool


def _normalise(x: Any, axes: Any, eps: float, weight: Any = None, bias: Any = None) -> Any:
    return nn.batch_normalization(x, *nn.moments(x, list(axes), keepdims=True), bias, weight, eps)


def _layer_norm(x: Any, *weights: Any, eps: float, normalized_shape: Any) -> Any:
    count = _tables.normalized_rank(weights, normalized_shape)
    return _normalise(x, range(x.ndim - count, x.ndim), eps, *weights)


def _channel_norm(first: int) -> Operator:
    return lambda x, *weights, eps: _channels_last(
        lambda x: _normalise(x, range(first, x.ndim - 1), eps, *weights), x, x.ndim - 2
    )


def _local_response_norm(x: Any, size: int, alpha: float, beta: float, k: float) -> Any:
    _need(size % 2 == 1, "response normalisation over an even number of channels")
    images = tf.reshape(x, [*x.shape[:2], 1, -1])
    y = _channels_last(lambda x: nn.lrn(x, size // 2, k, alpha / size, beta), images, 2)
    return tf.reshape(y, x.shape)


def _interpolate(x: Any, size: Any, mode: str, align_corners: bool) -> Any:
    _need(x.ndim in (3, 4), "resizing of volumes")
    if x.ndim == 3:
        return _interpolate(x[:, :, None], [1, *per_axis(size, 1)], mode, align_corners)[:, :, 0]
    resize = ops.ResizeNearestNeighbor
    if mode != "nearest":
        corners = {"align_corners": align_corners, "half_pixel_centers": not align_corners}
        resize = partial(ops.ResizeBilinear, **corners)
    return _channels_last(lambda x: resize(images=x, size=per_axis(size, 2)), x, 2)


def _reduced(losses: Any, reduction: str) -> Any:
    return losses if reduction == "none" else getattr(tf, f"reduce_{reduction}")(losses)


def _cross_entropy(x: Any, target: Any, weight: Any = None, **params: Any) -> Any:
    plain = weight is None and not params["label_smoothing"]
    _need(plain, "cross entropy with class weights or label smoothing")
    if target.dtype.is_floating:
        losses = nn.softmax_cross_entropy_with_logits(target, x, axis=min(1, x.ndim - 1))
        return _reduced(losses, params["reduction"])
    counted = target != params["ignore_index"]
    logits = tf.transpose(x, [0, *range(2, x.ndim), 1]) if x.ndim > 2 else x
    losses = nn.sparse_softmax_cross_entropy_with_logits(tf.where(counted, target, 0), logits)
    if params["reduction"] == "none":
        return tf.where(counted, losses, tf.zeros_like(losses))
    return _reduced(losses[counted], params["reduction"])


def _moment(function: Operator, power: float) -> Operator:
    def moment(x: Any, axis: Any, keepdims: bool, correction: float) -> Any:
        count = np.prod(np.array(x.shape, float)[... if axis is None else np.ravel(axis)])
        y = function(x, axis, keepdims)
        return y * float((count / (count - correction)) ** power) if correction else y

    return moment


def _norm(x: Any, ord: float, axis: Any, keepdims: bool) -> Any:
    if ord == 2:
        return math.reduce_euclidean_norm(x, axis, keepdims)
    _need(ord > 0 and np.ndim(axis) == 0, "such vector norm")
    return tf.norm(x, ord, axis, keepdims)


def _top_k(x: Any, k: int, axis: int, largest: bool) -> Any:
    return _as_last(lambda x: math.top_k(x, k)[0] if largest else -math.top_k(-x, k)[0], x, axis)


def _wrapped(indices: Any, size: int) -> Any:
    """Make negative indices positive, since TensorFlow refuses them."""
    return tf.where(indices < 0, indices + size, indices)


def _take(x: Any, indices: Any, axis: int | None) -> Any:
    x, axis = _along(x, axis)
    return tf.gather(x, _wrapped(indices, x.shape[axis]), axis=axis)


def _full_index(x: Any, indices: Any, axis: int) -> Any:
    indices = _wrapped(tf.cast(indices, tf.int64), x.shape[axis])
    return tf.stack(_tables.full_index(indices, axis), -1)


def _scatter(kernel: Operator) -> Operator:
    def scatter(x: Any, indices: Any, source: Any, axis: int) -> Any:
        _need(source.shape == indices.shape, "scatter of a source in another shape")
        return kernel(x, _full_index(x, indices, axis), source)

    return scatter


def _embedding(indices: Any, weight: Any) -> Any:
    return nn.embedding_lookup(weight, _wrapped(indices, len(weight)))


def _pad(x: Any, pad_width: Any, mode: str) -> Any:
    _need(mode in ("constant", "reflect"), f"padding in mode {mode!r}")
    return tf.pad(x, np.broadcast_to(pad_width, (x.ndim, 2)), mode)


def _roll(x: Any, shift: Any, axis: Any) -> Any:
    if axis is None:
        return tf.reshape(tf.roll(tf.reshape(x, [-1]), np.sum(shift), 0), x.shape)
    return tf.roll(x, *np.broadcast_arrays(shift, axis))


def _split(x: Any, indices_or_sections: Any, axis: int) -> Any:
    if np.ndim(indices_or_sections):
        indices_or_sections = list(
            map(len, np.split(np.arange(x.shape[axis]), indices_or_sections))
        )
    return tf.split(x, indices_or_sections, axis)


def _diagonal(x: Any, offset: int, axis1: int, axis2: int) -> Any:
    order = np.moveaxis(np.empty(range(x.ndim)), (axis1, axis2), (-2, -1)).shape
    return linalg.diag_part(tf.transpose(x, order), k=offset)


def _hermitian(a: Any) -> Any:
    return (a + linalg.adjoint(a)) / 2


def _eigh(a: Any) -> Any:
    values, vectors = linalg.eigh(_hermitian(a))
    return math.real(values), vectors * math.conj(tf.reduce_sum(vectors, -2, True))


def _svd(a: Any) -> Any:
    s, u, v = linalg.svd(a)
    sums = math.conj(tf.reduce_sum(u, -2, True))
    return u * sums, s, linalg.adjoint(v * sums)


def _qr(a: Any) -> Any:
    q, r = linalg.qr(a)
    signs = tf.cast(1 - 2 * tf.cast(math.real(linalg.diag_part(r)) < 0, tf.int32), a.dtype)
    return q * signs[..., None, :], signs[..., None] * r


def _solve(kernel: Operator, a: Any, b: Any) -> Any:
    if b.ndim == 1:
        return _solve(kernel, a, b[:, None])[..., 0]
    batch = tf.broadcast_static_shape(a.shape[:-2], b.shape[:-2])
    return kernel(*(tf.broadcast_to(x, batch + x.shape[-2:]) for x in (a, b)))


def _solve_triangular(a: Any, b: Any, lower: bool, unit_diagonal: bool) -> Any:
    a = linalg.set_diag(a, tf.ones(a.shape[:-1], a.dtype)) if unit_diagonal else a
    return _solve(partial(linalg.triangular_solve, lower=lower), a, b)


def _matrix_norm(a: Any, ord: Any) -> Any:
    _need(ord in ("fro", 1, 2, np.inf), f"matrix norm {ord!r}")
    return math.real(tf.norm(a, ord, (-2, -1)))


def _matmul(a: Any, b: Any) -> Any:
    if a.ndim == 1 or b.ndim == 1:
        return tf.tensordot(a, b, [[-1], [max(b.ndim - 2, 0)]])
    return tf.matmul(a, b)


def _complex(x: Any) -> Any:
    return x if x.dtype.is_complex else tf.complex(x, tf.zeros_like(x))


def _fourier(kernel: Operator, *, inverse: bool = False, real: bool = False) -> Operator:
    def transform(x: Any, n: int | None, axis: int, norm: str | None) -> Any:
        n = n or (2 * x.shape[axis] - 2 if real and inverse else x.shape[axis])

        def last(x: Any) -> Any:
            if real:
                return kernel(_complex(x) if inverse else x, [n])
            pads = [(0, 0)] * (x.ndim - 1) + [(0, max(n - x.shape[-1], 0))]
            return kernel(_complex(tf.pad(x[..., :n], pads)))

        power = {"ortho": 0.5, "forward": 1}.get(norm or "backward", 0)
        return _as_last(last, x, axis) * n ** (power if inverse else -power)

    return transform


_FFT, _IFFT = _fourier(signal.fft), _fourier(signal.ifft, inverse=True)
_RFFT = _fourier(signal.rfft, real=True)


def _over_two_axes(first: Operator, second: Operator) -> Operator:
    return lambda x, axes, norm: second(first(x, None, axes[1], norm), None, axes[0], norm)


OPERATORS: dict[str, Operator] = {
    # Elementwise maths
    **named(math, "sin cos tan sinh cosh tanh exp expm1 log log1p sqrt rsqrt square reciprocal"),
    **named(math, "abs negative add subtract multiply divide maximum minimum"),
    **named(math, "floor ceil round sign"),
    **named(tnp, "exp2 log2 log10 cbrt sinc hypot logaddexp logaddexp2"),
    "arccos": math.acos,
    "arccosh": math.acosh,
    "arcsin": math.asin,
    "arcsinh": math.asinh,
    "arctan": math.atan,
    "arctan2": math.atan2,
    "arctanh": math.atanh,
    "clip": _clip,
    "degrees": tnp.rad2deg,
    "mod": math.floormod,
    "power": math.pow,
    "radians": tnp.deg2rad,
    # Activations
    **named(nn, "relu relu6 selu sigmoid silu softsign"),
    "elu": lambda x, alpha: nn.elu(x) if alpha == 1 else tf.where(x > 0, x, alpha * nn.elu(x)),
    "gelu": lambda x, approximate: nn.gelu(x, approximate == "tanh"),
    "leaky_relu": lambda x, negative_slope: nn.leaky_relu(x, negative_slope),
    "log_sigmoid": math.log_sigmoid,
    "softplus": lambda x, beta: nn.softplus(x) if beta == 1 else nn.softplus(beta * x) / beta,
    # Special functions
    **named(math, "erf erfc erfinv ndtri digamma xlogy xlog1py zeta"),
    "gammainc": math.igamma,
    "gammaincc": math.igammac,
    "gammaln": math.lgamma,
    "i0": math.bessel_i0,
    "i0e": math.bessel_i0e,
    "i1": math.bessel_i1,
    "i1e": math.bessel_i1e,
    "polygamma": lambda x, n: math.polygamma(tf.constant(n, x.dtype), x),
    "spence": math.special.spence,
    # Reductions, scans and order
    **rows(lambda name: getattr(tf, f"reduce_{name}"), "sum mean prod max min logsumexp"),
    "cumprod": lambda x, axis: math.cumprod(*_along(x, axis)),
    "cumsum": lambda x, axis, exclusive, reverse: tf.cumsum(*_along(x, axis), exclusive, reverse),
    "diff": tnp.diff,
    "logcumsumexp": lambda x, axis: math.cumulative_logsumexp(*_along(x, axis)),
    "norm": _norm,
    "ptp": tnp.ptp,
    "sort": lambda x, axis, descending: tf.sort(
        x, axis, "DESCENDING" if descending else "ASCENDING"
    ),
    "std": _moment(math.reduce_std, 0.5),
    "top_k": _top_k,
    "var": _moment(math.reduce_variance, 1),
    # Shapes and indexing
    **named(tf, "squeeze expand_dims broadcast_to repeat where"),
    "concatenate": lambda *arrays, axis: tf.concat(arrays, axis),
    "diagonal": _diagonal,
    "embedding": only_with("TensorFlow", _embedding, padding_idx=None),
    "flip": lambda x, axis: tf.reverse(x, np.arange(x.ndim) if axis is None else np.ravel(axis)),
    "gather": lambda x, indices, axis: tf.gather_nd(x, _full_index(x, indices, axis)),
    "pad": _pad,
    "reshape": lambda x, shape: tf.reshape(x, np.ravel(shape).tolist()),
    "roll": _roll,
    "scatter": _scatter(tf.tensor_scatter_nd_update),
    "scatter_add": _scatter(tf.tensor_scatter_nd_add),
    "segment_sum": math.unsorted_segment_sum,
    "slice": slice_axis,
    "split": _split,
    "stack": lambda *arrays, axis: tf.stack(arrays, axis),
    "take": _take,
    "take_along_axis": tnp.take_along_axis,
    "tile": tnp.tile,
    "transpose": lambda x, axes: tf.transpose(x, axes),
    "tril": lambda x, k: tnp.tril(x, k),
    "triu": lambda x, k: tnp.triu(x, k),
    # Layers and losses
    **named(nn, "softmax log_softmax"),
    **{f"conv{n}d": _conv for n in (1, 2, 3)},
    **{f"conv_transpose{n}d": _conv_transpose for n in (1, 2, 3)},
    **{f"avg_pool{n}d": _pool(nn.avg_pool, n) for n in (1, 2, 3)},
    **{f"max_pool{n}d": _pool(nn.max_pool, n) for n in (1, 2, 3)},
    "batch_norm": _channel_norm(0),
    "binary_cross_entropy_with_logits": lambda x, target, reduction: _reduced(
        nn.sigmoid_cross_entropy_with_logits(target, x), reduction
    ),
    "cross_entropy": _cross_entropy,
    "instance_norm": _channel_norm(1),
    "interpolate": _interpolate,
    "layer_norm": _layer_norm,
    "linear": lambda x, weight, bias=None: affine(_matmul(x, tf.transpose(weight)), bias=bias),
    "local_response_norm": _local_response_norm,
    "matmul": _matmul,
    "mse_loss": lambda x, target, reduction: _reduced(
        math.squared_difference(x, target), reduction
    ),
    # Linear algebra
    **named(linalg, "det slogdet inv pinv expm"),
    "cho_solve": partial(_solve, linalg.cholesky_solve),
    "cholesky": lambda a, upper: (linalg.adjoint if upper else tf.identity)(
        linalg.cholesky(_hermitian(a))
    ),
    "cross": lambda a, b, axis: tnp.cross(a, b, axis=axis),
    "dot": lambda a, b: tf.tensordot(a, b, 1),
    "eigh": _eigh,
    "eigvalsh": lambda a: math.real(linalg.eigvalsh(_hermitian(a))),
    "kron": tnp.kron,
    "matrix_norm": _matrix_norm,
    "outer": lambda a, b: tf.tensordot(a, b, 0),
    "qr": _qr,
    "solve": partial(_solve, linalg.solve),
    "solve_triangular": _solve_triangular,
    "svd": _svd,
    "svdvals": lambda a: linalg.svd(a, compute_uv=False),
    "tensordot": tf.tensordot,
    "trace": linalg.trace,
    # Complex numbers and Fourier transforms
    **named(math, "real imag conj angle"),
    "complex": tf.complex,
    "fft": _FFT,
    "fft2": _over_two_axes(_FFT, _FFT),
    "ifft": _IFFT,
    "ifft2": _over_two_axes(_IFFT, _IFFT),
    "irfft": _fourier(signal.irfft, inverse=True, real=True),
    "rfft": _RFFT,
    "rfft2": _over_two_axes(_RFFT, _FFT),
}
