"""Tools for functions that have their own formula for the derivative of each order."""

from collections.abc import Callable
from functools import cache, partial
from typing import Any

import numpy as np
from jax import Array

from gradoracle._derivatives.rules.registry import Rule, with_slopes
from gradoracle._graph.primitives import Atom, accumulated

_DERIVATIVE_ROUNDINGS = 8.0


def family(derivative: Callable[[int, Array], Any]) -> Callable[[int], Rule]:
    """The rules f₀, f₁, … of one argument, where fₖ(x) is `derivative(k, x)` and fₖ′ is fₖ₊₁."""

    @cache
    def member(k: int) -> Rule:
        return with_slopes(partial(derivative, k), lambda x, _: member(k + 1)(x))

    return member


def on_host(function: Callable[..., Any], roundings: float = _DERIVATIVE_ROUNDINGS) -> Rule:
    """`function(order, *arrays)` in NumPy, as one step of a formula.

    The arrays count as rounded once, because no kernel keeps relative accuracy beside a root.
    `roundings` is the function's own error, as in `Atom`.
    """

    @cache
    def atom(k: Any) -> Atom:
        return Atom(lambda *xs: function(k, *np.broadcast_arrays(*xs)), roundings=roundings)

    return lambda k, *operands: atom(k)(*map(accumulated, operands))


def from_library(function: Rule, roundings: float = 16.0) -> Rule:
    """A host function whose last argument counts as rounded once, for the sake of its roots."""
    atom = Atom(function, roundings=roundings)
    return lambda *operands: atom(*operands[:-1], accumulated(operands[-1]))


def by_cases(condition: np.ndarray, inside: Rule, outside: Rule, *arrays: np.ndarray) -> np.ndarray:
    """`np.where` for costly functions: each is given only its own elements."""
    result = np.empty(np.shape(condition))
    for mask, function in ((condition, inside), (~condition, outside)):
        if np.any(mask):
            result[mask] = function(*(np.asarray(x)[mask] for x in arrays))
    return result
