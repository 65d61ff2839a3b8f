"""Judge recorded arrays, and keep what the page and a fixture need. It needs no framework."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from gradoracle._candidate import results
from gradoracle._core.answers import Oracle
from gradoracle._core.arrays import Array
from gradoracle._core.blocks import BLOCK, blocks
from gradoracle._core.case import Case, Part
from gradoracle._core.report import FAILURES, Report, Verdict
from gradoracle._core.thresholds import ELEMENT_SIGMAS
from gradoracle._diagnosis.window import Window
from gradoracle._driver.check import report_on
from gradoracle._watch.results import ModuleResult

_PICTURE = 48
"""The most rows and columns in the picture of a tensor's errors."""


class Judged(NamedTuple):
    """A report, with what the page and a fixture need."""

    report: Report
    errors: dict[Part, float]
    """The relative error of each gradient that is more than noise."""
    pictures: dict[Part, list[list[float]]]
    stored: tuple[Case, Any] | None = None

    def add_to(self, result: ModuleResult) -> None:
        report = self.report
        parts = [check._part for check in report.checks]
        errors = [self.errors[part] for part in parts if part in self.errors]
        result.error = max([result.error or 0.0, *errors]) or None
        if report.verdict in FAILURES and not result.failed:
            result.stored = self.stored
            result.picture = self.pictures.get(report.findings[0]._part, [])
        elif report.verdict not in FAILURES and not report.ok:
            result.reason = f"the check was {report.verdict}: {'; '.join(report.notes)}"
        result.add(report)


@np.errstate(all="ignore")
def conclude(
    observed: results.Results, got: Mapping[Part, Array | None], oracle: Oracle, definition: Any
) -> Judged:
    """Add arrays to results that have none yet, and judge them. None is zeros."""
    arrays = dict(got)
    for part, y in arrays.items():
        observed.add(results.Result(part, y, run=arrays))
    report, summaries, passing = report_on(observed, oracle)
    errors, pictures, failed = {}, {}, {found._part for found in report.findings}
    for own, summary in summaries.items():
        if own.part.order and (piece := summary.window):
            first = piece.block(blocks(piece.value.shape, BLOCK)[0])
            window = Window.of(own.got, replace(summary, window=first))
            resolved = np.linalg.norm(window.nearest) > np.linalg.norm(window.sigma)
            if resolved and window.relative_error < np.inf:
                errors[own.part] = window.relative_error
        if own.part in failed and summary.window:
            pictures[own.part] = _picture(Window.of(own.got, summary))
    report = _imprecise(report) if passing else report
    return Judged(report, errors, pictures, (observed.case, definition))


def _imprecise(report: Report) -> Report:
    """Change every failing verdict to `imprecise`, since narrower arithmetic explains it."""

    def milder(part: Any) -> Any:
        return replace(part, verdict=Verdict.IMPRECISE) if part.verdict in FAILURES else part

    return milder(report._with_parts(milder))


def _picture(window: Window) -> list[list[float]]:
    ratio = (window.ratio / ELEMENT_SIGMAS).clip(max=1e9).reshape(window.got.shape)
    ratio = ratio.reshape(-1, ratio.shape[-1] if ratio.ndim else 1)
    for axis, length in enumerate(ratio.shape):
        ratio = np.maximum.reduceat(ratio, range(0, length, -(-length // _PICTURE)), axis)
    return ratio.astype(float).round(2).tolist()
