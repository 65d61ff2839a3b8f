"""A framework's fault, held against mpmath and against what `compare` says of it."""

from collections.abc import Callable
from typing import Any, NamedTuple

import mpmath
import numpy as np
import pytest

import gradoracle


class Fault(NamedTuple):
    """One wrong element of the gradient for input 0, under cotangents of ones."""

    op: str
    inputs: list[Any]
    total: Callable[[Any], Any]
    """The sum of the outputs, in mpmath, as a function of that element alone."""
    got: float
    index: int = 0
    """The element's place in the flat input."""
    order: int = 1
    params: dict[str, Any] | None = None
    dtype: str = "float64"

    def check(self, adapter):
        inputs = [x if isinstance(x, np.ndarray) else np.array(x, self.dtype) for x in self.inputs]
        with mpmath.workdps(40):
            right = float(mpmath.diff(self.total, float(inputs[0].flat[self.index]), self.order))
        options = {"order": self.order, "params": self.params, "wrt": 0}
        reference = gradoracle.reference(self.op, inputs, **options)
        assert reference.grad(self.order).flat[self.index] == pytest.approx(right, 1e-12, 1e-15)
        ones = [np.ones_like(reference.value), *[np.ones(inputs[0].shape)] * (self.order - 1)]
        report = gradoracle.compare(self.op, inputs, framework=adapter, cotangents=ones, **options)
        assert report.verdict == "wrong", report
        found = report.findings[0]
        assert (found.order, found.kind) == (self.order, "input"), report
        assert np.ravel_multi_index(found.index, inputs[0].shape) == self.index, report
        assert found.got == pytest.approx(self.got, 1e-4, nan_ok=True)
        assert found.expected == pytest.approx(right, 1e-12, 1e-15)
