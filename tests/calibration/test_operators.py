"""σ is neither too small nor far too large for the real arithmetic of every catalogue operator."""

import tomllib
from pathlib import Path

import pytest

from gradoracle._catalogue import catalogue
from gradoracle._core import thresholds
from gradoracle._core.formats import parse_dtype
from gradoracle._core.samples import draw
from tests.calibration.errors import errors

KNOWN = Path(__file__).parents[2] / "known"
# Rounding to nearest gives an RMS of about 0.4σ. The judge's limits are 2σ, and 8σ for one element.
MAX_RMS, MAX_PEAK, MAX_SLACK = 1.25, 5, 25
# Its bound covers the rare matrices at which LAPACK neglects entries of a hundred roundings.
WIDER = {("svd", "float64"), ("svdvals", "float64")}


def faulty(framework):
    """The operators and dtypes whose first-order faults are confirmed as the framework's."""
    entries = tomllib.loads((KNOWN / f"{framework}.toml").read_text())["failure"]
    return {(e["op"], dtype) for e in entries if 1 in e["orders"] for dtype in e["dtypes"]}


@pytest.mark.filterwarnings("ignore:reduction")
@pytest.mark.parametrize(
    ("framework", "dtype"),
    [
        ("torch", "bfloat16"),
        ("torch", "float32"),
        pytest.param("torch", "float16", marks=pytest.mark.exhaustive),
        ("torch", "float64"),
        pytest.param("jax", "float32", marks=pytest.mark.exhaustive),
    ],
)
@pytest.mark.slow
def test_every_operator(framework, dtype, monkeypatch):
    monkeypatch.setattr(thresholds, "FLOAT64_ROOM", 0.0)  # It would hide what σ itself is.
    known, measured = faulty(framework), {}
    for name, op in catalogue().items():
        if (name, dtype) not in known:
            _, inputs, params = next(draw(op, parse_dtype(dtype)))
            found = errors(name, inputs, framework, params=params)
            measured |= {(name, part.describe()): each for part, each in found.items()}
    assert len(measured) > 400
    too_small = {
        key: (e.rms, e.in_sigmas.max())
        for key, e in measured.items()
        if e.in_sigmas.max() > MAX_PEAK or (e.rms > MAX_RMS and e.in_sigmas.size >= 16)
    }
    too_large = {
        key: e.slack
        for key, e in measured.items()
        if e.slack > MAX_SLACK * (10 if (key[0], dtype) in WIDER else 1)
    }
    assert (too_small, too_large) == ({}, {})
    slacks = sorted(e.slack for e in measured.values())
    assert slacks[len(slacks) // 2] < 2.5
