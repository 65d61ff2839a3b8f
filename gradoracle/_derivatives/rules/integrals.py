"""Special functions that are integrals. SciPy gives their values, and the integrand their slopes.

The derivatives of the incomplete beta function in a and b are NaN, which means no reference.
"""

import math
from typing import Any

import jax.numpy as jnp
import numpy as np
import scipy.special
from jax import Array, lax

from gradoracle._derivatives.rules.elementary import quotient
from gradoracle._derivatives.rules.families import by_cases, family, from_library, on_host
from gradoracle._derivatives.rules.gamma import betaln
from gradoracle._derivatives.rules.registry import (
    OF_COMPLEX,
    STABLE,
    TEXTBOOK,
    Rule,
    nan_where,
    undetermined,
    with_slopes,
)
from gradoracle._derivatives.rules.removable import sinc
from gradoracle._graph.primitives import Atom, above, accumulated, exact

_FAR = 9.0
"""From this magnitude on, the asymptotic series of Dawson's integral has every digit."""


def _beta_density(a: Array, b: Array, x: Array, _: Array) -> Array:
    logarithm = STABLE["xlogy()"](a - 1, x) + STABLE["xlog1py()"](b - 1, -x) - betaln(a, b)
    return lax.exp(logarithm) * nan_where(above(0.0, x) | above(x, 1.0))


def _expn_value(n: np.ndarray, x: np.ndarray) -> np.ndarray:
    """Eₙ(x) for a whole n. Negative ones arise as derivatives."""

    def negative(n: np.ndarray, x: np.ndarray) -> np.ndarray:
        return scipy.special.gammaincc(1 - n, x) * scipy.special.gamma(1 - n) * x ** (n - 1)

    n, x = np.broadcast_arrays(np.where(n == np.floor(n), n, np.nan), x)
    return by_cases(n > 0, lambda n, x: scipy.special.expn(n.astype(int), x), negative, n, x)


_expn_atom = Atom(_expn_value, roundings=16.0)
_expn: Rule = with_slopes(
    lambda n, x: _expn_atom(exact(n), accumulated(x)), None, lambda n, x, _: -_expn(n - 1, x)
)
_si = with_slopes(from_library(lambda x: scipy.special.sici(x)[0]), lambda x, _: sinc(x / math.pi))
_ci = with_slopes(
    from_library(lambda x: scipy.special.sici(x)[1]), lambda x, _: quotient(lax.cos(x), x)
)
_fresnel = [
    with_slopes(
        from_library(lambda x, k=k: scipy.special.fresnel(x)[k]),
        lambda x, _, wave=wave: wave(math.pi / 2 * (x * x)),
    )
    for k, wave in enumerate((lax.sin, lax.cos))
]


def _dawson_far(k: int, z: np.ndarray) -> np.ndarray:
    """The asymptotic series of Dawson's integral, differentiated k times."""
    total = np.ones_like(z)
    for n in range(60, 0, -1):
        total = 1 + total * ((2 * n + k) * (2 * n + k - 1) / (4 * n)) / z / z
    return math.factorial(k) / 2 * (-1 / z) ** k / z * total


def _dawson_derivative(k: int, x: np.ndarray) -> np.ndarray:
    def near(x: np.ndarray) -> np.ndarray:
        kummer = scipy.special.hyp1f1(k // 2 + 1, 1.5 - k % 2, -x * x)
        return (-4.0) ** (k // 2) * math.factorial(k // 2) * x ** (1 - k % 2) * kummer

    return by_cases(abs(x) < _FAR + k / 4, near, lambda x: _dawson_far(k, x), x)


_dawson, _asymptotic = on_host(_dawson_derivative), on_host(_dawson_far)
_wofz = from_library(scipy.special.wofz, 64.0)


def _recurrent(k: int, z: Array, value: Array, constant: complex) -> Array:
    """The kth derivative of a function with f′ = constant − 2z f."""
    found: list[Any] = [value, constant - 2 * z * value]
    for n in range(1, k):
        found.append(-2 * (z * found[n] + n * found[n - 1]))
    return found[k]


def _faddeeva(k: int, z: Array) -> Array:
    """The recurrence cancels for a large z, where w is a series and, below the axis, 2 exp(−z²)."""
    scale = 2j / math.sqrt(math.pi)
    bell = jnp.where(above(0.0, z.imag), _recurrent(k, z, 2 * lax.exp(-(z * z)), 0), 0.0)
    near = _recurrent(k, z, _wofz(z), scale)
    return jnp.where(above(abs(z), _FAR + k / 4), scale * _asymptotic(k, z) + bell, near)


STABLE |= {
    "dawsn()": family(_dawson)(0),
    "expn()": _expn,
    "fresnel()": lambda x: [f(x) for f in _fresnel],
    "regularized_incomplete_beta": with_slopes(
        Atom(scipy.special.betainc, roundings=64.0), undetermined, undetermined, _beta_density
    ),
    "sici()": lambda x: [_si(x), _ci(x)],
}
OF_COMPLEX["wofz()"] = family(_faddeeva)(0)
TEXTBOOK |= {
    "dawsn()": with_slopes(lambda x: _dawson(0, x), lambda x, y: 1 - 2 * x * y),
    "sici()": lambda x: [with_slopes(_si, lambda x, _: lax.sin(x) / x)(x), _ci(x)],
}
