"""Normalisation kernels."""

import jax
import jax.numpy as jnp
import torch

from benchmarks.kernels.toolkit import (
    ALL,
    BF16,
    F16,
    F32,
    F64,
    Case,
    Family,
    blocks,
    fuse,
    running_sum,
    uneven_rows,
    widen,
)

# RMS norm

NORM_EPS = 1e-5


def rms_norm_reference(x, weight):
    return x * jax.lax.rsqrt(jnp.mean(x * x, -1, keepdims=True) + NORM_EPS) * weight


def rms_norm_inputs(rng):
    return [uneven_rows(rng, 32, 128), 1 + 0.2 * rng.normal(size=128)]


def rms_norm_tall_inputs(rng):
    return [rng.normal(size=(4096, 16)), 1 + 0.2 * rng.normal(size=16)]


def rms_norm_kernel(variant):
    def forward(x, weight):
        rstd = torch.rsqrt(widen(x).square().mean(-1, keepdim=True) + NORM_EPS)
        return (widen(x) * rstd * widen(weight)).to(x.dtype), (x, weight, rstd)

    def backward(grad, x, weight, rstd):
        dtype, width = x.dtype, x.shape[-1]
        x = widen(x)
        if variant == "eps_outside_root":
            rstd = 1 / (x.square().mean(-1, keepdim=True).sqrt() + NORM_EPS)
        if variant == "n_minus_one":
            width -= 1
        unit = x * rstd
        if variant == "llama_chunked":
            # Llama casting: products in the working dtype, partial sums in float32.
            scaled, terms = widen(grad * weight), widen(grad * unit.to(dtype))
            dweight = sum(terms[rows].sum(0) for rows in blocks(len(x), 128))
        else:
            scaled, terms = widen(grad) * widen(weight), widen(grad) * unit
            dweight = terms.sum(0)
        if variant == "half_accumulator":
            dweight = running_sum(terms, dtype)
        along = (scaled * unit).sum(-1, keepdim=True) / width
        return rstd * (scaled - unit * along), dweight

    return fuse(forward, backward)


# Group norm over (batch, channel, position)

GROUPS = 4


def group_norm_reference(x, weight, bias):
    grouped = x.reshape(len(x), GROUPS, -1)
    centred = grouped - grouped.mean(-1, keepdims=True)
    unit = centred / jnp.sqrt(grouped.var(-1, keepdims=True) + NORM_EPS)
    return unit.reshape(x.shape) * weight[:, None] + bias[:, None]


def group_norm_inputs(rng):
    x = 2 + rng.normal(size=(6, 8, 48))
    return [x, 1 + 0.2 * rng.normal(size=8), rng.normal(size=8)]


def group_norm_kernel(variant):
    def by_group(tensor):
        return widen(tensor).reshape(len(tensor), GROUPS, -1)

    def forward(x, weight, bias):
        var, mean = torch.var_mean(by_group(x), -1, correction=0, keepdim=True)
        rstd = torch.rsqrt(var + NORM_EPS)
        unit = ((by_group(x) - mean) * rstd).reshape(x.shape)
        y = unit * widen(weight)[:, None] + widen(bias)[:, None]
        if variant == "float32_statistics":
            mean, rstd = mean.float(), rstd.float()
        return y.to(x.dtype), (x, weight, mean, rstd)

    def backward(grad, x, weight, mean, rstd):
        grad, grouped = widen(grad), by_group(x)
        scaled = by_group(grad * widen(weight)[:, None])
        unit = (grouped - mean) * rstd
        count = grouped.shape[-1] - (variant == "n_minus_one")
        total = scaled.sum(-1, keepdim=True)
        if variant == "raw_moments":
            # ATen's form: dx is affine in x, with coefficients from two raw sums.
            moment = (scaled * grouped).sum(-1, keepdim=True)
            slope = (total * mean - moment) * rstd**3 / count
            offset = -slope * mean - total * rstd / count
            dx = rstd * scaled + slope * grouped + offset
        else:
            if variant == "mean_term_dropped":
                total = 0
            along = (scaled * unit).sum(-1, keepdim=True)
            dx = rstd * (scaled - (total + unit * along) / count)
        dweight = (grad * unit.reshape(x.shape)).sum((0, 2))
        return dx.reshape(x.shape), dweight, grad.sum((0, 2))

    return fuse(forward, backward)


# L2 normalisation

L2_EPS = 1e-6


def l2_normalise_reference(x):
    return x / jnp.sqrt(jnp.sum(x * x, -1, keepdims=True) + L2_EPS)


def l2_normalise_inputs(rng):
    return [uneven_rows(rng, 32, 128)]


def l2_normalise_kernel(variant):
    def inverse_norm(x, eps=L2_EPS):
        return torch.rsqrt(widen(x).square().sum(-1, keepdim=True) + eps)

    def forward(x):
        scale = inverse_norm(x)
        y = (widen(x) * scale).to(x.dtype)
        return y, (x, y, scale)

    def backward(grad, x, y, scale):
        grad = widen(grad)
        if variant in ("from_output", "constant_norm"):
            # The saved scale has no graph: this path is right to first order only.
            unit = widen(y)
        else:
            scale = inverse_norm(x, 0 if variant == "eps_dropped" else L2_EPS)
            unit = widen(x) * scale
        if variant == "projection_dropped":
            return (scale * grad,)
        return (scale * (grad - unit * (grad * unit).sum(-1, keepdim=True)),)

    return fuse(forward, backward)


RMS_NORM = Family("rms_norm", rms_norm_reference, rms_norm_kernel, rms_norm_inputs)
GROUP_NORM = Family("group_norm", group_norm_reference, group_norm_kernel, group_norm_inputs)
L2_NORMALISE = Family(
    "l2_normalise", l2_normalise_reference, l2_normalise_kernel, l2_normalise_inputs
)

CASES: list[Case] = [
    RMS_NORM.sound("upcast"),
    RMS_NORM.sound("llama_chunked", inputs=rms_norm_tall_inputs),
    RMS_NORM.faulty("eps_outside_root", (F16, F32, F64)),
    RMS_NORM.faulty("n_minus_one", (F32, F64)),
    RMS_NORM.faulty("half_accumulator", (BF16, F16), inputs=rms_norm_tall_inputs),
    GROUP_NORM.sound("upcast"),
    GROUP_NORM.sound("raw_moments"),
    GROUP_NORM.faulty("mean_term_dropped", ALL),
    GROUP_NORM.faulty("n_minus_one", (F32, F64)),
    GROUP_NORM.faulty("float32_statistics", (F64,)),
    L2_NORMALISE.sound("upcast", order=2),
    L2_NORMALISE.sound("from_output"),
    L2_NORMALISE.faulty("projection_dropped", ALL),
    L2_NORMALISE.faulty("eps_dropped", (F32, F64)),
    L2_NORMALISE.faulty("constant_norm", ALL, order=2),
]
