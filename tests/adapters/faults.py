"""A framework's fault as one number, and its confirmation with mpmath."""

from collections.abc import Callable
from typing import Any, NamedTuple

import mpmath as mp
import numpy as np
import pytest

import gradoracle
from tests.adapters.adapters import load


class Fault(NamedTuple):
    """The worst element of one gradient, under cotangents of ones."""

    framework: str
    op: str
    inputs: list[Any]
    order: int
    total: Callable[..., Any]
    """The sum of the outputs, in mpmath, as a function of the elements of all floating inputs."""
    got: float
    wrt: int = 0
    params: dict[str, Any] | None = None
    along: list[Any] | None = None
    """The second cotangent, if it is not ones."""
    dtype: str = "float64"
    verdict: str = "wrong"
    head: list[Any] | None = None
    """The first cotangent, if it is not ones. `total` is then weighted by it."""
    index: int | None = None
    """The worst element's place in the flat input, if the test pins it."""


def confirm(fault):
    """The framework gives the listed number, and the oracle gives mpmath's."""
    inputs = [x if isinstance(x, np.ndarray) else np.array(x, fault.dtype) for x in fault.inputs]
    floats = [x for x in inputs if x.dtype.kind == "f"]
    value = gradoracle.reference(fault.op, inputs, params=fault.params, order=0).value
    along = tuple(map(np.array, fault.along) if fault.along else map(np.ones_like, floats))
    cotangents = [fault.head or np.ones_like(value), along, along][: fault.order]
    options = {"params": fault.params, "order": fault.order, "cotangents": cotangents}
    report = gradoracle.compare(fault.op, inputs, framework=load(fault.framework), **options)
    (found,) = [f for f in report.findings if (f.order, f.wrt) == (fault.order, fault.wrt)]
    assert (found.verdict, found.probe) == (fault.verdict, None)
    assert found.got == pytest.approx(fault.got, 1e-5, nan_ok=True)
    if fault.index is not None:
        assert found.index == np.unravel_index(fault.index, inputs[fault.wrt].shape)

    def moved(one, step):
        """The total, with the worst element moved by `one`, and all along the second cotangent."""
        return fault.total(
            *(
                mp.mpf(float(x[index]))
                + step * float(along[k][index])
                + one * ((k, index) == (fault.wrt, found.index))
                for k, x in enumerate(floats)
                for index in np.ndindex(x.shape)
            )
        )

    with mp.workdps(40):
        right = float(mp.diff(moved, (0, 0), (1, fault.order - 1)))
    assert found.expected == pytest.approx(right, 1e-12, 1e-15)
