from dataclasses import replace

import jax.numpy as jnp
import numpy as np
import pytest

import gradoracle
from gradoracle._sweep.results import Sweep, split
from tests.sweep.harness import result
from tests.sweep.planted import MARKUP, flipped


@pytest.fixture(scope="package")
def sweep():
    """Every outcome, two real failures, and markup in every place that holds text."""

    def failure(op, candidate):
        report = gradoracle.compare(op, np.float32([0.5, 1.0, -2.0]), candidate=candidate)
        (found,) = split(report, dtype="float32", sample="three")
        return replace(found, reproducer=report.reproducer)

    results = [
        result("sin"),
        result("sin", order=2, verdict="unsupported", notes=["only one derivative"]),
        result("sin", "float64"),
        result("sin", "float64", verdict="inconclusive", sample="scalar"),
        failure("sinh", flipped),
        result("sinh", "float64", 2),
        replace(failure("abs", lambda x: jnp.sqrt(x) ** 2), known={"reason": f"why {MARKUP}"}),
        result(MARKUP, "float64", verdict="error", sample=MARKUP, notes=[MARKUP], command=MARKUP),
    ]
    return Sweep(framework=MARKUP, version="1", results=results, stale=[MARKUP])
