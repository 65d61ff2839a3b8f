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

Integers = Callable[[Sequence[Array]], Sequence[Target]]
"""Gives the targets for a candidate's integer outputs, each with a `low` and a `high`."""
_MISSED_TIES = 0.01
"""Ties are found by sampling. Among very many, this share may go unfound."""


def with_integers(
    report: Report, case: Case, results: Sequence[Array], targets: Integers | None
) -> Report:
    """Add the integer outputs to a report. They are numbered after the floating ones."""
    if not (expected := targets(results) if targets else ()):
        return report._with_notes(
            "integer and boolean outputs were not compared, since the definition or fixture has "
            "none; return them from the definition to have them checked"
        )
    checks, findings, notes = [], [], []
    for k, target in enumerate(expected if len(results) == len(expected) else expected[:1]):
        part, size = Part(0, "reverse", "value", output=case.outputs + k), target.value.size
        if len(results) == len(expected):
            found, unsure = _compare(case, part, results[k], target)
        else:
            detail = f"got {len(results)} integer or boolean outputs, expected {len(expected)}"
            counts, unsure = {"got": len(results), "expected": len(expected)}, size
            found = Finding._wrong(part, Cause.SHAPE, detail, **counts)
        verdict = Verdict.WRONG if found else Verdict.INCONCLUSIVE if unsure else Verdict.PASS
        if verdict is Verdict.INCONCLUSIVE:
            notes.append(
                f"integer or boolean output {k} differs in {unsure:,} places where a tie may or "
                "may not explain it; choose inputs that lie further apart"
            )
        checks.append(Check(**part._asdict(), verdict=verdict, size=size, checked=size - unsure))
        findings += [found] if found else []
    return replace(
        report,
        verdict=worst([report.verdict, *(check.verdict for check in checks)]),
        findings=(*findings, *report.findings),
        checks=(*report.checks, *checks),
        notes=(*report.notes, *notes),
    )


def _compare(case: Case, part: Part, got: Array, target: Target) -> tuple[Finding | None, int]:
    """Return the finding if there is one, and how many elements differ with no verdict."""
    if got.shape != target.value.shape:
        return Finding._misshapen(part, got.shape, target.value.shape), got.size
    if not got.size:
        return None, 0
    counts = arrays.measure(_differences, got, target.value, target.low, target.high)
    failing, differing, free, first, own, right = map(int, counts)
    if failing <= _MISSED_TIES * differing:
        return None, free
    which = (part.output or 0) - case.outputs
    found = Finding._wrong(
        part,
        Cause.FORWARD,
        f"integer or boolean output {which} differs, and no tie explains it",
        index=tuple(map(int, np.unravel_index(first, got.shape))),
        got=own,
        expected=right,
        allowed=0.0,
        failed=failing,
        size=got.size,
    )
    return found, free


def _differences(xp: Any, got: Array, value: Array, low: Array, high: Array) -> list[Array]:
    failing, differing = (got < low) | (got > high), got != value
    counts = map(xp.sum, (failing, differing, differing & (low == -np.inf)))
    first = xp.argmax(failing)
    return [*counts, first, got.reshape(-1)[first], value.reshape(-1)[first]]
