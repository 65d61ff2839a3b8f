"""What a GPU kernel does to its numbers, imitated on the CPU."""

import math
import random
from collections.abc import Callable, Iterable

import torch
from torch import Tensor

from benchmarks.kernels.toolkit import BF16, F16, F32, widen

ALL = (BF16, F16, F32)
LOG2E = math.log2(math.e)
NORM_EPS = 1e-6
SCHEDULER = random.Random(0)


def stored(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """The value read back after a round trip through a buffer of `dtype`."""
    return widen(tensor.to(dtype))


def round_mantissa(tensor: Tensor, bits: int) -> Tensor:
    """Round float32 to `bits` mantissa bits; leave float64 alone."""
    if tensor.dtype != torch.float32:
        return tensor
    drop = 23 - bits
    raw = tensor.contiguous().view(torch.int32) + (1 << (drop - 1))
    return (raw >> drop << drop).view(torch.float32)


def approximate(tensor: Tensor) -> Tensor:
    """A special-function unit's result: off by up to two float32 ulps."""
    return round_mantissa(tensor, 21)


def fast_exp(tensor: Tensor) -> Tensor:
    return approximate(torch.exp2(tensor * LOG2E))


def matmul_unit(variant: str, dtype: torch.dtype) -> Callable:
    """Tensor cores take working-dtype operands and accumulate in float32."""

    def operand(tensor):
        if variant == "upcast":
            return widen(tensor)
        tensor = stored(tensor, dtype)
        return round_mantissa(tensor, 10) if variant == "tf32" else tensor

    return lambda a, b: operand(a) @ operand(b)


def shuffled(items: Iterable) -> list:
    """The order in which atomic adds land: different on every launch."""
    items = list(items)
    SCHEDULER.shuffle(items)
    return items


def suffix_sum(tensor: Tensor, dim: int) -> Tensor:
    return tensor.flip(dim).cumsum(dim).flip(dim)


def read_as_contiguous(tensor: Tensor) -> Tensor:
    """What a kernel sees if it takes the data pointer and ignores the strides."""
    size = tensor.untyped_storage().nbytes() // tensor.element_size()
    offsets = (tensor.storage_offset() + torch.arange(tensor.numel())) % size
    return tensor.as_strided((size,), (1,), 0)[offsets].view(tensor.shape)


def silu_slope(z: Tensor, sigmoid: Tensor) -> Tensor:
    return sigmoid * (1 + z * (1 - sigmoid))


def inverse_rms(x: Tensor, eps: float = NORM_EPS) -> Tensor:
    return approximate(torch.rsqrt(widen(x).square().mean(-1, keepdim=True) + eps))
