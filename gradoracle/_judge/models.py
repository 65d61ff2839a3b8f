"""Choose the answers that a candidate is judged by: how it rounds, and from how many runs."""

from dataclasses import replace
from functools import partial

import numpy as np

from gradoracle._candidate.runs import Runs
from gradoracle._core.answers import MIN_FUSED_EVIDENCE, Answers, Expected, Model, Oracle, Target
from gradoracle._core.report import Cause, Report, Verdict
from gradoracle._judge import limits
from gradoracle._judge.judge import judge

_FUSED = (
    "the value is as accurate as float32 arithmetic makes it, so the gradients were held to that "
    "too; if the backward is meant to round every step, pass precision={!r}"
)
_LOST = "the value has the accuracy of float32 arithmetic, but this gradient has that of {}"


def verdict(runs: Runs, oracle: Oracle, framework: str) -> Report:
    """Judge a candidate. Provisional answers are replaced unless it passes under them."""
    report, provisional = _judged(runs, oracle, framework, thorough=False)
    if provisional and report.verdict not in (Verdict.PASS, Verdict.UNSUPPORTED):
        report, _ = _judged(runs, oracle, framework, thorough=True)
    return report


def _judged(runs: Runs, oracle: Oracle, framework: str, thorough: bool) -> tuple[Report, bool]:
    usual = oracle.ask(Model.USUAL, thorough)
    assert usual
    if not (_looks_fused(runs, usual) and (fused := oracle.ask(Model.FUSED, thorough))):
        # Provisional answers blame no one, so the kind of a failure does not matter yet.
        relaxed = (lambda: None) if usual.provisional else partial(oracle.ask, Model.RELAXED, False)
        return judge(runs, usual, relaxed, framework), usual.provisional
    second = fused.broadcast and usual.broadcast and _tighter(usual.broadcast, fused.broadcast)
    tight = replace(usual, main=_tighter(usual.main, fused.main), broadcast=second)
    report = judge(runs, tight, lambda: usual, framework)
    dtype = runs.case.format_of(runs.case.parts()[0]).name
    findings = [
        replace(found, detail=_LOST.format(dtype))
        if found.verdict is Verdict.IMPRECISE and found.cause is Cause.PRECISION
        else found
        for found in report.findings
    ]
    notes = (*report.notes, _FUSED.format(dtype))
    return replace(report, findings=tuple(findings), notes=notes), usual.provisional


def _looks_fused(runs: Runs, usual: Answers) -> bool:
    """Whether the value is far more accurate than it would be if every step were rounded.

    Its author then needs float32 inside, and a backward that does without has lost something.
    """
    values = {part: target for part, target in usual.main.targets.items() if not part.order}
    for part, target in values.items():
        got = runs.main.get(part)
        if got is None or got.shape != target.value.shape or not runs.case.format_of(part).is_half:
            continue
        step = got.size // limits.RMS_SAMPLE | 1
        value, sigma, result = (x.reshape(-1)[::step] for x in (target.value, target.sigma, got))
        # Equal values repeat one error, and so are one piece of evidence.
        index = np.unique(np.where(np.isfinite(sigma), value, 0.0), return_index=True)[1]
        with np.errstate(all="ignore"):
            ratio = abs(result[index].astype(value.dtype) - value[index]) / sigma[index]
        if len(index) >= MIN_FUSED_EVIDENCE and np.sqrt(np.mean(ratio**2)) < limits.FUSED_EVIDENCE:
            return True
    return False


def _tighter(usual: Expected, fused: Expected) -> Expected:
    def tighter(loose: Target, tight: Target) -> Target:
        if loose.low is not None or tight.low is not None or loose.scale_bound is not None:
            return loose  # Which branches are open depends on the model, and the wider one is safe.
        both = loose.unchecked is not None and tight.unchecked is not None
        unchecked = loose.unchecked & tight.unchecked if both else None  # type: ignore[operator]
        return replace(loose, sigma=np.fmin(loose.sigma, tight.sigma), unchecked=unchecked)

    targets = {
        part: tighter(target, fused.targets[part]) if part.order else target
        for part, target in usual.targets.items()
    }
    return Expected(targets, usual.ties)
