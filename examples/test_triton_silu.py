"""Test a Triton kernel with or without a GPU: `pytest examples/test_triton_silu.py`."""

import pytest
import torch
import triton
import triton.language as tl

import gradoracle
from gradoracle import testing

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
if DEVICE == "cpu":
    testing.interpret_triton()


@triton.jit
def silu_kernel(x_ptr, grad_ptr, out_ptr, size, BLOCK: tl.constexpr):
    """Write silu(x) or, given a cotangent, the gradient."""
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    x = tl.load(x_ptr + at, at < size).to(tl.float32)
    s = tl.sigmoid(x)
    out = x * s
    if grad_ptr is not None:
        out = tl.load(grad_ptr + at, at < size) * s * (1 + x * (1 - s))
    tl.store(out_ptr + at, out, at < size)


def launch(x, grad=None):
    out = torch.empty_like(x)
    silu_kernel[(triton.cdiv(x.numel(), 256),)](x, grad, out, x.numel(), 256)
    return out


class Silu(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x := x.contiguous())
        return launch(x)

    @staticmethod
    def backward(ctx, grad):
        return launch(*ctx.saved_tensors, grad.contiguous())


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
def test_silu(dtype):
    x = torch.linspace(-8, 8, 600).reshape(6, 100).to(DEVICE, dtype).requires_grad_()
    gradoracle.gradcheck(Silu.apply, (x,), reference=torch.nn.functional.silu)
