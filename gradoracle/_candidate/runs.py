"""Run a candidate on a case and on its probes, and keep what it gave.

This comes before the oracle's answers, so that they and a framework's graph never share memory.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from gradoracle._candidate.probes import ZERO, Candidate, Observed, Probe, dense, probes
from gradoracle._core.case import Arrays, Case, Part
from gradoracle.adapters.base import Unsupported

Shape = tuple[int, ...]


class Run(NamedTuple):
    """What the candidate gave for one order."""

    observed: Observed
    probe: Probe | None = None


class Runs:
    """All runs of a candidate. An array that repeats the main run's is that same object."""

    def __init__(self, case: Case, shapes: Sequence[Shape], candidate: Candidate) -> None:
        self.case, self.shapes, self.candidate = case, shapes, candidate
        self.runs: list[Run] = []
        self.main: Observed = {}
        self.declined: list[Part] = []
        self.notes: list[str] = []
        self.outputs = case.outputs
        """How many floating outputs the candidate has."""

    def _run_all(self) -> None:
        case, candidate = self.case, self.candidate
        if self._values():
            depth = self._climb("reverse", candidate.reverse, case.cotangents)
            self._climb("forward", candidate.forward, case.tangents)
            for probe in probes(case, candidate.strided):
                self._probe(probe, depth)

    def _values(self) -> bool:
        """Run order 0, and say whether its shapes let us go on."""
        parts = self.case.parts()[: self.case.outputs]
        try:
            values = self.candidate.values()
        except Unsupported as error:
            self._decline(parts, str(error))
            return False
        self.outputs = len(values)
        return len(values) == len(parts) and self._keep(dict(zip(parts, values)))

    def _climb(self, mode: str, derive: Callable[..., Observed], vectors: Sequence[Arrays]) -> int:
        """Run one order after another, and return how many can be judged."""
        for order in range(1, len(vectors) + 1):
            try:
                if not self._keep(derive(vectors[:order])):
                    return order - 1
            except Unsupported as error:
                parts = [p for p in self.case.parts() if p.mode == mode and p.order >= order]
                self._decline(parts, f"order {order} in {mode} mode is unsupported: {error}")
                return order - 1
        return len(vectors)

    def _probe(self, probe: Probe, depth: int) -> None:
        for order in range(probe.first, min(depth, len(probe.cotangents)) + 1):
            cotangents = probe.cotangents[:order]
            try:
                self._keep(self.candidate.reverse(cotangents, scattered=probe.scattered), probe)
            except Exception as error:
                if probe.name == ZERO:
                    raise
                # A kernel may refuse a probe's strides. It must still get the same numbers right.
                self._keep(self.candidate.reverse(dense(cotangents)), probe)
                reason = str(error).strip().partition("\n")[0]
                self.notes.append(
                    f"under {probe.name} the candidate raised {type(error).__name__}: {reason}"
                )
                return

    def _decline(self, parts: list[Part], reason: str) -> None:
        self.declined += parts
        self.notes.append(reason)

    def _keep(self, observed: Observed, probe: Probe | None = None) -> bool:
        """Record a run, and say whether its shapes were right."""
        kept = {part: self._own(part, got, probe) for part, got in observed.items()}
        self.runs.append(Run(kept, probe))
        if not probe:
            self.main.update(kept)
        return all(got is None or got.shape == self._shape(part) for part, got in kept.items())

    def _own(self, part: Part, got: np.ndarray | None, probe: Probe | None) -> np.ndarray | None:
        if got is None:
            return None
        if probe and probe.zeroes(part):
            if got.shape == self._shape(part) and not (got != 0).any():
                return None
        elif probe and not probe.own_targets:
            seen = self.main[part]
            if seen is not None and got.shape == seen.shape and (got == seen).all():
                return seen
        return np.array(got, order="C")  # A kernel may write its next result into the same buffer.

    def _shape(self, part: Part) -> Shape:
        if part.output is None:
            return self.case.inputs[part.wrt or 0].shape
        return self.shapes[part.output]


def run_candidate(case: Case, shapes: Sequence[Shape], candidate: Candidate) -> Runs:
    """Run every order and probe. `shapes` are those of the operator's floating outputs."""
    runs = Runs(case, shapes, candidate)
    runs._run_all()
    return runs
