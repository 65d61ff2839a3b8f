"""The NumPy versions of primitives, against JAX's own."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from gradoracle._core.formats import FLOAT64
from gradoracle._graph.program import flatten
from gradoracle._rounding import Arithmetic, ErrorInterpreter, Tracked

FUNCTIONS = [
    lambda x: lax.pad(x, 7.0, [(1, -1, 0), (-2, 3, 1), (0, 0, 2)]),
    lambda x: lax.reshape(x, (4, 6), (2, 0, 1)),
    lambda x: x[::-1, 1::2, :3].T,
    lambda x: jnp.einsum("abc,adc->bad", x, x),
    lambda x: jnp.einsum("abc,cb", x, x[0].T),
    lambda x: lax.cumsum(x, 1, reverse=True) + x.max((0, 2), keepdims=True) - x.min(),
    lambda x: jnp.concatenate(jnp.split(x, [1], 2)[::-1], 2) * jnp.stack(jnp.unstack(x)[::-1]),
    lambda x: lax.select_n(jnp.arange(24).reshape(x.shape) % 3, x, 2 * x, x**-2),
    lambda x: jnp.sort(x, 1) * jnp.argsort(x, 1) + lax.top_k(x, 4)[1] + x.argmin(),
    lambda x: jnp.floor(3 * x) + jnp.round(x) + (3 * x).astype(int) + jnp.fmod(x, 0.3),
    lambda x: x.at[jnp.array([0, 0]), 1].add(x[1, :2])[:, jnp.array([2, 1])],
    lambda x: lax.scan(lambda c, row: (c * row, c), x[0], x, reverse=True)[1],
    lambda x: jnp.where((x > 0).any(0) & ~(x < 1).all(0), jnp.tile(x, (2, 1, 1)), 0),
]


@pytest.mark.parametrize("function", FUNCTIONS)
@pytest.mark.parametrize("track_zeros", [False, True])
def test_the_interpreter_computes_what_jax_does(function, track_zeros):
    x = np.random.default_rng(0).normal(size=(2, 3, 4))
    with jax.enable_x64(True), np.errstate(all="ignore"):
        program = flatten(jax.make_jaxpr(function)(x))
        (result,) = ErrorInterpreter(Arithmetic.of(FLOAT64), track_zeros=track_zeros).run(
            program, [Tracked(x)]
        )
        np.testing.assert_allclose(result.value, jax.jit(function)(x), rtol=1e-12, atol=1e-14)
