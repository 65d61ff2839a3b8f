"""A JAX function's own forward as its definition, if JAX can see all of it."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import jax
import jax.numpy as jnp
from jax.extend.core import jaxprs_in_params

from gradoracle._core.op import Op, Point, Specialized
from gradoracle._derivatives.nesting import wide_type
from gradoracle._graph.jax_compat import CUSTOM_CALLS, library_name
from gradoracle._graph.types import Jaxpr

_OPAQUE = {
    "bitcast_convert_type",
    "ffi_call",
    "io_callback",
    "pallas_call",
    "pure_callback",
    "while",
}
"""Primitives that have no derivative in reverse mode, or one that is zero without being meant."""
_CONCRETE = (jax.errors.ConcretizationTypeError, jax.errors.TracerArrayConversionError)


def _opaque_steps(jaxpr: Jaxpr, inside_rule: bool = False) -> Iterator[str]:
    for eqn in jaxpr.eqns:
        if inside_rule and eqn.primitive.name in _OPAQUE:
            yield eqn.primitive.name
        elif not library_name(eqn.primitive, eqn.params):
            for inner in jaxprs_in_params(eqn.params):
                yield from _opaque_steps(inner, inside_rule or eqn.primitive.name in CUSTOM_CALLS)


def specialize(op: Op, point: Point) -> Specialized:
    """Look for what would stop the forward from being differentiated without its custom rules."""
    function, plain = partial(op.function, **point.params), replace(op, _specialize=None)
    with jax.enable_x64(True):
        try:
            jaxpr = jax.make_jaxpr(function)(*(wide_type(x.shape, x.dtype) for x in point.inputs))
        except _CONCRETE:
            outputs = jax.tree.leaves(function(*map(jnp.asarray, point.inputs)))
            problem = "it needs the values of its inputs, as NumPy code or a Python branch does"
        else:
            if not (step := next(_opaque_steps(jaxpr.jaxpr), None)):
                return Specialized(plain)
            outputs, problem = jaxpr.out_avals, f"JAX cannot differentiate the {step} inside it"
    floats = [y for y in outputs if jnp.issubdtype(y.dtype, jnp.inexact)]
    wide = all(jnp.finfo(y.dtype).bits == 64 for y in floats)
    return Specialized(plain, floats, problem, [1.0] * len(floats) if wide else None)
