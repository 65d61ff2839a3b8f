"""`check_grads`, beside JAX's own."""

import inspect

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax, test_util

import gradoracle
from tests.jax_programs.rules import normal, sine, squash

X = normal(3)


def wrong_second_order(x):
    f = jax.custom_jvp(jnp.sin)
    f.defjvps(lambda t, y, x: t * lax.stop_gradient(jnp.cos(x)))
    return f(x)


def other_value_under_jvp(x):
    f = jax.custom_jvp(lambda x: 2 * x)
    f.defjvp(lambda x, t: (2 * x[0] + 1, 2 * t[0]))
    return f(x)


def by_callback(factor):
    @jax.custom_vjp
    def f(x):
        return jax.pure_callback(np.sin, jax.ShapeDtypeStruct(x.shape, x.dtype), x)

    f.defvjp(lambda x: (f(x), x), lambda x, g: (factor * g * jnp.cos(x),))
    return f


CALLS = {
    "plain": (jnp.tanh, (X,), 2),
    "numbers": (lambda x, y: x * jnp.sin(y), (0.5, 1.5), 2),
    "numpy": (jnp.dot, [np.arange(3.0), np.ones(3)], 1),
    "pytrees": (lambda t: {"y": t["a"] * t["b"][0], "z": None}, ({"a": X, "b": [2.0]},), 1),
    "complex": (lambda z: z * jnp.conj(z) + jnp.sin(z), (X + 0.5j,), 2),
    "custom_vjp": (sine(), (X,), 2, ["rev"]),
    "modes as text": (sine(), (X,), 1, "rev"),
    "linearize": (squash(), (X,), 1, ["lin"]),
    "tolerances": (jnp.exp, (X,), 1, ("fwd", "rev"), 1e-2, {np.float32: 1e-2}, 1e-3),
    "constant": (lambda x, y: x, (X, X), 2),
    "callback": (by_callback(1), (X,), 1, ["rev"]),
    "while in forward mode": (
        lambda x: lax.while_loop(lambda y: y.sum() < 9, lambda y: y * y + 1, x),
        (X,),
        2,
        ["fwd"],
    ),
    "wrong custom_vjp": (sine(1.1), (X,), 1, ["rev"]),
    "wrong custom_jvp": (squash(1.1), (X,), 1, ["fwd"]),
    "wrong number": (lambda x, y: x * sine(1.1)(y), (X, 0.5), 1, ["rev"]),
    "wrong order 2": (wrong_second_order, (X,), 2),
    "wrong value": (other_value_under_jvp, (X,), 1, ["fwd"]),
    "wrong callback": (by_callback(1.1), (X,), 1, ["rev"]),
    "wrong stop": (lambda x: x * lax.stop_gradient(x), (X,), 1),
    "wrong mode": (sine(), (X,), 1),
}


@pytest.mark.parametrize("name", CALLS)
def test_it_agrees_with_jax(name):
    for check_grads in test_util.check_grads, gradoracle.check_grads:
        if name.startswith("wrong"):
            with pytest.raises((AssertionError, TypeError)):
                check_grads(*CALLS[name])
        else:
            check_grads(*CALLS[name])


def test_it_has_jaxs_signature():
    theirs, ours = (inspect.signature(m.check_grads).parameters for m in (test_util, gradoracle))
    assert [(p.name, p.default) for p in theirs.values()] == [
        (p.name, p.default) for p in ours.values()
    ]


def test_it_finds_what_jaxs_tolerance_hides():
    test_util.check_grads(sine(1.001), (X,), 1, ["rev"])
    with pytest.raises(gradoracle.GradientError):
        gradoracle.check_grads(sine(1.001), (X,), 1, ["rev"])


def test_a_report_says_when_jax_decided():
    assert "JAX's own check_grads decided" in str(gradoracle.check_grads(*CALLS["callback"]))


def test_no_mode_is_an_error():
    with pytest.raises(ValueError, match="modes must hold"):
        gradoracle.check_grads(jnp.sin, (X,), 1, ["backward"])
