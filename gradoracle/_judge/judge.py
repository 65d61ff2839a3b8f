"""Compare each run of a candidate with the oracle's answers, and reach a verdict."""

from collections.abc import Callable
from dataclasses import replace
from functools import cached_property

import numpy as np

from gradoracle._candidate.probes import BROADCAST, VARIED, ZERO, Observed, Probe, dense
from gradoracle._candidate.runs import Runs
from gradoracle._candidate.uses import Use, Way
from gradoracle._core.answers import Answers, Expected, Target
from gradoracle._core.case import Part
from gradoracle._core.formats import FLOAT16
from gradoracle._core.report import Cause, Check, Finding, Report, Verdict, worst
from gradoracle._judge import coverage, usage
from gradoracle._judge.diagnose import Diagnosis, finding, shape_finding
from gradoracle._judge.experiments import Experiments
from gradoracle._judge.measure import Measurement, broken_ties
from gradoracle.adapters.base import dtype_name

_ZERO_COTANGENT = Diagnosis(
    Cause.NAN_AT_ZERO_COTANGENT,
    "not finite where a cotangent is 0; does the backward divide by it?",
)
_LAYOUT = Diagnosis(Cause.LAYOUT, "right only if the cotangent is contiguous in memory")
_INPUT_LAYOUT = Diagnosis(Cause.LAYOUT, "right only if the inputs are contiguous in memory")
_TOGETHER = Diagnosis(Cause.UNKNOWN, "each of these probes passes alone; is there a race?")
_UNSURE = Diagnosis(Cause.UNKNOWN, "not looked into, since more runs will decide")
_TIES = Diagnosis(Cause.INVALID_SUBGRADIENT, "the shares of tied elements do not add up")
_CERTAIN = (Way.DIFFERENTIATED, Way.REPEATED)
"""Uses that are plain calls, so that there is nothing to run apart."""


def judge(
    runs: Runs, answers: Answers, relaxed: Callable[[], Answers | None], framework: str
) -> Report:
    """Write the report. `relaxed` gives the answers for the next lower precision, on a failure."""
    case, state = runs.case, _Judge(runs, answers, relaxed)
    with np.errstate(all="ignore"):
        for run in runs.runs:
            state.compare(*run)
    checks, notes = coverage.conclude(case, state.checks, answers.main, state.findings)
    return Report(
        verdict=worst([check.verdict for check in checks]),
        op=case.op,
        framework=framework,
        dtypes=tuple(dtype_name(x.dtype) for x in case.inputs),
        shapes=tuple(x.shape for x in case.inputs),
        params=dict(case.params),
        order=case.order,
        seed=case.seed,
        device=answers.device,
        findings=tuple(state.findings[part] for part in case.parts() if part in state.findings),
        checks=tuple(checks),
        notes=tuple(dict.fromkeys([*state.notes, *notes])),
    )


def _without_room_for_bfloat16(target: Target, got: np.ndarray) -> Target:
    """Halve σ where a float16 result with only bfloat16's digits should have few roundings.

    A cast through bfloat16 costs at most 8 roundings of float16, which the usual limit of 8σ would
    hide. Nine roundings or fewer cannot add up to 4σ, and cancellation cannot explain the digits.
    """
    if got.dtype != np.float16 or np.bitwise_or.reduce(got.view(np.uint16), None) & 7:
        return target
    few = target.sigma <= 3 * FLOAT16.unit * abs(target.value)
    if target.low is not None and target.high is not None:
        few = few & ~(target.low < target.high)  # Ties are linked in units of the original σ.
    return replace(target, sigma=np.where(few, target.sigma / 2, target.sigma))


class _Judge:
    """Collects the checks, findings and notes of a candidate, one run at a time."""

    def __init__(self, runs: Runs, answers: Answers, relaxed: Callable[[], Answers | None]) -> None:
        self.runs, self.case, self.candidate = runs, runs.case, runs.candidate
        self.answers, self.relax = answers, relaxed
        self.checks = {p: Check(**p._asdict(), verdict=Verdict.UNSUPPORTED) for p in runs.declined}
        self.findings: dict[Part, Finding] = {}
        self.notes = [*runs.notes, *(usage.dtype_notes(runs.candidate) if runs.candidate else ())]
        self.passed: dict[tuple[Part, bool, int], np.ndarray | None] = {}
        """The results that need no second look, by part, set of targets and identity."""
        if runs.outputs != self.case.outputs:
            first, what = self.case.parts()[0], "a number of floating outputs of"
            self.findings[first] = shape_finding(first, runs.outputs, self.case.outputs, what)

    @cached_property
    def relaxed(self) -> Answers | None:
        return self.relax()

    def compare(
        self, observed: Observed, probe: Probe | None, targets: dict[Part, Target] | None = None
    ) -> None:
        """Judge one run. If a bundle of uses fails, find the use that fails alone."""
        if probe and probe.has(Way.DIFFERENTIATED) and (what := usage.overwritten(self.candidate)):
            self.in_place(what)
        found = self.failures(observed, probe, targets)
        if not found or not probe or not probe.uses:
            return self.record(found)
        if targets or (len(probe.uses) == 1 and probe.uses[0].way in _CERTAIN):
            return self.record(found, probe.uses[0])
        explained = not self.failures(observed, probe, lenient=True)
        for results, single, _ in self.runs.apart(probe, self.notes):
            assert single
            alone = self.failures(results, single, lenient=True)
            explained = explained or bool(alone)
            if alone and single.has(Way.SHARED):
                self.in_place("what it saved", alone)
            elif single.has(Way.SCALED):
                # A few lost digits are normal for a backward that works in logarithms. And a cast
                # that already made the plain call imprecise is expected to lose range too.
                gross = {p: f for p, f in alone.items() if f.verdict is Verdict.WRONG}
                self.record({p: gross[p] for p in gross if p not in self.findings}, single.uses[0])
            elif single.uses or not single.name:
                self.record(alone, (*single.uses, Use(Way.REPEATED))[0])
            else:
                self.record(alone)
        if not explained:
            self.record(found)

    def failures(
        self,
        observed: Observed,
        probe: Probe | None,
        targets: dict[Part, Target] | None = None,
        lenient: bool = False,
    ) -> dict[Part, Finding]:
        """Return a run's new findings. `lenient` allows for what its uses cost a correct kernel."""
        expected = probe.expected(self.answers) if probe else self.answers.main
        tied = expected.ties and not targets and not (probe and probe.zeroed is not None)
        own, found, measured = bool(probe and probe.own_targets), {}, {}
        keys = {part: (part, own and part.order > 0, id(got)) for part, got in observed.items()}
        new = [part for part in observed if targets or not self.is_settled(keys[part], probe)]
        if not new:
            return {}
        for part in observed if tied else new:
            got, target = observed[part], (targets or {}).get(part)
            target = target or self.target(self.answers, part, probe)
            if got is not None and got.shape != target.value.shape:
                found[part] = shape_finding(part, got.shape, target.value.shape)
                continue
            if lenient and probe:
                target = usage.allowing(self.candidate, probe, part, expected) or target
            measured[part] = measurement = self.measure(part, got, target)
            if not probe:
                self.checks[part] = coverage.check(part, measurement)
            elif probe.name == VARIED and part.order and not lenient:
                self.checks[part] = coverage.weakest(self.checks[part], part, measurement)
            elif own and part.order and not (lenient or targets):
                self.checks[part] = coverage.luckier(self.checks[part], part, measurement)
            self.note_nonfinite(part, measurement, probe)
            if not measurement.passes and not self.is_wrong(part):
                found[part] = self.fail(part, measurement, probe, bool(targets))
        if tied and not found:
            found = self.broken_ties(expected, measured, probe)
        if not (lenient or targets or (probe and probe.zeroed is not None)):
            self.passed.update({keys[p]: observed[p] for p in measured if p not in found})
        return {part: new for part, new in found.items() if self.is_news(part, new)}

    def is_settled(self, key: tuple[Part, bool, int], probe: Probe | None) -> bool:
        """Whether a probe's result needs no judging: it is a correct zero, or was judged before."""
        part, own, identity = key
        if not probe:
            return False
        if probe.zeroes(part):
            return identity == id(None) or self.is_wrong(part)
        main = not own and identity == id(self.runs.main[part])
        return main or key in self.passed or self.is_wrong(part)

    def is_news(self, part: Part, found: Finding) -> bool:
        """Whether a finding is worse than any that its part already has."""
        worse = found.verdict is Verdict.WRONG and not self.is_wrong(part)
        return worse or part not in self.findings

    def in_place(self, what: str, found: dict[Part, Finding] | None = None) -> None:
        """Report a write that the framework does not know of, as a note or as a failure."""
        message = usage.OVERWRITES.format(what)
        if self.case.in_place:
            self.notes.append(f"{message}; in_place=False makes that a failure")
            return
        part = Part(1, "reverse", "input", self.case.wrt[0])
        bare = Finding(**part._asdict(), verdict=Verdict.WRONG, cause=Cause.IN_PLACE, detail="")
        detail = f"{message}; pass in_place=True if that is meant"
        found = found or {part: bare}
        self.record({p: replace(f, cause=Cause.IN_PLACE, detail=detail) for p, f in found.items()})

    def target(self, answers: Answers, part: Part, probe: Probe | None) -> Target:
        return probe.target(self.case, answers, part) if probe else answers.main.targets[part]

    def measure(self, part: Part, got: np.ndarray | None, target: Target) -> Measurement:
        got = np.zeros(target.value.shape) if got is None else got
        if self.case.format_of(part) is FLOAT16 and not self.case.precision:
            target = _without_room_for_bfloat16(target, got)
        inputs = self.case.inputs if self.case.elementwise else ()
        return Measurement(target, got, self.case.format_of(part).largest, inputs)

    def is_wrong(self, part: Part) -> bool:
        return part in self.findings and self.findings[part].verdict is Verdict.WRONG

    def record(self, found: dict[Part, Finding], blamed: Use | None = None) -> None:
        for part, new in found.items():
            if blamed:
                _, cause, detail = blamed.way.value
                name = new.probe or str(blamed)
                new = replace(new, cause=cause, detail=detail, factor=None, probe=name)
            if self.is_news(part, new):
                self.findings[part] = new

    def note_nonfinite(self, part: Part, measured: Measurement, probe: Probe | None) -> None:
        nan_ok = measured.target.may_be_nonfinite
        if nan_ok is None or not part.order or (probe and probe.name != ZERO):
            return
        if not probe and all(v.all() for entry in self.case.vectors_of(part) for v in entry):
            return
        if np.any(nan_ok & ~np.isfinite(measured.result) & (measured.target.value == 0)):
            self.notes.append(
                "the candidate is not finite under a zero cotangent where the derivative is "
                "singular or overflows; strict=True demands 0 at a singular point"
            )

    def fail(self, part: Part, measured: Measurement, probe: Probe | None, own: bool) -> Finding:
        verdict, lower = Verdict.WRONG, None if own else self.relaxed
        if lower:
            wider = replace(measured, target=self.target(lower, part, probe))
            # The wider bound must still check most elements, or passing it would mean nothing.
            if wider.passes and (np.all(wider.checked) or 2 * wider.count > measured.count):
                verdict = Verdict.IMPRECISE
        # Recorded results allow no experiments, and provisional answers are not worth any.
        if not self.candidate or self.answers.provisional:
            unsure = _UNSURE if self.answers.provisional else None
            return finding(self.case, part, measured, verdict, known=unsure)
        if probe and probe.uses:  # The use that fails alone will be the cause.
            known: Diagnosis | None = _TOGETHER
        else:
            known = self.cotangent_cause(part, measured, probe) or self.input_cause(
                part, measured, probe
            )
        name = probe.title if probe else None
        again, values = (
            None,
            tuple(y for p, y in self.runs.main.items() if not p.order and y is not None),
        )
        if part.order and part.mode == "reverse" and not (probe and probe.zeroes(part)):
            again = Experiments(self.candidate, (probe or self.case).cotangents, part, measured)
        return finding(
            self.case, part, measured, verdict, probe=name, known=known, again=again, values=values
        )

    def input_cause(
        self, part: Part, measured: Measurement, probe: Probe | None
    ) -> Diagnosis | None:
        """Blame the strides of the caller's inputs, if the failure goes away without them."""
        strided = tuple(i for i, x in enumerate(self.case.inputs) if not x.flags.c_contiguous)
        if not strided or part.mode == "forward" or not self.candidate.adapter.strided:
            return None
        uses = [Use(Way.INPUTS, "contiguous", strided)]
        if part.order:
            got = self.candidate.reverse((probe or self.case).cotangents[: part.order], uses)[part]
        else:
            got = self.candidate.values(uses)[part.output or 0]
        return _INPUT_LAYOUT if self.measure(part, got, measured.target).passes else None

    def cotangent_cause(
        self, part: Part, measured: Measurement, probe: Probe | None
    ) -> Diagnosis | None:
        """Blame zeros or strides in the cotangents, if the failure goes away without them."""
        if part.mode == "forward" or not part.order:
            return None
        cotangents = (probe or self.case).cotangents[: part.order]
        arrays = [v for entry in cotangents for v in entry]
        nonfinite = np.isinf(measured.error).reshape(measured.got.shape)
        if nonfinite.any() and not all(v.all() for v in arrays):
            filled = [tuple(np.where(v == 0, v.dtype.type(0.5), v) for v in e) for e in cotangents]
            got = self.candidate.reverse(filled)[part]
            singular = not np.all(np.isfinite(self.answers.main.targets[part].value[nonfinite]))
            if singular or self.case.strict or got is None or np.all(np.isfinite(got[nonfinite])):
                return _ZERO_COTANGENT
        if (not probe or probe.name == BROADCAST) and not all(v.flags.c_contiguous for v in arrays):
            got = self.candidate.reverse(dense(cotangents))[part]
            return _LAYOUT if self.measure(part, got, measured.target).passes else None
        return None

    def broken_ties(
        self, expected: Expected, measured: dict[Part, Measurement], probe: Probe | None
    ) -> dict[Part, Finding]:
        parts, found = [Part(1, "reverse", "input", i) for i in self.case.wrt], {}
        if not expected.ties or not all(p in measured and measured[p].passes for p in parts):
            return {}
        broken = broken_ties(expected.ties, [measured[p] for p in parts])
        name = probe.title if probe else None
        for part in parts:
            size = measured[part].got.size
            own, broken = broken[broken < size], broken[broken >= size] - size
            if len(own):
                found[part] = finding(
                    self.case,
                    part,
                    measured[part],
                    Verdict.WRONG,
                    probe=name,
                    known=_TIES,
                    tied=own,
                )
        return found
