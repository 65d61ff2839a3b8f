"""Kernels whose gradients are long sums, and a loss."""

import jax.numpy as jnp
import numpy as np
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
    loader,
    normal,
    running_sum,
    widen,
)

# Linear with bias


def linear_reference(x, weight, bias):
    return x @ weight.T + bias


linear_inputs = normal((64, 96), (48, 96), (48,))
linear_tall_inputs = normal((4096, 8), (8, 8), (8,))


def linear_kernel(variant):
    load = loader(variant)

    def tf32(tensor):
        """Keep ten mantissa bits, as a TF32 matrix unit does."""
        bits = tensor.float().contiguous().view(torch.int32)
        return (bits & ~0x1FFF).view(torch.float32).to(tensor.dtype)

    def forward(x, weight, bias):
        return torch.addmm(bias, x, weight.T), (x, weight)

    def backward(grad, x, weight):
        dtype = x.dtype
        grad, x, weight = load(grad), load(x), load(weight)
        dbias = grad.sum(0)
        if variant == "half_accumulator":
            dbias = running_sum(grad, dtype)
        if variant == "tf32_operands":
            grad, x, weight = tf32(grad), tf32(x), tf32(weight)
        if variant == "split_k":
            dweight = sum(grad[rows].T @ x[rows] for rows in blocks(len(x), 256))
        elif variant == "last_row_skipped":
            dweight = grad[:-1].T @ x[:-1]
        else:
            dweight = grad.T @ x
        return grad @ weight, dweight, dbias

    return fuse(forward, backward)


# Embedding lookup; as in text, a few ids make up most of the tokens

TABLE_ROWS = 64
TOKEN_IDS = (np.random.default_rng(2).zipf(1.7, size=4096) - 1) % TABLE_ROWS


def embedding_reference(table):
    return table[TOKEN_IDS]


def embedding_kernel(variant):
    ids = torch.from_numpy(TOKEN_IDS)

    def forward(table):
        return table[ids], ()

    def backward(grad):
        wide = widen(grad)
        dtable = wide.new_zeros(TABLE_ROWS, grad.shape[1])
        if variant == "one_hot_matmul":
            hot = ids == torch.arange(TABLE_ROWS)[:, None]
            dtable = hot.to(grad.dtype) @ grad
        elif variant == "duplicates_overwritten":
            dtable[ids] = wide
        elif variant == "half_accumulator":
            for row in ids.unique():
                dtable[row] = running_sum(grad[ids == row], grad.dtype)
        elif variant == "last_token_skipped":
            dtable.index_add_(0, ids[:-1], wide[:-1])
        else:
            dtable.index_add_(0, ids, wide)
        return (dtable,)

    return fuse(forward, backward)


# Huber loss, mean over each row

DELTA = 1.35


def huber_reference(prediction, target):
    gap = jnp.abs(prediction - target)
    return jnp.where(gap < DELTA, 0.5 * gap**2, DELTA * (gap - 0.5 * DELTA)).mean(-1)


def huber_kernel(variant):
    load = loader(variant)

    def forward(prediction, target):
        gap = (widen(prediction) - widen(target)).abs()
        core = gap.clamp(max=DELTA)
        loss = (core * (gap - 0.5 * core)).mean(-1)
        return loss.to(target.dtype), (prediction, target)

    def backward(grad, prediction, target):
        residual = load(prediction) - load(target)
        limit = 1.345 if variant == "third_digit" else DELTA
        slope = residual.clamp(-limit, limit)
        if variant == "delta_dropped":
            slope = torch.where(residual.abs() < DELTA, residual, residual.sign())
        count = target.shape[-1] - (variant == "n_minus_one")
        dprediction = load(grad)[:, None] * slope / count
        return dprediction, -dprediction

    return fuse(forward, backward)


LINEAR = Family("linear", linear_reference, linear_kernel, linear_inputs)
EMBEDDING = Family("embedding", embedding_reference, embedding_kernel, normal((TABLE_ROWS, 8)))
HUBER = Family("huber", huber_reference, huber_kernel, normal((64, 32), (64, 32)))

CASES: list[Case] = [
    LINEAR.sound("native"),
    LINEAR.sound("split_k", inputs=linear_tall_inputs),
    LINEAR.faulty("last_row_skipped", (F16, F32, F64), inputs=linear_tall_inputs),
    LINEAR.faulty("half_accumulator", (BF16, F16), inputs=linear_tall_inputs),
    LINEAR.faulty("tf32_operands", (F32, F64)),
    EMBEDDING.sound("upcast"),
    EMBEDDING.sound("one_hot_matmul"),
    EMBEDDING.faulty("duplicates_overwritten", ALL),
    EMBEDDING.faulty("last_token_skipped", (F16, F32, F64)),
    EMBEDDING.faulty("half_accumulator", (BF16,)),
    HUBER.sound("upcast"),
    HUBER.sound("native"),
    HUBER.faulty("delta_dropped", ALL),
    HUBER.faulty("n_minus_one", ALL),
    HUBER.faulty("third_digit", (F32, F64)),
]
