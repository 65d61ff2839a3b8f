"""`gradoracle bench`. No test here asserts a speed."""

import json
import math
import re
from pathlib import Path

import numpy as np
import pytest
from click.testing import CliRunner

from gradoracle._bench import run, worker
from gradoracle._bench.plan import draw_work
from gradoracle._bench.rows import JITTED, ORACLE, BenchOptions, Row, Work
from gradoracle._bench.worker import Request
from gradoracle._catalogue import lookup
from gradoracle.cli import main

X = np.linspace(-0.9, 0.9, 50)
SINE = Work("sin", (X,), {}, (0,), None)


def request(framework, expected, work=SINE, order=2, memory_limit=math.inf):
    row = Row(work.op, work.size, order, framework, "skipped")
    return Request(row, work, None, expected, memory_limit)


def invoke(line):
    return CliRunner().invoke(main, ["bench", *line.split()])


@pytest.mark.slow
def test_the_command_gives_a_table_json_and_a_plot(tmp_path):
    pytest.importorskip("autograd")
    pytest.importorskip("matplotlib")
    files = f"--json {tmp_path}/rows.json --plot {tmp_path}/rows.svg"
    done = invoke(f"--ops TANH --order 2 --sizes 1e2 --frameworks autograd {files}")
    assert done.exit_code == 0, done.output
    assert "tanh, 100 elements" in done.output
    rows = json.loads((tmp_path / "rows.json").read_text())["results"]
    assert [(row["order"], row["framework"], row["status"]) for row in rows] == [
        (order, name, "ok") for order in (1, 2) for name in (ORACLE, "autograd")
    ]
    for row in rows:
        assert row["compile_seconds"] == max(row["cold_seconds"] - row["warm_seconds"], 0)
        assert row["warm_seconds"] > 0 and row["peak_bytes"] >= 0
    assert "autograd" in (tmp_path / "rows.svg").read_text()


KERNELS = """
import jax
import numpy as np

@jax.custom_jvp
def cosine(x):
    return jax.numpy.cos(x)

@jax.custom_jvp
def sine(x):
    return jax.numpy.sin(x)

cosine.defjvps(lambda t, y, x: t * jax.numpy.sin(x))  # The sign is wrong.
sine.defjvps(lambda t, y, x: t * cosine(x))
pair = np.sin, lambda grad, x: grad * np.cos(x)
"""


@pytest.fixture
def kernels(tmp_path, monkeypatch):
    (tmp_path / "my_kernels.py").write_text(KERNELS)
    monkeypatch.chdir(tmp_path)


@pytest.mark.usefixtures("kernels")
def test_a_candidate_is_timed_beside_the_framework_with_a_verdict_for_each_order(monkeypatch):
    monkeypatch.setattr(run, "ask", lambda request, _: worker.measure(request))  # No new process.
    kernel = "--ops sin --candidate my_kernels.py:sine --frameworks jax.jit"
    done = invoke(f"{kernel} --order 2 --dtype bf16 --shapes 4x25 --json rows.json")
    assert done.exit_code == 1, done.output
    document = json.loads(Path("rows.json").read_text())
    rows = document["results"]
    assert document["dtype"] == "bfloat16"
    assert [row["verdict"] for row in rows] == [None, "pass", "pass", None, "pass", "wrong"]
    assert [row["candidate"] for row in rows] == [None, None, "my_kernels.py:sine"] * 2
    assert all(row["warm_seconds"] > 0 and row["size"] == 100 for row in rows)
    assert "cause: sign" in rows[-1]["note"]
    assert re.search(r"2 +sine \(jax.jit\) +wrong +[\d.]+ m?s", done.output)


DEFINITIONS = """
import gradoracle, jax.numpy as jnp, torch

def snake(x, a):
    return x + jnp.sin(a * x) ** 2

def plain(x):
    return torch.cumsum(x.sin(), 0)

recorded = gradoracle.from_torch(plain)
"""


@pytest.mark.parametrize(
    ("options", "frameworks"),
    [("snake", [ORACLE, JITTED, "jax"]), ("recorded --dtype float32", [ORACLE, "torch"])],
)
@pytest.mark.usefixtures("kernels")
def test_a_definition_is_timed_in_its_own_framework(options, frameworks, monkeypatch):
    monkeypatch.setattr(run, "ask", lambda request, _: worker.measure(request))
    Path("own.py").write_text(DEFINITIONS)
    done = invoke(f"--ops own.py:{options} --order 2 --sizes 9 --json rows.json")
    assert done.exit_code == 0, done.output
    rows = json.loads(Path("rows.json").read_text())["results"]
    assert [(row["framework"], row["status"]) for row in rows] == [
        (f, "ok") for f in frameworks
    ] * 2


@pytest.mark.parametrize(("name", "message"), [("plain", "from_torch"), ("b", "defines no 'b'")])
@pytest.mark.usefixtures("kernels")
def test_an_unusable_definition_is_explained(name, message):
    Path("own.py").write_text(DEFINITIONS)
    done = invoke(f"--ops own.py:{name}")
    assert done.exit_code == 2 and message in done.output


@pytest.mark.usefixtures("kernels")
def test_a_candidate_is_found_in_the_working_directory():
    done = invoke("--ops sin --candidate my_kernels:pair --frameworks numpy --order 1 --sizes 9")
    assert done.exit_code == 0, done.output
    assert re.search(r"pair \(numpy\) +pass", done.output)


@pytest.mark.usefixtures("kernels")
def test_a_candidate_that_cannot_be_loaded_is_no_success():
    done = invoke("--ops sin --candidate my_kernels:cos --frameworks numpy --order 1 --sizes 9")
    assert done.exit_code == 2
    assert "could not be timed and checked: ValueError: my_kernels defines no 'cos'" in done.output


@pytest.mark.parametrize("framework", [JITTED, "jax"])
def test_only_right_results_are_timed(framework):
    right, _ = worker.measure(request(framework, [-np.sin(X)]))
    assert right.status == "ok"
    nearly = -np.sin(X) * np.where(X > 0.89, 1.001, 1)
    wrong, _ = worker.measure(request(framework, [nearly]))
    assert (wrong.status, wrong.cold_seconds, wrong.warm_seconds) == ("differs", None, None)
    assert wrong.note.startswith("1 of 50 elements")


@pytest.mark.parametrize("got", [np.full(3, np.nan), np.ones(1), np.zeros(3)])
def test_nan_a_wrong_shape_and_zero_differ(got):
    assert worker.disagreement([got], [np.ones(3)])
    assert worker.disagreement([got], [np.full(3, np.nan)])


def test_an_operator_that_is_not_elementwise_grows_and_is_checked():
    work = draw_work(lookup("layer_norm"), 2000, BenchOptions(2, []))
    assert 1500 < work.size < 2500
    row, expected = worker.measure(request(ORACLE, None, work))
    assert row.status == "ok" and abs(expected[0]).max() > 1e-3
    assert worker.measure(request(JITTED, expected, work))[0].status == "ok"


def test_a_timeout_costs_a_row_and_spares_the_higher_orders():
    rows = list(run.run([lookup("sin")], [10], BenchOptions(2, ["jax"], timeout=1e-3)))
    assert [row.status for row in rows] == ["timeout", "skipped", "skipped", "skipped"]
    assert rows[2].note == "timeout at order 1"
    done = invoke("--order 1 --sizes 10 --timeout 0.001")
    assert done.exit_code == 2 and "nothing could be timed" in done.output


def test_running_out_of_memory_costs_a_row():
    assert run.ask(request("jax", [X], memory_limit=1), 100)[0].status == "memory"


def test_a_crash_costs_a_row(tmp_path):
    (tmp_path / "fatal.py").write_text("import os; os._exit(7)")
    row, _ = run.ask(request("jax", [X], SINE._replace(op=f"{tmp_path}/fatal.py:kernel")), 100)
    assert (row.status, row.note) == ("error", "the process ended with status 7")


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("--order 17", "from 1 to 16"),
        ("--sizes 0", "whole numbers"),
        ("--sizes 1.5", "whole numbers"),
        ("--sizes inf", "whole numbers"),
        ("--sizes 1e12", "the budget is"),
        ("--ops tanhh", "did you mean 'tanh'"),
        ("--frameworks theano", "not an installed framework"),
        ("--device cuda:99", "cannot use the device"),
        ("--candidate sine --ops sin", "module:function"),
        ("--candidate a:b --frameworks jax", "the one operator"),
        ("--candidate a:b --ops sin", "the one framework"),
        ("--candidate a:b --ops sin --frameworks jax,numpy", "the one framework"),
        ("--candidate a:b --ops sin --frameworks jax --order 7", "from 1 to 6"),
        ("--dtype complex64", "real dtypes"),
        ("--shapes 4x0", "one shape for each input"),
        ("--shapes 4 --sizes 4", "either"),
        ("--shapes 4,4", "takes 1 input"),
        ("--timeout 0", "positive"),
        ("--plot rows.txt", "must end in"),
    ],
)
def test_bad_options(line, message):
    done = invoke(line)
    assert done.exit_code == 2 and message in done.output
