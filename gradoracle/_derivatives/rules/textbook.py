"""The formulas of correct kernels. They set how much error is allowed, and never the reference."""

import math

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from gradoracle._derivatives.rules.elementary import logaddexp
from gradoracle._derivatives.rules.registry import COMPOSED, TEXTBOOK, Rule, with_slopes
from gradoracle._graph.primitives import Atom, above, division, stored
from gradoracle._graph.types import ArrayLike

# Many kernels take tanh as 2 · sigmoid(2x) − 1, so that near 0 its error is absolute.
_tanh = with_slopes(Atom(np.tanh, lax.tanh, absolute=1.0), lambda _, y: 1 - y * y)

# A cosine may be a shifted sine, so the derivatives of both may have absolute errors.
_shifted_cos: Rule = with_slopes(Atom(np.cos, lax.cos, absolute=1.0), lambda x, _: -_shifted_sin(x))
_shifted_sin: Rule = with_slopes(Atom(np.sin, lax.sin, absolute=1.0), lambda x, _: _shifted_cos(x))

# 1 − x² cancels beside 1. As (1 − x)(1 + x) it does not, but then its derivative does beside 0.
_one_minus_square = with_slopes(lambda x: 1 - x * x, lambda x, _: (1 - x) - (1 + x))

# A kernel may compute each slope s from the output, or as 1 less the other slope, and the next
# derivative from the rounded s.
_share = with_slopes(
    lambda a, b, y: 1 - (1 - lax.exp(a - y)),
    lambda a, b, y, s: s * (1 - s),
    lambda a, b, y, s: -s * (1 - s),
    None,
)


def _logaddexp_value(a: Array, b: Array) -> Array:
    return jnp.maximum(a, b) + lax.log(1 + lax.exp(-lax.abs(a - b)))


_logaddexp = with_slopes(_logaddexp_value, _share, lambda a, b, y: _share(b, a, y))

_MASKED = -1e9


def _share_of_a_state(a: Array, b: Array, y: Array) -> Array:
    """The forward-backward algorithm, as in CTC, takes exp(α + β − total).

    So the rounding of each step's result reaches the slopes, even where the result is just the
    larger operand. For a masked state that rounding is so large that exp would overflow.
    """
    return jnp.where(above(y, _MASKED), _share(a, b, stored(y, 0.0)), lax.logistic(a - b))


_logistic = with_slopes(lax.logistic, lambda _, y: y * (1 - y))


def _over_one_plus_exp(a: Array, x: Array) -> Array:
    """The quotient as it is written, or a sigmoid: on each side of 0, the less accurate one."""
    return jnp.where(above(x, 0.0), a / (1 + lax.exp(x)), a * _logistic(-x))


def _softplus_value(x: Array) -> Array:
    return jnp.maximum(x, 0.0) + lax.log(1 + lax.exp(-lax.abs(x)))


# A kernel may compute the slope s from the output, and the next derivative from the rounded s.
_softplus_slope = with_slopes(lambda x: 1 - lax.exp(-_softplus_value(x)), lambda _, s: s * (1 - s))
_softplus = with_slopes(_softplus_value, lambda x, _: _softplus_slope(x))

_power_from_output = with_slopes(
    jnp.power, lambda x, p, y: p * y / x, lambda x, p, y: y * lax.log(x)
)


def _power(x: Array, p: ArrayLike) -> Array:
    is_whole = isinstance(p, np.ndarray) and np.all(p == np.round(p))
    return NotImplemented if is_whole else _power_from_output(x, p)


def _modulo(floor: bool) -> Rule:
    return lambda a, b: a - division(a, b, floor=floor)[0] * b


_LOG_COTANGENT = -0.5


def _weight(x: Array, y: Array) -> Array:
    """exp(x − y). A kernel adds the log of the cotangent to −y, which rounds at that size."""
    return lax.exp((_LOG_COTANGENT - jnp.where(jnp.isfinite(y), y, 0.0)) + x - _LOG_COTANGENT)


def _running_logsumexp(x: Array, *, axis: int, reverse: bool) -> Array:
    """Kernels take the slopes as exp(xⱼ − yᵢ), from the rounded output y, even for one term."""
    combine = with_slopes(logaddexp, lambda a, _, y: _weight(a, y), lambda _, b, y: _weight(b, y))
    # A term that is 1024 lower adds nothing. Unlike −inf, it leaves the error estimate finite.
    return lax.associative_scan(combine, combine(x, lax.stop_gradient(x) - 1024.0), reverse, axis)


TEXTBOOK |= {
    "acos": with_slopes(lax.acos, lambda x, _: -lax.rsqrt(_one_minus_square(x))),
    "acosh": with_slopes(lax.acosh, lambda x, _: lax.rsqrt(x * x - 1)),
    "asin": with_slopes(lax.asin, lambda x, _: lax.rsqrt(_one_minus_square(x))),
    "asinh": with_slopes(lax.asinh, lambda x, _: lax.rsqrt(x * x + 1)),
    "atan": with_slopes(lax.atan, lambda x, _: 1 / (1 + x * x)),
    "atan2": lax.atan2,
    "atanh": with_slopes(lax.atanh, lambda x, _: 1 / _one_minus_square(x)),
    "copysign()": with_slopes(
        lambda x, sign: jnp.abs(x) * jnp.sign(sign), lambda x, _, y: y / x, None
    ),
    "cos": _shifted_cos,
    "cumlogsumexp": _running_logsumexp,
    "div": with_slopes(lambda a, b: a / b, lambda a, b, _: 1 / b, lambda a, b, _: -a / (b * b)),
    "exp_over_one_plus_exp()": _logistic,
    "expm1": with_slopes(lax.expm1, lambda _, y: y + 1),
    "hard_sigmoid()": lambda x: jnp.where(x > 3, 1.0, jnp.where(x > -3, x / 6 + 0.5, 0.0)),
    "hypot()": lambda a, b: lax.sqrt(a * a + b * b),
    "log_one_plus_exp()": _softplus,
    "logaddexp()": _logaddexp,
    "logaddexp2()": lambda a, b: _logaddexp(a * math.log(2), b * math.log(2)) / math.log(2),
    "logistic": _logistic,
    "one_plus_tanh()": lambda x: 1 + _tanh(x),
    "over_one_plus_exp()": _over_one_plus_exp,
    "pow": _power,
    "rem": _modulo(floor=False),
    "remainder()": _modulo(floor=True),
    "sin": with_slopes(lax.sin, lambda x, _: _shifted_cos(x)),
    "soft_sign()": lambda x: x / (1 + jnp.abs(x)),
    "softplus()": _softplus,
    "squareplus()": lambda x, b=4.0: (x + lax.sqrt(x * x + b)) / 2,
    "tanh": _tanh,
    "tanhshrink()": lambda x: x - _tanh(x),
}

COMPOSED |= {
    "logaddexp()": with_slopes(
        _logaddexp_value, _share_of_a_state, lambda a, b, y: _share_of_a_state(b, a, y)
    ),
    # A kernel for expm1 or log1p alone must be accurate near 0. In a longer formula it need not be.
    "expm1": with_slopes(lambda x: lax.exp(x) - 1, lambda _, y: y + 1),
    "log1p": lambda x, **_: lax.log(1 + x),
}
