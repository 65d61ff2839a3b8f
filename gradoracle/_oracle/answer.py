"""The oracle's entry points: `oracle` for `compare`, and `values` for `reference`."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial

import numpy as np

from gradoracle._core.answers import (
    ELEMENT_SIGMAS,
    MIN_FUSED_EVIDENCE,
    Answers,
    Expected,
    Model,
    Oracle,
)
from gradoracle._core.case import Case, Part
from gradoracle._core.formats import FLOAT32, FLOAT64, TF32, finest, widen
from gradoracle._core.precision import Precision
from gradoracle._derivatives.definition import Definition, Derivatives
from gradoracle._graph.settings import own_settings
from gradoracle._oracle import effort, passes, targets
from gradoracle._oracle.blocks import Joined, map_blocks
from gradoracle._oracle.constants import MAX_ABSOLUTE_ERROR, MAX_RELATIVE_ERROR
from gradoracle._oracle.problem import Care, Problem
from gradoracle._oracle.subgradients import sampling
from gradoracle._rounding.sums import PRODUCTS, SUMS

_NEXT_LOWER = {FLOAT64: replace(FLOAT32, floor=FLOAT64.floor), FLOAT32: TF32}
"""The next lower precision of each format. The range stays the same."""
_JUMPS = {"ceil", "division", "floor", "round"}


@contextmanager
def _on_host() -> Iterator[None]:
    with own_settings(), np.errstate(all="ignore"):
        yield


def _expect(problems: list[Problem]) -> list[Expected]:
    with _on_host():
        return targets.expect(problems)


def _elementwise(problem: Problem, probe: Case | None) -> tuple[Expected, Expected | None]:
    """Compute the targets in blocks, and the probe's too if they can be had by rescaling those."""
    shape = problem.case.inputs[0].shape
    main, broadcast = Joined(shape), Joined(shape)

    def work(place: slice, block: Problem) -> bool:
        main.add(place, expected := _expect([block])[0])
        if rescaled := probe and targets.rescaled(block, expected, probe):
            broadcast.add(place, rescaled)
        return bool(rescaled)

    follows = all(map_blocks(problem, work, passes.block_size(problem.device)))
    whole = main.expected()
    if not follows:
        return whole, None
    values = {part: target for part, target in whole.targets.items() if not part.order}
    return whole, Expected(values | broadcast.expected().targets)


def _answer(problem: Problem) -> Answers:
    case, broadcast = problem.case, None
    probe = case.broadcast_probe() if case.cotangents else None
    second = [replace(problem, case=probe)] if probe else []
    if problem.derivatives.elementwise:
        main, broadcast = _elementwise(problem, probe)
        if second and not broadcast:
            broadcast = _elementwise(second[0], None)[0]
    elif probe and effort.is_large(problem) and [v.size for v in case.cotangents[0]] == [1]:
        (main,) = _expect([problem])  # A loss has one cotangent, and its gradients scale with it.
        rescaled = targets.rescaled(problem, main, probe)
        values = {part: target for part, target in main.targets.items() if not part.order}
        broadcast = Expected(values | rescaled.targets) if rescaled else _expect(second)[0]
    else:
        main, broadcast, *_ = *_expect([problem, *second]), None
    provisional = problem.care is not Care.THOROUGH and effort.is_large(problem)
    return Answers(main, broadcast, problem.device, provisional)


def oracle(definition: Definition, case: Case, device: str = "cpu") -> Oracle:
    """Return an `Oracle` that answers on demand. Raise now if the definition has no derivative."""
    problem = Problem.of(definition.derivatives(case), case, device)
    shapes = [(case.inputs[0] if case.elementwise else y).shape for y in definition.outputs]
    return _oracle_of(problem, shapes)


def _oracle_of(problem: Problem, shapes: list[tuple[int, ...]]) -> Oracle:
    def under(precision: Precision) -> Oracle | None:
        names, before = problem.derivatives.program.names(), problem.case.claimed
        matters = (names, names & PRODUCTS, names & SUMS)
        if not any(steps and new is not old for steps, new, old in zip(matters, precision, before)):
            return None
        case = replace(problem.case, precision=precision.name)
        return _oracle_of(Problem.of(problem.derivatives, case, problem.device), shapes)

    return Oracle(shapes, partial(_ask, problem, shapes), under)


def _ask(
    problem: Problem, shapes: list[tuple[int, ...]], model: Model, thorough: bool
) -> Answers | None:
    problem = replace(problem, care=Care.THOROUGH if thorough else Care.QUICK)
    formats = list(map(problem.case.format_of, problem.parts()))
    if model is Model.FUSED:
        applies = any(format.is_half for format in formats) and not problem.claimed
        telling = sum(math.prod(shape) for shape in shapes) >= MIN_FUSED_EVIDENCE
        if not (applies and telling and problem.is_sampled):
            return None
        problem = replace(problem, fused=True)
    if model is Model.RELAXED:
        format = problem.claimed or finest(formats)
        # In tf32 a quotient of 400 may be off by one. That is a wrong answer, not an imprecise one.
        jumps = format is FLOAT32 and problem.derivatives.program.names() & _JUMPS
        if format not in _NEXT_LOWER or jumps:
            return None
        problem = replace(problem, claimed=_NEXT_LOWER[format])
    return _answer(problem)


def values(derivatives: Derivatives, case: Case, device: str = "cpu") -> dict[Part, np.ndarray]:
    """Compute every part's reference value, without its bound. NaN means undetermined."""

    def determine(problem: Problem) -> dict[Part, np.ndarray]:
        with _on_host():
            return _determined(problem, passes.settle([problem])[1][0])

    problem = replace(
        Problem.of(derivatives.unrounded, case.map_arrays(widen), device), care=Care.PRECISE
    )
    if not problem.derivatives.elementwise:
        return determine(problem)
    pieces = map_blocks(problem, lambda _, block: determine(block), passes.block_size(device))
    shape = case.inputs[0].shape
    return {part: np.concatenate([p[part] for p in pieces]).reshape(shape) for part in pieces[0]}


def _determined(problem: Problem, found: passes.Pass) -> dict[Part, np.ndarray]:
    """Put NaN wherever cancellation, a kink or the function's domain leaves no certain value."""
    surveyed = sampling.survey(problem, found)
    results, outside = {}, np.False_
    for part, (value, sigma, _) in found.readings.items():
        if part.order == 0 and problem.derivatives.elementwise:
            outside = outside | np.isnan(value)
        # Cancellation in the definition itself can leave few correct digits.
        bound, size = ELEMENT_SIGMAS * sigma, abs(value)
        lost = np.isfinite(value) & ~(bound <= MAX_RELATIVE_ERROR * size)
        if lost.any():
            scale = targets.scale(problem, part)
            if not problem.derivatives.elementwise:
                scale = max(scale, size.max(initial=0.0, where=np.isfinite(value) & ~lost))
            lost &= ~(bound <= max(MAX_ABSOLUTE_ERROR * scale, 1e-300))
        undefined = outside
        for entry in problem.case.vectors_of(part) if outside.any() else ():
            undefined = undefined & np.any(entry, 0)  # A zero cotangent gives 0 even there.
        value = np.where(lost | undefined, np.nan, value)
        if surveyed and part.order > 0:
            index, spread = surveyed[0], surveyed[1].spreads[part]
            own, slack = value[index].real, ELEMENT_SIGMAS * spread.sigma
            if part.order == 1:  # Any subgradient will do.
                invalid = (own < spread.low - slack) | (own > spread.high + slack)
            else:
                invalid = np.maximum(spread.high - own, own - spread.low) > slack
            invalid = invalid | (spread.broken & np.isfinite(own))
            value[index] = np.where(invalid, np.nan, value[index])
        results[part] = value
    return results
