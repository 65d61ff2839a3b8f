"""Losses, as PyTorch defines them. `reduction` is "mean", "sum" or "none"."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, nn
from jax.scipy.special import xlog1py, xlogy

from gradoracle._catalogue import norms
from gradoracle._catalogue._tensors import masked, one_of, spread, undetermined_where
from gradoracle._core.domains import Integers, Reals, Sample
from gradoracle._core.op import define

_PROBABILITY = Reals(0.02, 0.98, special=())
_POSITIVE = Reals(0.1, 3.0, special=())
_SIGN = Integers(0, 2)  # Mapped to ±1 by `_signs`.
_CLASSES = [Reals(), Integers(0, 3, lambda shapes, _: shapes[0][:2][-1]), _POSITIVE]


def _reduce(losses: Array, reduction: str) -> Array:
    one_of("reduction", reduction, "mean", "sum", "none")
    return losses if reduction == "none" else getattr(jnp, reduction)(losses)


def _pairs(**params: Any) -> list[Sample]:
    return [Sample((3, 5), (3, 5)), Sample((7,), (7,), reduction="none", **params)]


def _signs(*arrays: np.ndarray) -> list[np.ndarray]:
    return [*arrays[:-1], 2 * arrays[-1] - 1]


def _signed(shape: tuple[int, ...], count: int, **params: Any) -> list[Sample]:
    """Samples of `count` arrays, and a target of ±1 for each row."""
    shapes = [shape] * count + [shape[:1]]
    return [
        Sample(*shapes, prepare=_signs),
        Sample(*shapes, prepare=_signs, reduction="none", **params),
    ]


def _expanded_square(x: Array, target: Array, *, reduction: str = "mean") -> Array:
    return _reduce(x * x - 2 * x * target + target * target, reduction)


@define(samples=[*_pairs(), Sample((3, 67), (3, 67), reduction="sum")], formulas=[_expanded_square])
def mse_loss(x: Array, target: Array, *, reduction: str = "mean") -> Array:
    """(x − target)²."""
    return _reduce(jnp.square(x - target), reduction)


@define(samples=_pairs())
def l1_loss(x: Array, target: Array, *, reduction: str = "mean") -> Array:
    """|x − target|."""
    return _reduce(abs(x - target), reduction)


def _huber(error: Array, delta: float) -> Array:
    size = abs(error)
    return jnp.where(size < delta, 0.5 * jnp.square(error), delta * (size - 0.5 * delta))


@define(samples=_pairs(delta=2.5))
def huber_loss(x: Array, target: Array, *, reduction: str = "mean", delta: float = 1.0) -> Array:
    """d² / 2 where d = |x − target| < delta, else delta · (d − delta / 2)."""
    return _reduce(_huber(x - target, delta), reduction)


@define(samples=_pairs(beta=2.5))
def smooth_l1_loss(x: Array, target: Array, *, reduction: str = "mean", beta: float = 1.0) -> Array:
    """d² / (2 beta) where d = |x − target| < beta, else d − beta / 2."""
    return _reduce(_huber(x - target, beta) / beta if beta else abs(x - target), reduction)


def _expanded_entropy(x: Array, target: Array, reduction: str = "mean") -> Array:
    """The target multiplied out, so that its terms cancel in a derivative, as PyTorch's do."""
    return _reduce(target * (jnp.log1p(-x) - jnp.log(x)) - jnp.log1p(-x), reduction)


@define(
    domain=[_PROBABILITY, Reals(0.0, 1.0, special=(0.0, 1.0))],
    samples=_pairs(),
    formulas=[_expanded_entropy],
)
def binary_cross_entropy(x: Array, target: Array, *, reduction: str = "mean") -> Array:
    """−target · log(x) − (1 − target) · log(1 − x)."""
    return _reduce(-xlogy(target, x) - xlog1py(1 - target, -x), reduction)


@define(
    domain=[Reals(), Reals(0.0, 1.0, special=(0.0, 1.0))],
    samples=[*_pairs(), Sample((7,), (7,), reduction="none", prepare=spread, label="saturated")],
    formulas=[
        lambda x, t, reduction="mean": _reduce((1 - t) * x + nn.softplus(-x), reduction),
        lambda x, t, reduction="mean": _reduce(nn.softplus(x) - t * x, reduction),
    ],
    aliases=["sigmoid_cross_entropy"],
)
def binary_cross_entropy_with_logits(x: Array, target: Array, *, reduction: str = "mean") -> Array:
    """The binary cross entropy of sigmoid(x)."""
    return _reduce(target * nn.softplus(-x) + (1 - target) * nn.softplus(x), reduction)


def _class_loss(
    logs: Array,
    target: Array,
    weight: Array | None,
    ignore_index: int,
    reduction: str,
    smoothing: float,
) -> Array:
    """The loss of log-probabilities whose classes lie on the last axis."""
    classes = logs.shape[-1]
    if not 0 <= smoothing <= 1:
        raise ValueError(f"label_smoothing must be from 0 to 1, not {smoothing!r}")
    if weight is not None:
        logs = logs * weight.reshape(classes)
    if jnp.issubdtype(target.dtype, jnp.floating):
        target = target * (1 - smoothing) + smoothing / classes if smoothing else target
        return _reduce(-jnp.sum(target * logs, -1), reduction)
    if target.shape != logs.shape[:-1]:
        raise ValueError(f"target must hold one class for each row, in the shape {logs.shape[:-1]}")
    counted = target.astype(int) != ignore_index
    chosen = (target.astype(int)[..., None] == np.arange(classes)) & counted[..., None]
    invalid = counted & ~jnp.any(chosen, -1)  # A target that is no class has no right loss.
    logs = undetermined_where(invalid[..., None], logs)
    losses = -jnp.sum(jnp.where(chosen | invalid[..., None], logs, 0.0), -1)
    if smoothing:
        losses = (1 - smoothing) * losses - smoothing * jnp.mean(logs, -1)
    losses = jnp.where(counted, losses, 0.0)
    if reduction != "mean":
        return _reduce(losses, reduction)
    return jnp.sum(losses) / jnp.sum(counted if weight is None else jnp.where(chosen, weight, 0.0))


def _classes_last(x: Array) -> Array:
    return jnp.moveaxis(x, 1, -1) if x.ndim > 2 else x


def _soft_labels(x: np.ndarray, target: np.ndarray) -> list[np.ndarray]:
    return [x, (target + 1) / np.sum(target + 1, 1, keepdims=True)]


_LABELLED = [
    Sample((4, 5), (4,)),
    Sample((6, 3), (6,), ignore_index=1),
    Sample((2, 3, 2), (2, 2), reduction="none"),
    Sample((4, 3), (4,), (3,), label="weighted"),
]


@define(
    domain=_CLASSES,
    samples=[
        *_LABELLED,
        Sample((6, 7), (6,), ignore_index=0, label_smoothing=0.1),
        Sample((3, 4), (3, 4), prepare=_soft_labels, label="probabilities"),
        Sample((4, 5), (4,), reduction="sum", prepare=spread, label="saturated"),
        Sample((4, 5), (4,), prepare=masked, label="masked"),
    ],
    aliases=["softmax_cross_entropy"],
)
def cross_entropy(
    x: Array,
    target: Array,
    weight: Array | None = None,
    *,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
) -> Array:
    """−log softmax(x)[target], with classes on axis 1. A floating target holds probabilities."""
    if jnp.issubdtype(target.dtype, jnp.floating):
        if target.shape != x.shape:
            raise ValueError("a floating target holds probabilities, and must have the shape of x")
        target = _classes_last(target)
    logs = nn.log_softmax(_classes_last(x))
    return _class_loss(logs, target, weight, ignore_index, reduction, label_smoothing)


@define(domain=_CLASSES, samples=_LABELLED)
def nll_loss(
    x: Array,
    target: Array,
    weight: Array | None = None,
    *,
    ignore_index: int = -100,
    reduction: str = "mean",
) -> Array:
    """−x[target], with classes on axis 1."""
    if not jnp.issubdtype(target.dtype, jnp.integer):
        raise TypeError(f"target must hold integers, not {target.dtype}")
    return _class_loss(_classes_last(x), target, weight, ignore_index, reduction, 0.0)


@define(
    domain=[Reals(-4.0, 0.0, special=()), _PROBABILITY],
    samples=[*_pairs(log_target=True), Sample((3, 4), (3, 4), reduction="batchmean")],
)
def kl_div_loss(
    x: Array, target: Array, *, reduction: str = "mean", log_target: bool = False
) -> Array:
    """target · (log(target) − x), for log-probabilities x. "batchmean" divides the sum by N."""
    losses = jnp.exp(target) * (target - x) if log_target else xlogy(target, target) - target * x
    if reduction == "batchmean":
        return jnp.sum(losses) / (len(x) if x.ndim else 1)
    return _reduce(losses, reduction)


@define(domain=_POSITIVE, samples=_pairs(log_input=False))
def poisson_nll_loss(
    x: Array, target: Array, *, log_input: bool = True, eps: float = 1e-8, reduction: str = "mean"
) -> Array:
    """exp(x) − target · x, or x − target · log(x + eps) without `log_input`."""
    losses = jnp.exp(x) - target * x if log_input else x - target * jnp.log(x + eps)
    return _reduce(losses, reduction)


@define(
    domain=[Reals(), Reals(), _POSITIVE],
    samples=[Sample((3, 4), (3, 4), (3, 4)), Sample((3, 4), (3, 4), (3, 1), reduction="none")],
)
def gaussian_nll_loss(x: Array, target: Array, var: Array, *, reduction: str = "mean") -> Array:
    """(log(var) + (x − target)² / var) / 2."""
    var = var[..., None] if var.shape == x.shape[:-1] else var
    return _reduce(0.5 * (jnp.log(var) + jnp.square(x - target) / var), reduction)


@define(domain=[Reals(), _SIGN], samples=_signed((7,), 1))
def soft_margin_loss(x: Array, target: Array, *, reduction: str = "mean") -> Array:
    """log(1 + exp(−target · x)), for a target of ±1."""
    return _reduce(nn.softplus(-target * x), reduction)


@define(domain=[Reals(), _SIGN], samples=_signed((7,), 1, margin=0.5))
def hinge_embedding_loss(
    x: Array, target: Array, *, margin: float = 1.0, reduction: str = "mean"
) -> Array:
    """x where the target is 1, and max(0, margin − x) where it is −1."""
    return _reduce(jnp.where(target > 0, x, jnp.maximum(margin - x, 0.0)), reduction)


@define(domain=[Reals(), Reals(), _SIGN], samples=_signed((7,), 2, margin=0.5))
def margin_ranking_loss(
    a: Array, b: Array, target: Array, *, margin: float = 0.0, reduction: str = "mean"
) -> Array:
    """max(0, margin − target · (a − b)), for a target of ±1."""
    return _reduce(jnp.maximum(margin - target * (a - b), 0.0), reduction)


@define(domain=[Reals(), Reals(), _SIGN], samples=_signed((4, 3), 2, margin=-0.5))
def cosine_embedding_loss(
    a: Array, b: Array, target: Array, *, margin: float = 0.0, reduction: str = "mean"
) -> Array:
    """1 − cos(a, b) where the target is 1, and max(0, cos(a, b) − margin) where it is −1."""
    squares = [jnp.sum(jnp.square(x), -1) + 1e-12 for x in (a, b)]
    cosine = jnp.sum(a * b, -1) / jnp.sqrt(squares[0] * squares[1])
    return _reduce(jnp.where(target > 0, 1 - cosine, jnp.maximum(cosine - margin, 0.0)), reduction)


@define(samples=[Sample(*[(4, 3)] * 3), Sample(*[(3, 4)] * 3, margin=3.0, p=1, reduction="none")])
def triplet_margin_loss(
    anchor: Array,
    positive: Array,
    negative: Array,
    *,
    margin: float = 1.0,
    p: float = 2,
    eps: float = 1e-6,
    reduction: str = "mean",
) -> Array:
    """max(0, margin + ‖anchor − positive‖ₚ − ‖anchor − negative‖ₚ)."""
    near, far = (norms.pairwise_distance(anchor, x, p=p, eps=eps) for x in (positive, negative))
    return _reduce(jnp.maximum(margin + near - far, 0.0), reduction)
