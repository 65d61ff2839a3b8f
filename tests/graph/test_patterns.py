"""What the patterns recognise, and the near misses that they must leave alone."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.scipy import special

from gradoracle._derivatives.rewrite import read

X = np.array([0.25, 0.5])


def recognised(function, *arguments):
    with jax.enable_x64(True):
        names = read(jax.make_jaxpr(function)(*arguments)).names()
    return {name.removesuffix("()") for name in names if name.endswith("()")}


@pytest.mark.parametrize(
    ("function", "name"),
    [
        (lambda x: 1 + special.erf(x), "one_plus_erf"),
        (lambda x: jnp.tanh(x) + 1, "one_plus_tanh"),
        (lambda x: x - jnp.tanh(x), "tanhshrink"),
        (lambda x: jnp.log(jnp.exp(x) + 1), "log_one_plus_exp"),
        (lambda x: jnp.log1p(jnp.exp(x)), "log_one_plus_exp"),
        (lambda x: jnp.exp(x) / (1 + jnp.exp(x)), "exp_over_one_plus_exp"),
        (lambda x: jnp.exp(2 * x) / (1 + jnp.exp(x)), "over_one_plus_exp"),
        (lambda x: (1 + jnp.exp(x)) ** -1, "over_one_plus_exp"),
        (lambda x: (1 + jnp.exp(x)) ** -2, None),
        (lambda x: 2 + jnp.tanh(x), None),
        (lambda x: 2 * x - jnp.tanh(x), None),
        (lambda x: 1 + jnp.tanh(1j * x), None),
    ],
)
def test_idioms(function, name):
    assert recognised(function, X) == {name} - {None}


@pytest.mark.parametrize("name", ["entr", "gamma", "i0", "i1", "ndtr", "ndtri", "spence"])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_inlined_calls(name, dtype):
    assert recognised(getattr(special, name), X.astype(dtype)) == {name}


@pytest.mark.parametrize("name", ["beta", "betaln", "rel_entr"])
def test_inlined_calls_whose_arguments_broadcast(name):
    function = getattr(special, name)
    assert recognised(lambda x: function(0.3, x), X) == {name}
    assert recognised(function, X[:, None], X) == {name}
