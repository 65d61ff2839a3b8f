"""Sample the valid answers, by running the program with its open branches taken each way."""

from dataclasses import dataclass, replace
from itertools import product
from typing import Any

import numpy as np

from gradoracle._core import arrays, thresholds
from gradoracle._core.arrays import Array, Index
from gradoracle._core.case import Part
from gradoracle._oracle import effort
from gradoracle._oracle.passes import Pass, read
from gradoracle._oracle.problem import Care, Problem
from gradoracle._oracle.readings import Reading
from gradoracle._rounding import ErrorInterpreter
from gradoracle._rounding.choices import BranchChoice


@dataclass(frozen=True, eq=False)
class Spread:
    """How one part varies over the samples."""

    low: Array
    high: Array
    """The range of the finite samples."""
    sigma: Array
    """The largest σ over the samples."""
    several: Array
    """Where more than two values occur, so that the samples may have missed the extremes."""
    broken: Array
    """Where some sample is not finite: the definition has no derivative on one side."""


@dataclass(frozen=True, eq=False)
class Survey:
    """What the samples of one case showed."""

    spreads: dict[Part, Spread]
    gradients: list[list[Array]]
    """For each valid sample, its real first-order gradients. Empty if there are none."""
    exhaustive: bool
    """Whether every combination of the branches was tried."""
    has_tie: bool
    """Whether a maximum or a sort has a tie."""
    has_large_tie: bool
    """Whether some tie is so large that a member may have won in no sample."""


def survey(problem: Problem, found: Pass) -> tuple[Index, Survey] | None:
    """If some branch is open, return the index of the affected elements and their survey."""
    if not found.is_open:
        return None
    if arrays.is_jax(found.opened):  # A device cannot pick elements, so it runs the whole block.
        return ..., _survey(problem, found.track_zeros, found.device)
    case = problem.case.on_host()
    problem = replace(problem, case=case, pinned=False, care=Care.PRECISE)
    if not problem.derivatives.elementwise or case.inputs[0].ndim != 1:
        return ..., _survey(problem, found.track_zeros, None)
    index = np.flatnonzero(found.opened)
    return index, _survey(problem.subset(index), found.track_zeros, None)


def _survey(problem: Problem, track_zeros: bool, device: str | None) -> Survey:
    """Rerun a problem that has open branches, with those taken differently each time."""
    parts, elementwise = problem.parts(), problem.derivatives.elementwise
    arithmetic = problem.arithmetic(parts[0])
    base = effort.choose(problem, arithmetic, track_zeros=track_zeros).interpreter
    readings, opened = read(problem, base, device)
    count, max_tie = thresholds.SURVEY_RUNS, thresholds.MAX_TIE
    exhaustive = elementwise and 2 ** sum(opened) <= count
    if elementwise:
        choices = [BranchChoice(0, signs=signs) for signs in _sides(opened, count)]
    else:
        choices = [BranchChoice(index, max_tie) for index in range(count)]

    samples = []
    for choice in choices:
        interpreter = replace(base.fresh(), branch_choice=choice)
        if choice.index > 1:  # The extremes have shown σ, so the others need only values.
            interpreter = ErrorInterpreter(
                arithmetic,
                track_error=False,
                track_zeros=track_zeros,
                branch_choice=choice,
                margins=base.margins,
            )
        samples.append(read(problem, interpreter, device)[0])
    largest_tie = max(base.tie_sizes, default=0)
    # In a large tie, samples 0 and 1 let all members win, or none: bounds, but not valid answers.
    first = 2 if largest_tie > max_tie else 0
    spreads = {}
    for part in parts:
        own: list[Reading] = [sample[part] for sample in samples]
        same_format = problem.arithmetic(part) == arithmetic
        sigmas = [r.sigma for r in own if same_format and r.sigma is not None]
        values = [r.value for r in own]
        spreads[part] = Spread(
            *arrays.run(_spread, values, sigmas, readings[part].value, first=first)
        )
    joined = [part for part in parts if part[:3] == (1, "reverse", "input")]
    real = joined and all(readings[part].value.dtype.kind == "f" for part in joined)
    gradients = [[sample[part].value for part in joined] for sample in samples[first:] if real]
    return Survey(spreads, gradients, exhaustive, largest_tie > 1, largest_tie > max_tie)


def _sides(opened: list[bool], most: int) -> np.ndarray:
    """A row of ±1 for each way to take the open branches: all of them, or `most` at random."""
    if 2 ** sum(opened) <= most:
        return np.array(list(product(*([1.0, -1.0] if is_open else [1.0] for is_open in opened))))
    signs = np.random.default_rng(0).choice([1.0, -1.0], (most, len(opened)))
    signs[0], signs[1] = 1.0, -1.0
    return signs


def _spread(xp: Any, samples: list[Array], sigmas: list[Array], base: Array, *, first: int) -> Any:
    values = xp.stack(samples)
    finite = xp.isfinite(values)
    values = xp.where(finite, values, base)
    sigma = xp.zeros(base.shape)
    for own in sigmas:
        sigma = xp.maximum(sigma, xp.where(xp.isfinite(own), own, 0.0))
    if values.dtype.kind == "c":
        # Complex numbers cannot form a range, so their spread becomes half of their bound.
        sigma = sigma + xp.max(abs(values - base), 0) * (2 / thresholds.ELEMENT_SIGMAS)
        values = xp.broadcast_to(base.real, values.shape)
    valid = values[first:]
    noise = thresholds.FLOAT64_ROOM * xp.max(abs(valid), 0)
    several = xp.any((valid > valid.min(0) + noise) & (valid < valid.max(0) - noise), 0)
    return values.min(0), values.max(0), sigma, several, ~finite.all(0)
