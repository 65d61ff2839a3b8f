"""The calls of `stop_gradient` that a definition's author wrote, as opposed to JAX's own."""

from typing import Any

from jax import lax

from gradoracle._graph import jax_compat
from gradoracle._graph.types import Equation, Jaxpr


def _line(eqn: Equation) -> str:
    """Where a user's `stop_gradient` was called, as the end of a sentence. Else ""."""
    return jax_compat.users_call(eqn) if eqn.primitive.name == "stop_gradient" else ""


def users_stops(jaxpr: Jaxpr) -> list[str]:
    """The lines that stop a gradient."""
    found = jax_compat.find_equations(jaxpr, lambda eqn: bool(_line(eqn)))
    return list(dict.fromkeys(map(_line, found)))


def without_stops(jaxpr: Jaxpr) -> Any:
    """The same jaxpr, in which those lines stop nothing."""
    return jax_compat.map_equations(
        jaxpr, lambda eqn: eqn.replace(primitive=lax.copy_p) if _line(eqn) else None
    )


def has_users_rules(jaxpr: Jaxpr) -> bool:
    """Whether it has a `custom_jvp` or `custom_vjp` that is not JAX's own."""

    def is_users(eqn: Equation) -> bool:
        is_custom = eqn.primitive.name in jax_compat.CUSTOM_CALLS
        return is_custom and not jax_compat.library_name(eqn.primitive, eqn.params)

    return bool(jax_compat.find_equations(jaxpr, is_users))
