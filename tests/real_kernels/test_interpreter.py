"""Small Triton kernels against PyTorch. On a GPU they show that the interpreter is faithful."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch
import triton
import triton.language as tl
from triton.language.extra import libdevice
from triton.language.extra.cuda import libdevice as cuda_libdevice

EXAMPLE = Path(__file__).parents[2] / "examples" / "test_triton_silu.py"


@triton.autotune([triton.Config({"BLOCK": n}) for n in (16, 32)], key=[])
@triton.jit
def scaled_tanh(x_ptr, out_ptr, scale, size, BLOCK: tl.constexpr):
    for start in range(0, size, BLOCK):
        at = start.to(tl.int64) + tl.arange(0, BLOCK)
        x = tl.load(x_ptr + at).to(tl.float32) * scale.to(tl.float32)
        tl.store(out_ptr + at, libdevice.tanh(x) + cuda_libdevice.pow(x, 2.0))


def test_libdevice_scalars_and_autotuning(draw):
    x = draw(64, grad=False)
    scaled_tanh[(1,)](x, out := torch.empty_like(x), 0.5, 64)
    torch.testing.assert_close(out, ((x.float() / 2).tanh() + (x.float() / 2) ** 2).to(x.dtype))


@triton.jit
def product(a_ptr, b_ptr, out_ptr):
    at = tl.arange(0, 16)[:, None] * 16 + tl.arange(0, 16)[None, :]
    a, b = tl.load(a_ptr + at), tl.load(b_ptr + at)
    tl.store(out_ptr + at, tl.dot(a + b, b))


def test_narrow_arithmetic_rounds_to_nearest_and_products_sum_in_float32(draw):
    a, b = draw(2, 16, 16, grad=False)
    product[(1,)](a, b, out := torch.empty_like(a, dtype=torch.float32))
    torch.testing.assert_close(out, (a + b).float() @ b.float())


@triton.jit
def count(out_ptr):
    tl.atomic_add(out_ptr + tl.zeros([128], tl.int32), tl.full([128], 1, tl.float32))


def test_atomic_additions_round_every_partial_sum(dtype, device):
    if dtype == "bfloat16" and triton.__version__.startswith(("3.2.", "3.3.")):
        pytest.skip("Triton adds bfloat16 atomically from 3.4")
    out = torch.zeros(2, dtype=getattr(torch, dtype), device=device)
    count[(3,)](out)
    assert out.tolist() == [256 if dtype == "bfloat16" else 384, 0]


def test_the_example_passes_although_it_imports_triton_first(device):
    done = subprocess.run([sys.executable, "-m", "pytest", EXAMPLE], capture_output=True, text=True)
    assert "3 passed" in done.stdout, done.stdout


@triton.jit
def bessel(x_ptr):
    tl.store(x_ptr, libdevice.j0(tl.load(x_ptr)))


@pytest.mark.skipif(torch.cuda.is_available(), reason="a GPU has all of libdevice")
def test_a_function_without_a_stand_in_is_named():
    with pytest.raises(triton.TritonError, match=r"libdevice\.j0 cannot run on the CPU"):
        bessel[(1,)](torch.ones(1))


@triton.jit
def first_rows(out_ptr, rows, size):
    for row in range(3):
        at = tl.arange(0, 4)
        tl.store(out_ptr + (row * 4).to(tl.int64) + at, 1.0, (at < size) & (rows > row))


def test_a_scalar_comparison_joins_a_mask_and_a_counter_stays_a_tensor(device):
    first_rows[(1,)](out := torch.zeros(3, 4, device=device), 2, 3)
    assert out.tolist() == [[1, 1, 1, 0], [1, 1, 1, 0], [0, 0, 0, 0]]


@triton.jit
def halve(x_ptr, num_warps: tl.constexpr):
    at = tl.arange(0, num_warps)
    tl.store(x_ptr + at, tl.load(x_ptr + at) * 0.5)


def test_a_narrow_constant_and_a_launch_option_that_the_kernel_takes(draw):
    x = draw(4, grad=False)
    halve[(1,)](out := x.clone(), num_warps=4)
    torch.testing.assert_close(out, x / 2)
