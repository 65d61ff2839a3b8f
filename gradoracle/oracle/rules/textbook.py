"""The formulas that sound kernels use. Their rounding error is allowed, their value is not used."""

import jax.numpy as jnp
from jax import lax

from gradoracle.oracle.markers import division
from gradoracle.oracle.rules.registry import COMPOSED, TEXTBOOK, Rule, with_slopes

_logaddexp: Rule = with_slopes(
    lambda a, b: jnp.maximum(a, b) + lax.log(1 + lax.exp(-lax.abs(a - b))),
    lambda a, b, y: lax.exp(a - y),
    lambda a, b, y: lax.exp(b - y),
)
_softplus = with_slopes(
    lambda x: jnp.maximum(x, 0.0) + lax.log(1 + lax.exp(-lax.abs(x))),
    lambda _, y: 1 - lax.exp(-y),
)


def _modulo(floor: bool) -> Rule:
    return lambda a, b: a - division(a, b, floor=floor)[0] * b


TEXTBOOK.update(
    {
        "acos": with_slopes(lax.acos, lambda x, _: -lax.rsqrt(1 - x * x)),
        "acosh": with_slopes(lax.acosh, lambda x, _: lax.rsqrt(x * x - 1)),
        "asin": with_slopes(lax.asin, lambda x, _: lax.rsqrt(1 - x * x)),
        "asinh": with_slopes(lax.asinh, lambda x, _: lax.rsqrt(x * x + 1)),
        "atan": with_slopes(lax.atan, lambda x, _: 1 / (1 + x * x)),
        "atan2": lax.atan2,
        "atanh": with_slopes(lax.atanh, lambda x, _: 1 / (1 - x * x)),
        "div": with_slopes(lambda a, b: a / b, lambda a, b, _: 1 / b, lambda a, b, _: -a / (b * b)),
        "expm1": with_slopes(lax.expm1, lambda _, y: y + 1),
        "hypot()": lambda a, b: lax.sqrt(a * a + b * b),
        "logaddexp()": _logaddexp,
        "logistic": with_slopes(lax.logistic, lambda _, y: y * (1 - y)),
        "rem": _modulo(floor=False),
        "remainder()": _modulo(floor=True),
        "softplus()": _softplus,
        "tanh": with_slopes(lax.tanh, lambda _, y: 1 - y * y),
    }
)

# As whole operators these exist to be accurate near 0 or in the tail, so they must be.
COMPOSED.update(
    {
        "erfc": lambda x, **_: 1 - lax.erf(x),
        "expm1": with_slopes(lambda x: lax.exp(x) - 1, lambda _, y: y + 1),
        "log1p": lambda x, **_: lax.log(1 + x),
    }
)
