"""A causal transformer of 6 layers in the style of Llama, as one function of its weights."""

from collections.abc import Callable
from functools import partial

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks.kernels.toolkit import BF16, Case, widen
from benchmarks.planting import planted

LAYERS, HEADS, WIDTH, HIDDEN, BATCH, TOKENS = 6, 4, 64, 128, 2, 32


def make_inputs(rng: np.random.Generator) -> list[np.ndarray]:
    """The embeddings, and each kind of weight with the layers along its first axis."""
    shapes = [(WIDTH, 3 * WIDTH), (WIDTH, WIDTH), (WIDTH, 2 * HIDDEN), (HIDDEN, WIDTH)]
    weights = [rng.normal(size=(LAYERS, *shape)) / np.sqrt(shape[0]) for shape in shapes]
    return [rng.normal(size=(BATCH, TOKENS, WIDTH)), *weights]


def _plain_attention(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    future = torch.ones(TOKENS, TOKENS, dtype=torch.bool).triu(1)
    return (q @ k.mT * q.shape[-1] ** -0.5).masked_fill(future, -torch.inf).softmax(-1) @ v


def _layers(x: Tensor, *weights: Tensor, attention: Callable, load: Callable) -> Tensor:
    dtype = weights[0].dtype

    def norm(x: Tensor) -> Tensor:
        x = load(x)
        return (x * torch.rsqrt(x.square().mean(-1, keepdim=True) + 1e-6)).to(dtype)

    for qkv, out, gate_and_up, down in zip(*weights):
        q, k, v = (norm(x) @ qkv).unflatten(-1, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        x = (x + attention(q, k, v).transpose(1, 2).flatten(2) @ out).to(dtype)
        gate, up = (norm(x) @ gate_and_up).chunk(2, -1)
        x = x + (F.silu(gate) * up) @ down
    return norm(x)


def plain(x: Tensor, *weights: Tensor) -> Tensor:
    return _layers(x, *weights, attention=_plain_attention, load=lambda x: x)


def case(factor: float) -> Case:
    """The model with fused attention and float32 norms, and `factor` in its first gradient."""
    attention = partial(F.scaled_dot_product_attention, is_causal=True)
    layers = planted(partial(_layers, attention=attention, load=widen), factor)

    def model(x: Tensor, *weights: Tensor) -> Tensor:
        return layers(widen(x), *weights)  # The gradient is scaled before it is rounded.

    name = f"transformer of {LAYERS} layers"
    return Case(name, None, model, make_inputs, 1, (BF16,), factor != 1, torch_reference=plain)
