"""The gamma function and its relatives: polygamma, zeta and beta."""

import math
from functools import cache
from typing import Any

import jax.numpy as jnp
import numpy as np
import scipy.special
from jax import Array, lax

from gradoracle._derivatives.rules.families import by_cases, family, from_library, on_host
from gradoracle._derivatives.rules.registry import (
    OF_COMPLEX,
    STABLE,
    TEXTBOOK,
    Rule,
    nan_where,
    with_slopes,
)
from gradoracle._graph.primitives import Atom, above, accumulated, exact

_SHIFT = 24
"""How many terms are summed directly, before an asymptotic series takes over."""
_BERNOULLI = [
    (n, 2 * (-1) ** (n // 2 + 1) * scipy.special.zeta(n) / math.tau**n) for n in range(2, 26, 2)
]
"""Pairs of n and Bₙ / n!."""


def _hurwitz(s: np.ndarray, q: np.ndarray) -> np.ndarray:
    """Σ (q + n)⁻ˢ. For q < 0 it is real only if s is whole, and then it is found by reflection."""

    def reflected(s: np.ndarray, q: np.ndarray) -> np.ndarray:
        below = scipy.special.zeta(s, np.ceil(q) - q) - scipy.special.zeta(s, 1 - q)
        total = scipy.special.zeta(s, q - np.floor(q)) + (-1.0) ** s * below
        return np.where(q == np.floor(q), np.nan, total)

    return by_cases(q < 0, reflected, scipy.special.zeta, s, q)


def _polygamma_value(n: np.ndarray, x: np.ndarray) -> np.ndarray:
    def higher(n: np.ndarray, x: np.ndarray) -> np.ndarray:
        return (-1.0) ** (n + 1) * scipy.special.gamma(n + 1) * _hurwitz(n + 1, x)

    n, x = np.broadcast_arrays(n, x)
    return by_cases(n == 0, lambda _, x: scipy.special.digamma(x), higher, n, x)


_polygamma = Atom(_polygamma_value, roundings=8.0)
polygamma: Rule = with_slopes(
    lambda n, x: _polygamma(exact(n), accumulated(x)), None, lambda n, x, _: polygamma(n + 1, x)
)


@family
def _log_gamma(k: int, x: Array) -> Array:
    if k < 2:
        return lax.digamma(accumulated(x)) if k else lax.lgamma(x)
    return polygamma(k - 1.0, x)


lgamma, digamma = _log_gamma(0), _log_gamma(1)
STABLE["gamma()"] = with_slopes(from_library(scipy.special.gamma, 8.0), lambda x, y: y * digamma(x))


def _zeta_along_s(k: int, s: np.ndarray, q: np.ndarray) -> np.ndarray:
    """Σ (−log(q + n))ᵏ (q + n)⁻ˢ: the Euler–Maclaurin formula, differentiated k times in s."""
    if k == 0:
        return _hurwitz(s, q)
    head = sum((-np.log(q + n)) ** k * (q + n) ** -s for n in range(_SHIFT))
    # The tail is a⁻ˢ times a series, of which we keep the Taylor coefficients in s.
    a = q + _SHIFT
    series = np.stack([a * (-1) ** j / (s - 1) ** (j + 1) + 0.5 * (j == 0) for j in range(k + 1)])
    rising = np.zeros_like(series)
    rising[0] = 1.0
    weights = dict(_BERNOULLI)
    for n in range(max(weights) - 1):
        rising = ((s + n) * rising + np.concatenate([0 * rising[:1], rising[:-1]])) / a
        series += weights.get(n + 2, 0.0) * rising
    tail = sum(math.perm(k, j) * series[j] * (-np.log(a)) ** (k - j) for j in range(k + 1))
    return np.where(s > 1, head + tail * a**-s, np.nan)


@cache
def _zeta(k: int) -> Rule:
    """The kth derivative of ζ(s, q) in s. Its derivatives in s and in q are sums of the same."""
    value = from_library(lambda s, q: _zeta_along_s(k, *np.broadcast_arrays(s, q)), 8.0)

    def along_q(s: Array, q: Array, _: Array) -> Array:
        slope = -s * nan_where(~above(s, 1.0)) * _zeta(k)(s + 1, q)
        return slope - k * _zeta(k - 1)(s + 1, q) if k else slope

    return with_slopes(value, lambda s, q, _: _zeta(k + 1)(s, q), along_q)


def _increment_value(k: int, a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """The kth derivative of lgamma at a + b, less that at a, for positive a and a + b.

    Each term of Stirling's series is differenced by itself, so nothing cancels when b ≪ a.
    """

    def step(power: int, x: np.ndarray) -> np.ndarray:
        """(x + b)⁻ᵖ − x⁻ᵖ."""
        return x**-power * np.expm1(-power * np.log1p(b / x))

    x = a + _SHIFT
    series = sum(c * math.factorial(n + k - 2) * step(n + k - 1, x) for n, c in _BERNOULLI)
    if k == 0:
        head = sum(np.log1p(b / (a + n)) for n in range(_SHIFT))
        return (x - 0.5) * np.log1p(b / x) + b * (np.log(x + b) - 1) + series - head
    head = sum(step(k, a + n) for n in range(_SHIFT)) + step(k, x) / 2
    leading = math.factorial(k - 2) * step(k - 1, x) if k > 1 else -np.log1p(b / x)
    return (-1) ** k * (math.factorial(k - 1) * head + leading + series)


_positive_increment = on_host(_increment_value)


def _increment(k: int, a: Array, b: Array) -> Array:
    plain = _log_gamma(k)(a + b) - _log_gamma(k)(a)
    return jnp.where(above(a, 0.0) & above(a + b, 0.0), _positive_increment(k, a, b), plain)


@cache
def _betaln_along_first(k: int) -> Rule:
    return with_slopes(
        lambda a, b: -_increment(k, a, b),
        lambda a, b, _: _betaln_along_first(k + 1)(a, b),
        lambda a, b, _: -_log_gamma(k + 1)(a + b),
    )


def _betaln_value(a: Array, b: Array) -> Array:
    swap = above(a, b)
    small, large = jnp.where(swap, b, a), jnp.where(swap, a, b)
    return lax.lgamma(small) - _increment(0, large, small)


betaln = STABLE["betaln()"] = with_slopes(
    _betaln_value,
    lambda a, b, _: _betaln_along_first(1)(a, b),
    lambda a, b, _: _betaln_along_first(1)(b, a),
)
_gamma_sign = Atom(scipy.special.gammasgn, roundings=0.0)


def _signed_exp(logarithm: Array, *arguments: Array) -> Array:
    """A ratio of gamma functions, from the logarithm of its magnitude."""
    sign: Any = math.prod(_gamma_sign(exact(x)) for x in arguments)
    return exact(sign) * lax.exp(logarithm)


def _beta_integral(orders: tuple[int, int], a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """∫ logⁱ(t) logʲ(1 − t) tᵃ⁻¹ (1 − t)ᵇ⁻¹ dt for i, j > 0, by the trapezoid rule in logit(t)."""
    (i, j), total = orders, np.zeros(a.shape)
    peak, spacing = np.log((a + j) / (b + i)), np.sqrt(1 / (a + j) + 1 / (b + i)) / 6
    reach = 260 + 20 * (i + j)
    for nodes in np.array_split(np.arange(-reach, reach), 16):
        u = peak + np.multiply.outer(nodes, spacing)
        left, right = scipy.special.log_expit(u), scipy.special.log_expit(-u)
        total += np.sum(left**i * right**j * np.exp(a * left + b * right), 0)
    return total * spacing


_mixed_beta = on_host(_beta_integral)


@cache
def _positive_beta(i: int, j: int) -> Rule:
    """A partial derivative of beta. From exp(betaln), the mixed ones cancel for small arguments."""

    def value(a: Array, b: Array) -> Array:
        if j:
            return _mixed_beta((i, j), a, b) if i else _positive_beta(j, 0)(b, a)
        found: list[Any] = [lax.exp(_betaln_value(a, b))]
        slopes = [-_increment(k + 1, a, b) for k in range(i)]
        for n in range(i):
            found.append(sum(math.comb(n, k) * slopes[k] * found[n - k] for k in range(n + 1)))
        return found[i]

    return with_slopes(
        value,
        lambda a, b, _: _positive_beta(i + 1, j)(a, b),
        lambda a, b, _: _positive_beta(i, j + 1)(a, b),
    )


def _beta(a: Array, b: Array) -> Array:
    plain = _signed_exp(betaln(a, b), a, b, a + b)
    return jnp.where(above(a, 0.0) & above(b, 0.0), _positive_beta(0, 0)(a, b), plain)


@cache
def _log_poch(k: int) -> Rule:
    """The kth derivative in z of log |Γ(z + m) / Γ(z)|."""
    return with_slopes(
        lambda z, m: _increment(k, z, m),
        lambda z, m, _: _log_poch(k + 1)(z, m),
        lambda z, m, _: _log_gamma(k + 1)(z + m),
    )


def _complex_log_gamma_derivative(k: int, z: np.ndarray) -> np.ndarray:
    """Beyond digamma: Stirling's series, after enough steps to the right. Too many give NaN."""
    if k < 2:
        return scipy.special.digamma(z) if k else scipy.special.loggamma(z)
    z = np.where(z.real > -1e4, z, np.nan)
    steps = _SHIFT + int(-np.nanmin(z.real, initial=0.0))
    head, w = sum((1 / (z + n)) ** k for n in range(steps)), 1 / (z + steps)
    series = sum(c * math.factorial(n + k - 2) * w ** (n + k - 1) for n, c in _BERNOULLI)
    leading = math.factorial(k - 2) * w ** (k - 1)
    return (-1) ** k * (math.factorial(k - 1) * (head + w**k / 2) + leading + series)


_complex_log_gamma = family(on_host(_complex_log_gamma_derivative, 32.0))(0)


def _textbook_betaln(a: Array, b: Array) -> Array:
    return lgamma(a) + lgamma(b) - lgamma(a + b)


STABLE |= {
    "beta()": _beta,
    "digamma": digamma,
    "lgamma": lgamma,
    "poch()": lambda z, m: _signed_exp(_log_poch(0)(z, m), z, z + m),
    "polygamma": polygamma,
    "zeta": _zeta(0),
    "zeta()": _zeta(0),
}
OF_COMPLEX |= {
    "gamma()": lambda z: lax.exp(_complex_log_gamma(z)),
    "loggamma()": _complex_log_gamma,
}
TEXTBOOK |= {
    "beta()": lambda a, b: _signed_exp(_textbook_betaln(a, b), a, b, a + b),
    "betaln()": _textbook_betaln,
    "gamma()": lambda x: _signed_exp(lgamma(x), x),
    "poch()": lambda z, m: _signed_exp(lgamma(z + m) - lgamma(z), z, z + m),
}
