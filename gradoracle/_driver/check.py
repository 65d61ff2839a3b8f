"""One check: observe the candidate, judge it under each hypothesis in turn, and explain a failure."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from gradoracle._candidate.candidate import Candidate
from gradoracle._candidate.observe import observe
from gradoracle._candidate.results import Result, Results
from gradoracle._candidate.uses import Way
from gradoracle._core.answers import Oracle, Question
from gradoracle._core.case import Part
from gradoracle._core.precision import Precision
from gradoracle._core.report import Cause, Finding, Report, Verdict, worst
from gradoracle._diagnosis.explain import explain
from gradoracle._diagnosis.window import Window
from gradoracle._driver.hypotheses import hypotheses, narrower
from gradoracle._judge.coverage import conclude
from gradoracle._judge.integers import Integers, with_integers
from gradoracle._judge.judge import Judgement, judge
from gradoracle._judge.summary import Summary
from gradoracle.adapters.base import dtype_name

_LIKE_ROUNDING = {Cause.PRECISION, Cause.FORWARD, Cause.INPUT_RANGE, Cause.UNKNOWN}


def check(candidate: Candidate, oracle: Oracle, integers: Integers | None = None) -> Report:
    """Check a candidate on its case. `integers` gives the targets of its integer outputs."""
    results = observe(candidate.case, oracle.shapes, candidate)
    report = report_on(results, oracle, candidate).report
    if results.main and not candidate.built_in and (candidate.case.integers or candidate.integers):
        report = with_integers(report, candidate.case, candidate.integers, integers)
    return report


@dataclass
class Decision:
    """What the hypotheses have made of a candidate's results."""

    precision: Precision
    """The last that was permitted. `summaries` are under this, or an earlier one that they passed."""
    failing: dict[Result, Verdict]
    summaries: dict[Result, Summary] = field(default_factory=dict)
    device: str = "cpu"
    notes: list[str] = field(default_factory=list)

    def question(self, precision: Precision, *, thorough: bool, whole: bool = False) -> Question:
        """Ask about the failing parts, and first about the places where they were worst."""
        windows = {r.part: self.summaries[r].window for r in self.failing if r in self.summaries}
        doubts = {part: window.place if window else () for part, window in windows.items()}
        return Question(precision, thorough, doubts or None, whole)


def decide(results: Results, oracle: Oracle) -> Decision:
    """Judge all results under the first hypothesis, and under each later one those still in doubt."""
    decision = Decision(results.case.claimed, dict.fromkeys(results.arrays, Verdict.WRONG))
    last = Judgement({})
    for hypothesis in hypotheses(results, stored=oracle.is_stored) if results.arrays else ():
        if hypothesis.thorough and not last.provisional:
            continue
        whole = bool(decision.summaries) and not last.partial
        question = decision.question(
            hypothesis.precision, thorough=hypothesis.thorough, whole=whole
        )
        if (answers := oracle.ask(question)) is None:
            if hypothesis.reason and oracle.is_stored:
                decision.notes = [
                    _note(hypothesis.reason, "but these bounds were made without", question)
                ]
            continue
        last = judge(results, list(decision.failing), answers, until_all_fail=bool(question.doubts))
        if hypothesis.verdict is Verdict.IMPRECISE:
            decision.failing |= dict.fromkeys(_excused(decision, last), Verdict.IMPRECISE)
            break
        _take(decision, last, hypothesis.precision)
        if hypothesis.reason:
            decision.notes = [_note(hypothesis.reason, "so it was judged with", question)]
        decision.failing = dict.fromkeys(_doubts(results, decision, last), Verdict.WRONG)
        if not decision.failing:
            break
    return decision


def _note(reason: str, consequence: str, question: Question) -> str:
    return f"{reason}, {consequence} precision={question.precision.argument!r}"


def _take(decision: Decision, judgement: Judgement, precision: Precision) -> None:
    """Replace the summaries. One that stopped at a failure keeps the counts of the whole array."""
    if not decision.summaries or judgement.device != "cpu":
        decision.device = judgement.device
    decision.precision = precision
    for result, summary in judgement.summaries.items():
        if summary.seen < summary.size:
            summary.counts, summary.seen = (
                decision.summaries[result].counts | summary.counts,
                summary.size,
            )
        decision.summaries[result] = summary


def _doubts(results: Results, decision: Decision, last: Judgement) -> list[Result]:
    """The results that fail. Under provisional answers, also those that proved too little."""
    unsure: set[Part] = set()
    if last.provisional:
        checks, _ = conclude(results, decision.summaries, {})
        unsure = {check._part for check in checks if check.verdict is Verdict.INCONCLUSIVE}
    return [
        r for r, summary in decision.summaries.items() if r.part in unsure or not summary.passes
    ]


def _excused(decision: Decision, lower: Judgement) -> Iterator[Result]:
    """The results that pass in a lower precision, if its wider bounds still check most of them."""
    for result, summary in lower.summaries.items():
        enough = (
            summary.checked == summary.size
            or 2 * summary.checked > decision.summaries[result].checked
        )
        if summary.passes and enough:
            yield result


class Outcome(NamedTuple):
    """A report, and what stands behind it."""

    report: Report
    summaries: dict[Result, Summary]
    passing: Precision | None
    """A narrower precision under which a failing kernel would pass, if there is one."""


def report_on(results: Results, oracle: Oracle, candidate: Candidate | None = None) -> Outcome:
    """Judge a candidate's results, and write the report. With `candidate`, a failure is explored."""
    case, decision = results.case, decide(results, oracle)
    failures = {r: (decision.summaries[r], v) for r, v in _one_for_each_part(decision).items()}
    findings = {found._part: found for found in explain(results, failures, candidate)}
    for part, cause, detail, probe, got, expected in reversed(results.faults):
        if cause is Cause.SHAPE or part not in findings or findings[part].probe:
            known = {
                "cause": cause,
                "detail": detail,
                "probe": probe,
                "got": got,
                "expected": expected,
            }
            findings[part] = Finding(**part._asdict(), verdict=Verdict.WRONG, **known)  # type: ignore[arg-type]
    checks, notes = conclude(
        results, decision.summaries, {p: f.verdict for p, f in findings.items()}
    )
    notes = [*results.notes, *notes, *decision.notes]
    causes = {found.cause for found in findings.values()}
    noisy = causes & _LIKE_ROUNDING and not causes & {Cause.SCALE, Cause.SIGN}
    if passing := _mildest(results, decision, oracle) if noisy and not results.faults else None:
        notes.append(
            f"it passes with precision={passing.argument!r}; declare that only if the kernel is "
            "meant to compute so"
        )
    report = Report(
        verdict=worst([check.verdict for check in checks]),
        op=case.op,
        framework=results.framework,
        dtypes=tuple(dtype_name(x.dtype) for x in case.inputs),
        shapes=tuple(x.shape for x in case.inputs),
        params=dict(case.params),
        order=case.order,
        seed=case.seed,
        device=decision.device,
        findings=tuple(findings[part] for part in case.parts() if part in findings),
        checks=tuple(checks),
        notes=tuple(dict.fromkeys(notes)),
    )
    return Outcome(report, decision.summaries, passing)


def _one_for_each_part(decision: Decision) -> dict[Result, Verdict]:
    """Choose the failure to report for each part: the first that is `wrong`, or else the first."""
    chosen: dict[Part, Result] = {}
    for result, verdict in decision.failing.items():
        first = chosen.setdefault(result.part, result)
        # A cast that makes the plain call imprecise is expected to lose range too.
        is_scaled = result.probe and result.probe.has(Way.SCALED)
        if verdict is Verdict.WRONG and decision.failing[first] is not verdict and not is_scaled:
            chosen[result.part] = result
    return {result: decision.failing[result] for result in chosen.values()}


def _mildest(results: Results, decision: Decision, oracle: Oracle) -> Precision | None:
    """Find the first declaration under which every failing result would pass."""
    if oracle.is_stored:
        return None
    failing = list(decision.failing)
    plain = [r for r in failing if not r.probe] or failing
    error = max(Window.of(r.got, decision.summaries[r]).relative_error for r in plain)
    for precision in narrower(results.case, decision.precision, error):
        if answers := oracle.ask(decision.question(precision, thorough=False)):
            summaries = (
                decision.summaries | judge(results, failing, answers, until_all_fail=True).summaries
            )
            checks, _ = conclude(results, summaries, {})
            passes = all(summaries[result].passes for result in failing)
            if passes and all(check.verdict is Verdict.PASS for check in checks):
                return precision
    return None
