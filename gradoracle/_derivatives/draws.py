"""Make a definition with a fixed random key draw the numbers that the candidate draws.

What `jax.random` draws depends on the dtype, and the oracle traces in float64. So the definition is
traced again in the candidate's dtypes, and each draw of that trace replaces its float64 twin.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from gradoracle._graph import jax_compat
from gradoracle._graph.types import Equation, Jaxpr

_CURE = "draw the numbers outside it, and pass them as an input"
UNDER_A_RULE = f"it draws random numbers under a custom derivative rule; {_CURE}"


def is_draw(eqn: Equation) -> bool:
    """Whether an equation draws random numbers or makes a key."""
    in_library = jax_compat.library_file(eqn.primitive, eqn.params).startswith("random")
    return in_library or eqn.primitive.name in ("random_bits", "random_seed")


def draws_of(jaxpr: Jaxpr) -> list[Equation]:
    """The equations that draw random numbers or make a key, those in loops and calls included."""
    return jax_compat.find_equations(jaxpr, is_draw)


def with_draws_of(narrow: Jaxpr, wide: Jaxpr) -> Jaxpr:
    """The trace `wide`, with the draws of `narrow`, another trace of the same function."""
    theirs, ours = draws_of(narrow), draws_of(wide)
    if len(theirs) != len(ours):
        raise ValueError(f"how many random draws it makes depends on the dtype; {_CURE}")
    twins = iter(theirs)

    def change(eqn: Equation, in_custom_call: bool = False) -> Equation | None:
        if eqn.primitive.name in jax_compat.CUSTOM_CALLS and not is_draw(eqn):
            jax_compat.map_equations(
                jax_compat.callee(eqn.params), partial(change, in_custom_call=True)
            )
            return eqn
        if not is_draw(eqn):
            return None
        if _text(twin := next(twins)) == _text(eqn):
            return eqn
        if in_custom_call:  # JAX traces the rule later, and it would draw in float64.
            raise ValueError(UNDER_A_RULE)
        draw = partial(drawn_like, twin, [var.aval for var in eqn.outvars])
        (call,) = jax_compat.unpack(jax.make_jaxpr(draw)(*(v.aval for v in eqn.invars)))[0].eqns
        return call.replace(invars=eqn.invars, outvars=eqn.outvars)

    return jax_compat.map_equations(wide, change)


def _text(eqn: Equation) -> str:
    """A draw's types and steps, which decide the numbers that it gives."""
    return str(([var.aval for var in (*eqn.invars, *eqn.outvars)], jax_compat.callee(eqn.params)))


def _cast(arrays: Sequence[Any], types: Sequence[Any]) -> list[Array]:
    return [x if x.dtype == t.dtype else x.astype(t.dtype) for x, t in zip(arrays, types)]


def _is_real(x: Any) -> bool:
    return jnp.issubdtype(x.dtype, jnp.floating)


def _run(twin: Equation, types: Sequence[Any], *operands: Array) -> list[Array]:
    given = _cast(list(map(jnp.asarray, operands)), [var.aval for var in twin.invars])
    return _cast(jax_compat.apply(twin.primitive, twin.params, *given), types)


def _run_on_bits(*operands: Array, twin: Equation, types: Sequence[Any]) -> list[Array]:
    pairs = zip(operands, twin.invars)
    values = [lax.bitcast_convert_type(x, np.float64) if _is_real(v.aval) else x for x, v in pairs]
    return _run(twin, types, *values)


# One opaque step, so that JAX itself draws, in the candidate's dtype. Its floating operands travel
# as bits, since the error interpreter would otherwise perturb them.
_drawn = jax_compat.new_primitive(
    "drawn", _run_on_bits, lambda *_, twin, types: list(types), many=True
)


def drawn_like(twin: Equation, types: Sequence[Any], *operands: Array) -> list[Array]:
    """The results of `twin` in the given types, differentiable in a parameter such as a bound."""

    @jax.custom_jvp
    def draw(*operands: Array) -> list[Array]:
        bits = [
            lax.bitcast_convert_type(jnp.asarray(x, np.float64), np.uint64) if _is_real(x) else x
            for x in operands
        ]
        return _drawn.bind(*bits, twin=twin, types=tuple(types))

    @draw.defjvp
    def _(primals: Sequence[Array], tangents: Sequence[Array]) -> Any:
        values, slopes = jax.jvp(partial(_run, twin, types), tuple(primals), tuple(tangents))
        if "random_gamma" not in _text(twin):
            return values, slopes
        # Run step by step, this sampler would draw in float64, so its slopes are undetermined.
        return draw(*primals), [np.nan * t if _is_real(t) else t for t in slopes]

    return draw(*operands)
