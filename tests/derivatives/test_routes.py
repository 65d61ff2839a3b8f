"""Definitions whose steps hide what the function does: roots, unread triangles and casts."""

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest

from gradoracle import compare, reference
from gradoracle._core.formats import format_of

ZERO, ONES = np.zeros(3), np.ones(3)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: jnp.linalg.norm(x) ** 2,
        lambda x: jnp.linalg.norm(x) ** 2.0,
        lambda x: jnp.square(jnp.sqrt(x @ x)),
        lambda x: jnp.linalg.norm(x) * jnp.linalg.norm(x),
        lambda x: ((x @ x) ** 0.25) ** 4,
        lambda x: jnp.hypot(x[0], x[1]) ** 2 + abs(1j * x[2]) ** 2,
    ],
)
def test_a_squared_norm_at_zero(function):
    for x in (ZERO, np.array([0.5, -1.0, 2.0])):
        found = reference(function, [x], order=2)
        np.testing.assert_allclose([found.grad(), found.grad(2)], [2 * x, 2 * ONES], 1e-14)


def test_a_squared_norm_at_zero_is_judged():
    def verdict(candidate):
        return compare(lambda x: jnp.linalg.norm(x) ** 2, [ZERO], candidate=candidate).verdict

    assert (verdict(lambda x: x @ x), verdict(lambda x: x @ (x + 1))) == ("pass", "wrong")


def test_a_root_keeps_its_domain_and_its_pole():
    np.testing.assert_equal(reference(lambda x: jnp.sqrt(x) ** 2, [[-1.0, 0]]).grad(), [np.nan, 1])
    assert np.isnan(reference(jnp.linalg.norm, [ZERO]).grad()).all()


def test_differences_judge_the_second_order_at_tied_eigenvalues():
    def check(candidate):
        return compare(total, [np.eye(3)], candidate=candidate, order=2)

    def total(a):
        return jnp.sum(jnp.linalg.eigvalsh(a) ** 2)

    def second_order(report):
        return next(c.verdict for c in report.checks if c.order == 2 and c.kind == "input")

    assert second_order(check(lambda a: jnp.sum((a + a.T) ** 2) / 4)) == "pass"
    # Its value and gradient are right at this point alone, and agree with its own second order.
    curved = check(lambda a: jnp.sum((a + a.T) ** 2) / 4 + jnp.sum((a - jnp.eye(3)) ** 2))
    assert second_order(curved) != "pass"


def test_cholesky_reads_one_triangle():
    a, right = np.array([[9.0, 3.0], [3.0, 5.0]]), np.array([[1 / 36, 0], [-1 / 6, 1 / 4]])
    for lower in (True, False):
        found = reference(lambda a: jax.scipy.linalg.cholesky(a, lower=lower)[1, 1], [a])  # noqa: B023
        np.testing.assert_allclose(found.grad(), right if lower else right.T, 1e-14)


def test_eigh_reads_one_triangle():
    """The larger eigenvalue of [[a, b], [b, d]] is (a + d) / 2 + hypot((a − d) / 2, b)."""

    def larger(a):
        return jnp.linalg.eigh(a, symmetrize_input=False)[0][1]

    found = reference(larger, [np.array([[7.0, 99.0], [4.0, 1.0]])])
    np.testing.assert_allclose(found.grad(), [[0.8, 0], [0.8, 0.2]], 1e-14)


@pytest.mark.parametrize("name", ["bfloat16", "float16", "float8_e4m3fn", "float8_e5m2"])
def test_a_cast_is_a_rounding_step(name):
    def round_trip(x):
        return x.astype(name).astype(x.dtype)

    x, unit = np.float32([0.75, 1.5, 0.3]), ml_dtypes.finfo(name).eps / 2
    found = reference(round_trip, [x])
    assert found.value[:2].tolist() == [0.75, 1.5] and abs(found.value[2] / 0.3 - 1) <= unit
    assert found.grad().tolist() == [1, 1, 1]
    assert format_of(np.dtype(name)).unit == unit
    x = np.linspace(0.1, 3, 64, dtype="f")
    assert compare(round_trip, [x]).verdict != "wrong"
    assert compare(round_trip, [x], candidate=lambda x: -round_trip(x)).verdict == "wrong"


def test_a_cast_to_float8_has_no_reference_beyond_its_range():
    def round_trip(x):
        return x.astype(jnp.float8_e4m3fn).astype(x.dtype)

    x = np.linspace(100, 500, 41, dtype="f")
    assert np.array_equal(np.isnan(reference(round_trip, [x]).value), np.isnan(round_trip(x)))
    for kernel in (round_trip, lambda x: round_trip(jnp.clip(x, -470, 464))):
        assert compare(round_trip, [x], candidate=kernel).verdict != "wrong"
