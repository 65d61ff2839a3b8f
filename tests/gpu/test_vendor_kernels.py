"""PyTorch's own GPU kernels pass under default settings, and fail with a planted fault."""

import os
from pathlib import Path

import pytest
import torch

import gradoracle
from benchmarks.planting import planted
from tests.gpu import recordings
from tests.gpu.vendor_kernels import CASES

pytestmark = pytest.mark.exhaustive
GPU = torch.cuda.is_available()
INCONCLUSIVE = {
    "aten/grid_sample-bfloat16": "rounding can move a point to another cell, so it is inconclusive",
}
# Measured against float64 autograd. Which kernel runs depends on the processor.
LOSSY_ON_THE_CPU = {
    "flash/long-bfloat16": "the CPU's kernel has twice the eager error in the early rows of dv",
    "cudnn/depthwise-bfloat16": "the CPU's kernel has over four times the error of one rounding",
    "cudnn/depthwise-float16": "the CPU's kernel has over four times the error of one rounding",
}
KNOWN = INCONCLUSIVE if GPU else INCONCLUSIVE | LOSSY_ON_THE_CPU


def trials():
    needs_gpu = [pytest.mark.gpu, pytest.mark.skipif(not GPU, reason="there is no CUDA device")]
    for case in CASES:
        for dtype in case.dtypes:
            name, marks = f"{case.name}-{dtype}", list(needs_gpu) if case.needs_cuda else []
            if name in KNOWN:
                marks.append(pytest.mark.xfail(reason=KNOWN[name], raises=AssertionError))
            yield pytest.param(case, dtype, marks=marks, id=name)


@pytest.fixture(autouse=True)
def _always_compiled():
    """The probes' layouts would exceed Dynamo's limit, after which it runs eager kernels."""
    with torch._dynamo.config.patch(cache_size_limit=256):
        yield


@pytest.mark.parametrize(("case", "dtype"), list(trials()))
def test_a_kernel_passes_and_fails_with_a_fault(case, dtype, device):
    folder = os.environ.get(recordings.VARIABLE)
    # This comes first, so that a new failure can be studied without the GPU.
    if folder and f"{case.name}-{dtype}" not in KNOWN:
        recordings.record(case, dtype, device, Path(folder))
    inputs = case.inputs(dtype, 0, device)
    options = {"reference": case.reference, "raise_exception": False}
    report = gradoracle.gradcheck(case.candidate, inputs, **options)
    assert report.ok, str(report)
    report = gradoracle.gradcheck(planted(case.candidate, 1.1), inputs, **options)
    assert [found.wrt for found in report.findings] == [0], str(report)
