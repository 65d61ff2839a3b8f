"""The examples run as their first lines say, and each notices a fault planted in its kernel."""

import os
import re
import runpy
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from gradoracle import GradientError

EXAMPLES = Path(__file__).parents[1] / "examples"


@pytest.fixture
def examples(tmp_path):
    ignored = shutil.ignore_patterns("golden", "__pycache__")
    return shutil.copytree(EXAMPLES, tmp_path / "examples", ignore=ignored)


def plant(path, sound, faulty, target=None):
    source = path.read_text()
    assert source.count(sound) == 1
    (target or path).write_text(source.replace(sound, faulty))


def run(folder, *command):
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    # Loading other plugins would only cost time.
    environment = os.environ | {"PATH": path, "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    return subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)


@pytest.mark.slow
def test_fused_function_under_pytest(examples):
    sound, faulty = examples / "test_fused_rms_norm.py", examples / "test_faulty.py"
    plant(sound, "scaled - normed", "scaled + normed", faulty)
    options = ["-v", "--tb=no", "-k", "test_fused_rms_norm.py or order1"]
    lines = run(examples, "pytest", *options, sound, faulty).stdout.splitlines()
    outcomes = [line.split()[1] for line in lines if line.startswith("test_")]
    assert outcomes == ["PASSED"] * 8 + ["FAILED"] * 4


def test_c_kernel_through_ctypes(examples, capsys):
    if not shutil.which("cc"):
        pytest.skip("needs a C compiler")
    program = str(examples / "c_kernel" / "check_silu.py")
    runpy.run_path(program)
    assert capsys.readouterr().out.startswith("pass: silu(float32[1001])")
    plant(examples / "c_kernel" / "silu.c", "(1.0f - s)", "(1.001f - s)")
    with pytest.raises(GradientError, match="order 1 gradient for input 0"):
        runpy.run_path(program)


@pytest.mark.slow
def test_fixtures_in_ci(examples):
    folder = examples / "fixtures_in_ci"
    done = run(examples, "sh", folder / "ci.sh")
    assert done.returncode == 0, done.stdout + done.stderr
    assert "up to date" in done.stdout
    assert f"{len(os.listdir(folder / 'golden'))} passed" in done.stdout
    plant(folder / "check_kernels.py", "np.tanh(x) ** 2", "np.tanh(x)")
    test = runpy.run_path(str(folder / "check_kernels.py"))["test_kernel"]
    with pytest.raises(GradientError, match="wrong: tanh"):
        test(test.pytestmark[0].args[1][-1])


def test_cpp_kernel_against_fixtures(examples):
    if not shutil.which("c++"):
        pytest.skip("needs a C++ compiler")
    source = examples / "cpp_fixture" / "check_silu.cpp"
    lines = [line[5:] for line in source.read_text().splitlines() if line.startswith("//   ")]
    done = run(examples.parent, "sh", "-ec", "\n".join(lines))
    assert done.returncode == 0, done.stdout + done.stderr
    plant(source, "(1.0f - s)", "(1.001f - s)")
    done = run(examples.parent, "sh", "-ec", "\n".join(lines[1:]))
    assert done.returncode == 1
    assert " 0 failures" not in done.stdout


PARALLEL_FAULTS = {
    "none": "for 14 parameters",
    "sum-over-ranks": "every gradient is 2 times too large",
    "no-data-reduce": "gradient of this replica differs between ranks: head.weight",
    "no-tensor-reduce": "between ranks: layers.1.norm2.weight,.*\n.*wrong from layers.1.norm2 back",
    "reduce-twice": "wrong from layers.1.attention.out back, in 10 of 10",
    "mean-of-means": "every gradient is wrong.*how the batches are weighted",
    "hook": "only these gradients are wrong: layers.0.mlp.up.weight; .* 2 times too small",
    "cut-graph": "have no gradient, and should: embed.weight\n",
    "no-zero-grad": "every gradient is wrong",
    "loss-scale": "every gradient is 1,024 times too large.*scale=",
    "drifted-replica": "value of this replica differs between ranks: layers.1.norm2.weight\n",
}


@pytest.mark.slow
def test_parallel_training_under_torchrun(examples, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    launch = ["torchrun", "--standalone", "--local-addr", "127.0.0.1", "--nproc-per-node", "4"]
    done = run(examples, *launch, "parallel_training.py", *PARALLEL_FAULTS)
    assert done.returncode == 0, done.stderr
    reports = dict(text.split("\n", 1) for text in done.stdout.split("== ")[1:])
    assert list(reports) == list(PARALLEL_FAULTS)
    for fault, words in PARALLEL_FAULTS.items():
        assert reports[fault].startswith("pass") == (fault == "none"), reports[fault]
        assert re.search(words, reports[fault]), reports[fault]
