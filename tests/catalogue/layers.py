"""Truths for dense layers, convolution, pooling, normalisation and the fused operators."""

import itertools
import math
from functools import partial

import mpmath as mp
import numpy as np

from tests.catalogue.reductions import logsumexp, mean, norm, reduction, resized, rowwise
from tests.catalogue.tensors import certify_operator, each

exp, sqrt, tanh = each(mp.exp), each(mp.sqrt), each(mp.tanh)
_mean, _norm = reduction(mean), reduction(norm)


def sigmoid(x):
    return 1 / (1 + exp(-x))


def log_softmax(x, axis):
    return x - reduction(logsumexp)(x, axis, True)


def _linear(x, weight, bias=0):
    return x @ weight.T + bias


def _bilinear(a, b, weight, bias):
    return np.array([[u @ matrix @ v for matrix in weight] for u, v in zip(a, b)]) + bias


def _lstm_cell(x, h, c, weight_ih, weight_hh, bias_ih, bias_hh):
    i, f, g, o = np.split(_linear(x, weight_ih, bias_ih) + _linear(h, weight_hh, bias_hh), 4, 1)
    c = sigmoid(f) * c + sigmoid(i) * tanh(g)
    return sigmoid(o) * tanh(c), c


def _gru_cell(x, h, weight_ih, weight_hh, bias_ih, bias_hh):
    a, b = (
        np.split(_linear(x, weight_ih, bias_ih), 3, 1),
        np.split(_linear(h, weight_hh, bias_hh), 3, 1),
    )
    reset, update = sigmoid(a[0] + b[0]), sigmoid(a[1] + b[1])
    return (1 - update) * tanh(a[2] + reset * b[2]) + update * h


def _taps(outputs, window, lengths, stride, padding, dilation):
    """Each output's place, each place in the window, and the input's place that they meet at."""
    for out, tap in itertools.product(np.ndindex(*outputs), np.ndindex(*window)):
        source = np.multiply(out, stride) + np.multiply(tap, dilation) - padding
        if np.all((source >= 0) & (source < lengths)):
            yield out, tap, tuple(source)


def _convolve(x, weight, bias=None, *, stride, padding, dilation, groups):
    if x.ndim < weight.ndim:
        options = {"stride": stride, "padding": padding, "dilation": dilation, "groups": groups}
        return _convolve(x[None], weight, bias, **options)[0]
    lengths, window = np.array(x.shape[2:]), np.array(weight.shape[2:])
    padding = (window - 1) * dilation // 2 if padding == "same" else np.array(padding)
    outputs = (lengths + 2 * padding - (window - 1) * dilation - 1) // stride + 1
    y = np.zeros((len(x), len(weight), *outputs), object)
    for out, tap, source in _taps(outputs, window, lengths, stride, padding, dilation):
        for o, c in np.ndindex(weight.shape[:2]):
            channel = o * groups // len(weight) * weight.shape[1] + c
            y[:, o, *out] += x[:, channel, *source] * weight[o, c, *tap]
    return _per_channel(y, None, bias)


def _transposed(x, weight, bias=None, *, stride, padding, output_padding, groups, dilation):
    lengths, window, padding = np.array(x.shape[2:]), np.array(weight.shape[2:]), np.array(padding)
    outputs = (lengths - 1) * stride - 2 * padding + (window - 1) * dilation + output_padding + 1
    y = np.zeros((len(x), weight.shape[1] * groups, *outputs), object)
    for source, tap, out in _taps(lengths, window, outputs, stride, padding, dilation):
        for c, o in np.ndindex(weight.shape[:2]):
            channel = c * groups // len(weight) * weight.shape[1] + o
            y[:, channel, *out] += x[:, c, *source] * weight[c, o, *tap]
    return _per_channel(y, None, bias)


def _pool_row(row, size, stride, padding, ceil_mode, dilation=1, count_include_pad=None):
    steps = (len(row) + 2 * padding - dilation * (size - 1) - 1) / stride
    count = (math.ceil(steps) if ceil_mode else math.floor(steps)) + 1
    count -= (count - 1) * stride >= len(row) + padding
    for i in range(count):
        places = [i * stride - padding + j * dilation for j in range(size)]
        inside = [row[j] for j in places if 0 <= j < len(row)]
        if count_include_pad:
            yield mp.fsum(inside) / sum(j < len(row) + padding for j in places)
        else:
            yield max(inside) if count_include_pad is None else mean(inside)


def _pool(rank, x, kernel_size, stride, **params):
    """A window's maximum or mean, taken one axis at a time."""
    for axis, step in enumerate(np.broadcast_to(stride or kernel_size, rank).tolist(), -rank):
        pool = partial(_pool_row, size=kernel_size, stride=step, **params)
        x = rowwise(lambda row, pool=pool: list(pool(row)))(x, axis)
    return x


def _adaptive(combine, rank, x, output_size):
    def pool(row, size):
        ends = [i * len(row) / size for i in range(size + 1)]
        return [combine(row[math.floor(a) : math.ceil(b)]) for a, b in itertools.pairwise(ends)]

    return resized(pool, x, output_size, rank)


def _per_channel(y, weight=None, bias=None):
    y = np.moveaxis(y, 1, -1) * (1 if weight is None else weight) + (0 if bias is None else bias)
    return np.moveaxis(y, -1, 1)


def _standardised(x, axes, eps):
    centre = _mean(x, axes, True)
    return (x - centre) / sqrt(_mean(x * x, axes, True) - centre * centre + eps)


def _last_axes(weight):
    return range(-max(np.ndim(weight), 1), 0)


def _group_norm(x, *affine, num_groups, eps):
    groups = [_standardised(g, range(1, x.ndim), eps) for g in np.split(x, num_groups, 1)]
    return _per_channel(np.concatenate(groups, 1), *affine)


def _local_response(row, size, alpha, beta, k):
    for c, x in enumerate(row):
        near = row[max(0, c - size // 2) : c + (size + 1) // 2]
        yield x / (k + mp.mpf(alpha) / size * mp.fsum(z * z for z in near)) ** beta


def _normalize(x, p, axis, eps):
    return x / np.maximum(_norm(x, axis, True, ord=p), eps)


def cosine_similarity(a, b, axis, eps):
    a, b = np.broadcast_arrays(a, b)
    return np.sum(_normalize(a, 2, axis, eps) * _normalize(b, 2, axis, eps), axis)


def distance(a, b, p, eps=0):
    return _norm(a - b + eps, -1, False, ord=p)


def _attention(q, k, v, mask=None, *, is_causal, scale):
    y = np.empty((*q.shape[:-1], v.shape[-1]), object)
    for n, head, i in np.ndindex(q.shape[:-1]):
        shared = head * k.shape[1] // q.shape[1]
        weights = exp(k[n, shared] @ q[n, head, i] * (scale or 1 / mp.sqrt(q.shape[-1])))
        if mask is not None:
            weights = (
                np.where(mask[i], weights, 0) if mask.dtype == bool else weights * exp(mask[i])
            )
        if is_causal:
            weights[i + 1 :] = 0
        y[n, head, i] = weights @ v[n, shared] / (weights.sum() or 1)
    return y


def _rope(x, cos=None, sin=None, *, base, interleaved):
    y, (length, width) = x.copy(), x.shape[-2:]
    for t, pair in np.ndindex(length, width // 2):
        i, j = (2 * pair, 2 * pair + 1) if interleaved else (pair, pair + width // 2)
        for own, other, sign in ((i, j, -1), (j, i, 1)):
            if cos is None:
                c, s = mp.cos_sin(t / mp.mpf(base) ** (mp.mpf(2 * pair) / width))
            else:
                c, s = (table[t, own if cos.shape[1] == width else pair] for table in (cos, sin))
            y[..., t, own] = x[..., t, own] * c + x[..., t, other] * (sign * s)
    return y


def _gelu(x, approximate):
    if approximate == "tanh":
        return x * (1 + mp.tanh(mp.sqrt(2 / mp.pi) * (x + mp.mpf("0.044715") * x**3))) / 2
    return x * mp.ncdf(x)


def _gated(activation):
    def truth(*inputs, **params):
        gate, up = inputs if len(inputs) == 2 else np.split(inputs[0], 2, -1)
        return each(partial(activation, **params))(gate) * up

    return truth


TRUTHS = {
    "matmul": np.matmul,
    "linear": _linear,
    "bilinear": _bilinear,
    "softmax": lambda x, axis: exp(log_softmax(x, axis)),
    "log_softmax": log_softmax,
    "softmin": lambda x, axis: exp(log_softmax(-x, axis)),
    "lstm_cell": _lstm_cell,
    "gru_cell": _gru_cell,
    **{f"conv{rank}d": _convolve for rank in (1, 2, 3)},
    **{f"conv_transpose{rank}d": _transposed for rank in (1, 2, 3)},
    **{f"{kind}_pool{r}d": partial(_pool, r) for kind in ("max", "avg") for r in (1, 2, 3)},
    **{f"adaptive_avg_pool{rank}d": partial(_adaptive, mean, rank) for rank in (1, 2)},
    **{f"adaptive_max_pool{rank}d": partial(_adaptive, max, rank) for rank in (1, 2)},
    "layer_norm": lambda x, weight=1, bias=0, *, eps, normalized_shape: (
        _standardised(x, _last_axes(weight), eps) * weight + bias
    ),
    "rms_norm": lambda x, weight=1, *, eps, normalized_shape: (
        x / sqrt(_mean(x * x, _last_axes(weight), True) + eps) * weight
    ),
    "group_norm": _group_norm,
    "batch_norm": lambda x, *affine, eps: _per_channel(
        _standardised(x, [0, *range(2, x.ndim)], eps), *affine
    ),
    "instance_norm": lambda x, *affine, eps: _group_norm(
        x, *affine, num_groups=x.shape[1], eps=eps
    ),
    "local_response_norm": lambda x, **params: rowwise(
        lambda row: list(_local_response(row, **params))
    )(x, 1),
    "normalize": _normalize,
    "cosine_similarity": cosine_similarity,
    "pairwise_distance": distance,
    "cdist": lambda a, b, p: distance(np.expand_dims(a, -2), np.expand_dims(b, -3), p),
    "attention": _attention,
    "rope": _rope,
    "glu": lambda x, axis: np.split(x, 2, axis)[0] * sigmoid(np.split(x, 2, axis)[1]),
    "swiglu": _gated(lambda x: x / (1 + mp.exp(-x))),
    "geglu": _gated(_gelu),
    "reglu": _gated(lambda x: max(x, 0)),
}
NAMES = set(TRUTHS)


def certify(name: str, full: bool) -> float:
    return certify_operator(name, TRUTHS[name], full)
