"""References against closed forms: structural zeros, control flow, and what is undetermined."""

import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from gradoracle import compare, reference


def test_the_third_derivative_of_arcsin():
    assert reference("arcsin", [0.5], order=3).grad(3) == pytest.approx(1.5 / 0.75**2.5, rel=1e-14)


@pytest.mark.parametrize(
    ("op", "singular"),
    [
        ("arcsin", 1.0),
        ("arcsin", -1.0),
        ("sqrt", 0.0),
        ("log", 0.0),
        (lambda x: jnp.exp(1 / x) * jnp.sqrt(x), 0.0),
        (lambda x: jnp.diag(jnp.log(x)) @ jnp.ones(2), 0.0),
        (lambda x: jnp.linalg.norm(x[:, None] * jnp.ones(3), axis=1), 0.0),
        (lambda x: lax.map(jnp.sqrt, x), 0.0),
    ],
)
def test_a_zero_cotangent_gives_zero_at_a_singularity(op, singular):
    found = reference(op, [[0.5, singular]], order=3, cotangents=[[1.0, 0.0]])
    for order in (1, 2, 3):
        assert found.grad(order)[1] == 0 and np.isfinite(found.grad(order)[0])


def test_a_computed_zero_times_infinity_is_undetermined():
    assert np.isnan(reference(lambda x: jnp.cos(jnp.sqrt(x)), [0.0]).grad())


@pytest.mark.parametrize(
    "function",
    [
        lambda x: jnp.where(x > 5, 3 * x, jnp.exp(x)),
        lambda x: lax.cond(x > 5, lambda: 3 * x, lambda: jnp.exp(x)),
        lambda x: 3 * x + jnp.sqrt(jnp.maximum(5 - x, 0)),
    ],
)
def test_an_unselected_branch_is_a_structural_zero(function):
    found = reference(function, [900.0], order=2)
    assert (found.value, found.grad(1), found.grad(2)) == (2700, 3, 0)


def test_nested_products_take_each_cotangent():
    a, b, v0, va, vb = 2.0, 3.0, 0.5, 7.0, -11.0
    found = reference(lambda a, b: a**2 * b**3, [a, b], order=2, cotangents=[v0, (va, vb)])
    assert found.grad(2, 0) == v0 * (va * 2 * b**3 + vb * 6 * a * b**2)
    assert found.grad(2, 1) == v0 * (va * 6 * a * b**2 + vb * 6 * a**2 * b)


def test_a_loop():
    def fifth_power(x):
        return lax.fori_loop(0, 5, lambda _, y: y * x, 1.0)

    found = reference(fifth_power, [2.0], order=3)
    assert [found.grad(order) for order in (1, 2, 3)] == [80, 160, 240]
    assert compare(fifth_power, [np.float32(1.1)], order=2)


def test_a_custom_rule_in_the_definition_is_kept():
    straight_through = jax.custom_jvp(lambda x: jnp.round(x))
    straight_through.defjvp(lambda x, t: (jnp.round(x[0]), t[0]))
    assert reference(straight_through, [[0.3, 1.2]]).grad().tolist() == [1, 1]


def test_a_cast_in_the_definition_costs_the_reference_no_digit():
    found = reference(lambda x: jnp.sin(x.astype(jnp.float32)).astype(x.dtype), [0.1])
    assert found.grad() == pytest.approx(math.cos(0.1), rel=1e-15)


def test_random_numbers_in_the_definition():
    mask = jax.random.bernoulli(jax.random.key(0), np.float32(0.5), (8,))
    found = reference(
        lambda x: x * jax.random.bernoulli(jax.random.key(0), np.float32(0.5), x.shape),
        [np.ones(8)],
    )
    np.testing.assert_array_equal(found.grad(), mask)


@pytest.mark.parametrize(
    ("function", "x", "order"),
    [
        (jnp.log, -1.0, 1),
        (lambda x: jnp.where(x == 0, 1, jnp.sin(x) / x), 0.0, 2),
        (lambda x: jnp.where(x == 0, 0, x * x + x), 0.0, 1),
        (lambda x: x * abs(x), 0.0, 2),
        (lambda x: (1 - jnp.cos(x)) / x**2, 1e-9, 1),
    ],
)
def test_an_undetermined_reference_is_nan(function, x, order):
    assert np.isnan(reference(function, [x], order=order).grad(order))


def test_inputs_are_rounded_first_and_subnormals_kept():
    assert reference("square", [np.float16(0.1)]).grad() == 2 * float(np.float16(0.1))
    assert reference("log", [np.float32(1e-42)]).grad() == 1 / float(np.float32(1e-42))


def test_a_long_array_is_right_across_its_blocks():
    x = np.linspace(-1, 1, 70_001).reshape(1, -1)
    np.testing.assert_allclose(reference("abs", [x]).grad(), np.sign(x), rtol=0)


def test_asking_for_what_was_not_computed():
    found = reference("add", [1.0, 2.0], wrt=[1])
    with pytest.raises(ValueError, match="order=2"):
        found.grad(2, wrt=1)
    with pytest.raises(ValueError, match=r"wrt can be one of \[1\]"):
        found.grad()
