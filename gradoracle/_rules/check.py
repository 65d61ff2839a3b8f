"""Group a backward pass's calls by rule, make a definition of each rule, and judge the calls."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from gradoracle import _oracle
from gradoracle._api import black_box
from gradoracle._api.call import prepare
from gradoracle._api.inputs import copy_of
from gradoracle._candidate.results import Results
from gradoracle._core.arrays import Array
from gradoracle._core.op import Op, Specialized, Untraceable
from gradoracle._derivatives.replay import shards, specialize
from gradoracle._derivatives.replay.retrace import FOREIGN, Retracer
from gradoracle._graph import jax_compat, jax_tracers
from gradoracle._graph.program import flatten
from gradoracle._graph.types import Equation
from gradoracle._rules import hooks
from gradoracle._rules.hooks import RuleCall, Site
from gradoracle._watch.judged import Judged, conclude
from gradoracle._watch.results import ModuleResult
from gradoracle.adapters._jax_settings import narrowings

_STACKED_ELEMENTS = 2**16
"""Small calls of one rule are judged together, up to this many elements."""
_SOLVER_ERROR = 1e-5
"""What `check_grads` allows in float64. A solver's backward pass may iterate, unseen."""
_ACROSS_DEVICES = {*shards.COLLECTIVES, "axis_index", "pvary"}


def by_name(reference: Any) -> dict[str, Any]:
    """Read the argument `reference`, whose keys may be the rules themselves."""
    if not isinstance(reference, Mapping | None):
        raise TypeError(
            f"reference must map rules or their names to functions, not be {reference!r}"
        )
    references = {}
    for rule, function in (reference or {}).items():
        own = hooks.users_function(getattr(rule, "fun", getattr(rule, "fn", rule)))
        key = rule if isinstance(rule, str) else hooks.path_of(own)
        if not key or not (function is None or callable(function)):
            raise TypeError(
                f"reference must map a rule to a function, not {rule!r} to {function!r}"
            )
        references[key] = function
    return references


def _record(
    function: Any, inputs: Sequence[Any], wrt: Sequence[int], references: Any
) -> list[RuleCall]:
    """Run the backward pass for the floating arrays in some of the inputs."""
    leaves, structure = jax.tree.flatten(tuple(inputs))
    owners = [k for k, given in enumerate(inputs) for _ in jax.tree.leaves(given)]
    varied = {
        k: x
        for k, x in enumerate(leaves)
        if owners[k] in wrt and isinstance(x, jax.Array | np.ndarray)
        if jnp.issubdtype(x.dtype, jnp.inexact)
    }
    if not varied:
        raise ValueError("check_rules needs a floating-point array among its inputs")

    def loss(varied: dict[int, Any]) -> Any:
        given = [varied.get(k, x) for k, x in enumerate(leaves)]
        result = function(*jax.tree.unflatten(structure, given))
        return result[0] if isinstance(result, tuple) else result

    with hooks.recording(references) as calls:
        jax.block_until_ready(jax.grad(loss)(varied))
    return calls


def _record_most(function: Any, inputs: Sequence[Any], references: Any) -> list[RuleCall]:
    """Differentiate the first input, and each other one that JAX can.

    A rule may close over a batch, or NumPy may read the labels. Training differentiates neither.
    """
    with suppress(Exception):
        return _record(function, inputs, range(len(inputs)), references)
    wrt, calls = [0], _record(function, inputs, [0], references)
    for k in range(1, len(inputs)):
        with suppress(Exception):
            wrt, calls = [*wrt, k], _record(function, inputs, [*wrt, k], references)
    return calls


def _is_poisoned(call: RuleCall) -> bool:
    return not all(v is None or np.isfinite(v).all() for v in call.cotangents)


def check(
    function: Any, inputs: Sequence[Any], references: Mapping[str, Any], precision: Any
) -> dict[str, ModuleResult]:
    """The result of each rule, by its path."""
    calls = _record_most(function, inputs, references)
    results = _results([call.site for call in reversed(calls)])
    left_out = {path for path in results if not hooks.reference_for(references, path, default=True)}
    calls = [call for call in calls if call.site.path not in left_out]
    for call in filter(_is_poisoned, calls):
        reason = "its cotangent is not finite, so look at the code that follows it"
        results[call.site.path].reason = reason
    for group in _groups([call for call in calls if not _is_poisoned(call)]):
        site = group[0].site
        try:
            has_reference = bool(hooks.reference_for(references, site.path))
            judged = _judge(group, precision, has_reference=has_reference)
        except Untraceable as error:
            advice = f"pass a plain function as reference={{{site.name!r}: ...}}"
            results[site.path].reason = f"{error.problem or error}; {advice}"
        else:
            judged.add_to(results[site.path])
    for call in calls:
        if not (result := results[call.site.path]).outcome:
            result.reason = "its cotangent is zero, which would hide any fault"
    if not any(result.outcome for result in results.values()):
        reason = (
            "the backward pass has no custom_vjp or custom_jvp to check; gradcheck checks it all"
        )
        return {"": ModuleResult("", "function", reason=reason, callers=())}
    return results


def _results(sites: list[Site]) -> dict[str, ModuleResult]:
    """An empty result for each rule. A rule's callers come before it, even if it calls them too."""
    results: dict[str, ModuleResult] = {}
    for site in sorted(sites, key=lambda site: -len(site.callers))[::-1]:
        results.setdefault(site.path, ModuleResult(site.path, site.kind, callers=()))
    order = list(results)
    for position, site in enumerate(dict.fromkeys(sites)):
        result = results[site.path]
        callers = {*site.callers, *(result.callers or ())}
        result.callers = tuple(p for p in order[: order.index(site.path)] if p in callers)
        if result.position is None:
            result.position = position
    return results


def _is_zero(array: np.ndarray | None) -> bool:
    return array is None or not array.any()


def _groups(calls: list[RuleCall]) -> Iterator[list[RuleCall]]:
    """Calls that can be judged as one. Each has only the outputs that have a cotangent."""
    by_site: dict[Site, list[RuleCall]] = defaultdict(list)
    for call in calls:
        by_site[call.site].append(call)
    groups: dict[Hashable, list[RuleCall]] = defaultdict(list)
    for site, own in by_site.items():
        is_plain = site.jaxpr and not _resists_vmap(site)
        key: Hashable = site
        if is_plain:  # The sites of a Python loop share their definition.
            key = (site.path, site.mesh, site.firsts, site.wrt, flatten(site.jaxpr).key)
        for call in _across_devices(own) if _communicates(site) else own:
            used = [not _is_zero(v) for v in call.cotangents]
            if not any(used) and all(map(_is_zero, call.gradients)):
                continue
            kept = enumerate(call.outputs)
            call = call._replace(outputs=[y if used[k] or not any(used) else None for k, y in kept])
            types = [y if y is None else (y.shape, y.dtype) for y in call.inputs + call.outputs]
            groups[key, site.tapped, *types].append(call)
    for group in groups.values():
        size = sum(x.size for x in group[0].inputs + group[0].outputs if x is not None)
        count = max(_STACKED_ELEMENTS // max(size, 1), 1)
        yield from (group[k : k + count] for k in range(0, len(group), count))


def _resists_vmap(site: Site) -> bool:
    """Whether `jax.vmap` may fail on a rule, or would run branches that it does not take."""

    def resists(eqn: Equation) -> bool:
        is_opaque = eqn.primitive.name in FOREIGN or jax_compat.is_foreign(eqn.primitive)
        return is_opaque or eqn.primitive.name in ("cond", "pallas_call")

    return bool(jax_compat.find_equations(site.jaxpr, resists))


def _over_calls(function: Callable[..., Any], site: Site) -> Callable[..., Any]:
    if _resists_vmap(site):
        return lambda *arrays: jax.lax.map(lambda row: function(*row), arrays)
    return jax.vmap(function)


def _communicates(site: Site) -> bool:
    """Whether a rule's result on one device depends on the others."""
    if not (site.mesh and site.jaxpr):
        return False
    across = jax_compat.find_equations(site.jaxpr, lambda e: e.primitive.name in _ACROSS_DEVICES)
    return bool(across)


def _extent(site: Site, var: Any) -> tuple[slice, ...]:
    """The devices that hold different values of a variable: along each axis all, or the first."""
    varying = var.aval.manual_axis_type.varying
    shared = [site.tracks_variance and name not in varying for name, _ in site.mesh]
    return tuple(slice(1 if is_shared else None) for is_shared in shared)


def _across_devices(calls: list[RuleCall]) -> Iterator[RuleCall]:
    """Join each device's k-th call, into arrays that start with the axes of the mesh."""
    site, by_device = calls[0].site, defaultdict(list)
    for call in calls:
        by_device[tuple(map(int, call.device))].append(call)
    inputs, outputs = site.jaxpr.invars, [site.jaxpr.outvars[k] for k in site.tapped]
    variables = [inputs, [inputs[k] for k in site.wrt], outputs, outputs]

    def joined(x: np.ndarray | None, var: Any) -> np.ndarray | None:
        shape = [size for _, size in site.mesh]
        return x if x is None else x.reshape(*shape, *x.shape[1:])[_extent(site, var)]

    for together in zip(*(by_device[device] for device in sorted(by_device))):
        fields = zip(_stacked(together)[1:], variables)
        given, gradients, results, cotangents = (list(map(joined, *pair)) for pair in fields)
        yield RuleCall(site, given, gradients, results, cotangents, device=[])


def _stacked(calls: Sequence[RuleCall]) -> RuleCall:
    """Several calls as one, along a new first axis."""

    def stack(*arrays: Any) -> np.ndarray | None:
        like = next((x for x in arrays if x is not None), None)
        if like is None:
            return None
        return np.stack([np.zeros_like(like) if x is None else x for x in arrays])

    fields = zip(*(call[1:] for call in calls))
    return RuleCall(calls[0].site, *([stack(*own) for own in zip(*field)] for field in fields))


def _definition(call: RuleCall, *, has_reference: bool) -> Callable[..., list[Any]]:
    """A rule's function, from a call's inputs to the outputs that it has."""
    site, retracer = call.site, Retracer(keeps_rules=has_reference, keeps_foreign=has_reference)
    kept = [k for k, y in zip(site.tapped, call.outputs) if y is not None]

    def run(*arrays: Any) -> list[Any]:
        pairs = zip(site.firsts, site.jaxpr.invars)
        given = [jax_tracers.as_key(arrays[k], var.aval) for k, var in pairs]
        if jax_compat.inside_jax(site.source):  # By its name it gets our own, stable rule.
            body = retracer.traced(site.jaxpr, retracer.types(site.jaxpr.invars))
            results = jax_compat.call_named_like(site.jaxpr, body, *given)
        else:
            results = retracer.run(site.jaxpr, *given)
        return [jnp.asarray(results[k]) for k in kept]

    def on_mesh(*arrays: Any) -> list[Any]:
        results = shards.on_every_device(run, dict(site.mesh))(*arrays)
        return [y[_extent(site, site.jaxpr.outvars[k])] for k, y in zip(kept, results)]

    return on_mesh if _communicates(site) else run


def _judge(group: list[RuleCall], precision: Any, *, has_reference: bool) -> Judged:
    """Judge calls of one rule, or raise `Untraceable`."""
    call, site = _stacked(group) if len(group) > 1 else group[0], group[0].site
    if not site.jaxpr:
        raise Untraceable(
            "it needs the values of its inputs, as NumPy code or a Python branch does"
        )
    function = _definition(call, has_reference=has_reference)
    function = _over_calls(function, site) if len(group) > 1 else function
    op = Op(site.name, function, _pure=False, _specialize=partial(specialize, replays=True))
    op = replace(op, _forward_only=not has_reference, _keeps_stops=has_reference)
    op = replace(op, _tolerance=_SOLVER_ERROR)
    pairs = [(y, v) for y, v in zip(call.outputs, call.cotangents) if y is not None]
    inputs, accepted = list(map(jnp.asarray, call.inputs)), list[Specialized]()
    case, definition, devices = prepare(
        op, inputs, wrt=site.wrt, precision=precision, accept=accepted.append, on_device=True
    )

    def array(x: np.ndarray) -> Array:
        return copy_of(x, "an array", None, case.device).array

    cotangents = tuple(array(np.zeros_like(y) if v is None else v) for y, v in pairs)
    case = replace(case, cotangents=(cotangents,))
    device = _oracle.devices.choose_device(None, devices)
    oracle = black_box.oracle(definition, case, accepted[0], device, second_set=False)
    recorded = [*(y for y, _ in pairs), *call.gradients]
    got = {part: x if x is None else array(x) for part, x in zip(case.parts(), recorded)}
    settings = partial(narrowings, lambda: function(*inputs), jax.default_backend())
    judged = conclude(Results(case, oracle.shapes, "jax", settings), got, oracle, definition)
    notes = []
    if len(group) > 1:
        notes.append(f"the first axis counts {len(group)} calls, from the last to the first")
    if not has_reference:
        notes.append(
            "if it is meant to differ from the derivative, as a straight-through estimator does, "
            f"pass reference={{{site.name!r}: ...}}, with a function or with None to leave it out"
        )
    report = judged.report._with_notes(*notes) if judged.report.findings else judged.report
    return judged._replace(report=report, stored=None if accepted[0].problem else judged.stored)
