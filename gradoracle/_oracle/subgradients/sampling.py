"""Sample the valid answers, by running the program with its open branches taken each way."""

from collections.abc import Hashable
from dataclasses import dataclass, field

import numpy as np

from gradoracle._core.case import Part
from gradoracle._oracle import constants
from gradoracle._oracle.problem import Problem, Reading
from gradoracle._rounding import ErrorInterpreter


@dataclass
class _BranchChoice:
    index: int
    max_tie: int
    enumerated: list[Hashable]
    drawn: dict[Hashable, np.ndarray] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.random = np.random.default_rng(self.index)

    def uniform(self, key: Hashable, shape: tuple[int, ...]) -> np.ndarray:
        if key not in self.drawn:
            self.drawn[key] = self.random.uniform(-1, 1, shape)
        return self.drawn[key]

    def sign(self, key: Hashable, shape: tuple[int, ...]) -> np.ndarray | float:
        if key in self.enumerated:
            return -1.0 if self.index >> self.enumerated.index(key) & 1 else 1.0
        if self.index < 2:
            return -1.0 if self.index else 1.0
        return np.where(self.uniform(key, shape) < 0, -1.0, 1.0)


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


def survey(problem: Problem, track_zeros: bool) -> Survey:
    """Rerun a problem that has open branches, with those taken differently each time."""
    parts, elementwise = problem.derivatives.parts, problem.derivatives.elementwise
    arithmetic = problem.arithmetic(parts[0])
    base = ErrorInterpreter(arithmetic, track_zeros=track_zeros)
    readings = problem.read(base)
    opened = [key for key, near in base.branches.items() if np.any(near)]
    exhaustive = elementwise and len(opened) <= constants.MAX_ENUMERATED_BRANCHES
    large = sum(r.value.size for r in readings.values()) > constants.LARGE_SURVEY
    count, max_tie, margin = constants.FEW_SAMPLES if large else constants.MANY_SAMPLES
    count = 2 ** len(opened) if exhaustive else count

    samples = []
    for index in range(count):
        choice = _BranchChoice(index, max_tie, opened if exhaustive else [])
        with_sigma = exhaustive or index < 2
        margins = {} if with_sigma else base.margins
        interpreter = ErrorInterpreter(arithmetic, np, with_sigma, track_zeros, choice, margins)
        samples.append(problem.read(interpreter))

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
