"""What a JAX function is at one point: its own trace, a replay of it, or a black box."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import repeat
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import jaxpr_as_fun, jaxprs_in_params
from jax.interpreters import ad

from gradoracle._core.formats import widen
from gradoracle._core.op import Op, Point, Specialized
from gradoracle._derivatives import draws
from gradoracle._derivatives.iterations import comparisons
from gradoracle._derivatives.nesting import wide_type
from gradoracle._derivatives.replay import paths
from gradoracle._derivatives.replay.retrace import FOREIGN, Retracer, is_spread
from gradoracle._derivatives.replay.solver import Solver
from gradoracle._derivatives.stops import has_users_rules, users_stops
from gradoracle._graph import jax_compat
from gradoracle._graph.program import flatten
from gradoracle._graph.settings import own_settings
from gradoracle._graph.types import Array, Equation, Jaxpr

CONCRETE = (jax.errors.ConcretizationTypeError, jax.errors.TracerArrayConversionError)
_MOST_ERROR = 1e-3
"""The most that a solver is excused, unless `check_grads` or the caller allows more."""
_RUNS_FOR_BRANCHES = 4
"""How much longer the oracle takes if it has to try branches both ways."""
_MOST_STEPS = 200
"""A solver that executes more steps is left to finite differences, which run it compiled and so
are quicker. Above order 1 they need a float64 candidate, so ten times as many are replayed."""


def _equations(jaxpr: Jaxpr, *, in_rule: bool = False) -> Iterator[tuple[Equation, bool]]:
    """Each equation outside JAX's own functions, and whether a custom rule covers it."""
    for eqn in jax_compat.unpack(jaxpr)[0].eqns:
        yield eqn, in_rule
        if not jax_compat.library_name(eqn.primitive, eqn.params):
            is_covered = in_rule or eqn.primitive.name in jax_compat.CUSTOM_CALLS
            for inner in jaxprs_in_params(eqn.params):
                yield from _equations(inner, in_rule=is_covered)


def needs_replay(jaxpr: Jaxpr) -> bool:
    """Whether the oracle cannot differentiate a trace as it is."""
    return any(
        eqn.primitive.name == "while" or is_spread(eqn) or jax_compat.is_foreign(eqn.primitive)
        for eqn, _ in _equations(jaxpr)
    )


def _floating(result: Any) -> list[Any]:
    arrays = (y if hasattr(y, "dtype") else np.asarray(y) for y in jax.tree.leaves(result))
    return [y for y in arrays if jnp.issubdtype(y.dtype, jnp.inexact)]


def _run_wide(function: Any, arrays: Sequence[np.ndarray]) -> list[np.ndarray]:
    with jax.enable_x64(True):
        return [widen(np.array(y)) for y in _floating(function(*map(jnp.asarray, arrays)))]


def specialize(op: Op, point: Point, *, replays: bool = False) -> Specialized:
    """Look for what would stop a function from being differentiated, and get around it.

    With `replays`, it is known to need a replay, as when it does not take float64.
    """
    found = Specialized(replace(op, _specialize=None))
    function = partial(op.function, **point.params)
    x64 = jax.enable_x64.value or any(x.dtype in (np.float64, np.complex128) for x in point.inputs)
    with jax.enable_x64(x64):
        inputs = list(map(jax.device_put, point.inputs, point.shardings or repeat(None)))
        try:
            traced = real = jax.make_jaxpr(function)(*inputs)
        except CONCRETE:
            if not op._forward_only:
                raise
            problem = "it needs the values of its inputs, as NumPy code or a Python branch does"
            return _opaque(found, problem, function(*inputs), function, point)
        is_replayed = replays or needs_replay(real)
        if op._forward_only and not replays and (is_replayed or has_users_rules(real)):
            found = _with_backward(found, inputs, point, compiles=is_replayed)
        if stops := not (op._keeps_stops or replays) and users_stops(real):
            values = _floating(found.matching(function)(*inputs))
            found = found._replace(stops=stops, values=values)
    if is_replayed:
        found, traced = _replayed(found, real, point, x64=x64)
    covered = {eqn.primitive.name for eqn, in_rule in _equations(real) if in_rule or replays}
    for eqn, _ in _equations(traced) if op._forward_only else ():
        name = eqn.primitive.name
        is_foreign = jax_compat.is_foreign(eqn.primitive) and not op._keeps_stops
        has_no_rule = is_foreign and eqn.primitive not in ad.primitive_jvps
        if name in covered & FOREIGN or name == "pallas_call" or has_no_rule:
            problem = f"JAX cannot differentiate the {name} inside it"
            return _opaque(found, problem, real.out_avals, jax.jit(function), point)
        if is_foreign or jax_compat.is_authors_primitive(eqn.params):
            found = found._replace(hidden=f"it calls the primitive {name}, whose steps are unseen")
    return found


def _with_backward(
    found: Specialized, inputs: list[Array], point: Point, *, compiles: bool
) -> Specialized:
    """Look at the backward pass of a function that is its own definition.

    With `compiles` it is then run under `jit` if it can be. Otherwise JAX would compile its loops
    anew for each probe, and run a `shard_map` one primitive at a time.
    """
    function: Callable[..., Any] = partial(found.op.function, **point.params)
    function = jax.jit(function) if compiles else function

    def varying(*varied: Array) -> list[Array]:
        given = dict(zip(point.wrt, varied))
        return _floating(function(*(given.get(i, x) for i, x in enumerate(inputs))))

    def backward(*varied: Array) -> Any:
        outputs, pull = jax.vjp(varying, *varied)
        return jax.jit(pull)(outputs)

    try:
        last = jax.make_jaxpr(backward)(*(inputs[i] for i in point.wrt)).eqns[-1]
    except Exception:  # The check itself will meet that, and say so.
        return found
    if _iterates(jax_compat.callee(last.params)):
        found = _with_tolerance(found._replace(iterates=True), point, lambda _: 0.0)
    return found._replace(matching=lambda _: lambda *xs, **_: function(*xs)) if compiles else found


def _iterates(jaxpr: Jaxpr) -> bool:
    equations = [eqn for eqn, _ in _equations(jaxpr)]
    foreign = (eqn for eqn in equations if jax_compat.is_foreign(eqn.primitive))
    bodies: Iterator[Any] = filter(None, (jax_compat.body_of(eqn, ()) for eqn in foreign))
    return any(map(paths.ends_on_a_value, equations)) or any(_iterates(b) for b, _ in bodies)


def _with_tolerance(
    found: Specialized, point: Point, error: Callable[[float], float]
) -> Specialized:
    """Allow a solver its `error`. If that cannot be all of it, allow what `check_grads` does."""
    usual = max(map(jax_compat.check_grads_tolerance, _floating(point.inputs)))
    least = max(found.op._tolerance, usual if found.iterates or found.problem else 0.0)
    most = max(least, usual, _MOST_ERROR)
    return found._replace(tolerance=lambda: max(least, error(most)), most_tolerance=most)


def _replayed(found: Specialized, real: Any, point: Point, *, x64: bool) -> tuple[Specialized, Any]:
    """The function in float64, along the path that it takes at this point, and its trace."""
    op, path, outputs = found.op, paths.Path(), list[Array]()
    if not op._forward_only and any(own and draws.is_draw(e) for e, own in _equations(real)):
        raise ValueError(draws.UNDER_A_RULE)
    retracer = Retracer(keeps_rules=not op._forward_only, keeps_foreign=op._keeps_stops)
    with own_settings(x64=x64):
        plain = jax.make_jaxpr(partial(retracer.run, real))(*retracer.types(real.jaxpr.invars))
        control = [eqn for eqn, _ in _equations(plain) if eqn.primitive.name in ("cond", "while")]
        may_solve = any(e.primitive.name == "cond" or paths.ends_on_a_value(e) for e in control)
        if control:
            path, outputs = paths.record(plain, point.inputs, outputs=may_solve)
    follower = paths.Follower(keeps_rules=True, keeps_foreign=True, is_wide=True, path=path)
    with own_settings():
        pinned = jax.make_jaxpr(partial(follower, plain))(*follower.types(plain.jaxpr.invars))

    def replay(*inputs: Array, **_: Any) -> list[Array]:
        if any(x.dtype != t.dtype for x, t in zip(inputs, pinned.in_avals)):
            raise TypeError("a replay takes float64")
        return jaxpr_as_fun(pinned)(*inputs)

    found = found._replace(op=replace(op, function=replay, elementwise=False, _pure=False))
    # A solver may also be a scan of the most steps allowed, which skips those it does not need.
    skips = any(eqn.primitive.name == "cond" and np.ptp(taken) for eqn, taken in path.items())
    program = flatten(pinned)
    steps = program.size.executed * (_RUNS_FOR_BRANCHES if comparisons(program)[0] else 1)
    is_long = steps > _MOST_STEPS if point.order == 1 else program.size.executed > 10 * _MOST_STEPS
    if not (any(map(paths.ends_on_a_value, path)) or (skips and is_long)):
        return found, pinned
    solver, floats = Solver(follower, plain, point, outputs), _floating(plain.out_avals)
    found = found._replace(run=solver.run, loops=True, stops=())
    is_coarse = any(jnp.finfo(x.dtype).bits < 32 for x in (*_floating(point.inputs), *floats))
    if is_long and not (is_coarse or op._keeps_stops):
        problem = "it is a solver that takes many steps"
        found = found._replace(outputs=floats, problem=problem, differentiated=[True] * len(floats))
    return _with_tolerance(found, point, solver.error), pinned


def _opaque(
    found: Specialized, problem: str, outputs: Any, function: Any, point: Point
) -> Specialized:
    """A function that only finite differences can stand in for, and only in its own dtypes."""
    floats = _floating(outputs)
    is_wide = all(wide_type(x.shape, x.dtype).dtype == x.dtype for x in point.inputs)
    return found._replace(
        outputs=floats,
        problem=problem,
        differentiated=[True] * len(floats),
        run=partial(_run_wide, function) if is_wide else None,
        narrows=any(jnp.finfo(y.dtype).bits < 64 for y in floats),
    )
