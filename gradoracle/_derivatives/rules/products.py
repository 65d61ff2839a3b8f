"""Products. The stable rules only multiply; the textbook's divide the product by each factor."""

from functools import partial
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from gradoracle._derivatives.rules.registry import STABLE, TEXTBOOK, Rule, rule, with_tangent


@rule(STABLE, "reduce_prod", complex=True)
def _product(x: Array, *, axes: tuple[int, ...], **_: Any) -> Array:
    if x.size == 0:
        return lax.reduce_prod(lax.stop_gradient(x), axes)
    x = jnp.moveaxis(x, axes, range(len(axes)))
    x = x.reshape(-1, *x.shape[len(axes) :])
    while len(x) > 1:
        half = len(x) // 2
        x = jnp.concatenate([x[:half] * x[half : 2 * half], x[2 * half :]])
    return x[0]


@rule(STABLE, "cumprod", complex=True)
def _running_product(x: Array, *, axis: int, reverse: bool) -> Array:
    return lax.associative_scan(lax.mul, x, reverse, axis)


@rule(TEXTBOOK, "reduce_prod")
def _textbook_product(x: Array, *, axes: tuple[int, ...], **_: Any) -> Array:
    return _by_division(partial(_product, axes=axes), lambda t: lax.reduce_sum(t, axes), x)


@rule(TEXTBOOK, "cumprod")
def _textbook_running_product(x: Array, *, axis: int, reverse: bool) -> Array:
    multiply = partial(_running_product, axis=axis, reverse=reverse)
    return _by_division(multiply, lambda t: lax.cumsum(t, axis, reverse), x)


def _by_division(multiply: Rule, add: Rule, x: Array) -> Array:
    """A product y whose slopes are y / xᵢ. `add` sums over the same elements as `multiply`."""
    return with_tangent(multiply, lambda y, xs, ts: y * add(ts[0] / xs[0]))(x)
