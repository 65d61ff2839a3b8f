"""Sample the valid answers, by running the program with its open branches taken each way."""

from dataclasses import dataclass, replace

import numpy as np

from gradoracle._core.arrays import Index
from gradoracle._core.case import Part
from gradoracle._oracle import constants, effort
from gradoracle._oracle.passes import Pass, Reading, read
from gradoracle._oracle.problem import Care, Problem
from gradoracle._rounding import ErrorInterpreter
from gradoracle._rounding.choices import BranchChoice


@dataclass(frozen=True, eq=False)
class Spread:
    """How one part varies over the samples."""

    low: np.ndarray
    high: np.ndarray
    """The range of the finite samples."""
    sigma: np.ndarray
    """The largest σ over the samples."""
    several: np.ndarray
    """Where more than two values occur, so that the samples may have missed the extremes."""
    broken: np.ndarray
    """Where some sample is not finite: the definition has no derivative on one side."""


@dataclass(frozen=True, eq=False)
class Survey:
    """What the samples of one case showed."""

    spreads: dict[Part, Spread]
    gradients: np.ndarray | None
    """(samples, elements): valid first-order gradients, flattened and concatenated."""
    exhaustive: bool
    """Whether every combination of the branches was tried."""
    margin: float
    """How far to extend a range that may have missed its extremes, in multiples of its width."""
    has_tie: bool
    """Whether a maximum or a sort has a tie."""
    has_large_tie: bool
    """Whether some tie is so large that a member may have won in no sample."""


def survey(problem: Problem, found: Pass) -> tuple[Index, Survey] | None:
    """If some branch is open, return the index of the affected elements and their survey."""
    if not found.opened.any():
        return None
    problem = replace(problem, device="cpu", care=Care.PRECISE)
    if not problem.derivatives.elementwise:
        return ..., _survey(problem, found.track_zeros)
    index = np.flatnonzero(np.broadcast_to(found.opened, problem.case.inputs[0].shape))
    return index, _survey(problem.subset(index), found.track_zeros)


def _survey(problem: Problem, track_zeros: bool) -> Survey:
    """Rerun a problem that has open branches, with those taken differently each time."""
    parts, elementwise = problem.parts(), problem.derivatives.elementwise
    arithmetic = problem.arithmetic(parts[0])
    base = effort.choose(problem, arithmetic, track_zeros).interpreter
    readings = read(problem, base)
    opened = [key for key, near in base.branches.items() if np.any(near)]
    exhaustive = elementwise and len(opened) <= constants.MAX_ENUMERATED_BRANCHES
    large = sum(r.value.size for r in readings.values()) > constants.LARGE_SURVEY
    count, max_tie, margin = constants.FEW_SAMPLES if large else constants.MANY_SAMPLES
    count = 2 ** len(opened) if exhaustive else count

    samples = []
    for index in range(count):
        choice = BranchChoice(index, max_tie, opened if exhaustive else [])
        interpreter = ErrorInterpreter(arithmetic, np, False, track_zeros, choice, base.margins)
        if exhaustive or index < 2:
            interpreter = replace(base.fresh(), branch_choice=choice)
        samples.append(read(problem, interpreter))
    largest_tie = max(base.tie_sizes, default=0)
    # In a large tie, samples 0 and 1 let all members win, or none: bounds, but not valid answers.
    first = 2 if largest_tie > max_tie else 0
    spreads = {}
    for part in parts:
        own_format = problem.arithmetic(part) == arithmetic
        spreads[part] = _spread([s[part] for s in samples], readings[part], first, own_format)
    gradients = None
    joined = [part for part in parts if part[:3] == (1, "reverse", "input")]
    if joined and all(readings[part].value.dtype.kind == "f" for part in joined):
        rows = [np.concatenate([s[p].value.ravel() for p in joined]) for s in samples[first:]]
        gradients = np.stack(rows)
    return Survey(spreads, gradients, exhaustive, margin, largest_tie > 1, largest_tie > max_tie)


def _spread(samples: list[Reading], base: Reading, first: int, own_format: bool) -> Spread:
    values = np.stack([sample.value for sample in samples])
    finite = np.isfinite(values)
    values = np.where(finite, values, base.value)
    sigma = np.zeros(base.value.shape)
    for sample in samples:
        if own_format and sample.sigma is not None:
            sigma = np.maximum(sigma, np.where(np.isfinite(sample.sigma), sample.sigma, 0.0))
    if values.dtype.kind == "c":
        # Complex numbers cannot form a range, so their spread is added to σ instead.
        sigma = sigma + np.max(abs(values - base.value), 0) / constants.COMPLEX_SPREAD_SIGMAS
        values = np.broadcast_to(base.value.real, values.shape)
    valid = values[first:]
    noise = constants.SAME_SAMPLE * np.max(abs(valid), 0)
    several = np.any((valid > valid.min(0) + noise) & (valid < valid.max(0) - noise), 0)
    return Spread(values.min(0), values.max(0), sigma, several, ~finite.all(0))
