"""Reductions."""

import jax.numpy as jnp
from jax import Array

from gradoracle._domains import Sample
from gradoracle._op import define

Axis = int | tuple[int, ...] | None

_SAMPLES = [Sample((3, 5)), Sample((3, 5), axis=1), Sample((2, 3, 4), axis=(0, 2), keepdims=True)]


@define(samples=_SAMPLES)
def sum(x: Array, *, axis: Axis = None, keepdims: bool = False) -> Array:
    """Σ x."""
    return jnp.sum(x, axis, keepdims=keepdims)


@define(samples=_SAMPLES)
def mean(x: Array, *, axis: Axis = None, keepdims: bool = False) -> Array:
    """Σ x / n."""
    return jnp.mean(x, axis, keepdims=keepdims)
