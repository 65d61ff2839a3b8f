"""Turn values and σ into targets: which elements can be checked, and which may be NaN."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from gradoracle._core.answers import (
    ELEMENT_SIGMAS,
    RMS_SIGMAS,
    Expected,
    Target,
    is_weak,
    rms_limit,
)
from gradoracle._core.arrays import Mask, Shape
from gradoracle._core.blocks import BLOCK, in_blocks, sample
from gradoracle._core.case import Case, Part
from gradoracle._core.formats import FLOAT32, FLOAT64, coarsest, finest, largest_magnitude, widen
from gradoracle._oracle import constants, passes, second_look
from gradoracle._oracle.passes import Pass
from gradoracle._oracle.problem import Problem
from gradoracle._oracle.subgradients import sampling
from gradoracle._oracle.subgradients.ranges import open_kinks


def expect(problems: Sequence[Problem]) -> list[Expected]:
    """Compute the targets of problems that differ only in their cotangents."""
    problems, found = passes.settle(problems)
    second_look.refine(problems, found)
    return [_expected(*each, problems[0], found[0]) for each in zip(problems, found)]


def _expected(problem: Problem, found: Pass, main: Problem, main_found: Pass) -> Expected:
    targets = {}
    for part, (value, _, sigma) in found.readings.items():
        if _cancels(problem, part, value, sigma):
            # Other algebra need not cancel as neatly, and then errs as under the main cotangents.
            usual = main_found.readings[part].sigma * scale(problem, part) / scale(main, part)
            sigma = np.maximum(sigma, np.where(np.isfinite(usual), usual, 0.0))
            value, sigma = np.zeros_like(value), sigma + abs(value)
        scale_bound = found.scale_bounds.get(part)
        targets[part] = Target(value, sigma, estimated=found.estimated, scale_bound=scale_bound)
    shared = None
    if surveyed := sampling.survey(problem, found):
        targets, shared = open_kinks(problem, targets, *surveyed)
    return Expected(_classify(problem, targets, found), shared)


def _cancels(problem: Problem, part: Part, *arrays: np.ndarray) -> bool:
    """Whether all of a gradient is float64's own noise, as that of a bias before a norm is."""
    if not part.order or problem.derivatives.elementwise:
        return False
    ratio = FLOAT64.unit / finest([problem.case.format_of(part), FLOAT32]).unit
    noise = constants.CANCELLED_SIGMAS * ratio
    # A sample settles the usual case.
    return all(np.all(abs(v) < noise * sigma) for v, sigma in (map(sample, arrays), arrays))


def _mask_or_none(mask: Mask, shape: Shape) -> np.ndarray | None:
    return np.broadcast_to(mask, shape) if mask.any() else None


def scale(problem: Problem, part: Part) -> float:
    """Multiply the largest magnitudes of the cotangents or tangents that a part depends on."""
    entries = problem.case.vectors_of(part)
    return float(np.prod([max(map(largest_magnitude, e)) for e in entries]))


def _negligible(problem: Problem, part: Part) -> float:
    """Return the bound below which an element counts as checked, even if its reference is 0."""
    arithmetic = problem.arithmetic(part)
    format = coarsest([arithmetic.target, arithmetic.claimed or arithmetic.target])
    unit = coarsest(filter(None, [format, arithmetic.matmul, arithmetic.accumulate])).computed.unit
    relative = constants.NEGLIGIBLE_ROUNDINGS * unit
    grown = relative * constants.GROWTH_PER_ORDER ** max(part.order, 1)
    relative = max(relative, min(grown, constants.MAX_NEGLIGIBLE))
    underflow = constants.NEGLIGIBLE_UNDERFLOWS * ELEMENT_SIGMAS * format.computed.floor
    return relative * scale(problem, part) + underflow


def _uncancelled(problem: Problem, part: Part, elements: int) -> float:
    """The size that a gradient of exactly 0 would have if its terms did not cancel.

    Each element stands for its share of the cotangent's elements, whose signs are random.
    """
    return scale(problem, part) * max(_terms(problem, part, elements), 1) ** 0.5


def _terms(problem: Problem, part: Part, elements: int) -> float:
    """How many elements of the cotangent there are for each of a gradient's."""
    return sum(v.size for v in problem.case.vectors_of(part)[0]) / max(elements, 1)


def _collective(target: Target) -> float:
    """Return the bound under which an element helps the RMS test to see an error of typical size.

    Elements that are mostly noise set no such size for the others.
    """
    size, sigma = abs(sample(target.value)), sample(target.sigma)
    typical = np.sum(size, where=sigma < size) / size.size
    return float(typical) * ELEMENT_SIGMAS / rms_limit(target.value.size)


def _is_all_checked(problem: Problem, part: Part, target: Target) -> bool:
    """Settle the usual case for a large array block by block, without masks of the full size."""
    if target.low is not None or target.estimated or is_weak(target.value, target.sigma):
        return False
    value, sigma = target.value.reshape(-1), target.sigma.reshape(-1)
    negligible = max(_negligible(problem, part), _collective(target))
    limit = problem.case.format_of(part).largest * constants.MIN_COTANGENT**part.order / 2

    def is_checked(place: slice) -> bool:
        size = np.maximum(abs(value[place]), negligible)
        return bool(size.max() < limit and np.all(ELEMENT_SIGMAS * sigma[place] <= size))

    return all(in_blocks(is_checked, value.size))


def _enough(
    problem: Problem, part: Part, target: Target, size: np.ndarray, stable: np.ndarray
) -> np.ndarray:
    """Return, for each element, the widest bound under which it counts as checked."""
    sigma, negligible = target.sigma, _negligible(problem, part)
    if part.kind == "input" and target.scale_bound is None and is_weak(size, sigma):
        # Not even its absence would show. Only a gradient that really vanishes can pass then: one
        # that is 0, underflows, or is in a saturated tail, where the stable formula resolves it.
        format = problem.case.format_of(part)
        sigmas = ELEMENT_SIGMAS if format is FLOAT64 else constants.VANISHING_SIGMAS
        zero = np.maximum(stable - format.floor, 0.0) * sigmas
        # A mean makes each element's gradient small, though together they move the loss.
        share = min(_terms(problem, part, size.size), 1.0)
        underflow = constants.NEGLIGIBLE_UNDERFLOWS * ELEMENT_SIGMAS * format.floor * share
        if not (problem.derivatives.elementwise or size.any()):
            negligible = max(negligible, _uncancelled(problem, part, size.size))
        vanishes = (size <= zero + underflow) | (RMS_SIGMAS * stable <= np.minimum(size, sigma))
        return np.where(vanishes, np.maximum(size, negligible), size)
    if target.estimated:  # A normwise bound is as wide at a zero as at the largest element.
        largest = size.max(initial=0.0, where=ELEMENT_SIGMAS * sigma <= size)
        negligible = max(negligible, constants.NORMWISE_NEGLIGIBLE * largest)
    elif not problem.derivatives.elementwise:
        negligible = max(negligible, _collective(target))
    return np.maximum(size if target.scale_bound is None else ELEMENT_SIGMAS * size, negligible)


def _overflows(problem: Problem, part: Part, size: np.ndarray, bound: np.ndarray) -> Mask:
    """Find where a part overflows its dtype, either before or after the cotangent scales it."""
    largest = problem.case.format_of(part).largest
    weight = constants.MIN_COTANGENT**part.order
    if size.max(initial=0.0) < largest * weight / 2:
        return np.False_
    if problem.derivatives.elementwise:
        weight = 1.0
        for entry in problem.case.vectors_of(part):
            smallest = np.min([abs(widen(v)) for v in entry], 0)
            weight = weight * np.clip(smallest, constants.MIN_COTANGENT, 1.0)
    return np.isfinite(size) & (size + bound / 2 > largest * weight)


def _classify(problem: Problem, targets: dict[Part, Target], found: Pass) -> dict[Part, Target]:
    elementwise, case, classified = problem.derivatives.elementwise, problem.case, {}
    overflowed: dict[int, Mask] = {}
    outside = np.False_  # Where the function itself has no value.
    for part, target in targets.items():
        ordinary = not (found.track_zeros or any(mask.any() for mask in overflowed.values()))
        if ordinary and target.value.size > BLOCK and _is_all_checked(problem, part, target):
            classified[part] = target
            continue
        value, size, bound = target.value, abs(target.value), ELEMENT_SIGMAS * target.sigma
        if target.low is not None and target.high is not None:
            size = np.maximum(abs(target.low), abs(target.high))
        overflow = _overflows(problem, part, size, bound)
        nan_ok = overflow if target.may_be_nonfinite is None else overflow | target.may_be_nonfinite
        for order, lower in overflowed.items():
            nan_ok = nan_ok | lower if order < part.order else nan_ok
        overflowed[part.order] = overflowed.get(part.order, np.False_) | (
            overflow if elementwise else overflow.any()
        )

        unchecked: Mask = np.False_
        if not (bound <= size).all():
            enough = _enough(problem, part, target, size, found.readings[part].stable)
            unchecked = ~(bound <= enough)
        no_reference = np.False_ if target.no_reference is None else target.no_reference
        if unchecked.any():
            # Where even the stable formula is mostly noise, a correct kernel may divide by 0.
            tolerable = np.maximum(size, _negligible(problem, part))
            mostly_noise = unchecked & ~(ELEMENT_SIGMAS * found.readings[part].stable <= tolerable)
            nan_ok = nan_ok | (mostly_noise & np.isfinite(value))
        if found.track_zeros:
            if part.order == 0:
                outside = outside | (np.isnan(value) if elementwise else np.isnan(value).any())
            elif elementwise:
                value = np.where(outside, np.nan, value)
            no_reference = no_reference | (~np.isfinite(value) & ~outside)
            unchecked = unchecked | ~np.isfinite(value)
        if found.rescued and not case.strict:
            nan_ok = nan_ok | found.rescued[part]
        if overflow.any():
            unchecked = unchecked | (size > case.format_of(part).largest)
        if target.unchecked is not None:
            unchecked = unchecked | target.unchecked | no_reference
        classified[part] = replace(
            target,
            value=value,
            unchecked=_mask_or_none(unchecked, value.shape),
            no_reference=_mask_or_none(no_reference, value.shape),
            may_be_nonfinite=_mask_or_none(nan_ok, value.shape),
        )
    return classified


@np.errstate(all="ignore")
def rescaled(problem: Problem, main: Expected, probe: Case) -> Expected | None:
    """Derive the broadcast probe's targets from the main ones, or return None if that is unsafe.

    In an elementwise problem or a loss, each element of a gradient is linear in one cotangent.
    """
    case, cotangent = problem.case, widen(problem.case.cotangents[0][0])
    constant = probe.cotangents[0][0]
    if case.outputs > 1 or probe.order > 1 or cotangent.dtype != float or not cotangent.size:
        return None
    if constant.size > 1 and any(constant.strides):  # This probe is random, not constant.
        return None
    factor = float(constant.flat[0]) / (cotangent.item() if cotangent.size == 1 else cotangent)
    size = abs(factor)
    if not 1 <= np.min(size) <= np.max(size) <= constants.MAX_RESCALE:
        return None
    targets = {}
    for part in probe.parts():
        target, format = main.targets[part], case.format_of(part)
        if not (target.no_reference is target.may_be_nonfinite is target.low is None):
            return None
        if part.order:
            value, sigma = target.value * factor, target.sigma * size
            if not (magnitude := abs(value)).max() < format.largest / constants.MAX_RESCALE:
                return None
            if format is FLOAT64:
                sigma += constants.RESCALE_ERROR * magnitude
            targets[part] = replace(target, value=value, sigma=sigma)
    return Expected(targets)
