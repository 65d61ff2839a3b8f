"""Probes that the oracle has no answers for, so that the candidate is compared with itself."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np

from gradoracle._candidate.candidate import Candidate
from gradoracle._candidate.plan import subsets
from gradoracle._candidate.probes import Observed, Probe, zeros
from gradoracle._candidate.results import Result
from gradoracle._candidate.uses import Use, Way
from gradoracle._core import arrays
from gradoracle._core.answers import Target
from gradoracle._core.arrays import Array
from gradoracle._core.blocks import block_size, blocks
from gradoracle._core.case import Case, Part
from gradoracle._core.formats import BFLOAT16, coarsest

# Two code paths of a correct kernel round differently. With no σ from the oracle, allow four
# roundings of the terms and of the gradient's typical size, and no less than 6e-5 of them.
_ROUNDINGS, _LEAST = 4, 2.0**-14


def _wide(array: Array) -> Array:
    return array.astype(np.float32) if array.itemsize < 4 else array


def _total(xp: Any, terms: list[Array]) -> Array:
    return xp.asarray(sum(map(_wide, terms)))


def _expectation(
    xp: Any, terms: list[Array], plain: list[Array], unit: float, floor: float, largest: float
) -> tuple[Array, Array, Array]:
    value, size = _total(xp, terms), xp.asarray(sum(abs(_wide(x)) for x in terms))
    for array in [size, *(abs(_wide(x)) for x in plain)]:
        finite = xp.isfinite(array)
        size = size + xp.sum(xp.where(finite, array, 0.0)) / xp.maximum(
            xp.sum(finite, dtype=size.dtype), 1
        )
    return value, xp.asarray(unit * size + floor), xp.asarray(~(abs(value) < largest / 2))


def _targets(
    case: Case, part: Part, terms: Sequence[Array | None], plain: Array | None = None
) -> Iterator[Target]:
    """Expect the sum of `terms`, block by block. `plain` is the same gradient in the plain call."""
    format, like = coarsest(map(case.format_of, case.parts())), case.inputs[part.wrt or 0]
    unit = max(_ROUNDINGS * (BFLOAT16.unit if case.precision else format.unit), _LEAST)
    present = [x for x in terms if x is not None] or [
        np.broadcast_to(np.zeros((), like.dtype), like.shape)
    ]
    for place in blocks(like.shape, block_size(case.device)):
        own, others = (
            [arrays.cut(x, place) for x in xs if x is not None] for xs in (present, [plain])
        )
        value, sigma, unknown = arrays.run(
            _expectation, own, others, unit, format.floor, format.largest
        )
        yield Target(value, sigma, unknown, unknown, place=place)


def aliased(
    case: Case, candidate: Candidate, main: Observed, group: tuple[int, ...]
) -> Iterator[Result]:
    """Pass one array at several positions. Its gradient must be the sum of those for copies."""
    parts = [Part(1, "reverse", "input", i) for i in group]
    copies = main
    if not case.aliases:
        copies = candidate.reverse(case.cotangents[:1], [Use(Way.ALIASED, "copies", group)])
    probe = Probe("", case.cotangents[:1]).using(Use(Way.ALIASED, positions=group))
    (observed,) = candidate.run(probe)
    found = [observed[part] for part in parts if observed[part] is not None]
    got = arrays.run(_total, found) if len(found) > 1 else next(iter(found), None)
    targets = partial(_targets, case, parts[0], [copies[part] for part in parts], main[parts[0]])
    yield Result(parts[0], got, probe, targets=targets)


def unused(case: Case, candidate: Candidate, main: Observed) -> Iterator[Result]:
    """Leave outputs out of the loss. That must be the same as giving them zero cotangents."""
    plain, outputs = Probe("", case.cotangents[:1]), tuple(range(case.outputs))
    probes = [plain.using(Use(Way.UNUSED, positions=used)) for used in subsets(outputs)]
    results = [candidate.run(probe)[0] for probe in probes]
    parts = [Part(1, "reverse", "input", i) for i in case.wrt]

    def adds_up(part: Part) -> bool:
        # The subsets hold every output equally often. If they add up, no run with zeros is needed.
        times = sum(0 in probe.uses[0].positions for probe in probes)
        return all(
            arrays.measure(_is_near, total.value, total.sigma, whole, times)
            for total in _targets(case, part, [result[part] for result in results])
            for whole in [
                np.zeros(()) if main[part] is None else arrays.cut(main[part], total.place)
            ]
        )

    for probe, result in [] if all(map(adds_up, parts)) else zip(probes, results):
        used, given = probe.uses[0].positions, plain.cotangents[0]
        cotangents = tuple(v if k in used else zeros((v,))[0] for k, v in enumerate(given))
        explicit = candidate.reverse([cotangents])
        for part in parts:
            targets = partial(_targets, case, part, [explicit[part]], main[part])
            yield Result(part, result[part], probe, targets=targets)


def _is_near(xp: Any, total: Array, sigma: Array, whole: Array, times: int) -> Array:
    return xp.all(abs(total - times * _wide(whole)) <= sigma)
