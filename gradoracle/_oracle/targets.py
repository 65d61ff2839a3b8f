"""Turn walks into targets: which elements are checked, exempt or excused."""

from dataclasses import replace
from typing import Any

import numpy as np

from gradoracle._core.answers import ELEMENT_SIGMAS, Expected, Target
from gradoracle._core.case import Case, Part
from gradoracle._core.formats import FLOAT64, coarsest, widen
from gradoracle._oracle.passes import Pass, settle, survey_kinks
from gradoracle._oracle.problem import Problem
from gradoracle._oracle.subgradients.ranges import open_kinks

_NEGLIGIBLE_ROUNDINGS = 48
"""A bound below this many roundings of the cotangent's scale checks even a zero reference."""


def expect(problem: Problem, first: Pass | None = None) -> Expected:
    """The targets of a problem."""
    found = settle(problem, first)
    surveyed = survey_kinks(problem, found)
    targets = {
        p: Target(r.value, r.sigma, estimated=found.estimated) for p, r in found.readings.items()
    }
    shared = None
    if surveyed:
        targets, shared = open_kinks(problem, targets, *surveyed)
    return Expected(_classify(problem, targets, found), shared)


def _some(mask: Any) -> bool:
    return mask is not np.False_ and bool(mask.any())


def _any(mask: Any, shape: tuple[int, ...]) -> np.ndarray | None:
    return np.broadcast_to(mask, shape) if _some(mask) else None


def scale(problem: Problem, part: Part) -> float:
    """The product of the largest cotangents, or tangents, in which a part is linear."""
    entries = problem.case.vectors_of(part)
    return float(np.prod([max(abs(widen(v)).max(initial=0.0) for v in e) for e in entries]))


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
    if size.max(initial=0.0) < largest * 2.0**-part.order / 2:
        return np.False_
    weight: Any = 2.0**-part.order
    if problem.derivatives.elementwise:
        weight = 1.0
        for entry in problem.case.vectors_of(part):
            weight = weight * np.clip(np.min([abs(widen(v)) for v in entry], 0), 0.5, 1.0)
    return np.isfinite(size) & (size + bound / 2 > largest * weight)


def _classify(problem: Problem, targets: dict[Part, Target], found: Pass) -> dict[Part, Target]:
    elementwise, case, classified = problem.derivatives.elementwise, problem.case, {}
    overflowed: dict[int, Any] = {}
    outside = np.False_  # Where the function itself has no value.
    for part, target in targets.items():
        value, size, bound = target.value, abs(target.value), ELEMENT_SIGMAS * target.sigma
        if target.low is not None and target.high is not None:
            size = np.maximum(abs(target.low), abs(target.high))
        overflow = _overflows(problem, part, size, bound)
        may_be_nonfinite = (
            overflow if target.may_be_nonfinite is None else overflow | target.may_be_nonfinite
        )
        for order, lower in overflowed.items():
            may_be_nonfinite = may_be_nonfinite | lower if order < part.order else may_be_nonfinite
        overflowed[part.order] = overflowed.get(part.order, np.False_) | (
            overflow if elementwise else overflow.any()
        )

        unchecked: Any = np.False_
        if not (resolved := bound <= size).all():
            enough = np.maximum(size, _negligible(problem, part))
            if target.estimated:  # A normwise bound checks the zeros of a result against its norm.
                enough = np.maximum(enough, 1e-3 * size.max(initial=0.0, where=resolved))
            unchecked = ~(bound <= enough)
        no_reference = np.False_ if target.no_reference is None else target.no_reference
        if _some(unchecked):
            # Where even the stable formula is mostly noise, a sound kernel may land on a pole.
            track_error = ~(ELEMENT_SIGMAS * found.readings[part].stable <= enough)
            may_be_nonfinite = may_be_nonfinite | (track_error & np.isfinite(value))
        if found.track_zeros:
            if part.order == 0:
                outside = outside | (np.isnan(value) if elementwise else np.isnan(value).any())
            elif elementwise:
                value = np.where(outside, np.nan, value)
            no_reference = no_reference | (~np.isfinite(value) & ~outside)
            unchecked = unchecked | ~np.isfinite(value)
        if found.rescued and not case.strict:
            may_be_nonfinite = may_be_nonfinite | found.rescued[part]
        if _some(overflow):
            unchecked = unchecked | (size > case.format_of(part).largest)
        if target.unchecked is not None:
            unchecked = unchecked | target.unchecked | no_reference
        classified[part] = replace(
            target,
            value=value,
            unchecked=_any(unchecked, value.shape),
            no_reference=_any(no_reference, value.shape),
            may_be_nonfinite=_any(may_be_nonfinite, value.shape),
        )
    return classified


def rescaled(problem: Problem, main: Expected, probe: Case) -> Expected | None:
    """An elementwise problem's gradients under the broadcast probe, if no new walk is needed.

    Each first-order element is linear in its own cotangent, and so is its σ.
    """
    case, head = problem.case, widen(problem.case.cotangents[0][0])
    constant = probe.cotangents[0][0]
    if case.outputs > 1 or probe.order > 1 or head.dtype != float or not head.size:
        return None
    if constant.size > 1 and any(constant.strides):  # The probe varies a caller's constant.
        return None
    factor = float(constant.flat[0]) / head
    size = abs(factor)
    if not 1 <= size.min() <= size.max() <= 4:
        return None
    targets = {}
    for part in probe.parts():
        target, format = main.targets[part], case.format_of(part)
        if not (target.unchecked is target.may_be_nonfinite is target.low is None):
            return None
        if part.order:
            value, sigma = target.value * factor, target.sigma * size
            if not (magnitude := abs(value)).max() < format.largest / 4:
                return None
            if format is FLOAT64:  # The rescaling rounds twice more.
                sigma += 2.0**-53 * magnitude
            targets[part] = Target(value, sigma)
    return Expected(targets)
