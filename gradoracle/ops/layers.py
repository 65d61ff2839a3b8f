"""Dense layers."""

import jax.numpy as jnp
from jax import Array, nn

from gradoracle._domains import Sample
from gradoracle._op import define


@define(samples=[Sample((3, 5), (5, 4)), Sample((2, 3, 5), (5, 2)), Sample((5,), (5,))])
def matmul(a: Array, b: Array) -> Array:
    """a @ b."""
    return jnp.matmul(a, b)


@define(samples=[Sample((3, 5), (4, 5), (4,)), Sample((2, 3, 5), (4, 5))], aliases=["dense"])
def linear(x: Array, weight: Array, bias: Array | None = None) -> Array:
    """x @ weightᵀ + bias."""
    return x @ weight.T if bias is None else x @ weight.T + bias


@define(samples=[Sample((3, 7)), Sample((4, 3), axis=0)])
def softmax(x: Array, *, axis: int = -1) -> Array:
    """exp(x) / Σ exp(x)."""
    return nn.softmax(x, axis)
