"""Read docs/faults-found.toml, and run its reproducers without gradoracle."""

import json
import math
import signal
import subprocess
import sys
import tempfile
import tomllib
from functools import cache
from pathlib import Path

import ml_dtypes
import mpmath
import pytest

DATA = Path(__file__).parents[2] / "docs/faults-found.toml"
FAULTS = tomllib.loads(DATA.read_text("utf-8"))
KERNEL_LIBRARIES = ("liger_kernel", "fla", "xitorch")
"""The `test` extra lacks these, so tests/real_kernels runs their reproducers."""

_RUN_EACH = """
import json, sys

sys.modules["gradoracle"] = None  # Importing it now fails.
results = []
for code in json.load(sys.stdin):
    try:
        exec(code, names := {})
        results.append(float(names["got"]))
    except Exception as error:
        results.append(f"{type(error).__name__}: {error}")
print("\\n" + json.dumps(results))
"""


def cases(frameworks):
    """A pytest parameter for each fault of these frameworks."""
    return [
        pytest.param(name, fault, id=f"{name} {fault['what']}")
        for name in frameworks
        for fault in FAULTS.get(name, ())
    ]


def closed_form(formula):
    with mpmath.workdps(60):
        return float(eval(formula, vars(mpmath).copy()))


def reproduce(codes, python):
    """Run reproducers in one new process. Each gives its number, or its error as text."""
    with tempfile.TemporaryDirectory() as folder:
        options = {"input": json.dumps(codes), "cwd": folder, "text": True, "capture_output": True}
        done = subprocess.run([python, "-c", _RUN_EACH], check=False, **options)
    if done.returncode == -signal.SIGSEGV and len(codes) == 1:
        return ["SIGSEGV"]
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout.splitlines()[-1])


@cache
def _results(framework, python):
    """Reproducers share a process, except those that end it."""
    crashing = [fault["code"] for fault in FAULTS[framework] if fault["gives"] == "SIGSEGV"]
    others = [fault["code"] for fault in FAULTS[framework] if fault["code"] not in crashing]
    results = dict(zip(others, reproduce(others, python)))
    return results | {code: reproduce([code], python)[0] for code in crashing}


def confirm(framework, fault, python=sys.executable):
    """The reproducer gives what is listed, and that is more than two roundings from right."""
    got, gives = _results(framework, python)[fault["code"]], fault["gives"]
    if isinstance(gives, str):
        assert gives in str(got)
        return
    assert not isinstance(got, str), got
    right = closed_form(fault["formula"])
    assert not abs(got - right) <= 2 * float(ml_dtypes.finfo(fault["dtype"]).eps) * abs(right)
    # What a framework gets wrong through rounding can differ a little between processors.
    slack = abs(gives - right) / 2 if math.isfinite(gives) else 0
    assert got == pytest.approx(gives, abs=slack, rel=0, nan_ok=True)
