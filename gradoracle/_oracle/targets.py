"""Turn values and σ into targets: which elements can be checked, and which may be NaN."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from gradoracle._core import arrays, bits, thresholds
from gradoracle._core.answers import Expected, Target
from gradoracle._core.arrays import Array
from gradoracle._core.case import Case, Part
from gradoracle._core.formats import FLOAT32, FLOAT64, coarsest, finest, format_of
from gradoracle._oracle import constants
from gradoracle._oracle.passes import Pass
from gradoracle._oracle.problem import Problem
from gradoracle._oracle.readings import Reading
from gradoracle._oracle.subgradients import sampling
from gradoracle._oracle.subgradients.ranges import open_kinks


def expected(problems: Sequence[Problem], passes: Sequence[Pass]) -> list[Expected]:
    """Make the targets of the main problem, and of any that differ from it in their cotangents."""
    results = []
    for problem, found in zip(problems, passes):
        for part, reading in found.readings.items():
            if _cancels(problem, part, reading, is_main=found is passes[0]):
                # Other algebra need not cancel as neatly, and then errs as in the main problem.
                main = passes[0].readings.get(part, reading)
                main = main if main.place == reading.place else reading
                ratio = scale(problem, part) / (scale(problems[0], part) or 1.0)
                value, sigma = arrays.run(_zeroed, reading.value, reading.sigma, main.sigma, ratio)
                found.readings[part] = reading._replace(
                    value=value, sigma=sigma, nonzero=None
                ).measured()
        targets = {
            part: Target(
                own.value,
                own.sigma,
                nonzero=own.nonzero if own.overview.widest_unresolved else None,
                drifts=own.drifts,
                place=own.place,
            )
            for part, own in found.readings.items()
        }
        ties = None
        if surveyed := sampling.survey(problem, found):
            targets, ties = open_kinks(problem, targets, *surveyed)
        results.append(Expected(_classify(problem, targets, found), ties))
    return results


def stands_alone(problem: Problem, found: Pass) -> bool:
    """Whether a piece can be judged alone. An overflow or a NaN also excuses elements elsewhere."""
    overflows = (_may_overflow(problem, part, reading) for part, reading in found.readings.items())
    return found.is_finite() and not any(overflows)


def _may_overflow(problem: Problem, part: Part, reading: Reading) -> bool:
    most = problem.case.format_of(part).largest * thresholds.MIN_COTANGENT**part.order
    return not reading.overview.largest < most / 2


def _cancels(problem: Problem, part: Part, reading: Reading, *, is_main: bool) -> bool:
    """Whether all of a gradient is the oracle's own noise, as that of a bias before a norm is."""
    if not part.order or (reading.overview.signal and problem.case.format_of(part) is not FLOAT64):
        return False
    if reading.overview.largest_resolved:
        return False
    own, kernel = format_of(reading.value.dtype), problem.case.format_of(part)
    if own is FLOAT32 and is_main:  # A quick pass cannot tell 0 from a small gradient.
        return False
    ratio = own.unit / (kernel if own is FLOAT32 else finest([kernel, FLOAT32])).unit
    noise = thresholds.LIKELY_SIGMAS * ratio
    return bool(arrays.measure(_is_below, reading.value, reading.stable, noise, kernel.floor))


def _is_below(xp: Any, value: Array, stable: Array, noise: float, floor: float) -> Array:
    return xp.all(abs(value) <= noise * xp.maximum(stable - floor, 0.0))


def _zeroed(xp: Any, value: Array, sigma: Array, main: Array, ratio: float) -> tuple[Array, Array]:
    usual = xp.where(xp.isfinite(main), main * ratio, 0.0)
    return xp.zeros_like(value), xp.maximum(sigma, usual) + abs(value)


def scale(problem: Problem, part: Part) -> float:
    """Multiply the largest magnitudes of the cotangents or tangents that a part depends on."""
    found = 1.0
    for entry in problem.case.vectors_of(part):
        found *= max(bits.extent(v).largest for v in entry)
    return found


def _negligible(problem: Problem, part: Part) -> float:
    """Return the bound below which an element counts as checked, even if its reference is 0.

    That is about half of the digits of its cotangents, which a gradient that cancels still has.
    """
    arithmetic = problem.arithmetic(part)
    format = coarsest([arithmetic.target, arithmetic.declared.compute or arithmetic.target])
    unit = coarsest(filter(None, [format, *arithmetic.declared])).computed.unit
    own = unit**0.5 * scale(problem, part) + 2 * thresholds.ELEMENT_SIGMAS * format.computed.floor
    return thresholds.LIKELY_SIGMAS * own


def _beside_others(problem: Problem, part: Part, reading: Reading) -> float:
    """The same, for an element that counts as checked because it is tested in a group."""
    overview = reading.overview
    if problem.derivatives.elementwise:
        return 0.0
    if part.order and not overview.largest:
        # This is the size that it would have if its terms, whose signs are random, did not cancel.
        terms = sum(v.size for v in problem.case.vectors_of(part)[0])
        return scale(problem, part) * max(terms / max(math.prod(problem.shape(part)), 1), 1) ** 0.5
    return thresholds.ELEMENT_SIGMAS * overview.signal / max(reading.value.size, 1)


def _classify(problem: Problem, targets: dict[Part, Target], found: Pass) -> dict[Part, Target]:
    case, classified = problem.case, {}
    overflowed: dict[int, list[Array]] = {}
    outside: Array = False  # Where the function itself has no value.
    for part, target in targets.items():
        reading = found.readings[part]
        lower = [
            mask for order, masks in overflowed.items() if order < part.order for mask in masks
        ]
        rare = found.track_zeros or lower or _may_overflow(problem, part, reading)
        rare = rare or target.unchecked is not None
        if not (rare or reading.overview.widest_unresolved):
            classified[part] = target
            continue
        negligible = _negligible(problem, part)
        enough = max(negligible, _beside_others(problem, part, reading))
        if not rare and reading.overview.widest_unresolved <= enough:
            classified[part] = target
            continue
        excused = [*lower, *([found.rescued[part]] if found.rescued and not case.strict else [])]
        masks, value, overflow, outside, present = arrays.run(
            _masks,
            target.arrays() | {"stable": reading.stable, "outside": outside},
            excused,
            [list(entry) for entry in case.vectors_of(part) if problem.derivatives.elementwise],
            (negligible, enough, case.format_of(part).largest),
            order=part.order,
            elementwise=problem.derivatives.elementwise,
            track_zeros=found.track_zeros,
        )
        *kept, overflows = np.asarray(present)
        if overflows:
            overflowed.setdefault(part.order, []).append(overflow)
        masks = {name: masks[name] if keep else None for name, keep in zip(sorted(masks), kept)}
        classified[part] = replace(target, value=target.value if value is None else value, **masks)
    return classified


def _masks(
    xp: Any,
    given: dict[str, Array],
    excused: list[Array],
    vectors: list[list[Array]],
    sizes: tuple[float, float, float],
    *,
    order: int,
    elementwise: bool,
    track_zeros: bool,
) -> Any:
    """Find a target's masks, where it overflows, and where the function has no value."""
    negligible, enough, largest = sizes
    value, outside = given["value"], given["outside"]
    bound = thresholds.ELEMENT_SIGMAS * given["sigma"]
    size = xp.maximum(abs(given["low"]), abs(given["high"])) if "low" in given else abs(value)
    none = xp.zeros(value.shape, bool)

    # A kernel may overflow before the cotangent scales its result down.
    weight = 1.0 if elementwise else thresholds.MIN_COTANGENT**order
    for entry in vectors:
        smallest = xp.min(xp.stack([abs(v).astype(float) for v in entry]), 0)
        weight = weight * xp.clip(smallest, thresholds.MIN_COTANGENT, 1.0)
    most = largest * weight
    overflow = xp.isfinite(size) & (size >= most / 2) & (size + bound / 2 > most)

    unchecked = ~(bound <= xp.maximum(size, enough))
    # Where even the stable formula is mostly noise, a correct kernel may divide by 0.
    noisy = unchecked & ~(
        thresholds.ELEMENT_SIGMAS * given["stable"] <= xp.maximum(size, negligible)
    )
    nan_ok = given.get("may_be_nonfinite", none) | overflow | (noisy & xp.isfinite(value))
    for mask in excused:
        nan_ok = nan_ok | mask
    no_reference, changed = given.get("no_reference", none), None
    if track_zeros:
        if not order:
            outside = outside | (xp.isnan(value) if elementwise else xp.any(xp.isnan(value)))
        elif elementwise:
            value = changed = xp.where(outside, np.nan, value)
        no_reference = no_reference | (~xp.isfinite(value) & xp.logical_not(outside))
        unchecked = unchecked | ~xp.isfinite(value)
    unchecked = unchecked | (size > largest) | given.get("unchecked", none) | no_reference
    masks = {"may_be_nonfinite": nan_ok, "no_reference": no_reference, "unchecked": unchecked}
    present = xp.stack([xp.any(mask) for mask in (*masks.values(), overflow)])
    return masks, changed, overflow if elementwise else xp.any(overflow), outside, present


def can_rescale(case: Case, probe: Case) -> bool:
    """Whether the second set's targets are the main ones times a modest factor.

    In an elementwise problem or a loss, each element of a gradient is linear in one cotangent.
    """
    cotangent, constant = case.cotangents[0][0], probe.cotangents[0][0]
    if case.outputs > 1 or probe.order > 1 or cotangent.dtype.kind == "c" or not cotangent.size:
        return False
    if arrays.distinct(constant).size > 1:  # This probe is random, not constant.
        return False
    size, own = abs(float(bits.first(constant))), bits.extent(cotangent)
    return not own.has_zero and own.largest <= size <= constants.MAX_RESCALE * own.smallest


def rescaled(problem: Problem, main: Expected, found: Pass, probe: Case) -> Expected | None:
    """Derive the second set's targets from the main ones, or return None if that is unsafe."""
    cotangent, constant = problem.case.cotangents[0][0], float(bits.first(probe.cotangents[0][0]))
    targets = {}
    for part in filter(main.targets.__contains__, probe.parts()):
        target, format = main.targets[part], problem.case.format_of(part)
        if not all(x is None for x in (target.no_reference, target.may_be_nonfinite, target.low)):
            return None
        if part.order:
            most = format.largest / constants.MAX_RESCALE**2
            if not found.readings[part].overview.largest < most:
                return None
            error = FLOAT64.unit if format is FLOAT64 else 0.0
            value, sigma = arrays.run(
                _times, target.value, target.sigma, cotangent, constant, error=error
            )
            targets[part] = replace(target, value=value, sigma=sigma, drifts=None)
    return Expected(targets)


def _times(
    xp: Any, value: Array, sigma: Array, cotangent: Array, constant: float, *, error: float
) -> tuple[Array, Array]:
    factor = constant / cotangent.astype(sigma.dtype)
    factor = factor.reshape(()) if factor.size == 1 else factor
    value, sigma = value * factor, sigma * abs(factor)
    return value, sigma + error * abs(value) if error else sigma
