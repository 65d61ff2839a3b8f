"""Elementary functions of one argument."""

import math
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from gradoracle._domains import Reals
from gradoracle._op import Op, define

_LINE = Reals()
_INSIDE_ONE = Reals(-0.95, 0.95)
_POSITIVE = Reals(0.05, 20.0, special=(1.0,), log=True)
_NONZERO = Reals(0.1, 10.0, special=(-1.0, 1.0), log=True, signed=True)


def _unary(name: str, function: Callable[[Array], Any], domain: Reals, *aliases: str) -> Op:
    return define(name=name, domain=domain, aliases=aliases, elementwise=True)(
        lambda x: function(x)
    )


sin = _unary("sin", jnp.sin, _LINE)
cos = _unary("cos", jnp.cos, _LINE)
tan = _unary("tan", jnp.tan, Reals(-1.4, 1.4))
sinh = _unary("sinh", jnp.sinh, _LINE)
cosh = _unary("cosh", jnp.cosh, _LINE)
tanh = _unary("tanh", jnp.tanh, Reals(special=(0.0, -25.0, 25.0)))
arcsin = _unary("arcsin", jnp.arcsin, _INSIDE_ONE, "asin")
arccos = _unary("arccos", jnp.arccos, _INSIDE_ONE, "acos")
arctan = _unary("arctan", jnp.arctan, _LINE, "atan")
arcsinh = _unary("arcsinh", jnp.arcsinh, _LINE, "asinh")
arccosh = _unary("arccosh", jnp.arccosh, Reals(1.1, 10.0, special=()), "acosh")
arctanh = _unary("arctanh", jnp.arctanh, _INSIDE_ONE, "atanh")
exp = _unary("exp", jnp.exp, _LINE)
expm1 = _unary("expm1", jnp.expm1, _LINE)
log = _unary("log", jnp.log, _POSITIVE)
log2 = _unary("log2", jnp.log2, _POSITIVE)
log10 = _unary("log10", lambda x: jnp.log(x) / math.log(10), _POSITIVE)
log1p = _unary("log1p", jnp.log1p, Reals(-0.9, 5.0))
sqrt = _unary("sqrt", jnp.sqrt, _POSITIVE)
cbrt = _unary("cbrt", jnp.cbrt, _NONZERO)
rsqrt = _unary("rsqrt", lax.rsqrt, _POSITIVE)
rcbrt = _unary("rcbrt", lambda x: 1 / jnp.cbrt(x), _NONZERO)
square = _unary("square", jnp.square, _LINE)
reciprocal = _unary("reciprocal", lambda x: 1 / x, _NONZERO)
absolute = _unary("abs", jnp.abs, _LINE, "absolute")
radians = _unary("radians", jnp.radians, _LINE, "deg2rad")
degrees = _unary("degrees", jnp.degrees, _LINE, "rad2deg")


@define(domain=Reals(special=(-1.0, 0.0, 1.0)), aliases=["clamp"], elementwise=True)
def clip(x: Array, *, min: float | None = -1.0, max: float | None = 1.0) -> Array:
    """x, held between two bounds."""
    return jnp.clip(x, min, max)
