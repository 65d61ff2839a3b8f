"""The reference values and error bounds of a case, as plain arrays that need no JAX.

σ (sigma) is the scale of the rounding error that a correct kernel may have in one element.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from gradoracle._core.arrays import Index
from gradoracle._core.case import Part

ELEMENT_SIGMAS = 8.0
"""An element fails beyond this many σ. Fitted (see `_judge.limits`); correct ones stay below 3."""


@dataclass(frozen=True, eq=False)
class Target:
    """The expected value of one `Part`. Arrays have its shape; a mask of None is all false."""

    value: np.ndarray
    """The reference, in float64 or complex128. Not finite where there is none."""
    sigma: np.ndarray
    unchecked: np.ndarray | None = None
    """Where a pass proves nothing, as under too wide a bound. A larger error still fails."""
    no_reference: np.ndarray | None = None
    """Where no right answer exists, so nothing fails. A subset of `unchecked`."""
    may_be_nonfinite: np.ndarray | None = None
    """Where a correct kernel may return NaN or infinity."""
    low: np.ndarray | None = None
    high: np.ndarray | None = None
    """The range of valid answers, if any element is on a kink. Equal to `value` off the kinks."""
    endpoints_only: np.ndarray | None = None
    """Where the function jumps, so that `low` and `high` are valid but nothing between them is."""
    estimated: bool = False
    """Whether σ rests on a normwise estimate for some step, as it does in linear algebra."""

    def arrays(self) -> dict[str, np.ndarray]:
        """Return the arrays that are not None, by field name."""
        return {k: v for k, v in vars(self).items() if v is not None and k != "estimated"}

    def map_arrays(self, change: Callable[[np.ndarray], np.ndarray]) -> "Target":
        """The same target with `change` applied to every array."""
        changed = {name: change(array) for name, array in self.arrays().items()}
        return Target(**changed, estimated=self.estimated)

    def at(self, index: Index) -> "Target":
        """Return the target of the elements at `index`."""
        return self.map_arrays(lambda array: array[index])


@dataclass(frozen=True, eq=False)
class Ties:
    """Constraints that link the gradients of tied elements, as in the maximum of [7, 7].

    Indices point into the first-order gradients, flattened and concatenated in `wrt` order.
    """

    span_index: np.ndarray
    """(groups, members): elements whose errors are judged together."""
    span_basis: np.ndarray
    """(groups, members, rank): orthonormal directions along which error / σ may have any size."""
    sum_index: np.ndarray
    sum_label: np.ndarray
    """The gradients at `sum_index` that have the same label must add up to the reference's sum."""
    sum_sigma: np.ndarray
    """Their σ under an even split. A larger share has a larger error, up to the target's σ."""


@dataclass(frozen=True, eq=False)
class Expected:
    """The targets of every part under one set of cotangents."""

    targets: dict[Part, Target] = field(default_factory=dict)
    ties: Ties | None = None


@dataclass(frozen=True, eq=False)
class Answers:
    """The targets under a case's own cotangents (`main`), and under a second set."""

    main: Expected
    broadcast: Expected | None
    """For `Case.broadcast_probe()`; None without reverse mode."""
    device: str = "cpu"


class Oracle(NamedTuple):
    """Functions that compute or load the answers to one case when they are called."""

    shapes: list[tuple[int, ...]]
    """The shapes of the operator's floating-point outputs."""
    answers: Callable[[], Answers]
    relaxed: Callable[[], Answers | None]
    """Gives the answers for the next lower precision, or None if there is none."""

    @classmethod
    def stored(cls, answers: Answers, relaxed: Callable[[], Answers | None]) -> "Oracle":
        """Wrap answers that have already been computed."""
        shapes = [t.value.shape for part, t in answers.main.targets.items() if not part.order]
        return cls(shapes, lambda: answers, relaxed)
