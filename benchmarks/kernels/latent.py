"""Kernels that are wrong only at some size or value, each with a sound twin. Model-labelled.

`witness` is an input on which the faulty one differs from PyTorch's own float64 autograd.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F

from benchmarks.kernels.toolkit import blocks, widen


class Latent(NamedTuple):
    """A faulty kernel and its twin, as `build(True)` and `build(False)`."""

    name: str
    op: str
    shapes: list[str]
    build: Callable[[bool], Callable]
    plain: Callable
    witness: Callable[[], list[torch.Tensor]]


def _kernel(forward, backward):
    """Join `forward(*inputs)` and `backward(grad, *inputs)`, which work in float32 or better."""

    def wide(tensors):
        return [widen(x) if x.is_floating_point() else x for x in tensors]

    class Kernel(torch.autograd.Function):
        @staticmethod
        def forward(ctx, *inputs):
            ctx.save_for_backward(*inputs)
            return forward(*wide(inputs)).to(next(x.dtype for x in inputs if x.is_floating_point()))

        @staticmethod
        def backward(ctx, grad):
            return backward(*wide([grad, *ctx.saved_tensors]))

    return Kernel.apply


def silu(bug):
    def backward(g, x):
        s = x.sigmoid()
        if bug == "overflow":
            s = x.exp() / (1 + x.exp())
        dx = (g * s * (1 + x * (1 - s))).contiguous()
        n, d = x.shape
        if bug == "ragged_tail" and d > 128:
            dx[:, d - d % 128 :] = 0
        if bug == "grid_limit":
            dx[65535:] = 0
        if bug == "vector_path" and d % 256 == 0:
            dx[:, -1] = dx[:, -2]
        if bug == "flat_index" and n * d > 2**16:
            dx.view(-1)[2**16 :] = dx.view(-1)[: n * d - 2**16].clone()
        if bug == "square_transposed" and n == d:
            dx = dx.T
        if bug == "from_output":
            dx = g * (F.silu(x) + F.silu(x) / x * (1 - F.silu(x)))
        if bug == "clamped":
            dx = dx * (x < 50)
        return dx

    return _kernel(F.silu, backward)


def rms_norm(bug):
    def backward(g, x, w):
        n, d = x.shape
        power = x.square().mean(-1, keepdim=True)
        r = (power + (0 if bug == "no_eps_at_zero" else 1e-5)).rsqrt()
        if bug == "no_eps_at_zero":
            r = torch.where(power == 0, r, (power + 1e-5).rsqrt())
        if bug == "half_square":
            r = torch.where(x.half().square().isinf().any(-1, keepdim=True), 0, r)
        y = x * r
        width = 4096 if bug == "wide_path" else d
        count = 1 << (d - 1).bit_length() if bug == "padded_count" and d > 1024 else d
        dx = r * (g * w - y * (g * w * y)[:, :width].sum(-1, keepdim=True) / count)
        dw = (g * y)[: 132 if bug == "rows_per_program" else n].sum(0)
        if bug == "single_row" and n == 1:
            dw = (g * y).squeeze(0).sum(0).expand(d)
        return dx, dw

    return _kernel(_rms_norm, backward)


def _rms_norm(x, w):
    return F.rms_norm(x, w.shape, w, 1e-5)


def layer_norm(bug):
    def backward(g, x):
        centred = x - x.mean(-1, keepdim=True)
        variance = centred.square().mean(-1, keepdim=True)
        if bug == "one_pass_variance":
            variance = (x.square().mean(-1, keepdim=True) - x.mean(-1, keepdim=True) ** 2).relu()
        r = (variance + 1e-5).rsqrt()
        y = centred * r
        return r * (g - g.mean(-1, keepdim=True) - y * (g * y).mean(-1, keepdim=True))

    return _kernel(_layer_norm, backward)


def _layer_norm(x):
    return F.layer_norm(x, x.shape[-1:])


def softmax(bug):
    def forward(x):
        top = x.amax(-1, keepdim=True)
        if bug == "max_from_zero":
            top = top.clamp(min=0)
        if bug == "max_of_first_block":
            top = x[:, :32].amax(-1, keepdim=True)
        y = (x - top).exp()
        return y / y.sum(-1, keepdim=True)

    def backward(g, x):
        y = forward(x)
        parts = blocks(x.shape[-1], 2048)[: 4 if bug == "four_blocks" else None]
        return y * (g - sum((g * y)[:, part].sum(-1, keepdim=True) for part in parts))

    return _kernel(forward, backward)


def amax(bug):
    def backward(g, x):
        top = (x == x.amax()).to(g.dtype)
        return g * top / (1 if bug == "ties_counted_twice" else top.sum())

    return _kernel(torch.amax, backward)


def cross_entropy(bug):
    def backward(g, x, target):
        kept = target != -100
        column = target.clamp(min=0) % (2**15 if bug == "short_index" else 2**62)
        dx = x.softmax(-1).scatter_add(1, column[:, None], -torch.ones_like(x[:, :1]))
        count = len(x) if bug == "ignored_rows_counted" else kept.sum()
        return g * dx * kept[:, None] / count, None

    return _kernel(F.cross_entropy, backward)


def embedding(bug):
    def backward(g, indices, table):
        rows = torch.zeros_like(table)
        for part in blocks(len(indices), 512):
            block = torch.zeros_like(table).index_add_(0, indices[part], g[part])
            rows = (
                torch.where(block != 0, block, rows) if bug == "blocks_overwrite" else rows + block
            )
        return None, rows

    return _kernel(F.embedding, backward)


def _normal(*shapes, scale=1.0, mean=0.0):
    def draw():
        random = np.random.default_rng(0)
        return [torch.tensor(mean + scale * random.normal(size=s)).float() for s in shapes]

    return draw


def _labelled(classes, *targets):
    return lambda: [*_normal((len(targets), classes))(), torch.tensor(targets)]


_FAMILIES = {
    (silu, "silu", ("n d",), F.silu): {
        "ragged_tail": _normal((1, 129)),
        "grid_limit": _normal((65536, 1)),
        "vector_path": _normal((1, 256)),
        "flat_index": _normal((257, 257)),
        "square_transposed": _normal((2, 2)),
        "overflow": _normal((1, 2), mean=100),
        "from_output": _normal((1, 2), scale=0),
        "clamped": _normal((1, 2), mean=60),
    },
    (rms_norm, "rms_norm", ("n d", "d"), _rms_norm): {
        "wide_path": _normal((1, 8192), (8192,)),
        "padded_count": _normal((1, 1025), (1025,)),
        "rows_per_program": _normal((133, 2), (2,)),
        "single_row": _normal((1, 2), (2,)),
        "no_eps_at_zero": _normal((1, 2), (2,), scale=0),
        "half_square": _normal((1, 2), (2,), mean=300),
    },
    (layer_norm, "layer_norm", ("n d",), _layer_norm): {
        "one_pass_variance": _normal((1, 8), mean=3000),
    },
    (softmax, "softmax", ("n d",), lambda x: x.softmax(-1)): {
        "max_from_zero": _normal((1, 4), mean=-200),
        "max_of_first_block": lambda: [torch.tensor([[0.0] * 32 + [100.0, 101.0]])],
        "four_blocks": _normal((1, 16384)),
    },
    (amax, "max", ("n d",), torch.amax): {"ties_counted_twice": _normal((1, 2), scale=0)},
    (cross_entropy, "cross_entropy", ("n c", "n"), F.cross_entropy): {
        "short_index": _labelled(40000, 39999),
        "ignored_rows_counted": _labelled(3, -100, 1),
    },
    (embedding, "embedding", ("n", "v d"), F.embedding): {
        "blocks_overwrite": lambda: [torch.zeros(513, dtype=torch.long), torch.ones(1, 1)],
    },
}

LATENT = [
    Latent(
        f"{op}/{bug}",
        op,
        list(shapes),
        lambda faulty, build=build, bug=bug: build(bug if faulty else None),
        plain,
        witness,
    )
    for (build, op, shapes, plain), bugs in _FAMILIES.items()
    for bug, witness in bugs.items()
]
