"""The oracle ignores the caller's JAX settings, and a JAX candidate keeps them."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import gradoracle
from gradoracle._catalogue import lookup
from gradoracle._graph import jax_compat

X = np.linspace(-1, 1, 28).reshape(4, 7) ** 3
SETTINGS = {
    "check_tracer_leaks": True,
    "debug_infs": True,
    "debug_nans": True,
    "default_matmul_precision": "bfloat16",
    "disable_jit": True,
    "enable_x64": True,
    "numpy_dtype_promotion": "strict",
    "numpy_rank_promotion": "raise",
    "softmax_custom_jvp": True,
    "transfer_guard_device_to_host": "disallow_explicit",
    "transfer_guard_host_to_device": "disallow_explicit",
}


def answers():
    """Bare functions, so that nothing comes from an earlier trace."""

    def layers(x, w):
        y = lookup("layer_norm")(x, w, w) @ x.T
        return jax.nn.softmax(y)[jnp.array([2, 0])].max(0) + jnp.sort(x)[:, 1]

    found = gradoracle.reference(layers, [X, X[0]], order=2)
    singular = gradoracle.reference(lambda x: jnp.log(x[jnp.arange(3)]), [[-1.0, 0.0, 2.0]])
    high = gradoracle.reference(lambda x: jnp.sinc(x) * (x > 0), [X], order=6)
    return [found.value, found.grad(2), singular.grad(), high.grad(6)]


@pytest.fixture(scope="module")
def usual():
    return answers()


@pytest.mark.parametrize("name", SETTINGS)
def test_the_reference_is_the_same(name, usual):
    with jax_compat.setting(name)(SETTINGS[name]):
        np.testing.assert_equal(answers(), usual)


def test_a_tied_maximum_under_strict_promotion():
    with jax.numpy_rank_promotion("raise"), jax.numpy_dtype_promotion("strict"):
        assert gradoracle.reference("max", [np.ones((4, 7))]).grad().sum() == pytest.approx(1)


def test_the_candidate_runs_under_the_callers_settings():
    seen = set()

    def candidate(x):
        seen.add((jax.numpy_rank_promotion.value, jax.enable_x64.value))
        return jnp.sin(x)

    with jax.numpy_rank_promotion("raise"):
        assert gradoracle.compare("sin", [X.astype("f")], candidate=candidate).ok
    assert seen == {("raise", False)}
