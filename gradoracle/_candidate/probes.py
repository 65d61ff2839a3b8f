"""The runs of a candidate that random cotangents alone would miss, each with its targets."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from gradoracle._core.answers import Answers, Expected, Target
from gradoracle._core.case import Arrays, Case, Part

Observed = dict[Part, np.ndarray | None]
"""What a framework gave for some parts. None is an absent gradient, which is judged as zero."""

ZERO, STRIDED, BROADCAST = "a zero cotangent", "strided cotangents", "a broadcast cotangent"
VARIED = "cotangents that are not all alike"


class Candidate(Protocol):
    """What the judge needs of the code under test."""

    strided: bool

    def values(self) -> list[np.ndarray]: ...
    def reverse(self, cotangents: Sequence[Arrays], scattered: bool = False) -> Observed: ...
    def forward(self, tangents: Sequence[Arrays]) -> Observed: ...


@dataclass(frozen=True, eq=False)
class Probe:
    """Cotangents for one more run in reverse mode."""

    name: str
    cotangents: tuple[Arrays, ...]
    first: int = 1
    """The lowest order that it can tell anything new about."""
    zeroed: int | None = None
    """Which entry of the cotangents is all zeros."""
    own_targets: bool = False
    """Whether the oracle has answered for these cotangents too."""
    scattered: bool = False
    """Whether the candidate gets them column-major, with a gap after each element."""

    def zeroes(self, part: Part) -> bool:
        """Whether a part must be 0. It is linear in each cotangent but its own."""
        return self.zeroed is not None and not (part.kind == "cotangent" and self.zeroed == 0)

    def expected(self, answers: Answers) -> Expected:
        """The oracle's answers under these cotangents, or under those before any was zeroed."""
        if self.own_targets:
            assert answers.broadcast
            return answers.broadcast
        return answers.main

    def target(self, case: Case, answers: Answers, part: Part) -> Target:
        """What a part should be under these cotangents."""
        target = self.expected(answers).targets[part]
        return _zero(case, part, target) if self.zeroes(part) else target


def probes(case: Case, strided: bool) -> Iterator[Probe]:
    """The probes of a case. With `strided`, the framework has layouts to probe."""
    if not case.cotangents:
        return
    for k, entry in enumerate(case.cotangents):
        zeros = tuple(np.zeros(v.shape, v.dtype) for v in entry)
        yield Probe(ZERO, (*case.cotangents[:k], zeros, *case.cotangents[k + 1 :]), k + 1, k)
    if strided and any(v.size > 1 for entry in case.cotangents for v in entry):
        yield Probe(STRIDED, case.cotangents, scattered=True)
    uniform = case.has_uniform_cotangents
    yield Probe(
        VARIED if uniform else BROADCAST, case.broadcast_probe().cotangents, own_targets=True
    )
    heads = case.cotangents[0]
    if uniform and strided and all(v.size and (v == v.flat[0]).all() for v in heads):
        yield Probe(BROADCAST, (tuple(np.broadcast_to(v.flat[0], v.shape) for v in heads),))


def dense(cotangents: Sequence[Arrays]) -> list[Arrays]:
    """The same numbers, row-major."""
    return [tuple(np.array(v, order="C") for v in entry) for entry in cotangents]


def _zero(case: Case, part: Part, target: Target) -> Target:
    shape, may_be_nonfinite = target.value.shape, target.may_be_nonfinite
    if target.unchecked is not None:
        singular = ~np.isfinite(target.value) | ~np.isfinite(target.sigma)
        if target.no_reference is not None:
            singular = singular | target.no_reference
        if case.strict and target.no_reference is not None:
            singular = singular & ~(target.no_reference & ~np.isfinite(target.value))
        may_be_nonfinite = singular if may_be_nonfinite is None else may_be_nonfinite | singular
    value = np.broadcast_to(np.zeros((), target.value.dtype), shape)
    return Target(
        value, np.broadcast_to(case.format_of(part).floor, shape), may_be_nonfinite=may_be_nonfinite
    )
