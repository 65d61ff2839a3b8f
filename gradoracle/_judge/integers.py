"""Compare integer and boolean outputs. They must be exact, except where a tie leaves a choice."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from gradoracle._core.answers import ELEMENT_SIGMAS, Target
from gradoracle._core.case import Case, Part
from gradoracle._core.report import Cause, Check, Finding, Report, Verdict, worst
from gradoracle._judge.diagnose import shape_finding


def with_integers(
    report: Report,
    case: Case,
    results: Sequence[np.ndarray],
    targets: Callable[[], Sequence[Target]] | None,
) -> Report:
    """Add the integer outputs to a report. They are numbered after the floating ones."""
    if not targets or len(results) != case.integers:
        note = (
            f"integer and boolean outputs were not compared: the candidate gave {len(results)}, "
            f"and the reference has {case.integers}"
        )
        return replace(report, notes=(*report.notes, note))
    checks, findings = [], []
    for k, (got, target) in enumerate(zip(results, targets())):
        part = Part(0, "reverse", "value", output=case.outputs + k)
        found, checked = _compare(case, part, got, target)
        verdict = Verdict.WRONG if found else Verdict.PASS
        checks.append(Check(**part._asdict(), verdict=verdict, size=got.size, checked=checked))
        findings += [found] if found else []
    return replace(
        report,
        verdict=worst([report.verdict, *(check.verdict for check in checks)]),
        findings=(*findings, *report.findings),
        checks=(*report.checks, *checks),
    )


def _compare(case: Case, part: Part, got: np.ndarray, target: Target) -> tuple[Finding | None, int]:
    """Return the finding if there is one, and how many elements have exactly one right answer."""
    value, format = target.value, case.format_of(part)
    if got.shape != value.shape:
        return shape_finding(part, got.shape, value.shape), 0
    low, high = (value if end is None else end for end in (target.low, target.high))
    # σ includes a last rounding, which an integer does not have. Any more comes from a jump.
    last = 2 * (format.unit * np.maximum(abs(low), abs(high)) + format.floor)
    slack = np.where(target.sigma <= last, 0.0, ELEMENT_SIGMAS * target.sigma)
    if target.no_reference is not None:
        slack = np.where(target.no_reference, np.inf, slack)
    failing = np.flatnonzero((got < low - slack) | (got > high + slack))
    checked = int(np.count_nonzero((low == high) & (slack < 1)))
    if not len(failing):
        return None, checked
    which = (part.output or 0) - case.outputs
    found = Finding(
        **part._asdict(),
        verdict=Verdict.WRONG,
        cause=Cause.FORWARD,
        detail=f"integer or boolean output {which} differs, and no tie explains it",
        index=tuple(map(int, np.unravel_index(failing[0], got.shape))),
        got=int(got.flat[failing[0]]),
        expected=int(value.flat[failing[0]]),
        allowed=0.0,
        failed=len(failing),
        size=got.size,
    )
    return found, checked
