"""Stable derivatives for complex operands, on the principal branch in all four quadrants."""

import math

import jax.numpy as jnp
from jax import Array, lax

from gradoracle._derivatives.rules.elementary import (
    hypot,
    logistic,
    logistic_slope,
    power,
    quotient,
    rsqrt,
    sqrt,
    tanh,
)
from gradoracle._derivatives.rules.registry import (
    OF_COMPLEX,
    STABLE,
    Rule,
    with_slopes,
)
from gradoracle._graph.primitives import equal

# The slope of an inverse function is a product of one factor for each branch point. Squaring z
# instead would overflow, and would move the cuts of arccosh. A real number is always subtracted
# and never added, which keeps the sign of a zero, and so the side of a cut that the value took.


def _turned(z: Array) -> Array:
    """i z, with the signs of zeros kept."""
    return lax.complex(-z.imag, z.real)


def _root_slope(value: Rule, sign: int) -> Rule:
    """A slope g with g′ = ±z g³. The product rule would cancel beside 0."""
    return with_slopes(value, lambda z, g: sign * (z * g) * lax.square(g))


def _inverse_root(z: Array) -> Array:
    return lax.rsqrt(-(z - 1)) * lax.rsqrt(z - -1)


def _inverse_product(z: Array) -> Array:
    return 1 / (1 - z) / (1 + z)


_asin_slope = _root_slope(_inverse_root, 1)
_asinh_slope = _root_slope(lambda z: _inverse_root(_turned(z)), -1)
_acosh_slope = _root_slope(lambda z: lax.rsqrt(z - 1) * lax.rsqrt(z - -1), -1)
_atanh_slope = with_slopes(_inverse_product, lambda z, g: 2 * (z * g) * g)
_atan_slope = with_slopes(lambda z: _inverse_product(_turned(z)), lambda z, g: -2 * (z * g) * g)
log = with_slopes(lax.log, lambda z, _: quotient(1.0, z))


def _direction(z: Array) -> Array:
    """z / |z|, and 0 at 0. JAX gives it the slope 0, as it does a real sign."""
    size = hypot(z.real, z.imag)
    unit = lax.complex(quotient(z.real, size), quotient(z.imag, size))
    return jnp.where(equal(size, 0.0), 0.0, unit)


OF_COMPLEX |= {
    "acos": with_slopes(lax.acos, lambda z, _: -_asin_slope(z)),
    "acosh": with_slopes(lax.acosh, lambda z, _: _acosh_slope(z)),
    "asin": with_slopes(lax.asin, lambda z, _: _asin_slope(z)),
    "asinh": with_slopes(lax.asinh, lambda z, _: _asinh_slope(z)),
    "atan": with_slopes(lax.atan, lambda z, _: _atan_slope(z)),
    "atanh": with_slopes(lax.atanh, lambda z, _: _atanh_slope(z)),
    "div": quotient,
    "expm1": STABLE["expm1"],
    "log": log,
    "log1p": with_slopes(lax.log1p, lambda z, _: quotient(1.0, 1 + z)),
    "log2": lambda z, **_: log(z) / math.log(2),
    "logistic": logistic,
    "pow": power,
    "rsqrt": rsqrt,
    "sign": _direction,
    "sqrt": sqrt,
    "tan": with_slopes(lax.tan, lambda z, _: 4 * logistic_slope(2j * z)),
    "tanh": tanh,
}
