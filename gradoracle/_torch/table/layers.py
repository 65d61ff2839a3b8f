"""Softmax, norms, convolutions and recurrent layers, as the catalogue defines them."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax, nn

from gradoracle._catalogue import lookup
from gradoracle._torch.table import along_dim, lowers

lowers("_softmax")(along_dim(lambda x, dim, half_to_float: nn.softmax(x, dim)))
lowers("_log_softmax")(along_dim(lambda x, dim, half_to_float: nn.log_softmax(x, dim)))


@lowers("_safe_softmax")
@along_dim
def _safe_softmax(x: Array, dim: int) -> Array:
    """A row that is −inf throughout gives 0."""
    blind = jnp.all(jnp.isneginf(lax.stop_gradient(x)), dim, keepdims=True)
    return jnp.where(blind, 0.0, nn.softmax(jnp.where(blind, 0.0, x), dim))


def _moments(x: Array, axes: Any, eps: float) -> tuple[Array, Array]:
    """The mean and the inverse deviation, which a norm returns for its backward."""
    return jnp.mean(x, tuple(axes)), lax.rsqrt(jnp.var(x, tuple(axes)) + eps)


@lowers("native_layer_norm")
def _layer_norm(x: Array, shape: Any, weight: Any, bias: Any, eps: float) -> Any:
    y = lookup("layer_norm")(x, weight, bias, eps=eps, normalized_shape=shape)
    return y, _moments(x, range(-len(shape), 0), eps)


@lowers("native_group_norm")
def _group_norm(x: Array, weight: Any, bias: Any, *rest: Any) -> Any:
    batch, channels, area, groups, eps = rest
    y = lookup("group_norm")(x, weight, bias, num_groups=groups, eps=eps)
    return y, _moments(x.reshape(batch, groups, channels // groups * area), [2], eps)


@lowers("_native_batch_norm_legit_functional _batch_norm_with_update_functional", outputs=3)
@lowers("native_batch_norm _native_batch_norm_legit _batch_norm_with_update", outputs=3)
def _batch_norm(
    x: Array,
    weight: Any,
    bias: Any,
    *,
    running_mean: Any = None,
    running_var: Any = None,
    training: bool = True,
    momentum: float,
    eps: float,
) -> Any:
    if training:
        y = lookup("batch_norm")(x, weight, bias, eps=eps)
        return y, _moments(x, [0, *range(2, x.ndim)], eps)
    shape, mean, scale = (-1, *[1] * (x.ndim - 2)), running_mean, lax.rsqrt(running_var + eps)
    y = (x - mean.reshape(shape)) * (scale if weight is None else scale * weight).reshape(shape)
    return y if bias is None else y + bias.reshape(shape), mean, scale


@lowers("_native_batch_norm_legit_no_training _batch_norm_no_update", outputs=1)
def _frozen_batch_norm(
    x: Array, weight: Any, bias: Any, *, running_mean: Any, running_var: Any, **options: float
) -> Array:
    """What an exported program has for a batch norm in evaluation mode."""
    state = {"running_mean": running_mean, "running_var": running_var}
    return _batch_norm(x, weight, bias, **state, training=False, **options)[0]


@lowers("cudnn_batch_norm miopen_batch_norm", outputs=3)
def _vendor_batch_norm(
    x: Array,
    weight: Any,
    bias: Any,
    running_mean: Any,
    running_var: Any,
    training: bool,
    exponential_average_factor: float,
    epsilon: float,
) -> Any:
    state = {"running_mean": running_mean, "running_var": running_var, "training": training}
    return _batch_norm(x, weight, bias, **state, momentum=exponential_average_factor, eps=epsilon)


@lowers("_weight_norm_interface", outputs=1)
def _weight_norm(v: Array, g: Array, dim: int = 0) -> Array:
    return v * g / lookup("norm")(v, axis=tuple(np.delete(range(v.ndim), dim)), keepdims=True)


@lowers("_trilinear")
def _trilinear(*args: Any, unroll_dim: int = 1) -> Array:
    """The product of three tensors, each given new axes of length 1, summed over some axes."""
    a, b, c = map(jnp.expand_dims, args[:3], args[3:6])
    return jnp.sum(a * b * c, args[6])


@lowers("convolution")
def _convolution(x: Array, weight: Array, bias: Any, *options: Any) -> Array:
    stride, padding, dilation, transposed, output_padding, groups = options
    params = {"stride": stride, "padding": padding, "dilation": dilation, "groups": groups}
    if not transposed:
        return lookup(f"conv{x.ndim - 2}d")(x, weight, bias, **params)
    params["output_padding"] = output_padding
    return lookup(f"conv_transpose{x.ndim - 2}d")(x, weight, bias, **params)


@lowers("mkldnn_rnn_layer", outputs=3)
def _lstm_layer(x: Array, *args: Any) -> tuple[Array, Array, Array]:
    """One direction of one layer, with time on the first axis. oneDNN runs no other cell."""
    *weights, h, c, reverse = args[:7]
    has_biases = args[11]

    def step(state: Any, row: Array) -> tuple[Any, Array]:
        state = lookup("lstm_cell")(row, *state, *weights[: 4 if has_biases else 2])
        return state, state[0]

    (h, c), outputs = lax.scan(step, (h, c), x, reverse=reverse)
    return outputs, h, c


def _biased(gates: Array, bias: Array | None) -> Array:
    return gates if bias is None else gates + bias


@lowers("_thnn_fused_lstm_cell", outputs=2)
def _lstm_gates(
    input_gates: Array,
    hidden_gates: Array,
    cx: Array,
    input_bias: Array | None = None,
    hidden_bias: Array | None = None,
) -> tuple[Array, Array]:
    """What an LSTM cell does after its two matrix products. CUDA runs this without cuDNN."""
    gates = _biased(input_gates, input_bias) + _biased(hidden_gates, hidden_bias)
    i, f, g, o = jnp.split(gates, 4, -1)
    cy = nn.sigmoid(f) * cx + nn.sigmoid(i) * jnp.tanh(g)
    return nn.sigmoid(o) * jnp.tanh(cy), cy


@lowers("_thnn_fused_gru_cell", outputs=1)
def _gru_gates(
    input_gates: Array,
    hidden_gates: Array,
    hx: Array,
    input_bias: Array | None = None,
    hidden_bias: Array | None = None,
) -> Array:
    """The same for a GRU cell."""
    x_reset, x_update, x_new = jnp.split(_biased(input_gates, input_bias), 3, -1)
    h_reset, h_update, h_new = jnp.split(_biased(hidden_gates, hidden_bias), 3, -1)
    new = jnp.tanh(x_new + nn.sigmoid(x_reset + h_reset) * h_new)
    return new + nn.sigmoid(x_update + h_update) * (hx - new)
