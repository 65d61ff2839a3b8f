"""Compare integer and boolean outputs. They must be exact, except where a tie leaves a choice."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from gradoracle._core.answers import Target
from gradoracle._core.case import Case, Part
from gradoracle._core.report import Cause, Check, Finding, Report, Verdict, worst
from gradoracle._judge.diagnose import shape_finding
from gradoracle._judge.limits import MIN_CHECKED_SHARE

Integers = Callable[[Sequence[np.ndarray]], Sequence[Target]]
"""Gives the targets for a candidate's integer outputs, each with a `low` and a `high`."""
_MISSED_TIES = 0.01
"""Ties are found by sampling. Among very many, this share may go unfound."""


def with_integers(
    report: Report,
    case: Case,
    results: Sequence[np.ndarray],
    targets: Integers | None,
) -> Report:
    """Add the integer outputs to a report. They are numbered after the floating ones."""
    if not targets or len(results) != case.integers:
        note = (
            f"integer and boolean outputs were not compared: the candidate gave {len(results)}, "
            f"and the definition has {case.integers}"
        )
        return replace(report, notes=(*report.notes, note))
    checks, findings, notes = [], [], []
    for k, (got, target) in enumerate(zip(results, targets(results))):
        part = Part(0, "reverse", "value", output=case.outputs + k)
        found, checked = _compare(case, part, got, target)
        verdict = Verdict.WRONG if found else Verdict.PASS
        if not found and checked < MIN_CHECKED_SHARE * got.size:
            verdict = Verdict.INCONCLUSIVE
            notes.append(
                f"integer or boolean output {k} differs nearly everywhere, but ties could explain "
                "it; use a wider dtype, or inputs that lie further apart"
            )
        checks.append(Check(**part._asdict(), verdict=verdict, size=got.size, checked=checked))
        findings += [found] if found else []
    return replace(
        report,
        verdict=worst([report.verdict, *(check.verdict for check in checks)]),
        findings=(*findings, *report.findings),
        checks=(*report.checks, *checks),
        notes=(*report.notes, *notes),
    )


def _compare(case: Case, part: Part, got: np.ndarray, target: Target) -> tuple[Finding | None, int]:
    """Return the finding if there is one, and how many elements were checked."""
    value = target.value
    if got.shape != value.shape:
        return shape_finding(part, got.shape, value.shape), 0
    failing = np.flatnonzero((got < target.low) | (got > target.high))
    differing = got != value
    checked = got.size - int(np.count_nonzero(differing & (target.low == -np.inf)))
    if len(failing) <= _MISSED_TIES * np.count_nonzero(differing):
        return None, checked - len(failing)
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
