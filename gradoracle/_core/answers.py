"""The reference values and error bounds of a case, as plain arrays that need no JAX.

σ (sigma) is the scale of the rounding error that a correct kernel may have in one element.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from enum import Enum
from typing import NamedTuple

import numpy as np

from gradoracle._core.arrays import Index
from gradoracle._core.blocks import sample
from gradoracle._core.case import Part
from gradoracle._core.precision import Precision

# The limits allow a correct kernel one false alarm in a million checks. They assume normal errors
# whose standard deviation is at most σ. The calibration suite finds about half of that.
ELEMENT_SIGMAS = 8.0
"""An element fails beyond this many σ. Of 2²⁸ elements, one does so with probability 3e-7."""
RMS_SIGMAS, RMS_MARGIN = 2.0, 6
"""The RMS of n independent errors exceeds 1 + 6 / √n with probability below exp(−6² / 2) = 2e-8.

Errors that elements share do not average out, so they get one more σ.
"""
NOISE_SIGMAS, POWER_MARGIN = 3.0, 1.5
"""How much of a fault a kernel's own noise may offset: in one element, and in the RMS. Fitted."""
MIN_FUSED_EVIDENCE = 256
"""With fewer distinct values, a kernel that rounds every step could look fused by chance."""


def rms_limit(count: int) -> float:
    """The limit of the RMS of error / σ over some elements."""
    return RMS_SIGMAS + RMS_MARGIN / count**0.5


def is_weak(value: np.ndarray, sigma: np.ndarray) -> bool:
    """Whether an error as large as the array itself could pass the element and RMS tests."""
    some = sample(value)
    snr = np.nan_to_num(abs(some) / sample(sigma))[some != 0]
    if snr.size and np.sqrt(np.mean(snr**2)) > rms_limit(snr.size) + POWER_MARGIN:
        return False
    return not np.any(abs(value) > (ELEMENT_SIGMAS + NOISE_SIGMAS) * sigma)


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
    scale_bound: float | None = None
    """Where flipped branches make σ wide: how far the array's overall scale may be off."""

    def arrays(self) -> dict[str, np.ndarray]:
        """Return the arrays that are not None, by field name."""
        return {
            k: v
            for k, v in vars(self).items()
            if v is not None and k not in ("estimated", "scale_bound")
        }

    def map_arrays(self, change: Callable[[np.ndarray], np.ndarray]) -> "Target":
        """The same target with `change` applied to every array."""
        changed = {name: change(array) for name, array in self.arrays().items()}
        return Target(**changed, estimated=self.estimated, scale_bound=self.scale_bound)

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
    provisional: bool = False
    """Whether they come from few runs. Such answers may pass a kernel, but not blame one."""


class Model(Enum):
    """How a kernel is assumed to round."""

    USUAL = ""
    """Every step may round to the arrays' dtype, or to the caller's `precision`."""
    FUSED = "fused."
    """A 16-bit kernel works in float32, and rounds only its results and the terms of its sums."""
    RELAXED = "relaxed."
    """The next lower precision. An error that only this explains is `imprecise`."""


class Oracle(NamedTuple):
    """The source of the answers to one case, which are computed or loaded on demand."""

    shapes: list[tuple[int, ...]]
    """The shapes of the operator's floating-point outputs."""
    ask: Callable[[Model, bool], Answers | None]
    """Gives None for a model that does not apply. The flag rules out provisional answers."""
    under: "Callable[[Precision], Oracle | None] | None" = None
    """Gives the oracle for another `precision`, or None if that could change no bound. Stored
    answers lack it."""

    @classmethod
    def stored(cls, answers: Mapping[Model, Answers]) -> "Oracle":
        """Wrap answers that have already been computed."""
        targets = answers[Model.USUAL].main.targets
        shapes = [target.value.shape for part, target in targets.items() if not part.order]
        return cls(shapes, lambda model, _: answers.get(model))

    def all_answers(self) -> dict[Model, Answers]:
        """The final answers under every model that applies."""
        return {model: found for model in Model if (found := self.ask(model, True))}
