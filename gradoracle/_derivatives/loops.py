"""A scan that can be differentiated in reverse mode again and again, and keeps its body's rules.

When JAX transposes a scan, it inlines every `custom_jvp` in the body, so the next order would not
use our rules. Here the backward pass is another such scan, and JAX differentiates only bodies.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

Advance = Callable[[Any, Any, Any], tuple[Any, Any]]
"""Takes the constants, the state and a row. Gives the next state and the row of the outputs."""


def plain_scan(advance: Advance, fixed: Any, start: Any, rows: Any, **options: Any) -> Any:
    """`lax.scan`, with the constants as an argument."""
    return lax.scan(partial(advance, fixed), start, rows, **options)


def _floats(tree: Any, like: Any) -> Any:
    """Put None where `like` has integers, which have no cotangent."""
    return jax.tree.map(
        lambda x, y: y if jnp.issubdtype(x.dtype, jnp.inexact) else None, like, tree
    )


def scan(advance: Advance, fixed: Any, start: Any, rows: Any, *, length: int, reverse: bool) -> Any:
    """`plain_scan`, for reverse mode alone."""
    loop = jax.custom_vjp(lambda *xs: plain_scan(advance, *xs, length=length, reverse=reverse))

    def remembering(fixed: Any, state: Any, row: Any) -> Any:
        new, outputs = advance(fixed, state, row)
        return new, (outputs, state)

    def forward(fixed: Any, start: Any, rows: Any) -> Any:
        end, (stacked, states) = scan(
            remembering, fixed, start, rows, length=length, reverse=reverse
        )
        return (end, stacked), (fixed, states, rows, end, stacked)

    def retreat(fixed: Any, carried: Any, saved: Any) -> Any:
        (of_state, total), (state, row, of_outputs) = carried, saved
        _, pull = jax.vjp(lambda *xs: _floats(*[advance(*xs)] * 2), fixed, state, row)
        of_fixed, of_state, of_row = _floats(pull((of_state, of_outputs)), (fixed, state, row))
        return (of_state, jax.tree.map(jnp.add, total, of_fixed)), of_row

    def backward(saved: Any, cotangents: Any) -> Any:
        fixed, states, rows, *results = saved
        of_end, of_stacked = _floats(cotangents, tuple(results))
        first = of_end, jax.tree.map(jnp.zeros_like, _floats(fixed, fixed))
        (of_start, of_fixed), of_rows = scan(
            retreat, fixed, first, (states, rows, of_stacked), length=length, reverse=not reverse
        )
        return of_fixed, of_start, of_rows

    loop.defvjp(forward, backward)
    return loop(fixed, start, rows)
