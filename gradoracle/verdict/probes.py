"""The runs of a candidate that random cotangents alone would miss, each with its targets."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from gradoracle._case import Arrays, Case, Part
from gradoracle._expected import Answers, Expected, Target

Observed = dict[Part, np.ndarray | None]
"""What a framework gave for some parts. None is an absent gradient, which is judged as zero."""

ZERO, STRIDED, BROADCAST = "a zero cotangent", "strided cotangents", "a broadcast cotangent"
VARIED = "cotangents that are not all alike"


class Candidate(Protocol):
    """What the judge needs of the code under test."""

    strided: bool

    def values(self) -> list[np.ndarray]: ...
    def reverse(self, cotangents: Sequence[Arrays]) -> Observed: ...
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

    def expected(self, case: Case, answers: Answers) -> Expected:
        """The targets under these cotangents."""
        if self.own_targets:
            assert answers.broadcast
            return answers.broadcast
        if self.zeroed is None:
            return answers.main
        # Every part is linear in each of its cotangents, so the oracle need not run again.
        targets = {
            part: target
            if part.kind == "cotangent" and self.zeroed == 0
            else _zero(case, part, target)
            for part, target in answers.main.targets.items()
            if part.mode == "reverse" and part.order >= self.first
        }
        return Expected(targets)


def probes(case: Case, strided: bool) -> Iterator[Probe]:
    """The probes of a case. With `strided`, the framework has layouts to probe."""
    if not case.cotangents:
        return
    for k, entry in enumerate(case.cotangents):
        zeros = tuple(np.zeros(v.shape, v.dtype) for v in entry)
        yield Probe(ZERO, (*case.cotangents[:k], zeros, *case.cotangents[k + 1 :]), k + 1, k)
    if strided and any(v.size > 1 for entry in case.cotangents for v in entry):
        yield Probe(STRIDED, tuple(tuple(map(_scattered, entry)) for entry in case.cotangents))
    uniform = case.has_uniform_cotangents()
    yield Probe(
        VARIED if uniform else BROADCAST, case.broadcast_probe().cotangents, own_targets=True
    )
    heads = case.cotangents[0]
    if uniform and strided and all(v.size and (v == v.flat[0]).all() for v in heads):
        yield Probe(BROADCAST, (tuple(np.broadcast_to(v.flat[0], v.shape) for v in heads),))


def _scattered(v: np.ndarray) -> np.ndarray:
    """The same elements, column-major and with a gap after each."""
    if v.size < 2:
        return v
    spaced = np.zeros((2, *v.shape), v.dtype, order="F")[0]
    spaced[...] = v
    return spaced


def _zero(case: Case, part: Part, target: Target) -> Target:
    shape, excused = target.value.shape, target.excused
    if target.unchecked is not None:
        singular = ~np.isfinite(target.value) | ~np.isfinite(target.sigma)
        if target.exempt is not None:
            singular = singular | target.exempt
        if case.strict and target.exempt is not None:
            singular = singular & ~(target.exempt & ~np.isfinite(target.value))
        excused = singular if excused is None else excused | singular
    value = np.broadcast_to(np.zeros((), target.value.dtype), shape)
    return Target(value, np.broadcast_to(case.format_of(part).floor, shape), excused=excused)
