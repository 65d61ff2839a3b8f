"""Each dependency at work, without PyTorch. CI runs this at their lowest declared versions."""

import jax.numpy as jnp
import mpmath
import numpy as np
import pytest
from click.testing import CliRunner

import gradoracle
from gradoracle.cli import main


@pytest.fixture(autouse=True)
def _own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))


def run(*arguments):
    result = CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.output


def test_erfcx_has_a_reference_whether_or_not_jax_has_it():
    wanted = [float(mpmath.diff(lambda x: mpmath.exp(x * x) * mpmath.erfc(x), x)) for x in (-1, 3)]
    np.testing.assert_allclose(gradoracle.reference("erfcx", [[-1.0, 3.0]]).grad(), wanted, 1e-12)


@pytest.mark.slow
def test_the_commands(tmp_path):
    ops = "--ops", "sin,softmax,cholesky"
    assert "pass" in run("check", "jax", *ops, "--dtypes", "float32", "--html", tmp_path / "a.html")
    run("fixtures", "write", tmp_path / "golden", "--ops", "sin", "--dtypes", "bfloat16")
    assert "pass" in run("fixtures", "verify", tmp_path / "golden", "jax")
    assert "sin" in run("bench", "--frameworks", "jax", "--ops", "sin", "--order", 1, "--sizes", 8)


@pytest.mark.slow
def test_a_search_finds_a_fault():
    def kernel(x):
        return jnp.sin(x).at[2:].set(0)

    options = {"shapes": ["n"], "framework": "jax", "examples": 20}
    assert gradoracle.search("sin", kernel, **options).verdict == "wrong"


def test_finite_differences():
    found = gradoracle.numerical_gradient(np.sin, [np.array([0.5, 2.0])])
    np.testing.assert_allclose(found.grad(), np.cos([0.5, 2.0]), 1e-9)


@pytest.mark.parametrize("dtype", ["bfloat16", "float8_e4m3fn"])
def test_narrow_dtypes(dtype):
    assert gradoracle.compare("tanh", [jnp.linspace(-1, 1, 256).astype(dtype)]).ok


@pytest.mark.slow
def test_a_large_problem():
    x = np.random.default_rng(0).normal(size=(1024, 1024)).astype(np.float32)
    assert gradoracle.compare("softmax", [jnp.asarray(x)]).ok
