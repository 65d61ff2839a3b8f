"""A third party's adapter, in a distribution of its own, written from public names."""

import sys

import numpy as np
import pytest

import gradoracle

SOURCE = '''
import numpy as np

from gradoracle import Adapter, Unsupported
from gradoracle.adapters.base import Data


class ComplexStep(Adapter):
    """Differentiates NumPy's analytic functions by a tiny imaginary step."""

    name = "complexstep"
    dtypes = ("float64",)
    operators = {"sin": np.sin, "multiply": np.multiply, "abs": np.abs}

    def array(self, data):
        return np.array(data.values)

    def data(self, array):
        return Data(np.asarray(array), array.dtype.name)

    def vjp(self, function, primals, cotangents, nested):
        if nested:
            raise Unsupported("one imaginary unit gives one order")
        gradients = [np.zeros_like(x) for x in primals]
        for k, gradient in enumerate(gradients):
            for index in np.ndindex(gradient.shape):
                moved = [x.astype(complex) for x in primals]
                moved[k][index] += 2.0**-100 * 1j
                total = sum(np.sum(y * v) for y, v in zip(function(moved), cotangents))
                gradient[index] = total.imag * 2.0**100
        return gradients


class Nameless(Adapter):
    pass
'''
POINTS = """
complexstep = complexstep_adapter.core:ComplexStep
nameless = complexstep_adapter.core:Nameless
stranger = complexstep_adapter.core:Data
broken = complexstep_adapter.absent:ComplexStep
jax = complexstep_adapter.core:ComplexStep
"""
X = np.array([0.5, -0.3, 2.0])


def install(site, name, points):
    info = site / f"{name}-1.0.dist-info"
    info.mkdir()
    (info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {name}\nVersion: 1.0\n")
    (info / "entry_points.txt").write_text(f"[gradoracle.adapters]\n{points}")


@pytest.fixture(autouse=True)
def distribution(tmp_path, monkeypatch):
    package = tmp_path / "complexstep_adapter"
    package.mkdir()
    (package / "__init__.py").touch()
    (package / "core.py").write_text(SOURCE)
    install(tmp_path, "complexstep_adapter", POINTS)
    monkeypatch.syspath_prepend(tmp_path)
    yield
    for name in ("complexstep_adapter", "complexstep_adapter.core"):
        sys.modules.pop(name, None)


def test_a_registered_name_works_as_a_framework():
    assert gradoracle.compare("sin", [X], framework="ComplexStep").ok


@pytest.mark.parametrize("python", [None, sys.executable], ids=["here", "there"])
def test_a_registered_adapter_is_judged_like_any_other(python):
    adapter = gradoracle.adapter("complexstep", python=python)  # Not installed for the worker.

    def verdict(op, inputs, **options):
        return gradoracle.compare(op, inputs, framework=adapter, **options).verdict

    assert verdict("multiply", [X, X[:, None]]) == "pass"
    assert verdict("abs", [X]) == "wrong"  # It is not analytic, so the step finds no slope.
    assert verdict("sin", [X], order=2) == "unsupported"
    assert verdict("sin", [X], mode="forward") == "unsupported"
    assert verdict("sin", [X.astype(np.float32)]) == "unsupported"
    assert verdict("cos", [X]) == "unsupported"


def test_a_registered_adapter_cannot_replace_a_built_in_one():
    assert gradoracle.adapter("jax").name == "jax"


@pytest.mark.parametrize(
    ("name", "error", "message"),
    [
        ("complexsteps", ValueError, "did you mean 'complexstep'"),
        ("nameless", TypeError, "has no name"),
        ("stranger", TypeError, "is not a subclass of gradoracle.Adapter"),
        ("broken", ModuleNotFoundError, "complexstep_adapter.absent"),
    ],
)
def test_a_bad_entry_is_named(name, error, message):
    with pytest.raises(error, match=message):
        gradoracle.adapter(name)


def test_two_claims_to_one_name_are_refused(tmp_path):
    install(tmp_path, "rival", "complexstep = rival:Adapter")
    with pytest.raises(ValueError, match="registered twice"):
        gradoracle.adapter("complexstep")
