"""A JAX function's own forward as its definition, if JAX can see all of it."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import jaxprs_in_params

from gradoracle._core.formats import widen
from gradoracle._core.op import Op, Point, Specialized
from gradoracle._derivatives.nesting import wide_type
from gradoracle._derivatives.stops import users_stops
from gradoracle._graph.jax_compat import CUSTOM_CALLS, library_name
from gradoracle._graph.types import Jaxpr

_FOREIGN = {"bitcast_convert_type", "ffi_call", "io_callback", "pallas_call", "pure_callback"}
"""Primitives that work in one dtype, and have no derivative or one that is zero by accident."""
_CONCRETE = (jax.errors.ConcretizationTypeError, jax.errors.TracerArrayConversionError)


def _opaque_steps(jaxpr: Jaxpr, inside_rule: bool = False) -> Iterator[str]:
    for eqn in jaxpr.eqns:
        name = eqn.primitive.name
        if name == "while" or (inside_rule and name in _FOREIGN):
            yield name
        if not library_name(eqn.primitive, eqn.params):
            for inner in jaxprs_in_params(eqn.params):
                yield from _opaque_steps(inner, inside_rule or name in CUSTOM_CALLS)


def _floating(result: Any) -> list[Any]:
    arrays = (y if hasattr(y, "dtype") else np.asarray(y) for y in jax.tree.leaves(result))
    return [y for y in arrays if jnp.issubdtype(y.dtype, jnp.inexact)]


def _run_wide(function: Any, arrays: Sequence[np.ndarray]) -> list[np.ndarray]:
    with jax.enable_x64(True):
        return [widen(np.array(y)) for y in _floating(function(*map(jnp.asarray, arrays)))]


def specialize(op: Op, point: Point) -> Specialized:
    """Look for what would stop the forward from being differentiated without its custom rules."""
    function, plain = partial(op.function, **point.params), replace(op, _specialize=None)
    types = [wide_type(x.shape, x.dtype) for x in point.inputs]
    with jax.enable_x64(True):
        try:
            jaxpr = jax.make_jaxpr(function)(*types)
        except _CONCRETE:
            outputs, stops, steps = function(*map(jnp.asarray, point.inputs)), [], ["Python"]
            problem = "it needs the values of its inputs, as NumPy code or a Python branch does"
        else:
            outputs, stops = jaxpr.out_avals, users_stops(jaxpr)
            steps, function = list(_opaque_steps(jaxpr.jaxpr)), jax.jit(function)
            problem = f"JAX cannot differentiate the {steps[0]} inside it" if steps else ""
    found = Specialized(plain, stops=[] if op._keeps_stops else stops)
    if found.stops:
        with jax.enable_x64(any(t.dtype == x.dtype for t, x in zip(types, point.inputs))):
            found = found._replace(values=_floating(function(*map(jnp.asarray, point.inputs))))
    if not problem:
        return found
    floats = _floating(outputs)
    is_wide = all(t.dtype == x.dtype for t, x in zip(types, point.inputs))
    return found._replace(
        outputs=floats,
        problem=problem,
        differentiated=None if op._keeps_stops and stops else [True] * len(floats),
        run=partial(_run_wide, function) if is_wide or set(steps) == {"while"} else None,
        narrows=any(jnp.finfo(y.dtype).bits < 64 for y in floats),
        loops="while" in steps,
    )
