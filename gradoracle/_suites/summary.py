"""Collect the outcomes of all calls, from pytest-xdist's workers too, and list them at the end."""

from collections import Counter, defaultdict
from collections.abc import Generator
from typing import Any

import pytest

from gradoracle._core.report import printable
from gradoracle._suites.calls import REFUSED, CallOutcome


class OutcomeCollector:
    """A pytest plugin. Outcomes travel as plain data on the report of their test."""

    def __init__(self) -> None:
        self._pending: list[tuple[str, ...]] = []
        self._by_dtype: dict[str, list[tuple[str, CallOutcome]]] = defaultdict(list)

    def record(self, outcome: CallOutcome) -> None:
        self._pending.append(tuple(outcome))

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_makereport(self) -> Generator[None, Any, Any]:
        report = yield
        report.gradoracle, self._pending = self._pending, []
        return report

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        for outcome in map(CallOutcome._make, getattr(report, "gradoracle", ())):
            self._by_dtype[outcome.dtype].append((report.nodeid, outcome))

    def pytest_terminal_summary(self, terminalreporter: Any, config: pytest.Config) -> None:
        terminalreporter.section("gradoracle")
        if not self._by_dtype:
            terminalreporter.line("No test called gradcheck, gradgradcheck or check_grads.")
        unlisted = {"pass"} if config.option.verbose > 0 else {"pass", REFUSED}
        for dtype, outcomes in sorted(self._by_dtype.items()):
            counts = Counter(outcome.status for _, outcome in outcomes)
            total = f"{len(outcomes)} call" + ("" if len(outcomes) == 1 else "s")
            title = f"{total} repeated in {dtype}" if dtype else total
            listed = ", ".join(f"{count} {status}" for status, count in sorted(counts.items()))
            terminalreporter.line(f"{title}: {listed}", bold=True)
            for test, (status, reason, _) in sorted(set(outcomes)):
                if status not in unlisted:
                    terminalreporter.line(printable(f"  {status}: {test}: {reason}"))
