"""`python -m benchmarks.gpu`, on a small selection and on the CPU."""

import os
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest

from tests.gpu.recordings import verify

pytestmark = pytest.mark.slow


def run(*arguments):
    return subprocess.run(
        [sys.executable, "-m", "benchmarks.gpu", "--jobs", "1", *arguments],
        cwd=Path(__file__).parents[2],
        env=os.environ | {"CUDA_VISIBLE_DEVICES": ""},
        capture_output=True,
        text=True,
    )


@pytest.mark.skipif(
    not all(map(find_spec, ["triton", "liger_kernel", "fla"])), reason="it needs Triton's libraries"
)
def test_a_selection_is_tested_timed_and_recorded(tmp_path):
    chosen = "aten/softmax-bfloat16 or cudnn/causal-float16 or (hosts_verdict and matmul-tiled)"
    options = ["-k", chosen, "--workloads", "rms_norm", "--record", str(tmp_path)]
    done = run("--device", "cpu", "--deadline", "3600", *options)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "3 passed, 0 failed, 0 failed as expected, 1 skipped, 0 left out" in done.stdout
    assert "cudnn/causal-float16" in done.stdout.partition("Skipped")[2]
    assert "Repeated check, RMS norm" in done.stdout and "added memory" in done.stdout
    (recording,) = tmp_path.iterdir()
    assert verify(recording).ok


def test_what_the_deadline_leaves_out_is_named():
    done = run("--device", "cpu", "--deadline", "0", "--workloads", "attention")
    assert done.returncode == 1, done.stdout + done.stderr
    left_out = done.stdout.partition("Left out")[2]
    assert "the timing of attention" in left_out and "all tests" in left_out


def test_a_missing_gpu_is_an_error():
    done = run()
    assert done.returncode == 2 and "PyTorch finds no CUDA device" in done.stderr
