"""Run a candidate on a case and on its probes, and keep the results.

This happens before the oracle runs, so its arrays and the autograd graph are never both in memory.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import takewhile

import numpy as np

from gradoracle._candidate import consistency, plan
from gradoracle._candidate.candidate import Candidate
from gradoracle._candidate.probes import ZERO, Observed, Probe, dense
from gradoracle._candidate.results import Fault, Result, Results, Slack
from gradoracle._candidate.slack import scale_may_explain, slack
from gradoracle._candidate.uses import Use, Way
from gradoracle._core import bits
from gradoracle._core.arrays import Array, Shape
from gradoracle._core.case import Arrays, Case, Part
from gradoracle._core.report import Cause, first_line
from gradoracle.adapters.base import Unsupported

OVERWRITES = "the candidate overwrites {} without telling its framework"
_BACKWARD_ONLY = (Way.COTANGENTS, Way.SCALED, Way.INTERLEAVED, Way.ACCUMULATED)
_WRITTEN = {
    "input": "input {}",
    "cotangent": "the cotangent of output {}",
    "saved": "what it saved",
}


def observe(case: Case, shapes: Sequence[Shape], candidate: Candidate) -> Results:
    """Run every order and probe. `shapes` are those of the operator's floating outputs."""
    narrowings = partial(candidate.adapter.narrowings, candidate.job)
    results = Results(case, shapes, candidate.adapter.name, narrowings)
    _Observer(results, candidate).run_all()
    return results


def apart(
    candidate: Candidate, probe: Probe, notes: list[str], *, bare_too: bool = True
) -> Iterator[tuple[Probe, Observed]]:
    """Run a probe with none of its uses, and then with each alone. Refusals go to `notes`."""
    bare = replace(probe, uses=())
    for single in [*([bare] if bare_too else []), *map(bare.using, probe.uses)]:
        try:
            found = candidate.run(single)
        except Exception as error:
            notes.append(_refusal(single.title, error))
            if single is not bare or not probe.name:
                continue
            # A kernel may reject a broadcast's strides, so give it the same values, contiguous.
            bare = replace(bare, cotangents=tuple(dense(bare.cotangents, candidate.case.device)))
            yield from ((bare, observed) for observed in candidate.run(bare))
            yield from apart(candidate, replace(bare, uses=probe.uses), notes, bare_too=False)
            return
        yield from ((single, observed) for observed in found)


def _refusal(name: str, error: Exception) -> str:
    return f"under {name} the candidate raised {type(error).__name__}: {first_line(error)}"


class _Observer:
    """Makes the calls of one check, in order, and fills in its results."""

    def __init__(self, results: Results, candidate: Candidate) -> None:
        self.results, self.candidate, self.case = results, candidate, results.case
        self.waiting: list[Probe] = []
        """The probes of order 1 that are still to run."""
        self.early: list[tuple[Probe, Observed]] = []
        """The results of the probes that ran on the plain call's graph."""
        self.varies, self.is_repeated = False, False
        """Whether a probe with the case's own cotangents has given other bits than the plain call,
        and whether one with its own forward pass has given the same."""

    def run_all(self) -> None:
        case, candidate = self.case, self.candidate
        if not self.run_forward():
            return
        depth = self.run_orders("reverse", self.reverse, case.cotangents)
        self.run_orders("forward", candidate.forward, case.tangents)
        if depth:
            self.probe_first_order()
        for probe in plan.higher_orders(case, candidate) if depth > 1 else ():
            for order in range(probe.first, min(depth, len(probe.cotangents)) + 1):
                self.try_probe(replace(probe, cotangents=probe.cotangents[:order]))

    def run_forward(self) -> bool:
        """Run the forward pass, and return whether the outputs have the right number and shapes."""
        parts, results = self.case.parts()[: self.case.outputs], self.results
        try:
            values = self.candidate.values()
        except Unsupported as error:
            self.unsupported(parts, str(error))
            return False
        results.notes += _dtype_notes(self.candidate)
        if len(values) == len(parts):
            return self.keep(None, dict(zip(parts, values)))
        detail = f"got a number of floating outputs of {len(values)}, expected {len(parts)}"
        results.faults.append(Fault(parts[0], Cause.SHAPE, detail, None, len(values), len(parts)))
        if len(values) > len(parts) and results.framework == "numpy":
            results.notes.append(
                "each item of a list or tuple that forward returns counts as one output; return "
                "an array as a NumPy array, and not as a list of numbers"
            )
        return False

    def run_orders(
        self, mode: str, derive: Callable[..., Observed], vectors: Sequence[Arrays]
    ) -> int:
        """Run each order in turn, and return how many were supported and had the right shapes."""
        for order in range(1, len(vectors) + 1):
            try:
                if not self.keep(None, derive(vectors[:order])):
                    return order - 1
            except Unsupported as error:
                parts = [p for p in self.case.parts() if p.mode == mode and p.order >= order]
                self.unsupported(parts, f"order {order} in {mode} mode is unsupported: {error}")
                return order - 1
        return len(vectors)

    def unsupported(self, parts: list[Part], reason: str) -> None:
        self.results.declined += parts
        self.results.notes.append(reason)

    def reverse(self, cotangents: tuple[Arrays, ...]) -> Observed:
        """Make the plain call. At order 1, probes that need no other forward pass reuse its own."""
        candidate, plain = self.candidate, Probe("", cotangents)
        if len(cotangents) > 1:
            return candidate.reverse(cotangents)
        self.waiting = list(plan.first_order(self.case, candidate))
        found, shared = [], []
        if "shared" in candidate.adapter.usages and not self.case.in_place:
            leading = takewhile(
                lambda p: all(u.way in _BACKWARD_ONLY for u in p.uses), self.waiting
            )
            shared = [probe.using(Use(Way.SHARED)) for probe in leading]
            try:
                found = candidate.together([plain, *shared], watched=True)
                del self.waiting[: len(shared)]
            except Exception:
                shared = []  # Each probe then runs alone, which shows which of them raised.
        first, *others = found or candidate.run(plain, watched=True)
        values = {part: first.pop(part) for part in list(first) if not part.order}
        self.early = [(plain.using(Use(Way.DIFFERENTIATED)), values), *zip(shared, others)]
        return first

    def probe_first_order(self) -> None:
        case, candidate = self.case, self.candidate
        self.report_writes()
        self.keep(*self.early.pop(0))
        start = len(self.results.arrays)
        while self.early:
            self.keep(*self.early.pop(0))
        # A kernel that changes its inputs cannot run twice on them, or take one of them twice.
        pure = not any(kind in ("input", "declared") for kind, _ in candidate.written)
        for probe in self.waiting:
            if not (candidate.written and probe.has(Way.BATCHED)):
                self.try_probe(probe if pure else probe.without(Way.CHECKPOINTED))
        self.waiting = []
        if self.varies and not self.is_repeated and not candidate.built_in:
            self.repeat(start)
        with np.errstate(all="ignore"):
            for group in plan.aliases(case, candidate) if pure else ():
                name = str(Use(Way.ALIASED, positions=group))
                self.add(name, consistency.aliased(case, candidate, self.results.main, group))
            if case.outputs > 1 and "unused" in candidate.adapter.usages:
                self.add("an unused output", consistency.unused(case, candidate, self.results.main))

    def report_writes(self) -> None:
        """Fail a kernel that writes into memory unknown to its framework, unless it may."""
        written = dict.fromkeys(map(tuple, self.candidate.written))
        what = " and ".join(_WRITTEN[kind].format(k) for kind, k in written if kind in _WRITTEN)
        if what and self.case.in_place:
            self.results.notes.append(
                f"{OVERWRITES.format(what)}; in_place=False makes that a failure"
            )
        elif what:
            detail = f"{OVERWRITES.format(what)}; pass in_place=True if that is meant"
            part = Part(1, "reverse", "input", self.case.wrt[0])
            self.results.faults.append(Fault(part, Cause.IN_PLACE, detail))

    def add(self, name: str, results: Iterable[Result]) -> None:
        try:
            for result in results:
                self.results.add(result)
        except Exception as error:
            self.results.notes.append(_refusal(name, error))

    def repeat(self, start: int) -> None:
        """Repeat the plain call. Its results go before the probes', which it may explain."""
        arrays, probe = (
            self.results.arrays,
            Probe("", self.case.cotangents[:1], uses=(Use(Way.REPEATED),)),
        )
        later = arrays[start:]
        del arrays[start:]
        self.try_probe(probe)
        if len(arrays) > start:
            self.results.notes.append(
                "the candidate is random or keeps state: two identical calls gave different results"
            )
        arrays += later

    def try_probe(self, probe: Probe) -> None:
        """Run a probe. If the kernel refuses a bundle, keep the runs of what it accepts."""
        notes = self.results.notes
        try:
            runs = [(probe, observed) for observed in self.candidate.run(probe)]
        except Exception as error:
            if probe.name == ZERO:
                raise
            if not probe.name and len(probe.uses) == 1:
                notes.append(_refusal(probe.title, error))
                return
            runs = list(apart(self.candidate, probe, notes, bare_too=bool(probe.name)))
        while runs:
            self.keep(*runs.pop(0))

    def keep(self, probe: Probe | None, observed: Observed) -> bool:
        """Record a call's new results, and return whether all have the right shapes."""
        if probe is None:
            shaped = [self.results.add(Result(p, y, run=observed)) for p, y in observed.items()]
            return all(shaped)
        new = []
        for part, got in observed.items():
            is_new, observed[part] = self.known(probe, part, got)
            new += [part] if is_new else []
        if new and scale_may_explain(self.results, self.candidate, probe, observed):
            self.try_probe(probe.without(Way.SCALED).without(Way.SHARED))
            if any(use.way is Way.SCALED and int(use.how) > 0 for use in probe.uses):
                return True
        if not probe.name:
            self.varies |= bool(new)
            is_fresh = not (probe.has(Way.SHARED) or probe.has(Way.DIFFERENTIATED))
            gradients = [p for p in self.results.main if p[:2] == (1, "reverse")]
            same = all(observed.get(p, ...) is self.results.main[p] for p in gradients)
            self.is_repeated |= is_fresh and same and not new
        for part in new:
            wider = slack(self.results, probe, part)
            self.results.add(Result(part, observed[part], probe, observed, wider))
        return True

    def known(self, probe: Probe, part: Part, got: Array | None) -> tuple[bool, Array | None]:
        """Whether a probe's result must be judged, and an earlier array with its bits or itself."""
        if probe.zeroes(part):
            right = got is None or (
                got.shape == self.results.shape(part) and bits.extent(got).is_zero
            )
            return not right, got
        second_set, found = probe.own_targets and part.order > 0, got
        for seen in self.results.arrays:
            if seen.part != part or seen.is_second_set != second_set or seen.targets:
                continue
            if (seen.got is None) != (got is None) or (seen.probe and seen.probe.zeroes(part)):
                continue
            if got is None or bits.identical(got, seen.got):
                if seen.slack == Slack() or seen.slack == slack(self.results, probe, part):
                    return False, seen.got
                found = seen.got
        return True, found


def _dtype_notes(candidate: Candidate) -> list[str]:
    """Note each output whose dtype is not that of an input, nor its real or complex partner."""
    partners = {"complex64": "float32", "complex128": "float64"}
    given = sorted({x.dtype for x in candidate.job.inputs if x.floating})
    usual = {partners.get(name, name) for name in given}
    usual |= {"float32"} if {"bfloat16", "float16"} <= usual else set()
    return [
        f"output {k} is {dtype}, though the inputs are {' and '.join(given)}"
        for k, (dtype, _) in enumerate(candidate.outputs)
        if partners.get(dtype, dtype) not in usual
    ]
