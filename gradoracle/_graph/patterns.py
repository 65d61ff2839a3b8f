"""Find functions that leave no name in a jaxpr, so that they can be given derivative rules.

There are two kinds. An idiom is a formula that users spell out, such as log(1 + exp(x)). An inlined
call is a function of jax.scipy.special that leaves only its equations. Its pattern is a trace of
the installed function, so that no JAX version's formula is written here.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import cache
from inspect import isfunction, signature
from itertools import islice
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Literal
from jax.scipy import special

from gradoracle._graph import jax_compat
from gradoracle._graph.matching import Node, match, op
from gradoracle._graph.settings import own_settings
from gradoracle._graph.types import Equation, Var

_A, _X = Node(), Node()
_ONE = Node(where=lambda node: isinstance(node.value, Literal) and np.all(node.value.val == 1))


def _one_plus(name: str) -> Node:
    return op("either", op("add", _ONE, op(name, _X)), op("add", op(name, _X), _ONE))


_RECIPROCAL = op("integer_pow", _one_plus("exp"), where=lambda node: node.params["y"] == -1)
_IDIOMS = [
    ("one_plus_erf", [_X], _one_plus("erf")),
    ("one_plus_tanh", [_X], _one_plus("tanh")),
    ("tanhshrink", [_X], op("sub", _X, op("tanh", _X))),
    ("log_one_plus_exp", [_X], op("log", _one_plus("exp"))),
    ("log_one_plus_exp", [_X], op("log1p", op("exp", _X))),
    ("exp_over_one_plus_exp", [_X], op("div", op("exp", _X), _one_plus("exp"))),
    ("over_one_plus_exp", [_A, _X], op("div", _A, _one_plus("exp"))),
    ("over_one_plus_exp", [_ONE, _X], _RECIPROCAL),
]
"""Each idiom's name, arguments and pattern. The first that matches is taken."""

_NAMES = "beta betaln entr erfcx exp1 gamma i0 i1 log_ndtr ndtr ndtri rel_entr spence"
_NAMES += " boxcox boxcox1p gammainccinv gammaincinv kl_div"
_INLINED = {f.__code__: f for name in _NAMES.split() if isfunction(f := getattr(special, name, 0))}
_CONVERSIONS = {"broadcast_in_dim", "convert_element_type", "copy"}
"""The equations that come and go with the shapes and dtypes of a call's arguments."""

_marker = cache(lambda name: jax_compat.own_primitive(f"{name}()"))


def with_names(eqns: Sequence[Equation]) -> Iterator[Equation]:
    """The equations, with the last one of each known function replaced by one called "name()".

    The function's other equations stay, because something else may read their results.
    """
    nodes: dict[Var, Node] = {}
    end, call = -1, None
    for k, eqn in enumerate(eqns):
        if k > end and (found := _inlined_call(eqns, k)):
            end, call = found
        outputs = _add(eqn, nodes)
        yield call if call and k == end else _idiom(eqn, outputs) or eqn


def _add(eqn: Equation, nodes: dict[Var, Node]) -> list[Node]:
    """Add a node for each of an equation's results. A call's name includes what it calls."""
    name = eqn.primitive.name + jax_compat.source(eqn.params)
    operands = tuple(_node(var, nodes) for var in eqn.invars)
    return [nodes.setdefault(var, Node(name, operands, eqn.params, var)) for var in eqn.outvars]


def _node(var: Var, nodes: dict[Var, Node]) -> Node:
    return Node(value=var) if isinstance(var, Literal) else nodes.setdefault(var, Node(value=var))


def _named(name: str, operands: list[Var], last: Equation) -> Equation | None:
    """The replacement for a function's last equation, if a rule covers its one result."""
    results: list[Any] = last.outvars
    covered = jnp.inexact if name == "gamma" else jnp.floating
    if len(results) > 1 or not jnp.issubdtype(results[0].aval.dtype, covered):
        return None
    return last.replace(primitive=_marker(name), invars=operands, params={})


def _idiom(eqn: Equation, outputs: list[Node]) -> Equation | None:
    for name, arguments, pattern in _IDIOMS:
        if outputs and (found := match(pattern, outputs[0])):
            return _named(name, [found[x].value for x in arguments], eqn)
    return None


def _inlined_call(eqns: Sequence[Equation], start: int) -> tuple[int, Equation] | None:
    """If a known function starts here, the index of its last equation, and the replacement."""
    callers = [] if eqns[start].primitive.name in _CONVERSIONS else jax_compat.callers(eqns[start])
    for function in filter(None, map(_INLINED.get, callers)):
        others = [np.complex128] if function is special.gamma else []
        for dtype in (np.float64, np.float32, *others):
            pattern, count, first_uses = _traced_pattern(function, dtype)
            *_, end = islice(_computing(eqns, start), count)
            expression, uses = _expression(eqns[start : end + 1], {})
            if not match(pattern, expression):
                continue
            operands = [uses[k] for k in first_uses]
            # Under vmap an argument may not have been broadcast to the result's rank yet.
            aligned = {x.aval.ndim for x in operands} <= {0, expression.value.aval.ndim}
            if aligned and (named := _named(function.__name__, operands, eqns[end])):
                return end, named
    return None


def _computing(eqns: Sequence[Equation], start: int) -> Iterator[int]:
    return (k for k in range(start, len(eqns)) if eqns[k].primitive.name not in _CONVERSIONS)


def _expression(eqns: Sequence[Equation], nodes: dict[Var, Node]) -> tuple[Node, list[Any]]:
    """One node over all results in order, with conversions skipped; and all operands in order."""
    results, uses = [], []
    for eqn in eqns:
        if eqn.primitive.name in _CONVERSIONS:
            nodes[eqn.outvars[0]] = _node(eqn.invars[0], nodes)
        else:
            results += _add(eqn, nodes)
            uses += eqn.invars
    return op("all", *results, value=results[-1].value), uses


@cache
def _traced_pattern(function: Callable[..., Any], dtype: type) -> tuple[Node, int, list[int]]:
    """A function's pattern, its number of equations, and where each argument is first used."""
    count = sum(p.default is p.empty for p in signature(function).parameters.values())
    with own_settings():
        jaxpr, _ = jax_compat.unpack(jax.make_jaxpr(function)(*[np.ones(2, dtype)] * count))
    nodes: dict[Var, Node] = {}
    pattern, uses = _expression(jaxpr.eqns, nodes)
    used = [_node(var, nodes) for var in uses]
    first_uses = [used.index(nodes[var]) for var in jaxpr.invars]
    # If another equation than the last gives the result, there is none to replace.
    pattern.where = lambda _: pattern.value is jaxpr.outvars[0]
    return pattern, len(list(_computing(jaxpr.eqns, 0))), first_uses
