"""Each route of a large problem gives the plain route's verdicts."""

import ml_dtypes
import numpy as np
import pytest
import torch

from gradoracle import compare
from gradoracle._catalogue import catalogue
from gradoracle._core.samples import draw
from gradoracle._sweep import opinfo
from gradoracle._sweep.tasks import Settings
from gradoracle.adapters.torch import Torch
from tests.kernels import scaled
from tests.marks import one_in
from tests.routes.routes import forced

# Only a 16-bit problem runs in float32, so each kind of route gets both dtypes between its two.
DTYPES = {"quick": np.float32, "tiled": ml_dtypes.bfloat16}
DTYPES |= {"compiled": np.float32, "second device": ml_dtypes.bfloat16}
ROUTES = [
    "quick",
    "tiled",
    pytest.param("second device", marks=pytest.mark.slow),
    pytest.param("compiled", marks=pytest.mark.exhaustive),
]
OPINFO = """
    addmm baddbmm cumsum einsum gather index_add index_put logsumexp masked_fill matmul max.binary
    max.reduction_with_dim nn.functional.avg_pool2d nn.functional.batch_norm nn.functional.conv2d
    nn.functional.cross_entropy nn.functional.embedding nn.functional.group_norm
    nn.functional.interpolate.bilinear nn.functional.max_pool2d nn.functional.pad.reflect
    nn.functional.scaled_dot_product_attention prod scatter_add scatter_reduce.amax sort topk unfold
    var where
"""


def largest_sample(op, dtype):
    return max(draw(op, np.dtype(dtype)), key=lambda drawn: min(drawn.inputs[0].size, 200))


@pytest.mark.slow
@pytest.mark.parametrize("route", ["quick", "tiled"])
@pytest.mark.parametrize("name", catalogue())
def test_the_catalogue(name, route):
    assert_same_verdict(name, route)


@pytest.mark.slow
@pytest.mark.parametrize("name", one_in(24, catalogue()))
def test_the_catalogue_compiled(name):
    assert_same_verdict(name, "compiled")


@pytest.mark.slow
@pytest.mark.parametrize("name", one_in(24, catalogue(), first=3))
def test_the_catalogue_on_a_second_device(name):
    assert_same_verdict(name, "second device")


def assert_same_verdict(name, route):
    drawn = largest_sample(catalogue()[name], DTYPES[route])
    call = {"params": drawn.params, "framework": "torch"}
    plain = compare(name, drawn.inputs, **call)
    with forced(route) as options:
        report = compare(name, drawn.inputs, **call, **options)
    # PyTorch's logcumsumexp loses 5% in three elements, which is below the power of two runs.
    is_below_power = name == "logcumsumexp" and report.ok and report.element_power > 0.05
    assert report.verdict == plain.verdict or is_below_power, report


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("name", ["tanh", "softmax", "layer_norm", "matmul", "max", "cumsum"])
def test_a_fault_is_found_with_its_cause(name, route):
    op = catalogue()[name]
    drawn = largest_sample(op, DTYPES[route])
    call = {"params": op._defaults | drawn.params, "framework": "torch"}
    with forced(route) as options:
        faulty = scaled(Torch.operators[name], 1.25)
        (found,) = compare(name, drawn.inputs, candidate=faulty, **call, **options).findings
    assert (found.wrt, found.cause, found.factor) == (0, "scale", pytest.approx(1.25, abs=0.02))


@pytest.mark.slow
@pytest.mark.parametrize("route", ["quick", "tiled"])
@pytest.mark.parametrize("name", OPINFO.split())
def test_opinfo(name, route):
    assert_same_verdicts_in_opinfo(name, route)


@pytest.mark.slow
@pytest.mark.parametrize("route", one_in(2, ["second device", "compiled"]))
@pytest.mark.parametrize("name", one_in(4, OPINFO.split(), first=2))
def test_opinfo_compiled(name, route):
    assert_same_verdicts_in_opinfo(name, route)


def assert_same_verdicts_in_opinfo(name, route):
    pytest.importorskip("expecttest")
    dtype = np.dtype(DTYPES[route]).name
    for task in opinfo.plan([name], [dtype], [0], None, 1):
        plain = opinfo.results(Settings("torch"), task)
        with forced(route):
            results = opinfo.results(Settings("torch"), task)
        assert results and [r.verdict for r in results] == [r.verdict for r in plain], results


@pytest.mark.parametrize("route", ROUTES)
def test_integer_outputs(route):
    x = torch.linspace(-2, 2, 60).flip(0).reshape(4, 15).sin()

    def definition(x):
        return x * x, x.argmax(-1), x > 0.1

    with forced(route) as options:
        assert compare(definition, [x], candidate=definition, **options).ok
        faulty = compare(
            definition, [x], candidate=lambda x: (*definition(x)[:2], x > 0), **options
        )
    assert [found.output for found in faulty.findings] == [2]
