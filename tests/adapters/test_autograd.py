"""autograd."""

import warnings

import numpy as np
import pytest

from gradoracle import compare

anp = pytest.importorskip("autograd.numpy")
extend = pytest.importorskip("autograd.extend")

X = np.array([[0.5, -0.3, 2.0], [1.25, -1.5, 0.75]])


def check(op, inputs, **options):
    return compare(op, inputs, framework="autograd", **options)


def primitive(function, *vjps):
    kernel = extend.primitive(lambda *arrays: function(*arrays))
    extend.defvjp(kernel, *vjps)
    return kernel


def test_a_primitives_vjp_is_what_is_checked():
    sound = primitive(np.sin, lambda y, x: lambda v: v * anp.cos(x))
    assert check("sin", [X], candidate=sound, order=3).ok
    # The slope is right, but as a constant it has no derivative of its own.
    frozen = primitive(np.sin, lambda y, x: lambda v: v * np.cos(X))
    (finding,) = check("sin", [X], candidate=frozen, order=2).findings
    assert (finding.order, finding.cause) == (2, "missing")


def test_a_gradient_that_only_broadcasts_to_its_input_is_wrong():
    kernel = primitive(np.sum, lambda y, x: lambda v: v)
    (finding,) = check("sum", [X], candidate=kernel).findings
    assert (finding.cause, finding.got, finding.expected) == ("shape", (), (2, 3))


def test_missing_rules_are_unsupported():
    assert check("cumprod", [X], candidate=anp.cumprod).verdict == "unsupported"
    assert check("erf", [X]).ok
    assert check("erf", [X], mode="forward").verdict == "unsupported"


def test_a_constant_result_warns_of_nothing():
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert check("floor", [X], order=2, mode="both").ok
