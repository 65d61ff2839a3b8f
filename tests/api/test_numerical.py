"""`numerical_gradient`, against closed forms."""

import math

import numpy as np
import pytest
import scipy.special

import gradoracle
from gradoracle import numerical_gradient


def relu(x):
    return np.maximum(x, 0.0)


@pytest.mark.parametrize(
    ("fn", "x", "right", "accuracy"),
    [
        (np.sin, 0.0, 1.0, 1e-11),
        (np.sin, 1e9, math.cos(1e9), 1e-6),
        (np.exp, 1e-300, 1.0, 1e-11),
        (np.exp, -700.0, math.exp(-700), 1e-8),
        (np.exp, 709.7, math.exp(709.7), 1e-8),
        (math.log, 1e-200, 1e200, 1e-8),  # It raises outside its domain.
        (np.log, 1.7e308, 1 / 1.7e308, 1e-8),
        (np.arcsin, 1 - 2.0**-30, (2.0**-29 - 2.0**-60) ** -0.5, 1e-5),
        (np.emath.sqrt, 1e-10, 5e4, 1e-9),  # It turns complex outside its domain.
        (np.tanh, 10.0, math.cosh(10) ** -2, 1e-4),
        (relu, 1e-20, 1.0, 1e-11),
        (lambda x: np.tanh(1e20 * x), 0.0, 1e20, 1e-11),
        (lambda x: np.sin(2048 * np.pi * x), 1.0, 2048 * np.pi, 1e-8),
        (lambda x: np.exp(x) - 1, 1e-20, 1.0, 1e-11),
        (lambda x: np.log(1 + x) - x, 1e-6, -1e-6 / (1 + 1e-6), 1e-5),
        (lambda x: np.sin(np.float32(x)), 0.5, math.cos(0.5), 1e-3),
        (lambda x: float(np.sin(np.float32(x))), 0.5, math.cos(0.5), 1e-3),
    ],
)
def test_the_error_is_small_and_covers_the_truth(fn, x, right, accuracy):
    found = numerical_gradient(fn, [x])
    assert abs(found.grad() - right) <= found.error() <= accuracy * abs(right)


@pytest.mark.parametrize(
    ("fn", "slope"),
    [
        (lambda x: np.sin(37 * x), lambda x: 37 * np.cos(37 * x)),
        (scipy.special.gammaln, scipy.special.digamma),
        (lambda x: np.exp(-x * x), lambda x: -2 * x * np.exp(-x * x)),
        (lambda x: 1 - np.cos(x), np.sin),
    ],
)
def test_the_error_is_honest_over_twelve_decades(fn, slope):
    x = 10 ** np.random.default_rng(0).uniform(-6, 6, 30)
    found = numerical_gradient(fn, x)
    assert np.all(abs(found.grad() - slope(x)) <= found.error())
    assert np.median(found.error()) < 1e-9 * abs(slope(x)).max()


@pytest.mark.parametrize(
    ("fn", "x"), [(relu, -1e-20), (np.floor, 1000.5), (np.cos, 0.0), (np.tanh, 25.0)]
)
def test_a_vanishing_slope(fn, x):
    found = numerical_gradient(fn, [x])
    assert abs(found.grad()) <= found.error() < 1e-9


def test_the_error_on_a_kink_covers_both_sides():
    found = numerical_gradient(relu, [0.0])
    assert found.grad() == pytest.approx(0.5)
    assert 0.5 <= found.error() < 3


@pytest.mark.parametrize(
    ("fn", "x"),
    [(np.sign, 0.0), (np.cbrt, 0.0), (np.sqrt, 0.0), (np.sin, 1e17), (np.tanh, np.inf)],
)
def test_no_derivative_is_nan(fn, x):
    found = numerical_gradient(fn, [x])
    assert np.isnan(found.grad())
    assert found.error() == np.inf


def test_several_inputs_and_outputs():
    a, b = np.arange(6.0).reshape(3, 2).T, np.array([0.5, -1.0, 2.0], np.float32)
    found = numerical_gradient(lambda a, k, b: (a @ b, k, b[k] ** 2), [a, np.array(2), b])
    np.testing.assert_allclose(found.grad(), [b, b], rtol=1e-10)
    np.testing.assert_allclose(found.grad(wrt=2), a.sum(0) + np.array([0, 0, 4]), rtol=1e-10)
    assert found.grad(wrt=2).dtype == np.float64
    np.testing.assert_array_equal(found.value[0], a @ b)
    with pytest.raises(ValueError, match=r"wrt can be one of \[0, 2\]"):
        found.grad(wrt=1)
    with pytest.raises(ValueError, match="order 1 only"):
        found.grad(2)


def test_a_large_output_does_not_drown_a_small_one():
    x = np.array([-30.0, 1.0, 50.0])
    np.testing.assert_allclose(numerical_gradient(np.exp, x).grad(), np.exp(x), rtol=1e-10)


def test_complex_gradients_follow_the_reference():
    z = np.array([0.3 + 0.4j])
    np.testing.assert_allclose(numerical_gradient(np.exp, z).grad(), np.exp(z), rtol=1e-10)
    right = gradoracle.reference(abs, z).grad()
    np.testing.assert_allclose(numerical_gradient(abs, z).grad(), right, rtol=1e-10)


def test_a_function_that_works_in_place_changes_nothing():
    x, buffer = np.array([1.0, 2.0]), np.zeros(2)

    def square(x):
        x *= x
        buffer[:] = x
        return buffer

    found = numerical_gradient(square, x)
    np.testing.assert_allclose(found.grad(), [2, 4])
    assert x.tolist() == [1, 2]
    assert found.value.tolist() == [1, 4]


def test_tensors_and_empty_arrays_are_read():
    torch = pytest.importorskip("torch")
    x = torch.tensor([0.5], dtype=torch.bfloat16, requires_grad=True)
    assert numerical_gradient(np.sin, x).grad() == pytest.approx(math.cos(0.5), rel=1e-11)
    assert numerical_gradient(np.sum, np.zeros((0, 3))).grad().shape == (0, 3)


@pytest.mark.parametrize(
    ("fn", "inputs", "error", "message"),
    [
        ("sin", [0.5], TypeError, "fn must be a function"),
        (np.sin, [np.arange(3)], ValueError, "no input is floating point"),
        (np.sin, ["a"], TypeError, "input 0"),
        (lambda x: None, [0.5], ValueError, "returns no floating-point array"),
        (math.log, [-1.0], ValueError, "domain|positive"),
    ],
)
def test_bad_calls(fn, inputs, error, message):
    with pytest.raises(error, match=message):
        numerical_gradient(fn, inputs)
