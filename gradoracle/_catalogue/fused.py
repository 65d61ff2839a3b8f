"""What kernel authors fuse: attention, rotary embeddings, gated units, a head with its loss."""

import jax.numpy as jnp
import numpy as np
from jax import Array, lax, nn

from gradoracle._catalogue import losses
from gradoracle._catalogue._tensors import along, masked, one_of, spread
from gradoracle._core.domains import Booleans, Integers, Reals, Sample
from gradoracle._core.op import define

_HEADS = [(1, 2, 3, 4), (1, 2, 5, 4), (1, 2, 5, 4)]


def _one_key_each(
    q: np.ndarray, k: np.ndarray, v: np.ndarray, mask: np.ndarray
) -> list[np.ndarray]:
    return [q, k, v, mask | (np.eye(len(mask), mask.shape[1]) > 0)]


def _additive(q: np.ndarray, k: np.ndarray, v: np.ndarray, mask: np.ndarray) -> list[np.ndarray]:
    return [q, k, v, *masked(mask - 0.5)]


def _for_each_query_head(x: Array, q: Array) -> Array:
    if min(x.ndim, q.ndim) < 3 or x.shape[-3] in (1, q.shape[-3]) or q.shape[-3] == 1:
        return x
    if q.shape[-3] % x.shape[-3]:
        raise ValueError(f"{x.shape[-3]} key and value heads do not divide {q.shape[-3]} heads")
    return jnp.repeat(x, q.shape[-3] // x.shape[-3], -3)


@define(
    domain=[Reals(-1.5, 1.5), Reals(-1.5, 1.5), Reals(), Booleans()],
    samples=[
        Sample(*_HEADS),
        Sample(*[(2, 1, 4, 2)] * 3, is_causal=True, scale=0.3),
        Sample((1, 4, 3, 2), (1, 2, 3, 2), (1, 2, 3, 2), label="grouped"),
        Sample(*_HEADS, (3, 5), prepare=_one_key_each, label="masked"),
        Sample(*_HEADS, (3, 5), prepare=_additive, label="additive"),
        Sample(*_HEADS, prepare=spread, label="saturated"),
    ],
    aliases=["scaled_dot_product_attention", "sdpa"],
)
def attention(
    q: Array,
    k: Array,
    v: Array,
    mask: Array | None = None,
    *,
    is_causal: bool = False,
    scale: float | None = None,
) -> Array:
    """softmax(scale · q kᵀ + mask) v, on (…, heads, length, features); scale is 1 / √features.

    k and v may have fewer heads than q, each shared by neighbouring query heads. A boolean mask
    is true where a query may look, and `is_causal` lets query i look at keys 0 to i. A query
    that may look nowhere gives 0.
    """
    k, v = _for_each_query_head(k, q), _for_each_query_head(v, q)
    scores = (q @ k.mT) * (q.shape[-1] ** -0.5 if scale is None else scale)
    visible = np.tri(scores.shape[-2], scores.shape[-1]) > 0 if is_causal else True
    if mask is None:
        return nn.softmax(jnp.where(visible, scores, -np.inf)) @ v
    if jnp.issubdtype(mask.dtype, jnp.floating):
        scores, mask = scores + mask, ~jnp.isneginf(mask)
    allowed = jnp.broadcast_to(mask.astype(bool) & visible, scores.shape)
    sees_a_key = jnp.any(allowed, -1, keepdims=True)
    weights = nn.softmax(jnp.where(allowed, scores, jnp.where(sees_a_key, -np.inf, 0.0)))
    return jnp.where(allowed, weights, 0.0) @ v


@define(
    domain=[Reals(), Reals(-1.0, 1.0), Reals(-1.0, 1.0)],
    samples=[
        Sample((2, 3, 4), (3, 4), (3, 4)),
        Sample((2, 3, 4), (3, 2), (3, 2), interleaved=True),
        Sample((2, 5, 6)),
        Sample((5, 4), base=100.0, interleaved=True),
    ],
    aliases=["rotary_embedding"],
)
def rope(
    x: Array,
    cos: Array | None = None,
    sin: Array | None = None,
    *,
    base: float = 10000.0,
    interleaved: bool = False,
) -> Array:
    """Pairs of features of x, which is (…, length, d), turned by an angle.

    Feature i pairs with i + d / 2 or, if `interleaved`, 2i with 2i + 1. `cos` and `sin` have one
    column a pair or one a feature. Without them, pair i at position t turns by t / base^(2i / d).
    """
    width = x.shape[-1]
    if width % 2 or (cos is None) != (sin is None):
        raise ValueError("x needs an even number of features, and cos and sin come together")
    if cos is None or sin is None:
        angles = jnp.multiply(
            np.arange(x.shape[-2])[:, None], base ** (-np.arange(0, width, 2) / width)
        )
        cos, sin = jnp.cos(angles), jnp.sin(angles)

    def pairs(a: Array) -> list[Array]:
        if a.shape[-1] != width:
            return [a, a]
        if interleaved:
            return [lax.slice_in_dim(a, start, None, 2, -1) for start in (0, 1)]
        return jnp.split(a, 2, -1)

    (a, b), (cos_a, cos_b), (sin_a, sin_b) = pairs(x), pairs(cos), pairs(sin)
    y = jnp.stack([a * cos_a - b * sin_a, b * cos_b + a * sin_b], -1 if interleaved else -2)
    return y.reshape(*y.shape[:-2], width)


def _halves(x: Array, axis: int) -> list[Array]:
    x, axis = along(x, axis)
    if x.shape[axis] % 2:
        raise ValueError(f"axis {axis} is split in two, so its length must be even")
    return jnp.split(x, 2, axis)


@define(samples=[Sample((3, 8)), Sample((4, 3), axis=0)])
def glu(x: Array, *, axis: int = -1) -> Array:
    """a · sigmoid(b), where a and b are the halves of x."""
    a, b = _halves(x, axis)
    return a * nn.sigmoid(b)


_GATED = [Sample((3, 5), (3, 5)), Sample((3, 8)), Sample((7,), (7,), prepare=spread, label="tails")]


@define(samples=_GATED, aliases=["silu_and_mul"])
def swiglu(gate: Array, up: Array | None = None) -> Array:
    """silu(gate) · up. One input is split along its last axis, with the gate first."""
    gate, up = _halves(gate, -1) if up is None else (gate, up)
    return nn.silu(gate) * up


@define(samples=[*_GATED, Sample((3, 5), (3, 5), approximate="tanh")], aliases=["gelu_and_mul"])
def geglu(gate: Array, up: Array | None = None, *, approximate: str = "none") -> Array:
    """gelu(gate) · up. One input is split along its last axis, with the gate first."""
    one_of("approximate", approximate, "none", "tanh")
    gate, up = _halves(gate, -1) if up is None else (gate, up)
    return nn.gelu(gate, approximate == "tanh") * up


@define(samples=_GATED[:2])
def reglu(gate: Array, up: Array | None = None) -> Array:
    """relu(gate) · up. One input is split along its last axis, with the gate first."""
    gate, up = _halves(gate, -1) if up is None else (gate, up)
    return jnp.maximum(gate, 0.0) * up


@define(
    domain=[Reals(-1.0, 1.0), Reals(-1.0, 1.0), Integers(0, 4, lambda shapes, _: shapes[1][0])],
    samples=[
        Sample((4, 3), (5, 3), (4,)),
        Sample((6, 2), (4, 2), (6,), ignore_index=0, label_smoothing=0.1),
    ],
    aliases=["fused_linear_cross_entropy"],
)
def linear_cross_entropy(
    x: Array,
    weight: Array,
    target: Array,
    *,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
) -> Array:
    """The cross entropy of x @ weightᵀ, for x of (N, features)."""
    if x.ndim > 2:
        raise ValueError("x must be (N, features): flatten the other axes into N")
    options = {"ignore_index": ignore_index, "label_smoothing": label_smoothing}
    return losses.cross_entropy(x @ weight.T, target, reduction=reduction, **options)
