"""What the kernels are built from, and how they are labelled."""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import zip_longest

import numpy as np
import torch

BF16, F16, F32, F64 = "bfloat16", "float16", "float32", "float64"
ALL = (BF16, F16, F32, F64)


@dataclass(frozen=True)
class Case:
    """One kernel, the function it implements and the inputs it is run on."""

    name: str
    reference: Callable | None
    """The definition in jax.numpy. None if there is only `torch_reference`."""
    candidate: Callable
    make_inputs: Callable[[np.random.Generator], list[np.ndarray]]
    order: int
    dtypes: tuple[str, ...]
    faulty: bool
    torch_reference: Callable | None = None
    precision: dict[str, str] | None = None
    """What the kernel's author would declare: only TF32 products need it."""

    def inputs(self, dtype: str, seed: int) -> list[torch.Tensor]:
        """The inputs of one trial, with the floating ones rounded to a dtype."""
        tensors = map(torch.tensor, self.make_inputs(np.random.default_rng(seed)))
        return [x.to(getattr(torch, dtype)) if x.is_floating_point() else x for x in tensors]


@dataclass(frozen=True)
class Family:
    """An operator whose kernels are all variants built by one function."""

    name: str
    reference: Callable | None
    build: Callable
    make_inputs: Callable
    torch_reference: Callable | None = None
    dtypes: tuple[str, ...] = ALL

    def sound(self, style, *, dtypes=None, **options):
        return self._case(style, dtypes or self.dtypes, faulty=False, **options)

    def faulty(self, bug, dtypes, **options):
        return self._case(bug, dtypes, faulty=True, **options)

    def _case(self, variant, dtypes, faulty, order=1, inputs=None, precision=None):
        return Case(
            name=f"{self.name}/{variant}",
            reference=self.reference,
            candidate=self.build(variant),
            make_inputs=inputs or self.make_inputs,
            order=order,
            dtypes=dtypes,
            faulty=faulty,
            torch_reference=self.torch_reference,
            precision=precision,
        )


def fuse(forward, backward):
    """Join `forward(*inputs) -> (output, saved)` and `backward(*grads, *saved)`.

    Gradients are rounded to their input's dtype. Integer inputs come last and get none.
    """

    class Kernel(torch.autograd.Function):
        @staticmethod
        def forward(ctx, *inputs):
            output, saved = forward(*inputs)
            ctx.save_for_backward(*saved)
            ctx.dtypes = [tensor.dtype for tensor in inputs]
            return output

        @staticmethod
        def backward(ctx, *grads):
            pairs = zip_longest(backward(*grads, *ctx.saved_tensors), ctx.dtypes)
            return tuple(None if g is None else g.to(dtype) for g, dtype in pairs)

    Kernel.passes = forward, backward
    return Kernel.apply


def rescaled(kernel, factor):
    """A kernel from `fuse`, whose first gradient is multiplied by `factor` before it is rounded."""
    forward, backward = kernel.__self__.passes

    def scaled_backward(*arguments):
        first, *rest = backward(*arguments)
        return widen(first) * factor, *rest

    return fuse(forward, scaled_backward)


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
