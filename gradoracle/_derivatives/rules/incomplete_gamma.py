"""The regularised incomplete gamma functions P(a, x) and Q = 1 − P, to any order in both arguments.

Derivatives in a come from running the usual series and continued fraction on Taylor coefficients.
A jet is an array of such coefficients: entry n of its first axis belongs to (the step in a)ⁿ.
"""

import math
from functools import cache

import numpy as np
import scipy.special
from jax import Array, lax

from gradoracle._derivatives.rules.elementary import quotient
from gradoracle._derivatives.rules.families import by_cases, on_host
from gradoracle._derivatives.rules.gamma import lgamma
from gradoracle._derivatives.rules.registry import STABLE, TEXTBOOK, Rule, with_slopes
from gradoracle._graph.primitives import Atom

_LARGEST_SHAPE = 1e5
"""The work grows with √a, so for a larger a the derivatives in a are NaN."""
_ROUNDINGS = 64.0


def _times(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    return np.stack([np.sum(a[: n + 1] * b[n::-1], 0) for n in range(len(a))])


def _times_line(jet: np.ndarray, value: np.ndarray) -> np.ndarray:
    """jet · (value + step)."""
    product = jet * value
    product[1:] += jet[:-1]
    return product


def _reciprocal(jet: np.ndarray) -> np.ndarray:
    result = np.empty_like(jet)
    result[0] = 1 / jet[0]
    for n in range(1, len(jet)):
        result[n] = -result[0] * np.sum(jet[n:0:-1] * result[:n], 0)
    return result


def _first_term(k: int, a: np.ndarray, x: np.ndarray, lowered: float = 0.0) -> np.ndarray:
    """The jet of x^(a − lowered) · exp(−x) / Γ(a + 1)."""
    direct = scipy.special.xlogy(a - lowered, x) - x - scipy.special.gammaln(a + 1)
    # For large a those three cancel. Stirling's series takes the cancellation out.
    excess = (x - a) / a
    log_ratio = np.where(abs(excess) < 0.5, np.log1p(excess), np.log(x / a))
    stirling = np.polyval([1 / 1188, -1 / 1680, 1 / 1260, -1 / 360, 1 / 12], a**-2.0) / a
    for_large_a = (
        a * (log_ratio - excess) - np.log(math.tau * a) / 2 - stirling - lowered * np.log(x)
    )
    slopes = [np.log(x) - scipy.special.digamma(a + 1)]
    slopes += [(-1) ** n * scipy.special.zeta(n + 1, a + 1) for n in range(1, k)]
    jet = [np.exp(np.where((a > 20) & (x > 0), for_large_a, direct))]
    for n in range(1, k + 1):
        jet.append(sum(slopes[j] * jet[n - 1 - j] for j in range(n)) / n)
    return np.where(jet[0] == 0, 0.0, jet)


def _along_a(k: int, a: np.ndarray, x: np.ndarray) -> np.ndarray:
    """The kth derivative of P in a."""

    def terms(a: np.ndarray) -> range:
        return range(110 + 8 * k + int(10 * math.sqrt(a.max())), 0, -1)

    def series(a: np.ndarray, x: np.ndarray) -> np.ndarray:
        total = np.zeros((k + 1, len(a)))
        for n in terms(a):
            total *= x
            for j in range(k + 1):  # Divide by a + n + step.
                total[j] = (total[j] - (total[j - 1] if j else 0.0)) / (a + n)
            total[0] += 1
        return _times(_first_term(k, a, x), total)[k]

    def fraction(a: np.ndarray, x: np.ndarray) -> np.ndarray:
        inverse = np.zeros((k + 1, len(a)))
        for n in terms(a):
            level = n * _times_line(inverse, a - n)
            level[0] += x - a + (2 * n - 1)
            level[1] -= 1
            inverse = _reciprocal(level)
        return -_times(_first_term(k, a, x), _times_line(inverse, a))[k]

    def inside(a: np.ndarray, x: np.ndarray) -> np.ndarray:
        return math.factorial(k) * by_cases(x < a + 1, series, fraction, a, x)

    return by_cases((a > 0) & (a <= _LARGEST_SHAPE), inside, lambda a, x: np.nan, a, x)


def _density_along_a(k: int, a: np.ndarray, x: np.ndarray) -> np.ndarray:
    jet = _times_line(_first_term(k, a, x, lowered=1.0), a)
    return np.where((a > 0) & (x >= 0), math.factorial(k) * jet[k], np.nan)


_shape_slope, _density_slope = on_host(_along_a, _ROUNDINGS), on_host(_density_along_a)


@cache
def _density(k: int) -> Rule:
    """∂P / ∂x, differentiated k times in a."""

    def along_x(a: Array, x: Array, y: Array) -> Array:
        slope = (a - 1 - x) * y
        return quotient(slope + k * _density(k - 1)(a, x) if k else slope, x)

    return with_slopes(
        lambda a, x: _density_slope(k, a, x), lambda a, x, _: _density(k + 1)(a, x), along_x
    )


@cache
def _shape_derivative(k: int) -> Rule:
    return with_slopes(
        lambda a, x: _shape_slope(k, a, x),
        lambda a, x, _: _shape_derivative(k + 1)(a, x),
        lambda a, x, _: _density(k)(a, x),
    )


def _tail(atom: Atom, sign: float, density: Rule) -> Rule:
    return with_slopes(
        atom,
        lambda a, x, _: sign * _shape_derivative(1)(a, x),
        lambda a, x, _: sign * density(a, x),
    )


def _plain_density(a: Array, x: Array) -> Array:
    return lax.exp((a - 1) * lax.log(x) - x - lgamma(a))


def _inverse(function: Rule, sign: float) -> Rule:
    """The x at which a tail has a given value."""
    return with_slopes(
        Atom(function, roundings=_ROUNDINGS),
        lambda a, _, x: -quotient(_shape_derivative(1)(a, x), _density(0)(a, x)),
        lambda a, _, x: quotient(sign, _density(0)(a, x)),
    )


STABLE["gammaincinv()"] = _inverse(scipy.special.gammaincinv, 1.0)
STABLE["gammainccinv()"] = _inverse(scipy.special.gammainccinv, -1.0)
_lower = Atom(scipy.special.gammainc, roundings=_ROUNDINGS)
_upper = Atom(scipy.special.gammaincc, roundings=_ROUNDINGS)
for _table, _slope in ((STABLE, _density(0)), (TEXTBOOK, _plain_density)):
    _table.update(igamma=_tail(_lower, 1.0, _slope), igammac=_tail(_upper, -1.0, _slope))
STABLE["igamma_grad_a"] = _shape_derivative(1)
