"""Residual add and RMS norm with a zero-centred weight; returns the norm and the sum."""

import jax
import jax.numpy as jnp
import torch

from benchmarks.fused.hardware import ALL, NORM_EPS, inverse_rms, read_as_contiguous, shuffled
from benchmarks.kernels.toolkit import F16, F32, Family, blocks, fuse, widen


def reference(x, residual, weight):
    total = x + residual
    rstd = jax.lax.rsqrt(jnp.mean(total**2, -1, keepdims=True) + NORM_EPS)
    return total * rstd * (1 + weight), total


def torch_reference(x, residual, weight):
    total = x + residual
    rstd = torch.rsqrt(total.square().mean(-1, keepdim=True) + NORM_EPS)
    return total * rstd * (1 + weight), total


def make_inputs(rng):
    x, residual = 0.1 * rng.normal(size=(2, 129, 96))
    residual[:, 7] *= 20  # Residual streams grow outlier channels.
    return [x, residual, 0.15 * rng.normal(size=96)]


def kernel(variant):
    def forward(x, residual, weight):
        total = widen(x) + widen(residual)
        rstd = inverse_rms(total)
        y, total = (total * rstd * (1 + widen(weight))).to(x.dtype), total.to(x.dtype)
        return (y, total), (y if variant == "from_output" else total, weight, rstd)

    def backward(grad, dtotal, saved, weight, rstd):
        if variant == "strides_ignored":
            grad = read_as_contiguous(grad)
        if variant == "recomputed_atomic":
            rstd = inverse_rms(saved)
        if variant == "default_eps":
            rstd = inverse_rms(saved, 1e-5)
        grad, gain = widen(grad), 1 + widen(weight)
        unit = saved / gain if variant == "from_output" else saved * rstd
        scaled = grad * gain
        dx = rstd * (scaled - unit * (scaled * unit).mean(-1, keepdim=True)) + dtotal
        programs = blocks(len(grad), 8)
        if variant == "leftover_row_dropped":
            programs = programs[: len(grad) // 8]
        if variant == "recomputed_atomic":
            programs = shuffled(programs)
        return dx, dx, sum((grad[rows] * unit[rows]).sum(0) for rows in programs)

    return fuse(forward, backward)


FAMILY = Family("add_rms_norm", reference, kernel, make_inputs, torch_reference, ALL)
CASES = [
    FAMILY.sound("saved_sum"),
    FAMILY.sound("from_output"),
    FAMILY.sound("recomputed_atomic"),
    FAMILY.faulty("strides_ignored", ALL),  # Needs a non-contiguous cotangent.
    FAMILY.faulty("leftover_row_dropped", (F16, F32)),
    FAMILY.faulty("default_eps", (F32,)),
]
