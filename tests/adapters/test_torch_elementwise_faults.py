"""Faults in PyTorch 2.13's elementwise operators, which `compare` must find."""

import numpy as np
import pytest

from gradoracle import compare

torch = pytest.importorskip("torch")


def tensors(*values, dtype=torch.float64):
    return [torch.tensor([value], dtype=dtype) for value in values]


def test_mixed_derivative_of_a_power_at_exponent_zero():
    one, zero = np.ones(1), np.zeros(1)
    report = compare("power", tensors(2.0, 0.0), order=2, cotangents=[one, (one, zero)])
    assert report.verdict == "wrong"
    (finding,) = [f for f in report.findings if f.kind == "input"]
    assert (finding.order, finding.wrt, finding.got, finding.expected) == (2, 1, 0, 0.5)


def test_arctan2_overflows_in_float16():
    inputs = tensors(2.0**-10, 2.0**-9, dtype=torch.float16)
    report = compare("arctan2", inputs, cotangents=[np.ones(1)])
    assert report.verdict == "wrong"
    assert [f.got for f in report.findings] == [np.inf, -np.inf]
    assert [f.expected for f in report.findings] == pytest.approx([409.6, -204.8])


def test_trigamma_has_ten_digits():
    assert compare("lgamma", tensors(0.6)).ok
    report = compare("lgamma", tensors(0.6), order=2)
    assert report.verdict == "imprecise"
    (finding,) = report.findings
    assert abs(finding.got / finding.expected - 1) == pytest.approx(3.7e-10, rel=0.05)
