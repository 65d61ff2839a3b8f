"""A definition with a fixed random key draws the numbers that the candidate draws."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax, random

import gradoracle

X = np.linspace(1, 2, 64, dtype="f")


def dropout(x, seed=0):
    return jnp.where(random.bernoulli(random.key(seed), 0.5, x.shape), 2 * x, 0)


def in_a_loop(x):
    def layer(y, key):
        return y * random.uniform(key, y.shape, y.dtype, 0.5, 1.5), None

    return lax.scan(layer, x, random.split(random.key(1), 3))[0]


DEFINITIONS = {
    "bernoulli": dropout,
    "negative seed": lambda x: dropout(x, -1),
    "normal": lambda x: x * random.normal(random.PRNGKey(3), x.shape, x.dtype),
    "under jit": jax.jit(lambda x: x * random.uniform(random.key(2), x.shape)),
    "integers": lambda x: x[random.randint(random.key(4), (64,), 0, 64)] ** 2,
    "a differentiated bound": lambda x: random.uniform(random.key(5), x.shape, maxval=x * x),
    "a differentiated probability": lambda x: x * random.bernoulli(random.key(6), x - 1),
    "loop": in_a_loop,
}


@pytest.mark.parametrize("name", DEFINITIONS)
def test_the_reference_draws_what_jax_draws(name):
    function = DEFINITIONS[name]
    value, pull = jax.vjp(function, jnp.asarray(X))
    found = gradoracle.reference(function, [X])
    np.testing.assert_allclose(found.value, value, 1e-5)
    np.testing.assert_allclose(found.grad(), pull(jnp.ones_like(value))[0], 1e-5)


@pytest.mark.parametrize(
    ("name", "dtype"), [("bernoulli", "float32"), ("bernoulli", "float64"), ("normal", "bfloat16")]
)
def test_a_random_kernel_passes(name, dtype):
    function = DEFINITIONS[name]
    assert gradoracle.compare(function, [X.astype(dtype)], candidate=function, mode="both").ok


def test_another_mask_is_wrong():
    assert gradoracle.compare(dropout, [X], candidate=lambda x: dropout(x, 1)).verdict == "wrong"


def test_an_operator_follows_the_callers_generator_from_call_to_call():
    op = gradoracle.define(lambda x: dropout(x))
    for setting in (jax.enable_x64(False), jax.enable_x64(True), jax.threefry_partitionable(False)):
        with setting:
            assert np.array_equal(gradoracle.reference(op, [X]).value, dropout(X))


def test_draws_under_a_custom_rule_are_refused():
    function = jax.custom_jvp(lambda x: dropout(x))
    function.defjvps(lambda t, _, x: dropout(t))
    with pytest.raises(ValueError, match="pass them as an input"):
        gradoracle.reference(function, [X])
