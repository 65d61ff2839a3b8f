"""The set of valid answers on kinks, ties and jumps, found by taking the open branches each way."""

from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from gradoracle._core.case import Part
from gradoracle._oracle.problem import Problem, Reading
from gradoracle._rounding import ErrorInterpreter

_ENUMERATED_BRANCHES = 5
"""An elementwise function with up to this many open branches is tried in every combination."""
_LARGE = 250_000
"""Beyond this many elements fewer samples are drawn, and their range is widened more."""


@dataclass
class _BranchChoice:
    index: int
    crowd: int
    enumerated: list[Hashable]
    drawn: dict[Hashable, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.random = np.random.default_rng(self.index)

    def uniform(self, key: Hashable, shape: tuple[int, ...]) -> Any:
        if key not in self.drawn:
            self.drawn[key] = self.random.uniform(-1, 1, shape)
        return self.drawn[key]

    def sign(self, key: Hashable, shape: tuple[int, ...]) -> Any:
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
    """σ at its largest, on either side of the branches."""
    several: np.ndarray
    """Where more than two values occur, so that the samples may have missed the extremes."""
    broken: np.ndarray
    """Where some sample is not finite: the definition has no derivative on one side."""


@dataclass(frozen=True, eq=False)
class Survey:
    """The samples of one case."""

    spreads: dict[Part, Spread]
    gradients: np.ndarray | None
    """(samples, elements): valid first-order reverse gradients, flattened and joined."""
    exhaustive: bool
    """Whether every combination of the branches was tried."""
    margin: float
    """By how many widths a range of several values has to grow to hold the unsampled ones."""
    contested: bool
    """Whether a maximum or a sort has a tie."""
    crowded: bool
    """Whether some tie is too large for each member to have won in a sample."""


def survey(problem: Problem, track_zeros: bool) -> Survey:
    """Sample a case whose walk has met open branches."""
    parts, elementwise = problem.derivatives.parts, problem.derivatives.elementwise
    arithmetic = problem.arithmetic(parts[0])
    base = ErrorInterpreter(arithmetic, track_zeros=track_zeros)
    readings = problem.read(base)
    opened = [key for key, near in base.branches.items() if np.any(near)]
    exhaustive = elementwise and len(opened) <= _ENUMERATED_BRANCHES
    large = sum(r.value.size for r in readings.values()) > _LARGE
    count, crowd, margin = (16, 2, 2.0) if large else (64, 5, 1.0)
    count = 2 ** len(opened) if exhaustive else count

    samples = []
    for index in range(count):
        branch_choice = _BranchChoice(index, crowd, opened if exhaustive else [])
        track_error = exhaustive or index < 2
        reaches = {} if track_error else base.reaches
        interpreter = ErrorInterpreter(
            arithmetic,
            track_error=track_error,
            track_zeros=track_zeros,
            branch_choice=branch_choice,
            reaches=reaches,
        )
        samples.append(problem.read(interpreter))

    largest_tie = max(base.tie_sizes, default=0)
    # The two extremes of a crowd bound its range, but are no valid answers themselves.
    first = 2 if largest_tie > crowd else 0
    spreads = {}
    for part in parts:
        own_format = problem.arithmetic(part) == arithmetic
        spreads[part] = _spread([s[part] for s in samples], readings[part], first, own_format)
    gradients = None
    joined = [part for part in parts if part[:3] == (1, "reverse", "input")]
    if joined and all(readings[part].value.dtype.kind == "f" for part in joined):
        rows = [np.concatenate([s[p].value.ravel() for p in joined]) for s in samples[first:]]
        gradients = np.stack(rows)
    return Survey(spreads, gradients, exhaustive, margin, largest_tie > 1, largest_tie > crowd)


def _spread(samples: list[Reading], base: Reading, first: int, own_format: bool) -> Spread:
    values = np.stack([sample.value for sample in samples])
    finite = np.isfinite(values)
    values = np.where(finite, values, base.value)
    sigma = np.zeros(base.value.shape)
    for sample in samples:
        if own_format and sample.sigma is not None:
            sigma = np.maximum(sigma, np.where(np.isfinite(sample.sigma), sample.sigma, 0.0))
    if values.dtype.kind == "c":
        # Complex answers have no order. Their spread counts as error instead.
        sigma = sigma + np.max(abs(values - base.value), 0) / 4
        values = np.broadcast_to(base.value.real, values.shape)
    valid = values[first:]
    noise = 1e-12 * np.max(abs(valid), 0)
    several = np.any((valid > valid.min(0) + noise) & (valid < valid.max(0) - noise), 0)
    return Spread(values.min(0), values.max(0), sigma, several, ~finite.all(0))
