"""What the kernels are built from, and how they are labelled."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch

BF16, F16, F32, F64 = "bfloat16", "float16", "float32", "float64"
ALL = (BF16, F16, F32, F64)


@dataclass(frozen=True)
class Case:
    """One kernel, the function it implements and the inputs it is run on."""

    name: str
    reference: Callable
    candidate: Callable
    make_inputs: Callable[[np.random.Generator], list[np.ndarray]]
    order: int
    dtypes: tuple[str, ...]
    faulty: bool


@dataclass(frozen=True)
class Family:
    """An operator whose kernels are all variants built by one function."""

    name: str
    reference: Callable
    build: Callable
    make_inputs: Callable

    def sound(self, style, *, order=1, inputs=None):
        return self._case(style, ALL, order, inputs, faulty=False)

    def faulty(self, bug, dtypes, *, order=1, inputs=None):
        return self._case(bug, dtypes, order, inputs, faulty=True)

    def _case(self, variant, dtypes, order, inputs, faulty):
        return Case(
            name=f"{self.name}/{variant}",
            reference=self.reference,
            candidate=self.build(variant),
            make_inputs=inputs or self.make_inputs,
            order=order,
            dtypes=dtypes,
            faulty=faulty,
        )


def fuse(forward, backward):
    """Join `forward(*inputs) -> (output, saved)` and `backward(grad, *saved)`.

    Gradients are rounded to the working dtype as they are stored.
    """

    class Kernel(torch.autograd.Function):
        @staticmethod
        def forward(ctx, *inputs):
            output, saved = forward(*inputs)
            ctx.save_for_backward(*saved)
            return output

        @staticmethod
        def backward(ctx, grad):
            return tuple(g.to(grad.dtype) for g in backward(grad, *ctx.saved_tensors))

    return Kernel.apply


def widen(tensor):
    """Upcast half precision to float32; leave float32 and float64 alone."""
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


def loader(variant):
    """How a variant loads its operands: "native" stays in the working dtype."""
    if variant == "native":
        return lambda tensor: tensor
    if variant == "float32_cast":
        return lambda tensor: tensor.float()
    return widen


def blocks(length, size):
    """Slices that cover `range(length)`; the last one may be short."""
    return [slice(i, min(i + size, length)) for i in range(0, length, size)]


def running_sum(rows, dtype):
    """Add rows one at a time into a buffer of `dtype`, as atomic adds would."""
    total = torch.zeros_like(rows[0], dtype=dtype)
    for row in rows.to(dtype):
        total = total + row
    return total


def normal(*shapes, scale=1.0):
    """Inputs of the given shapes, drawn from a centred normal distribution."""
    return lambda rng: [scale * rng.normal(size=shape) for shape in shapes]


def uneven_rows(rng, rows, width):
    """Activations whose row magnitudes run from 0.02 to 2."""
    return rng.normal(size=(rows, width)) * np.geomspace(0.02, 2, rows)[:, None]
