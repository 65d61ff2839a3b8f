"""One check: observe the candidate, judge it under each hypothesis, and explain a failure."""

from contextlib import suppress
from typing import NamedTuple

import numpy as np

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
from gradoracle._driver.decision import Decision
from gradoracle._driver.hypotheses import allowed, hypotheses, narrower
from gradoracle._judge.coverage import conclude
from gradoracle._judge.fused import narrowed_gradients
from gradoracle._judge.integers import Integers, with_integers
from gradoracle._judge.judge import judge
from gradoracle._judge.summary import Summary
from gradoracle._witness.witness import Known, Witness
from gradoracle.adapters.base import dtype_name

_LIKE_ROUNDING = {Cause.PRECISION, Cause.FORWARD, Cause.INPUT_RANGE, Cause.UNKNOWN}
_NARROWED = (
    "the output is as accurate as float32 arithmetic makes it, but the backward pass rounds every "
    "step; if that is meant, pass the dtype as precision="
)


def check(candidate: Candidate, oracle: Oracle, integers: Integers | None = None) -> Report:
    """Check a candidate on its case. `integers` gives the targets of its integer outputs."""
    results = observe(candidate.case, oracle.shapes, candidate)
    report = report_on(results, oracle, candidate).report
    if results.main and not candidate.built_in and (candidate.case.integers or candidate.integers):
        report = with_integers(report, candidate.case, candidate.integers, integers)
    return report


def decide(results: Results, oracle: Oracle, candidate: Candidate | None = None) -> Decision:
    """Judge every result under the first hypothesis, and under later ones those still in doubt.

    Finite differences then have their say, and last the error of an iteration that stops early.
    """
    decision = Decision(results)
    if not results.arrays:
        return decision
    # What the settings permit is assumed from the start. A tighter first try would change no
    # verdict, and would claim a power that the second try does not have.
    precision, reasons = allowed(results)
    is_known = not reasons or oracle.ask(Question(precision)) is not None
    for hypothesis in hypotheses(results.case, precision if is_known else results.case.claimed):
        if hypothesis.thorough and not decision.is_provisional:
            continue
        question = decision.question(hypothesis.precision, thorough=hypothesis.thorough)
        if (answers := oracle.ask(question)) is None:
            continue
        doubts, is_retry = list(decision.doubts), bool(question.doubts)
        decision.take(hypothesis, judge(results, doubts, answers, until_all_fail=is_retry))
        if not decision.doubts:
            break
    if oracle.black_box:
        known = Known(oracle, decision.precision, decision.summaries, decision.is_small)
        witness = Witness(results, oracle.black_box, candidate, known)
        decision.overrule(witness.differences(decision.doubts), witness.notes)
        decision.excuse(witness.tolerance(decision.doubts, _relative_error(decision)))
    if reasons and (is_known or (oracle.is_stored and decision.doubts)):
        consequence = "so it was judged with" if is_known else "but these bounds were made without"
        settings = " and ".join(reasons)
        decision.notes = [f"{settings}, {consequence} precision={precision.argument!r}"]
    return decision


@np.errstate(all="ignore")
def _relative_error(decision: Decision) -> float:
    """The largest error of a failing result, and of the plain call's if there are any."""
    failing = [r for r in decision.doubts if not r.probe] or decision.doubts
    errors = (Window.of(r.got, decision.summaries[r]).relative_error for r in failing)
    return max(errors, default=0.0)


class Outcome(NamedTuple):
    """A report, and what stands behind it."""

    report: Report
    summaries: dict[Result, Summary]
    passing: Precision | None
    """A narrower precision under which a failing kernel would pass, if there is one."""


def report_on(results: Results, oracle: Oracle, candidate: Candidate | None = None) -> Outcome:
    """Judge a candidate's results, and write the report. `candidate` helps to find a cause."""
    case, decision = results.case, decide(results, oracle, candidate)
    findings = {
        result.part: explain(results, result, decision.summaries, verdict, candidate)
        for result, verdict in _one_for_each_part(decision).items()
    }
    for fault in reversed(results.faults):
        other = findings.get(fault._part)
        if not other or other.probe or fault.cause is Cause.SHAPE:
            findings[fault._part] = fault
    for part in () if findings else narrowed_gradients(case, decision.summaries):
        findings[part] = Finding(
            **part._asdict(), verdict=Verdict.IMPRECISE, cause=Cause.PRECISION, detail=_NARROWED
        )
    failed = {part: finding.verdict for part, finding in findings.items()}
    checks, notes = conclude(results, decision.summaries, failed)
    notes = [*results.notes, *notes]
    if any(check.verdict is not Verdict.PASS for check in checks):
        notes += [*decision.notes, *decision.sources]
    causes = {found.cause for found in findings.values()}
    noisy = causes & _LIKE_ROUNDING and not causes & {Cause.SCALE, Cause.SIGN}
    passing = None
    if noisy and decision.doubts and not results.faults:
        with suppress(Exception):  # The verdict stands, whatever goes wrong in explaining it.
            passing = _mildest(results, decision, oracle)
    # A small mistake in a formula would pass too, so the errors must be known to be rounding.
    is_rounding = all(f.cause is Cause.PRECISION and f.size > 2 for f in findings.values())
    if passing and is_rounding:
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
    for result, verdict in decision.doubts.items():
        first = chosen.setdefault(result.part, result)
        # A cast that makes the plain call imprecise is expected to lose range too.
        is_scaled = result.probe and result.probe.has(Way.SCALED)
        if verdict is Verdict.WRONG and decision.doubts[first] is not verdict and not is_scaled:
            chosen[result.part] = result
    return {result: decision.doubts[result] for result in chosen.values()}


def _mildest(results: Results, decision: Decision, oracle: Oracle) -> Precision | None:
    """Find the first declaration under which every failing result would pass."""
    if oracle.is_stored or decision.is_overruled:
        return None
    failing = list(decision.doubts)
    for precision in narrower(results.case, decision.precision, _relative_error(decision)):
        if answers := oracle.ask(decision.question(precision, thorough=False)):
            judgement = judge(results, failing, answers, until_all_fail=True)
            summaries = decision.summaries | judgement.summaries
            checks, _ = conclude(results, summaries, {})
            passes = all(summaries[result].passes for result in failing)
            if passes and all(check.verdict is Verdict.PASS for check in checks):
                return precision
    return None
