"""A pytest plugin that selects the tests of the GPU path, and logs them as they end.

Each line of the log is a JSON object. It is written at once, so the log outlasts a deadline.
"""

import json
import os
from collections.abc import Generator
from typing import Any

import pytest

LOG, DEVICE = "GRADORACLE_GPU_LOG", "GRADORACLE_GPU_DEVICE"
"""The environment variables that name the log's file and the device."""


def _log(**entry: Any) -> None:
    if "PYTEST_XDIST_WORKER" not in os.environ:  # The workers' reports all reach the controller.
        with open(os.environ[LOG], "a") as file:
            print(json.dumps(entry), file=file)


def _is_chosen(item: pytest.Item) -> bool:
    """Whether a test needs CUDA, or uses the CPU only for want of it."""
    params = item.callspec.params if hasattr(item, "callspec") else {}
    return bool(item.get_closest_marker("gpu")) or params.get("device") == "cpu"


def pytest_collection_modifyitems(items: list[pytest.Item]) -> None:
    items[:] = filter(_is_chosen, items)


def pytest_xdist_node_collection_finished(ids: list[str]) -> None:
    _log(planned=ids)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport() -> Generator[None, pytest.TestReport, pytest.TestReport]:
    from benchmarks import memory  # Not before the tests have chosen JAX's settings.

    report = yield
    report.peak_bytes = memory.peak(os.environ[DEVICE])
    return report


def pytest_collectreport(report: pytest.CollectReport) -> None:
    if not report.passed:
        _log_report(report)


def pytest_runtest_logreport(report: pytest.TestReport) -> None:
    if report.when == "call" or not report.passed:
        _log_report(report)


def _log_report(report: Any) -> None:
    outcome, detail = report.outcome, report.longreprtext
    if report.skipped and hasattr(report, "wasxfail"):
        outcome, detail = "known", report.wasxfail
    elif report.skipped:
        detail = report.longrepr[-1].removeprefix("Skipped: ")
    peak = getattr(report, "peak_bytes", 0)  # A crashed worker tells none.
    _log(test=report.nodeid, outcome=outcome, detail=detail, peak=peak)
