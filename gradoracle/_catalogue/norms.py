"""Normalisation layers and distances. Weight and bias are optional; channels lie on axis 1."""

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from gradoracle._catalogue import reductions
from gradoracle._catalogue._tensors import Sizes, along, offset
from gradoracle._core.domains import Sample
from gradoracle._core.op import define


def _standardised(x: Array, axes: tuple[int, ...], eps: float) -> Array:
    centred = x - jnp.mean(x, axes, keepdims=True)
    return centred * lax.rsqrt(jnp.mean(jnp.square(centred), axes, keepdims=True) + eps)


def _affine(y: Array, weight: Array | None, bias: Array | None) -> Array:
    y = y if weight is None else y * weight
    return y if bias is None else y + bias


def _per_channel(y: Array, *arrays: Array | None) -> Array:
    shape = (y.shape[1], *[1] * (y.ndim - 2))
    return _affine(y, *(None if a is None else a.reshape(shape) for a in arrays))


def _trailing(x: Array, weight: Array | None, shape: Sizes | None) -> tuple[int, ...]:
    """The last axes of x, as many as `shape` has, or else the weight, or else one."""
    if shape is None:
        shape = x.shape[-1:] if weight is None or not weight.ndim else weight.shape
    shape = tuple(np.ravel(shape).tolist())
    if not shape or x.shape[-len(shape) :] != shape:
        raise ValueError(f"the shape of x must end in the normalised shape, {shape}")
    return tuple(range(x.ndim - len(shape), x.ndim))


def _check_channels(x: Array, least: int) -> None:
    if x.ndim < least:
        raise ValueError(f"x must be (N, C, …), with at least {least} dimensions")


def _near_eps(x: np.ndarray, *others: np.ndarray) -> list[np.ndarray]:
    """Rows whose variance is near eps."""
    return [x / 256, *others]


@define(
    samples=[
        Sample((3, 8), (8,), (8,)),
        Sample((4,)),
        Sample((2, 67), (67,), eps=1e-3),
        Sample((2, 3, 4), (3, 4), (3, 4)),
        Sample((3, 8), (8,), (8,), prepare=offset, label="offset"),
        Sample((3, 8), (8,), prepare=_near_eps, label="faint"),
    ],
    aliases=["layernorm"],
)
def layer_norm(
    x: Array,
    weight: Array | None = None,
    bias: Array | None = None,
    *,
    eps: float = 1e-5,
    normalized_shape: Sizes | None = None,
) -> Array:
    """(x − mean) / √(var + eps) · weight + bias, over the last axis or the weight's axes."""
    return _affine(_standardised(x, _trailing(x, weight, normalized_shape), eps), weight, bias)


@define(
    samples=[
        Sample((3, 8), (8,)),
        Sample((2, 67), eps=1e-3),
        Sample((2, 3, 4), (3, 4)),
        Sample((3, 8), (8,), prepare=_near_eps, label="faint"),
    ],
    aliases=["rmsnorm"],
)
def rms_norm(
    x: Array,
    weight: Array | None = None,
    *,
    eps: float = 1e-5,
    normalized_shape: Sizes | None = None,
) -> Array:
    """x / √(mean(x²) + eps) · weight, over the last axis or the weight's axes."""
    power = jnp.mean(jnp.square(x), _trailing(x, weight, normalized_shape), keepdims=True)
    return _affine(x * lax.rsqrt(power + eps), weight, None)


@define(
    samples=[Sample((2, 4, 3), (4,), (4,), num_groups=2), Sample((1, 3, 2, 3), num_groups=1)],
    aliases=["groupnorm"],
)
def group_norm(
    x: Array,
    weight: Array | None = None,
    bias: Array | None = None,
    *,
    num_groups: int,
    eps: float = 1e-5,
) -> Array:
    """Each sample standardised over each group of channels."""
    _check_channels(x, 2)
    if num_groups < 1 or x.shape[1] % num_groups:
        raise ValueError(f"num_groups must divide the {x.shape[1]} channels")
    grouped = x.reshape(len(x), num_groups, x.shape[1] // num_groups, *x.shape[2:])
    y = _standardised(grouped, tuple(range(2, grouped.ndim)), eps)
    return _per_channel(y.reshape(x.shape), weight, bias)


@define(samples=[Sample((2, 3, 4), (3,), (3,)), Sample((6, 2))], aliases=["batchnorm"])
def batch_norm(
    x: Array, weight: Array | None = None, bias: Array | None = None, *, eps: float = 1e-5
) -> Array:
    """Each channel standardised by the batch's own statistics, as in training."""
    _check_channels(x, 2)
    return _per_channel(_standardised(x, (0, *range(2, x.ndim)), eps), weight, bias)


@define(samples=[Sample((2, 2, 6), (2,), (2,)), Sample((1, 2, 3, 3))], aliases=["instancenorm"])
def instance_norm(
    x: Array, weight: Array | None = None, bias: Array | None = None, *, eps: float = 1e-5
) -> Array:
    """Each channel of each sample standardised."""
    _check_channels(x, 3)
    return _per_channel(_standardised(x, tuple(range(2, x.ndim)), eps), weight, bias)


@define(
    samples=[Sample((2, 5, 2), size=3, alpha=0.5), Sample((1, 4, 2, 2), size=2, alpha=1.0, k=2.0)]
)
def local_response_norm(
    x: Array, *, size: int, alpha: float = 1e-4, beta: float = 0.75, k: float = 1.0
) -> Array:
    """x / (k + alpha · mean(x²))^beta, with the mean over `size` neighbouring channels."""
    _check_channels(x, 2)
    pads = [(0, 0), (size // 2, (size - 1) // 2), *[(0, 0)] * (x.ndim - 2)]
    squares = jnp.pad(jnp.square(x), pads)
    power = jnp.mean(jnp.stack([squares[:, i : i + x.shape[1]] for i in range(size)]), 0)
    return x / (k + alpha * power) ** beta


@define(samples=[Sample((3, 5)), Sample((4, 3), p=1, axis=0)])
def normalize(x: Array, *, p: float = 2, axis: int = 1, eps: float = 1e-12) -> Array:
    """x / max(‖x‖ₚ, eps)."""
    x, axis = along(x, axis)
    return x / jnp.maximum(reductions.norm(x, ord=p, axis=axis, keepdims=True), eps)


@define(samples=[Sample((3, 5), (3, 5)), Sample((4, 3), (4, 1), axis=0)])
def cosine_similarity(a: Array, b: Array, *, axis: int = 1, eps: float = 1e-8) -> Array:
    """⟨a, b⟩ / (max(‖a‖, eps) · max(‖b‖, eps))."""
    a, b = jnp.broadcast_arrays(a, b)
    return jnp.sum(normalize(a, axis=axis, eps=eps) * normalize(b, axis=axis, eps=eps), axis)


@define(samples=[Sample((3, 5), (3, 5)), Sample((3, 4), (4,), p=3)])
def pairwise_distance(a: Array, b: Array, *, p: float = 2, eps: float = 1e-6) -> Array:
    """‖a − b + eps‖ₚ over the last axis."""
    return reductions.norm(a - b + eps, ord=p, axis=-1)


@define(samples=[Sample((3, 4), (2, 4)), Sample((2, 2, 3), (2, 3, 3), p=1)])
def cdist(a: Array, b: Array, *, p: float = 2) -> Array:
    """‖aᵢ − bⱼ‖ₚ for every row of a and every row of b."""
    return reductions.norm(a[..., :, None, :] - b[..., None, :, :], ord=p, axis=-1)
