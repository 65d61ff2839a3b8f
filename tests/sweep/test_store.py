"""Stored answers change no result, and are never used for another question."""

import os

import numpy as np
import pytest
import torch

import gradoracle
from gradoracle._catalogue import lookup
from gradoracle._core import folders
from gradoracle._core.samples import Drawn
from gradoracle._sweep import store
from gradoracle._sweep.execute import _drawn, execute
from gradoracle._sweep.plan import plan
from gradoracle._sweep.results import split
from gradoracle._sweep.store import Store
from gradoracle._sweep.tasks import Settings
from gradoracle.adapters.torch import Torch
from tests.kernels import tampered
from tests.sweep.harness import Site

SETTINGS = Settings("torch")


def sweep(folder, op="sin", dtypes=("float64",), settings=SETTINGS, adapter=None):
    tasks, adapter = plan([lookup(op)], dtypes, [0]), adapter or Torch()
    return [r for task in tasks for r in execute(settings, adapter, Store(folder), task)]


def verdicts(results):
    return {result.verdict for result in results}


def with_sin(function):
    return type("Changed", (Torch,), {"operators": {"sin": function}})()


def forbid_tracing(monkeypatch):
    def refuse(*arguments):
        raise AssertionError("the oracle ran")

    monkeypatch.setattr("gradoracle._derivatives.definition.trace", refuse)


@pytest.mark.parametrize("op", ["max", "maximum", "det", "embedding", "top_k", "sqrt"])
def test_a_second_sweep_needs_no_oracle_and_says_what_compare_does(op, tmp_path, monkeypatch):
    settings, dtypes = Settings("torch", order=2), ["bfloat16", "float64", "complex64"]
    first = sweep(tmp_path, op, dtypes, settings)
    task = plan([lookup(op)], ["float64"], [0])[0]
    drawn = _drawn(op, "float64", 0)[0]
    report = gradoracle.compare(op, drawn.inputs, framework="torch", order=2, params=drawn.params)
    direct = split(report, dtype="float64", sample=task.sample, mode="reverse")

    forbid_tracing(monkeypatch)
    second = sweep(tmp_path, op, dtypes, settings)
    assert repr(second) == repr(first)
    assert "pass" in verdicts(second)
    assert all(result in second for result in direct if not result.failed)


def test_the_framework_is_judged_afresh(tmp_path, monkeypatch):
    assert verdicts(sweep(tmp_path)) == {"pass"}
    flipped, narrow = with_sin(tampered(torch.sin, torch.neg)), with_sin(lambda x: x.float().sin())
    assert verdicts(sweep(tmp_path, adapter=flipped)) == {"wrong"}
    first = sweep(tmp_path, adapter=narrow)
    assert verdicts(first) == {"imprecise"} and "passes with precision='float32'" in repr(first)
    forbid_tracing(monkeypatch)  # The failures have stored the lower precisions too.
    assert repr(sweep(tmp_path, adapter=narrow)) == repr(first)
    assert verdicts(sweep(tmp_path)) == {"pass"}


def test_every_difference_is_another_entry(tmp_path, monkeypatch):
    x = np.array([[0.5, 0.25], [1.0, 2.0]])

    def ask(op="softmax", x=x, axis=0, seed=0, adapter="torch", **settings):
        drawn, adapter = Drawn("", [x], {"axis": axis}), gradoracle.adapter(adapter)
        Store(tmp_path).ask(lookup(op), drawn, seed, Settings("", **settings), adapter)
        return len(os.listdir(tmp_path))

    assert ask() == ask() == 1
    changes = [{"op": "log_softmax"}, {"axis": 1}, {"seed": 1}, {"adapter": "jax"}, {"order": 2}]
    changes += [{"mode": "forward"}, {"strict": True}, {"precision": "tf32"}, {"device": "cpu:1"}]
    arrays = [np.nextafter(x, 9), x.astype("float32"), x.reshape(1, 4), np.asfortranarray(x)]
    changes += [{"x": array} for array in arrays]
    assert [ask(**change) for change in changes] == list(range(2, 2 + len(changes)))
    monkeypatch.setattr(store, "_fingerprint", lambda: b"another release")
    assert ask() == 2 + len(changes)


@pytest.mark.parametrize("damage", ["empty", "cut", "flip", "swap"])
def test_a_damaged_file_is_written_again(damage, tmp_path):
    first = sweep(tmp_path)
    whole = {path: path.read_bytes() for path in tmp_path.iterdir()}
    for (path, data), other in zip(whole.items(), np.roll(list(whole), 1)):
        flipped = data[:-1] + bytes([data[-1] ^ 64])
        path.write_bytes(
            {"empty": b"", "cut": data[:-8], "flip": flipped, "swap": whole[other]}[damage]
        )
    assert sweep(tmp_path) == first
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == whole


def test_a_folder_that_cannot_be_used_costs_only_time(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "file"))
    assert folders.folder("answers") is None
    assert sweep(tmp_path / "deleted") == sweep(tmp_path / "file") == sweep(None)


def test_the_folder_is_trimmed_as_it_grows(tmp_path, monkeypatch):
    monkeypatch.setattr(folders, "LIMIT", 50_000)
    kept, adapter = Store(tmp_path), Torch()
    for task in plan([lookup("sin")], ["float64"], range(20)):
        execute(SETTINGS, adapter, kept, task)
    assert 25_000 < sum(path.stat().st_size for path in tmp_path.iterdir()) < 50_000 * 9 / 8


@pytest.mark.slow
def test_the_command_keeps_answers_unless_told_not_to(tmp_path):
    (tmp_path / "site").mkdir()
    site, cache = Site(tmp_path / "site"), tmp_path / "cache"
    _, _, without = site.check("--ops sinh --dtypes float32 --no-cache")
    assert not cache.exists()
    assert site.check("--ops sinh --dtypes float32")[2] == without
    assert os.listdir(cache / "gradoracle" / "answers")
    assert site.check("--ops sinh --dtypes float32")[2] == without
