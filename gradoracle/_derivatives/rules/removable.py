"""Functions that are 0 / 0 at some point. Near it, the quotient rule loses all its digits."""

import math
from functools import cache
from typing import Any

import numpy as np
import scipy.special
from jax import lax

from gradoracle._derivatives.rules.elementary import log, log1p
from gradoracle._derivatives.rules.families import by_cases, family, on_host
from gradoracle._derivatives.rules.registry import STABLE, TEXTBOOK, Rule, with_slopes


def _sinc_derivative(k: int, x: np.ndarray) -> np.ndarray:
    def near(x: np.ndarray) -> Any:
        t = math.pi * x
        powers = range(k % 2, 3 * k + 24, 2)
        return sum((-1) ** ((n + k) // 2) / math.factorial(n) / (n + k + 1) * t**n for n in powers)

    def far(x: np.ndarray) -> np.ndarray:
        # Whole turns are taken out exactly, so the roots of the sine are exact too.
        whole = np.round(x)
        sign, angle = 1 - 2 * (whole % 2), math.pi * (x - whole)
        sine, cosine = sign * np.sin(angle), sign * np.cos(angle)
        result = np.zeros_like(x)
        for n in range(k + 1):
            result = ((sine, cosine, -sine, -cosine)[n % 4] - n * result) / math.pi / x
        return result

    return math.pi**k * by_cases(math.pi * abs(x) < 0.5 + k / 2, near, far, x)


def _spence_derivative(k: int, x: np.ndarray) -> np.ndarray:
    """spence′(x) is log(x) / (1 − x). Its derivatives are tails of the series of −log(1 − w)."""
    if k == 0:
        return scipy.special.spence(x)
    radius = 0.5 ** (1 / k)

    def near(x: np.ndarray, w: np.ndarray) -> np.ndarray:
        return np.polyval(1 / np.arange(57 * k, k - 1, -1), w) / x**k

    def far(x: np.ndarray, w: np.ndarray) -> np.ndarray:
        inverse = 1 / (x - 1)
        return np.log(x) * inverse**k - sum(x**-n * inverse ** (k - n) / n for n in range(1, k))

    w = (x - 1) / x
    return (-1) ** k * math.factorial(k - 1) * by_cases(abs(w) < radius, near, far, x, w)


def _exprel_derivative(k: int, t: np.ndarray) -> np.ndarray:
    """∫ sᵏ exp(t s) ds from 0 to 1, which is the kth derivative of expm1(t) / t."""

    def rising(t: np.ndarray) -> np.ndarray:
        t = np.minimum(t, 750.0)  # It has overflowed by then.
        total = np.zeros_like(t)
        for n in range(2 * int(np.nanmax(t, initial=0.0)) + 40, -1, -1):
            total = 1 / (n + k + 1) + total * t / (n + 1)
        return total

    def falling(t: np.ndarray) -> np.ndarray:
        return math.factorial(k) * scipy.special.gammainc(k + 1, -t) * (-t) ** -(k + 1.0)

    return by_cases(t < -1, falling, rising, t)


_spence, _exprel = on_host(_spence_derivative), on_host(_exprel_derivative)


@cache
def _boxcox(logarithm: Rule, k: int) -> Rule:
    """expm1(p · logarithm(x)) / p, differentiated k times in p."""
    return with_slopes(
        lambda x, p: logarithm(x) ** (k + 1) * _exprel(k, p * logarithm(x)),
        lambda x, p, _: logarithm(x) ** k * lax.exp((p - 1) * logarithm(x)),
        lambda x, p, _: _boxcox(logarithm, k + 1)(x, p),
    )


def _plain_boxcox(logarithm: Rule) -> Rule:
    return lambda x, p: lax.expm1(p * logarithm(x)) / p


sinc = family(on_host(_sinc_derivative, 4.0))(0)
STABLE.update({"sinc()": sinc, "spence()": family(_spence)(0)})
STABLE.update({"boxcox()": _boxcox(log, 0), "boxcox1p()": _boxcox(log1p, 0)})
TEXTBOOK |= {
    "boxcox()": _plain_boxcox(log),
    "boxcox1p()": _plain_boxcox(log1p),
    "sinc()": lambda x: lax.sin(math.pi * x) / (math.pi * x),
    "spence()": with_slopes(lambda x: _spence(0, x), lambda x, _: lax.log(x) / (1 - x)),
}
