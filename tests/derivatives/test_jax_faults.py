"""Points at which plain JAX is wrong, and the reference must be right."""

import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax, nn
from jax.scipy import special, stats
from mpmath import mp

from gradoracle import reference
from gradoracle._catalogue import lookup
from tests.catalogue.elementwise import check
from tests.catalogue.elementwise_truths import TRUTHS, Truth

TAIL = math.exp(-40.5)

# A catalogue name, the same as a user writes it, the point, the order, and the derivative.
FAULTS = [
    ("tanh", jnp.tanh, 25.0, 1, 7.714999391855671e-22),
    ("expm1", jnp.expm1, -45.0, 1, 2.8625185805493937e-20),
    ("softplus", nn.softplus, 40.5, 2, TAIL),
    ("sigmoid", nn.sigmoid, 40.5, 2, -TAIL),
    ("log_sigmoid", nn.log_sigmoid, -40.5, 2, -TAIL),
    ("silu", nn.silu, 40.5, 2, -38.5 * TAIL),
    ("mish", nn.mish, 40.5, 2, -8 * 39.5 * TAIL**2),
    ("elu", nn.elu, -40.5, 2, TAIL),
    ("tanh", jnp.tanh, 1e-20, 2, -2e-20),
    ("sinc", jnp.sinc, 1e-9, 1, -3.289868133696453e-9),
    ("i0", jnp.i0, 0.0, 2, 0.5),
    ("i0", special.i0, 0.0, 2, 0.5),
    ("arcsinh", jnp.arcsinh, 1e170, 1, 1e-170),
]


def close(value):
    return pytest.approx(value, rel=1e-13, abs=0)


@pytest.mark.parametrize(("name", "function", "x", "order", "right"), FAULTS)
def test_one_argument(name, function, x, order, right):
    for op in (name, function, jax.jit(lambda x: 1.0 * function(x))):
        assert reference(op, [x], order=order).grad(order) == close(right)


@pytest.mark.parametrize("op", ["softmax", nn.softmax])
def test_saturated_softmax(op):
    first = np.array([1.0, 0.0])
    found = reference(op, [[40.5, 0.0]], order=2, cotangents=[first, first])
    assert found.grad(2) == close([-TAIL, TAIL])


@pytest.mark.parametrize("op", ["hypot", jnp.hypot])
def test_hypot_at_equal_arguments(op):
    assert reference(op, [1.0, 1.0], order=2, wrt=0).grad(2) == close(0.3535533905932738)


@pytest.mark.parametrize("p", [0.0, 1.0, 2.0, 3.0])
def test_whole_power_at_zero(p):
    right = [math.factorial(k) * (k == p) for k in range(1, 5)]
    for op, inputs in [("power", [0.0, p]), (jnp.power, [0.0, p]), (lambda x: x**p, [0.0])]:
        found = reference(op, inputs, order=4, wrt=0)
        assert [found.grad(k) for k in range(1, 5)] == right


@pytest.mark.parametrize("op", ["det", jnp.linalg.det])
def test_singular_determinant(op):
    assert reference(op, [np.diag([0.0, 1, 2, 3])]).grad()[0, 0] == close(6)


def test_overflow_in_the_branch_not_taken():
    assert reference(lambda x: jnp.where(x > 5, 3 * x, jnp.exp(x)), [900.0]).grad() == 3


@pytest.mark.parametrize("op", ["log1p", jnp.log1p])
def test_zero_cotangent_at_a_pole(op):
    found = reference(op, [[3.0, -1.0]], cotangents=[np.array([1.0, 0.0])])
    assert found.grad().tolist() == [0.25, 0.0]


def test_ldexp_at_zero():
    assert reference(lambda x: jnp.ldexp(x, 3), [0.0]).grad() == 8


@pytest.mark.parametrize("name", ["betaln", "i1", "log_ndtr", "ndtri", "rel_entr", "spence"])
def test_library_functions_in_a_users_function(name):
    function, truth = getattr(special, name), TRUTHS[name][0]
    check(jax.jit(lambda *xs: function(*xs)), truth, truth.points[:3])


def mp_betaln(a, b):
    return mp.log(mp.beta(a, b))


@pytest.mark.parametrize(
    ("function", "right", "points"),
    [
        (lambda x: special.betaln(x, 8), lambda x: mp_betaln(x, 8), [8.0, 1e9]),
        (lambda x: special.betaln(x, x), lambda x: mp_betaln(x, x), [2.0, 9.0]),
        (lambda x: special.i0(special.i0(x)), lambda x: mp.besseli(0, mp.besseli(0, x)), [0.0]),
        (jax.vmap(special.i0), lambda x: mp.besseli(0, x), [0.0, 1e-9]),
        (lambda x: lax.map(special.i0, x), lambda x: mp.besseli(0, x), [0.0, 1e-9]),
        (special.expi, mp.ei, [-30.0, -0.3, 1e-9, 5.0, 70.0]),
        (special.exp1, mp.e1, [1e-9, 1.0, 30.0]),
        (lambda x: special.hyp1f1(0.5, 3, x), lambda x: mp.hyp1f1(0.5, 3, x), [-60.0, 0.0, 120.0]),
        (
            lambda x: special.hyp2f1(0.5, 1, 3.2, x),
            lambda x: mp.hyp2f1(0.5, 1, 3.2, x),
            [-4.0, 0.3],
        ),
        (stats.norm.logcdf, lambda x: mp.log(mp.ncdf(x)), [-25.0, 0.0]),
        (lambda x: x * (1 + lax.erf(x)), lambda x: x * mp.erfc(-x), [-9.0, 0.3]),
        (lambda x: x / (1 + jnp.exp(-x)), lambda x: x / (1 + mp.exp(-x)), [-800.0, 0.3, 40.0]),
        (lambda x: jnp.exp(x) / (1 + jnp.exp(x)), lambda x: 1 / (1 + mp.exp(-x)), [40.0, 800.0]),
        (lambda x: jnp.log(1 + jnp.exp(x)), lambda x: mp.log1p(mp.exp(x)), [-40.0, 40.0, 800.0]),
        (lambda x: jnp.tanh(x) + 1, lambda x: 2 / (1 + mp.exp(-2 * x)), [-30.0, 0.3]),
    ],
)
def test_compositions(function, right, points):
    check(function, Truth(right, {}, (), ()), [(x,) for x in points])


def test_parameters_of_a_hypergeometric_function_are_undetermined():
    found = reference(special.hyp1f1, [0.5, 3.0, -60.0])
    assert np.isnan(found.grad(wrt=0))
    assert found.grad(wrt=2) == close(float(mp.hyp1f1(1.5, 4, -60) / 6))


def test_a_users_function_with_a_library_name_keeps_its_meaning():
    @jax.jit
    def betaln(x):
        return 3 * x

    assert reference(betaln, [2.0]).grad() == 3


@pytest.mark.parametrize(
    ("name", "inputs"),
    [
        *[(name, [-0.5]) for name in ("log", "log2", "log10", "sqrt", "rsqrt", "spence", "entr")],
        *[(name, [1.5]) for name in ("arcsin", "arccos", "arctanh", "erfinv", "logit", "ndtri")],
        *[(name, [-2.0]) for name in ("log1p", "arccosh", "gamma", "gammaln", "digamma")],
        *[(name, [2.0, -1.5]) for name in ("xlogy", "xlog1py", "rel_entr", "gammainc")],
        ("power", [-2.0, 0.5]),
        ("zeta", [0.5, 2.0]),
    ],
)
def test_no_gradient_outside_the_domain(name, inputs):
    # The sum makes it a function that is not elementwise, whose NaN value says less.
    for op in (name, lambda *xs: lookup(name)(*xs).sum()):
        found = reference(op, [[x, x] for x in inputs], order=2)
        for order in (1, 2):
            assert np.isnan(found.grad(order, len(inputs) - 1)).all()
