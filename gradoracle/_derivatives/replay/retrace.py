"""Run a jaxpr again as ordinary steps on one device, in its own dtypes or in float64."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend import source_info_util
from jax.extend.core import Literal

from gradoracle._derivatives import draws
from gradoracle._derivatives.nesting import wide_type
from gradoracle._derivatives.replay import shards
from gradoracle._graph import jax_compat
from gradoracle._graph.types import Array, Equation, Jaxpr, Type, type_of

PLACEMENTS = {"device_put", "layout_constraint", "reshard", "sharding_constraint"}
PLACEMENTS |= {"preduced", "pvary", "reduced_vary_cast"}
"""The primitives that say where an array is, and leave its values alone."""
FOREIGN = {"bitcast_convert_type", "ffi_call", "io_callback", "pure_callback"}
"""Primitives that work in one dtype, and have no derivative or one that is zero by accident."""
_DTYPES = ("dtype", "new_dtype", "out_dtype", "preferred_element_type")


def is_spread(eqn: Equation) -> bool:
    """Whether an equation has a meaning only on several devices, or on a grid of programs."""
    types = (var.aval for var in eqn.outvars)
    has_mesh = any(hasattr(t, "sharding") and not t.sharding.mesh.empty for t in types)
    return has_mesh or eqn.primitive.name in ("pallas_call", "shard_map", "sharding_constraint")


def cast(x: Any, dtype: Any) -> Array:
    """An array in a dtype, which may be that of a random key."""
    return x if x.dtype == dtype else lax.convert_element_type(x, dtype)


@dataclass
class Retracer:
    """Applies each equation anew. A call is inlined, unless it is one of JAX's own functions."""

    keeps_rules: bool = False
    """Whether the `custom_jvp` and `custom_vjp` of the program's author stay."""
    keeps_foreign: bool = False
    """Whether another library's primitive stays, with its rule, though it could be inlined."""
    is_wide: bool = False

    def run(self, closed: Jaxpr, *arguments: Array) -> list[Array]:
        """The jaxpr's results."""
        jaxpr, constants = jax_compat.unpack(closed)
        values = dict(zip(jaxpr.invars, arguments, strict=True))
        values.update(zip(jaxpr.constvars, map(self.constant, constants, jaxpr.constvars)))

        def read(var: Any) -> Array:
            return self.constant(var.val, var) if isinstance(var, Literal) else values[var]

        for eqn in jaxpr.eqns:
            if eqn.outvars or eqn.primitive.name not in ("debug_callback", "debug_print"):
                with source_info_util.user_context(eqn.source_info.traceback):
                    results = self.apply(eqn, *map(read, eqn.invars))
                values.update(zip(eqn.outvars, results, strict=True))
        return list(map(read, jaxpr.outvars))

    def dtype(self, own: Any) -> Any:
        """The dtype that an array gets in place of its own."""
        is_float = self.is_wide and jnp.issubdtype(own, jnp.inexact)
        return wide_type((), np.dtype(own)).dtype if is_float else own

    def types(self, variables: Sequence[Any]) -> list[Type]:
        return [Type(var.aval.shape, self.dtype(var.aval.dtype)) for var in variables]

    def constant(self, value: Any, var: Any) -> Array:
        if isinstance(value, jax.core.Tracer) or jnp.issubdtype(
            var.aval.dtype, jax.dtypes.extended
        ):
            return value
        return np.asarray(value, var.aval.dtype).astype(self.dtype(var.aval.dtype))

    def apply(self, eqn: Equation, *operands: Array) -> list[Array]:
        """One equation's results."""
        name, params = eqn.primitive.name, eqn.params
        if name in PLACEMENTS:
            return list(operands)
        if name == "shard_map":
            inner = replace(self, keeps_rules=False)
            arrays = list(map(jnp.asarray, operands))
            return list(shards.shard_map(partial(inner.run, params["jaxpr"]), arrays, eqn))
        if name in shards.COLLECTIVES:
            return [shards.collective(name, jnp.asarray(x), params) for x in operands]
        if jax_compat.library_name(eqn.primitive, params):
            return self.library_call(eqn, *operands)
        has_rule = name in jax_compat.CUSTOM_CALLS and self.keeps_rules
        if has_rule and not jax_compat.find_equations(jax_compat.callee(params), is_spread):
            return self.in_own_dtypes(eqn, *operands)
        if name == "custom_linear_solve" and self.keeps_rules:
            return self.linear_solve(eqn, *operands)
        if call := jax_compat.body_of(eqn, operands, foreign=not self.keeps_foreign):
            return self.run(call[0], *call[1])
        if name in ("cond", "scan", "while"):
            return list(getattr(self, f"run_{name}")(eqn, *operands))
        if name in (*FOREIGN, "call_hi_primitive") or jax_compat.is_foreign(eqn.primitive):
            return self.in_own_dtypes(eqn, *operands)
        changed = {key: self.parameter(key, value) for key, value in params.items()}
        return jax_compat.apply(eqn.primitive, changed, *operands)

    def parameter(self, key: str, value: Any) -> Any:
        if key in ("sharding", "out_sharding"):
            return None
        if isinstance(value, Jaxpr):  # Such as the addition by which a scatter combines numbers.
            again = self.traced(value, self.types(jax_compat.unpack(value)[0].invars))
            return again if type(again) is type(value) else again.jaxpr
        return self.dtype(value) if key in _DTYPES and value is not None else value

    def traced(self, jaxpr: Jaxpr, types: Sequence[Any]) -> Any:
        """Another trace of a jaxpr, with its loops left as they are."""
        return jax.make_jaxpr(partial(self.plain().run, jaxpr))(*types)

    def plain(self) -> "Retracer":
        """One with the same settings, and none of what a subclass does to loops."""
        return Retracer(self.keeps_rules, self.keeps_foreign, self.is_wide)

    def in_own_dtypes(self, eqn: Equation, *operands: Array) -> list[Array]:
        given = [cast(x, type_of(var).dtype) for x, var in zip(operands, eqn.invars)]
        results = jax_compat.apply(eqn.primitive, eqn.params, *given)
        return [cast(y, self.dtype(y.dtype)) for y in results]

    def library_call(self, eqn: Equation, *operands: Any) -> list[Any]:
        """A call that keeps its name, by which `rewrite` finds our rule for it."""
        if self.is_wide and draws.is_draw(eqn):
            return draws.drawn_like(eqn, self.types(eqn.outvars), *operands)
        body = jax_compat.callee(eqn.params)
        inner = replace(self.plain(), keeps_rules=True)
        again = inner.traced(body, self.types(eqn.invars))
        return jax_compat.call_named_like(body, again, *operands)

    def linear_solve(self, eqn: Equation, *operands: Array) -> list[Array]:
        """A `lax.custom_linear_solve`, whose operands start with its four functions' constants."""
        inner = self.plain()
        ends = np.cumsum([0, *eqn.params["const_lengths"]])
        *constants, rhs = (list(operands[a:b]) for a, b in zip(ends, [*ends[1:], None]))

        def solver(k: int) -> Callable[..., Any]:
            def solve(_: Any, b: list[Array]) -> tuple[list[Array], list[Array]]:
                results = inner.run(eqn.params["jaxprs"][k], *constants[k], *b)
                return results[: len(b)], results[len(b) :]

            return solve

        transposed = solver(3) if eqn.params["jaxprs"][3] else None
        x, others = lax.custom_linear_solve(
            lambda x: solver(0)(None, x)[0], rhs, solver(2), transposed, has_aux=True
        )
        return [*x, *others]

    def run_cond(self, eqn: Equation, index: Array, *operands: Array) -> list[Array]:
        return lax.switch(index, [partial(self.run, b) for b in eqn.params["branches"]], *operands)

    def run_scan(self, eqn: Equation, *operands: Array) -> list[Array]:
        params, counts = eqn.params, jax_compat.scan_counts(eqn.params)
        first, second = counts["consts"], counts["consts"] + counts["carry"]

        def advance(state: list[Array], row: list[Array]) -> tuple[list[Array], list[Array]]:
            results = self.run(params["jaxpr"], *operands[:first], *state, *row)
            return results[: len(state)], results[len(state) :]

        start, rows = list(operands[first:second]), list(operands[second:])
        state, stacked = self.scan(advance, start, rows, params["length"], params["reverse"])
        return [*state, *stacked]

    def scan(self, *arguments: Any) -> Any:
        return lax.scan(*arguments)

    def loop(self, eqn: Equation, *operands: Array) -> tuple[Any, Any, list[Array]]:
        """A while loop's test, its body and its first state."""
        first = eqn.params["cond_nconsts"]
        second = first + eqn.params["body_nconsts"]
        plain = self.plain()
        return (
            lambda state: plain.run(eqn.params["cond_jaxpr"], *operands[:first], *state)[0],
            lambda state: self.run(eqn.params["body_jaxpr"], *operands[first:second], *state),
            list(operands[second:]),
        )

    def run_while(self, eqn: Equation, *operands: Array) -> list[Array]:
        test, body, start = self.loop(eqn, *operands)
        shape = eqn.params["cond_jaxpr"].out_avals[0].shape
        if not shape:
            return lax.while_loop(test, body, start)
        # This is a batch of loops. JAX makes one only under vmap, so bind the primitive itself.
        jaxprs = {
            key: self.traced(eqn.params[key], self.types(eqn.params[key].jaxpr.invars))
            for key in ("cond_jaxpr", "body_jaxpr")
        }
        return jax_compat.apply(eqn.primitive, eqn.params | jaxprs, *operands)
