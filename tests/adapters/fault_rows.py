"""A framework's fault as one number, and its confirmation with mpmath."""

from collections.abc import Callable
from typing import Any, NamedTuple

import mpmath as mp
import numpy as np
import pytest

import gradoracle
from tests.adapters.adapters import load


class Row(NamedTuple):
    """The worst element of one gradient, under cotangents of ones."""

    framework: str
    op: str
    inputs: list[Any]
    order: int
    total: Callable[..., Any]
    """The sum of the outputs, in mpmath, as a function of the elements of all inputs."""
    got: float
    wrt: int = 0
    params: dict[str, Any] | None = None
    along: list[Any] | None = None
    """The second cotangent, if it is not ones."""
    dtype: str = "float64"
    verdict: str = "wrong"
    head: list[Any] | None = None
    """The first cotangent, if it is not ones. `total` is then weighted by it."""


def confirm(row):
    """The framework gives the row's number, and the oracle gives mpmath's."""
    inputs = [np.array(x, row.dtype) for x in row.inputs]
    value = gradoracle.reference(row.op, inputs, params=row.params, order=0).value
    along = tuple(map(np.array, row.along) if row.along else map(np.ones_like, inputs))
    cotangents = [row.head or np.ones_like(value), along, along][: row.order]
    options = {"params": row.params, "order": row.order, "cotangents": cotangents}
    report = gradoracle.compare(row.op, inputs, framework=load(row.framework), **options)
    (found,) = [f for f in report.findings if (f.order, f.wrt) == (row.order, row.wrt)]
    assert (found.verdict, found.probe) == (row.verdict, None)
    assert found.got == pytest.approx(row.got, 1e-5, nan_ok=True)

    def moved(one, step):
        """The total, with the worst element moved by `one`, and all along the second cotangent."""
        return row.total(
            *(
                mp.mpf(float(x[index]))
                + step * float(along[k][index])
                + one * ((k, index) == (row.wrt, found.index))
                for k, x in enumerate(inputs)
                for index in np.ndindex(x.shape)
            )
        )

    with mp.workdps(40):
        right = float(mp.diff(moved, (0, 0), (1, row.order - 1)))
    assert found.expected == pytest.approx(right, 1e-12, 1e-15)
