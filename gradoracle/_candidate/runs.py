"""Run a candidate on a case and on its probes, and keep the results.

This happens before the oracle runs, so its arrays and the autograd graph are never both in memory.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import takewhile
from typing import cast

import numpy as np

from gradoracle._candidate import consistency, plan
from gradoracle._candidate.observe import Observer
from gradoracle._candidate.probes import ZERO, Observed, Probe, Run, dense
from gradoracle._candidate.uses import Use, Way
from gradoracle._core.arrays import Shape
from gradoracle._core.case import Arrays, Case, Part
from gradoracle._core.report import first_line
from gradoracle.adapters._training import same_bits
from gradoracle.adapters.base import Unsupported

_BACKWARD_ONLY = (Way.COTANGENTS, Way.SCALED, Way.INTERLEAVED, Way.ACCUMULATED)


class Runs:
    """All runs of a candidate. A result that equals an earlier one is stored as that object."""

    def __init__(self, case: Case, shapes: Sequence[Shape], candidate: Observer) -> None:
        self.case, self.shapes, self.candidate = case, shapes, candidate
        """`candidate` is None for `recorded` results."""
        self.runs: list[Run] = []
        self.main: Observed = {}
        self.declined: list[Part] = []
        self.notes: list[str] = []
        self.outputs = case.outputs
        """How many floating outputs the candidate has."""
        self._waiting: list[Probe] = []
        self._early: list[Run] = []

    @classmethod
    def recorded(cls, case: Case, shapes: Sequence[Shape], observed: Observed) -> "Runs":
        """The results of one call that has already happened, and that cannot be repeated."""
        runs = cls(case, shapes, cast(Observer, None))
        runs._keep(observed)
        return runs

    def _run_all(self) -> None:
        case, candidate = self.case, self.candidate
        if not self._run_forward():
            return
        depth = self._run_orders("reverse", self._reverse, case.cotangents)
        self._run_orders("forward", candidate.forward, case.tangents)
        if depth:
            self._probe_first_order()
        for probe in plan.higher_orders(case, candidate) if depth > 1 else ():
            for order in range(probe.first, min(depth, len(probe.cotangents)) + 1):
                self._try(replace(probe, cotangents=probe.cotangents[:order]))

    def _run_forward(self) -> bool:
        """Run the forward pass, and return whether the outputs have the right number and shapes."""
        parts = self.case.parts()[: self.case.outputs]
        try:
            values = self.candidate.values()
        except Unsupported as error:
            self._unsupported(parts, str(error))
            return False
        self.outputs = len(values)
        if len(values) > len(parts) and self.candidate.adapter.name == "numpy":
            self.notes.append(
                "each item of a list or tuple that forward returns counts as one output; return "
                "an array as a NumPy array, and not as a list of numbers"
            )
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

    def _reverse(self, cotangents: tuple[Arrays, ...]) -> Observed:
        """Make the plain call. At order 1, probes that need no other forward pass reuse its own."""
        candidate, plain = self.candidate, Probe("", cotangents)
        if len(cotangents) > 1:
            return candidate.reverse(cotangents)
        self._waiting = list(plan.first_order(self.case, candidate))
        results, shared = [], []
        if "shared" in candidate.adapter.usages:
            leading = takewhile(
                lambda p: all(u.way in _BACKWARD_ONLY for u in p.uses), self._waiting
            )
            shared = [probe.using(Use(Way.SHARED)) for probe in leading]
            try:
                results = candidate.together([plain, *shared], watched=True)
                del self._waiting[: len(shared)]
            except Exception:
                shared = []  # Each probe then runs alone, which shows which of them raised.
        first, *others = results or candidate.run(plain, watched=True)
        values = {part: first.pop(part) for part in list(first) if not part.order}
        self._early = [Run(values, plain.using(Use(Way.DIFFERENTIATED))), *map(Run, others, shared)]
        return first

    def _probe_first_order(self) -> None:
        case, candidate = self.case, self.candidate
        while self._early:
            self._keep(*self._early.pop(0)[:2])
        # A kernel that changes its inputs cannot run twice on them, or take one of them twice.
        pure = not any(kind in ("input", "declared") for kind, _ in candidate.written)
        for probe in self._waiting:
            if not (candidate.written and probe.has(Way.BATCHED)):
                self._try(probe if pure else probe.without(Way.CHECKPOINTED))
        if not candidate.built_in:
            self._repeat()
            if plan.is_large(case):
                self.notes.append(
                    "inputs this large are not tried frozen, batched or in every layout; check a "
                    "smaller size too"
                )
        with np.errstate(all="ignore"):
            for group in plan.aliases(case, candidate) if pure else ():
                name = str(Use(Way.ALIASED, positions=group))
                self._add(name, consistency.aliased(case, candidate, self.main, group))
            if case.outputs > 1 and "unused" in candidate.adapter.usages:
                self._add("an unused output", consistency.unused(case, candidate, self.main))

    def _add(self, name: str, runs: Iterable[Run]) -> None:
        try:
            self.runs += runs
        except Exception as error:
            self.notes.append(_refusal(name, error))

    def _repeat(self) -> None:
        """If probes changed the results, repeat the plain call to see whether it does so too."""
        usual = [r for r in self.runs if r.probe and not r.probe.name and r.observed]
        changed = [any(y is not self.main[p] for p, y in r.observed.items()) for r in usual]
        if not any(changed) or (plan.is_large(self.case) and not all(changed[1:])):
            return
        count = len(self.runs)
        self._try(Probe("", self.case.cotangents[:1]).using(Use(Way.REPEATED)))
        start = next(k for k, run in enumerate(self.runs) if run.probe)
        first, repeated = self.main | self.runs[start].observed, self.runs[count:]
        # It is judged before the other probes, whose failures it would explain.
        self.runs[start + 1 :] = repeated + self.runs[start + 1 : count]
        if any(y is not first[p] for run in repeated for p, y in run.observed.items()):
            self.notes.append(
                "the candidate is random or keeps state: two identical calls gave different results"
            )

    def _try(self, probe: Probe) -> None:
        """Run a probe. If the kernel refuses a bundle, keep the runs of what it accepts."""
        try:
            runs = [Run(observed, probe) for observed in self.candidate.run(probe)]
        except Exception as error:
            if probe.name == ZERO:
                raise
            if not probe.name and len(probe.uses) == 1:
                self.notes.append(_refusal(probe.title, error))
                return
            runs = list(self.apart(probe, self.notes, plain=bool(probe.name)))
        for run in runs:
            self._keep(run.observed, run.probe)

    def apart(self, probe: Probe, notes: list[str], plain: bool = True) -> Iterator[Run]:
        """Run a probe with none of its uses, and then with each alone. Refusals go to `notes`."""
        bare = replace(probe, uses=())
        for single in [bare] * plain + [bare.using(use) for use in probe.uses]:
            try:
                results = self.candidate.run(single)
            except Exception as error:
                notes.append(_refusal(single.title, error))
                if single is not bare or not probe.name:
                    continue
                # A kernel may reject a broadcast's strides, so give it the same values, contiguous.
                bare = replace(bare, cotangents=tuple(dense(bare.cotangents)))
                yield from (Run(observed, bare) for observed in self.candidate.run(bare))
                if probe.uses:
                    yield from self.apart(replace(bare, uses=probe.uses), notes, plain=False)
                return
            yield from (Run(observed, single) for observed in results)

    def _unsupported(self, parts: list[Part], reason: str) -> None:
        self.declined += parts
        self.notes.append(reason)

    def _keep(self, observed: Observed, probe: Probe | None = None) -> bool:
        """Record a run, and return whether the runs that depend on its shapes can follow."""
        kept = {part: self._stored(part, got, probe) for part, got in observed.items()}
        self.runs.append(Run(kept, probe))
        if probe:
            return True
        self.main.update(kept)
        return all(got is None or got.shape == self._shape(part) for part, got in kept.items())

    def _stored(self, part: Part, got: np.ndarray | None, probe: Probe | None) -> np.ndarray | None:
        """Return None for a correct zero, an earlier result for its equal, or else `got`."""
        if got is None or not probe:
            return got
        if probe.zeroes(part):
            return None if got.shape == self._shape(part) and _is_zero(got) else got
        for run in self.runs:
            if (seen := run.observed.get(part)) is not None and same_bits(got, seen):
                return seen
        return got

    def _shape(self, part: Part) -> Shape:
        if part.output is None:
            return self.case.inputs[part.wrt or 0].shape
        return self.shapes[part.output]


def _is_zero(array: np.ndarray) -> bool:
    if array.itemsize == 2:  # Arithmetic on 16-bit floats is slow, so look at the bits.
        return not np.bitwise_or.reduce(array.view(np.uint16), None) & 0x7FFF
    return not (array != 0).any()


def _refusal(name: str, error: Exception) -> str:
    return f"under {name} the candidate raised {type(error).__name__}: {first_line(error)}"


def run_candidate(case: Case, shapes: Sequence[Shape], candidate: Observer) -> Runs:
    """Run every order and probe. `shapes` are those of the operator's floating outputs."""
    runs = Runs(case, shapes, candidate)
    runs._run_all()
    return runs
