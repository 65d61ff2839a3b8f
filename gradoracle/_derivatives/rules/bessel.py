"""The modified Bessel functions of orders 0 and 1, plain and scaled by exp(−|x|)."""

import math

import numpy as np
from jax import Array, lax

from gradoracle._derivatives.rules.families import by_cases, family, on_host
from gradoracle._derivatives.rules.registry import STABLE, TEXTBOOK, Rule, with_slopes
from gradoracle._graph.primitives import side


def _kummer_series(k: int, x: np.ndarray) -> np.ndarray:
    """M(1/2, k + 1, 2x), whose terms are all positive."""
    total = np.ones_like(x)
    for n in range(int(4 * x.max()) + 30, 0, -1):
        total = 1 + total * x * ((2 * n - 1) / (n * (n + k)))
    return total


def _scaled_derivative(k: int, x: np.ndarray) -> np.ndarray:
    """The kth derivative of exp(−x) I₀(x), for x ≥ 0."""

    def near(x: np.ndarray) -> np.ndarray:
        return math.comb(2 * k, k) / 2**k * np.exp(-2 * x) * _kummer_series(k, x)

    def far(x: np.ndarray) -> np.ndarray:
        total = np.ones_like(x)
        for n in range(30, 0, -1):
            total = 1 + total * ((n - 0.5) * (n + k - 0.5) / (2 * n)) / x
        return math.gamma(k + 0.5) / (math.pi * math.sqrt(2)) * x ** -(k + 0.5) * total

    return (-1) ** k * by_cases(x < 30 + 2 * k, near, far, x)


def _i0_derivative(k: int, x: np.ndarray) -> np.ndarray:
    """The power series of I₀, differentiated k times. Its terms share one sign."""
    x = np.clip(x, -720, 720)  # It has overflowed by then.
    first, square = (k + 1) // 2, x * x
    total = np.ones_like(x)
    for m in range(first + int(np.nanmax(abs(x), initial=0.0)) + 20, first, -1):
        total = 1 + total * (square * ((2 * m - 1) / (2 * m * (2 * m - k) * (2 * m - k - 1))))
    return math.comb(2 * first, first) / 4**first * x ** (k % 2) * total


_i0, _scaled = on_host(_i0_derivative), on_host(_scaled_derivative)
_i1_scaled = on_host(lambda k, x: _scaled_derivative(k, x) + _scaled_derivative(k + 1, x))
_plain = family(_i0)


def _by_symmetry(value: Rule, for_positive_x: Rule, parity: int) -> Rule:
    """An even (parity 0) or odd function, from its derivatives of each order at x ≥ 0."""

    def derivative(k: int, x: Array) -> Array:
        y = for_positive_x(k, lax.abs(x)) if k else value(x)
        return side(x, 0.0, "abs") * y if k and (k + parity) % 2 else y

    return family(derivative)(0)


STABLE |= {
    "bessel_i0e": _by_symmetry(lax.bessel_i0e, _scaled, 0),
    "bessel_i1e": _by_symmetry(lax.bessel_i1e, _i1_scaled, 1),
    "i0()": _plain(0),
    "i1()": _plain(1),
}

# Kernels have only I₀ and I₁, and express all derivatives in them by I₁′ = I₀ − I₁ / x.
_recurrent_i0e: Rule = with_slopes(
    lax.bessel_i0e, lambda x, y: _recurrent_i1e(x) - side(x, 0.0, "abs") * y
)
_recurrent_i1e: Rule = with_slopes(
    lax.bessel_i1e, lambda x, y: _recurrent_i0e(x) - y * (side(x, 0.0, "abs") + 1 / x)
)
TEXTBOOK |= {
    "bessel_i0e": _recurrent_i0e,
    "bessel_i1e": _recurrent_i1e,
    "i0()": lambda x: lax.exp(lax.abs(x)) * _recurrent_i0e(x),
    "i1()": lambda x: lax.exp(lax.abs(x)) * _recurrent_i1e(x),
}
