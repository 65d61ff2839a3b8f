"""What release 0.2.0 documented still runs, and the files that it wrote still read.

Everything beside this file comes from that release, so never edit it or write it again. docs/ has
the Python blocks of its pages that need only PyTorch and JAX, and examples/ two of its examples,
which pytest collects as they are. Nothing here pins a bound, since bounds may improve.
"""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
from click.testing import CliRunner

import gradoracle
from gradoracle.cli import main
from tests import test_docs
from tests.fixtures.files import assert_tells_sound_from_faulty

HERE = Path(__file__).parent
KERNELS = {
    "layer_norm": lambda x, weight, bias: torch.layer_norm(x, (5,), weight, bias),
    "max": lambda x, axis: x.max(axis).values,  # Unlike the oracle, it favours one tied element.
    "multiply": torch.multiply,
    "softmax": lambda x, axis: x.softmax(axis),
    "tanh": torch.tanh,
}
PINNED = {
    *("format", "framework", "op", "dtype", "dtypes", "shapes", "params", "sample", "seed"),
    *("order", "mode", "kind", "wrt", "output", "size", "verdict", "cause", "command"),
}
"""The keys of a report whose values depend neither on bounds nor on wording."""


def assert_compatible(old, new, path="report"):
    """Every key of `old` is in `new` with the same type. More keys may have been added."""
    if path.rpartition(".")[2] in PINNED:
        assert new == old, path
    elif old is not None and new is not None:
        assert type(new) is type(old), path
    if isinstance(old, dict):
        for key, value in old.items():
            assert_compatible(value, new[key], f"{path}.{key}")
    elif path.endswith(("results", "findings", "checks")):
        for k, pair in enumerate(zip(old, new, strict=True)):
            assert_compatible(*pair, f"{path}[{k}]")


def released_report(name):
    return json.loads((HERE / "reports" / name).read_text())


@pytest.mark.slow
@pytest.mark.parametrize(
    ("page", "needs", "blocks"), list(test_docs.examples(sorted(HERE.glob("docs/*.md"))))
)
def test_documented_examples(page, needs, blocks, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    test_docs.run_blocks(page, needs, blocks, monkeypatch, capsys)


@pytest.mark.parametrize("name", KERNELS)
def test_fixtures(name):
    assert_tells_sound_from_faulty(HERE / "fixtures" / f"{name}.safetensors", KERNELS[name])


def test_the_report_of_compare():
    flipped = (np.sin, lambda v, x: -v * np.cos(x))
    report = gradoracle.compare("sin", [[0.5, -0.3]], framework="numpy", candidate=flipped, seed=0)
    assert_compatible(released_report("compare.json"), json.loads(json.dumps(report.to_dict())))


def test_the_report_of_a_sweep_and_its_known_failures(tmp_path):
    """PyTorch's second derivative of sinc is NaN at 0, and the released file lists that."""
    known, report, rewritten = HERE / "reports/known.toml", tmp_path / "json", tmp_path / "toml"
    line = "check torch --ops sinc,max --dtypes bfloat16,float64 --order 2 --seed 0 --no-cache"
    files = ["--known", known, "--json", report, "--write-known", rewritten]
    done = CliRunner().invoke(main, [*line.split(), *map(str, files)])
    assert done.exit_code == 0, done.output
    old, new = released_report("sweep.json"), json.loads(report.read_text())
    for result in old["results"]:  # A pass now needs a power under 100%.
        if result["verdict"] == "pass" and result["power"] >= 1:
            result["verdict"] = "inconclusive"
    assert_compatible(old, new)
    assert new["counts"]["known"] == old["counts"]["wrong"] > 0
    assert rewritten.read_text() == known.read_text()
