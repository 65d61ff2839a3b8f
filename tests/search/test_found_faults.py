"""Each fault in docs/faults-found.toml is confirmed by mpmath alone, and gradoracle flags it.

Run this file as a script to print the table for docs/faults-found.md.
"""

import tomllib
from pathlib import Path

import mpmath
import numpy as np
import pytest

import gradoracle

DOCS = Path(__file__).parents[2] / "docs"
FAULTS = tomllib.loads((DOCS / "faults-found.toml").read_text())["fault"]


def measured(fault):
    """What the framework gives, and what is right."""
    exec(fault["code"], names := {})
    with mpmath.workdps(60):
        return float(names["got"]), float(eval(fault["right"], vars(mpmath).copy()))


def row(fault, got, right):
    inputs = ", ".join(f"{x:.6g}" for x in fault["inputs"])
    call = f"{fault['dtype']} `{fault['op']}({inputs})`, input {fault['wrt']}"
    return f"| {fault['framework']} | {call} | {got + 0:.4g} | {right:.4g} | {fault['cause']} |"


@pytest.mark.parametrize("fault", FAULTS, ids=lambda f: f"{f['framework']}-{f['op']}")
def test_fault(fault):
    pytest.importorskip(fault["framework"])
    got, right = measured(fault)
    assert not abs(got - right) < 0.1 * abs(right)
    assert row(fault, got, right) in (DOCS / "faults-found.md").read_text()
    inputs = [np.array([x], fault["dtype"] if type(x) is float else int) for x in fault["inputs"]]
    report = gradoracle.compare(fault["op"], inputs, framework=fault["framework"])
    assert fault["wrt"] in [finding.wrt for finding in report.findings]


if __name__ == "__main__":
    print("\n".join(row(fault, *measured(fault)) for fault in FAULTS))
