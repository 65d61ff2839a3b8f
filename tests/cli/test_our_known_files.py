"""The known-failures files in known/ excuse what they list, and nothing in them is stale."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

KNOWN = Path(__file__).parents[2] / "known"


@pytest.mark.parametrize(("framework", "ops"), [("torch", "power,sinc,ldexp"), ("jax", "i0")])
@pytest.mark.slow
def test_some_entries(framework, ops, tmp_path):
    command = f"-m gradoracle check {framework} --ops {ops} --order 3 --dtypes float32".split()
    files = ["--known", KNOWN / f"{framework}.toml", "--json", tmp_path / "results.json"]
    done = subprocess.run([sys.executable, *command, *files], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout
    results = json.loads((tmp_path / "results.json").read_text())
    assert results["counts"]["known"] > 0 and not results["stale"]
