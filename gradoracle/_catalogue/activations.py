"""Activation functions."""

from typing import Any

import jax.numpy as jnp
from jax import Array, lax, nn

from gradoracle._catalogue.elementary import unary
from gradoracle._core.domains import Reals, Sample
from gradoracle._core.op import define

_WITH_TAILS = Reals(-5.0, 5.0, special=(0.0, -40.0, 40.0, -12.0, 12.0))


def _kinks(*points: float) -> Reals:
    reach = max(3.0, 1.5 * max(map(abs, points)))
    return Reals(-reach, reach, special=points)


def _default_and(**params: Any) -> list[Sample]:
    """Samples with the default parameters, and with these."""
    return [Sample((41,)), Sample((41,), **params)]


relu = unary("relu", nn.relu, _kinks(0.0))
relu6 = unary("relu6", nn.relu6, _kinks(0.0, 6.0))
squared_relu = unary("squared_relu", lambda x: jnp.square(nn.relu(x)), _kinks(0.0), "relu2")
selu = unary("selu", nn.selu, _WITH_TAILS)
sigmoid = unary("sigmoid", lax.logistic, _WITH_TAILS, "expit", "logistic", complex=True)
log_sigmoid = unary("log_sigmoid", nn.log_sigmoid, _WITH_TAILS, "logsigmoid", "log_expit")
silu = unary("silu", nn.silu, _WITH_TAILS, "swish")
quick_gelu = unary("quick_gelu", lambda x: x * lax.logistic(1.702 * x), _WITH_TAILS)
mish = unary("mish", nn.mish, _WITH_TAILS)
softsign = unary("softsign", nn.soft_sign, _WITH_TAILS, "soft_sign")
tanhshrink = unary("tanhshrink", lambda x: x - jnp.tanh(x), _WITH_TAILS)
hardsigmoid = unary("hardsigmoid", nn.hard_sigmoid, _kinks(-3.0, 0.0, 3.0), "hard_sigmoid")
hardswish = unary("hardswish", nn.hard_swish, _kinks(-3.0, 0.0, 3.0), "hard_swish", "hard_silu")
sparse_plus = unary("sparse_plus", nn.sparse_plus, _kinks(-1.0, 0.0, 1.0))
sparse_sigmoid = unary("sparse_sigmoid", nn.sparse_sigmoid, _kinks(-1.0, 0.0, 1.0))


@define(samples=_default_and(negative_slope=0.25), aliases=["leakyrelu"], elementwise=True)
def leaky_relu(x: Array, *, negative_slope: float = 0.01) -> Array:
    """x where it is positive, and negative_slope · x elsewhere."""
    return jnp.where(x > 0, x, negative_slope * x)


@define(
    domain=[Reals(), Reals(0.05, 0.5, special=())],
    samples=[Sample((2, 3, 5), (3,)), Sample((7,), (1,))],
)
def prelu(x: Array, weight: Array) -> Array:
    """leaky_relu with a learned slope: one for all elements, or one a channel along axis 1."""
    slope = weight.reshape(() if weight.size == 1 else (-1, *[1] * (x.ndim - 2)))
    return jnp.where(x > 0, x, slope * x)


@define(domain=_WITH_TAILS, samples=_default_and(alpha=0.5), elementwise=True)
def elu(x: Array, *, alpha: float = 1.0) -> Array:
    """x where it is positive, and α · (exp(x) − 1) elsewhere."""
    return nn.elu(x, alpha)


@define(domain=_WITH_TAILS, samples=_default_and(alpha=1.5), elementwise=True)
def celu(x: Array, *, alpha: float = 1.0) -> Array:
    """x where it is positive, and α · (exp(x / α) − 1) elsewhere."""
    return alpha * nn.elu(x / alpha)


@define(domain=_WITH_TAILS, samples=_default_and(approximate="tanh"), elementwise=True)
def gelu(x: Array, *, approximate: str = "none") -> Array:
    """x · Φ(x), or with approximate="tanh", x · (1 + tanh(√(2/π) · (x + 0.044715 x³))) / 2."""
    if approximate not in ("none", "tanh"):
        raise ValueError(f"approximate must be 'none' or 'tanh', not {approximate!r}")
    return nn.gelu(x, approximate == "tanh")


@define(domain=_WITH_TAILS, samples=_default_and(beta=0.5), aliases=["softrelu"], elementwise=True)
def softplus(x: Array, *, beta: float = 1.0) -> Array:
    """log(1 + exp(βx)) / β."""
    return nn.softplus(x) if beta == 1 else nn.softplus(beta * x) / beta


@define(domain=_WITH_TAILS, samples=_default_and(b=1.0), elementwise=True)
def squareplus(x: Array, *, b: float = 4.0) -> Array:
    """(x + √(x² + b)) / 2."""
    return nn.squareplus(x, b)


@define(
    domain=_kinks(-1.0, 0.0, 1.0),
    samples=_default_and(min_val=-0.5, max_val=2.0),
    aliases=["hard_tanh"],
    elementwise=True,
)
def hardtanh(x: Array, *, min_val: float = -1.0, max_val: float = 1.0) -> Array:
    """x, held between min_val and max_val."""
    return jnp.clip(x, min_val, max_val)


@define(domain=_kinks(-0.5, 0.0, 0.5), samples=_default_and(lambd=1.25), elementwise=True)
def hardshrink(x: Array, *, lambd: float = 0.5) -> Array:
    """0 where |x| ≤ λ, and x elsewhere."""
    return jnp.where((x >= -lambd) & (x <= lambd), 0.0, x)


@define(domain=_kinks(-0.5, 0.0, 0.5), samples=_default_and(lambd=1.25), elementwise=True)
def softshrink(x: Array, *, lambd: float = 0.5) -> Array:
    """x, moved towards 0 by λ, and no further."""
    return jnp.where(x > lambd, x - lambd, jnp.where(x >= -lambd, 0.0, x + lambd))


@define(domain=_kinks(0.0, 1.0), samples=_default_and(threshold=-0.5, value=2.0), elementwise=True)
def threshold(x: Array, *, threshold: float = 1.0, value: float = 0.0) -> Array:
    """value where x ≤ threshold, and x elsewhere."""
    return jnp.where(x <= threshold, value, x)
