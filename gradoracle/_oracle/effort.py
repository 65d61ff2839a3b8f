"""Decide how a problem is run: with how many rounded runs, in which dtype, compiled or not."""

from typing import NamedTuple

import numpy as np

from gradoracle._core.bits import extent
from gradoracle._core.formats import FLOAT64, is_floating
from gradoracle._core.thresholds import MAX_RUNS
from gradoracle._graph.program import Program
from gradoracle._oracle import constants
from gradoracle._oracle.assembly import room_for_algebra
from gradoracle._oracle.problem import Care, Problem
from gradoracle._rounding import Arithmetic, ErrorInterpreter, SampledInterpreter
from gradoracle._rounding.estimate import has_normwise_steps


class Effort(NamedTuple):
    """How to run a problem in one arithmetic."""

    interpreter: ErrorInterpreter
    device: str | None
    """Where JAX computes, or None for NumPy."""
    first_formula: int = 0
    smooth: bool = False
    """Whether the runs are so few that σ has to be smoothed."""


def is_large(problem: Problem) -> bool:
    """Whether a problem is too much work for many runs, and for a survey of its ties."""
    work = problem.derivatives.program.size.elements * MAX_RUNS
    large = problem.case.device is not None or work > constants.QUICK_BUDGET
    return large and not problem.derivatives.elementwise


def choose(problem: Problem, arithmetic: Arithmetic, *, track_zeros: bool = False) -> Effort:
    """Choose the effort for the parts of a problem that have this arithmetic."""
    derivatives, program = problem.derivatives, problem.derivatives.program
    if not problem.is_sampled:
        interpreter = ErrorInterpreter(arithmetic, track_zeros=track_zeros)
        return Effort(interpreter, _device(problem, arithmetic, pays=False))
    large, thorough = is_large(problem), problem.care is Care.THOROUGH
    least, budget = constants.THOROUGH_RUNS if thorough else constants.QUICK_RUNS
    if problem.is_one_of_many and not thorough and not any(map(problem.is_coarse, problem.parts())):
        budget = 0  # In float32, even the widest σ of a few runs hides no fault that matters.
    affordable = budget // max(program.size.elements, 1) // 2 * 2  # Even, for `run_groups`.
    count = int(np.clip(affordable, least, MAX_RUNS)) if large else MAX_RUNS
    is_wide = FLOAT64 in (arithmetic.declared.compute, arithmetic.target)
    plain = not is_wide and not has_normwise_steps(program)
    quick = plain and large and problem.care is Care.QUICK
    narrow = quick and arithmetic.target.is_half and _suits_float32(problem)
    interpreter = SampledInterpreter(
        arithmetic,
        track_zeros=track_zeros,
        dtype=np.float32 if narrow else np.float64,
        provisional=quick,
        count=count,
        depth=room_for_algebra(problem)[1],
    )
    # XLA's float64 functions are less accurate than NumPy's, which a CPU has no reason to accept.
    pays = (plain or problem.device != "cpu") and _compiling_pays(program, count)
    device = _device(problem, arithmetic, pays=pays and not derivatives.elementwise)
    has_textbook = len(program.outputs) > len(derivatives.parts)
    return Effort(interpreter, device, 1 if quick and has_textbook else 0, smooth=count < MAX_RUNS)


def _compiling_pays(program: Program, runs: int) -> bool:
    """Whether NumPy would take longer than compiling does. A later call then costs far less."""
    steps, executed, elements = program.size
    in_numpy = executed * constants.STEP_SECONDS + elements * (runs + 3) * constants.ELEMENT_SECONDS
    return in_numpy > steps * constants.COMPILE_SECONDS


def _device(problem: Problem, arithmetic: Arithmetic, *, pays: bool) -> str | None:
    """Where JAX runs a problem, or None if NumPy does."""
    if not (pays or problem.pinned or problem.case.device) or not problem.case.inputs[0].size:
        return None
    # XLA may flush float64 subnormals to 0, and cannot show the roundings inside a while loop.
    sources = problem.sources(arithmetic, zero_vectors=False)
    flushed = any(source.flushed and source.stored is FLOAT64 for source in sources)
    return None if flushed or "while" in problem.derivatives.program.names() else problem.device


def _suits_float32(problem: Problem) -> bool:
    """Whether the inputs are real, and so moderate that their squares cannot overflow."""
    program = problem.derivatives.program
    if any(np.issubdtype(t.dtype, np.complexfloating) for s in program.steps for t in s.types):
        return False
    floating = [x for x in problem.case.inputs if is_floating(x.dtype)]
    return all(extent(x).largest < constants.MAX_FLOAT32_INPUT for x in floating)
