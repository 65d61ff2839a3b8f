"""Dense layers, recurrent cells and the softmax family."""

import jax.numpy as jnp
from jax import Array, nn

from gradoracle._catalogue._tensors import masked, spread, tied
from gradoracle._core.domains import Sample
from gradoracle._core.op import define

_SCORES = [
    Sample((3, 7)),
    Sample((4, 3), axis=0),
    Sample((2, 67)),
    Sample((3, 5), prepare=spread, label="saturated"),
    Sample((3, 5), prepare=tied, label="ties"),
    Sample((0, 3), label="empty"),
]
_MASKED = Sample((3, 5), prepare=masked, label="masked")


@define(
    samples=[
        Sample((3, 5), (5, 4)),
        Sample((2, 3, 5), (5, 2)),
        Sample((5,), (5,)),
        Sample((2, 1, 2, 3), (3, 3, 2), label="broadcast"),
        Sample((3, 0), (0, 2), label="empty"),
    ],
    complex=True,
)
def matmul(a: Array, b: Array) -> Array:
    """a @ b."""
    return jnp.matmul(a, b)


@define(samples=[Sample((3, 5), (4, 5), (4,)), Sample((2, 3, 5), (4, 5))], aliases=["dense"])
def linear(x: Array, weight: Array, bias: Array | None = None) -> Array:
    """x @ weightᵀ + bias."""
    return x @ weight.T if bias is None else x @ weight.T + bias


@define(samples=[Sample((3, 2), (3, 4), (2, 2, 4), (2,))])
def bilinear(a: Array, b: Array, weight: Array, bias: Array | None = None) -> Array:
    """yₖ = aᵀ weightₖ b + biasₖ."""
    y = jnp.einsum("...i,kij,...j->...k", a, weight, b)
    return y if bias is None else y + bias


@define(samples=[*_SCORES, _MASKED])
def softmax(x: Array, *, axis: int = -1) -> Array:
    """exp(x) / Σ exp(x)."""
    return nn.softmax(x, axis)


@define(samples=[*_SCORES, _MASKED], aliases=["logsoftmax"])
def log_softmax(x: Array, *, axis: int = -1) -> Array:
    """x − log Σ exp(x)."""
    return nn.log_softmax(x, axis)


@define(samples=_SCORES[:2])
def softmin(x: Array, *, axis: int = -1) -> Array:
    """softmax(−x)."""
    return nn.softmax(-x, axis)


@define(domain=(-1, 1), samples=[Sample((2, 3), (2, 2), (2, 2), (8, 3), (8, 2), (8,), (8,))])
def lstm_cell(
    x: Array,
    h: Array,
    c: Array,
    weight_ih: Array,
    weight_hh: Array,
    bias_ih: Array | None = None,
    bias_hh: Array | None = None,
) -> tuple[Array, Array]:
    """The next (h, c) of an LSTM whose gates are in the order input, forget, cell, output."""
    i, f, g, o = jnp.split(linear(x, weight_ih, bias_ih) + linear(h, weight_hh, bias_hh), 4, -1)
    c = nn.sigmoid(f) * c + nn.sigmoid(i) * jnp.tanh(g)
    return nn.sigmoid(o) * jnp.tanh(c), c


@define(domain=(-1, 1), samples=[Sample((2, 3), (2, 2), (6, 3), (6, 2), (6,), (6,))])
def gru_cell(
    x: Array,
    h: Array,
    weight_ih: Array,
    weight_hh: Array,
    bias_ih: Array | None = None,
    bias_hh: Array | None = None,
) -> Array:
    """The next h of a GRU whose gates are in the order reset, update, new."""
    x_reset, x_update, x_new = jnp.split(linear(x, weight_ih, bias_ih), 3, -1)
    h_reset, h_update, h_new = jnp.split(linear(h, weight_hh, bias_hh), 3, -1)
    new, update = jnp.tanh(x_new + nn.sigmoid(x_reset + h_reset) * h_new), x_update + h_update
    return nn.sigmoid(-update) * new + nn.sigmoid(update) * h
