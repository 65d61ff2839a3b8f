"""Elementwise functions of several arguments, which broadcast."""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import Array

from gradoracle._domains import Reals
from gradoracle._op import Op, define

_LINE = Reals()
_NONZERO = Reals(0.25, 4.0, special=(-1.0, 1.0), log=True, signed=True)


def _binary(name: str, function: Callable[[Array, Array], Any], domain: Any, *aliases: str) -> Op:
    decorate = define(name=name, domain=domain, aliases=aliases, elementwise=True)
    return decorate(lambda a, b: function(a, b))


add = _binary("add", jnp.add, _LINE)
subtract = _binary("subtract", jnp.subtract, _LINE, "sub")
multiply = _binary("multiply", jnp.multiply, _LINE, "mul")
divide = _binary("divide", jnp.divide, [_LINE, _NONZERO], "div", "true_divide")
power = _binary("power", jnp.power, [Reals(0.25, 4.0, special=(1.0,), log=True), _LINE], "pow")
mod = _binary("mod", jnp.mod, [_LINE, _NONZERO], "remainder")
fmod = _binary("fmod", jnp.fmod, [_LINE, _NONZERO])
maximum = _binary("maximum", jnp.maximum, _LINE)
minimum = _binary("minimum", jnp.minimum, _LINE)
