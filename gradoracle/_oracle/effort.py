"""Decide how a problem is run: with how many rounded runs, in which dtype, compiled or not."""

from typing import NamedTuple

import numpy as np

from gradoracle._core.formats import FLOAT16, FLOAT64, is_floating, largest_magnitude
from gradoracle._graph.program import Program
from gradoracle._oracle import constants
from gradoracle._oracle.assembly import has_normwise_steps
from gradoracle._oracle.problem import Care, Problem
from gradoracle._rounding import (
    Arithmetic,
    ErrorInterpreter,
    ProductInterpreter,
    SampledInterpreter,
)
from gradoracle._rounding.constants import MAX_RUNS


class Effort(NamedTuple):
    """How to run a problem in one arithmetic."""

    interpreter: ErrorInterpreter
    device: str | None
    """Where JAX computes, or None for NumPy."""
    formulas: tuple[int | None, int | None] = (None, None)
    smooth: bool = False
    """Whether the runs are so few that σ has to be smoothed."""


def is_large(problem: Problem) -> bool:
    """Whether `Problem.care` makes a difference."""
    work = problem.derivatives.program.size.elements
    return not problem.derivatives.elementwise and work * MAX_RUNS > constants.QUICK_BUDGET


def choose(problem: Problem, arithmetic: Arithmetic, track_zeros: bool) -> Effort:
    """Choose the effort for the parts of a problem that have this arithmetic."""
    derivatives, program = problem.derivatives, problem.derivatives.program
    device = problem.device if problem.device != "cpu" and _suits_xla(problem, arithmetic) else None
    if not problem.is_sampled:
        # The shortcut for products rarely applies in float16, where most come near underflow.
        fast = not (device or track_zeros or arithmetic.target is FLOAT16)
        kind = ProductInterpreter if fast else ErrorInterpreter
        return Effort(kind(arithmetic, track_zeros=track_zeros), device)
    large, working = is_large(problem), arithmetic.working(())
    least, budget = (
        constants.THOROUGH_RUNS if problem.care is Care.THOROUGH else constants.QUICK_RUNS
    )
    count = int(np.clip(budget // program.size.elements, least, MAX_RUNS)) if large else MAX_RUNS
    plain = FLOAT64 not in (working, arithmetic.target) and not has_normwise_steps(program)
    quick = plain and large and problem.care is Care.QUICK
    narrow = quick and arithmetic.target.is_half and (working.is_half or arithmetic.fused)
    dtype = np.float32 if narrow and _suits_float32(problem) else np.float64
    formulas = int(quick and len(program.outputs) > len(derivatives.parts)), None
    if plain and not derivatives.elementwise and _compiling_pays(program, count):
        device = problem.device
    interpreter = SampledInterpreter(
        arithmetic, track_zeros=track_zeros, dtype=dtype, provisional=quick, count=count
    )
    return Effort(interpreter, device, formulas, count < MAX_RUNS)


def _compiling_pays(program: Program, runs: int) -> bool:
    """Whether NumPy would take longer than compiling does. A later call then costs far less."""
    steps, executed, elements = program.size
    in_numpy = executed * constants.STEP_SECONDS + elements * (runs + 3) * constants.ELEMENT_SECONDS
    return in_numpy > steps * constants.COMPILE_SECONDS and "while" not in program.names()


def _suits_xla(problem: Problem, arithmetic: Arithmetic) -> bool:
    """XLA may flush float64 subnormals to 0. Those of narrower dtypes are normal in float64."""
    flushed = any(s.flushed and s.stored is FLOAT64 for s in problem.sources(arithmetic, False))
    return bool(problem.case.inputs[0].size) and not flushed


def _suits_float32(problem: Problem) -> bool:
    """Whether the inputs are real, and so moderate that their squares cannot overflow."""
    program = problem.derivatives.program
    if any(np.issubdtype(t.dtype, np.complexfloating) for s in program.steps for t in s.types):
        return False
    floating = [x for x in problem.case.inputs if is_floating(x.dtype)]
    return all(largest_magnitude(x) < constants.MAX_FLOAT32_INPUT for x in floating)
