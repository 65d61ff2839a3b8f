"""The oracle's answer to a case: plain arrays, from which a verdict needs no JAX."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from gradoracle._core.case import Part

ELEMENT_SIGMAS = 8.0
"""An element fails beyond this many σ. Sound kernels stay below 3."""


@dataclass(frozen=True, eq=False)
class Target:
    """What one part should be. Arrays have the part's shape; None stands for all false."""

    value: np.ndarray
    """The reference, in float64 or complex128. Not finite where there is none."""
    sigma: np.ndarray
    """The scale of the rounding error that a sound kernel may show."""
    unchecked: np.ndarray | None = None
    """Where passing proves nothing. An error beyond the bound still fails."""
    no_reference: np.ndarray | None = None
    """Where no right answer exists, so nothing fails. A subset of `unchecked`."""
    may_be_nonfinite: np.ndarray | None = None
    """Where a sound kernel may give NaN or infinity."""
    low: np.ndarray | None = None
    high: np.ndarray | None = None
    """The range of valid answers, if any element is on a kink. Equal to `value` off the kinks."""
    endpoints_only: np.ndarray | None = None
    """Jumps: only `low` and `high` themselves are valid, and nothing between them."""
    estimated: bool = False
    """Whether σ comes from random probes of some primitive, for want of a rule."""

    def arrays(self) -> dict[str, np.ndarray]:
        """The arrays that are present, by name."""
        return {k: v for k, v in vars(self).items() if v is not None and k != "estimated"}

    def map_arrays(self, change: Callable[[np.ndarray], np.ndarray]) -> "Target":
        """The same target with `change` applied to every array."""
        changed = {name: change(array) for name, array in self.arrays().items()}
        return Target(**changed, estimated=self.estimated)

    def at(self, index: Any) -> "Target":
        """Some of the elements."""
        return self.map_arrays(lambda array: array[index])


@dataclass(frozen=True, eq=False)
class Ties:
    """What valid subgradients have in common, beyond each element's own range.

    Indices point into the first-order reverse gradients, flattened and joined in `wrt` order.
    """

    span_index: np.ndarray
    """(groups, members): elements whose errors are judged together."""
    span_basis: np.ndarray
    """(groups, members, rank): orthonormal directions in which error/σ is free."""
    sum_index: np.ndarray
    sum_label: np.ndarray
    """Elements with one label share a gradient among themselves: their sum is fixed."""
    sum_sigma: np.ndarray
    """Their σ when they share evenly. A larger share has a larger error, up to the target's σ."""


@dataclass(frozen=True, eq=False)
class Expected:
    """The targets of one case."""

    targets: dict[Part, Target] = field(default_factory=dict)
    ties: Ties | None = None


@dataclass(frozen=True, eq=False)
class Answers:
    """Everything that the oracle says about a case and its probes."""

    main: Expected
    broadcast: Expected | None
    """For `Case.broadcast_probe()`; None without reverse mode."""
    device: str = "cpu"


class Oracle(NamedTuple):
    """A source of answers to one case, live or stored. They are computed when asked for."""

    shapes: list[tuple[int, ...]]
    """Of the operator's floating outputs."""
    answers: Callable[[], Answers]
    relaxed: Callable[[], Answers | None]
    """The answers in the next lower precision, if there is one."""

    @classmethod
    def stored(cls, answers: Answers, relaxed: Callable[[], Answers | None]) -> "Oracle":
        """The source of answers that are already there."""
        shapes = [t.value.shape for part, t in answers.main.targets.items() if not part.order]
        return cls(shapes, lambda: answers, relaxed)
