"""Run a candidate on a case and on its probes, and keep the results.

This happens before the oracle runs, so its arrays and the autograd graph are never both in memory.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from gradoracle._candidate.probes import STRIDED, ZERO, Candidate, Observed, Probe, dense, probes
from gradoracle._core.arrays import Shape
from gradoracle._core.case import Arrays, Case, Part
from gradoracle.adapters.base import Unsupported


class Run(NamedTuple):
    """The candidate's results for one order. `probe` is None in the main run."""

    observed: Observed
    probe: Probe | None = None


class Runs:
    """All runs of a candidate. A probe result equal to the main run's is stored as that object."""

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
        if self._run_forward():
            depth = self._run_orders("reverse", candidate.reverse, case.cotangents)
            self._run_orders("forward", candidate.forward, case.tangents)
            for probe in probes(case, candidate.strided):
                self._run_probe(probe, depth)

    def _run_forward(self) -> bool:
        """Run the forward pass, and return whether the outputs have the right number and shapes."""
        parts = self.case.parts()[: self.case.outputs]
        try:
            values = self.candidate.values()
        except Unsupported as error:
            self._unsupported(parts, str(error))
            return False
        self.outputs = len(values)
        return len(values) == len(parts) and self._keep(dict(zip(parts, values)))

    def _run_orders(
        self, mode: str, derive: Callable[..., Observed], vectors: Sequence[Arrays]
    ) -> int:
        """Run each order in turn, and return how many were supported and had the right shapes."""
        for order in range(1, len(vectors) + 1):
            try:
                if not self._keep(derive(vectors[:order])):
                    return order - 1
            except Unsupported as error:
                parts = [p for p in self.case.parts() if p.mode == mode and p.order >= order]
                self._unsupported(parts, f"order {order} in {mode} mode is unsupported: {error}")
                return order - 1
        return len(vectors)

    def _run_probe(self, probe: Probe, depth: int) -> None:
        for order in range(probe.first, min(depth, len(probe.cotangents)) + 1):
            cotangents = probe.cotangents[:order]
            try:
                self._keep(self.candidate.reverse(cotangents, strided=probe.name == STRIDED), probe)
            except Exception as error:
                if probe.name == ZERO:
                    raise
                # A kernel may reject the strides, so retry with the same values, contiguous.
                self._keep(self.candidate.reverse(dense(cotangents)), probe)
                reason = str(error).strip().partition("\n")[0]
                self.notes.append(
                    f"under {probe.name} the candidate raised {type(error).__name__}: {reason}"
                )
                return

    def _unsupported(self, parts: list[Part], reason: str) -> None:
        self.declined += parts
        self.notes.append(reason)

    def _keep(self, observed: Observed, probe: Probe | None = None) -> bool:
        """Record a run, and return whether its shapes were right."""
        kept = {part: self._stored(part, got, probe) for part, got in observed.items()}
        self.runs.append(Run(kept, probe))
        if not probe:
            self.main.update(kept)
        return all(got is None or got.shape == self._shape(part) for part, got in kept.items())

    def _stored(self, part: Part, got: np.ndarray | None, probe: Probe | None) -> np.ndarray | None:
        """Copy a result, unless it is a correct zero (None) or equals the main run's."""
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
