"""Output projection and cross entropy, with label smoothing, z-loss and an ignore index."""

import math

import jax
import jax.numpy as jnp
import torch
import torch.nn.functional as F

from benchmarks.fused.hardware import (
    ALL,
    fast_exp,
    matmul_unit,
    shuffled,
    stored,
)
from benchmarks.kernels.toolkit import F16, F32, Family, blocks, fuse, widen

SMOOTHING, Z_LOSS, IGNORE = 0.1, 1e-4, -100


def reference(x, weight, labels):
    logits, kept = x @ weight.T, labels != IGNORE
    lse = jax.nn.logsumexp(logits, -1)
    picked = jnp.take_along_axis(logits, jnp.where(kept, labels, 0)[:, None], -1)[:, 0]
    losses = lse - (1 - SMOOTHING) * picked - SMOOTHING * logits.mean(-1)
    return jnp.where(kept, losses + Z_LOSS * lse**2, 0).sum() / kept.sum()


def torch_reference(x, weight, labels):
    logits = x @ weight.T
    loss = F.cross_entropy(logits, labels, ignore_index=IGNORE, label_smoothing=SMOOTHING)
    return loss + Z_LOSS * logits[labels != IGNORE].logsumexp(-1).square().mean()


def make_inputs(rng):
    labels = rng.integers(515, size=96)
    labels[:6] = labels[70:72] = IGNORE
    return [rng.normal(size=(96, 32)), 0.3 * rng.normal(size=(515, 32)), labels]


def kernel(variant):
    def target(labels, vocab, like):
        hot = labels[:, None] == torch.arange(vocab)
        return (1 - SMOOTHING) * hot.to(like.dtype) + SMOOTHING / vocab

    def logit_gradient(logits, lse, target):
        z_term = 0 if variant == "z_loss_dropped" else 2 * Z_LOSS * lse
        return fast_exp(logits - lse) * (1 + z_term) - target

    def forward_chunks(x, weight, labels):
        """Take a few tokens at a time and finish their gradients straight away."""
        dot, kept = matmul_unit(variant, x.dtype), (labels != IGNORE)[:, None]
        loss, dx, dweight = 0, torch.zeros_like(x), torch.zeros_like(widen(weight))
        chunks = blocks(len(x), 32)
        for rows in chunks:
            logits = stored(dot(x[rows], weight.T), x.dtype)
            lse = logits.logsumexp(-1, keepdim=True)
            wanted = target(labels[rows], len(weight), lse)
            losses = lse + Z_LOSS * lse**2 - (wanted * logits).sum(-1, keepdim=True)
            loss = loss + (kept[rows] * losses).sum() / kept.sum()
            count = kept.sum()
            if variant == "per_chunk_normaliser":
                count = kept[rows].sum() * len(chunks)
            dlogits = kept[rows] * logit_gradient(logits, lse, wanted) / count
            dx[rows] = dot(dlogits, weight)
            dweight += dot(dlogits.T, x[rows])
        return loss.to(x.dtype), (dx, dweight.to(x.dtype))

    def forward_tiles(x, weight, labels):
        """Sweep the vocabulary in tiles and keep only the log-sum-exp."""
        dot, kept = matmul_unit(variant, x.dtype), (labels != IGNORE)[:, None]
        lse, matched = torch.full_like(widen(x[:, :1]), -math.inf), 0
        wanted = target(labels, len(weight), lse)
        for cols in blocks(len(weight), 128):
            logits = dot(x, weight[cols].T)
            lse = torch.logaddexp(lse, logits.logsumexp(-1, keepdim=True))
            matched = matched + (wanted[:, cols] * logits).sum(-1, keepdim=True)
        loss = (kept * (lse + Z_LOSS * lse**2 - matched)).sum() / kept.sum()
        return loss.to(x.dtype), (x, weight, labels, lse)

    def backward_tiles(grad, x, weight, labels, lse):
        dot, kept = matmul_unit(variant, x.dtype), (labels != IGNORE)[:, None]
        dx, dweight = torch.zeros_like(widen(x)), torch.zeros_like(widen(weight))
        wanted = target(labels, len(weight), lse)
        for cols in shuffled(blocks(len(weight), 128)):
            logits = dot(x, weight[cols].T)
            dlogits = kept * logit_gradient(logits, lse, wanted[:, cols])
            dweight[cols] = dot(dlogits.T, x)
            if variant != "vocabulary_tail_dropped" or logits.shape[1] == 128:
                dx += dot(dlogits, weight[cols])
        scale = widen(grad) / kept.sum()
        return dx * scale, dweight * scale

    if variant in ("token_chunks", "per_chunk_normaliser"):
        return fuse(forward_chunks, lambda grad, dx, dw: (grad * dx, grad * dw))
    return fuse(forward_tiles, backward_tiles)


FAMILY = Family("linear_cross_entropy", reference, kernel, make_inputs, torch_reference, ALL)
CASES = [
    FAMILY.sound("token_chunks"),
    FAMILY.sound("vocabulary_tiles"),
    FAMILY.faulty("per_chunk_normaliser", ALL),
    FAMILY.faulty("vocabulary_tail_dropped", (F16, F32)),
    FAMILY.faulty("z_loss_dropped", (F32,)),
]
