"""The integer and boolean outputs of a definition, with the answers that ties leave open.

They are treated as the floating outputs of another definition, which is checked at order 0.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from gradoracle._core import arrays
from gradoracle._core.answers import Target
from gradoracle._core.arrays import Array
from gradoracle._core.case import Case
from gradoracle._core.formats import coarsest, is_floating
from gradoracle._core.op import Op
from gradoracle._core.thresholds import ELEMENT_SIGMAS
from gradoracle._derivatives.definition import Definition, is_exact, trace
from gradoracle._derivatives.rewrite import read
from gradoracle._graph.settings import own_settings
from gradoracle._oracle import rankings
from gradoracle._oracle.answer import whole
from gradoracle._oracle.problem import Care, Problem

_EXAGGERATION = 3
"""Under this much more rounding, what a correct kernel can flip is flipped in about a third of
the runs. Under the usual amount, all runs could miss a rare flip."""


def targets(
    definition: Definition, case: Case, results: Sequence[Array] | None = None
) -> list[Target]:
    """Return the valid values of each output, as far as they are needed to judge `results`.

    Without `results`, every answer that a tie leaves open is in the range.
    """

    def exact(*inputs: Any) -> list[Any]:
        leaves = jax.tree.leaves(definition.op.function(*inputs, **definition.params))
        return [y.astype(int) for y in map(jnp.asarray, leaves) if is_exact(y)]

    def changes(*arrays: Any) -> list[Any]:  # No σ may come from an output's own size.
        return [y - centre for y, centre in zip(exact(*arrays[:count]), arrays[count:])]

    if not case.integers:
        return []
    count, stacked = len(case.inputs), bool(case.device)
    values = [arrays.run(_whole_numbers, t.value, stacked=stacked) for t in _solve(exact, case)]
    found = [Target(v, None, low=v, high=v) for v in values]
    doubts = list(range(len(values)))
    if results is not None:
        doubts = [k for k, pair in enumerate(zip(results, values)) if _differs(*pair)]
    if not doubts:
        return found
    with own_settings():
        program = read(jax.make_jaxpr(exact)(*definition.types))
    spreads: list[Target] = []
    for k in doubts:
        if results and (ranking := rankings.find(program, program.outputs[k])):
            found[k] = _by_scores(ranking, case, results[k], values[k])
            continue
        spreads = spreads or _solve(changes, case, values, exaggeration=_EXAGGERATION)
        ranks = bool(program.only(program.outputs[k : k + 1]).names() & rankings.RANKINGS)
        low, high = arrays.run(_range, values[k], spreads[k].arrays(), ranks=ranks)
        found[k] = Target(values[k], None, low=low, high=high)
    return found


def _differs(got: Array, value: Array) -> bool:
    return got.shape == value.shape and not arrays.measure(_are_equal, got, value)


def _by_scores(ranking: rankings.Ranking, case: Case, got: Array, value: Array) -> Target:
    """The candidate's own indices where they are valid, and the right ones elsewhere."""
    given = [arrays.run(_whole_numbers, got, stacked=False), value]
    (gaps,) = _solve(lambda *xs: [ranking.gaps(xs[:-2], *xs[-2:])], case, given)
    valid = arrays.run(_where_tied, *given, gaps.value, gaps.sigma)
    return Target(valid, None, low=valid, high=valid)


def _where_tied(xp: Any, got: Array, value: Array, gap: Array, sigma: Array) -> Array:
    is_apart = xp.isinf(gap) | (abs(gap) > ELEMENT_SIGMAS * sigma)  # Equal infinities give NaN.
    return xp.where(is_apart.reshape(value.shape), value, got)


def _whole_numbers(xp: Any, value: Array, *, stacked: bool) -> Array:
    return xp.asarray(xp.nan_to_num(value[0] if stacked else value), np.int64)


def _are_equal(xp: Any, a: Array, b: Array) -> Array:
    return xp.all(a == b)


def _range(xp: Any, value: Array, change: dict[str, Array], *, ranks: bool) -> tuple[Array, Array]:
    change = {name: array.reshape(value.shape) for name, array in change.items()}
    spread = xp.floor(ELEMENT_SIGMAS * change["sigma"] + 0.5)
    low = change.get("low", change["value"] - spread)
    high = change.get("high", change["value"] + spread)
    # What lies between two valid results of a ranking need not be valid.
    free = ~xp.isfinite(high - low) | (ranks & (high - low > 1)) | change.get("no_reference", False)
    return xp.where(free, -np.inf, value + low), xp.where(free, np.inf, value + high)


def _solve(
    function: Callable[..., list[Any]],
    case: Case,
    more: Sequence[Array] = (),
    exaggeration: int = 1,
) -> list[Target]:
    """Return the targets of a function of the case's inputs and some `more` integer arrays."""

    def as_floats(*inputs: Any) -> list[Any]:
        # With one more axis they are never elementwise, so a device can give them whole.
        return [(y[None] if case.device else y).astype(float) for y in function(*inputs)]

    inputs = (*case.inputs, *more)
    derived = trace(Op(case.op, as_floats, _pure=False), inputs, {})
    # An exact tie is open only between inputs that are differentiated.
    wrt = tuple(i for i, x in enumerate(case.inputs) if is_floating(x.dtype))
    plain = replace(
        case, order=0, cotangents=(), tangents=(), wrt=wrt, outputs=len(derived.outputs)
    )
    plain = replace(plain, inputs=inputs, elementwise=derived.elementwise)
    precision, care = case.claimed, Care.THOROUGH if more else Care.PRECISE
    if exaggeration > 1:
        format = coarsest(filter(None, [precision.compute, case.format_of(plain.parts()[0])]))
        precision = precision._replace(compute=replace(format, unit=exaggeration * format.unit))
    problem = Problem(derived.derivatives(plain), plain, precision, case.device or "cpu", care=care)
    found = whole(problem).main.targets
    return [found[part] for part in plain.parts()]
