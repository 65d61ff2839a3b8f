"""The `Run` of `watch` and `check_rules`, and the `StepReport` of `check_step`."""

import os
from dataclasses import dataclass, field
from pathlib import Path

from gradoracle._core.files import write_atomically
from gradoracle._core.report import Report, printable
from gradoracle._render import model as render
from gradoracle._watch.results import OUTSIDE, ModuleResult
from gradoracle.fixtures._write import store

_SHOWN_FINDINGS = 3


def _written(file: str | os.PathLike[str], page: str) -> Path:
    Path(file).parent.mkdir(parents=True, exist_ok=True)
    write_atomically(Path(file), page.encode())
    return Path(file)


class Run:
    """What `watch` found for each module, or `check_rules` for each rule.

    A model itself has the path "", and code outside it "(outside)".
    """

    def __init__(self, results: dict[str, ModuleResult]) -> None:
        self._results = results

    @property
    def reports(self) -> dict[str, Report]:
        """The report of each module that computed a gradient of its own, and of any failure."""
        results = [r for r in self._results.values() if r.path != OUTSIDE or r.failed]
        return {r.path: r.report for r in results if r.report is not None}

    @property
    def failures(self) -> list[str]:
        """The paths of the failing modules that have no failing module below them."""
        failed = [result for result in self._results.values() if result.failed]
        return [r.path for r in failed if not any(other.is_below(r.path) for other in failed)]

    @property
    def unchecked(self) -> dict[str, str]:
        """The reason for each module that had a call which could not be judged."""
        reasons = {path: r.reason for path, r in self._results.items() if r.reason}
        if reasons or self.reports:
            return reasons
        return {"": "no backward pass went through a watched module inside the with block"}

    @property
    def ok(self) -> bool:
        """Whether every step from the loss to each `.grad` was judged, and passed."""
        return not self.failures and not self.unchecked

    def __bool__(self) -> bool:
        return self.ok

    def __repr__(self) -> str:
        return render.as_tree(list(self._results.values()), self.unchecked)

    def write_html(self, file: str | os.PathLike[str]) -> Path:
        """Write a page with the modules, their errors against depth, and where the errors lie."""
        return _written(file, render.as_html(list(self._results.values()), self.unchecked))

    def save(self, path: str, file: str | os.PathLike[str]) -> Path:
        """Store the call in which the module at `path` failed, for `fixtures.verify`."""
        if path not in self._results or not self._results[path].stored:
            raise ValueError(
                "only a failing call is kept, unless finite differences were its reference; the "
                f"failures are {self.failures}"
            )
        return store(Path(file), *self._results[path].stored)


@dataclass(frozen=True, kw_only=True, repr=False)
class StepReport(Report):
    """The `Report` of `check_step`. Each check and finding has the `name` of its parameter."""

    _results: list[ModuleResult] = field(default_factory=list, compare=False)

    def __str__(self) -> str:
        count = f"{len(self.checks):,} parameter{'s' if len(self.checks) > 1 else ''}"
        lines = [f"{self.verdict}: the step's gradients for {count}", *self.notes]
        lines += map(str, self.findings[:_SHOWN_FINDINGS])
        if len(self.findings) > _SHOWN_FINDINGS:
            lines.append(f"{len(self.findings) - _SHOWN_FINDINGS:,} more are in .findings")
        return printable("\n".join([*lines, self._coverage()]))

    def write_html(self, file: str | os.PathLike[str]) -> Path:
        """Write a page with the modules, their errors against depth, and where the errors lie."""
        return _written(file, render.as_html(self._results, {}, self.notes))
