"""At faults of the other frameworks, a finding's expected value is mpmath's."""

import math

import mpmath as mp
import numpy as np
import pytest

import gradoracle
from tests.adapters.adapters import load
from tests.adapters.faults import Fault, confirm


def running_products(a, b, c):
    return a + a * b + a * b * c


def soft_labels(a, b, p, q):
    return (p + q) * mp.log(mp.exp(a) + mp.exp(b)) - p * a - q * b


def elu(x):
    return x if x > 0 else mp.expm1(x)


def real_spectrum(*x):
    """The real parts of rfft(x, n=3), summed."""
    return sum(x[j] * mp.cos(2 * mp.pi * j * k / 3) for j in range(3) for k in range(2))


NAN = math.nan
FAULTS = [
    Fault("tensorflow", "xlogy", [0.0, 2.0], 2, lambda x, y: x * mp.log(y), 0),
    Fault("tensorflow", "xlog1py", [0.0, 1.0], 2, lambda x, y: x * mp.log1p(y), 0),
    Fault("tensorflow", "zeta", [2.0, 1.0], 1, mp.zeta, 0),
    Fault("tensorflow", "spence", [1.0], 2, lambda x: mp.polylog(2, 1 - x), NAN),
    Fault("tensorflow", "cumprod", [[0.0, 0.0, 5.0]], 2, running_products, 0),
    Fault(
        "tensorflow",
        "cross_entropy",
        [[[1.0, 2.0]], [[0.25, 0.75]]],
        2,
        soft_labels,
        0,
        1,
        along=[[[1.0, 0.0]], [[0.0, 0.0]]],
    ),
    Fault("tensorflow", "sinc", [0.0], 1, mp.sincpi, NAN),
    Fault("tensorflow", "hypot", [1.0, 1.0], 1, mp.hypot, 2**0.5),
    Fault("tensorflow", "logaddexp", [0.0, 0.0], 1, lambda a, b: mp.log(mp.exp(a) + mp.exp(b)), 1),
    Fault("mlx", "celu", [0.0], 1, elu, 0),
    Fault(
        "mlx",
        "huber_loss",
        [[1.0], [1.0]],
        2,
        lambda x, t: (x - t) ** 2 / 2,
        0,
        along=[[1.0], [0.0]],
    ),
    Fault("mlx", "cumprod", [[2.0, 0.0, 5.0]], 2, running_products, NAN),
    Fault("tinygrad", "erf", [0.0], 1, mp.erf, 0),
    Fault("tinygrad", "arcsin", [0.0], 1, mp.asin, 0),
    Fault("tinygrad", "arccos", [0.0], 1, mp.acos, 0),
    Fault("tinygrad", "arctan", [0.0], 1, mp.atan, 0),
    Fault("tinygrad", "elu", [0.0], 1, elu, 0),
    Fault("tinygrad", "gelu", [0.0], 2, lambda x: x * mp.ncdf(x), 0),
    Fault("tinygrad", "power", [2.0, 0.0], 2, mp.power, 1, 1, along=[1.0, 0.0]),
    Fault("tinygrad", "prod", [[0.0, 0.0, 5.0]], 2, lambda *x: mp.fprod(x), 0),
    Fault("autograd", "sinc", [0.0], 1, mp.sincpi, NAN),
    Fault("autograd", "prod", [[2.0, 0.0, 5.0]], 1, lambda *x: mp.fprod(x), NAN),
    Fault("autograd", "norm", [[1.0, 3.0]], 1, max, NAN, params={"ord": math.inf}),
    Fault("autograd", "power", [2.0, 0.0], 2, mp.power, 2, 1, along=[1.0, 0.0]),
    Fault("autograd", "rfft", [[1.0, 2.0, 3.0, 4.0]], 1, real_spectrum, 8 / 3, params={"n": 3}),
]


@pytest.mark.slow
@pytest.mark.parametrize("fault", FAULTS, ids=lambda fault: f"{fault.framework}-{fault.op}")
def test_a_wrong_number(fault):
    confirm(fault)


@pytest.mark.parametrize("framework", ["tensorflow", "mlx"])
def test_logcumsumexp_takes_the_logarithm_of_a_zero_cotangent(framework):
    cotangents = [np.array([0.0, 1.0]), np.ones(2)]
    report = gradoracle.compare(
        "logcumsumexp", [[0.5, 1.0]], framework=load(framework), order=2, cotangents=cotangents
    )
    (found,) = [f for f in report.findings if f.kind == "cotangent"]
    assert (found.cause, found.index) == ("nan-at-zero-cotangent", (0,))
    right = mp.diff(lambda t: mp.log(mp.exp(0.5 + t)), 0)
    assert found.expected == pytest.approx(float(right))


def test_tensorflows_bilinear_resize_loses_the_cotangents_gradient():
    options = {"params": {"size": 3, "mode": "linear"}, "order": 2}
    cotangents = [np.ones((1, 1, 3)), np.ones((1, 1, 2))]
    x = np.array([[[0.5, 1.0]]], np.float32)
    report = gradoracle.compare(
        "interpolate", [x], framework=load("tensorflow"), cotangents=cotangents, **options
    )
    (found,) = report.findings
    # The gradient is the resized second cotangent, and ones resize to ones.
    assert (found.kind, found.got, found.expected) == ("cotangent", 0, pytest.approx(1))


@pytest.mark.parametrize(
    ("op", "inputs"),
    [
        ("where", [np.eye(2, 3, dtype=bool), np.ones(3), np.ones((2, 3))]),
        ("solve", [np.stack([np.eye(2), 2 * np.eye(2)]), np.ones((1, 2, 2))]),
        ("cross", [np.eye(2, 3), np.ones((1, 3))]),
    ],
)
def test_autograd_does_not_undo_broadcasting(op, inputs):
    (found,) = gradoracle.compare(op, inputs, framework=load("autograd")).findings
    assert (found.cause, found.wrt, found.expected) == ("shape", 1, inputs[1].shape)
