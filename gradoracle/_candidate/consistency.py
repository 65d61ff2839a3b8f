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
from gradoracle._core.blocks import block_size, blocks
from gradoracle._core.case import Part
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
            yield Result(part, total, probe, targets=partial(_targets, results, part, terms))


def _wide(array: Array) -> Array:
    return array.astype(np.float32) if array.itemsize < 4 else array


def _total(xp: Any, terms: list[Array]) -> Array:
    return xp.asarray(sum(map(_wide, terms)))


def _expectation(
    xp: Any, terms: list[Array], plain: list[Array], accuracy: float, floor: float, largest: float
) -> tuple[Array, Array, Array]:
    """An error is in proportion to the terms, or to a typical element if those have cancelled."""
    value, size = _total(xp, terms), xp.asarray(sum(abs(_wide(x)) for x in terms))
    for array in [size, *(abs(_wide(x)) for x in plain)]:
        finite = xp.isfinite(array)
        count = xp.maximum(xp.sum(finite, dtype=size.dtype), 1)
        size = xp.maximum(size, xp.sum(xp.where(finite, array, 0.0)) / count)
    return value, xp.asarray(accuracy * size + floor), xp.asarray(~(abs(value) < largest / 2))


def _targets(
    results: Results, part: Part, terms: Sequence[Array], accuracy: float
) -> Iterator[Target]:
    """Expect the sum of `terms`, by blocks. `accuracy` is the relative σ of the plain call."""
    case, shape = results.case, results.shape(part)
    format = coarsest(map(case.format_of, case.parts()))
    terms = terms or [np.broadcast_to(np.zeros((), case.inputs[part.wrt or 0].dtype), shape)]
    for place in blocks(shape, block_size(case.device)):
        own, plain = (
            [arrays.cut(x, place) for x in xs if x is not None]
            for xs in (terms, [results.main[part]])
        )
        value, sigma, unknown = arrays.run(
            _expectation, own, plain, max(accuracy, format.unit), format.floor, format.largest
        )
        yield Target(value, sigma, unknown, unknown, place=place)
