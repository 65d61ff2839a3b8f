"""The integer and boolean outputs of a definition, with the answers that ties leave open.

They are treated as the floating outputs of another definition, which is checked at order 0.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from gradoracle._core.answers import Target
from gradoracle._core.case import Case
from gradoracle._core.formats import coarsest, is_floating
from gradoracle._core.op import Op
from gradoracle._derivatives.definition import Definition, is_exact, trace
from gradoracle._oracle.answer import _answer
from gradoracle._oracle.problem import Care, Problem

_EXAGGERATION = 3
"""Under this much more rounding, what a correct kernel can flip is flipped in about a third of
the runs. Under the usual amount, all runs could miss a rare flip."""


def targets(definition: Definition, case: Case, results: Sequence[np.ndarray]) -> list[Target]:
    """Return the right values. If `results` differ, also give the range of the valid ones."""
    found, _ = _solve(definition, case, None)
    values = [np.nan_to_num(target.value).astype(np.int64) for target in found]
    if all(got.shape != v.shape or np.array_equal(got, v) for got, v in zip(results, values)):
        return [Target(v, np.zeros(v.shape), low=v, high=v) for v in values]
    changes, ranks = _solve(definition, case, values)
    ranged = []
    for value, change in zip(values, changes):
        low, high = (change.value if end is None else end for end in (change.low, change.high))
        # A spread gives no range, and samples of a ranking miss some of its many orders.
        free = ~(change.sigma < 0.01) if change.low is None else ranks & (low < high)
        free = free if change.no_reference is None else free | change.no_reference
        low, high = np.where(free, -np.inf, value + low), np.where(free, np.inf, value + high)
        ranged.append(Target(value, np.zeros(value.shape), low=low, high=high))
    return ranged


def _solve(
    definition: Definition, case: Case, centres: list[np.ndarray] | None
) -> tuple[list[Target], bool]:
    """Return the outputs' targets, and whether they come from a ranking.

    With `centres`, these are subtracted so that no σ comes from an output's own size.
    """

    def as_floats(*inputs: Any) -> list[Any]:
        leaves = jax.tree.leaves(definition.op.function(*inputs, **definition.params))
        exact = [y.astype(int) for y in map(jnp.asarray, leaves) if is_exact(y)]
        return [(y - c).astype(float) for y, c in zip(exact, centres or np.zeros(len(exact), int))]

    derived = trace(Op(case.op, as_floats, _pure=False), case.inputs, {})
    # An exact tie is open only between inputs that are differentiated.
    wrt = tuple(i for i, x in enumerate(case.inputs) if is_floating(x.dtype))
    plain = replace(case, order=0, cotangents=(), tangents=(), wrt=wrt, outputs=case.integers)
    plain = replace(plain, elementwise=derived.elementwise)
    problem = Problem.of(derived.derivatives(plain), plain, "cpu")
    if centres:
        format = coarsest(filter(None, [problem.claimed, case.format_of(plain.parts()[0])]))
        rough = replace(format, unit=_EXAGGERATION * format.unit)
        problem = replace(problem, claimed=rough, care=Care.THOROUGH)
    found = _answer(problem).main.targets
    ranks = bool(problem.derivatives.program.names() & {"sort", "top_k"})
    return [found[part] for part in plain.parts()], ranks
