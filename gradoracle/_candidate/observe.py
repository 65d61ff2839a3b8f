"""Run a candidate on a case and on its probes, and keep the results.

This happens before the oracle runs, so its arrays and the autograd graph are never both in memory.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from gradoracle._candidate import consistency, masks, plan
from gradoracle._candidate.candidate import Candidate
from gradoracle._candidate.probes import Observed, Probe
from gradoracle._candidate.results import Result, Results, Slack
from gradoracle._candidate.slack import scale_may_explain, slack
from gradoracle._candidate.uses import Use, Way
from gradoracle._core import bits
from gradoracle._core.arrays import Array, Shape
from gradoracle._core.case import Arrays, Case, Part
from gradoracle._core.report import Cause, Finding, first_line
from gradoracle.adapters._refusals import DERIVATIVE, FORWARD, stage, stage_of
from gradoracle.adapters.base import Unsupported

_WRITTEN = {
    "input": "input {}",
    "cotangent": "the cotangent of output {}",
    "saved": "what it saved",
}
_OPTIONAL = (Way.BATCHED, Way.MIXED)
"""Ways that a kernel need not support, unless the caller asks for them."""
_ARGUMENTS = (Way.INPUTS, Way.FROZEN, Way.ALIASED, Way.CHECKPOINTED)
"""Ways that the forward pass can see, and so may refuse."""
_RESTRICTIONS = (Way.INPUTS, Way.COTANGENTS, Way.SCALED)
"""Ways that the backward pass may refuse too, as one does that asserts contiguous tensors."""


def observe(case: Case, shapes: Sequence[Shape], candidate: Candidate) -> Results:
    """Run every order and probe. `shapes` are those of the operator's floating outputs."""
    narrowings = partial(candidate.adapter.narrowings, candidate.job)
    observer = _Observer(Results(case, shapes, candidate.adapter.name, narrowings), candidate)
    if observer.run_values():
        with stage(DERIVATIVE):
            observer.run_orders("reverse", observer.reverse, case.cotangents)
            observer.run_orders("forward", observer.forward, case.tangents)
    return observer.results


class _Observer:
    """Makes the calls of one check, in order, and fills in its results."""

    def __init__(self, results: Results, candidate: Candidate) -> None:
        self.results, self.candidate, self.case = results, candidate, results.case
        self.shares = "shared" in candidate.adapter.served and not self.case.in_place
        """Whether one forward pass may serve several backward passes."""

    def run_values(self) -> bool:
        """Run the forward pass, and return whether the outputs have the right number and shapes."""
        parts, results = self.case.parts()[: self.case.outputs], self.results
        try:
            with stage(FORWARD):
                values = self.candidate.values()
        except Unsupported as error:
            results.decline(parts, str(error))
            return False
        if len(values) == len(parts):
            return self.keep_plain(dict(zip(parts, values)))
        detail = f"the number of floating outputs is {len(values)}, expected {len(parts)}"
        if len(values) > len(parts) and results.framework == "numpy":
            detail += "; return an array as a NumPy array, and not as a list of numbers"
        counts = {"got": len(values), "expected": len(parts)}
        results.faults.append(Finding._wrong(parts[0], Cause.SHAPE, detail, **counts))
        return False

    def run_orders(self, mode: str, derive: Callable[..., bool], vectors: Sequence[Arrays]) -> None:
        """Run each order in turn, until one is unsupported or has a wrong shape."""
        for order in range(1, len(vectors) + 1):
            try:
                if not derive(vectors[:order]):
                    return
            except Unsupported as error:
                parts = [p for p in self.case.parts() if p.mode == mode and p.order >= order]
                self.results.decline(parts, f"order {order} in {mode} mode is unsupported: {error}")
                return

    def forward(self, tangents: tuple[Arrays, ...]) -> bool:
        """Make the plain calls of one order in forward mode, and run its probes."""
        if not self.keep_plain(self.candidate.forward(tangents)):
            return False
        for probe in plan.forward_mode(self.case, self.candidate) if len(tangents) == 1 else ():
            self.attempt(probe, self.results.main)
        return True

    def reverse(self, cotangents: tuple[Arrays, ...]) -> bool:
        """Make the plain call of one order in reverse mode, and run its probes."""
        candidate, plain, order = self.candidate, Probe(cotangents), len(cotangents)
        early = [self.sharing(probe) for probe in plan.backward_only(self.case, candidate, order)]
        try:
            first, *others = candidate.together([plain, *early], watched=True)
        except Exception:
            others = []
        if not others:  # Each probe then runs alone, which shows which of them raised.
            (first,), self.shares = candidate.together([plain], watched=True), False
        values = {part: first.pop(part) for part in list(first) if part.order < order}
        if not self.keep_plain(first):
            return False
        self.report_writes(order)
        self.keep(plain.using(Use(Way.DIFFERENTIATED)), values)
        for probe in early:
            if others:
                self.keep(probe, others.pop(0))
            else:
                self.attempt(probe)
        for probe in plan.whole_calls(self.case, candidate, order):
            self.attempt(probe)
        self.compare_twins(order)
        if order == 1 and plan.may_mask(self.case, candidate):
            self.mask(plain.using(Use(Way.MASKED)))
        return True

    def sharing(self, probe: Probe) -> Probe:
        return probe.using(Use(Way.SHARED)) if self.shares and not probe.has(Way.HELD) else probe

    def compare_twins(self, order: int) -> None:
        """Run the probes that must give what another call of the candidate does."""
        case, candidate = self.case, self.candidate
        for probe, twin, frozen in plan.unused(case, candidate, order):
            try:
                got, expected = candidate.together([probe, self.sharing(twin)])
            except Exception as error:
                self.raised(probe, error)
                continue
            self.keep(probe, got, expected)
            if frozen:
                self.attempt(frozen, expected)
        for probe, copies in plan.aliases(case, candidate) if order == 1 else ():
            try:
                expected = candidate.run(copies) if copies else self.results.main
            except Exception:  # Equal inputs may be outside the kernel's domain.
                continue
            self.attempt(probe, expected)

    def mask(self, probe: Probe) -> None:
        """Run a backward pass for each of two parts of the cotangents, and keep the sums."""
        inside, outside = (replace(probe, cotangents=(v,)) for v in masks.split(*probe.cotangents))
        try:
            gradients = self.candidate.together([inside, self.sharing(outside)])
        except Exception as error:
            return self.raised(probe, error)
        with np.errstate(all="ignore"):
            sums = masks.joined(self.case, self.results.main, *gradients)
        for part, got in sums.items():
            if self.known(probe, part, got)[0]:
                self.results.add(Result(part, got, probe, slack=slack(self.results, probe, part)))

    def report_writes(self, order: int) -> None:
        """Fail a kernel that writes into memory unknown to its framework, unless it may."""
        written = dict.fromkeys(map(tuple, self.candidate.written))
        what = " and ".join(_WRITTEN[kind].format(k) for kind, k in written if kind in _WRITTEN)
        if what and not self.case.in_place:
            part = Part(order, "reverse", "input", self.case.wrt[0])
            detail = f"it overwrites {what} without telling its framework; write to new memory"
            self.results.faults.append(Finding._wrong(part, Cause.IN_PLACE, detail))

    def attempt(self, probe: Probe, twin: Observed | None = None, *, alone: bool = False) -> None:
        """Run a probe. If a bundle of uses raises, run each `alone`."""
        try:
            observed = self.candidate.run(probe)
        except Exception as error:
            if alone or len(probe.apart()) <= 1:
                return self.raised(probe, error)
        else:
            return self.keep(probe, observed, twin)
        for single in probe.apart():
            self.attempt(single, twin, alone=True)

    def raised(self, probe: Probe, error: Exception) -> None:
        """Decide what an exception under one use means. It is a fault, unless it is a refusal."""
        use = probe.uses[0] if probe.uses else Use(Way.REPEATED)
        part = next(p for p in self.case.parts() if p[:2] == (len(probe.cotangents), probe.mode))
        raised = f"the candidate raised {type(error).__name__}: {first_line(error)}"
        is_declined = isinstance(error, Unsupported)
        is_refused = use.way in _ARGUMENTS and stage_of(error) == FORWARD
        if use.asked or (is_declined and use.way in (Way.UNUSED, Way.UNDEFINED)):
            self.results.decline([part], f"{probe.title} could not be checked: {raised}")
        elif is_declined or is_refused or use.way in _OPTIONAL:
            return
        elif use.way not in _RESTRICTIONS:
            cause = use.way.cause if probe.uses else Cause.UNKNOWN
            self.results.faults.append(Finding._wrong(part, cause, raised, probe=probe.title))
        elif not self.results.notes:  # One is enough, since they usually have one cause.
            self.results.notes.append(
                f"the backward pass should accept {use}, which training may give it, but {raised}"
            )

    def keep_plain(self, observed: Observed) -> bool:
        """Record a plain call's results, and return whether all have the right shapes."""
        shaped = [self.results.add(Result(part, y, run=observed)) for part, y in observed.items()]
        return all(shaped)

    def keep(self, probe: Probe, observed: Observed, twin: Observed | None = None) -> None:
        """Record those of a probe's results that are new."""
        if twin is not None:
            with np.errstate(all="ignore"):
                for result in consistency.against(self.results, probe, observed, twin):
                    self.results.add(result)
            return
        new = []
        for part, got in observed.items():
            is_new, observed[part] = self.known(probe, part, got)
            new += [part] if is_new else []
        if new and scale_may_explain(self.results, self.candidate, probe, observed):
            self.attempt(probe.without(Way.SCALED).without(Way.SHARED))
            if probe.scale > 1:
                return
        for part in new:
            wider = slack(self.results, probe, part)
            self.results.add(Result(part, observed[part], probe, observed, wider))

    def known(self, probe: Probe, part: Part, got: Array | None) -> tuple[bool, Array | None]:
        """Whether a probe's result must be judged, and an earlier array with its bits or itself."""
        if probe.zeroes(part):
            if got is None:
                return False, got
            return got.shape != self.results.shape(part) or not bits.extent(got).is_zero, got
        second_set, same_bits = probe.is_second_set(part), got
        for seen in self.results.arrays:
            if seen.part != part or seen.is_second_set != second_set or seen.targets:
                continue
            if (seen.got is None) != (got is None) or (seen.probe and seen.probe.zeroes(part)):
                continue
            if got is None or bits.identical(got, seen.got):
                if seen.slack == Slack() or seen.slack == slack(self.results, probe, part):
                    return False, seen.got
                same_bits = seen.got
        return True, same_bits
