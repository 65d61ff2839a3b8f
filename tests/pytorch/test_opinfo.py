"""`gradoracle check torch --opinfo`. The whole sweep is a step of .ci/run."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import gradoracle
from gradoracle._sweep import opinfo

KNOWN = Path(__file__).parents[2] / "known" / "torch-opinfo.toml"


@pytest.mark.slow
def test_a_sweep_with_a_known_failure(tmp_path):
    pytest.importorskip("expecttest")
    ops = "fft.rfft,linalg.svd,nn.functional.max_unpool1d,to_sparse"
    command = f"-m gradoracle check torch --ops {ops} --opinfo --dtypes float32 --samples 2"
    files = ["--known", KNOWN, "--json", tmp_path / "results.json"]
    done = subprocess.run(
        [sys.executable, *command.split(), *files], capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr
    results = json.loads((tmp_path / "results.json").read_text())["results"]
    verdicts = {(r["op"].removeprefix("opinfo:"), r["verdict"]) for r in results}
    assert verdicts >= {
        ("fft.rfft", "pass"),
        ("linalg.svd", "pass"),
        ("nn.functional.max_unpool1d", "wrong"),
        ("to_sparse", "pass"),
    }


def test_a_composition_of_ours_is_not_called_pytorchs():
    x = torch.linspace(0.5, 2, 4)
    assert "gradoracle's own composition" in str(gradoracle.compare("cbrt", [x]))
    assert not gradoracle.compare("sqrt", [x]).notes


@pytest.mark.parametrize(("name", "end"), [("sinn", "mean 'opinfo:sin'?"), ("?" * 30, "gradient")])
def test_an_unknown_entry_gets_a_hint_only_if_one_is_near(name, end, monkeypatch):
    monkeypatch.setattr(opinfo, "entries", lambda: {"opinfo:sin": None})
    with pytest.raises(ValueError) as caught:
        opinfo.plan([name], [], [0], None, None)
    assert str(caught.value).endswith(end)
