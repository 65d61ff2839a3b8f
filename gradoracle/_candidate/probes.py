"""Probes: more runs of a candidate, with other cotangents or called in other ways.

They find faults that a plain call misses, such as a division by the cotangent. `plan` chooses them.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from gradoracle._candidate.uses import Use, Way
from gradoracle._core.answers import Answers, Expected, Target
from gradoracle._core.case import Arrays, Case, Part

Observed = dict[Part, np.ndarray | None]
"""The candidate's result for some parts. None is an absent gradient, which is judged as zero."""

ZERO, BROADCAST = "a zero cotangent", "a broadcast cotangent"
VARIED = "cotangents that are not all alike"


@dataclass(frozen=True, eq=False)
class Probe:
    """Cotangents for one more run in reverse mode, and how to call the candidate."""

    name: str
    """What the cotangents are. Empty for the case's own."""
    cotangents: tuple[Arrays, ...]
    first: int = 1
    """The lowest order to run. Lower ones would repeat the main run."""
    zeroed: int | None = None
    """The index in `cotangents` of the tuple that is all zeros, if there is one."""
    own_targets: bool = False
    """Whether its targets are `Answers.broadcast` rather than `Answers.main`."""
    uses: tuple[Use, ...] = ()

    @property
    def title(self) -> str:
        """Describe the probe for a report."""
        return ", ".join(filter(None, [self.name, *map(str, self.uses)])) or str(Use(Way.REPEATED))

    def has(self, way: Way) -> Use | None:
        """Return the first use of this kind, if there is one."""
        for use in self.uses:
            if use.way is way:
                return use
        return None

    def using(self, *uses: Use) -> "Probe":
        """The same probe with more uses."""
        fields = self.name, self.cotangents, self.first, self.zeroed, self.own_targets
        return Probe(*fields, self.uses + uses)

    def without(self, way: Way) -> "Probe":
        """The same probe without one kind of use."""
        return replace(self, uses=tuple(use for use in self.uses if use.way is not way))

    def zeroes(self, part: Part) -> bool:
        """Whether a part must be 0. The gradient for a cotangent does not depend on that one."""
        free = part.kind == "value" or (part.kind == "cotangent" and self.zeroed == 0)
        return self.zeroed is not None and not free

    def expected(self, answers: Answers) -> Expected:
        """Return the oracle's answers for this probe, before any cotangent is set to zero."""
        if self.own_targets:
            assert answers.broadcast
            return answers.broadcast
        return answers.main

    def target(self, case: Case, answers: Answers, part: Part) -> Target:
        """Return the expected value of a part under this probe."""
        target = (self.expected(answers) if part.order else answers.main).targets[part]
        return _zero_target(case, part, target) if self.zeroes(part) else target


class Run(NamedTuple):
    """The candidate's results for one order. `probe` is None in the main run."""

    observed: Observed
    probe: Probe | None = None
    targets: dict[Part, Target] | None = None
    """What to expect, if that comes from the candidate's other runs and not from the oracle."""


def dense(cotangents: Sequence[Arrays]) -> list[Arrays]:
    """Return contiguous copies of the cotangents."""
    return [tuple(np.array(v, order="C") for v in entry) for entry in cotangents]


def _zero_target(case: Case, part: Part, target: Target) -> Target:
    """Expect 0, but allow NaN where a kernel multiplies that 0 by a singular derivative."""
    shape, nan_ok = target.value.shape, target.may_be_nonfinite
    if target.unchecked is not None:
        singular = ~np.isfinite(target.value) | ~np.isfinite(target.sigma)
        if target.no_reference is not None:
            singular = singular | target.no_reference
        if case.strict and target.no_reference is not None:
            singular = singular & ~(target.no_reference & ~np.isfinite(target.value))
        nan_ok = singular if nan_ok is None else nan_ok | singular
    value = np.broadcast_to(np.zeros((), target.value.dtype), shape)
    return Target(
        value, np.broadcast_to(case.format_of(part).floor, shape), may_be_nonfinite=nan_ok
    )
