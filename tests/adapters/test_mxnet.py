"""MXNet 1.9.1 and 1.6.0, each in its own interpreter."""

import json
import math
import re

import jax.numpy as jnp
import mpmath
import numpy as np
import pytest
from click.testing import CliRunner

import gradoracle
from gradoracle._catalogue import catalogue
from gradoracle._core.samples import draw
from gradoracle.cli import main
from tests.adapters.adapters import load
from tests.adapters.faults import Fault, confirm

NEW, OLD = "mxnet-1.9.1", "mxnet-1.6.0"
both = pytest.mark.parametrize("name", [NEW, OLD])
X = np.array([0.5, -0.3, 0.8])


def compare(op, inputs, name=NEW, **options):
    return gradoracle.compare(op, inputs, framework=load(name), **options)


def selu(x):
    scale, alpha = map(mpmath.mpf, ("1.0507009873554804934", "1.6732632423543772848"))
    return scale * alpha * mpmath.expm1(x)


def variance(*xs):
    return sum((x - sum(xs) / 3) ** 2 for x in xs) / 2


SIGNS = [
    Fault(NEW, "arcsinh", [[0.3]], 2, mpmath.asinh, 0.263622),
    Fault(NEW, "arccosh", [[2.0]], 2, mpmath.acosh, 0.384900),
]
FAULTS = [
    Fault(NEW, "prod", [[2, 0, 5]], 1, lambda *xs: mpmath.fprod(xs), math.nan, index=1),
    Fault(
        NEW,
        "take",
        [[[1]], np.zeros(3000, int)],
        1,
        lambda x: 3000 * x,
        2048,
        params={"axis": 0},
        dtype="float16",
    ),
    Fault(NEW, "selu", [[-1]], 1, selu, 0.590420, dtype="float32"),
    Fault(NEW, "var", [[-2, 2, 6]], 1, variance, 0, index=0),
    Fault(NEW, "std", [[-2, 2, 6]], 1, lambda *xs: mpmath.sqrt(variance(*xs)), 0, index=0),
    Fault(NEW, "det", [[[1, 0], [0, 0]]], 1, lambda a, b, c, d: a * d - b * c, 0, index=3),
    Fault(
        NEW,
        "matmul",
        [[[[[1]]], [[[1]]]], [[[1]], [[3]]]],
        1,
        lambda a, b, c, d: (a + b) * (c + d),
        2,
        index=0,
    ),
    Fault(
        NEW,
        "binary_cross_entropy_with_logits",
        [[0], [0.25]],
        1,
        lambda x, target: mpmath.log1p(mpmath.exp(x)) - x * target,
        -0.25,
    ),
    Fault(
        NEW,
        "avg_pool1d",
        [[[[1, 2, 3]]]],
        1,
        lambda a, b, c: (a + b) / 2 + c,
        0.5,
        index=2,
        params={"kernel_size": 2, "ceil_mode": True},
        dtype="float32",
    ),
]


@both
@pytest.mark.parametrize("fault", SIGNS, ids=lambda fault: fault.op)
def test_second_derivatives_of_the_wrong_sign(name, fault):
    confirm(fault._replace(framework=name))


@pytest.mark.parametrize("fault", FAULTS, ids=lambda fault: fault.op)
def test_faults(fault):
    confirm(fault)


def test_the_nan_under_a_zero_cotangent_and_its_mend():
    options = {"order": 2, "cotangents": [[1.0, 0.0], [1.0, 1.0]]}
    found = compare("arctan", [[0.5, 0.5]], OLD, **options).findings[0]
    assert (found.order, found.kind, found.index) == (2, "input", (1,))
    assert (found.cause, found.expected) == ("nan-at-zero-cotangent", 0)
    assert math.isnan(found.got)
    assert compare("arctan", [[0.5, 0.5]], NEW, **options).ok


def test_every_tied_maximum_gets_the_whole_gradient():
    report = compare("max", [[7.0, 7.0, 1.0]], cotangents=[1.0])
    assert report.verdict == "wrong"
    assert [(found.cause, found.got) for found in report.findings] == [("invalid-subgradient", 1)]


@pytest.mark.parametrize(
    ("op", "inputs", "function", "cause"),
    [
        ("tanh", [[0.5]], mpmath.tanh, "nan-at-zero-cotangent"),
        ("radians", [[0.5]], mpmath.radians, "missing"),
        ("clip", [[0.5]], lambda x: x, "missing"),
        ("linear", [[[0.5]], [[3.0]]], lambda x: 3 * x, "missing"),
    ],
)
def test_faults_in_the_gradient_for_the_cotangent(op, inputs, function, cause):
    inputs = [np.array(x, np.float32) for x in inputs]
    ones = np.ones_like(inputs[0])
    (found,) = compare(op, inputs, order=2, wrt=0, cotangents=[0 * ones, ones]).findings
    assert (found.kind, found.cause) == ("cotangent", cause)
    assert found.expected == pytest.approx(float(mpmath.diff(function, 0.5)), 1e-12)


@pytest.mark.parametrize(
    ("op", "function"),
    [("erf", mpmath.erf), ("gammaln", mpmath.loggamma), ("degrees", mpmath.degrees)],
)
def test_float64_gradients_with_float32_inside(op, function):
    report = compare(op, [[0.6]], cotangents=[[1.0]])
    found, right = report.findings[-1], float(mpmath.diff(function, 0.6))
    assert (report.verdict, found.order) == ("imprecise", 1)
    assert found.expected == pytest.approx(right, 1e-13)
    assert 1e-9 < abs(found.got / right - 1) < 1e-6


def test_a_transposed_convolution_with_stride_and_dilation():
    params = {"stride": 2, "dilation": 2}
    found = compare("conv_transpose1d", [[[[1, 10]]], [[[1, 2]]]], params=params).findings[0]
    # Both 1 · 2 and 10 · 1 belong in place 2, and MXNet puts the second in place 3.
    assert (found.order, found.index, found.got, found.expected) == (0, (0, 0, 3), 10, 0)


KERNELS = """
import mxnet as mx
from mxnet import autograd, nd

def cosine_of_tanh(x): return nd.cos(nd.tanh(x))
def sine_of_clip(x): return nd.sin(nd.clip(x, -1, 1))
def first(a, b): return nd.sin(a), nd.ones(b.shape, dtype=b.dtype)
def late(x): return nd.linalg.potrf(-nd.abs(x).reshape(3, 1, 1)).reshape(3)
def in_numpy(x): return mx.np.sum(x.as_np_ndarray())

class Cube(autograd.Function):
    def __init__(self, factor):
        super().__init__()
        self.factor = factor
    def forward(self, x):
        self.save_for_backward(x)
        return x * x * x
    def backward(self, v):
        return self.factor * v * nd.square(self.saved_tensors[0])

def cube(x): return Cube(3)(x)
def bad_cube(x): return Cube(2)(x)
"""


@pytest.fixture(scope="module")
def kernels(tmp_path_factory):
    path = tmp_path_factory.mktemp("mxnet") / "kernels.py"
    path.write_text(KERNELS)
    return path


def test_a_fault_for_the_cotangent_spoils_a_chain_of_operators(kernels):
    """So it is MXNet's, and does not come from the way that the adapter asks for it."""
    for kernel, definition, point, function, got in [
        ("cosine_of_tanh", lambda x: jnp.cos(jnp.tanh(x)), 0.0, mpmath.cos, math.nan),
        ("sine_of_clip", lambda x: jnp.sin(jnp.clip(x, -1, 1)), 0.5, mpmath.sin, 0),
    ]:
        options = {"candidate": f"{kernels}:{kernel}", "order": 2, "cotangents": [[1.0], [1.0]]}
        found = compare(definition, [[point]], **options).findings[0]
        assert (found.order, found.kind) == (2, "input")
        assert found.got == pytest.approx(got, nan_ok=True)
        assert found.expected == pytest.approx(float(mpmath.diff(function, point, 2)))


@both
def test_a_custom_function(name, kernels):
    def verdict(kernel, **options):
        return compare(
            lambda x: x**3, [X], name, candidate=f"{kernels}:{kernel}", **options
        ).verdict

    assert verdict("cube") == "pass"
    assert verdict("bad_cube") == "wrong"
    assert verdict("cube", order=2) == "unsupported"


@both
def test_a_candidate_may_return_arrays_of_mx_np(name, kernels):
    assert compare("sum", [X], name, candidate=f"{kernels}:in_numpy").ok


@both
def test_an_absent_gradient_is_zero(name, kernels):
    options = {"candidate": f"{kernels}:first", "order": 3}
    assert compare(lambda a, b: (jnp.sin(a), jnp.ones_like(b)), [X, X], name, **options).ok
    report = compare(lambda a, b: (jnp.sin(a), b), [X, np.ones(3)], name, **options)
    assert (report.findings[0].wrt, report.findings[0].cause) == (1, "missing")


def test_a_late_error_belongs_to_its_own_job(kernels):
    with pytest.raises(RuntimeError, match="potrf"):
        compare("sin", [X], candidate=f"{kernels}:late")
    assert compare("sin", [X]).ok


@both
def test_a_refused_order_leaves_the_lower_ones_checked(name):
    report = compare("erf", [X.astype(np.float32)], name, order=2)
    assert report.verdict == "unsupported"
    assert {check.order for check in report.checks if check.verdict == "pass"} == {0, 1}
    assert "_backward_erf is non-differentiable" in report.notes[0]
    assert not re.search(r"\d\d:\d\d:\d\d", report.notes[0])


@pytest.mark.parametrize("dtype", ["float16", "float32"])
def test_the_founding_cases_pass(dtype):
    slopes = np.concatenate([np.linspace(-0.9, -0.1, 9), np.linspace(0.1, 0.9, 9)]).astype(dtype)
    for op, inputs, options in [
        ("arcsin", [[0.5, 0.5]], {"order": 2, "cotangents": [[1.0, 0.0]]}),
        ("relu", [[-1e-7, 0, 1e-7]], {}),
        ("softplus", [[-1e-7, 0, 1e-7]], {}),
        ("leaky_relu", [slopes], {"params": {"negative_slope": 0.25}}),
        ("prelu", [slopes, [0.25]], {}),
    ]:
        report = compare(op, [np.array(x, dtype) for x in inputs], **options)
        assert report.ok, report


SOUND_SECOND_ORDER = (
    "sin cos sinh cosh arcsin arccos arctan arctanh exp log log1p relu negative add"
)
SOUND_FIRST_ORDER = (
    "mod divide sort take embedding pad slice split layer_norm batch_norm conv2d conv_transpose1d "
    "max_pool2d softmax huber_loss cholesky qr eigh slogdet solve solve_triangular"
)


@pytest.mark.parametrize(
    ("op", "order"),
    [(op, 2) for op in SOUND_SECOND_ORDER.split()] + [(op, 1) for op in SOUND_FIRST_ORDER.split()],
)
def test_sound_operators_pass(op, order):
    sample = next(draw(catalogue()[op], np.dtype("float32")))
    report = compare(op, sample.inputs, params=sample.params, order=order)
    assert report.ok, report


@pytest.mark.parametrize(
    ("name", "ops", "cause"),
    [(OLD, "arctan,sin", "nan-at-zero-cotangent"), (NEW, "arcsinh,sin", "sign")],
)
@pytest.mark.slow
def test_the_command_finds_them_with_no_inputs_given(name, ops, cause, tmp_path):
    options = ["--ops", ops, "--dtypes", "float32", "--order", "2", "--json", tmp_path / "out.json"]
    result = CliRunner().invoke(main, ["check", "mxnet", "--python", load(name).python, *options])
    assert result.exit_code == 1, result.output
    results = json.loads((tmp_path / "out.json").read_text())["results"]
    wrong = [entry for entry in results if entry["verdict"] == "wrong"]
    assert {entry["op"] for entry in wrong} == {ops.partition(",")[0]}
    assert all(entry["findings"][0]["cause"] == cause for entry in wrong)


def test_a_device_that_it_lacks():
    with pytest.raises(ValueError, match="MXNet cannot use the device 'tpu'"):
        gradoracle.adapter("mxnet", python=load(NEW).python, device="tpu")
