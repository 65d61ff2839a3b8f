import gc
import os

import pytest

# Set before JAX starts. A second CPU device stands in for a GPU in the tests of placement.
os.environ.setdefault("JAX_NUM_CPU_DEVICES", "2")
# Tests run in parallel processes, among which thread pools only compete.
os.environ.setdefault("OMP_NUM_THREADS", "1")
# A full garbage collection visits every object of every imported framework, so make them rare.
gc.set_threshold(10_000)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    return _refuse_skip((yield), item)


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(collector):
    return _refuse_skip((yield), collector)


def _refuse_skip(report, node):
    """Where everything is installed, only the lack of a GPU may skip a test."""
    forbidden = os.environ.get("GRADORACLE_TEST_NO_SKIPS") and not node.get_closest_marker("gpu")
    if forbidden and report.skipped and not hasattr(report, "wasxfail"):
        report.outcome, report.longrepr = "failed", f"skipped: {report.longrepr[-1]}"
    return report
