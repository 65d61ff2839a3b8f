"""All that gradoracle knows of JAX's internals. Each has a test in `test_jax_compat.py`."""

import gc
import sys
from collections.abc import Callable, Sequence
from types import CodeType
from typing import Any

import jax
from jax.extend import core
from jax.interpreters import batching, mlir

from gradoracle._graph.types import Equation, Jaxpr

PLAIN_CALLS = {"jit", "closed_call", "core_call", "remat", "remat2", "checkpoint"}
"""The primitives that only call another jaxpr."""
CUSTOM_VJP = "custom_vjp_call"
CUSTOM_CALLS = {"custom_jvp_call", CUSTOM_VJP}
"""The calls that bring their own derivative rule, as a `torch.autograd.Function` does."""
CALLS = PLAIN_CALLS | CUSTOM_CALLS
SOFTMAX_CALLS = {"_logsumexp_impl", "_softmax"}
"""The functions inside `jax.nn.logsumexp` and `jax.nn.softmax` that may have a custom rule."""
_PUBLIC_NAMES = {"_hyp1f1": "hyp1f1", "_hyp2f1": "hyp2f1"}  # JAX 0.12 has the private ones.
_JITTED: Any = type(jax.jit(lambda: None))


def unpack(jaxpr: Jaxpr) -> tuple[Any, Sequence[Any]]:
    """A jaxpr, closed or not, as the open jaxpr and the values of its constants."""
    return getattr(jaxpr, "jaxpr", jaxpr), getattr(jaxpr, "consts", ())


def callee(params: dict[str, Any]) -> Any:
    """The jaxpr that a call with these parameters runs, or None if they hold none."""
    return params.get("call_jaxpr", params.get("jaxpr"))


def source(params: dict[str, Any]) -> str:
    """The Python function that `callee` was traced from, as "name at path:line", or else ""."""
    return ((body := callee(params)) and unpack(body)[0].debug_info.func_src_info) or ""


def library_name(primitive: core.Primitive, params: dict[str, Any]) -> str | None:
    """The name of the function that a call runs, provided that it is one of JAX's own."""
    name, _, path = (source(params) if primitive.name in CALLS else "").partition(" at ")
    return _PUBLIC_NAMES.get(name, name) if "/jax/_src/" in path.replace("\\", "/") else None


def callers(eqn: Equation) -> Sequence[CodeType]:
    """The Python functions that were running when an equation was traced, outermost first."""
    return traceback.raw_frames()[0][::-1] if (traceback := eqn.source_info.traceback) else []


def body_of(eqn: Equation, inputs: tuple[int, ...]) -> tuple[Jaxpr, tuple[int, ...]] | None:
    """A jaxpr that has the same value as the equation, and those of `inputs` that it takes."""
    name, params = eqn.primitive.name, eqn.params
    if name == "cond" and params.get("branches_platforms"):  # The last platform is the default.
        return params["branches"][-1], inputs[1:]
    if name == "custom_linear_solve":  # The constants of four jaxprs precede the right-hand side.
        lengths = params["const_lengths"]
        constants = inputs[lengths.matvec + lengths.vecmat :][: lengths.solve]
        return params["jaxprs"].solve, constants + inputs[sum(lengths) :]
    return (callee(params), inputs) if name in CALLS else None


def scan_counts(params: dict[str, Any]) -> dict[str, int]:
    """How many of a scan's operands are constant, and how many are carried between iterations."""
    if "num_consts" in params:
        return {"consts": params["num_consts"], "carry": params["num_carry"]}
    return dict(zip(("consts", "carry"), map(len, params["ft_in"].unpack())))  # From JAX 0.12.


def apply(primitive: core.Primitive, params: dict[str, Any], *operands: Any) -> list[Any]:
    """The results of a primitive, given the parameters that its equation holds."""
    result = primitive.bind(*operands, **primitive.get_bind_params(params))
    return list(result) if primitive.multiple_results else [result]


def new_primitive(
    name: str, compute: Callable, types_of: Callable, batch: Callable, *, many: bool = False
) -> core.Primitive:
    """A primitive that works eagerly, under `jit` and, through `batch`, under `vmap`.

    `types_of` maps the operands' types to the result's, or if there are `many`, to a list.
    """
    primitive = core.Primitive(name)
    primitive.multiple_results = many
    primitive.def_impl(compute)
    primitive.def_abstract_eval(lambda *ts, **p: jax.tree.map(_abstract, types_of(*ts, **p)))
    mlir.register_lowering(primitive, mlir.lower_fun(compute, multiple_results=many))
    batching.primitive_batchers[primitive] = batch
    return primitive


def _abstract(array: Any) -> Any:
    return jax.core.ShapedArray(array.shape, array.dtype)


def clear_library_caches() -> None:
    """Drop the traces of JAX's own jitted functions, and keep those of the caller's functions."""
    # JAX 0.10 also notes each function's shapes in a table that nothing public empties.
    notes = getattr(sys.modules.get("jax._src.pjit"), "_seen_qdds", {})
    # JAX keeps no list of its jitted functions, but each refers to its class. A list of all
    # objects would hold tuples that other threads are building, and make those threads raise.
    for found in gc.get_referrers(_JITTED):
        if type(found) is _JITTED and str(getattr(found, "__module__", "")).startswith("jax."):
            found.clear_cache()
            notes.get(getattr(found, "__wrapped__", found), {}).clear()
