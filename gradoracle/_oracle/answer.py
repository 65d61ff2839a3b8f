"""The oracle's entry points: `oracle` for `compare`, and `values` for `reference`."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial

import numpy as np

from gradoracle._core.answers import ELEMENT_SIGMAS, Answers, Expected, Oracle
from gradoracle._core.case import Case, Part
from gradoracle._core.formats import FLOAT32, FLOAT64, TF32, finest, widen
from gradoracle._derivatives.definition import Definition
from gradoracle._graph.settings import own_settings
from gradoracle._oracle import devices, passes, targets
from gradoracle._oracle.blocks import Joined, map_blocks
from gradoracle._oracle.constants import MAX_ABSOLUTE_ERROR, MAX_RELATIVE_ERROR
from gradoracle._oracle.problem import Problem

_NEXT_LOWER = {FLOAT64: replace(FLOAT32, floor=FLOAT64.floor), FLOAT32: TF32}
"""The next lower precision of each format. The range stays the same."""
_JUMPS = {"ceil", "division", "floor", "round"}


@contextmanager
def _on_host() -> Iterator[None]:
    with own_settings(), np.errstate(all="ignore"):
        yield


def _targets(problem: Problem, device: str) -> Expected:
    first = devices.first_pass(problem, device)
    with _on_host():
        return targets.expect(problem, first)


def _expect(
    problem: Problem, device: str, probe: Case | None = None
) -> tuple[Expected, Expected | None]:
    """Compute the targets, and the probe's too if they can be had by rescaling those."""
    if not problem.derivatives.elementwise:
        return _targets(problem, device), None
    shape = problem.case.inputs[0].shape
    main, broadcast = Joined(shape), Joined(shape)

    def work(place: slice, block: Problem) -> bool:
        main.add(place, expected := _targets(block, device))
        with np.errstate(all="ignore"):
            rescaled = probe and targets.rescaled(block, expected, probe)
        if rescaled:
            broadcast.add(place, rescaled)
        return bool(rescaled)

    follows = all(map_blocks(problem, work, devices.block_size(device)))
    whole = main.expected()
    if not follows:
        return whole, None
    values = {part: target for part, target in whole.targets.items() if not part.order}
    return whole, Expected(values | broadcast.expected().targets)


def _answer(problem: Problem, definition: Definition, device: str) -> Answers:
    probe = problem.case.broadcast_probe() if problem.case.cotangents else None
    main, broadcast = _expect(problem, device, probe)
    if probe and not broadcast:
        again = Problem(definition.derivatives(probe), probe, problem.claimed)
        broadcast = _expect(again, device)[0]
    return Answers(main, broadcast, device)


def oracle(definition: Definition, case: Case, device: str = "cpu") -> Oracle:
    """Return an `Oracle` that answers on demand. Raise now if the definition has no derivative."""
    definition.derivatives(case)
    shapes = [(case.inputs[0] if case.elementwise else y).shape for y in definition.outputs]
    return Oracle(
        shapes, partial(answer, definition, case, device), partial(relaxed, definition, case)
    )


def answer(definition: Definition, case: Case, device: str = "cpu") -> Answers:
    """Compute the targets of a case and of its broadcast probe."""
    return _answer(Problem.of(definition.derivatives(case), case), definition, device)


def relaxed(definition: Definition, case: Case) -> Answers | None:
    """Compute the answers for the next lower precision, or return None if there is none."""
    problem = Problem.of(definition.derivatives(case), case)
    format = problem.claimed or finest(map(case.format_of, case.parts()))
    # In tf32 a quotient of 400 may be off by one. That is a wrong answer, not an imprecise one.
    if format not in _NEXT_LOWER or (
        format is FLOAT32 and problem.derivatives.program.names() & _JUMPS
    ):
        return None
    return _answer(replace(problem, claimed=_NEXT_LOWER[format]), definition, "cpu")


def values(definition: Definition, case: Case, device: str = "cpu") -> dict[Part, np.ndarray]:
    """Compute every part's reference value, without its bound. NaN means undetermined."""

    def determine(problem: Problem) -> dict[Part, np.ndarray]:
        first = devices.first_pass(problem, device)
        with _on_host():
            return _determined(problem, passes.settle(problem, first))

    problem = Problem.of(definition.derivatives(case).unrounded, case.map_arrays(widen))
    if not problem.derivatives.elementwise:
        return determine(problem)
    pieces = map_blocks(problem, lambda _, block: determine(block), devices.block_size(device))
    shape = case.inputs[0].shape
    return {part: np.concatenate([p[part] for p in pieces]).reshape(shape) for part in pieces[0]}


def _determined(problem: Problem, found: passes.Pass) -> dict[Part, np.ndarray]:
    """Put NaN wherever cancellation, a kink or the function's domain leaves no certain value."""
    surveyed = passes.survey_kinks(problem, found)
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
