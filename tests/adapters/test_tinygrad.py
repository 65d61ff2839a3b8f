"""tinygrad."""

import os
import subprocess
import sys

import mpmath
import numpy as np
import pytest

from gradoracle import adapter, compare

tinygrad = pytest.importorskip("tinygrad")

X = np.array([0.5, -0.3, 2.0], np.float32)


@pytest.mark.parametrize(("op", "function"), [("erf", mpmath.erf), ("arcsin", mpmath.asin)])
def test_the_known_zero_slopes_are_wrong(op, function):
    report = compare(op, [[0.0]], framework="tinygrad", cotangents=[np.ones(1)])
    (finding,) = [finding for finding in report.findings if finding.order == 1]
    assert (report.verdict, finding.got) == ("wrong", 0)
    assert finding.expected == pytest.approx(float(mpmath.diff(function, 0)), rel=1e-14)


def test_tensors_name_their_framework_and_keep_their_device():
    devices = set()

    def kernel(x):
        devices.add(x.device)
        return x * x * tinygrad.Tensor([1.0])

    report = compare("square", [tinygrad.Tensor(X, "PYTHON")], candidate=kernel, order=2)
    assert (report.verdict, report.framework, devices) == ("pass", "tinygrad", {"PYTHON"})


def test_a_scalar_is_not_confused_with_an_equal_constant():
    def function(a, b):
        return 0.5 * a + b * b

    assert compare(function, [0.5, 0.5], candidate=function, framework="tinygrad", order=2).ok


def test_a_kernel_may_update_its_argument():
    def kernel(x):
        x *= x
        return x

    assert compare("square", [X], candidate=kernel, framework="tinygrad").ok


def test_a_detached_result_has_a_missing_gradient():
    report = compare("square", [X], candidate=lambda x: (x * x).detach(), framework="tinygrad")
    assert [finding.cause for finding in report.findings] == ["missing"]


def test_an_unknown_device_is_named():
    with pytest.raises(ValueError, match="tinygrad cannot use the device 'abacus'"):
        adapter("tinygrad", device="abacus")


def test_without_clang_it_interprets_and_leaves_the_settings_alone(tmp_path):
    script = """
import os, gradoracle, tinygrad.helpers
print(gradoracle.compare("square", [[0.5, 3.0]], framework="tinygrad", order=2))
assert "DEV" not in os.environ and not tinygrad.helpers.DEV.device
"""
    environment = {k: v for k, v in os.environ.items() if k not in ("DEV", "CC")}
    environment.update(PATH=str(tmp_path), XDG_CACHE_HOME=str(tmp_path))
    result = subprocess.run(
        [sys.executable, "-c", script], env=environment, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr
    assert result.stdout.startswith("pass")
    assert "Python interpreter" in result.stdout
