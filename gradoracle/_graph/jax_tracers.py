"""What `check_rules` knows of the traces by which JAX differentiates, and of their tracers."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import jax
from jax._src import hijax
from jax._src.interpreters import ad
from jax.extend import core, source_info_util
from jax.extend.core import primitives

from gradoracle._graph.jax_compat import inside_jax


def with_rules() -> list[Any]:
    """The primitives by which a custom rule is called."""
    calls = [primitives.custom_vjp_call_p, primitives.custom_jvp_call_p]
    return [*calls, hijax.call_hi_primitive_p]


def split_tangents(trace: Any, arrays: Sequence[Any]) -> tuple[list[Any], dict[int, Any]]:
    """The arrays' values, and by position the tangents that a trace has for them."""
    if not isinstance(trace, ad.JVPTrace | ad.LinearizeTrace):
        return list(arrays), {}
    pairs = list(map(trace.to_primal_tangent_pair, arrays))
    moving = (k for k, (_, t) in enumerate(pairs) if type(t) is not ad.Zero)
    tangents = {
        k: pairs[k][1] for k in moving if jax.typeof(pairs[k][1]).dtype != jax.dtypes.float0
    }
    return [value for value, _ in pairs], tangents


def with_tangents(trace: Any, arrays: Sequence[Any], tangents: Mapping[int, Any]) -> list[Any]:
    """The same arrays, of which some get another tangent."""
    tracer = ad.JVPTracer if isinstance(trace, ad.JVPTrace) else ad.LinearizeTracer
    values = split_tangents(trace, arrays)[0]
    return [
        tracer(trace, values[k], tangents[k]) if k in tangents else x for k, x in enumerate(arrays)
    ]


def among_tangents(trace: Any) -> Any:
    """A context in which to compute with the tangents of a trace."""
    return core.set_current_trace(getattr(trace, "tangent_trace", trace.parent_trace))


def forward_of(
    primitive: Any, params: dict[str, Any], values: Sequence[Any]
) -> tuple[str, Any, list[Any]]:
    """The source of a rule that is being bound, its function's trace, and what that closes over.

    The trace takes those values first. It is None if the function cannot be traced.
    """
    if "_prim" in params:
        line = source_info_util.summarize(source_info_util.current()).rpartition(":")[0]
        closed = jax.make_jaxpr(partial(primitive.to_lojax, **params))(*values)
        return f"{type(params['_prim']).__name__} at {line}", *_opened(closed)
    function, *_, rule = params["subfuns"]
    source, jaxpr, closure = function.debug_info.func_src_info, None, list[Any]()
    place = rule.debug_info.func_src_info
    if inside_jax(source) and "/jax/_src/" not in place:  # A user's rule for a function of JAX's.
        source = f"{source.partition(' at ')[0]} at {place.partition(' at ')[2]}"
    try:
        closed = jax.make_jaxpr(lambda *xs: function.call_wrapped(*xs))(*values)
    except Exception:  # JAX itself runs only the rule here, so the function may be any code.
        pass
    else:
        jaxpr, closure = _opened(closed)
    for store in filter(None, function.stores):  # JAX expects that the function has not run.
        store.reset()
    return source, jaxpr, closure


def _opened(closed: Any) -> tuple[Any, list[Any]]:
    """A trace that takes its constants first, and those constants."""
    body = closed.jaxpr
    variables, named = [*body.constvars, *body.invars], body.debug_info.with_unknown_names()
    return core.Jaxpr((), variables, body.outvars, body.eqns, body.effects, named), [*closed.consts]


def as_key(array: Any, like: Any) -> Any:
    """A random key from its data, if that is the type wanted. Else the array itself."""
    if not jax.dtypes.issubdtype(like.dtype, jax.dtypes.prng_key):
        return array
    return jax.random.wrap_key_data(array, impl=like.dtype._impl)
