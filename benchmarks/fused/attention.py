"""Causal grouped-query attention with soft-capped scores, over (head, token, feature)."""

import math

import jax
import jax.numpy as jnp
import numpy as np
import torch

from benchmarks.fused.hardware import (
    ALL,
    approximate,
    fast_exp,
    matmul_unit,
    shuffled,
)
from benchmarks.kernels.toolkit import F16, F32, Family, blocks, fuse, widen

GROUP, SOFTCAP = 2, 30.0


def reference(q, k, v):
    k, v = jnp.repeat(k, GROUP, 0), jnp.repeat(v, GROUP, 0)
    scores = SOFTCAP * jnp.tanh(q @ k.mT / math.sqrt(q.shape[-1]) / SOFTCAP)
    causal = np.tri(q.shape[1], dtype=bool)
    return jax.nn.softmax(jnp.where(causal, scores, -jnp.inf)) @ v


def torch_reference(q, k, v):
    k, v = k.repeat_interleave(GROUP, 0), v.repeat_interleave(GROUP, 0)
    scores = SOFTCAP * torch.tanh(q @ k.mT / math.sqrt(q.shape[-1]) / SOFTCAP)
    future = torch.ones(scores.shape[1:], dtype=torch.bool).triu(1)
    return scores.masked_fill(future, -math.inf).softmax(-1) @ v


def make_inputs(rng):
    return [2 * rng.normal(size=(4, 112, 32)), *rng.normal(size=(2, 2, 112, 32))]


def kernel(variant):
    fast = variant == "exp2_atomic"
    exp = fast_exp if fast else torch.exp

    def tile(dot, q, k, cols):
        """Masked scores against one tile of keys, and the tanh that capped them."""
        tanh = torch.tanh(dot(q, k[..., cols, :].mT) * (q.shape[-1] ** -0.5 / SOFTCAP))
        tanh = approximate(tanh) if fast else tanh
        position = torch.arange(q.shape[-2])
        future = position[cols] > position[:, None]
        return (SOFTCAP * tanh).masked_fill(future, -math.inf), tanh

    def forward(q, k, v):
        dot = matmul_unit(variant, q.dtype)
        q, k, v = q.unflatten(0, (-1, GROUP)), k[:, None], v[:, None]
        out = torch.zeros_like(widen(q))
        peak, total = torch.full_like(out[..., :1], -math.inf), 0
        for cols in blocks(q.shape[-2], 32):
            scores, _ = tile(dot, q, k, cols)
            new_peak = torch.maximum(peak, scores.amax(-1, keepdim=True))
            weights, decay = exp(scores - new_peak), exp(peak - new_peak)
            total = total * decay + weights.sum(-1, keepdim=True)
            out, peak = out * decay + dot(weights, v[..., cols, :]), new_peak
        out = (out / total).to(q.dtype)
        return out.flatten(0, 1).clone(), (q, k, v, out, peak + total.log())

    def backward(grad, q, k, v, out, lse):
        dot, grad = matmul_unit(variant, q.dtype), grad.reshape(q.shape)
        delta = (widen(grad) * widen(out)).sum(-1, keepdim=True)
        dq, dk, dv = (torch.zeros_like(widen(q)) for _ in range(3))
        tiles = blocks(q.shape[-2], 32)
        for cols in shuffled(tiles) if fast else tiles:
            scores, tanh = tile(dot, q, k, cols)
            probs = exp(scores - lse)
            if variant == "tile_edge_mask" and cols.start:
                probs[..., cols.start, :] = 0  # The query loop starts one row late.
            dscores = probs * (dot(grad, v[..., cols, :].mT) - delta)
            if variant != "softcap_derivative_missing":
                dscores = dscores * (1 - tanh * tanh)
            dv[..., cols, :] = dot(probs.mT, grad)
            dk[..., cols, :] = dot(dscores.mT, q)
            dq += dot(dscores, k[..., cols, :])
        scale = q.shape[-1] ** -0.5
        dk = dk[:, -1] if variant == "group_sum_missing" else dk.sum(1)
        return dq.flatten(0, 1) * scale, dk * scale, dv.sum(1)

    return fuse(forward, backward)


FAMILY = Family("gqa_attention", reference, kernel, make_inputs, torch_reference, ALL)
CASES = [
    FAMILY.sound("flash"),
    FAMILY.sound("exp2_atomic"),
    FAMILY.sound("tf32", dtypes=(F32,), precision={"matmul": "tf32"}),
    FAMILY.faulty("group_sum_missing", ALL),
    FAMILY.faulty("softcap_derivative_missing", (F16, F32)),
    FAMILY.faulty("tile_edge_mask", (F16,)),
]
