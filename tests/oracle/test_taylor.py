"""Taylor mode, against closed forms, mpmath and nested mode."""

import itertools
import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.scipy import special
from mpmath import mp

from gradoracle import reference
from gradoracle._api.call import prepare
from gradoracle._catalogue import catalogue, resolve
from gradoracle._oracle import answer, taylor
from gradoracle._oracle.taylor.expand import expand

NAN = math.nan


def sigmoid(x):
    return 1 / (1 + mp.exp(-x))


def derivatives(function, x, order):
    """Orders 1 and up, by differences with a tiny step, in enough digits for any tail."""
    with mp.workdps(1200):
        h = mp.mpf(10) ** -45
        column, found = [function(x + k * h) for k in range(order + 1)], []
        for _ in range(order):
            column = [(b - a) / h for a, b in itertools.pairwise(column)]
            found.append(float(column[0]))
    return found


def orders(found, order, wrt=0):
    return np.array([found.grad(k, wrt) for k in range(1, order + 1)])


@pytest.mark.parametrize(
    ("op", "truth", "points"),
    [
        ("tanh", mp.tanh, [1e-20, 0.3, -25.0, 300.0]),
        ("arcsin", mp.asin, [1e-20, -0.3, 1 - 2.0**-40]),
        ("arctan", mp.atan, [1e-20, 0.7, -1e9]),
        ("arcsinh", mp.asinh, [0.3, 1e15]),
        ("tan", mp.tan, [1e-20, 1.5707963, 1e9]),
        ("exp", mp.exp, [-700.0, 700.0]),
        ("expm1", mp.expm1, [1e-20, -45.0]),
        ("log", mp.log, [1e-15, 0.3, 1e15]),
        ("cbrt", mp.cbrt, [1e-15, 7.0]),
        ("softplus", lambda x: mp.log1p(mp.exp(x)), [1e-9, 40.5, -300.0]),
        ("silu", lambda x: x * sigmoid(x), [0.3, 45.0, -45.0]),
        ("tanhshrink", lambda x: x - mp.tanh(x), [1e-9, 0.9, 30.0]),
        ("sinc", mp.sincpi, [1e-9, 0.3, 40.25]),
        (
            lambda x: jnp.exp(jnp.sin(3 * x)) / (1 + x * x),
            lambda x: mp.exp(mp.sin(3 * x)) / (1 + x * x),
            [0.4, -20.0],
        ),
    ],
)
def test_order_16_agrees_with_mpmath(op, truth, points):
    right = np.transpose([derivatives(truth, x, 16) for x in points])
    np.testing.assert_allclose(orders(reference(op, [points], order=16), 16), right, rtol=1e-10)


@pytest.mark.parametrize(
    ("function", "truth", "order"),
    [
        (special.erf, mp.erf, 16),
        (lambda x: special.gammaln(x * x), lambda x: mp.loggamma(x * x), 8),
        (lambda x: x**x, lambda x: x**x, 8),
    ],
)
def test_special_functions_and_powers(function, truth, order):
    with mp.workdps(20):
        right = float(mp.diff(truth, 1.3, order))
    assert reference(function, [1.3], order=order).grad(order) == pytest.approx(right, rel=1e-11)


def test_roots_are_determined():
    assert abs(reference("arctan", [1.0], order=12).grad(12)) < 1e-6
    assert reference("tanh", [0.0], order=16).grad(16) == 0
    assert reference(lambda x: x**2.0, [0.0], order=16).grad(16) == 0


def test_beyond_the_range_is_infinite():
    found = reference("log", [1e-30], order=16)
    assert found.grad(9) == pytest.approx(math.factorial(8) * 1e270)
    assert found.grad(16) == -np.inf


def test_broadcast_inputs_under_any_cotangents():
    random, order = np.random.default_rng(0), 11
    a, b, c = random.normal(size=(2, 1)), random.normal(size=3), 0.3
    head = random.normal(size=(2, 3))
    later = [(random.normal(size=(2, 1)), random.normal(size=3)) for _ in range(order - 1)]
    found = reference(
        lambda a, c, b: jnp.exp(c * a - 3 * b),
        [a, c, b],
        order=order,
        wrt=[0, 2],
        cotangents=[head, *later],
    )
    terms = head * np.exp(c * a - 3 * b) * np.prod([c * u - 3 * v for u, v in later], 0)
    np.testing.assert_allclose(found.grad(order, 0), c * terms.sum(1, keepdims=True), rtol=1e-9)
    np.testing.assert_allclose(found.grad(order, 2), -3 * terms.sum(0), rtol=1e-9)


def test_a_mixed_partial_of_two_inputs():
    cotangents = [None, *[(1.0, 0.0)] * 9, *[(0.0, 1.0)] * 6]
    found = reference("arctan2", [0.6, -1.3], order=16, cotangents=cotangents)
    # arctan2(y, x) is the imaginary part of log(x + iy).
    right = (-math.factorial(15) * 1j**9 / (-1.3 + 0.6j) ** 16).imag
    assert found.grad(16, 1) == pytest.approx(right, rel=1e-11)


def test_several_outputs_and_an_integer_input():
    x, n = np.array([0.5, 2.0], np.float32), np.array([2, 3])
    found = reference(lambda x, n: (jnp.exp(n * x), jnp.sin(x)), [x, n], order=8)
    x = x.astype(float)
    np.testing.assert_allclose(found.grad(8), n**8 * np.exp(n * x) + np.sin(x), rtol=1e-14)
    np.testing.assert_allclose(found.value[1], np.sin(x), rtol=1e-15)


def test_holomorphic_functions():
    z = 0.3 + 0.4j
    found = reference(lambda z: jnp.exp(2j * z) + 1 / z, [z], order=9)
    assert found.grad(9) == pytest.approx((2j) ** 9 * np.exp(2j * z) - math.factorial(9) / z**10)


def test_custom_rules_with_one_value_stay_apart():
    def scaled_gradient(factor):
        function = jax.custom_jvp(lambda x: x)
        function.defjvp(lambda x, t: (function(x[0]), factor * t[0]))
        return function

    two, three = scaled_gradient(2.0), scaled_gradient(3.0)
    found = reference(lambda x: jnp.exp(two(x)) + jnp.exp(three(x)), [0.0], order=7)
    assert found.grad(7) == 2**7 + 3**7


def test_zeros_kinks_and_cancellation():
    edge = reference("arcsin", [[1.0, 1.0, 2.0]], order=9, cotangents=[[0.0, 1.0, 1.0]]).grad(9)
    np.testing.assert_array_equal(edge, [0, np.inf, NAN])
    trap = reference(lambda x: jnp.where(x > 5, 3 * x, jnp.exp(x)), [900.0], order=9)
    assert orders(trap, 9).tolist() == [3, *[0] * 8]
    np.testing.assert_array_equal(reference("elu", [[0.0, 1.0]], order=9).grad(9), [NAN, 0])
    assert np.isnan(reference(lambda x: jnp.sin(x) / x, [1e-3], order=9).grad(9))
    assert np.isnan(reference(lambda x: jnp.cos(jnp.sqrt(x)), [0.0], order=9).grad(1))


def test_doubtful_elements_keep_their_place_among_many():
    x = np.linspace(-0.9, 0.9, 20_000).reshape(100, 200).T.copy().T
    x[[0, 50, 99], [7, 100, 199]] = -1.0
    right = np.where(x == -1, np.inf, 720 / np.where(x == -1, 1, 1 + x) ** 7)
    np.testing.assert_allclose(reference("log1p", [x], order=7).grad(7), right, rtol=1e-13)
    assert reference("log1p", [np.zeros((0, 3))], order=7).grad(7).shape == (0, 3)


@pytest.mark.parametrize(
    ("op", "inputs"),
    [
        ("hardswish", [[-3.0, 0.0, 1.0, 3.0]]),
        ("abs", [[0.0, -2.0]]),
        ("sqrt", [[0.0, -1.0, np.inf, NAN, 4.0]]),
        ("mod", [[7.3, 6.0], [2.0, 2.0]]),
        ("maximum", [[1.0, 2.0], [1.0, 0.5]]),
        ("power", [[2.0, 0.5], [0.0, 3.0]]),
        ("divide", [[1.0, -3.0], 1e-30]),
        (lambda a, b: jnp.logaddexp(a * b, jnp.sin(a)), [[0.3, 30.0], [-1.0, 2.0]]),
    ],
)
def test_agreement_with_nested_mode(op, inputs):
    case, definition, _ = prepare(resolve(op), inputs, order=3, strict=True)
    nested = answer.values(definition.derivatives(case), case)
    for part, array in taylor.values(definition, case).items():
        np.testing.assert_allclose(array, nested[part], rtol=1e-12, err_msg=str(part))


def test_every_elementwise_operator_of_the_catalogue_is_covered():
    for op in (op for op in catalogue().values() if op.elementwise and not op.complex):
        inputs = [domain.place(np.array([0.37])) for domain in op.domain]
        params = op.samples[0].params if op.samples else {}
        case, definition, _ = prepare(op, inputs, order=2, params=params, ones=True)
        assert all(np.isfinite(array) for array in taylor.values(definition, case).values()), op


@pytest.mark.parametrize("op", ["arcsin", "tanh", "mish"])
def test_the_work_grows_polynomially(op):
    def steps(order):
        case, definition, _ = prepare(resolve(op), [0.3], order=order, max_order=16)
        return len(expand(definition, case).program.steps)

    assert steps(16) < 2**3 * steps(8)


def test_on_another_device():
    found = reference("reciprocal", [[0.5, 0.0]], order=7, cotangents=[[1.0, 0.0]], device="cpu:1")
    np.testing.assert_allclose(found.grad(7), [-5040 * 2**8, 0], rtol=1e-14)


def test_other_functions_fall_back_to_nested_mode():
    found = reference(lambda x: jnp.exp(x.sum()), [[0.1, 0.2]], order=5)
    np.testing.assert_allclose(found.grad(5), [16 * math.exp(0.3)] * 2)


@pytest.mark.parametrize(
    ("op", "inputs", "order", "message"),
    [
        ("tanh", [0.5], 17, "from 0 to 16"),
        ("softmax", [[0.5, 1.0]], 7, "at most 6 for softmax.*but it uses"),
        ("sum", [[0.5, 1.0]], 7, "another shape"),
        (lambda m, x: m * x[:, None], [np.eye(2), [1.0, 2.0]], 7, "uses broadcast_in_dim"),
        (lambda x: x * np.array([1.0, 2.0]), [[1.0, 2.0]], 7, "constant array"),
        (lambda z: jnp.sin(z.conj()), [1j], 7, "holomorphic"),
        (lambda *xs: sum(xs), [1.0] * 5, 16, "narrow wrt"),
    ],
)
def test_what_taylor_mode_cannot_do(op, inputs, order, message):
    with pytest.raises(ValueError, match=message):
        reference(op, inputs, order=order)
