"""Linear algebra where plain autodiff fails: singular matrices, repeated spectra, switches."""

import jax
import jax.numpy as jnp
import jax.scipy.linalg as jsl
import mpmath as mp
import numpy as np
import pytest
from numpy.testing import assert_allclose

from gradoracle import Op, compare, reference
from gradoracle._api.call import prepare
from gradoracle._oracle.answer import oracle
from gradoracle._oracle.devices import Device
from tests.catalogue.linalg import TRUTHS
from tests.catalogue.tensors import worst_error
from tests.oracle.lowering import lowered_for_cuda


def normal(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape)


ROTATION = np.linalg.qr(normal(4, 4))[0]


def with_spectrum(*values):
    a = ROTATION * values @ ROTATION.T
    return (a + a.T) / 2


def scaled_backward(function, factor):
    """The function, with a first derivative that is off by a factor."""
    return lambda x: jax.tree.map(
        lambda y: jax.lax.stop_gradient(y) + factor * (y - jax.lax.stop_gradient(y)), function(x)
    )


def test_det_has_a_slope_at_a_singular_matrix():
    def function(x):
        return jnp.linalg.det(jnp.diag(jnp.array([x, 1.0, 2.0, 3.0])))

    found = reference(function, [0.0], order=3)
    assert_allclose([found.value, *map(found.grad, (1, 2, 3))], [0, 6, 0, 0], atol=1e-14)
    assert compare(function, [0.0], candidate=lambda x: 6 * x).ok
    assert compare(function, [0.0], candidate=lambda x: 0 * x).verdict == "wrong"


def test_det_at_rank_one_gives_the_characteristic_polynomial():
    a = with_spectrum(0, 0, 0, 2)
    found = reference(lambda x: jnp.linalg.det(a + x * jnp.eye(4)), [0.0], order=5)
    assert_allclose([found.grad(k) for k in range(1, 6)], [0, 0, 12, 24, 0], atol=1e-12)


@pytest.mark.parametrize("spectrum", [(0, 1, 2, 3), (1e-9, 1, 2, 3), (1e-13, 1, 1, 1)])
def test_det_beside_a_singular_matrix_agrees_with_mpmath(spectrum):
    a = with_spectrum(*spectrum)
    shifted = Op("det + 1", lambda a: jnp.linalg.det(a) + 1)
    assert worst_error(shifted, lambda a: TRUTHS["det"](a) + 1, [a], {}, elements=False) < 1e-12


def test_badly_scaled_matrices_keep_their_digits():
    d = np.array([1e-12, 1.0, 1e12, 2.0])
    found = reference("det", [np.diag(d)])
    assert_allclose(found.value, 2.0, rtol=1e-14)
    assert_allclose(np.diag(found.grad()), 2 / d, rtol=1e-14)
    assert_allclose(np.diag(reference("inv", [np.diag(d)]).grad()), -1 / d**2, rtol=1e-14)


@pytest.mark.parametrize("gap", [0.0, 1e-15, 1e-12, 1e-6, 1e-3])
def test_a_smooth_function_of_repeated_eigenvalues_is_right_or_undetermined(gap):
    a, v = with_spectrum(1, 1 + gap, 2, 3), normal(4, 4)
    found = reference(
        lambda a: jnp.sum(jnp.linalg.eigvalsh(a) ** 2), [a], order=2, cotangents=[None, v]
    )
    assert_allclose(found.grad(1), 2 * a, atol=1e-13)
    known = ~np.isnan(found.grad(2))
    assert_allclose(found.grad(2)[known], (v + v.T)[known], rtol=1e-5)
    assert known.all() or gap < 1e-3


def test_the_largest_eigenvalue_is_smooth_above_a_tie_and_undetermined_on_one():
    def top(a):
        return jnp.linalg.eigvalsh(a)[-1]

    vector = ROTATION[:, -1]
    assert_allclose(reference(top, [with_spectrum(1, 1, 1, 3)]).grad(), np.outer(vector, vector))
    assert np.isnan(reference(top, [with_spectrum(1, 2, 3, 3)]).grad()).all()
    assert compare(top, [with_spectrum(1, 2, 3, 3)]).verdict == "inconclusive"


def test_the_nuclear_norm_of_a_rotation_has_the_rotation_as_its_gradient():
    found = reference("matrix_norm", [ROTATION], params={"ord": "nuc"})
    assert_allclose(found.grad(), ROTATION, atol=1e-14)


def test_pinv_needs_no_distinct_singular_values():
    found = reference("pinv", [ROTATION[:, :2]])
    assert_allclose(found.value, ROTATION[:, :2].T, atol=1e-15)
    assert np.isfinite(found.grad()).all()


@pytest.mark.parametrize("t", [0.0, 1e-9, 1.495585217958292e-2, 0.2539398330063230, 10.7, 300.0])
def test_expm_is_exact_on_and_between_the_switches_of_its_approximations(t):
    def cosine(t):
        return jsl.expm(t * jnp.array([[0.0, 1.0], [-1.0, 0.0]]))[0, 0]

    found = reference(cosine, [t], order=4)
    right = [float(mp.diff(mp.cos, t, k)) for k in range(1, 5)]
    assert_allclose([found.grad(k) for k in range(1, 5)], right, atol=1e-15 * (4 + t))


def test_a_bad_matrix_does_not_spoil_its_batch():
    batch = np.stack([2 * np.eye(2), np.zeros((2, 2)), np.full((2, 2), np.nan)])
    for name, right in {"inv": -0.25 * np.ones((2, 2)), "eigvalsh": np.eye(2)}.items():
        gradient = reference(name, [batch]).grad()
        assert_allclose(gradient[0], right, atol=1e-15)
        assert np.isnan(gradient[2]).all()
    assert not compare("cholesky", [-np.eye(3)]).ok


def test_a_call_under_vmap_or_grad_is_not_taken_for_the_library_function():
    a = normal(3, 3, 3)
    found = reference(jax.vmap(jnp.linalg.det, 2), [a])
    assert_allclose(found.value, np.linalg.det(a.transpose(2, 0, 1)))
    found = reference(jax.grad(lambda x: jnp.hypot(x, 4.0)), [3.0])
    assert_allclose([found.value, found.grad()], [3 / 5, 16 / 125])


def _input(name, n):
    """A batch of two matrices, a million times apart in size."""
    a = normal(2, n, n, seed=n) / np.sqrt(n)
    a = a @ a.mT + 0.1 * np.eye(n) if name in ("cholesky", "eigh", "eigvalsh") else a
    scales = [0.9, 1.3] if name in ("det", "expm") else [1e-3, 1e3]
    return (a * np.array(scales)[:, None, None]).astype(np.float32)


KERNELS = {
    "cholesky": jnp.linalg.cholesky,
    "det": jnp.linalg.det,
    "eigvalsh": jnp.linalg.eigvalsh,
    "expm": jsl.expm,
    "fft": jnp.fft.fft,
    "inv": jnp.linalg.inv,
    "svdvals": jnp.linalg.svdvals,
}


@pytest.mark.parametrize("name", KERNELS)
@pytest.mark.slow
def test_bounds_accept_a_library_and_see_one_percent(name):
    a, kernel = _input(name, 16), jax.jit(KERNELS[name])
    assert compare(name, [a], candidate=kernel).ok
    faulty = compare(name, [a], candidate=scaled_backward(kernel, 1.01))
    assert faulty.verdict in ("wrong", "imprecise")


def test_a_primitive_without_a_rule_is_estimated():
    def upper(a):
        return jnp.triu(jsl.lu_factor(a)[0])

    a = _input("lu", 5)
    report = compare(upper, [a])
    assert report.ok
    assert not compare(upper, [a], candidate=scaled_backward(upper, 1.01)).ok


def test_a_while_loop_counts_its_roundings_and_is_not_elementwise():
    def loop(x):
        def advance(state):
            return state[0] + 1, state[1] + 0.1 * x[::-1]

        return jax.lax.while_loop(lambda state: state[0] < 300, advance, (0, x))[1]

    x = normal(5).astype(np.float32)
    assert compare(loop, [x], mode="forward").ok
    assert compare(loop, [x], mode="forward", candidate=lambda x: x + 30 * x[::-1]).ok
    assert compare(loop, [x], mode="forward", candidate=lambda x: 31 * x).verdict == "wrong"


def test_every_matrix_rule_can_be_traced():
    def everything(a):
        spd = a @ a.T + jnp.eye(3)
        found = [jnp.linalg.det(a), jsl.expm(a), jnp.linalg.inv(a), jnp.linalg.slogdet(a)[1]]
        found += [jnp.linalg.cholesky(spd), jnp.linalg.eigvalsh(spd), jnp.linalg.svdvals(a)]
        return sum(map(jnp.sum, [*found, jnp.linalg.qr(a)[1] ** 2, jnp.fft.rfft(a).imag]))

    exported = lowered_for_cuda(everything, [normal(3, 3).astype(np.float32)])
    assert ((3, 3), np.float64) in [(x.shape, x.dtype) for x in exported.out_avals]


def test_a_device_gives_the_hosts_bounds():
    case, definition, _ = prepare(Op("inv", jnp.linalg.inv), [normal(3, 3).astype(np.float32)])
    host, device = (
        oracle(definition, case, place).whole(case.claimed).main.targets[case.parts()[-1]]
        for place in (Device("cpu", pinned=False), Device("cpu:1", pinned=True))
    )
    assert_allclose(device.value, host.value, rtol=1e-10)
    assert_allclose(device.sigma, host.sigma, rtol=1e-3)
