"""`sweep`, `sweep_fixtures` and `--gradoracle-seed`."""

import shutil
import subprocess
import sys
from xml.etree import ElementTree

import jax.numpy as jnp
import numpy as np
import pytest

import gradoracle
from gradoracle.testing import sweep, sweep_fixtures
from tests.fixtures.files import V1, run_without_jax

SINE = (np.sin, lambda grad, x: grad * np.cos(x))


def cases(decorator):
    return dict(zip(decorator.kwargs["ids"], decorator.args[1], strict=True))


def inputs_of(case, **options):
    seen = []
    case.check((lambda x: seen.append(x) or np.sin(x), SINE[1]), framework="numpy", **options)
    return seen[0]


@sweep("softmax", dtypes=["bf16", np.float64], shapes=[(3, 5)], orders=2, params={"axis": 0})
def test_a_frameworks_own_operator(case):
    report = case.check(framework="torch")
    assert (report.dtypes, report.shapes) == ((case.dtype,), ((3, 5),))
    assert (report.order, report.params) == (case.order, case.params) == (2, {"axis": 0})


@sweep(lambda x, y: x * jnp.sin(y), shapes=[(), [(2, 3), (3,)]])
def test_a_bare_function_with_options(case):
    report = case.check(lambda x, y: y.sin() * x, framework="torch", mode="forward", wrt=1)
    assert {(check.mode, check.wrt) for check in report.checks if check.order} == {("forward", 1)}


@sweep("cholesky", dtypes="float64", shapes=[(5, 5)])
def test_other_shapes_still_get_valid_inputs(case):
    assert case.check(framework="torch").checked


def test_ids_name_the_operator_dtype_shapes_and_order():
    found = cases(sweep("RMSNorm", dtypes="half", shapes=[[(2, 8), (8,)]], orders=range(1, 3)))
    assert list(found) == [f"rms_norm-float16-2x8,8-order{order}" for order in (1, 2)]
    labels = ("ragged", "scalar", "strided")
    assert list(cases(sweep("sin"))) == [f"sin-float32-{label}-order1" for label in labels]


@pytest.mark.parametrize("shapes", [None, [(9,)]])
def test_inputs_depend_on_the_seed_alone(shapes, monkeypatch):
    first, again = (next(iter(cases(sweep("sin", shapes=shapes)).values())) for _ in range(2))
    assert np.array_equal(inputs_of(first, seed=3), inputs_of(again, seed=3))
    assert not np.array_equal(inputs_of(first, seed=3), inputs_of(first, seed=4))
    monkeypatch.setenv("GRADORACLE_SEED", "4")
    assert np.array_equal(inputs_of(first), inputs_of(first, seed=4))


def test_only_a_verdict_that_blames_nobody_can_be_skipped():
    (case,) = cases(sweep("sin", shapes=[(9,)], orders=2)).values()
    with pytest.raises(gradoracle.GradientError, match="unsupported"):
        case.check(SINE, framework="numpy")
    with pytest.raises(pytest.skip.Exception, match="first order only"):
        case.check(SINE, framework="numpy", skip="unsupported")
    with pytest.raises(gradoracle.GradientError, match="wrong"):
        case.check((np.sin, lambda grad, x: grad), framework="numpy", skip=["unsupported"])
    with pytest.raises(ValueError, match="skip takes"):
        case.check(SINE, framework="numpy", skip="wrong")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"dtypes": []}, "dtypes is empty"),
        ({"shapes": []}, "shapes is empty"),
        ({"orders": ()}, "orders is empty"),
        ({"orders": 0}, "orders must be a whole number"),
        ({"dtypes": "int8"}, "unknown dtype"),
        ({"shapes": (4, 64)}, "each entry of shapes"),
    ],
)
def test_a_sweep_that_makes_no_sense_is_refused(options, message):
    with pytest.raises(ValueError, match=message):
        sweep("sin", **options)


def test_fixtures_are_selected_and_none_is_an_error(tmp_path):
    assert list(cases(sweep_fixtures(V1, ops=["max", "arcsin"]))) == ["arcsin", "max"]
    assert list(cases(sweep_fixtures(V1, dtypes="bf16"))) == ["max"]
    with pytest.raises(FileNotFoundError, match="no fixture for 'cos'"):
        sweep_fixtures(V1, ops=["max", "cos"])
    with pytest.raises(FileNotFoundError, match="holds no fixtures"):
        sweep_fixtures(tmp_path)


def test_a_run_under_xdist_takes_the_seed_and_shows_the_diagnosis(tmp_path):
    (tmp_path / "test_kernel.py").write_text("""
import numpy as np
from gradoracle.testing import sweep

@sweep("sin", dtypes={"float32", "float64"}, shapes=[(9,)])
def test_sin(case):
    sign = -1 if case.dtype == "float64" else 1
    case.check((np.sin, lambda grad, x: sign * grad * np.cos(x)), framework="numpy")
""")
    options = ["-n", "2", "--gradoracle-seed", "7", "--junitxml", "results.xml"]
    options += ["--disable-plugin-autoload", "-p", "xdist", "-p", "gradoracle"]
    done = subprocess.run(
        [sys.executable, "-m", "pytest", *options], cwd=tmp_path, capture_output=True, text=True
    )
    assert "gradoracle seed: 7" in done.stdout
    tests = ElementTree.parse(tmp_path / "results.xml").iter("testcase")
    outcomes = {test.get("name"): list(test) for test in tests}
    assert outcomes["test_sin[sin-float32-9-order1]"] == []
    (failure,) = outcomes["test_sin[sin-float64-9-order1]"]
    assert "wrong: sin(float64[9]) on numpy, to order 1, seed 7" in failure.get("message")
    assert "cause: sign" in failure.get("message")
    assert "def check(" not in failure.text


RUN_PYTEST = "import os, pytest; os.chdir(sys.argv[1]); sys.exit(pytest.main(sys.argv[2:]))"


def test_a_folder_is_swept_without_jax(tmp_path):
    shutil.copytree(V1, tmp_path / "golden" / "v1")
    (tmp_path / "test_golden.py").write_text("""
import numpy as np
from gradoracle.testing import sweep_fixtures

def backward(grad, a, b):
    return grad * b.conj(), grad * a.conj()

@sweep_fixtures("golden", ops="multiply")
def test_golden(case):
    case.check((np.multiply, backward), framework="numpy")
""")
    done = run_without_jax(RUN_PYTEST, tmp_path, "-v", "--disable-plugin-autoload")
    assert done.returncode == 0, done.stdout
    assert "test_golden[v1/multiply] PASSED" in done.stdout


def test_an_unrelated_run_imports_nothing_heavy(tmp_path):
    (tmp_path / "test_other.py").write_text("""
import sys

def test_other():
    assert "gradoracle.pytest_plugin" in sys.modules
    assert not {"jax", "numpy", "scipy", "torch"} & set(sys.modules)
""")
    # Other installed plugins answer for their own imports.
    command = [sys.executable, "-m", "pytest", "--disable-plugin-autoload", "-p", "gradoracle"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout
    assert "gradoracle seed" not in done.stdout
    command += ["--gradoracle-seed", "x"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert "--gradoracle-seed: must be a whole number" in done.stderr
