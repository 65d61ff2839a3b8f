"""Targets for probes that the oracle has no answers for: the candidate's own other results."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np

from gradoracle._candidate.probes import Observed, Probe
from gradoracle._candidate.results import Result, Results
from gradoracle._candidate.uses import Way
from gradoracle._core import arrays, bits
from gradoracle._core.answers import Target
from gradoracle._core.arrays import Array
from gradoracle._core.case import Case
from gradoracle._core.formats import coarsest


def against(results: Results, probe: Probe, got: Observed, twin: Observed) -> Iterator[Result]:
    """Expect what a `twin` run gave. Inputs that the probe joins share the sum of their results."""
    aliased = probe.has(Way.ALIASED)
    joined = aliased.positions if aliased else results.case.wrt if probe.mode == "forward" else ()
    for part in got:
        if part.order < len(probe.cotangents) or part.wrt in joined[1:]:
            continue
        group = [part._replace(wrt=i) for i in joined] if part.wrt in joined else [part]
        own, terms = ([y for p in group if (y := run.get(p)) is not None] for run in (got, twin))
        if len(own) != len(terms) or not all(map(bits.identical, own, terms)):
            total = arrays.run(_total, own) if len(own) > 1 else next(iter(own), None)
            yield Result(part, total, probe, targets=partial(_target, results.case, terms))


def finite_mean(xp: Any, x: Array) -> Array:
    """The mean, with 0 in place of NaN and infinity."""
    return xp.sum(xp.where(xp.isfinite(x), x, 0.0)) / max(x.size, 1)


def _total(xp: Any, terms: list[Array]) -> Array:
    return xp.asarray(sum(y.astype(np.float32) if y.itemsize < 4 else y for y in terms))


def _expectation(
    xp: Any, terms: list[Array], plain: Array, sigma: Array, unit: float, floor: float, top: float
) -> tuple[Array, Array, Array]:
    """The twin ran on other numbers than the plain call, so scale that one's σ to its size."""
    mean = partial(finite_mean, xp)
    zeros = xp.zeros_like(plain)
    value, size = _total(xp, [zeros, *terms]), _total(xp, [abs(x) for x in (zeros, *terms)])
    size, typical = xp.maximum(size, mean(size)), mean(abs(plain))
    growth = xp.where(typical > 0, size / typical, 0.0)
    own = xp.maximum(sigma * xp.maximum(mean(growth), 1), mean(sigma) * xp.maximum(growth, 1))
    own = xp.maximum(own, unit * size) + floor
    return value, xp.asarray(own), xp.asarray(~(abs(value) < top / 2) | ~xp.isfinite(own))


def _target(case: Case, terms: Sequence[Array], plain: Target) -> Target:
    """Expect the sum of `terms`, to the accuracy that the plain call's target demands."""
    format = coarsest(map(case.format_of, case.parts()))
    given = [arrays.cut(x, plain.place) for x in terms], plain.value, plain.sigma
    value, sigma, unknown = arrays.run(
        _expectation, *given, format.unit, format.floor, format.largest
    )
    return Target(value, sigma, unknown, unknown, place=plain.place)
