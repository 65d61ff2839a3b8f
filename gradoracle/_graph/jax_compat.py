"""All that gradoracle knows of JAX's internals. Each has a test in `test_jax_compat.py`."""

import gc
import sys
from collections.abc import Callable, Iterable, Sequence
from functools import cache, partial
from types import CodeType
from typing import Any, TypeVar

import jax
from jax._src import public_test_util
from jax._src.config import config_states
from jax.extend import core
from jax.interpreters import batching, mlir

from gradoracle._graph.types import Equation, Jaxpr, type_of

PLAIN_CALLS = {"jit", "closed_call", "core_call", "remat", "remat2", "checkpoint"}
"""The primitives that only call another jaxpr."""
CUSTOM_VJP = "custom_vjp_call"
CUSTOM_CALLS = {"custom_jvp_call", CUSTOM_VJP}
"""The calls that bring their own derivative rule, as a `torch.autograd.Function` does."""
CALLS = PLAIN_CALLS | CUSTOM_CALLS
SOFTMAX_CALLS = {"_logsumexp_impl", "_softmax"}
"""The functions inside `jax.nn.logsumexp` and `jax.nn.softmax` that may have a custom rule."""
_PRIVATE = "betaln dawsn erfcinv expn fresnel hyp1f1 hyp2f1 logit ndtri_exp wofz"
_PUBLIC_NAMES = {f"_{name}": name for name in _PRIVATE.split()}
_PUBLIC_NAMES |= {"_complex_loggamma_scipy": "loggamma", "_owens_t_impl": "owens_t"}
"""The public names of the private functions that do the work in some versions of JAX."""
_SPECIAL_FILES = (
    *(f"scipy/{name}.py" for name in ("bessel", "betaln", "gamma", "special")),
    "third_party/scipy/special.py",
)
_CLOSED_FORMS = {"gammasgn", "logit", "xlog1py", "xlogy", "_rel_entr", "_sph_harm"}
_CLOSED_FORMS |= {"_gen_associated_legendre", "_gen_derivatives", "_xlogx"}
_WRAPPERS = ("custom_derivatives.py", "lax/control_flow/")
"""Where `custom_gradient` and `custom_root` are, whose rules are their caller's and not JAX's."""
_is_foreign: dict[core.Primitive, bool] = {}
T = TypeVar("T")
jax_checks = public_test_util
"""Has JAX's own `check_grads`, even while `jax.test_util` has ours in its place."""
_JITTED: Any = type(jax.jit(lambda: None))


def check_grads_tolerance(array: Any) -> float:
    """The relative error that JAX's `check_grads` allows in an array's dtype."""
    return public_test_util.default_gradient_tolerance[array.dtype]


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
    name = source(params).partition(" at ")[0] if library_file(primitive, params) else None
    return name and _PUBLIC_NAMES.get(name, name)


def library_file(primitive: core.Primitive, params: dict[str, Any]) -> str:
    """Where in JAX's source a call's function is, as in "scipy/special.py:12", or else ""."""
    is_users = "/jax/_src/" not in rule_source(params).replace("\\", "/")
    if primitive.name not in CALLS or (primitive.name in CUSTOM_CALLS and is_users):
        return ""  # A user may give a rule to one of JAX's functions.
    return inside_jax(source(params))


def rule_source(params: dict[str, Any]) -> str:
    """As `source`, for a custom call's JVP or backward pass."""
    rule = params.get("jvp_jaxpr_fun", params.get("bwd"))
    return (rule and rule.debug_info.func_src_info) or ""


def inside_jax(source: str) -> str:
    """The same for a function's `source`."""
    inside = source.partition(" at ")[2].replace("\\", "/").partition("/jax/_src/")[2]
    return "" if inside.startswith(_WRAPPERS) else inside


def approximates(primitive: core.Primitive, params: dict[str, Any]) -> bool:
    """Whether a call is one of JAX's special functions, and not just a closed formula."""
    if not library_file(primitive, params).startswith(_SPECIAL_FILES):
        return False
    name = library_name(primitive, params) or ""
    return name not in _CLOSED_FORMS and not name.endswith("_jvp")


def hides_arguments(eqn: Equation) -> bool:
    """Whether this is the `expn` of JAX 0.10, whose n only the call inside it takes."""
    custom = eqn.primitive.name in CUSTOM_CALLS and approximates(eqn.primitive, eqn.params)
    return custom and source(eqn.params).startswith("expn at")


def map_equations(jaxpr: Any, change: Callable[[Equation], Equation | None]) -> Any:
    """A jaxpr with `change` applied to each equation or, where that gives None, to those inside."""

    def mapped(value: Any) -> Any:
        if type(value) is tuple:
            return value if _same(new := tuple(map(mapped, value)), value) else new
        return map_equations(value, change) if isinstance(value, Jaxpr) else value

    def inside(eqn: Equation) -> Equation:
        params = {key: mapped(value) for key, value in eqn.params.items()}
        return eqn if _same(params.values(), eqn.params.values()) else eqn.replace(params=params)

    body = unpack(jaxpr)[0]
    if _same(eqns := [change(eqn) or inside(eqn) for eqn in body.eqns], body.eqns):
        return jaxpr
    return (
        body.replace(eqns=eqns) if body is jaxpr else jaxpr.replace(jaxpr=body.replace(eqns=eqns))
    )


def _same(first: Iterable[Any], second: Iterable[Any]) -> bool:
    return all(a is b for a, b in zip(first, second))


def find_equations(jaxpr: Jaxpr, wanted: Callable[[Equation], bool]) -> list[Equation]:
    """The outermost equations that are wanted, in the order in which `map_equations` meets them."""
    found = []

    def note(eqn: Equation) -> Equation | None:
        if not wanted(eqn):
            return None
        found.append(eqn)
        return eqn

    map_equations(jaxpr, note)
    return found


def setting(name: str) -> Any:
    """The context manager of one of JAX's settings, or None if this version has no such setting."""
    return config_states.get(f"jax_{name}", config_states.get(name))


def callers(eqn: Equation) -> Sequence[CodeType]:
    """The Python functions that were running when an equation was traced, outermost first."""
    return traceback.raw_frames()[0][::-1] if (traceback := eqn.source_info.traceback) else []


def users_call(eqn: Equation) -> str:
    """The line that called `lax` for an equation, as " at file:line". "" if JAX itself did."""
    traceback: Any = eqn.source_info.traceback
    for frame in traceback.frames if traceback else []:
        inside = frame.file_name.replace("\\", "/").partition("/jax/_src/")[2]
        if not inside:
            return f" at {frame.file_name}:{frame.line_num}"
        if inside.startswith(("image/", "lax/linalg", "nn/", "numpy/", "ops/", "random", "scipy/")):
            break
    return ""


def is_foreign(primitive: core.Primitive) -> bool:
    """Whether a primitive belongs to another library than JAX and gradoracle."""
    if primitive not in _is_foreign:  # JAX loads some of its modules late, so look again.
        modules = [m for name, m in list(sys.modules.items()) if name.startswith("jax._src.")]
        values = (value for module in modules for value in list(vars(module).values()))
        _is_foreign.update((x, False) for x in values if issubclass(type(x), core.Primitive))
    return _is_foreign.setdefault(primitive, True)


def is_authors_primitive(params: dict[str, Any]) -> bool:
    """Whether these are the parameters of a primitive written in Python, with its author's rule.

    From JAX 0.12, `custom_root` is one.
    """
    kind = type(params.get("_prim"))
    is_jaxs = kind.__module__.startswith("jax.") and not kind.__name__.startswith("Custom")
    return "_prim" in params and not is_jaxs


def own_primitive(name: str) -> core.Primitive:
    """A new primitive of gradoracle's, without any rule."""
    _is_foreign[primitive := core.Primitive(name)] = False
    return primitive


def _implementation(eqn: Equation) -> Jaxpr | None:
    """The trace of what a Pallas kernel or a foreign primitive computes, if there is one."""
    function, params = eqn.primitive.impl, eqn.params
    if eqn.primitive.name == "pallas_call":
        from jax._src.pallas.hlo_interpreter import pallas_call_hlo_interpret as function

        params = {key: value for key, value in params.items() if key != "interpret"}
    elif isinstance(function, partial) and function.args[:1] == (eqn.primitive,):
        return None  # It has JAX compile the primitive itself.
    types = list(map(type_of, eqn.invars))
    try:
        jaxpr = jax.make_jaxpr(partial(function, **params))(*types)
    except Exception:  # It may be any code, such as NumPy's or a TPU's.
        return None
    return jaxpr


def call_named_like(model: Jaxpr, jaxpr: Any, *operands: Any) -> list[Any]:
    """Call a closed jaxpr under the name and the source line of another."""
    debug_info = unpack(model)[0].debug_info.with_unknown_names()
    named = jaxpr.replace(jaxpr=unpack(jaxpr)[0].replace(debug_info=debug_info))
    (call,) = jax.make_jaxpr(jax.jit(core.jaxpr_as_fun(jaxpr)))(*jaxpr.in_avals).eqns
    return apply(call.primitive, call.params | {"jaxpr": named}, *operands)


def body_of(
    eqn: Equation, inputs: tuple[T, ...], *, foreign: bool = True
) -> tuple[Jaxpr, tuple[T, ...]] | None:
    """A jaxpr that has the same value as the equation, and those of `inputs` that it takes."""
    name, params = eqn.primitive.name, eqn.params
    if name == "cond" and params.get("branches_platforms"):  # The last platform is the default.
        return params["branches"][-1], inputs[1:]
    if name == "custom_linear_solve":  # The constants of four jaxprs precede the right-hand side.
        lengths = params["const_lengths"]
        constants = inputs[lengths.matvec + lengths.vecmat :][: lengths.solve]
        return params["jaxprs"].solve, constants + inputs[sum(lengths) :]
    if name == "pallas_call" or (foreign and is_foreign(eqn.primitive)):
        implementation = _implementation(eqn)
        return (implementation, inputs) if implementation else None
    body = params.get("call") if name in ("custom_partitioning", "custom_vmap_call") else None
    return (body or callee(params), inputs) if body or name in CALLS else None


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
    name: str,
    compute: Callable,
    types_of: Callable,
    batch: Callable | None = None,
    *,
    many: bool = False,
) -> core.Primitive:
    """A primitive that works eagerly, under `jit` and, through `batch`, under `vmap`.

    `types_of` maps the operands' types to the result's, or if there are `many`, to a list.
    Without `batch`, `vmap` maps `compute` itself.
    """

    def mapped(operands: Sequence[Any], axes: Any, **params: Any) -> Any:
        result = jax.vmap(partial(compute, **params), tuple(axes))(*operands)
        return result, [0] * len(result) if many else 0

    primitive = own_primitive(name)
    primitive.multiple_results = many
    primitive.def_impl(compute)
    primitive.def_abstract_eval(lambda *ts, **p: jax.tree.map(_abstract, types_of(*ts, **p)))
    mlir.register_lowering(primitive, mlir.lower_fun(compute, multiple_results=many))
    batching.primitive_batchers[primitive] = batch or mapped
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


@cache
def cpu_compiler_options() -> dict[str, Any]:
    """Ask for XLA's older code generator, where it still has it.

    The newer one does not vectorise our longest fused loops, and runs them up to 30 times slower.
    """
    options = {"xla_cpu_use_fusion_emitters": False}
    try:
        jax.jit(lambda: 0, compiler_options=options).lower().compile()
    except jax.errors.JaxRuntimeError:
        return {}
    return options
