"""The workloads, each with its plain definition and its sizes."""

from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor


class Size(NamedTuple):
    """The first input's shape and dtype. The other inputs follow from it."""

    shape: tuple[int, ...]
    dtype: str = "bfloat16"


class Workload(NamedTuple):
    """A kernel, what it should compute, and the inputs that it is timed on."""

    name: str
    kernel: Callable[..., Tensor]
    plain: Callable[..., Tensor]
    other_inputs: Callable[[Tensor], list[Tensor]]
    """From the first input."""
    sizes: dict[str, Size]
    """For "cuda" and "cpu", and a "small" one that only just keeps its arrays on the device."""

    def title(self, size: str) -> str:
        shape, dtype = self.sizes[size]
        return f"{self.name}, {'×'.join(map(str, shape))}, {dtype}"

    def inputs(self, size: str, device: str, batches: int = 1) -> list[Tensor]:
        torch.manual_seed(0)
        (batch, *rest), dtype = self.sizes[size]
        first = torch.randn(batches * batch, *rest, dtype=getattr(torch, dtype), device=device)
        return [x.requires_grad_(x.is_floating_point()) for x in (first, *self.other_inputs(first))]


def _attention(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    future = torch.ones(q.shape[-2], k.shape[-2], dtype=torch.bool, device=q.device).triu(1)
    return (q @ k.mT * q.shape[-1] ** -0.5).masked_fill(future, -torch.inf).softmax(-1) @ v


def _rms_norm(x: Tensor, weight: Tensor) -> Tensor:
    return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + 1e-6) * weight


WORKLOADS = {
    "attention": Workload(
        "causal attention",
        lambda q, k, v: F.scaled_dot_product_attention(q, k, v, is_causal=True),
        _attention,
        lambda q: [torch.randn_like(q), torch.randn_like(q)],
        {
            "cuda": Size((2, 16, 2048, 128)),
            "cpu": Size((1, 8, 1024, 64)),
            "small": Size((4, 16, 128, 64)),
        },
    ),
    "cross_entropy": Workload(
        "cross entropy",
        F.cross_entropy,
        F.cross_entropy,
        lambda x: [torch.randint(x.shape[1], x.shape[:1], device=x.device)],
        {"cuda": Size((4096, 32000)), "cpu": Size((256, 32000)), "small": Size((40, 32000))},
    ),
    "rms_norm": Workload(
        "RMS norm",
        lambda x, weight: F.rms_norm(x, weight.shape, weight, 1e-6),
        _rms_norm,
        lambda x: [x.new_empty(x.shape[1]).normal_()],
        {"cuda": Size((16384, 4096)), "cpu": Size((2048, 4096)), "small": Size((256, 4096))},
    ),
    "matmul": Workload(
        "product with a square matrix",
        torch.matmul,
        torch.matmul,
        lambda x: [x.new_empty(x.shape[1], x.shape[1]).normal_()],
        # Many CPUs have no fast product in bfloat16.
        {
            "cuda": Size((8192, 4096)),
            "cpu": Size((1024, 1024), "float32"),
            "small": Size((4096, 256), "float32"),
        },
    ),
}
