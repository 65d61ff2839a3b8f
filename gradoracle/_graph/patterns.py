"""Give a name, and so a rule, to functions that leave none in a jaxpr.

Most of jax.scipy.special is traced inline. Such a call is found by its equations' traceback, and
confirmed against a trace of the installed function, so that no version's formula is written here.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import cache
from inspect import isfunction, signature
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import JaxprEqn, Literal, Primitive
from jax.scipy import special

_NAMES = "beta betaln entr erfcx exp1 gamma i0 i1 log_ndtr ndtr ndtri rel_entr spence"
_FUNCTIONS = {
    function.__code__: function
    for name in _NAMES.split()
    if isfunction(function := getattr(special, name, None))
}
_RESHAPES = {"broadcast_in_dim", "convert_element_type", "copy"}
_IDIOM_ENDS = {"add", "div", "integer_pow", "log", "log1p", "sub"}

_marker = cache(lambda name: Primitive(f"{name}()"))


def with_names(eqns: Sequence[JaxprEqn]) -> Iterator[JaxprEqn]:
    """The equations, with the last one of each known function replaced by a step "name()".

    The others stay, for whatever else may read their results.
    """
    calls: dict[int, JaxprEqn] = {}
    producers: dict[Any, JaxprEqn] = {}
    end = -1
    for k, eqn in enumerate(eqns):
        if k > end and eqn.primitive.name not in _RESHAPES and (found := _call(eqns, k)):
            end, calls[found[0]] = found
        yield calls.get(k) or _idiom(eqn, producers) or eqn
        producers.update(dict.fromkeys(eqn.outvars, eqn))


def _named(name: str, operands: Sequence[Any], last: JaxprEqn) -> JaxprEqn:
    return last.replace(primitive=_marker(name), invars=list(operands), params={})


def _is_real(var: Any) -> bool:
    return jnp.issubdtype(var.aval.dtype, jnp.floating)


def _idiom(eqn: JaxprEqn, producers: dict[Any, JaxprEqn]) -> JaxprEqn | None:
    """Sigmoid and softplus spelled out, and the sums with tanh and erf whose values cancel."""

    def behind(var: Any) -> JaxprEqn | None:
        return None if isinstance(var, Literal) else producers.get(var)

    def argument(name: str, var: Any) -> Any:
        """x, if var is name(x)."""
        found = behind(var)
        return found.invars[0] if found and found.primitive.name == name else None

    def one_plus(name: str, total: JaxprEqn | None) -> Any:
        """x, if total is 1 + name(x)."""
        if total and total.primitive.name == "add":
            for one, other in (total.invars, total.invars[::-1]):
                if isinstance(one, Literal) and np.all(one.val == 1):
                    return argument(name, other)
        return None

    kind = eqn.primitive.name
    if kind not in _IDIOM_ENDS or not _is_real(eqn.outvars[0]):
        return None
    first, last = eqn.invars[0], eqn.invars[-1]
    for name in ("erf", "tanh"):
        if (x := one_plus(name, eqn)) is not None:
            return _named(f"one_plus_{name}", [x], eqn)
    if kind == "sub" and argument("tanh", last) is first:
        return _named("tanhshrink", [first], eqn)
    x = argument("exp", last) if kind == "log1p" else one_plus("exp", behind(last))
    if x is None:
        return None
    if kind in ("log", "log1p"):
        return _named("log_one_plus_exp", [x], eqn)
    if kind == "div" and argument("exp", first) is x:
        return _named("exp_over_one_plus_exp", [x], eqn)
    if kind == "div":
        return _named("over_one_plus_exp", [first, x], eqn)
    if kind == "integer_pow" and eqn.params["y"] == -1:
        one = next(var for var in producers[last].invars if isinstance(var, Literal))
        return _named("over_one_plus_exp", [one, x], eqn)
    return None


def _call(eqns: Sequence[JaxprEqn], start: int) -> tuple[int, JaxprEqn] | None:
    """If a known function starts here, the index of its last equation and a step to replace it."""
    traceback = eqns[start].source_info.traceback
    callers: Any = traceback.raw_frames()[0] if traceback else []
    for function in [_FUNCTIONS[code] for code in reversed(callers) if code in _FUNCTIONS]:
        for dtype in (np.float64, np.float32):
            if found := _match(_pattern(function, dtype), eqns, start):
                return found[0], _named(function.__name__, found[1], eqns[found[0]])
    return None


@cache
def _pattern(function: Callable[..., Any], dtype: Any) -> Any:
    count = sum(p.default is p.empty for p in signature(function).parameters.values())
    with jax.enable_x64(True):
        return jax.make_jaxpr(function)(*[np.ones(2, dtype)] * count).jaxpr


def _kind(eqn: JaxprEqn) -> tuple[Any, ...]:
    body = eqn.params.get("call_jaxpr", eqn.params.get("jaxpr"))
    source = body and getattr(body, "jaxpr", body).debug_info.func_src_info
    return eqn.primitive.name, source, len(eqn.invars), len(eqn.outvars)


def _essential(eqns: Sequence[JaxprEqn], start: int) -> Iterator[tuple[int, list[Any]]]:
    """The index of each equation that computes something, and its operands before reshaping."""
    sources: dict[Any, Any] = {}
    for k in range(start, len(eqns)):
        operands = [x if isinstance(x, Literal) else sources.get(x, x) for x in eqns[k].invars]
        if eqns[k].primitive.name in _RESHAPES:
            sources[eqns[k].outvars[0]] = operands[0]
        else:
            yield k, operands


def _same(a: Any, b: Any) -> bool:
    if isinstance(a, Literal) and isinstance(b, Literal):
        return np.array_equal(a.val, b.val, equal_nan=True)
    return a is b


def _match(pattern: Any, eqns: Sequence[JaxprEqn], start: int) -> tuple[int, list[Any]] | None:
    """Where the pattern ends, and its arguments, if the same steps feed each other alike."""
    bound: dict[Any, Any] = {}
    arguments: dict[Any, Any] = {}
    actual, k = _essential(eqns, start), None
    for place, wanted in _essential(pattern.eqns, 0):
        k, operands = next(actual, (None, []))
        if k is None or _kind(eqns[k]) != _kind(pattern.eqns[place]):
            return None
        for var, source, operand in zip(wanted, operands, eqns[k].invars):
            if isinstance(var, Literal):
                continue
            if not _same(bound.setdefault(var, source), source):
                return None
            arguments.setdefault(var, operand)
        bound.update(zip(pattern.eqns[place].outvars, eqns[k].outvars))
    if k is None or len(eqns[k].outvars) > 1 or pattern.outvars[0] not in bound:
        return None
    result, operands = eqns[k].outvars[0], [arguments[var] for var in pattern.invars]
    # Under vmap an argument may not have been lined up with the result yet.
    aligned = all(x.aval.ndim in (0, result.aval.ndim) for x in operands)  # type: ignore
    last = bound[pattern.outvars[0]] is result
    return (k, operands) if last and aligned and _is_real(result) else None
