"""At faults of PyTorch and JAX, a finding's expected value is mpmath's."""

import math

import jax.numpy as jnp
import mpmath as mp
import pytest
from jax.scipy import linalg, special

import gradoracle
from tests.adapters.faults import Fault, confirm

NAN = math.nan
SINGULAR = [[[0.0, 0, 0, 0], [0, 1, 0, 0], [0, 0, 2, 0], [0, 0, 0, 3]]]


def det(*entries):
    def minor(rows):
        return (
            sum(
                (-1) ** k * first * minor([fault[:k] + fault[k + 1 :] for fault in rows[1:]])
                for k, first in enumerate(rows[0])
            )
            if rows
            else 1
        )

    return minor([entries[k : k + 4] for k in range(0, 16, 4)])


def first_normalised(*x):
    mean = sum(x) / len(x)
    return (x[0] - mean) / mp.sqrt(sum((v - mean) ** 2 for v in x) / len(x) + 1e-5)


def mish(x):
    return x * mp.tanh(mp.log1p(mp.exp(x)))


FAULTS = [
    Fault("torch", "power", [2.0, 0.0], 2, mp.power, 0.480453, 1),
    Fault("torch", "sinc", [0.0], 2, mp.sincpi, NAN),
    Fault("torch", "i1", [0.0], 3, lambda x: mp.besseli(1, x), 0),
    Fault("torch", "det", SINGULAR, 1, det, 0),
    Fault(
        "torch",
        "layer_norm",
        [[0.3, -1.1, 2, 0.7]],
        3,
        first_normalised,
        0.155176255,
        head=[1, 0, 0, 0],
        along=[[0, 1.0, 0, 0]],
    ),
    Fault("torch", "mish", [12.0], 2, mish, NAN, dtype="float16"),
    Fault(
        "torch",
        "logaddexp",
        [1.0, -40.0],
        2,
        lambda a, b: mp.log(mp.exp(a) + mp.exp(b)),
        NAN,
        dtype="float16",
    ),
    Fault("torch", "arcsinh", [300.0], 1, mp.asinh, 0, dtype="float16"),
    Fault("torch", "hardsigmoid", [0.0], 1, lambda x: x / 6 + 0.5, 0.16666667, verdict="imprecise"),
    Fault("torch", "softplus", [20.5], 2, lambda x: mp.log1p(mp.exp(x)), 0, verdict="imprecise"),
    Fault("jax", "i0", [0.0], 1, lambda x: mp.besseli(0, x), 1),
    Fault("jax", "i1", [0.0], 2, lambda x: mp.besseli(1, x), 1),
    Fault("jax", "spence", [1.09], 1, lambda x: mp.re(mp.polylog(2, 1 - x)), NAN),
    Fault("jax", "hypot", [1.0, 1.0], 2, mp.hypot, 0, along=[1.0, 0.0]),
    Fault("jax", "arcsinh", [1e170], 1, mp.asinh, 0),
    Fault("jax", "det", SINGULAR, 1, det, 0),
]


@pytest.mark.slow
@pytest.mark.parametrize("fault", FAULTS, ids=lambda fault: f"{fault.framework} {fault.op}")
def test_a_wrong_number(fault):
    confirm(fault)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("function", "x", "order", "got", "right"),
    [
        (jnp.arccosh, -2 + 1j, 1, 0.40224793 + 0.24860289j, lambda z: mp.diff(mp.acosh, z)),
        (jnp.sign, 3 + 4j, 1, 0, lambda z: 1j * z.imag * z.conjugate() / abs(z) ** 3),
        (lambda x: special.fresnel(x)[1], 3.0, 2, 0, lambda x: mp.diff(mp.fresnelc, x, 2)),
        (
            lambda b: linalg.cholesky(jnp.array([[9, b], [3, 5]]), lower=True)[1, 1],
            3.0,
            1,
            -1 / 12,
            lambda b: 0,
        ),
    ],
)
def test_a_wrong_number_of_a_jax_function(function, x, order, got, right):
    found = gradoracle.compare(function, [x], order=order, cotangents=[1] * order).findings[0]
    assert (found.order, found.verdict) == (order, "wrong")
    assert (found.got, found.expected) == pytest.approx((got, complex(right(x))), abs=1e-8)
