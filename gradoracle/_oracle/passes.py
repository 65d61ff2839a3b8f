"""Run a problem's program: once always, and again if a result is not finite or is on a kink."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from gradoracle._core.arrays import Index
from gradoracle._core.case import Part
from gradoracle._core.formats import FLOAT16
from gradoracle._graph.types import Array, Namespace
from gradoracle._oracle.problem import Problem, Reading
from gradoracle._oracle.subgradients import sampling
from gradoracle._rounding import ErrorInterpreter, ProductInterpreter


@dataclass
class Pass:
    """The results of running a problem's program."""

    readings: dict[Part, Reading]
    opened: Any
    """Whether a branch could go either way: per element if the problem is elementwise."""
    estimated: bool = False
    track_zeros: bool = False
    rescued: dict[Part, np.ndarray] | None = None
    """Where a part is finite only because a cotangent is zero."""

    def is_finite(self) -> bool:
        """Whether every value and σ is finite."""
        return all(np.isfinite(r.sigma.max(initial=0.0)) for r in self.readings.values())


def run(
    problem: Problem,
    xp: Namespace = np,
    values: Sequence[Array] | None = None,
    *,
    track_zeros: bool = False,
    zero_vectors: bool = False,
) -> Pass:
    """Run a problem's program, once for each format among its parts."""
    arithmetics = {part: problem.arithmetic(part) for part in problem.derivatives.parts}
    found, readings = Pass({}, np.False_, track_zeros=track_zeros), {}
    plain = problem.derivatives.elementwise and xp is np and not track_zeros
    for arithmetic in dict.fromkeys(arithmetics.values()):
        # The shortcut for products rarely applies in float16, where most come near underflow.
        fast = plain and arithmetic.target is not FLOAT16
        kind = ProductInterpreter if fast else ErrorInterpreter
        interpreter = kind(arithmetic, xp, track_zeros=track_zeros)
        readings[arithmetic] = problem.read(interpreter, values, zero_vectors=zero_vectors)
        for near in interpreter.branches.values():
            found.opened = found.opened | (near if problem.derivatives.elementwise else near.any())
        found.estimated |= interpreter.estimated
    found.readings = {part: readings[arithmetic][part] for part, arithmetic in arithmetics.items()}
    return found


def settle(problem: Problem, first: Pass | None = None) -> Pass:
    """Return the first pass if it is all finite, or else run again with structural zeros."""
    first = first or run(problem)
    if first.is_finite():
        return first
    found = run(problem, track_zeros=True)
    vectors = problem.arrays()[len(problem.case.inputs) :]
    if not found.is_finite() and not all(v.all() for v in vectors):
        before, found = found.readings, run(problem, track_zeros=True, zero_vectors=True)
        found.rescued = {
            part: ~np.isfinite(before[part].sigma) & np.isfinite(reading.sigma)
            for part, reading in found.readings.items()
        }
    for part, reading in found.readings.items():
        if part.order == 0:  # The forward value follows IEEE arithmetic, where 0 × ∞ is NaN.
            lost = np.isnan(first.readings[part].value)
            found.readings[part] = reading._replace(value=np.where(lost, np.nan, reading.value))
    return found


def survey_kinks(problem: Problem, found: Pass) -> tuple[Index, sampling.Survey] | None:
    """If some branch is open, return the index of the affected elements and their survey."""
    if not found.opened.any():
        return None
    if not problem.derivatives.elementwise:
        return ..., sampling.survey(problem, found.track_zeros)
    index = np.flatnonzero(np.broadcast_to(found.opened, problem.case.inputs[0].shape))
    return index, sampling.survey(problem.subset(index), found.track_zeros)
