"""A sample of `tests/routes`, with the kernel and the oracle's compiled programs on one device."""

import ml_dtypes
import numpy as np
import pytest

from gradoracle import adapter, compare
from gradoracle._catalogue import catalogue
from tests.candidate import test_probes as probes
from tests.kernels import causes
from tests.routes.routes import forced
from tests.routes.test_verdicts import largest_sample

pytestmark = pytest.mark.exhaustive
ROUTES = {"whole": ("compiled", np.float32), "tiled": ("second device", ml_dtypes.bfloat16)}
OPERATORS = """
    attention conv2d cross_entropy cumsum embedding gammaln gelu layer_norm logsumexp matmul max
    max_pool2d relu rms_norm softmax sort
"""
FAULTS = [
    probes.value_under_differentiation,
    probes.heads_and_tokens_exchanged,
    probes.unused_output,
    probes.frozen_input,
    probes.one_tensor_twice,
    probes.state_in_a_global,
    probes.backward_in_float16,
    probes.clipped_cotangent,
]


@pytest.mark.parametrize("kind", ROUTES)
@pytest.mark.parametrize("name", OPERATORS.split())
def test_the_device_gives_the_hosts_verdict(name, kind, device):
    route, dtype = ROUTES[kind]
    drawn = largest_sample(catalogue()[name], dtype)
    call = {"params": drawn.params, "framework": adapter("torch", device=device)}
    on_host = compare(name, drawn.inputs, **call, device="cpu")
    with forced(route):
        report = compare(name, drawn.inputs, **call)
    assert report.verdict == on_host.verdict and report.device.startswith(device), str(report)


@pytest.mark.parametrize("make", FAULTS, ids=lambda make: make.__name__)
def test_a_probe_finds_its_fault_on_the_device(make, device):
    op, inputs, faulty = make(fault=True)
    framework = adapter("torch", device=device)
    with forced("compiled"):
        report = compare(op, inputs, candidate=faulty, framework=framework)
        sound = compare(op, inputs, candidate=make(fault=False)[2], framework=framework)
    assert causes(report) == {probes.FAULTS[make]}, str(report)
    assert sound.ok, str(sound)
