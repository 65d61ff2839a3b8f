"""Losses and distances."""

from functools import partial
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax, nn

from gradoracle._catalogue import lookup
from gradoracle._torch.table import Function, lower_all, lowers

_REDUCTIONS = ("none", "mean", "sum")


def _reduced(losses: Array, weight: Any, reduction: int) -> Array:
    losses = losses if weight is None else losses * weight
    return getattr(jnp, _REDUCTIONS[reduction])(losses) if reduction else losses


def _loss(name: str, x: Array, target: Array, reduction: int = 1, **params: Any) -> Array:
    return lookup(name)(x, target, reduction=_REDUCTIONS[reduction], **params)


for _name in ("mse_loss", "huber_loss", "smooth_l1_loss", "soft_margin_loss"):
    lowers(_name)(partial(_loss, _name))


@lowers("binary_cross_entropy")
def _entropy(x: Array, target: Array, weight: Any = None, reduction: int = 1) -> Array:
    # PyTorch holds each logarithm above −100, so that a probability of 0 or 1 has a finite loss.
    logs = jnp.maximum(jnp.log(x), -100.0), jnp.maximum(jnp.log1p(-x), -100.0)
    return _reduced(-target * logs[0] - (1 - target) * logs[1], weight, reduction)


def _with_logits(
    formula: Function,
    x: Array,
    target: Array,
    weight: Any = None,
    pos_weight: Any = None,
    reduction: int = 1,
) -> Array:
    losses = formula(x, target, reduction="none")
    if pos_weight is not None:
        losses = losses + (pos_weight - 1) * target * nn.softplus(-x)
    return _reduced(losses, weight, reduction)


_LOGITS = lookup("binary_cross_entropy_with_logits")
lowers(_LOGITS.name, formulas=[partial(_with_logits, f) for f in _LOGITS.formulas])(
    partial(_with_logits, _LOGITS)
)


@lowers("nll_loss_forward nll_loss2d_forward", outputs=1)
def _nll(x: Array, target: Array, weight: Any, reduction: int, ignore_index: int) -> Array:
    target, name = target.reshape(()) if x.ndim == 1 else target, _REDUCTIONS[reduction]
    return lookup("nll_loss")(x, target, weight, ignore_index=ignore_index, reduction=name)


@lowers("_ctc_loss", concrete="targets input_lengths target_lengths", outputs=1)
def _ctc(
    logs: Array, targets: Any, times: Any, lengths: Any, blank: int = 0, zero_infinity: bool = False
) -> Array:
    """Graves' forward recursion over each target, with a blank before and after every label."""
    rows = targets if targets.ndim == 2 else np.split(targets, np.cumsum(lengths)[:-1])
    labels = np.full((len(rows), 2 * max(lengths) + 1), blank)
    for k, length in enumerate(lengths):
        labels[k, 1 : 2 * length : 2] = rows[k][:length]
    states, never = np.arange(labels.shape[1]), -1e30  # logaddexp(-∞, -∞) has no slope.
    may_skip = (labels != np.roll(labels, 2, 1)) & (states > 1)

    def step(alpha: Array, now: Any) -> tuple[Array, None]:
        one, two = (lax.pad(alpha, never, [(0, 0, 0), (k, -k, 0)]) for k in (1, 2))
        paths = jnp.logaddexp(jnp.logaddexp(alpha, one), jnp.where(may_skip, two, never))
        return jnp.where(now[1][:, None], paths + now[0], alpha), None

    emitted = jnp.take_along_axis(logs, labels[None], 2)
    running = np.arange(len(logs))[:, None] < np.asarray(times)
    start = jnp.broadcast_to(jnp.where(states == 0, 0.0, never), labels.shape)
    ends = np.isin(2 * np.asarray(lengths)[:, None] - states, (0, 1))
    last = lax.scan(step, start, (emitted, running))[0]
    total = nn.logsumexp(jnp.where(ends, last, never), 1)
    return jnp.where(total < never / 2, np.inf, -total)


def _distance(difference: Array, p: float) -> Array:
    if p == 0 or not difference.size:
        return jnp.sum(difference != 0, -1)
    return lookup("norm")(difference, ord=p, axis=-1)


lower_all(
    {
        "_cdist_forward": lambda a, b, p, mode: _distance(a[..., None, :] - b[..., None, :, :], p),
        "_pdist_forward": lambda x, p=2: _distance(
            jnp.subtract(*(x[rows] for rows in np.triu_indices(len(x), 1))), p
        ),
    }
)
