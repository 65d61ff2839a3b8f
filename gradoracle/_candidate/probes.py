"""Probes: extra backward passes with zero, strided or constant cotangents.

They find faults that random contiguous cotangents miss, such as a division by the cotangent.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from gradoracle._core.answers import Answers, Expected, Target
from gradoracle._core.case import Arrays, Case, Part

Observed = dict[Part, np.ndarray | None]
"""The candidate's result for some parts. None is an absent gradient, which is judged as zero."""

ZERO, STRIDED, BROADCAST = "a zero cotangent", "strided cotangents", "a broadcast cotangent"
VARIED = "cotangents that are not all alike"


class Candidate(Protocol):
    """What the judge needs of the code under test."""

    strided: bool

    def values(self) -> list[np.ndarray]: ...
    def reverse(self, cotangents: Sequence[Arrays], strided: bool = False) -> Observed: ...
    def forward(self, tangents: Sequence[Arrays]) -> Observed: ...


@dataclass(frozen=True, eq=False)
class Probe:
    """Cotangents for one more run in reverse mode."""

    name: str
    cotangents: tuple[Arrays, ...]
    first: int = 1
    """The lowest order to run. Lower ones would repeat the main run."""
    zeroed: int | None = None
    """The index in `cotangents` of the tuple that is all zeros, if there is one."""
    own_targets: bool = False
    """Whether its targets are `Answers.broadcast` rather than `Answers.main`."""

    def zeroes(self, part: Part) -> bool:
        """Whether a part must be 0. The gradient for a cotangent does not depend on that one."""
        return self.zeroed is not None and not (part.kind == "cotangent" and self.zeroed == 0)

    def expected(self, answers: Answers) -> Expected:
        """Return the oracle's answers for this probe, before any cotangent is set to zero."""
        if self.own_targets:
            assert answers.broadcast
            return answers.broadcast
        return answers.main

    def target(self, case: Case, answers: Answers, part: Part) -> Target:
        """Return the expected value of a part under this probe."""
        target = self.expected(answers).targets[part]
        return _zero_target(case, part, target) if self.zeroes(part) else target


def probes(case: Case, strided: bool) -> Iterator[Probe]:
    """Yield the probes of a case. `strided` says whether the framework's arrays have strides."""
    if not case.cotangents:
        return
    for k, entry in enumerate(case.cotangents):
        zeros = tuple(np.zeros(v.shape, v.dtype) for v in entry)
        yield Probe(ZERO, (*case.cotangents[:k], zeros, *case.cotangents[k + 1 :]), k + 1, k)
    if strided and any(v.size > 1 for entry in case.cotangents for v in entry):
        yield Probe(STRIDED, case.cotangents)
    uniform, second = case.has_uniform_cotangents, case.broadcast_probe().cotangents
    yield Probe(VARIED if uniform else BROADCAST, second, own_targets=True)
    first = case.cotangents[0]
    if uniform and strided and all(v.size and (v == v.flat[0]).all() for v in first):
        yield Probe(BROADCAST, (tuple(np.broadcast_to(v.flat[0], v.shape) for v in first),))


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
