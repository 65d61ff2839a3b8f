"""The tables of derivative rules, and the tools to write one.

A rule is a function with the same value as the one it replaces, and better-behaved derivatives.
It is called as `rule(*operands, **params)` in place of a primitive, or as `rule(*operands)` in
place of a call to one of JAX's functions. It may return `NotImplemented` to decline.
"""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import Array
from jax.custom_derivatives import SymbolicZero

from gradoracle._graph.jax_compat import source
from gradoracle._graph.types import ArrayLike

Rule = Callable[..., Any]
R = TypeVar("R", bound=Rule)

STABLE: dict[str, Rule] = {}
"""The rules that are accurate everywhere. They give the reference."""
TEXTBOOK: dict[str, Rule] = {}
"""What correct kernels commonly compute. A kernel may err as much as these, unless `strict`."""
COMPOSED: dict[str, Rule] = {}
"""Textbook rules for a function that is one step of a longer formula, not the whole operator."""
COMPLEX: set[str] = set()
"""The names whose rules also take complex operands."""
OF_COMPLEX: dict[str, Rule] = {}
"""Stable rules for complex operands alone. For a primitive, JAX's own is the textbook rule."""


def rule(table: dict[str, Rule], *names: str, complex: bool = False) -> Callable[[R], R]:
    """Register a rule for primitives ("tanh") or JAX library functions ("hypot()")."""

    def register(function: R) -> R:
        table.update(dict.fromkeys(names, function))
        COMPLEX.update(names if complex else ())
        return function

    return register


def with_slopes(value: Rule, *slopes: Rule | None) -> Rule:
    """An elementwise function with the given slopes, which are its first partial derivatives.

    Each slope is called as `slope(*operands, result)`, and only if its operand is being
    differentiated. None stands for zero. Higher orders differentiate the slopes.
    """

    def tangent(y: Array, operands: Sequence[Array], tangents: Any) -> Array:
        terms = [
            t * slope(*operands, y)
            for slope, t in zip(slopes, tangents, strict=True)
            if slope and not isinstance(t, SymbolicZero)
        ]
        return sum(terms[1:], terms[0]) if terms else jnp.zeros_like(y)

    def checked(*operands: Array) -> Array:
        if len(operands) != len(slopes):  # A call keeps its name when `jax.grad` adds operands.
            raise TypeError(f"this rule takes {len(slopes)} operands, not {len(operands)}")
        return value(*operands)

    return with_tangent(checked, tangent)


def with_tangent(value: Rule, tangent: Rule) -> Rule:
    """A function with one result, whose JVP is `tangent(result, operands, tangents)`.

    A tangent that is known to be zero arrives as a `SymbolicZero`.
    """
    function = jax.custom_jvp(lambda *operands: value(*operands))

    def jvp(operands: Sequence[Array], tangents: Any) -> tuple[Array, Array]:
        y = function(*operands)
        return y, jnp.broadcast_to(tangent(y, operands, tangents), jnp.shape(y))

    function.defjvp(jvp, symbolic_zeros=True)

    def call(*operands: ArrayLike, **_params: Any) -> Array:
        dtype = jnp.result_type(*operands, float)
        return function(*(jnp.asarray(x, dtype) for x in operands))

    return call


def is_our_rule(params: dict[str, Any]) -> bool:
    """Whether a custom call came from `with_tangent`. On complex numbers those are holomorphic."""
    return __file__ in source(params)


def undetermined(*operands: Array) -> Array:
    """A slope of NaN, which means that there is no reference."""
    return jnp.nan * operands[-1]


def nan_where(condition: Array) -> Array:
    """NaN where the condition holds, and 1 elsewhere: a factor for slopes outside the domain."""
    return jnp.where(condition, jnp.nan, 1.0)
