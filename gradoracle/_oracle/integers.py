"""The integer and boolean outputs of a definition, with the answers that ties leave open.

They are treated as the floating outputs of another definition, which is checked at order 0.
"""

from collections.abc import Sequence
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
from gradoracle._derivatives.definition import Definition, is_exact, trace
from gradoracle._oracle.answer import whole
from gradoracle._oracle.problem import Care, Problem

_EXAGGERATION = 3
"""Under this much more rounding, what a correct kernel can flip is flipped in about a third of
the runs. Under the usual amount, all runs could miss a rare flip."""


def targets(definition: Definition, case: Case, results: Sequence[Array]) -> list[Target]:
    """Return the right values. If `results` differ, also give the range of the valid ones."""
    found, _ = _solve(definition, case, [])
    values = [
        arrays.run(_whole_numbers, target.value, stacked=bool(case.device)) for target in found
    ]
    pairs = [(got, v) for got, v in zip(results, values) if got.shape == v.shape]
    if all(arrays.measure(_are_equal, *pair) for pair in pairs):
        return [Target(v, None, low=v, high=v) for v in values]
    changes, ranks = _solve(definition, case, values)
    ranges = (
        arrays.run(_range, v, change.arrays(), ranks=ranks) for v, change in zip(values, changes)
    )
    return [Target(v, None, low=low, high=high) for v, (low, high) in zip(values, ranges)]


def _whole_numbers(xp: Any, value: Array, *, stacked: bool) -> Array:
    return xp.asarray(xp.nan_to_num(value[0] if stacked else value), np.int64)


def _are_equal(xp: Any, a: Array, b: Array) -> Array:
    return xp.all(a == b)


def _range(xp: Any, value: Array, change: dict[str, Array], *, ranks: bool) -> tuple[Array, Array]:
    change = {name: array.reshape(value.shape) for name, array in change.items()}
    low, high = (change[end if end in change else "value"] for end in ("low", "high"))
    # A spread gives no range, and samples of a ranking miss some of its many orders.
    free = ranks & (low < high) if "low" in change else ~(change["sigma"] < 0.01)
    free = free | change.get("no_reference", False)
    return xp.where(free, -np.inf, value + low), xp.where(free, np.inf, value + high)


def _solve(definition: Definition, case: Case, centres: list[Array]) -> tuple[list[Target], bool]:
    """Return the outputs' targets, and whether they come from a ranking.

    Any `centres` are subtracted, so that no σ comes from an output's own size.
    """
    count = len(case.inputs)

    def as_floats(*inputs: Any) -> list[Any]:
        leaves = jax.tree.leaves(definition.op.function(*inputs[:count], **definition.params))
        exact = [y.astype(int) for y in map(jnp.asarray, leaves) if is_exact(y)]
        exact = [y - centre for y, centre in zip(exact, inputs[count:])] or exact
        # With one more axis they are never elementwise, so a device can give them whole.
        return [(y[None] if case.device else y).astype(float) for y in exact]

    inputs = (*case.inputs, *centres)
    derived = trace(Op(case.op, as_floats, _pure=False), inputs, {})
    # An exact tie is open only between inputs that are differentiated.
    wrt = tuple(i for i, x in enumerate(case.inputs) if is_floating(x.dtype))
    plain = replace(case, order=0, cotangents=(), tangents=(), wrt=wrt, outputs=case.integers)
    plain = replace(plain, inputs=inputs, elementwise=derived.elementwise)
    problem = Problem.of(derived.derivatives(plain), plain, case.device or "cpu")
    problem = replace(problem, care=Care.THOROUGH if centres else Care.PRECISE)
    if centres:
        format = coarsest(filter(None, [case.claimed.compute, case.format_of(plain.parts()[0])]))
        rough = replace(format, unit=_EXAGGERATION * format.unit)
        problem = replace(problem, precision=case.claimed._replace(compute=rough))
    found = whole(problem).main.targets
    ranks = bool(problem.derivatives.program.names() & {"sort", "top_k"})
    return [found[part] for part in plain.parts()], ranks
