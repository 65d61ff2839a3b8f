"""PyTorch's own operators under the catalogue's names, which `gradoracle check torch` tests."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
import torch.nn.functional as F

from . import canonical_forms
from ._tables import Operator, axes_of, gated, named, rows, scan, slice_axis
from .base import Unsupported


def _with_dim(function: Operator) -> Operator:
    """Pass NumPy's `axis` and `keepdims` on as PyTorch's `dim` and `keepdim`."""
    names = {"axis": "dim", "keepdims": "keepdim"}
    return lambda *inputs, **params: function(
        *inputs, **{names.get(key, key): value for key, value in params.items()}
    )


def _same_with_dim(module: Any, names: str) -> dict[str, Operator]:
    return rows(lambda name: _with_dim(getattr(module, name)), names)


def _fourier(name: str) -> Operator:
    function = getattr(torch.fft, name)
    if name.endswith("2"):
        return lambda x, axes, norm: function(x, None, axes, norm)
    return lambda x, n, axis, norm: function(x, n, axis, norm)


def _over_last_axes(norm: Operator) -> Operator:
    return lambda x, *affine, eps, normalized_shape: norm(
        x,
        axes_of(x, normalized_shape or (affine[0].shape if affine else x.shape[-1])),
        *affine,
        eps=eps,
    )


def _prod(x: Any, axis: Any, keepdims: bool) -> Any:
    if axis is None and not keepdims:
        return x.prod()
    for k in sorted((k % x.ndim for k in axes_of(x, axis)), reverse=True):
        x = x.prod(k, keepdims)
    return x


def _median(x: Any, axis: int | None, keepdims: bool) -> Any:
    # Of an even count, torch.median takes the lower of the middle two.
    if (x.numel() if axis is None else x.shape[axis]) % 2 == 0 or (axis is None and keepdims):
        return x.quantile(0.5, axis, keepdims)
    return x.median() if axis is None else x.median(axis, keepdims)


def _cumsum(x: Any, axis: int, exclusive: bool, reverse: bool) -> Any:
    if reverse:
        return _cumsum(x.flip(axis), axis, exclusive, False).flip(axis)
    if exclusive:
        x = F.pad(x.movedim(axis, -1), (1, 0))[..., :-1].movedim(-1, axis)
    return x.cumsum(axis)


def _take(x: Any, indices: Any, axis: int | None) -> Any:
    if axis is None:
        return x.take(indices.long())
    axis %= x.ndim
    y = x.index_select(axis, indices.flatten().long() % x.shape[axis])
    return y.reshape(x.shape[:axis] + indices.shape + x.shape[axis + 1 :])


def _slice(x: Any, start: int | None, stop: int | None, step: int, axis: int) -> Any:
    if step < 0:
        raise Unsupported("torch has no slice with a negative step")
    return slice_axis(x, start, stop, step, axis)


def _pad(x: Any, pad_width: Any, mode: str) -> Any:
    widths = np.broadcast_to(pad_width, (x.ndim, 2)).tolist()
    if mode == "constant":
        return F.pad(x, np.ravel(widths[::-1]).tolist())
    # The other modes want a batch and channels, and then at most three padded axes.
    kept = next((k for k, width in enumerate(widths) if any(width)), x.ndim - 1)
    mode = {"edge": "replicate", "wrap": "circular"}.get(mode, mode)
    y = F.pad(x.reshape(1, -1, *x.shape[kept:]), np.ravel(widths[kept:][::-1]).tolist(), mode)
    return y.reshape(x.shape[:kept] + y.shape[2:])


def _interpolate(x: Any, size: Any, mode: str, align_corners: bool) -> Any:
    if mode == "nearest":
        return F.interpolate(x, size)
    mode = {4: "bilinear", 5: "trilinear"}.get(x.ndim, "linear")
    return F.interpolate(x, size, mode=mode, align_corners=align_corners)


def _attention(q: Any, k: Any, v: Any, mask: Any = None, *, is_causal: bool, scale: Any) -> Any:
    if is_causal and mask is not None:
        raise Unsupported("torch's attention takes a mask or is_causal, but not both")
    grouped = min(q.ndim, k.ndim) > 2 and k.shape[-3] < q.shape[-3]
    return F.scaled_dot_product_attention(
        q, k, v, mask, is_causal=is_causal, scale=scale, enable_gqa=grouped
    )


def _rope(x: Any, *tables: Any, base: float, interleaved: bool) -> Any:
    length, width = x.shape[-2:] if x.ndim > 1 else (1, len(x))
    if not tables:
        angles = np.outer(np.arange(length), base ** (-np.arange(0, width, 2) / width))
        tables = (x.new_tensor(np.cos(angles)), x.new_tensor(np.sin(angles)))

    def join(a: Any, b: Any) -> Any:
        return torch.stack([a, b], -1 if interleaved else -2).flatten(-2)

    cos, sin = (t if t.shape[-1] == width else join(t, t) for t in tables)
    a, b = (x[..., ::2], x[..., 1::2]) if interleaved else x.chunk(2, -1)
    return x * cos + join(-b, a) * sin


OPERATORS: dict[str, Operator] = {
    # Elementwise maths
    **named(torch, "sin cos tan sinh cosh tanh arcsin arccos arctan arcsinh arccosh arctanh"),
    **named(torch, "exp exp2 expm1 log log2 log10 log1p sqrt rsqrt square reciprocal abs negative"),
    **named(torch, "add subtract multiply divide fmod maximum minimum fmax fmin copysign sinc"),
    **named(torch, "arctan2 hypot logaddexp logaddexp2 ldexp lerp frac floor ceil trunc sign"),
    "addcdiv": lambda x, a, b, value: torch.addcdiv(x, a, b, value=value),
    "addcmul": lambda x, a, b, value: torch.addcmul(x, a, b, value=value),
    # PyTorch has no cube root. These are the compositions that its users write.
    "cbrt": lambda x: x.sign() * x.abs().pow(1 / 3),
    "rcbrt": lambda x: x.sign() * x.abs().pow(-1 / 3),
    "clip": lambda x, min, max: torch.clamp(x, min, max),
    "degrees": torch.rad2deg,
    "mod": torch.remainder,
    "power": torch.pow,
    "radians": torch.deg2rad,
    "round": torch.round,
    # Activations
    **named(F, "relu relu6 elu selu celu silu mish softsign hardsigmoid hardswish tanhshrink"),
    **named(F, "leaky_relu prelu hardshrink softshrink hardtanh threshold"),
    "gelu": lambda x, approximate: F.gelu(x, approximate=approximate),
    "log_sigmoid": F.logsigmoid,
    "quick_gelu": lambda x: x * torch.sigmoid(1.702 * x),
    "squared_relu": lambda x: F.relu(x).square(),
    "sigmoid": torch.sigmoid,
    "softplus": F.softplus,
    # Special functions
    **named(torch.special, "erf erfc erfcx erfinv gammaln digamma entr ndtr ndtri log_ndtr"),
    **named(torch.special, "i0 i0e i1 i1e xlogy xlog1py gammainc gammaincc zeta"),
    "logit": lambda x, eps: torch.special.logit(x, eps),
    "multigammaln": lambda x, d: torch.special.multigammaln(x, d),
    "polygamma": lambda x, n: torch.special.polygamma(n, x),
    # Reductions, order statistics and scans
    **_same_with_dim(torch, "sum mean var std sort kthvalue quantile diff softmax log_softmax"),
    **rows(lambda name: scan(getattr(torch, name)), "cumprod cummax cummin logcumsumexp"),
    "cumsum": scan(_cumsum),
    "logsumexp": lambda x, axis, keepdims: torch.logsumexp(x, axes_of(x, axis), keepdims),
    "max": _with_dim(torch.amax),
    "median": _median,
    "min": _with_dim(torch.amin),
    "norm": _with_dim(torch.linalg.vector_norm),
    "prod": _prod,
    "ptp": lambda x, axis, keepdims: x.amax(axis, keepdims) - x.amin(axis, keepdims),
    "top_k": _with_dim(torch.topk),
    "trapezoid": _with_dim(torch.trapezoid),
    # Indexing
    **named(F, "embedding embedding_bag"),
    "dropout": lambda x, mask, p: x * (mask.to(x.dtype) / (1 - p)),  # F.dropout, less the draw.
    "gather": lambda x, indices, axis: x.gather(axis, indices),
    "index_add": lambda x, indices, source, axis, alpha: x.index_add(
        axis, indices, source, alpha=alpha
    ),
    "masked_fill": lambda x, mask, value: x.masked_fill(mask, value),
    "scatter": lambda x, indices, source, axis: x.scatter(axis, indices, source),
    "scatter_add": lambda x, indices, source, axis: x.scatter_add(axis, indices, source),
    "segment_sum": lambda x, ids, num_segments: x.new_zeros(num_segments, *x.shape[1:]).index_add(
        0, ids, x
    ),
    "take": _take,
    "take_along_axis": lambda x, indices, axis: x.take_along_dim(indices.long(), axis),
    "where": torch.where,
    # Shapes
    **named(F, "pixel_shuffle"),
    "astype": lambda x, dtype: x.to(getattr(torch, dtype)),
    "broadcast_to": lambda x, shape: x.broadcast_to(shape),
    "concatenate": lambda *arrays, axis: torch.cat(arrays, axis),
    "diagonal": lambda x, offset, axis1, axis2: x.diagonal(offset, axis1, axis2),
    "expand_dims": lambda x, axis: x.unsqueeze(axis),
    "flip": lambda x, axis: x.flip(axes_of(x, axis)),
    "full_like": lambda x, fill_value: fill_value.expand_as(x),
    "interpolate": _interpolate,
    "pad": _pad,
    "repeat": lambda x, repeats, axis: x.repeat_interleave(repeats, axis),
    "reshape": lambda x, shape: x.reshape(shape),
    "roll": lambda x, shift, axis: x.roll(shift, () if axis is None else axis),
    "slice": _slice,
    "split": lambda x, indices_or_sections, axis: x.tensor_split(indices_or_sections, axis),
    "squeeze": lambda x, axis: x.squeeze(axes_of(x, axis)),
    "stack": lambda *arrays, axis: torch.stack(arrays, axis),
    "tile": lambda x, reps: x.tile(reps),
    "transpose": lambda x, axes: x.permute(axes or axes_of(x, None)[::-1]),
    "tril": lambda x, k: x.tril(k),
    "triu": lambda x, k: x.triu(k),
    # Layers
    **named(F, "conv1d conv2d conv3d conv_transpose1d conv_transpose2d conv_transpose3d"),
    **named(F, "max_pool1d max_pool2d max_pool3d avg_pool1d avg_pool2d avg_pool3d linear bilinear"),
    **named(F, "adaptive_avg_pool1d adaptive_avg_pool2d adaptive_max_pool1d adaptive_max_pool2d"),
    **named(F, "local_response_norm pairwise_distance"),
    **named(torch, "matmul cdist gru_cell"),
    **_same_with_dim(F, "softmin normalize cosine_similarity glu"),
    "batch_norm": lambda x, w=None, b=None, *, eps: F.batch_norm(x, None, None, w, b, True, 0, eps),
    "group_norm": lambda x, w=None, b=None, *, num_groups, eps: F.group_norm(
        x, num_groups, w, b, eps
    ),
    "instance_norm": lambda x, w=None, b=None, *, eps: F.instance_norm(
        x, weight=w, bias=b, eps=eps
    ),
    "layer_norm": _over_last_axes(F.layer_norm),
    "lstm_cell": lambda x, h, c, *weights: torch.lstm_cell(x, (h, c), *weights),
    "rms_norm": _over_last_axes(F.rms_norm),
    # Losses
    **named(F, "mse_loss l1_loss huber_loss smooth_l1_loss cross_entropy nll_loss"),
    **named(F, "binary_cross_entropy binary_cross_entropy_with_logits poisson_nll_loss"),
    **named(F, "gaussian_nll_loss hinge_embedding_loss margin_ranking_loss cosine_embedding_loss"),
    **named(F, "triplet_margin_loss"),
    "kl_div_loss": F.kl_div,
    "soft_margin_loss": lambda x, target, reduction: F.soft_margin_loss(
        x, target.to(x.dtype), reduction=reduction
    ),
    # Fused operators. PyTorch has only attention; the others are what its users write.
    "attention": _attention,
    "geglu": gated(torch.chunk, F.gelu),
    "linear_cross_entropy": lambda x, weight, target, **params: F.cross_entropy(
        F.linear(x, weight), target, **params
    ),
    "reglu": gated(torch.chunk, F.relu),
    "rope": _rope,
    "swiglu": gated(torch.chunk, F.silu),
    # Linear algebra
    **named(torch.linalg, "det slogdet inv solve svdvals pinv matrix_norm matrix_power"),
    **named(torch, "dot kron outer trace"),
    "cho_solve": lambda factor, b: torch.cholesky_solve(b, factor.tril()),
    "cholesky": canonical_forms.symmetric(torch.linalg.cholesky),
    "cross": lambda a, b, axis: torch.linalg.cross(a, b, dim=axis),
    "eigh": canonical_forms.eigh(torch.linalg.eigh),
    "eigvalsh": canonical_forms.symmetric(torch.linalg.eigvalsh),
    "expm": torch.linalg.matrix_exp,
    "qr": canonical_forms.qr(torch.linalg.qr),
    "solve_triangular": lambda a, b, lower, unit_diagonal: torch.linalg.solve_triangular(
        a, b[:, None] if b.ndim == 1 else b, upper=not lower, unitriangular=unit_diagonal
    )[..., 0 if b.ndim == 1 else slice(None)],
    "svd": canonical_forms.svd(lambda a: torch.linalg.svd(a, full_matrices=False)),
    "tensordot": lambda a, b, axes: torch.tensordot(a, b, axes),
    "vecdot": lambda a, b, axis: torch.linalg.vecdot(a, b, dim=axis),
    # Fourier transforms and complex numbers
    **rows(_fourier, "fft ifft rfft irfft fft2 ifft2 rfft2"),
    **named(torch, "real conj angle complex polar"),
    "imag": lambda z: z.imag if z.is_complex() else torch.zeros_like(z),
}

COMPOSITIONS = frozenset(
    """cbrt rcbrt quick_gelu squared_relu ptp dropout segment_sum full_like geglu reglu swiglu rope
    linear_cross_entropy""".split()  # noqa: SIM905
)
"""The entries above that stand for no single operator of PyTorch's."""
