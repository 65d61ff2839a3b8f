"""Describe an operator's valid inputs: a range of values for each argument, and sample shapes."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np


@dataclass(frozen=True)
class Reals:
    """An interval of ordinary arguments, and the points at which kernels tend to break."""

    low: float = -3.0
    high: float = 3.0
    special: tuple[float, ...] = (0.0,)
    """Zeros, kinks, edges and tails. They may lie outside the interval."""
    log: bool = False
    """Spread the draws evenly over the exponents. Needs 0 < low."""
    signed: bool = False
    """Give each draw a random sign, for a domain with a hole around 0."""
    plane: bool = False
    """Add a complex sample of all four quadrants, for an interval that keeps off branch cuts."""

    def place(self, unit: np.ndarray) -> np.ndarray:
        """Map points of [0, 1) into the domain."""
        sign = np.where(unit < 0.5, -1.0, 1.0) if self.signed else 1.0
        unit = np.abs(2 * unit - 1) if self.signed else unit
        if self.log:
            return sign * self.low * (self.high / self.low) ** unit
        return sign * (self.low + (self.high - self.low) * unit)


@dataclass(frozen=True)
class Integers:
    """Integers from `low` up to, but not including, `high`."""

    low: int
    high: int
    limit: Callable[[Sequence[tuple[int, ...]], Mapping[str, Any]], int] | None = None
    """For indices, the `high` that goes with some shapes and parameters. The plain one is then
    small enough for all of the operator's own samples."""

    def whole(self, shapes: Sequence[tuple[int, ...]], params: Mapping[str, Any]) -> "Integers":
        """Every integer that is valid with these shapes and parameters."""
        return Integers(self.low, self.limit(shapes, params)) if self.limit else self

    def place(self, unit: np.ndarray) -> np.ndarray:
        """Map points of [0, 1) into the domain."""
        return (self.low + np.floor((self.high - self.low) * unit)).astype(np.int64)


@dataclass(frozen=True)
class Booleans:
    """A mask."""

    def place(self, unit: np.ndarray) -> np.ndarray:
        """Map points of [0, 1) into the domain."""
        return unit < 0.6


Domain = Reals | Integers | Booleans


class Sample:
    """One way to call an operator: a shape for each argument, and parameters.

    `prepare` maps the drawn arrays to a list of inputs, where a domain alone cannot describe
    them (a positive definite matrix, rows with ties). `label` names the sample in reports.
    """

    def __init__(
        self,
        *shapes: Sequence[int],
        prepare: Callable[..., Sequence[np.ndarray]] | None = None,
        label: str | None = None,
        **params: Any,
    ) -> None:
        self.shapes = tuple(tuple(shape) for shape in shapes)
        self.prepare = prepare
        self.label = label
        self.params = params


def as_domains(domain: Any, count: int) -> tuple[Domain, ...]:
    """Read the `domain` argument of `define`, for a function of `count` arrays."""
    if domain is None:
        return (Reals(),) * count
    if single := _as_domain(domain):
        return (single,) * count
    several = [_as_domain(entry) for entry in domain] if isinstance(domain, list | tuple) else []
    if not several or None in several:
        raise ValueError(
            f"domain must be (low, high), a range, bool, or a list of those; got {domain!r}"
        )
    return tuple(entry for entry in several if entry)


def _as_domain(entry: Any) -> Domain | None:
    if isinstance(entry, Domain):
        return entry
    if entry is bool:
        return Booleans()
    if isinstance(entry, range):
        return Integers(entry.start, entry.stop)
    is_pair = isinstance(entry, list | tuple) and len(entry) == 2
    if not is_pair or not all(isinstance(end, int | float) for end in entry):
        return None
    low, high = entry
    if not low < high:
        raise ValueError(f"domain {entry!r} is empty: low must be below high")
    # Sampling needs finite ends, so an infinite end is replaced by one at least 6 from the other.
    low = low if np.isfinite(low) else min(high, 3.0) - 6.0
    high = high if np.isfinite(high) else max(low, -3.0) + 6.0
    return Reals(float(low), float(high), special=(0.0,) if low < 0 < high else ())
