"""Tests of the GPU path. They use CUDA if there is a device, and the CPU otherwise.

`python -m benchmarks.gpu` runs them. CI has time for only a few, so they are marked `exhaustive`.
"""

import pytest
import torch


@pytest.fixture(
    params=[pytest.param("cuda", marks=pytest.mark.gpu) if torch.cuda.is_available() else "cpu"]
)
def device(request):
    return request.param
