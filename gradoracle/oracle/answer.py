"""What the rest of the package asks of the oracle."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

import jax
import numpy as np

from gradoracle._case import Case, Part
from gradoracle._expected import ELEMENT_SIGMAS, Answers, Expected
from gradoracle._formats import FLOAT32, FLOAT64, TF32, finest, widen
from gradoracle.oracle import targets
from gradoracle.oracle.blocks import blocks, expect_in_blocks
from gradoracle.oracle.evaluate import Problem
from gradoracle.oracle.trace import Definition

_JUMPS = {"ceil", "division", "floor", "round"}


@contextmanager
def _on_host() -> Iterator[None]:
    with jax.enable_x64(True), jax.default_device(jax.devices("cpu")[0]), np.errstate(all="ignore"):
        yield


def _expect(problem: Problem) -> Expected:
    with _on_host():
        if problem.derivatives.flat:
            return expect_in_blocks(problem, targets.expect)
        return targets.expect(problem)


def answer(definition: Definition, case: Case, device: str = "cpu") -> Answers:
    """The targets of a case and of its broadcast probe."""
    cases = [case, case.broadcast_probe()] if case.cotangents else [case]
    found = [_expect(Problem.of(definition.derivatives(c), c)) for c in cases]
    return Answers(found[0], found[1] if case.cotangents else None)


def relaxed(definition: Definition, case: Case) -> Answers | None:
    """The answers one step down the ladder float64, float32, tf32, if there is such a step."""

    def lower(case: Case) -> Expected | None:
        problem = Problem.of(definition.derivatives(case), case)
        format = problem.claimed or finest(map(case.format_of, case.parts()))
        step = {FLOAT64: FLOAT32, FLOAT32: TF32}.get(format)
        # In tf32 a quotient of 400 may be off by one. That is a wrong answer, not an imprecise one.
        if not step or (step is TF32 and problem.derivatives.program.names() & _JUMPS):
            return None
        return _expect(replace(problem, claimed=replace(step, floor=format.floor)))

    main = lower(case)
    return main and Answers(main, lower(case.broadcast_probe()) if case.cotangents else None)


def values(definition: Definition, case: Case, device: str = "cpu") -> dict[Part, np.ndarray]:
    """Every part's reference value alone: NaN wherever it is undetermined."""
    problem = Problem.of(definition.derivatives(case), case.map_arrays(widen))
    with _on_host():
        if not problem.derivatives.flat:
            return _determined(problem)
        pieces = [_determined(block) for _, block in blocks(problem)]
    shape = case.inputs[0].shape
    return {part: np.concatenate([p[part] for p in pieces]).reshape(shape) for part in pieces[0]}


def _determined(problem: Problem) -> dict[Part, np.ndarray]:
    found = targets.settle(problem)
    surveyed = targets.survey_kinks(problem, found)
    results, outside = {}, np.False_
    for part, (value, sigma, _) in found.readings.items():
        if part.order == 0 and problem.derivatives.flat:
            outside = outside | np.isnan(value)
        # Cancellation in the definition itself can leave no correct digit.
        lost = ELEMENT_SIGMAS * sigma > np.maximum(abs(value), 1e-9 * targets.scale(problem, part))
        value = np.where(lost | outside, np.nan, value)
        if surveyed and part.order > 0:
            index, spread = surveyed[0], surveyed[1].spreads[part]
            own, slack = value[index].real, ELEMENT_SIGMAS * spread.sigma
            if part.order == 1:  # Any subgradient will do.
                astray = (own < spread.low - slack) | (own > spread.high + slack)
            else:
                astray = np.maximum(spread.high - own, own - spread.low) > slack
            value[index] = np.where(
                astray | (spread.broken & np.isfinite(own)), np.nan, value[index]
            )
        results[part] = value
    return results
