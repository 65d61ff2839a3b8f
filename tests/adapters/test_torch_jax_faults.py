"""The faults in docs/faults-torch-jax.md, each held against mpmath."""

import math

import mpmath as mp
import pytest

from tests.adapters.fault_rows import Row, confirm

NAN = math.nan
SINGULAR = [[[0.0, 0, 0, 0], [0, 1, 0, 0], [0, 0, 2, 0], [0, 0, 0, 3]]]


def det(*entries):
    def minor(rows):
        return (
            sum(
                (-1) ** k * first * minor([row[:k] + row[k + 1 :] for row in rows[1:]])
                for k, first in enumerate(rows[0])
            )
            if rows
            else 1
        )

    return minor([entries[k : k + 4] for k in range(0, 16, 4)])


def first_normalised(*x):
    mean = sum(x) / len(x)
    return (x[0] - mean) / mp.sqrt(sum((v - mean) ** 2 for v in x) / len(x) + 1e-5)


def mish(x):
    return x * mp.tanh(mp.log1p(mp.exp(x)))


ROWS = [
    Row("torch", "power", [2.0, 0.0], 2, mp.power, 0.480453, 1),
    Row("torch", "sinc", [0.0], 2, mp.sincpi, NAN),
    Row("torch", "i1", [0.0], 3, lambda x: mp.besseli(1, x), 0),
    Row("torch", "det", SINGULAR, 1, det, 0),
    Row(
        "torch",
        "layer_norm",
        [[0.3, -1.1, 2, 0.7]],
        3,
        first_normalised,
        0.155176255,
        head=[1, 0, 0, 0],
        along=[[0, 1.0, 0, 0]],
    ),
    Row("torch", "mish", [12.0], 2, mish, NAN, dtype="float16"),
    Row(
        "torch",
        "logaddexp",
        [1.0, -40.0],
        2,
        lambda a, b: mp.log(mp.exp(a) + mp.exp(b)),
        NAN,
        dtype="float16",
    ),
    Row("torch", "arcsinh", [300.0], 1, mp.asinh, 0, dtype="float16"),
    Row("torch", "hardsigmoid", [0.0], 1, lambda x: x / 6 + 0.5, 0.16666667, verdict="imprecise"),
    Row("torch", "softplus", [20.5], 2, lambda x: mp.log1p(mp.exp(x)), 0, verdict="imprecise"),
    Row("jax", "i0", [0.0], 1, lambda x: mp.besseli(0, x), 1),
    Row("jax", "i1", [0.0], 2, lambda x: mp.besseli(1, x), 1),
    Row("jax", "spence", [1.09], 1, lambda x: mp.re(mp.polylog(2, 1 - x)), NAN),
    Row("jax", "hypot", [1.0, 1.0], 2, mp.hypot, 0, along=[1.0, 0.0]),
    Row("jax", "arcsinh", [1e170], 1, mp.asinh, 0),
    Row("jax", "det", SINGULAR, 1, det, 0),
]


@pytest.mark.parametrize("row", ROWS, ids=lambda row: f"{row.framework} {row.op}")
def test_a_wrong_number(row):
    confirm(row)
