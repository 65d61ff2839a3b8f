"""Elementwise functions of several arguments, which broadcast."""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import Array

from gradoracle._core.domains import Integers, Reals, Sample
from gradoracle._core.op import Op, define

_LINE = Reals()
_NONZERO = Reals(0.25, 4.0, special=(-1.0, 1.0), log=True, signed=True)
_TIED = Reals(special=(0.0, 1.0))
_FAR_APART = Reals(special=(0.0, 1.0, -40.0))
_BASES = Reals(0.25, 4.0, special=(1.0, 2.0), log=True, plane=True)
_SCALED = [Sample((41,), (41,), (41,)), Sample((41,), (41,), (41,), value=-0.3)]


def binary(
    name: str, function: Callable[[Array, Array], Any], domain: Any, *aliases: str, **options: Any
) -> Op:
    """An elementwise operator of two arrays, without parameters."""
    decorate = define(name=name, domain=domain, aliases=aliases, elementwise=True, **options)
    return decorate(lambda a, b: function(a, b))


add = binary("add", jnp.add, _LINE, complex=True)
subtract = binary("subtract", jnp.subtract, _LINE, "sub", complex=True)
multiply = binary("multiply", jnp.multiply, _LINE, "mul", complex=True)
divide = binary("divide", jnp.divide, [_LINE, _NONZERO], "div", "true_divide", complex=True)
power = binary("power", jnp.power, [_BASES, Reals(special=(0.0, 1.0, 2.0))], "pow", complex=True)
mod = binary("mod", jnp.mod, [_LINE, _NONZERO], "remainder")
fmod = binary("fmod", jnp.fmod, [_LINE, _NONZERO])
maximum = binary("maximum", jnp.maximum, _TIED)
minimum = binary("minimum", jnp.minimum, _TIED)
fmax = binary("fmax", jnp.fmax, _TIED)
fmin = binary("fmin", jnp.fmin, _TIED)
copysign = binary("copysign", jnp.copysign, [_LINE, _NONZERO])
arctan2 = binary("arctan2", jnp.arctan2, [_NONZERO, _TIED], "atan2")
hypot = binary("hypot", jnp.hypot, [_TIED, _NONZERO])
logaddexp = binary("logaddexp", jnp.logaddexp, _FAR_APART)
logaddexp2 = binary("logaddexp2", jnp.logaddexp2, _FAR_APART)
ldexp = binary("ldexp", jnp.ldexp, [_LINE, Integers(-6, 7)])


def _lerp_from_end(start: Array, end: Array, weight: Array) -> Array:
    return end - (1 - weight) * (end - start)


def _lerp_by_weights(start: Array, end: Array, weight: Array) -> Array:
    return (1 - weight) * start + weight * end


@define(
    domain=[_LINE, _LINE, Reals(-0.5, 1.5, special=(0.0, 0.5, 1.0))],
    formulas=[_lerp_from_end, _lerp_by_weights],
    elementwise=True,
    complex=True,
)
def lerp(start: Array, end: Array, weight: Array) -> Array:
    """start + weight · (end − start)."""
    return start + weight * (end - start)


@define(samples=_SCALED, elementwise=True, complex=True)
def addcmul(x: Array, a: Array, b: Array, *, value: float = 1.0) -> Array:
    """x + value · a · b."""
    return x + value * a * b


@define(domain=[_LINE, _LINE, _NONZERO], samples=_SCALED, elementwise=True, complex=True)
def addcdiv(x: Array, a: Array, b: Array, *, value: float = 1.0) -> Array:
    """x + value · a / b."""
    return x + value * a / b
