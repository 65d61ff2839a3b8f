"""Truths for the losses."""

from functools import partial

import mpmath as mp
import numpy as np

from tests.catalogue.layers import distance, log_softmax
from tests.catalogue.tensors import certify_operator, each


def _reduced(losses, reduction):
    if reduction == "none":
        return losses
    return losses.sum() / {"sum": 1, "mean": losses.size, "batchmean": len(losses)}[reduction]


def _pointwise(loss):
    def truth(*arrays, reduction, **params):
        return _reduced(each(partial(loss, **params))(*arrays), reduction)

    return truth


def _huber(x, target, delta):
    d = abs(x - target)
    return d * d / 2 if d < delta else delta * (d - delta / 2)


def _entropy(p, target):
    return -target * mp.log(p) - (1 - target) * mp.log(1 - p)


def _nll(logs, target, weight=None, *, ignore_index, reduction, label_smoothing=0):
    classes, smoothing = logs.shape[1], mp.mpf(label_smoothing)
    weight = np.ones(classes, int) if weight is None else weight
    logs = np.moveaxis(logs, 1, -1)
    losses, total = np.zeros(logs.shape[:-1], object), 0
    for row in np.ndindex(losses.shape):
        label = target[row]
        if target.dtype == object:
            shares, total = label, total + 1
        elif label != ignore_index:
            shares, total = np.eye(classes)[label], total + weight[label]
        else:
            continue
        shares = [(1 - smoothing) * share + smoothing / classes for share in shares]
        losses[row] = -mp.fsum(s * w * x for s, w, x in zip(shares, weight, logs[row]) if s)
    return losses.sum() / total if reduction == "mean" else _reduced(losses, reduction)


def _cross_entropy(x, *others, **params):
    return _nll(log_softmax(x, 1), *others, **params)


def _cosine_embedding(a, b, target, margin, reduction):
    cosines = [u @ v / mp.sqrt((u @ u + 1e-12) * (v @ v + 1e-12)) for u, v in zip(a, b)]
    losses = [1 - c if t == 1 else max(c - margin, 0) for c, t in zip(cosines, target)]
    return _reduced(np.array(losses), reduction)


def _triplet(anchor, positive, negative, margin, p, eps, reduction):
    gaps = distance(anchor, positive, p, eps) - distance(anchor, negative, p, eps)
    return _reduced(np.maximum(gaps + margin, 0), reduction)


TRUTHS = {
    "mse_loss": _pointwise(lambda x, t: (x - t) ** 2),
    "l1_loss": _pointwise(lambda x, t: abs(x - t)),
    "huber_loss": _pointwise(_huber),
    "smooth_l1_loss": _pointwise(lambda x, t, beta: _huber(x, t, beta) / beta),
    "binary_cross_entropy": _pointwise(_entropy),
    "binary_cross_entropy_with_logits": _pointwise(lambda x, t: _entropy(mp.sigmoid(x), t)),
    "cross_entropy": _cross_entropy,
    "nll_loss": _nll,
    "linear_cross_entropy": lambda x, weight, t, **params: _cross_entropy(
        x @ weight.T, t, **params
    ),
    "kl_div_loss": _pointwise(
        lambda x, t, log_target: mp.exp(t) * (t - x) if log_target else t * (mp.log(t) - x)
    ),
    "poisson_nll_loss": _pointwise(
        lambda x, t, log_input, eps: mp.exp(x) - t * x if log_input else x - t * mp.log(x + eps)
    ),
    "gaussian_nll_loss": _pointwise(lambda x, t, var: (mp.log(var) + (x - t) ** 2 / var) / 2),
    "soft_margin_loss": _pointwise(lambda x, t: mp.log(1 + mp.exp(-t * x))),
    "hinge_embedding_loss": _pointwise(lambda x, t, margin: x if t == 1 else max(0, margin - x)),
    "margin_ranking_loss": _pointwise(lambda a, b, t, margin: max(0, margin - t * (a - b))),
    "cosine_embedding_loss": _cosine_embedding,
    "triplet_margin_loss": _triplet,
}
NAMES = set(TRUTHS)


def certify(name: str, full: bool) -> float:
    return certify_operator(name, TRUTHS[name], full)
