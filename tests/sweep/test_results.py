"""The unit of a result, the plan, and the exit status."""

import jax.numpy as jnp
import numpy as np
import pytest

import gradoracle
from gradoracle._catalogue import catalogue, lookup
from gradoracle._core.formats import COMPLEX_DTYPES, REAL_DTYPES
from gradoracle._sweep.execute import execute
from gradoracle._sweep.plan import plan
from gradoracle._sweep.results import Sweep, split
from gradoracle._sweep.store import Store
from gradoracle._sweep.tasks import Settings, batches
from tests.sweep.harness import result
from tests.sweep.planted import Planted


@pytest.fixture
def run(tmp_path, monkeypatch):
    monkeypatch.setenv("PLANTED_PIDS", str(tmp_path))

    def run(op, sample, dtype="float32", **options):
        (task,) = [t for t in plan([lookup(op)], [dtype], [0]) if t.sample == sample]
        return execute(Settings("planted", **options), Planted(), Store(None), task)

    return run


def verdicts(results):
    return [(r.order, r.mode[0], r.verdict) for r in results]


def test_a_pass_does_not_hide_behind_an_unsupported_order(run):
    first, second, third = run("square", "ragged", order=3)
    assert (first.verdict, first.checked, first.notes) == ("pass", 3 * 67, [])
    for later in (second, third):
        assert later.verdict == "unsupported"
        assert "square has one derivative" in later.notes[0]


def test_an_exception_costs_only_the_orders_and_the_mode_that_raise_it(run):
    results = run("cosh", "scalar", order=2, mode="both")
    expected = [(1, "r", "pass"), (2, "r", "error"), (1, "f", "pass"), (2, "f", "pass")]
    assert verdicts(results) == expected
    assert results[1].notes[0].startswith("RuntimeError: the double backward is broken\n")
    assert "planted.py" in results[1].notes[0]


def test_an_empty_sample_gives_a_result_only_if_it_fails(run):
    assert run("sin", "empty") == []
    assert run("tan", "empty") == []
    assert verdicts(run("negative", "empty")) == [(1, "r", "error")]


def test_what_is_missing_is_unsupported(run):
    assert run("tan", "scalar")[0].notes == ["planted has no operator for tan"]
    assert verdicts(run("sin", "scalar", "float16")) == [(1, "r", "unsupported")]


def test_each_failing_order_has_its_own_reproducer(run):
    first, second = run("sinh", "ragged", order=2, strict=True)
    assert first.findings[0]["cause"] == "sign"
    assert {found["order"] for found in second.findings} == {2}
    assert "order=2" in second.reproducer and "order=2" not in first.reproducer
    assert second.command == (
        "gradoracle check planted --ops sinh --dtypes float32 --order 2 --seed 0 --strict"
    )


@pytest.mark.parametrize(
    ("candidate", "expected"),
    [
        (lambda x: jnp.sin(x) + 1, ["wrong", "pass"]),
        (lambda x: jnp.sin(x)[None], ["wrong", "inconclusive"]),
    ],
)
def test_a_wrong_value_counts_toward_order_one(candidate, expected):
    report = gradoracle.compare("sin", np.float32([0.5, 1.0]), candidate=candidate, order=2)
    assert [r.verdict for r in split(report, dtype="float32", sample="")] == expected


def test_complex_dtypes_are_for_complex_operators_or_on_request():
    def dtypes(op, asked=()):
        return tuple(dict.fromkeys(task.dtype for task in plan([lookup(op)], asked, [0])))

    assert dtypes("relu") == REAL_DTYPES
    assert dtypes("sin") == REAL_DTYPES + COMPLEX_DTYPES
    assert dtypes("relu", ["complex64"]) == ("complex64",)


def test_the_whole_plan_has_one_batch_an_operator_and_no_case_twice():
    tasks = plan([], ["float32", "complex64"], [3, 4])
    assert [batch[0].op for batch in batches(tasks)] == sorted(catalogue())
    assert len({(t.op, t.dtype, t.seed, t.sample) for t in tasks}) == len(tasks)
    assert all(lookup(t.op).complex for t in tasks if t.dtype == "complex64")


@pytest.mark.parametrize(
    ("found", "status"),
    [
        ("pass", 0),
        ("pass unsupported inconclusive", 0),
        ("pass wrong", 1),
        ("pass imprecise", 1),
        ("error", 1),
        ("unsupported inconclusive", 2),
        ("", 2),
    ],
)
def test_exit_status(found, status):
    results = [result(verdict=verdict) for verdict in found.split()]
    assert Sweep(framework="jax", results=results).status == status
