"""Run a problem's program: once always, and again if a result is not finite or a branch is open.

Each function takes a list of problems that differ only in their cotangents, and runs them as one.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from gradoracle._core.case import Part
from gradoracle._oracle import effort
from gradoracle._oracle.assembly import Recipe, assemble
from gradoracle._oracle.execute import Executor
from gradoracle._oracle.problem import Care, Problem
from gradoracle._rounding import Arithmetic, ErrorInterpreter, Tracked

_DEVICE_BLOCKS = (2**12, 2**16, 2**20)
"""An elementwise problem is padded to one of these sizes, so that a new shape compiles nothing."""


class Reading(NamedTuple):
    """The value and σ of one part."""

    value: Any
    stable: Any
    """σ if the kernel uses the numerically stable formula."""
    sigma: Any
    """The largest σ under any accepted formula."""


@dataclass
class Pass:
    """The results of running a problem's program."""

    readings: dict[Part, Reading] = field(default_factory=dict)
    opened: Any = np.False_
    """Whether a branch could go either way: per element if the problem is elementwise."""
    near_misses: int = 0
    """How many branches are open through rounding, and not through an exact tie."""
    estimated: bool = False
    track_zeros: bool = False
    rescued: dict[Part, np.ndarray] | None = None
    """Where a part is finite only because a cotangent is zero."""
    scale_bounds: dict[Part, float] = field(default_factory=dict)
    """See `Target.scale_bound`."""

    def is_finite(self) -> bool:
        """Whether every value and σ is finite."""
        return all(np.isfinite(r.sigma.max(initial=0.0)) for r in self.readings.values())


def block_size(device: str) -> int | None:
    """The block size for an elementwise problem. None stands for the host's usual size."""
    return None if device == "cpu" else _DEVICE_BLOCKS[-1]


def _arithmetics(problem: Problem) -> list[Arithmetic]:
    return list(dict.fromkeys(map(problem.arithmetic, problem.parts())))


def _reading(problem: Problem, results: Sequence[Tracked]) -> Reading:
    first, shape = results[0], np.shape(results[0].value)
    arrays = [first.value, results[1].value if len(results) > 1 else first.sigma, first.sigma]
    if problem.derivatives.elementwise:  # A device has padded it, and a constant is a scalar.
        shape = problem.case.inputs[0].shape
        arrays = [a if np.ndim(a) == 0 or a.shape == shape else a[: shape[0]] for a in arrays]
    return Reading(
        *(
            a if a is None or (shape and a.shape == shape) else np.broadcast_to(a, shape)
            for a in arrays
        )
    )


def run(
    problems: Sequence[Problem], *, track_zeros: bool = False, zero_vectors: bool = False
) -> list[Pass]:
    """Run the program, once for each arithmetic among its parts."""
    first, passes = problems[0], [Pass(track_zeros=track_zeros) for _ in problems]
    elementwise, size = first.derivatives.elementwise, first.case.inputs[0].size
    for arithmetic in _arithmetics(first):
        interpreter, device, formulas, smooth = effort.choose(first, arithmetic, track_zeros)
        assembly = assemble(problems, Recipe(arithmetic, formulas, True, smooth, zero_vectors))
        arrays = assembly.arguments(problems)
        if elementwise and device:
            padded = next(block for block in _DEVICE_BLOCKS if block >= size)
            arrays = [np.pad(array, (0, padded - size), "edge") for array in arrays]
        outcome = Executor(interpreter, device, elementwise)(
            assembly.program, list(map(Tracked, arrays))
        )
        opened = outcome.opened[:size] if device and np.ndim(outcome.opened) else outcome.opened
        for problem, found, results in zip(problems, passes, assembly.results):
            found.readings |= {
                p: _reading(problem, outcome.outputs[at]) for p, at in results.items()
            }
            found.opened = found.opened | opened
            found.near_misses = max(found.near_misses, int(outcome.near_misses))
            found.estimated |= bool(outcome.estimated)
    for problem, found in zip(problems, passes):
        found.readings = {part: found.readings[part] for part in problem.parts()}
    return passes


def read(problem: Problem, interpreter: ErrorInterpreter) -> dict[Part, Reading]:
    """Run every part in NumPy, with an interpreter that the caller wants to look at afterwards."""
    formulas, measured = (None, None if interpreter.track_error else 1), interpreter.track_error
    assembly = assemble(
        [problem], Recipe(interpreter.arithmetic, formulas, measured, False, True, True)
    )
    outputs = interpreter.run(assembly.program, list(map(Tracked, assembly.arguments([problem]))))
    return {part: _reading(problem, outputs[at]) for part, at in assembly.results[0].items()}


def settle(problems: Sequence[Problem]) -> tuple[Sequence[Problem], list[Pass]]:
    """Run until all that can be finite is. Return the problems as they were last run."""

    def finite(passes: list[Pass]) -> bool:
        return all(found.is_finite() for found in passes)

    if finite(plain := run(problems)):
        return problems, plain
    if problems[0].care is Care.QUICK and effort.is_large(problems[0]):
        return settle([replace(problem, care=Care.PRECISE) for problem in problems])
    passes = run(problems, track_zeros=True)
    vectors = [v for problem in problems for v in problem.arrays()[len(problem.case.inputs) :]]
    if not finite(passes) and not all(v.all() for v in vectors):
        earlier, passes = passes, run(problems, track_zeros=True, zero_vectors=True)
        for before, found in zip(earlier, passes):
            found.rescued = {
                part: ~np.isfinite(before.readings[part].sigma) & np.isfinite(reading.sigma)
                for part, reading in found.readings.items()
            }
    for first, found in zip(plain, passes):
        for part, reading in found.readings.items():
            if part.order == 0:  # The forward value follows IEEE arithmetic, where 0 × ∞ is NaN.
                lost = np.isnan(first.readings[part].value)
                found.readings[part] = reading._replace(value=np.where(lost, np.nan, reading.value))
    return problems, passes
