"""The softmax family in saturation and under masks, by name and inside a user's function."""

import jax.numpy as jnp
import mpmath as mp
import numpy as np
import pytest
from jax import nn

import gradoracle

TRUTHS = {
    "softmax": lambda x: 1 / (1 + mp.exp(-x)),
    "log_softmax": lambda x: -mp.log1p(mp.exp(-x)),
    "logsumexp": lambda x: mp.log1p(mp.exp(x)),
}
SPELLINGS = [
    *((name, name) for name in TRUTHS),
    ("softmax", nn.softmax),
    ("softmax", lambda x: jnp.exp(x) / jnp.sum(jnp.exp(x))),
    ("log_softmax", nn.log_softmax),
    ("logsumexp", nn.logsumexp),
    ("logsumexp", lambda x: jnp.log(jnp.sum(jnp.exp(x)))),
]


@pytest.mark.parametrize("gap", [40.5, -40.5, 0.3])
@pytest.mark.parametrize(("name", "op"), SPELLINGS)
def test_saturation_keeps_relative_accuracy(name, op, gap):
    first = np.array([1.0, 0.0])
    head = np.array(1.0) if name == "logsumexp" else first
    found = gradoracle.reference(op, [gap * first], order=3, cotangents=[head, first, first])
    with mp.workdps(80):
        right = [float(mp.diff(TRUTHS[name], mp.mpf(gap), k)) for k in (1, 2, 3)]
    np.testing.assert_allclose([found.grad(k)[0] for k in (1, 2, 3)], right, rtol=1e-12)


def test_the_log_of_the_size_of_a_complex_sum_is_no_logsumexp():
    z = np.array([1 + 2j, 0.5 - 1j])
    found = gradoracle.reference(lambda z: jnp.log(abs(jnp.sum(jnp.exp(z)))), [z])
    np.testing.assert_allclose(found.value, np.log(abs(np.exp(z).sum())))
    np.testing.assert_allclose(found.grad().real, (np.exp(z) / np.exp(z).sum()).real)


def test_cross_entropy_of_a_confident_right_answer():
    found = gradoracle.reference("cross_entropy", [[[50.0, 0.0]], [0]])
    tail = np.exp(-50.0)
    np.testing.assert_allclose(found.value, tail, rtol=1e-13)
    np.testing.assert_allclose(found.grad(), [[-tail, tail]], rtol=1e-13)


def test_a_query_that_sees_no_key_gives_zero_and_spoils_nothing():
    q, k, v = np.random.default_rng(0).normal(size=(3, 2, 4))
    mask = np.array([[True, True], [False, False]])
    masked = gradoracle.reference("attention", [q, k, v, mask], order=2)
    alone = gradoracle.reference("attention", [q[:1], k, v], order=2)
    np.testing.assert_array_equal(masked.value[1], 0)
    for order in (1, 2):
        np.testing.assert_array_equal(masked.grad(order, 0)[1], 0)
        np.testing.assert_allclose(masked.grad(order, 1), alone.grad(order, 1), atol=1e-14)
