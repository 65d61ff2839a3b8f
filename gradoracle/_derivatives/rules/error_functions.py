"""The error function and the normal distribution, accurate far into their tails."""

import math
from typing import Any

import jax.numpy as jnp
import numpy as np
import scipy.special
from jax import Array, lax

from gradoracle._derivatives.rules.elementary import quotient
from gradoracle._derivatives.rules.families import by_cases, family, on_host
from gradoracle._derivatives.rules.registry import COMPOSED, STABLE, TEXTBOOK, Rule, with_slopes
from gradoracle._graph.primitives import Atom, above

_ROOT_PI, _ROOT_HALF = math.sqrt(math.pi), math.sqrt(0.5)
_ROOT_TWO_PI = math.sqrt(2 * math.pi)


def _hermite(n: int, x: Array | np.ndarray) -> Any:
    """The nth derivative of exp(−x²), over exp(−x²)."""
    previous: Any = 1.0
    current = -2 * x
    for k in range(1, n):
        previous, current = current, -2 * (x * current + k * previous)
    return current if n else previous


@family
def _gaussian(k: int, x: Array) -> Array:
    """The kth derivative of erf′."""
    x = jnp.where(above(lax.abs(x), 40.0), 40.0, x)  # It has underflowed, and x² may overflow.
    bell = 2 / _ROOT_PI * lax.exp(-(x * x))
    return _hermite(k, x) * bell if k else bell


STABLE["erf"] = with_slopes(lax.erf, lambda x, _: _gaussian(0)(x))
erfc = STABLE["erfc"] = with_slopes(lax.erfc, lambda x, _: -_gaussian(0)(x))
STABLE["erf_inv"] = with_slopes(lax.erf_inv, lambda _, y: _ROOT_PI / 2 * lax.exp(y * y))
_ndtri = Atom(scipy.special.ndtri, roundings=4.0)
STABLE["ndtri()"] = with_slopes(_ndtri, lambda _, y: _ROOT_TWO_PI * lax.exp(0.5 * (y * y)))


def _erfcx_ratios(k: int, x: np.ndarray) -> np.ndarray:
    """The derivatives of erfcx from order 1 to k, each over the one before, for x ≥ 0.

    All obey fₙ₊₁ = 2x fₙ + 2n fₙ₋₁, which is stable upwards only for small x.
    """
    ratios = np.empty((k, *x.shape))
    near = ~(x * math.sqrt(k) > 1.5)
    for n in range(k):
        z = x[near]
        from_lower = 2 * n / ratios[n - 1][near] if n else -2 / _ROOT_PI / scipy.special.erfcx(z)
        ratios[n][near] = 2 * z + from_lower
    if (z := x[~near]).size:
        start = int((math.sqrt(k) + 12 / z.min()) ** 2) + 8
        ratio = -2 * start / (z + np.hypot(z, math.sqrt(2 * start)))
        for n in range(start - 1, 0, -1):
            ratio = 2 * n / (ratio - 2 * z)
            if n <= k:
                ratios[n - 1][~near] = ratio
    return ratios


def _erfcx_derivative(k: int, x: np.ndarray) -> np.ndarray:
    def right(x: np.ndarray) -> np.ndarray:
        return scipy.special.erfcx(x) * np.prod(_erfcx_ratios(k, x), 0)

    def left(x: np.ndarray) -> np.ndarray:
        previous = scipy.special.erfcx(x)
        current = 2 * x * previous - 2 / _ROOT_PI
        for n in range(1, k):
            previous, current = current, 2 * x * current + 2 * n * previous
        return current

    return by_cases(x > 0, right, left, x) if k else scipy.special.erfcx(x)


def _of_logarithm(moments: np.ndarray | list[np.ndarray]) -> np.ndarray:
    """The kth derivative of log f, from f′ / f, …, f⁽ᵏ⁾ / f."""
    found: list[np.ndarray] = []
    for n, moment in enumerate(moments):
        found.append(
            moment - sum(math.comb(n, j) * found[j] * moments[n - 1 - j] for j in range(n))
        )
    return found[-1]


def _log_ndtr_derivative(k: int, x: np.ndarray) -> np.ndarray:
    def left(x: np.ndarray) -> np.ndarray:
        # log Φ(x) = log erfcx(−x / √2) − x² / 2 − log 2
        moments = np.cumprod(-_ROOT_HALF * _erfcx_ratios(k, -_ROOT_HALF * x), 0)
        return _of_logarithm(moments) - {1: x, 2: 1.0}.get(k, 0.0)

    def right(x: np.ndarray) -> np.ndarray:
        z = _ROOT_HALF * np.minimum(x, 60.0)
        first = np.exp(-z * z) / _ROOT_TWO_PI / scipy.special.ndtr(x)
        return _of_logarithm([first * _ROOT_HALF**n * _hermite(n, z) for n in range(k)])

    return by_cases(x < 0, left, right, x) if k else scipy.special.log_ndtr(x)


_erfcx, _log_ndtr = on_host(_erfcx_derivative), on_host(_log_ndtr_derivative)

_log_ndtr_family = family(_log_ndtr)
_erfcinv, _ndtri_exp, _owens_t = (
    Atom(f, roundings=16.0)
    for f in (scipy.special.erfcinv, scipy.special.ndtri_exp, scipy.special.owens_t)
)

STABLE |= {
    "erfcinv()": with_slopes(_erfcinv, lambda _, y: -_ROOT_PI / 2 * lax.exp(y * y)),
    "erfcx()": family(_erfcx)(0),
    "log_ndtr()": _log_ndtr_family(0),
    "ndtri_exp()": with_slopes(_ndtri_exp, lambda _, y: quotient(1.0, _log_ndtr_family(1)(y))),
    "owens_t()": with_slopes(
        _owens_t,
        lambda h, a, _: (
            -_gaussian(0)(_ROOT_HALF * h) * _ROOT_HALF / 4 * STABLE["erf"](_ROOT_HALF * a * h)
        ),
        lambda h, a, _: lax.exp(-(h * h + (a * h) ** 2) / 2) * quotient(0.5 / math.pi, 1 + a * a),
    ),
    "ndtr()": lambda x: 0.5 * erfc(-_ROOT_HALF * x),
    "one_plus_erf()": lambda x: erfc(-x),
}

_log_ndtr_from_output: Rule = with_slopes(
    lambda x: _log_ndtr(0, x), lambda x, y: lax.exp(-(y + x * x / 2)) / _ROOT_TWO_PI
)
# JAX's own slope is this one in 0.10, but in 0.12 it splits x by bit casts.
_plain_erf = with_slopes(lax.erf, lambda x, _: 2 / _ROOT_PI * lax.exp(-lax.square(x)))

TEXTBOOK |= {
    "erfcx()": with_slopes(lambda x: _erfcx(0, x), lambda x, y: 2 * x * y - 2 / _ROOT_PI),
    "log_ndtr()": _log_ndtr_from_output,
    "ndtr()": lambda x: 0.5 * (1 + _plain_erf(_ROOT_HALF * x)),
    "one_plus_erf()": lambda x: 1 + _plain_erf(x),
}
# A kernel for erfc alone must be accurate in the tail. In a longer formula it need not be.
COMPOSED["erfc"] = lambda x, **_: 1 - _plain_erf(x)
