"""Compare integer and boolean outputs. They must be exact, except where a tie leaves a choice."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from gradoracle._core import arrays
from gradoracle._core.answers import Target
from gradoracle._core.arrays import Array
from gradoracle._core.case import Case, Part
from gradoracle._core.report import Cause, Check, Finding, Report, Verdict, worst
from gradoracle._core.thresholds import MIN_CHECKED_SHARE

Integers = Callable[[Sequence[Array]], Sequence[Target]]
"""Gives the targets for a candidate's integer outputs, each with a `low` and a `high`."""
_MISSED_TIES = 0.01
"""Ties are found by sampling. Among very many, this share may go unfound."""


def with_integers(
    report: Report,
    case: Case,
    results: Sequence[Array],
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


def _compare(case: Case, part: Part, got: Array, target: Target) -> tuple[Finding | None, int]:
    """Return the finding if there is one, and how many elements were checked."""
    value, known = target.value, {**part._asdict(), "verdict": Verdict.WRONG}
    if got.shape != value.shape:
        detail = f"got shape {got.shape}, expected {value.shape}"
        return Finding(
            **known, cause=Cause.SHAPE, detail=detail, got=got.shape, expected=value.shape
        ), 0
    if not got.size:
        return None, 0
    counts = arrays.measure(_differences, got, value, target.low, target.high)
    failing, differing, free, first, own, right = map(int, counts)
    if failing <= _MISSED_TIES * differing:
        return None, got.size - free - failing
    which = (part.output or 0) - case.outputs
    found = Finding(
        **known,
        cause=Cause.FORWARD,
        detail=f"integer or boolean output {which} differs, and no tie explains it",
        index=tuple(map(int, np.unravel_index(first, got.shape))),
        got=own,
        expected=right,
        allowed=0.0,
        failed=failing,
        size=got.size,
    )
    return found, got.size - free


def _differences(xp: Any, got: Array, value: Array, low: Array, high: Array) -> list[Array]:
    failing, differing = (got < low) | (got > high), got != value
    counts = map(xp.sum, (failing, differing, differing & (low == -np.inf)))
    first = xp.argmax(failing)
    return [*counts, first, got.reshape(-1)[first], value.reshape(-1)[first]]
