"""The special functions outside the catalogue: right by mpmath, or without a reference."""

import jax.numpy as jnp
import numpy as np
import pytest
import scipy.special
from jax.scipy import special
from mpmath import mp

from gradoracle import compare, reference
from tests.catalogue import complex_plane
from tests.catalogue.complex_plane import quadrants
from tests.catalogue.elementwise import check
from tests.catalogue.elementwise_truths import Truth, both, grid


def dawson(x):
    return x * mp.hyp1f1(1, 1.5, -x * x)


def owens_t(h, a):
    """Owen's series, which converges for |a| < 1."""
    total, partial, term, j = 0, 0, mp.exp(-h * h / 2), 0
    while abs(a) ** (2 * j) > mp.eps:
        partial += term
        total += (-1) ** j * a ** (2 * j + 1) / (2 * j + 1) * (1 - partial)
        j += 1
        term *= h * h / 2 / j
    return (mp.atan(a) - total) / (2 * mp.pi)


def boxcox(logarithm):
    return lambda x, p: mp.expm1(p * logarithm(x)) / p if p else logarithm(x)


def betainc(a, b):
    return lambda x: mp.betainc(a, b, 0, x, regularized=True)


def inverse(function, start):
    """The solution x of function(x, *rest) = y, from a start that is roughly right."""
    return lambda *xs: mp.findroot(lambda x: function(x, *xs[:-1]) / xs[-1] - 1, start(*xs))


POSITIVE = [1e-9, 0.7, 3.9, 4.1, 30.0, 2e9]
LAMBDAS = [-3.0, 0.0, 1e-12, 0.4]
CASES = [
    ("betainc", lambda x: special.betainc(2.5, 0.7, x), betainc(2.5, 0.7), [1e-9, 0.3, 0.999]),
    ("betainc", lambda x: special.betainc(30.0, 70.0, x), betainc(30, 70), [0.01, 0.3, 0.9]),
    ("boxcox", special.boxcox, boxcox(mp.log), grid([1e-9, 0.7, 1e6], LAMBDAS)),
    ("boxcox1p", special.boxcox1p, boxcox(mp.log1p), grid([-0.9, 1e-9, 1e6], LAMBDAS)),
    ("comb", special.comb, mp.binomial, [(7.5, 2.25), (40.0, 3.5)]),
    ("dawsn", special.dawsn, dawson, [0.0, *both(1e-9, 0.5, 3.3, 6.3, 8.9, 9.6, 11.0, 1e4, 1e40)]),
    ("expn", lambda x: special.expn(0, x), lambda x: mp.exp(-x) / x, POSITIVE[:5]),
    ("expn", lambda x: special.expn(2, x), lambda x: mp.exp(-x) - x * mp.e1(x), POSITIVE[:5]),
    ("factorial", special.factorial, mp.factorial, [0.3, 5.0, 60.0]),
    ("fresnel", lambda x: special.fresnel(x)[0], mp.fresnels, both(1e-9, 0.7, 2.3, 40.1)),
    ("fresnel", lambda x: special.fresnel(x)[1], mp.fresnelc, both(1e-9, 0.7, 2.3, 40.1)),
    (
        "kl_div",
        special.kl_div,
        lambda p, q: p * mp.log(p / q) - p + q,
        [(0.3, 2.0), (1.0, 1 + 1e-9), (1e-30, 1.0), (7.0, 5.0)],
    ),
    ("loggamma", special.loggamma, mp.loggamma, [1e-9, 0.7, 1e9]),
    ("owens_t", special.owens_t, owens_t, [(-1.2, 0.1), (9.0, -0.25)]),
    ("poch", special.poch, mp.rf, [(0.7, 2.5), (3.0, 0.0), (300.0, 1.5), (1e9, -0.5), (-2.3, 0.6)]),
    ("sici", lambda x: special.sici(x)[0], mp.si, [0.0, *both(*POSITIVE)]),
    ("sici", lambda x: special.sici(x)[1], mp.ci, POSITIVE),
]
NEWER = [
    (
        "erfcinv",
        inverse(mp.erfc, lambda y: float(scipy.special.erfcinv(float(y)))),
        [1e-40, 0.3, 1.9],
    ),
    (
        "ndtri_exp",
        inverse(lambda x: mp.log(mp.ncdf(x)), lambda y: scipy.special.ndtri_exp(float(y))),
        [-900.0, -2.0, -1e-9],
    ),
    (
        "gammaincinv",
        inverse(
            lambda x, a: mp.gammainc(a, 0, x, regularized=True),
            lambda a, y: scipy.special.gammaincinv(float(a), float(y)),
        ),
        [(2.3, 0.4)],
    ),
    (
        "gammainccinv",
        inverse(
            lambda x, a: 1 - mp.gammainc(a, 0, x, regularized=True),
            lambda a, y: scipy.special.gammainccinv(float(a), float(y)),
        ),
        [(0.7, 0.01)],
    ),
]
CASES += [(n, getattr(special, n), f, points) for n, f, points in NEWER if hasattr(special, n)]


@pytest.mark.parametrize(("name", "function", "right", "points"), CASES, ids=[c[0] for c in CASES])
def test_real_arguments(name, function, right, points):
    points = [p if isinstance(p, tuple) else (p,) for p in points]
    check(function, Truth(right, {}, (), ()), points)


@pytest.mark.parametrize(
    ("function", "right", "points"),
    [
        (special.gamma, mp.gamma, quadrants(2 + 1j, 3.5 + 1e-9j, 0.3 + 40j)),
        (special.loggamma, mp.loggamma, quadrants(2 + 1j, 3.5 + 1e-9j, 60.3 + 400j)),
        (
            special.wofz,
            lambda z: mp.exp(-z * z) * mp.erfc(-1j * z),
            quadrants(0.3 + 0.4j, 2 + 1j, 12 + 1e-9j, 3 + 11j, 300 + 20j),
        ),
    ],
)
def test_complex_arguments(function, right, points):
    complex_plane.check(function, right, points, tolerance=1e-11)


def test_the_parameters_of_the_incomplete_beta_function_are_undetermined():
    found = reference(special.betainc, [2.0, 3.0, 0.5])
    assert np.isnan(found.grad(wrt=0)) and np.isnan(found.grad(wrt=1))
    assert found.grad(wrt=2) == pytest.approx(12 * 0.5 * 0.5**2, 1e-14)


def test_hyp2f1_has_no_reference_where_scipy_loses_digits():
    point = (4.524987118168575, -17.98654867217834, -18.36689594428548, -0.7848936311436243)
    found = reference(special.hyp2f1, list(point), order=0).value
    assert np.isnan(found) or found == pytest.approx(float(mp.hyp2f1(*point)), 1e-10)


def test_integer_and_float32_arguments():
    right = float(mp.diff(lambda x: mp.hyp1f1(1, 2, x), 0.5))
    assert reference(lambda x: special.hyp1f1(1, 2, x), [0.5]).grad() == pytest.approx(right, 1e-13)
    found = reference(lambda x: special.expi(x.astype("float32")), [[0.5, 2.0]])
    assert found.grad() == pytest.approx(np.exp([0.5, 2.0]) / [0.5, 2.0], 1e-13)


def test_a_spherical_harmonic():
    def harmonic(theta):
        return special.sph_harm_y(jnp.array([2]), jnp.array([1]), theta, jnp.zeros(1), n_max=2).real

    right = mp.diff(lambda theta: mp.spherharm(2, 1, theta, 0).real, 0.7)
    assert reference(harmonic, [[0.7]]).grad() == pytest.approx([float(right)], 1e-12)


BESSEL = [name for name in ("iv", "jn", "kn", "yn") if hasattr(special, name)]


@pytest.mark.parametrize("name", BESSEL or ["bessel_jn"])
def test_a_function_without_a_rule_has_no_reference(name):
    def bessel(x):
        return getattr(special, name)(1, x) if BESSEL else special.bessel_jn(x, v=1)[1]

    found = reference(bessel, [[0.5, 80.0]], order=2)
    assert np.isnan([found.value, found.grad(), found.grad(2)]).all()


@pytest.mark.parametrize("name", ["dawsn", "fresnel", "sici"])
def test_sound_kernels_pass(name):
    assert compare(getattr(special, name), [np.linspace(0.1, 2.9, 40, dtype="f")], order=2).ok
