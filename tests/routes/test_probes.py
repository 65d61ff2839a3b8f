"""A problem whose arrays stay on the device gets every probe, and a budget of memory."""

import os
import subprocess
import sys
import tracemalloc

import jax
import jax.numpy as jnp
import pytest
import torch
import torch.nn.functional as F

from gradoracle import compare, gradcheck
from gradoracle._core import arrays
from tests.candidate import test_probes as probes
from tests.kernels import causes, kernel, randn, scaled, tampered
from tests.routes.routes import forced


@pytest.mark.slow
def test_a_frozen_input_is_tried_at_a_real_size():
    def forward(x, w):
        return x * w

    class Kernel(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, w):
            ctx.save_for_backward(x, w)
            return x * w

        @staticmethod
        def backward(ctx, grad):
            x, w = ctx.saved_tensors
            return grad * w, (grad * x).sum(0) * ctx.needs_input_grad[0]

    inputs = randn(arrays.LARGE // 512, 512).requires_grad_(), randn(512, seed=1).requires_grad_()
    report = gradcheck(Kernel.apply, inputs, reference=forward, raise_exception=False)
    assert causes(report) == {"frozen-input"}


@pytest.mark.slow
@pytest.mark.parametrize("make", probes.FAULTS, ids=lambda make: make.__name__)
def test_each_probe_finds_its_fault(make):
    with forced("compiled"):
        probes.test_a_fault_gets_its_own_cause_and_its_twin_passes(make)


def test_tied_inputs_must_share_a_gradient_on_the_device():
    a = randn(6, 8)
    b = torch.where(a > 0.5, a, randn(6, 8, seed=1))

    def maximum(share):
        def backward(grad, y, *xs):
            return tuple(grad * torch.where(xs[0] == xs[1], share, (x == y).float()) for x in xs)

        return kernel(torch.maximum, backward)

    with forced("compiled"):
        assert compare("maximum", [a, b], candidate=maximum(0.5)).ok
        assert causes(compare("maximum", [a, b], candidate=maximum(1.0))) == {"invalid-subgradient"}


def test_the_callers_strides_reach_the_kernel():
    x, seen = randn(8, 6).T, []
    with forced("compiled"):
        assert compare("sin", [x], candidate=lambda x: seen.append(x.stride()) or x.sin()).ok
    assert seen[0] == x.stride()


@pytest.mark.parametrize("dtype", ["float64", "complex64", "float8_e4m3fn"])
@pytest.mark.parametrize("framework", ["torch", "jax"])
def test_dtypes_that_dlpack_mishandles(framework, dtype):
    x = (randn(6, 8) + 1j * randn(6, 8, seed=1) if "complex" in dtype else randn(6, 8)).to(
        getattr(torch, dtype)
    )
    wide = "bfloat16" if "float8" in dtype else dtype
    if framework == "jax":
        with jax.enable_x64(True):
            x = jnp.asarray(
                x.to(torch.complex128 if "complex" in dtype else torch.float64).numpy(), dtype
            )

    def square(x):
        return (x.to(getattr(torch, wide)) if framework == "torch" else x.astype(wide)) ** 2

    with forced("compiled"):
        report = compare("square", [x], candidate=square, order=1 if "float8" in dtype else 2)
    assert report.ok and report.dtypes == (dtype,), report
    assert dtype != "float64" or report.power < 1e-13


def norm(x, weight):
    return F.rms_norm(x.float(), weight.shape, weight.float(), 1e-6).to(x.dtype)


@pytest.mark.slow
@pytest.mark.parametrize(
    "function",
    [norm, lambda x, w: x / x.abs().amax(-1, True) * w, lambda x, w: (x.relu(), x > 0, w + 1)],
    ids=["norm", "ties", "kinks and integers"],
)
def test_a_passing_check_leaves_its_arrays_out_of_numpy(function):
    inputs = [randn(*shape).bfloat16().requires_grad_() for shape in [(2048, 4096), (4096,)]]
    assert gradcheck(function, inputs)
    tracemalloc.start()
    try:
        assert gradcheck(function, inputs)
        assert tracemalloc.get_traced_memory()[1] < inputs[0].nbytes / 4
    finally:
        tracemalloc.stop()


@pytest.mark.slow
def test_a_large_failure_is_located_in_the_whole_array():
    inputs = [randn(*shape).bfloat16().requires_grad_() for shape in [(1024, 4096), (4096,)]]
    rows = torch.arange(1024)[:, None]
    faulty = tampered(norm, lambda grad: grad * (rows < 1021))
    (found,) = gradcheck(faulty, inputs, reference=norm, raise_exception=False).findings
    assert (found.cause, found.where) == ("region", "all in [1021:1024, :]")
    (found,) = gradcheck(scaled(norm, 2), inputs, reference=norm, raise_exception=False).findings
    assert found.factor == pytest.approx(2, 0.01) and found.failed > 0.9 * found.size


def test_input_beyond_the_budget_is_refused_with_the_figures(monkeypatch):
    monkeypatch.setenv("GRADORACLE_MEMORY_GIB", "0.05")
    with pytest.raises(ValueError, match=r"about 0\.16 GiB on cpu, and the budget is 0\.05 GiB"):
        compare("sin", [torch.zeros(2**22)])
    with pytest.raises(ValueError, match=r"the reference for <lambda> would take about"):
        compare(lambda x: jnp.sort((x[:, None] * x).ravel())[-1], [jnp.ones(4096)])
    monkeypatch.setenv("GRADORACLE_MEMORY_GIB", "8 GB")
    with pytest.raises(ValueError, match="must be a positive number"):
        compare("sin", [torch.zeros(2**22)])


COUNT_COMPILATIONS = """
import os, gradoracle, jax, torch

misses = []
jax.monitoring.register_event_listener(lambda event, **_: misses.append(event))
x, w = torch.randn(1024, 1024).requires_grad_(), torch.randn(1024, 32).requires_grad_()
for precision in None, "tf32", {"matmul": "bfloat16"}, {"accumulate": "float16"}:
    gradoracle.gradcheck(lambda x, w: (0.1 * x).tanh() @ w, (x, w), precision=precision)
    print(sum(event.endswith("cache_misses") for event in misses))
    misses.clear()

assert jax.config.jax_compilation_cache_dir is None
jax.config.update("jax_compilation_cache_dir", os.environ["OWN_CACHE"])
jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
jax.jit(lambda x: x * 3)(1.0)
assert os.listdir(os.environ["OWN_CACHE"])
"""


@pytest.mark.slow
def test_another_precision_or_process_compiles_nothing(tmp_path):
    def compilations():
        env = {**os.environ, "XDG_CACHE_HOME": str(tmp_path), "OWN_CACHE": str(tmp_path / "own")}
        command = [sys.executable, "-c", COUNT_COMPILATIONS]
        return list(map(int, subprocess.check_output(command, env=env, text=True).split()))

    first, *others = compilations()
    assert first > 0 and others == [0, 0, 0]
    assert compilations() == [0, 0, 0, 0]
