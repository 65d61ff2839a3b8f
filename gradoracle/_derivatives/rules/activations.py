"""Activations whose plain formula cancels. The others need only the rules for their steps."""

import math
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from gradoracle._derivatives.rules.elementary import (
    hypot,
    logaddexp,
    logistic,
    quotient,
    sqrt,
    tanh,
)
from gradoracle._derivatives.rules.kinks import absolute
from gradoracle._derivatives.rules.registry import STABLE, Rule, with_slopes
from gradoracle._graph.primitives import above


def _tanhshrink(x: Array) -> Array:
    """x − tanh(x); near 0 as (x cosh x − sinh x) / cosh x, whose series has no cancellation."""
    series: Any = 0.0
    for n in range(10, 0, -1):
        series = (series + 2 * n / math.factorial(2 * n + 1)) * (x * x)
    return jnp.where(above(lax.abs(x), 1.0), x - lax.tanh(x), x * series / lax.cosh(x))


def _radius(x: Array, b: Array) -> Array:
    return hypot(x, sqrt(b))


def _squareplus_value(x: Array, b: Array) -> Array:
    far = _radius(x, b) + lax.abs(x)
    return 0.5 * jnp.where(above(0.0, x), b / far, far)


_inverse_radius: Rule = with_slopes(
    lambda x, b: 1 / _radius(x, b),
    lambda x, b, y: -(x * y) * y * y,
    lambda x, b, y: -0.5 * y * y * y,
)
_squareplus_slope = with_slopes(
    lambda x, b: _squareplus_value(x, b) / _radius(x, b),
    lambda x, b, _: 0.5 * b * _inverse_radius(x, b) ** 3,
    lambda x, b, _: -0.25 * x * _inverse_radius(x, b) ** 3,
)
_squareplus = with_slopes(
    _squareplus_value,
    lambda x, b, _: _squareplus_slope(x, b),
    lambda x, b, _: 0.25 * _inverse_radius(x, b),
)

STABLE |= {
    "exp_over_one_plus_exp()": logistic,
    "log_one_plus_exp()": lambda x: logaddexp(x, 0.0),
    "over_one_plus_exp()": lambda a, x: a * logistic(-x),
    "one_plus_tanh()": lambda x: 2 * logistic(2 * x),
    "soft_sign()": with_slopes(
        lambda x: x / (1 + lax.abs(x)), lambda x, _: lax.square(quotient(1.0, 1 + absolute(x)))
    ),
    "squareplus()": lambda x, b=4.0: _squareplus(x, b),
    "tanhshrink()": with_slopes(_tanhshrink, lambda x, _: lax.square(tanh(x))),
}
