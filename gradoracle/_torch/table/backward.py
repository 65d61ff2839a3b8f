"""Backward operators, which a definition calls when it takes a gradient itself, as for a penalty.

PyTorch decomposes most of them. Those here are the derivative of its forward's lowering.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from gradoracle._catalogue import lookup
from gradoracle._torch.table import lowerings, lowers

_TINY = 1e-35
"""A ReLU's result is exactly 0 where it is off, and that is no tie with a threshold of 0."""


def _pulled(
    function: Callable[..., Array], inputs: Sequence[Any], cotangent: Array, wanted: Sequence[bool]
) -> list[Array]:
    gradients = jax.vjp(function, *inputs)[1](cotangent)
    return [gradient for gradient, is_wanted in zip(gradients, wanted) if is_wanted]


@lowers("threshold_backward", exact=True)
def _threshold(cotangent: Array, x: Array, threshold: float) -> Array:
    return jnp.where(x <= threshold + _TINY, 0.0, cotangent)


@lowers("convolution_backward")
def _convolution(cotangent: Array, x: Array, weight: Array, _: Any, *options: Any) -> list[Array]:
    def forward(*inputs: Array) -> Array:
        return lowerings()["convolution"][0].functions[0](*inputs, *options[:-1])

    return _pulled(forward, (x, weight, jnp.zeros(cotangent.shape[1])), cotangent, options[-1])


@lowers("native_layer_norm_backward")
def _layer_norm(cotangent: Array, x: Array, shape: Any, mean: Any, scale: Array, *rest: Any) -> Any:
    """`mean` and `scale` have no gradient in PyTorch, so they only tell what the epsilon was."""
    weight, bias, wanted = rest
    eps = jax.lax.stop_gradient(scale**-2 - jnp.var(x, tuple(range(-len(shape), 0)), keepdims=True))

    def forward(*inputs: Array) -> Array:
        return lookup("layer_norm")(*inputs, eps=eps, normalized_shape=shape)

    return _pulled(forward, (x, weight, bias), cotangent, wanted)
