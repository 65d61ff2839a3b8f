"""Activation functions."""

import jax.numpy as jnp
from jax import Array, lax, nn

from gradoracle._domains import Reals, Sample
from gradoracle._op import define

_WITH_TAILS = Reals(-5.0, 5.0, special=(0.0, -40.0, 40.0))


@define(elementwise=True)
def relu(x: Array) -> Array:
    """max(x, 0)."""
    return nn.relu(x)


@define(elementwise=True)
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


@define(domain=_WITH_TAILS, aliases=["expit", "logistic"], elementwise=True)
def sigmoid(x: Array) -> Array:
    """1 / (1 + exp(−x))."""
    return lax.logistic(x)


@define(domain=_WITH_TAILS, aliases=["softrelu"], elementwise=True)
def softplus(x: Array, *, beta: float = 1.0) -> Array:
    """log(1 + exp(βx)) / β."""
    return nn.softplus(x) if beta == 1 else nn.softplus(beta * x) / beta
