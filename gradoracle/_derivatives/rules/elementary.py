"""Stable derivatives of the elementary functions: no cancellation, and no overflow on the way."""

import math
from collections.abc import Sequence
from functools import cache
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.custom_derivatives import SymbolicZero

from gradoracle._derivatives.rules.registry import (
    STABLE,
    Rule,
    nan_where,
    with_slopes,
    with_tangent,
)
from gradoracle._graph.primitives import Atom, above, equal, exact, side
from gradoracle._graph.types import ArrayLike

# Functions that level off. Each derivative is a product of factors that do not cancel.

logistic_slope: Rule = with_slopes(
    lambda x: lax.logistic(x) * lax.logistic(-x), lambda x, y: -y * tanh(0.5 * x)
)
tanh: Rule = with_slopes(lax.tanh, lambda x, _: 4 * logistic_slope(2 * x))
logistic: Rule = with_slopes(lax.logistic, lambda x, _: logistic_slope(x))
STABLE["expm1"] = with_slopes(lax.expm1, lambda x, _: lax.exp(x))


def _difference(a: Array, b: Array) -> Array:
    return jnp.where(equal(a, b) & ~jnp.isfinite(a), 0.0, a - b)


logaddexp = STABLE["logaddexp()"] = with_slopes(
    lambda a, b: jnp.maximum(a, b) + lax.log1p(lax.exp(-lax.abs(_difference(a, b)))),
    lambda a, b, _: logistic(a - b),
    lambda a, b, _: logistic(b - a),
)
STABLE["logaddexp2()"] = with_slopes(
    lambda a, b: jnp.maximum(a, b) + lax.log1p(lax.exp2(-lax.abs(_difference(a, b)))) / math.log(2),
    lambda a, b, _: logistic((a - b) * math.log(2)),
    lambda a, b, _: logistic((b - a) * math.log(2)),
)

# Quotients and logarithms. JAX squares the divisor, which overflows long before the quotient.


def _quotient_tangent(y: Array, operands: Sequence[Array], tangents: Any) -> Array:
    b, (da, db) = operands[1], tangents
    if isinstance(db, SymbolicZero):
        return da / b
    term = db * -quotient(y, b)
    return term if isinstance(da, SymbolicZero) else da * quotient(1.0, b) + term


quotient: Rule = with_tangent(lambda a, b: a / b, _quotient_tangent)
"""a / b, with derivatives that never square b."""
log = STABLE["log"] = with_slopes(lax.log, lambda x, _: quotient(nan_where(above(0.0, x)), x))
log1p = STABLE["log1p"] = with_slopes(
    lax.log1p, lambda x, _: quotient(nan_where(above(-1.0, x)), 1 + x)
)
sqrt: Rule = with_slopes(lax.sqrt, lambda x, _: 0.5 * rsqrt(x))
rsqrt: Rule = with_slopes(lax.rsqrt, lambda x, y: -0.5 * quotient(y, x))
cbrt: Rule = with_slopes(lax.cbrt, lambda x, y: quotient(1 / 3, y * y))

# Polar coordinates. The derivatives of the angle's cosine and sine are products of the two.

_hypot = Atom(np.hypot, jnp.hypot, roundings=1.0)
hypot: Rule = with_slopes(_hypot, lambda a, b, _: _cosine(a, b), lambda a, b, _: _cosine(b, a))
_cosine: Rule = with_slopes(
    lambda a, b: a / _hypot(a, b),
    lambda a, b, _: _cosine(b, a) * quotient(_cosine(b, a), hypot(a, b)),
    lambda a, b, y: -y * quotient(_cosine(b, a), hypot(a, b)),
)
STABLE["atan2"] = with_slopes(
    lambda a, b: lax.atan2(*jnp.broadcast_arrays(a, b)),
    lambda a, b, _: quotient(_cosine(b, a), hypot(a, b)),
    lambda a, b, _: -quotient(_cosine(a, b), hypot(a, b)),
)

# Inverse functions.

_one_minus_square = with_slopes(lambda x: (1 - x) * (1 + x), lambda x, _: -2 * x)
STABLE["asin"] = with_slopes(lax.asin, lambda x, _: rsqrt(_one_minus_square(x)))
STABLE["acos"] = with_slopes(lax.acos, lambda x, _: -rsqrt(_one_minus_square(x)))
STABLE["atanh"] = with_slopes(
    lax.atanh, lambda x, _: quotient(nan_where(above(lax.abs(x), 1.0)), _one_minus_square(x))
)
STABLE["acosh"] = with_slopes(lax.acosh, lambda x, _: rsqrt(x - 1) * rsqrt(x + 1))
STABLE["asinh"] = with_slopes(lax.asinh, lambda x, _: _cosine(1.0, x))
STABLE["atan"] = with_slopes(lax.atan, lambda x, _: lax.square(_cosine(1.0, x)))

# Powers.


_nearest_whole = Atom(np.rint, jnp.rint, roundings=0.0)  # Unlike `round`, this marks no jump.


def _minus_one_value(x: Array, p: Array) -> Array:
    """p − 1. It is exact for a whole p, the only valid kind if a real base is not positive."""
    if jnp.iscomplexobj(x):
        return jnp.where(equal(exact(_nearest_whole(exact(p.real))), p), exact(p - 1), p - 1)
    return jnp.where(above(x, 0.0), p - 1, exact(p - 1))


_minus_one = with_slopes(_minus_one_value, None, lambda x, p, _: 1.0)


@cache
def _power_log(k: int) -> Rule:
    """x**p · log(x)**k. Every derivative of a power, in x or in p, is a sum of such terms."""

    def value(x: Array, p: Array) -> Array:
        y = jnp.power(x, p)
        return y * lax.log(jnp.where(equal(x, 0) & above(p.real, 0), 1.0, x)) ** k if k else y

    def along_base(x: Array, p: Array, _: Array) -> Array:
        # x**0 is constant, also at 0, where x**-1 would make its slope 0 · inf.
        lower = jnp.where(equal(x, 0) & equal(p, 0), p, _minus_one(x, p))
        slope = p * _power_log(k)(x, lower)
        return slope + k * _power_log(k - 1)(x, p - 1) if k else slope

    return with_slopes(value, along_base, lambda x, p, _: _power_log(k + 1)(x, p))


def power(x: Array, p: ArrayLike) -> Array:
    """x**p, for real or complex operands."""
    if isinstance(p, np.ndarray) and p.ndim == 0 and abs(p) <= 64 and p == int(p.real):
        return lax.integer_pow(x, int(p.real))
    return _power_log(0)(x, p)


# Signs and exponents, which JAX takes from the bits.

_scaled = Atom(lambda x, n: np.ldexp(x, np.clip(n, -4096, 4096).astype(int)), roundings=0.0)
STABLE["ldexp()"] = with_slopes(
    lambda x, n: _scaled(x, exact(n)), lambda x, n, _: _scaled(1.0, exact(n)), None
)
_sign_bit = Atom(lambda x: np.copysign(1.0, x), lambda x: jnp.copysign(1.0, x), roundings=0.0)


def _copysign(x: Array, sign: Array) -> Array:
    x, sign = (jnp.asarray(a, jnp.result_type(x, sign, float)) for a in (x, sign))
    turn = side(sign, 0.0, "copysign")
    turn = jnp.where(above(lax.abs(turn), 0.0), turn, exact(_sign_bit(exact(sign))))
    size = STABLE["abs"](x)
    return jnp.where(above(turn, 0.0), size, -size)


STABLE.update(cbrt=cbrt, div=quotient, logistic=logistic, rsqrt=rsqrt, sqrt=sqrt, tanh=tanh)
STABLE.update(pow=power, log2=lambda x, **_: log(x) / math.log(2))
STABLE.update({"copysign()": _copysign, "hypot()": hypot})
