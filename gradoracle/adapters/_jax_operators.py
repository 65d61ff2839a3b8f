"""JAX's own operators under the catalogue's names, which `gradoracle check jax` tests."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax, nn
from jax.scipy import linalg, special

from . import canonical_forms
from ._tables import (
    Operator,
    affine,
    at_axis,
    gated,
    named,
    normalized_rank,
    per_axis,
    scan,
    slice_axis,
)
from .base import Unsupported


def _cumsum(x: Any, axis: int, exclusive: bool, reverse: bool) -> Any:
    if exclusive and x.size:
        shift, first = (-1, -1) if reverse else (1, 0)
        x = jnp.roll(x, shift, axis).at[at_axis(x, axis, first)].set(0)
    return lax.cumsum(x, axis, reverse)


def _embedding(indices: Any, weight: Any, padding_idx: int | None) -> Any:
    if padding_idx is not None:
        weight = weight.at[padding_idx].set(lax.stop_gradient(weight[padding_idx]))
    return jnp.take(weight, indices, 0)


def _resize(x: Any, size: Any, mode: str, align_corners: bool) -> Any:
    if mode == "nearest" or align_corners:
        raise Unsupported("jax.image.resize samples at the centres of pixels only")
    return jax.image.resize(
        x, (*x.shape[:2], *per_axis(size, x.ndim - 2)), "linear", antialias=False
    )


def _convolve(
    x: Any, weight: Any, *bias: Any, stride: Any, padding: Any, dilation: Any, groups: int
) -> Any:
    rank = weight.ndim - 2
    y = lax.conv_general_dilated(
        x.reshape(-1, *x.shape[-rank - 1 :]),
        weight,
        per_axis(stride, rank),
        padding.upper() if isinstance(padding, str) else [(p, p) for p in per_axis(padding, rank)],
        rhs_dilation=per_axis(dilation, rank),
        feature_group_count=groups,
    )
    return sum(_per_channel(y, bias), y).reshape(x.shape[: -rank - 1] + y.shape[1:])


def _max_pool(
    rank: int, x: Any, kernel_size: Any, stride: Any, padding: Any, dilation: Any, ceil_mode: bool
) -> Any:
    if ceil_mode or max(per_axis(dilation, rank)) > 1:
        raise Unsupported("jax differentiates no max pooling with ceil_mode or dilation")
    ones = (1,) * (x.ndim - rank)
    window, strides = (
        ones + per_axis(sizes, rank) for sizes in (kernel_size, stride or kernel_size)
    )
    pads = [(0, 0)] * len(ones) + [(p, p) for p in per_axis(padding, rank)]
    return lax.reduce_window(x, -np.inf, lax.max, window, strides, pads)


def _per_channel(x: Any, arrays: Sequence[Any]) -> list[Any]:
    return [a.reshape(-1, *[1] * (x.ndim - 2)) for a in arrays]


def _normalised(x: Any, axes: Any, eps: float, weight: Any = 1, bias: Any = 0) -> Any:
    return nn.standardize(x, tuple(axes), epsilon=eps) * weight + bias


def _rms_norm(x: Any, *weight: Any, eps: float, normalized_shape: Any) -> Any:
    axes = range(-normalized_rank(weight, normalized_shape), 0)
    return affine(x * lax.rsqrt(jnp.mean(x * x, axes, keepdims=True) + eps), *weight)


def _attention(q: Any, k: Any, v: Any, mask: Any = None, **params: Any) -> Any:
    if not (q.ndim == k.ndim <= 4 and k.shape == v.shape):
        raise Unsupported("jax's attention takes up to four dimensions, and k and v of one shape")
    if mask is not None:
        params["bias" if jnp.issubdtype(mask.dtype, jnp.floating) else "mask"] = mask
    heads = (x.reshape((1,) * (4 - x.ndim) + x.shape).swapaxes(1, 2) for x in (q, k, v))
    return nn.dot_product_attention(*heads, **params).swapaxes(1, 2).reshape(q.shape)


OPERATORS: dict[str, Operator] = {
    # Elementwise maths
    **named(jnp, "sin cos tan sinh cosh tanh arcsin arccos arctan arcsinh arccosh arctanh"),
    **named(jnp, "exp exp2 expm1 log log2 log10 log1p sqrt cbrt square reciprocal abs negative"),
    **named(jnp, "add subtract multiply divide power mod fmod maximum minimum fmax fmin copysign"),
    **named(jnp, "arctan2 hypot logaddexp logaddexp2 ldexp sinc radians degrees clip"),
    **named(jnp, "floor ceil trunc round sign"),
    "rcbrt": lambda x: 1 / jnp.cbrt(x),
    "rsqrt": lax.rsqrt,
    # Activations
    **named(nn, "relu relu6 leaky_relu elu selu celu silu mish sigmoid log_sigmoid"),
    **named(nn, "squareplus sparse_plus sparse_sigmoid"),
    "gelu": lambda x, approximate: nn.gelu(x, approximate == "tanh"),
    "hardsigmoid": nn.hard_sigmoid,
    "hardswish": nn.hard_swish,
    "hardtanh": lambda x, min_val, max_val: (
        nn.hard_tanh(x) if (min_val, max_val) == (-1, 1) else jnp.clip(x, min_val, max_val)
    ),
    "prelu": lambda x, weight: nn.leaky_relu(
        x, weight.reshape(() if weight.size == 1 else (-1, *[1] * (x.ndim - 2)))
    ),
    "quick_gelu": lambda x: x * nn.sigmoid(1.702 * x),
    "squared_relu": lambda x: jnp.square(nn.relu(x)),
    "softplus": lambda x, beta: nn.softplus(x) if beta == 1 else nn.softplus(beta * x) / beta,
    "softsign": nn.soft_sign,
    # Special functions
    **named(special, "erf erfc erfinv gammaln digamma entr ndtr ndtri log_ndtr"),
    **named(special, "i0 i0e i1 i1e xlogy xlog1py gammainc gammaincc zeta betaln spence"),
    **named(special, "gamma beta rel_entr"),
    **({"erfcx": special.erfcx} if hasattr(special, "erfcx") else {}),
    "logit": lambda x, eps: special.logit(x if eps is None else jnp.clip(x, eps, 1 - eps)),
    "multigammaln": lambda x, d: special.multigammaln(x, d),
    "polygamma": lambda x, n: special.polygamma(n, x),
    # Reductions, order statistics and scans
    **named(jnp, "sum mean prod max min ptp var std trapezoid sort median quantile cumprod diff"),
    **named(nn, "logsumexp softmax log_softmax"),
    "cummax": scan(lax.cummax),
    "cummin": scan(lax.cummin),
    "cumsum": scan(_cumsum),
    "logcumsumexp": scan(lax.cumlogsumexp),
    "norm": jnp.linalg.vector_norm,
    "top_k": lambda x, k, axis, largest: (
        lax.top_k(x, k, axis=axis) if largest else -lax.top_k(-x, k, axis=axis)[0]
    ),
    # Indexing
    **named(jnp, "where take take_along_axis"),
    "embedding": _embedding,
    "scatter": lambda x, indices, source, axis: jnp.put_along_axis(
        x, indices, source, axis, inplace=False
    ),
    "segment_sum": jax.ops.segment_sum,
    # Shapes
    **named(jnp, "reshape transpose squeeze expand_dims broadcast_to flip roll tile repeat split"),
    **named(jnp, "pad tril triu diagonal full_like"),
    "astype": lambda x, dtype: x.astype(dtype),
    "concatenate": lambda *arrays, axis: jnp.concatenate(arrays, axis),
    "interpolate": _resize,
    "slice": slice_axis,
    "stack": lambda *arrays, axis: jnp.stack(arrays, axis),
    # Layers. JAX has few of its own; the others are what its users write.
    **dict.fromkeys(["conv1d", "conv2d", "conv3d"], _convolve),
    **{f"max_pool{rank}d": partial(_max_pool, rank) for rank in (1, 2, 3)},
    "batch_norm": lambda x, *weights, eps: _normalised(
        x, (0, *range(2, x.ndim)), eps, *_per_channel(x, weights)
    ),
    "instance_norm": lambda x, *weights, eps: _normalised(
        x, range(2, x.ndim), eps, *_per_channel(x, weights)
    ),
    "layer_norm": lambda x, *weights, eps, normalized_shape: _normalised(
        x, range(-normalized_rank(weights, normalized_shape), 0), eps, *weights
    ),
    "linear": lambda x, weight, bias=None: affine(x @ weight.T, bias=bias),
    "matmul": jnp.matmul,
    "rms_norm": _rms_norm,
    # Fused operators
    "attention": _attention,
    "geglu": gated(jnp.split, lambda x, approximate: nn.gelu(x, approximate == "tanh")),
    "glu": nn.glu,
    "reglu": gated(jnp.split, nn.relu),
    "swiglu": gated(jnp.split, nn.silu),
    # Linear algebra
    **named(jnp.linalg, "det slogdet inv solve cholesky eigvalsh svdvals pinv matrix_norm"),
    **named(jnp.linalg, "matrix_power cross vecdot"),
    **named(jnp, "dot kron outer tensordot trace"),
    **named(linalg, "expm solve_triangular"),
    "cho_solve": lambda factor, b: linalg.cho_solve((factor, True), b),
    "eigh": canonical_forms.eigh(jnp.linalg.eigh),
    "qr": canonical_forms.qr(jnp.linalg.qr),
    "svd": canonical_forms.svd(lambda a: jnp.linalg.svd(a, full_matrices=False)),
    # Fourier transforms and complex numbers
    **named(jnp.fft, "fft ifft rfft irfft fft2 ifft2 rfft2"),
    **named(jnp, "real imag conj angle"),
    "complex": lambda real, imag: lax.complex(*jnp.broadcast_arrays(real, imag)),
    "polar": lambda radius, angle: radius * jnp.exp(1j * angle),
}
