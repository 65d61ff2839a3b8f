"""Run the tests of the GPU path in several processes, until a deadline."""

import json
import os
import signal
import subprocess
import sys
import tempfile
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import pytest

from benchmarks.gpu import plugin

ROOT = Path(__file__).parents[2]
FILES = [  # Those that compile longest come first, so that no process ends long after the rest.
    "tests/real_kernels/test_linear_attention.py",
    "tests/gpu/test_models.py",
    "tests/gpu/test_vendor_kernels.py",
    "tests/gpu/test_routes.py",
    "tests/oracle/test_devices.py",
    "tests/real_kernels/test_liger.py",
    "tests/real_kernels/test_pallas.py",
    "tests/real_kernels/test_interpreter.py",
]
_SETTINGS = {
    "GRADORACLE_TEST_NO_SKIPS": "1",  # A missing package is a failure.
    "TORCHINDUCTOR_COMPILE_THREADS": "1",  # Each process would start a pool of its own.
    "XLA_PYTHON_CLIENT_PREALLOCATE": "false",  # The processes share one GPU.
}


class Outcome(NamedTuple):
    """How a test ended."""

    test: str
    outcome: str
    """One of "passed", "failed", "skipped", "known" for an expected failure, and "left out"."""
    detail: str = ""
    peak: int = 0
    """The most bytes that its process had used on the device by then."""


def _run_until(command: list[str], environment: dict[str, str], seconds: float) -> int | None:
    """Return a command's exit status, or stop it and its workers in time and return None."""
    process = subprocess.Popen(command, cwd=ROOT, env=environment, start_new_session=True)
    try:
        return process.wait(seconds)
    except subprocess.TimeoutExpired:
        return None
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def run_tests(device: str, keywords: str, jobs: int, seconds: float) -> list[Outcome]:
    """Run the tests that match a pytest `-k` expression, and account for each of them."""
    command = [sys.executable, "-m", "pytest", "-p", plugin.__name__, *FILES, "-k", keywords]
    # Unlike the default, `loadgroup` deals the first tests out one at a time.
    command += ["-m", "", "-n", str(jobs), "--dist", "loadgroup", "--continue-on-collection-errors"]
    command += ["-q", "--tb=short", "--no-summary"]
    with tempfile.NamedTemporaryFile("r") as log:
        environment = os.environ | _SETTINGS | {plugin.LOG: log.name, plugin.DEVICE: device}
        environment.pop("PYTEST_XDIST_WORKER", None)  # A test may have started this command.
        status = _run_until(command, environment, seconds)
        entries = [json.loads(line) for line in log if line.endswith("\n")]
    ended = {entry["test"]: Outcome(**entry) for entry in entries if "test" in entry}
    planned = next((entry["planned"] for entry in entries if "planned" in entry), ["all tests"])
    reason = "the deadline passed" if status is None else "pytest stopped early"
    outcomes = [*ended.values()]
    outcomes += [Outcome(test, "left out", reason) for test in planned if test not in ended]
    if status not in (None, pytest.ExitCode.OK, pytest.ExitCode.TESTS_FAILED):
        problem = f"it ended with status {status}" if planned else f"no test matches {keywords!r}"
        outcomes.append(Outcome("pytest", "failed", problem))
    return outcomes
