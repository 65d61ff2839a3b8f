"""Compare each run of a candidate with the oracle's answers, and reach a verdict."""

from collections.abc import Callable
from dataclasses import replace
from functools import cached_property

import numpy as np

from gradoracle._candidate.probes import BROADCAST, STRIDED, VARIED, ZERO, Observed, Probe, dense
from gradoracle._candidate.runs import Runs
from gradoracle._core.answers import Answers, Expected, Target
from gradoracle._core.case import Part
from gradoracle._core.report import Cause, Check, Finding, Report, Verdict, worst
from gradoracle._judge import coverage
from gradoracle._judge.diagnose import Diagnosis, finding, shape_finding
from gradoracle._judge.measure import Measurement, broken_ties
from gradoracle.adapters.base import dtype_name

_ZERO_COTANGENT = Diagnosis(
    Cause.NAN_AT_ZERO_COTANGENT,
    "not finite where a cotangent is 0; does the backward divide by it?",
)
_LAYOUT = Diagnosis(Cause.LAYOUT, "right only if the cotangent is contiguous in memory")
_TIES = Diagnosis(Cause.INVALID_SUBGRADIENT, "the shares of tied elements do not add up")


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


class _Judge:
    """Collects the checks, findings and notes of a candidate, one run at a time."""

    def __init__(self, runs: Runs, answers: Answers, relaxed: Callable[[], Answers | None]) -> None:
        self.case, self.candidate, self.seen = runs.case, runs.candidate, runs.main
        self.answers, self.relax = answers, relaxed
        self.checks = {p: Check(**p._asdict(), verdict=Verdict.UNSUPPORTED) for p in runs.declined}
        self.findings: dict[Part, Finding] = {}
        self.notes = list(runs.notes)
        if runs.outputs != self.case.outputs:
            first, what = self.case.parts()[0], "a number of floating outputs of"
            self.findings[first] = shape_finding(first, runs.outputs, self.case.outputs, what)

    @cached_property
    def relaxed(self) -> Answers | None:
        return self.relax()

    def compare(self, observed: Observed, probe: Probe | None) -> None:
        """Judge one run."""
        expected, measured = probe.expected(self.answers) if probe else self.answers.main, {}
        for part, got in observed.items():
            shape = expected.targets[part].value.shape
            if got is not None and got.shape != shape:
                self.record(part, shape_finding(part, got.shape, shape))
            elif not (probe and self.repeats(part, got, probe)):
                measured[part] = self.measure(part, got, self.target(self.answers, part, probe))
        for part, measurement in measured.items():
            if not probe:
                self.checks[part] = coverage.check(part, measurement)
            elif probe.name == VARIED:
                self.checks[part] = coverage.weakest(self.checks[part], part, measurement)
            self.note_nonfinite(part, measurement, probe)
            if not measurement.passes and not self.is_wrong(part):
                self.fail(part, measurement, probe)
        if not probe or probe.zeroed is None:
            self.compare_ties(expected, measured, probe)

    def repeats(self, part: Part, got: np.ndarray | None, probe: Probe) -> bool:
        """Whether a probe's result needs no judging: it is a correct zero, or the main run's."""
        if probe.zeroes(part):
            return got is None
        untied = probe.zeroed is not None or self.answers.main.ties is None
        return not probe.own_targets and untied and got is self.seen[part]

    def target(self, answers: Answers, part: Part, probe: Probe | None) -> Target:
        return probe.target(self.case, answers, part) if probe else answers.main.targets[part]

    def measure(self, part: Part, got: np.ndarray | None, target: Target) -> Measurement:
        got = np.zeros(target.value.shape) if got is None else got
        inputs = self.case.inputs if self.case.elementwise else ()
        return Measurement(target, got, self.case.format_of(part).largest, inputs)

    def is_wrong(self, part: Part) -> bool:
        return part in self.findings and self.findings[part].verdict is Verdict.WRONG

    def record(self, part: Part, found: Finding) -> None:
        if part not in self.findings or (
            found.verdict is Verdict.WRONG and not self.is_wrong(part)
        ):
            self.findings[part] = found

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

    def fail(self, part: Part, measured: Measurement, probe: Probe | None) -> None:
        verdict, lower = Verdict.WRONG, self.relaxed
        if lower:
            again = replace(measured, target=self.target(lower, part, probe))
            # The wider bound must still check most elements, or passing it would mean nothing.
            if again.passes and (np.all(again.checked) or 2 * again.count > measured.count):
                verdict = Verdict.IMPRECISE
        known = self.cotangent_cause(part, measured, probe)
        name = probe.name if probe else None
        self.record(part, finding(self.case, part, measured, verdict, probe=name, known=known))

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
        if probe and probe.name == STRIDED:
            return _LAYOUT
        if (not probe or probe.name == BROADCAST) and not all(v.flags.c_contiguous for v in arrays):
            got = self.candidate.reverse(dense(cotangents))[part]
            return _LAYOUT if self.measure(part, got, measured.target).passes else None
        return None

    def compare_ties(
        self, expected: Expected, measured: dict[Part, Measurement], probe: Probe | None
    ) -> None:
        parts = [Part(1, "reverse", "input", i) for i in self.case.wrt]
        if not expected.ties or not all(p in measured and not self.is_wrong(p) for p in parts):
            return
        if not all(measured[part].passes for part in parts):
            return
        broken = broken_ties(expected.ties, [measured[p] for p in parts])
        name = probe.name if probe else None
        for part in parts:
            size = measured[part].got.size
            own, broken = broken[broken < size], broken[broken >= size] - size
            if len(own):
                found = finding(
                    self.case,
                    part,
                    measured[part],
                    Verdict.WRONG,
                    probe=name,
                    known=_TIES,
                    tied=own,
                )
                self.record(part, found)
