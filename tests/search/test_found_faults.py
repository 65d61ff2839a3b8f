"""Each fault in docs/faults-found.toml shows without gradoracle, and gradoracle flags it."""

import re
import sys
from collections import Counter
from importlib.util import find_spec

import ml_dtypes  # noqa: F401 (It gives NumPy the name "bfloat16".)
import numpy as np
import pytest

import gradoracle
from tests.adapters.adapters import load
from tests.search.faults import DATA, FAULTS, KERNEL_LIBRARIES, cases, closed_form, confirm

FRAMEWORKS = [name for name in FAULTS if name not in KERNEL_LIBRARIES]


def adapter(framework):
    return load("mxnet-1.9.1" if framework == "mxnet" else framework)


@pytest.mark.parametrize(("framework", "fault"), cases(FAULTS))
def test_the_right_value_is_mpmaths(framework, fault):
    assert fault["right"] == pytest.approx(closed_form(fault["formula"]), rel=5e-4, abs=0)


def test_the_page_counts_the_faults_and_shows_every_table():
    page = DATA.with_suffix(".md").read_text("utf-8")
    assert re.findall(r"<!-- faults: (\w+) -->", page) == list(FAULTS)
    for faults in FAULTS.values():
        counts = Counter(fault["severity"] for fault in faults)
        assert set(counts) <= {"high", "medium", "low"}
        reported = sum("report" in fault for fault in faults)
        assert f"| {counts['high']} | {counts['medium']} | {counts['low']} | {reported} |" in page


def test_the_headline_counts_only_wrong_gradients_in_current_releases():
    current = [fault for name in FAULTS if name != "mxnet" for fault in FAULTS[name]]
    serious = [fault for fault in current if fault["severity"] == "high"]
    assert all(fault["order"] == 1 and isinstance(fault["gives"], float) for fault in serious)
    page = DATA.with_suffix(".md").read_text("utf-8")
    assert f"{len(serious)} wrong gradients at ordinary inputs" in page


@pytest.mark.exhaustive
@pytest.mark.parametrize(("framework", "fault"), cases(FRAMEWORKS))
def test_the_reproducer_needs_only_its_framework(framework, fault):
    python = adapter(framework).python if framework == "mxnet" else sys.executable
    if python == sys.executable and not find_spec(framework):
        pytest.skip(f"{framework} is not installed")
    confirm(framework, fault, python)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("framework", "fault"), [case for case in cases(FRAMEWORKS) if "check" in case.values[1]]
)
def test_gradoracle_flags_it(framework, fault):
    check, order, mode = fault["check"], fault["order"], fault.get("mode", "reverse")
    arrays = map(np.array, check["inputs"])
    inputs = [x if x.dtype.kind in "bi" else x.astype(fault["dtype"]) for x in arrays]
    options = {"params": check.get("params"), "order": max(order, 1), "mode": mode}
    report = gradoracle.compare(check["op"], inputs, framework=adapter(framework), **options)
    assert order in [finding.order for finding in report.findings], str(report)
