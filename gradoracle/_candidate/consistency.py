"""Probes that the oracle has no answers for, so that the candidate is compared with itself."""

from collections.abc import Iterator, Sequence

import numpy as np

from gradoracle._candidate.observe import Observer
from gradoracle._candidate.plan import subsets
from gradoracle._candidate.probes import Observed, Probe, Run
from gradoracle._candidate.uses import Use, Way
from gradoracle._core.answers import Target
from gradoracle._core.case import Case, Part
from gradoracle._core.formats import BFLOAT16, coarsest, widen

# Two code paths of a correct kernel round differently. With no σ from the oracle, allow four
# roundings of the terms and of the gradient's typical size, and no less than 6e-5 of them.
_ROUNDINGS, _LEAST = 4, 2.0**-14


def _terms(case: Case, part: Part, arrays: Sequence[np.ndarray | None]) -> list[np.ndarray]:
    like = case.inputs[part.wrt or 0]
    wide = like.dtype if like.itemsize > 2 else np.dtype(np.float32)
    return [np.zeros(like.shape, wide) if x is None else x.astype(wide) for x in arrays]


def _target(case: Case, terms: list[np.ndarray], plain: np.ndarray | None) -> Target:
    """Expect the sum of `terms`. `plain` is the same gradient in the plain call."""
    format = coarsest(map(case.format_of, case.parts()))
    unit = BFLOAT16.unit if case.precision else format.unit
    value, size = np.asarray(sum(terms)), np.asarray(sum(map(abs, terms)))
    for array in [size, *([] if plain is None else [abs(widen(plain))])]:
        finite = array[np.isfinite(array)]
        size = size + finite.mean() if finite.size else size
    sigma = max(_ROUNDINGS * unit, _LEAST) * size + format.floor
    unknown = np.asarray(~(abs(value) < format.largest / 2))
    return Target(widen(value), np.asarray(sigma, float), unknown, unknown)


def aliased(
    case: Case, candidate: Observer, main: Observed, group: tuple[int, ...]
) -> Iterator[Run]:
    """Pass one array at several positions. Its gradient must be the sum of those for copies."""
    parts = [Part(1, "reverse", "input", i) for i in group]
    copies = main
    if not case.aliases:
        copies = candidate.reverse(case.cotangents[:1], [Use(Way.ALIASED, "copies", group)])
    probe = Probe("", case.cotangents[:1]).using(Use(Way.ALIASED, positions=group))
    (observed,) = candidate.run(probe)
    got = np.asarray(sum(_terms(case, parts[0], [observed[part] for part in parts])))
    terms = _terms(case, parts[0], [copies[part] for part in parts])
    if not (got == sum(terms)).all():
        yield Run({parts[0]: got}, probe, {parts[0]: _target(case, terms, main[parts[0]])})


def unused(case: Case, candidate: Observer, main: Observed) -> Iterator[Run]:
    """Leave outputs out of the loss. That must be the same as giving them zero cotangents."""
    plain, outputs = Probe("", case.cotangents[:1]), tuple(range(case.outputs))
    probes = [plain.using(Use(Way.UNUSED, positions=used)) for used in subsets(outputs)]
    results = [candidate.run(probe)[0] for probe in probes]
    parts = [Part(1, "reverse", "input", i) for i in case.wrt]

    def adds_up(part: Part) -> bool:
        # The subsets hold every output equally often. If they add up, no run with zeros is needed.
        times = sum(0 in probe.uses[0].positions for probe in probes)
        terms = [x / times for x in _terms(case, part, [result[part] for result in results])]
        total, (whole,) = _target(case, terms, None), _terms(case, part, [main[part]])
        return bool(np.all(abs(total.value - whole) <= total.sigma))

    for probe, result in [] if all(map(adds_up, parts)) else zip(probes, results):
        used = probe.uses[0].positions
        zeros = tuple(
            v if k in used else np.zeros_like(v) for k, v in enumerate(plain.cotangents[0])
        )
        explicit = candidate.reverse([zeros])
        targets = {p: _target(case, _terms(case, p, [explicit[p]]), main[p]) for p in parts}
        yield Run({part: result[part] for part in parts}, probe, targets)
