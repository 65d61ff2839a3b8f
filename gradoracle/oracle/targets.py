"""Turn walks into targets: which elements are checked, exempt or excused, and on which kinks."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from gradoracle._case import Part
from gradoracle._expected import ELEMENT_SIGMAS, Expected, Target, Ties
from gradoracle._formats import coarsest, widen
from gradoracle.oracle import kinks, ties
from gradoracle.oracle.evaluate import Problem, Reading, is_finite
from gradoracle.oracle.walk import Walk

_NEGLIGIBLE_ROUNDINGS = 48
"""A bound below this many roundings of the cotangent's scale checks even a zero reference."""


@dataclass
class Pass:
    """What walking a problem found."""

    readings: dict[Part, Reading]
    opened: Any
    """Whether a branch is open: for each element of a flat problem, or for the whole."""
    estimated: bool = False
    careful: bool = False
    rescued: dict[Part, np.ndarray] | None = None
    """Where a part is finite only because a cotangent is zero."""


def opened_branches(walk: Walk, flat: bool) -> Any:
    """Where a walk met an open branch."""
    opened: Any = np.False_
    for near in walk.branches.values():
        opened = opened | (near if flat else near.any())
    return opened


def _walk(problem: Problem, careful: bool = False, zero_vectors: bool = False) -> Pass:
    parts, found = problem.derivatives.parts, Pass({}, np.False_, careful=careful)
    for arithmetic in dict.fromkeys(map(problem.arithmetic, parts)):
        walk = Walk(arithmetic, careful=careful)
        readings = problem.read(walk, zero_vectors=zero_vectors)
        found.readings |= {p: r for p, r in readings.items() if problem.arithmetic(p) == arithmetic}
        found.opened = found.opened | opened_branches(walk, problem.derivatives.flat)
        found.estimated |= walk.estimated
    found.readings = {part: found.readings[part] for part in parts}
    return found


def settle(problem: Problem, first: Pass | None = None) -> Pass:
    """Walk a problem, and again with structural zeros if anything is not finite."""
    first = first or _walk(problem)
    if is_finite(first.readings):
        return first
    found = _walk(problem, careful=True)
    vectors = problem.arrays()[len(problem.case.inputs) :]
    if not is_finite(found.readings) and any(np.any(v == 0) for v in vectors):
        before, found = found.readings, _walk(problem, careful=True, zero_vectors=True)
        found.rescued = {
            part: ~np.isfinite(before[part].sigma) & np.isfinite(reading.sigma)
            for part, reading in found.readings.items()
        }
    for part, reading in found.readings.items():
        if part.order == 0:  # Values follow IEEE arithmetic, in which no zero is structural.
            lost = np.isnan(first.readings[part].value)
            found.readings[part] = reading._replace(value=np.where(lost, np.nan, reading.value))
    return found


def survey_kinks(problem: Problem, found: Pass) -> tuple[Any, kinks.Survey] | None:
    """The samples of a problem with open branches, and an index to the elements they are for."""
    if not np.any(found.opened):
        return None
    if not problem.derivatives.flat:
        return ..., kinks.survey(problem, found.careful)
    index = np.flatnonzero(np.broadcast_to(found.opened, problem.case.inputs[0].shape))
    return index, kinks.survey(problem.subset(index), found.careful)


def expect(problem: Problem, first: Pass | None = None) -> Expected:
    """The targets of a problem."""
    found = settle(problem, first)
    surveyed = survey_kinks(problem, found)
    targets = {
        p: Target(r.value, r.sigma, estimated=found.estimated) for p, r in found.readings.items()
    }
    shared = None
    if surveyed:
        targets, shared = _open_kinks(problem, targets, *surveyed)
    return Expected(_classify(problem, targets, found), shared)


def _spread_out(index: Any, values: np.ndarray, rest: Any, shape: tuple[int, ...]) -> np.ndarray:
    whole = np.array(np.broadcast_to(rest, shape), values.dtype)
    whole[index] = values
    return whole


def _open_kinks(
    problem: Problem, targets: dict[Part, Target], index: Any, survey: kinks.Survey
) -> tuple[dict[Part, Target], Ties | None]:
    flat, opened = problem.derivatives.flat, {}
    jumps = kinked = np.False_
    for part, target in targets.items():
        spread, value, shape = survey.spreads[part], target.value[index], target.value.shape
        low, high = np.minimum(spread.low, value.real), np.maximum(spread.high, value.real)
        size = np.maximum(abs(low), abs(high))
        varies = high - low > 1e-14 * size
        sigma = np.maximum(target.sigma[index], spread.sigma)
        sigma = np.where(
            varies, np.maximum(sigma, 2 * problem.case.format_of(part).unit * size), sigma
        )
        inside = (value.real > low) & (value.real < high)
        two_valued = varies & ~spread.several & ~inside
        if part.order == 0:
            ends = two_valued & (high - low > 2 * ELEMENT_SIGMAS * sigma)
            jumps = jumps | ends if flat else jumps
        else:
            ends = two_valued & jumps
        if not survey.exhaustive:
            margin = np.where(spread.several, survey.margin * (high - low), 0.0)
            low, high = low - margin, high + margin
        # A wide range proves little, unless it is the whole set of subgradients.
        wide = varies & (high - low + ELEMENT_SIGMAS * sigma > abs(value))
        complete = survey.exhaustive | (~spread.several & (not survey.contested))
        unchecked = wide & ~(ends if part.order == 0 else complete & (part.order == 1))
        exempt = spread.broken & (part.order > 0)
        if part.order == 1 and flat:
            kinked = kinked | (high - low > ELEMENT_SIGMAS * sigma)
        if part.order > 1:
            kinked = kinked | varies if flat else kinked
            exempt = exempt | (kinked if flat else False)
        opened[part] = replace(
            target,
            sigma=_spread_out(index, sigma, target.sigma, shape),
            low=_spread_out(index, np.where(varies, low, value.real), target.value.real, shape),
            high=_spread_out(index, np.where(varies, high, value.real), target.value.real, shape),
            ends=_spread_out(index, ends, False, shape),
            unchecked=_spread_out(index, unchecked, False, shape),
            exempt=_spread_out(index, exempt, False, shape),
        )
        if value.dtype.kind == "c":
            opened[part] = replace(opened[part], low=None, high=None, ends=None)
    if survey.gradients is None:
        return opened, None
    return opened, _tie(problem, targets, opened, index, survey)


def _tie(
    problem: Problem,
    plain: dict[Part, Target],
    targets: dict[Part, Target],
    index: Any,
    survey: kinks.Survey,
) -> Ties:
    """The ties among the first-order gradients. Their targets are updated in place."""
    case = problem.case
    parts = [Part(1, "reverse", "input", i) for i in case.wrt]

    def joined(name: str, targets: dict[Part, Target] = targets) -> np.ndarray:
        return np.concatenate([getattr(targets[p], name)[index].ravel() for p in parts])

    deviations = np.where(joined("exempt"), 0.0, survey.gradients - joined("value"))
    deviations = np.where(np.isfinite(deviations), deviations, 0.0)
    if problem.derivatives.flat:
        found, members = ties.per_element(deviations, joined("sigma"), len(parts))
        place, element = np.divmod(members, len(index))
        return replace(found, span_index=place * case.inputs[0].size + index[element])

    labels = np.concatenate([widen(case.inputs[i]).ravel() for i in case.wrt])
    low, high, unchecked = joined("low"), joined("high"), joined("unchecked")
    varies = high > low
    if survey.crowded and problem.derivatives.program.names() & {
        "argmax",
        "argmin",
        "sort",
        "top_k",
    }:
        # A member of a crowd may have won in no sample. It may have what its equals may.
        label = np.unique(labels, return_inverse=True)[1]
        least, most = np.full(len(labels), np.inf), np.full(len(labels), -np.inf)
        np.minimum.at(least, label[varies], low[varies])
        np.maximum.at(most, label[varies], high[varies])
        low, high = np.minimum(low, least[label]), np.maximum(high, most[label])
        unchecked, varies = unchecked | (~varies & (high > low)), high > low
    found, held = ties.coupled(
        survey,
        deviations,
        joined("sigma"),
        joined("sigma", plain),
        labels,
        varies & ~joined("exempt"),
    )
    cuts = np.cumsum([targets[p].value.size for p in parts])[:-1]
    for part, *pieces in zip(parts, *(np.split(a, cuts) for a in (low, high, unchecked & ~held))):
        low, high, unchecked = (piece.reshape(targets[part].value.shape) for piece in pieces)
        targets[part] = replace(targets[part], low=low, high=high, unchecked=unchecked)
    return found


def _any(mask: Any, shape: tuple[int, ...]) -> np.ndarray | None:
    return np.broadcast_to(mask, shape) if np.any(mask) else None


def scale(problem: Problem, part: Part) -> float:
    """The product of the largest cotangents, or tangents, in which a part is linear."""
    entries = problem.case.vectors_of(part)
    return float(np.prod([max(np.max(abs(widen(v)), initial=0.0) for v in e) for e in entries]))


def _negligible(problem: Problem, part: Part) -> float:
    """The bound below which an element is checked, however small its reference."""
    arithmetic = problem.arithmetic(part)
    format = coarsest([arithmetic.target, arithmetic.claimed or arithmetic.target])
    relative = _NEGLIGIBLE_ROUNDINGS * format.unit
    # Terms that cancel multiply with each order. Allow for them while that is far below any fault.
    relative = max(relative, min(relative * 3 ** max(part.order, 1), 1e-3))
    return relative * scale(problem, part) + 4 * ELEMENT_SIGMAS * format.floor


def _overflows(problem: Problem, part: Part, size: np.ndarray, bound: np.ndarray) -> Any:
    """Where a part, or its derivative before a small cotangent scales it, cannot be stored."""
    largest = problem.case.format_of(part).largest
    if np.max(size, initial=0.0) < largest * 2.0**-part.order / 2:
        return np.False_
    weight: Any = 2.0**-part.order
    if problem.derivatives.flat:
        weight = 1.0
        for entry in problem.case.vectors_of(part):
            weight = weight * np.clip(np.min([abs(widen(v)) for v in entry], 0), 0.5, 1.0)
    return np.isfinite(size) & (size + bound / 2 > largest * weight)


def _classify(problem: Problem, targets: dict[Part, Target], found: Pass) -> dict[Part, Target]:
    flat, case, classified = problem.derivatives.flat, problem.case, {}
    overflowed: dict[int, Any] = {}
    outside = np.False_  # Where the function itself has no value.
    for part, target in targets.items():
        value, size, bound = target.value, abs(target.value), ELEMENT_SIGMAS * target.sigma
        if target.low is not None and target.high is not None:
            size = np.maximum(abs(target.low), abs(target.high))
        overflow = _overflows(problem, part, size, bound)
        excused = overflow
        for order, lower in overflowed.items():
            excused = excused | lower if order < part.order else excused
        overflowed[part.order] = overflowed.get(part.order, False) | (
            overflow if flat else overflow.any()
        )

        enough = np.maximum(size, _negligible(problem, part))
        unchecked = ~(bound <= enough)
        exempt = np.False_ if target.exempt is None else target.exempt
        if unchecked.any():
            # Where even the stable formula is mostly noise, a sound kernel may land on a pole.
            noisy = ~(ELEMENT_SIGMAS * found.readings[part].stable <= enough)
            excused = excused | (noisy & np.isfinite(value))
        if found.careful:
            if part.order == 0:
                outside = outside | (np.isnan(value) if flat else np.isnan(value).any())
            elif flat:
                value = np.where(outside, np.nan, value)
            exempt = exempt | (~np.isfinite(value) & ~outside)
            unchecked = unchecked | ~np.isfinite(value)
        if found.rescued and not case.strict:
            excused = excused | found.rescued[part]
        if np.any(overflow):
            unchecked = unchecked | (size > case.format_of(part).largest)
        if target.unchecked is not None:
            unchecked = unchecked | target.unchecked | exempt
        classified[part] = replace(
            target,
            value=value,
            unchecked=_any(unchecked, value.shape),
            exempt=_any(exempt, value.shape),
            excused=_any(excused, value.shape),
        )
    return classified
