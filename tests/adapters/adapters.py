"""Every adapter that can be tested here, and what each promises."""

import os
from functools import cache
from importlib.metadata import entry_points
from typing import NamedTuple

import pytest

import gradoracle
from gradoracle._candidate.frameworks import ENTRY_POINT_GROUP


class Promise(NamedTuple):
    """What an adapter may not refuse for the sine."""

    order: int = 1
    forward: bool = False


BUILT_IN = {
    "autograd": Promise(3, True),
    "jax": Promise(3, True),
    "mlx": Promise(3, True),
    "mxnet-1.6.0": Promise(2),
    "mxnet-1.9.1": Promise(2),
    "numpy": Promise(1),
    "tensorflow": Promise(3, True),
    "tinygrad": Promise(3),
    "torch": Promise(3, True),
    "tvm": Promise(3),
}
PROMISES = {
    **{point.name: Promise() for point in entry_points(group=ENTRY_POINT_GROUP)},
    **BUILT_IN,
}


@cache
def load(name):
    """The adapter, or a skip that says what is missing."""
    if name in BUILT_IN and name.startswith("mxnet"):
        variable = f"GRADORACLE_TEST_MXNET_{name.partition('-')[2].replace('.', '')}"
        if not os.environ.get(variable):
            pytest.skip(f"{variable} does not name an interpreter with {name}")
        return gradoracle.adapter("mxnet", python=os.environ[variable])
    if name in BUILT_IN:
        pytest.importorskip(name)
    return gradoracle.adapter(name)
