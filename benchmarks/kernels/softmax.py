"""Kernels built on softmax."""

import math

import jax
import jax.numpy as jnp
import numpy as np
import torch

from benchmarks.kernels.toolkit import (
    ALL,
    F16,
    F32,
    F64,
    Case,
    Family,
    blocks,
    fuse,
    normal,
    widen,
)

# Online softmax


def softmax_reference(x):
    return jax.nn.softmax(x, axis=-1)


def softmax_kernel(variant):
    def forward(x):
        wide = widen(x)
        peak = torch.full_like(wide[:, :1], -math.inf)
        total = torch.zeros_like(peak)
        for cols in blocks(x.shape[1], 64):
            new_peak = torch.maximum(peak, wide[:, cols].amax(-1, keepdim=True))
            fresh = (wide[:, cols] - new_peak).exp().sum(-1, keepdim=True)
            peak, total = new_peak, total * (peak - new_peak).exp() + fresh
        y = ((wide - peak).exp() / total).to(x.dtype)
        return y, (x, y, peak, total)

    def backward(grad, x, y, peak, total):
        if variant == "from_output":
            return (y * (grad - (grad * y).sum(-1, keepdim=True)),)
        if variant == "eps_in_denominator":
            total = total + 1e-4
        # `peak` and `total` have no graph: this path is right to first order only,
        # which is the fault of "constant_normaliser".
        grad, probs = widen(grad), (widen(x) - peak).exp() / total
        tiles = blocks(x.shape[1], 64)
        if variant == "last_block_skipped":
            tiles = tiles[:-1]
        dot = sum((grad[:, c] * probs[:, c]).sum(-1, keepdim=True) for c in tiles)
        return (probs * (grad - dot),)

    return fuse(forward, backward)


# Cross entropy with label smoothing and an ignore index, mean over kept rows

TOKENS, VOCAB, SMOOTHING, IGNORE = 48, 400, 0.1, -100
LABELS = np.random.default_rng(1).integers(VOCAB, size=TOKENS)
LABELS[[5, 29]] = IGNORE
KEPT = LABELS != IGNORE


def cross_entropy_reference(logits):
    log_probs = jax.nn.log_softmax(logits)
    picked = log_probs[np.arange(TOKENS), np.where(KEPT, LABELS, 0)]
    losses = -(1 - SMOOTHING) * picked - SMOOTHING * log_probs.mean(-1)
    return jnp.where(KEPT, losses, 0).sum() / int(KEPT.sum())


def cross_entropy_kernel(variant):
    kept = torch.from_numpy(KEPT)[:, None]
    hot = torch.from_numpy(LABELS[:, None] == np.arange(VOCAB))

    def unit_gradient(logits):
        probs = widen(logits).softmax(-1)
        floor = SMOOTHING / (VOCAB - (variant == "smoothing_n_minus_one"))
        if variant == "smoothing_dropped":
            floor = 0
        count = TOKENS if variant == "ignored_rows_counted" else kept.sum()
        return kept * (probs - floor - (1 - SMOOTHING) * hot.to(probs.dtype)) / count

    def forward(logits):
        log_probs = widen(logits).log_softmax(-1)
        target = (1 - SMOOTHING) * hot.to(log_probs.dtype) + SMOOTHING / VOCAB
        loss = (-(kept * target * log_probs).sum() / kept.sum()).to(logits.dtype)
        if variant == "gradient_in_forward":
            # Liger's trick: store the gradient in the working dtype, rescale later.
            return loss, (unit_gradient(logits).to(logits.dtype),)
        return loss, (logits,)

    def backward(grad, saved):
        if variant == "gradient_in_forward":
            return (grad * saved,)
        return (widen(grad) * unit_gradient(saved),)

    return fuse(forward, backward)


# Causal attention, blockwise, probabilities recomputed from the log-sum-exp


def attention_reference(q, k, v):
    scores = q @ k.mT / math.sqrt(q.shape[-1])
    causal = np.tri(q.shape[-2], dtype=bool)
    return jax.nn.softmax(jnp.where(causal, scores, -jnp.inf)) @ v


def attention_kernel(variant):
    def scores(q, k, cols, lookahead=0):
        position = torch.arange(q.shape[-2])
        hidden = position[cols] > position[:, None] + lookahead
        raw = q @ k[:, cols].mT / math.sqrt(q.shape[-1])
        return raw.masked_fill(hidden, -math.inf)

    def operand(tensor, dtype):
        # Tensor cores take working-dtype operands and accumulate in float32.
        return widen(tensor.to(dtype)) if variant == "flash" else tensor

    def forward(*inputs):
        dtype = inputs[0].dtype
        q, k, v = map(widen, inputs)
        peak = torch.full_like(q[..., :1], -math.inf)
        total, out = torch.zeros_like(peak), torch.zeros_like(q)
        for cols in blocks(q.shape[-2], 32):
            tile = scores(q, k, cols)
            new_peak = torch.maximum(peak, tile.amax(-1, keepdim=True))
            weights, decay = (tile - new_peak).exp(), (peak - new_peak).exp()
            total = total * decay + weights.sum(-1, keepdim=True)
            out = out * decay + operand(weights, dtype) @ v[:, cols]
            peak = new_peak
        out, lse = out / total, peak + total.log()
        if variant == "lse_in_bfloat16":
            lse = lse.bfloat16()
        y = out.to(dtype)
        return y, (*inputs, y if variant == "flash" else out, lse)

    def backward(grad, *saved):
        dtype = grad.dtype
        grad, q, k, v, out, lse = map(widen, (grad, *saved))
        dq, dk, dv = (torch.zeros_like(tensor) for tensor in (q, k, v))
        delta = (grad * out).sum(-1, keepdim=True)
        tiles = blocks(q.shape[-2], 32)
        if variant == "last_block_skipped":
            tiles = tiles[:-1]
        lookahead = -1 if variant == "mask_off_by_one" else 0
        for cols in tiles:
            probs = (scores(q, k, cols, lookahead) - lse).exp()
            dscores = operand(probs * (grad @ v[:, cols].mT - delta), dtype)
            dv[:, cols] = operand(probs, dtype).mT @ grad
            dk[:, cols] = dscores.mT @ q
            dq += dscores @ k[:, cols]
        scale = 1 / math.sqrt(q.shape[-1])
        return dq * scale, dk * scale, dv

    return fuse(forward, backward)


SOFTMAX = Family("softmax", softmax_reference, softmax_kernel, normal((24, 200), scale=2))
CROSS_ENTROPY = Family(
    "cross_entropy",
    cross_entropy_reference,
    cross_entropy_kernel,
    normal((TOKENS, VOCAB), scale=2),
)
ATTENTION = Family("attention", attention_reference, attention_kernel, normal(*[(2, 72, 32)] * 3))

CASES: list[Case] = [
    SOFTMAX.sound("recomputed"),
    SOFTMAX.sound("from_output", order=2),
    SOFTMAX.faulty("last_block_skipped", ALL),
    SOFTMAX.faulty("eps_in_denominator", (F32, F64)),
    SOFTMAX.faulty("constant_normaliser", ALL, order=2),
    CROSS_ENTROPY.sound("upcast"),
    CROSS_ENTROPY.sound("gradient_in_forward"),
    CROSS_ENTROPY.faulty("ignored_rows_counted", ALL),
    CROSS_ENTROPY.faulty("smoothing_dropped", (F16, F32, F64)),
    CROSS_ENTROPY.faulty("smoothing_n_minus_one", (F32, F64)),
    ATTENTION.sound("upcast"),
    ATTENTION.sound("flash"),
    ATTENTION.faulty("mask_off_by_one", ALL),
    ATTENTION.faulty("last_block_skipped", ALL),
    ATTENTION.faulty("lse_in_bfloat16", (F16, F32, F64)),
]
