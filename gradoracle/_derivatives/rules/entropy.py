"""Logarithms of probabilities: logit, x · log(y), and the entropies."""

import jax.numpy as jnp
import numpy as np
import scipy.special
from jax import Array, lax

from gradoracle._derivatives.rules.elementary import log, log1p, quotient
from gradoracle._derivatives.rules.registry import STABLE, TEXTBOOK, Rule, nan_where, with_slopes
from gradoracle._graph.primitives import Atom, above, equal

_variance = with_slopes(lambda p: p * (1 - p), lambda p, _: 1 - 2 * p)
logit = STABLE["logit()"] = with_slopes(
    Atom(scipy.special.logit),
    lambda p, _: quotient(nan_where(above(0.0, p) | above(p, 1.0)), _variance(p)),
)


def _times_logarithm(logarithm: Rule, pole: float) -> Rule:
    """x · logarithm(y), which is 0 wherever x is."""

    def along_y(x: Array, y: Array, _: Array) -> Array:
        outside = above(pole, y) & ~equal(x, 0.0)
        return quotient(x * nan_where(outside), y - pole if pole else y)

    return with_slopes(
        lambda x, y: jnp.where(equal(x, 0.0) & equal(y, y), 0.0, x * logarithm(y)),
        lambda x, y, _: logarithm(y),
        along_y,
    )


xlogy = STABLE["xlogy()"] = _times_logarithm(log, 0.0)
STABLE["entr()"] = with_slopes(
    lambda x: jnp.where(above(0.0, x), -np.inf, -xlogy(x, x)), lambda x, _: -(log(x) + 1)
)


def _log_ratio_value(p: np.ndarray, q: np.ndarray) -> np.ndarray:
    far = np.log(p) - np.log(q)
    moderate = np.where(abs(far) < 0.5, np.log1p((p - q) / q), np.log(p / q))
    return np.where(abs(far) < 700, moderate, far)


_log_ratio = with_slopes(
    Atom(_log_ratio_value),
    lambda p, q, _: quotient(_nan_if_negative(p, q), p),
    lambda p, q, _: -quotient(_nan_if_negative(p, q), q),
)


def _nan_if_negative(p: Array, q: Array) -> Array:
    return nan_where(above(0.0, p) | above(0.0, q))


def _rel_entr(log_ratio: Rule) -> Rule:
    def value(p: Array, q: Array) -> Array:
        inside = jnp.where(equal(p, 0.0) & equal(q, q), 0.0, p * log_ratio(p, q))
        return jnp.where(above(0.0, p) | above(0.0, q), np.inf, inside)

    return with_slopes(
        value,
        lambda p, q, _: log_ratio(p, q) + 1,
        lambda p, q, _: -quotient(p * _nan_if_negative(p, q), q),
    )


def _kl_div_value(p: np.ndarray, q: np.ndarray) -> np.ndarray:
    """Beside p = q the three terms cancel, so there it is a series in p / q − 1."""
    u = (p - q) / q
    series = np.polyval([1 / (n * (n - 1)) for n in range(50, 1, -1)], -u)
    far = np.where(p == 0, 0.0, p * _log_ratio_value(p, q)) - p + q
    return np.where((p < 0) | (q < 0), np.inf, np.where(abs(u) < 0.5, q * u * u * series, far))


_kl_div_along_q = with_slopes(
    lambda p, q: (q - p) / q * _nan_if_negative(p, q),
    lambda p, q, _: -quotient(_nan_if_negative(p, q), q),
    lambda p, q, _: quotient(quotient(p * _nan_if_negative(p, q), q), q),
)

STABLE |= {
    "kl_div()": with_slopes(
        Atom(_kl_div_value, roundings=8.0),
        lambda p, q, _: _log_ratio(p, q),
        lambda p, q, _: _kl_div_along_q(p, q),
    ),
    "rel_entr()": _rel_entr(_log_ratio),
    "xlog1py()": _times_logarithm(log1p, -1.0),
}
TEXTBOOK |= {
    "kl_div()": lambda p, q: TEXTBOOK["rel_entr()"](p, q) - p + q,
    "logit()": lambda p: lax.log(p) - lax.log(1 - p),
    "rel_entr()": _rel_entr(lambda p, q: lax.log(p) - lax.log(q)),
}
