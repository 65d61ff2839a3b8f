"""Elementary functions of one argument."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from gradoracle._core.domains import Reals, Sample
from gradoracle._core.op import Op, define

_LINE = Reals(special=(0.0, -1e-4, 1e-4))
_CUT_ABOVE = Reals(special=_LINE.special, plane=True)
_INSIDE_ONE = Reals(-0.95, 0.95, special=(0.0, 1e-4), plane=True)
_POSITIVE = Reals(0.05, 20.0, special=(1.0,), log=True, plane=True)
_NONZERO = Reals(0.1, 10.0, special=(-1.0, 1.0), log=True, signed=True)
_STEPS = Reals(special=(0.0, -1.0, 2.0, 0.5, 1.5))


def unary(
    name: str, function: Callable[[Array], Any], domain: Reals, *aliases: str, **options: Any
) -> Op:
    """An elementwise operator of one array, without parameters."""
    decorate = define(name=name, domain=domain, aliases=aliases, elementwise=True, **options)
    return decorate(lambda x: function(x))


def _by_direction(x: Array) -> Array:
    """|x|, for kernels that take its slope as x / |x|."""
    return jnp.real(x * (jnp.conj(x) / jnp.abs(x)))


_holomorphic = partial(unary, complex=True)

sin = _holomorphic("sin", jnp.sin, _LINE)
cos = _holomorphic("cos", jnp.cos, _LINE)
tan = _holomorphic("tan", jnp.tan, Reals(-1.4, 1.4))
sinh = _holomorphic("sinh", jnp.sinh, _LINE)
cosh = _holomorphic("cosh", jnp.cosh, _LINE)
tanh = _holomorphic("tanh", jnp.tanh, Reals(special=(0.0, -25.0, 25.0)))
arcsin = _holomorphic("arcsin", jnp.arcsin, _INSIDE_ONE, "asin")
arccos = _holomorphic("arccos", jnp.arccos, _INSIDE_ONE, "acos")
arctan = _holomorphic("arctan", jnp.arctan, _CUT_ABOVE, "atan")
arcsinh = _holomorphic("arcsinh", jnp.arcsinh, _CUT_ABOVE, "asinh")
arccosh = _holomorphic("arccosh", jnp.arccosh, Reals(1.1, 10.0, special=(), plane=True), "acosh")
arctanh = _holomorphic("arctanh", jnp.arctanh, _INSIDE_ONE, "atanh")
exp = _holomorphic("exp", jnp.exp, _LINE)
exp2 = _holomorphic("exp2", jnp.exp2, _LINE)
expm1 = _holomorphic("expm1", jnp.expm1, Reals(special=(0.0, 1e-4, -45.0)))
log = _holomorphic("log", jnp.log, _POSITIVE)
log2 = _holomorphic("log2", jnp.log2, _POSITIVE)
log10 = _holomorphic("log10", jnp.log10, _POSITIVE)
log1p = _holomorphic("log1p", jnp.log1p, Reals(-0.9, 5.0, special=(0.0, 1e-4), plane=True))
sqrt = _holomorphic("sqrt", jnp.sqrt, _POSITIVE)
cbrt = unary("cbrt", jnp.cbrt, _NONZERO)
rsqrt = _holomorphic("rsqrt", lax.rsqrt, _POSITIVE)
rcbrt = unary("rcbrt", lambda x: 1 / jnp.cbrt(x), _NONZERO)
square = _holomorphic("square", jnp.square, _LINE)
reciprocal = _holomorphic("reciprocal", lambda x: 1 / x, _NONZERO)
negative = _holomorphic("negative", jnp.negative, _LINE, "neg")
absolute = unary("abs", jnp.abs, _LINE, "absolute", "fabs", complex=True, formulas=[_by_direction])
radians = unary("radians", jnp.radians, _LINE, "deg2rad")
degrees = unary("degrees", jnp.degrees, _LINE, "rad2deg")
sinc = unary("sinc", jnp.sinc, Reals(special=(0.0, 1.0, -2.0)))

floor = unary("floor", jnp.floor, _STEPS)
ceil = unary("ceil", jnp.ceil, _STEPS)
trunc = unary("trunc", jnp.trunc, _STEPS, "fix")
round = unary("round", jnp.round, _STEPS, "rint")
sign = unary("sign", jnp.sign, _LINE)
frac = unary("frac", lambda x: x - jnp.trunc(x), _STEPS)


@define(
    domain=Reals(special=(-1.0, 0.0, 1.0)),
    samples=[Sample((41,)), Sample((41,), min=0.0, max=None), Sample((41,), min=None, max=0.5)],
    aliases=["clamp"],
    elementwise=True,
)
def clip(x: Array, *, min: float | None = -1.0, max: float | None = 1.0) -> Array:
    """x, held between two bounds."""
    return jnp.clip(x, min, max)
