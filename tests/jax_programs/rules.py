"""Custom rules with a fault of a known size."""

import jax
import jax.numpy as jnp

import gradoracle


def sine(factor=1):
    @jax.custom_vjp
    def sine(x):
        return jnp.sin(x)

    sine.defvjp(lambda x: (jnp.sin(x), x), lambda x, g: (factor * g * jnp.cos(x),))
    return sine


def squash(factor=1):
    @jax.custom_jvp
    def squash(x):
        return jnp.tanh(x)

    squash.defjvps(lambda t, y, x: factor * t / jnp.cosh(x) ** 2)
    return squash


def scaled_gradient(factor):
    @jax.custom_vjp
    def planted(x):
        return x

    planted.defvjp(lambda x: (x, None), lambda _, g: (factor * g,))
    return planted


def normal(*shape, dtype="float32", seed=0):
    return jax.random.normal(jax.random.key(seed + sum(shape)), shape).astype(dtype)


def check(function, *inputs, **options):
    return gradoracle.gradcheck(function, inputs, raise_exception=False, **options)


def assert_tells_apart(make, *inputs, fault=1.02, **options):
    """`make(1)` is sound, and `make(fault)` is not."""
    sound, faulty = (check(make(factor), *inputs, **options) for factor in (1, fault))
    assert sound.ok, sound
    assert faulty.verdict in ("wrong", "imprecise"), faulty
    return sound


def names(paths):
    return sorted(path.partition(" at ")[0] for path in paths)


def assert_names(name, make, *inputs, fault=1.02, **options):
    """`check_rules` passes `make(1)`, and blames only one rule of `make(fault)`."""
    sound, faulty = (gradoracle.check_rules(make(f), inputs, **options) for f in (1, fault))
    assert sound.ok, sound
    assert names(faulty.failures) == [name], faulty
    return faulty
