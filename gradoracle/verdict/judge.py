"""Run a candidate on a case and its probes, and reach a verdict."""

from collections.abc import Callable
from dataclasses import replace
from functools import cache

import numpy as np

from gradoracle._case import Arrays, Case, Part
from gradoracle._expected import Answers, Expected, Target
from gradoracle._formats import widen
from gradoracle.adapters.base import Unsupported
from gradoracle.verdict import coverage
from gradoracle.verdict.diagnose import Diagnosis, finding, shape_finding
from gradoracle.verdict.measure import Measurement, broken_ties
from gradoracle.verdict.probes import (
    BROADCAST,
    STRIDED,
    VARIED,
    ZERO,
    Candidate,
    Observed,
    Probe,
    probes,
)
from gradoracle.verdict.report import Cause, Check, Finding, Report, Verdict, worst

_ZERO_COTANGENT = Diagnosis(
    Cause.NAN_AT_ZERO_COTANGENT,
    "not finite where a cotangent is 0; does the backward divide by it?",
)
_LAYOUT = Diagnosis(Cause.LAYOUT, "right only if the cotangent is contiguous in memory")
_TIES = Diagnosis(Cause.INVALID_SUBGRADIENT, "the shares of tied elements do not add up")


def judge(
    case: Case,
    answers: Answers,
    relaxed: Callable[[], Answers | None],
    candidate: Candidate,
    framework: str,
) -> Report:
    """The report for a candidate. `relaxed` gives the answers in the next lower precision."""
    trial = _Trial(case, answers, cache(relaxed), candidate)
    trial.run()
    checks, notes = coverage.conclude(case, trial.checks, answers.main, trial.findings)
    return Report(
        verdict=worst([check.verdict for check in checks]),
        op=case.op,
        framework=framework,
        dtypes=tuple(x.dtype.name for x in case.inputs),
        shapes=tuple(x.shape for x in case.inputs),
        params=dict(case.params),
        order=case.order,
        seed=case.seed,
        device=answers.device,
        findings=tuple(trial.findings[part] for part in case.parts() if part in trial.findings),
        checks=tuple(checks),
        notes=tuple(dict.fromkeys([*trial.notes, *notes])),
    )


class _Trial:
    def __init__(
        self,
        case: Case,
        answers: Answers,
        relaxed: Callable[[], Answers | None],
        candidate: Candidate,
    ) -> None:
        self.case, self.answers, self.relaxed, self.candidate = case, answers, relaxed, candidate
        self.checks: dict[Part, Check] = {}
        self.findings: dict[Part, Finding] = {}
        self.notes: list[str] = []
        self.seen: Observed = {}
        """What the main run gave."""

    def run(self) -> None:
        case = self.case
        if not self.values():
            return
        depth = self.climb("reverse", self.candidate.reverse, case.cotangents)
        self.climb("forward", self.candidate.forward, case.tangents)
        for probe in probes(case, self.candidate.strided):
            for order in range(probe.first, min(depth, len(probe.cotangents)) + 1):
                try:
                    observed = self.candidate.reverse(probe.cotangents[:order])
                except Exception as error:
                    if probe.name == ZERO:
                        raise
                    self.refused_layout(probe, order, error)
                    break
                self.compare(observed, probe)

    def refused_layout(self, probe: Probe, order: int, error: Exception) -> None:
        """A kernel may refuse a probe's strides. It must still get the same numbers right."""
        self.compare(self.candidate.reverse(_dense(probe.cotangents[:order])), probe)
        reason = str(error).strip().partition("\n")[0]
        self.notes.append(
            f"under {probe.name} the candidate raised {type(error).__name__}: {reason}"
        )

    def values(self) -> bool:
        """Judge order 0, and say whether its shapes let us go on."""
        parts = self.case.parts()[: self.case.outputs]
        try:
            values = self.candidate.values()
        except Unsupported as error:
            self.decline(parts, str(error))
            return False
        if len(values) != len(parts):
            what = "a number of floating outputs of"
            self.findings[parts[0]] = shape_finding(parts[0], len(values), len(parts), what)
            return False
        return self.compare(dict(zip(parts, values)))

    def climb(self, mode: str, derive: Callable[..., Observed], vectors: tuple[Arrays, ...]) -> int:
        """Judge one order after another, and return how many could be judged."""
        for order in range(1, len(vectors) + 1):
            try:
                observed = derive(vectors[:order])
            except Unsupported as error:
                parts = [p for p in self.case.parts() if p.mode == mode and p.order >= order]
                self.decline(parts, f"order {order} in {mode} mode is unsupported: {error}")
                return order - 1
            if not self.compare(observed):
                return order - 1
        return len(vectors)

    def decline(self, parts: list[Part], reason: str) -> None:
        self.checks.update({p: Check(**p._asdict(), verdict=Verdict.UNSUPPORTED) for p in parts})
        self.notes.append(reason)

    def compare(self, observed: Observed, probe: Probe | None = None) -> bool:
        """Judge one run, and say whether its shapes were right."""
        expected, fits = self.expected(self.answers, probe), True
        with np.errstate(all="ignore"):
            measured = {}
            for part, got in observed.items():
                target = expected.targets[part]
                if got is not None and got.shape != target.value.shape:
                    self.record(part, shape_finding(part, got.shape, target.value.shape))
                    fits = False
                elif not (probe and self.repeats(part, got, target, expected.ties is None)):
                    measured[part] = self.measure(part, got, target)
            for part, measurement in measured.items():
                if not probe:
                    self.seen[part] = observed[part]
                    self.checks[part] = coverage.check(part, measurement)
                elif probe.name == VARIED:
                    self.checks[part] = coverage.weakest(self.checks[part], part, measurement)
                self.note_excuses(part, measurement, probe)
                if not measurement.passes and not self.is_wrong(part):
                    self.fail(part, measurement, probe)
            self.compare_ties(expected, measured, probe)
        return fits

    def repeats(self, part: Part, got: np.ndarray | None, target: Target, untied: bool) -> bool:
        """Whether a probe gave what is known to pass, or has been judged before."""
        if target is self.answers.main.targets[part]:
            seen = self.seen[part]
            same = got is seen or (
                got is not None and seen is not None and np.array_equal(got, seen)
            )
            return untied and same
        zero = not any(target.value.strides) and not target.value.flat[:1].any()
        return zero and target.low is None and (got is None or not got.any())

    def expected(self, answers: Answers, probe: Probe | None) -> Expected:
        return probe.expected(self.case, answers) if probe else answers.main

    def measure(self, part: Part, got: np.ndarray | None, target: Target) -> Measurement:
        got = np.zeros(target.value.shape) if got is None else widen(np.asarray(got))
        inputs = self.case.inputs if self.case.elementwise else ()
        return Measurement(target, got, self.case.format_of(part).largest, inputs)

    def is_wrong(self, part: Part) -> bool:
        return part in self.findings and self.findings[part].verdict is Verdict.WRONG

    def record(self, part: Part, found: Finding) -> None:
        if part not in self.findings or (
            found.verdict is Verdict.WRONG and not self.is_wrong(part)
        ):
            self.findings[part] = found

    def note_excuses(self, part: Part, measured: Measurement, probe: Probe | None) -> None:
        excused = measured.target.excused
        if excused is None or not part.order or (probe and probe.name != ZERO):
            return
        if not probe and all(v.all() for entry in self.case.vectors_of(part) for v in entry):
            return
        if np.any(excused & ~np.isfinite(measured.got) & (measured.target.value == 0)):
            self.notes.append(
                "the candidate is not finite under a zero cotangent where the derivative is "
                "singular or overflows; strict=True demands 0 at a singular point"
            )

    def fail(self, part: Part, measured: Measurement, probe: Probe | None) -> None:
        verdict, lower = Verdict.WRONG, self.relaxed()
        if lower:
            again = replace(measured, target=self.expected(lower, probe).targets[part])
            # A pass that a wider bound has made meaningless does not count.
            if again.passes and (np.all(again.checked) or 2 * again.count > measured.count):
                verdict = Verdict.IMPRECISE
        known = self.circumstance(part, measured, probe)
        name = probe.name if probe else None
        self.record(part, finding(self.case, part, measured, verdict, probe=name, known=known))

    def circumstance(
        self, part: Part, measured: Measurement, probe: Probe | None
    ) -> Diagnosis | None:
        """The cause, if it lies in the cotangents: the failure goes away when they are plain."""
        if part.mode == "forward" or not part.order:
            return None
        cotangents = (probe or self.case).cotangents[: part.order]
        arrays = [v for entry in cotangents for v in entry]
        lost = np.isinf(measured.error).reshape(measured.got.shape)
        if lost.any() and not all(v.all() for v in arrays):
            filled = [tuple(np.where(v == 0, v.dtype.type(0.5), v) for v in e) for e in cotangents]
            got = self.candidate.reverse(filled)[part]
            singular = not np.all(np.isfinite(self.answers.main.targets[part].value[lost]))
            if singular or self.case.strict or got is None or np.all(np.isfinite(got[lost])):
                return _ZERO_COTANGENT
        if probe and probe.name == STRIDED:
            return _LAYOUT
        if (not probe or probe.name == BROADCAST) and not all(v.flags.c_contiguous for v in arrays):
            got = self.candidate.reverse(_dense(cotangents))[part]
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
        broken, name = (
            broken_ties(expected.ties, [measured[p] for p in parts]),
            probe.name if probe else None,
        )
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


def _dense(cotangents: tuple[Arrays, ...]) -> list[Arrays]:
    return [tuple(np.array(v, order="C") for v in entry) for entry in cotangents]
