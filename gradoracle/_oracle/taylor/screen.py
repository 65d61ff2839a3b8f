"""A quick pass that settles the ordinary elements, and leaves the rest to the error interpreter.

Nearly all of a Taylor program is sums of products. Running them on absolute values, with every
minus read as plus, gives each result's magnitude, which bounds its size and its rounding error.
"""

from functools import reduce
from typing import Any

import numpy as np

from gradoracle._core.formats import FLOAT64, widen
from gradoracle._graph.host import PRIMITIVES
from gradoracle._graph.program import Program
from gradoracle._graph.types import Array
from gradoracle._oracle.problem import Problem
from gradoracle._rounding import Arithmetic, ErrorInterpreter
from gradoracle._rounding.boundary import load
from gradoracle._rounding.tracked import is_inexact

_LEAF_ERROR = 1e-13
"""A library function's magnitude is raised until its error σ is at most this fraction of it."""
_CANCELLATION = 1e9
"""A result this many times below its magnitude still has a digit after hundreds of such errors."""

_Pair = tuple[Any, Any]
"""A value and its magnitude."""


class Screen:
    """A program in two parts: library functions for the error interpreter, and then arithmetic."""

    def __init__(self, program: Program) -> None:
        plain = {"add", "div", "mul", "select_n", "sub"}
        special = [
            slot
            for step in program.steps
            if step.name not in plain or step.types[0].dtype.kind not in "fc"
            for slot in step.outputs
        ]
        interpreted = {step.outputs for step in program.only(special).steps}
        steps = tuple(step for step in program.steps if step.outputs not in interpreted)
        read = {slot for step in steps for slot in step.inputs}.union(program.outputs)
        leaves = tuple(read.difference((step.outputs[0] for step in steps), program.constants))
        self.head, self.tail = program.only(leaves), Program(steps, {}, leaves, program.outputs)
        self.constants = {
            slot: (widen(c), _magnitude(widen(c), None)) for slot, c in program.constants.items()
        }

    def __call__(self, problem: Problem) -> tuple[list[Array], Array | np.bool_]:
        """The program's outputs, and where they can be trusted."""
        interpreter = ErrorInterpreter(Arithmetic.of(FLOAT64, strict=True))
        with np.errstate(all="ignore"):
            sources = problem.sources(interpreter.arithmetic, zero_vectors=False)
            arguments = [load(interpreter, *pair) for pair in zip(problem.arrays(), sources)]
            leaves = interpreter.run(self.head, arguments)
            pairs = [(x.value, _magnitude(x.value, x.sigma)) for x in leaves]
        underflows: list[str] = []
        with np.errstate(all="ignore", under="call", call=lambda kind, _: underflows.append(kind)):
            outputs, divisors = self._run(pairs)
        trusted = ~reduce(np.logical_or, interpreter.branches.values(), np.bool_(bool(underflows)))
        with np.errstate(all="ignore"):
            for value, size in (*outputs, *divisors):
                trusted = trusted & (size < _CANCELLATION * abs(value) + FLOAT64.floor)
        return [value for value, _ in outputs], trusted

    def _run(self, leaves: list[_Pair]) -> tuple[list[_Pair], list[_Pair]]:
        pairs = self.constants | dict(zip(self.tail.inputs, leaves))
        divisors: dict[int, _Pair] = {}
        inverses: dict[int, Any] = {}
        for step, dead in zip(self.tail.steps, self.tail.last_uses):
            (a, a_size), (b, b_size), *others = (pairs[slot] for slot in step.inputs)
            if step.name == "mul":
                pair = a * b, a_size * b_size
            elif step.name == "div":
                if (slot := step.inputs[1]) not in divisors:
                    divisors[slot], inverses[slot] = (b, b_size), b_size / abs(b) / abs(b)
                pair = a / b, a_size * inverses[slot]
            elif step.name == "select_n":
                cases, sizes = zip((b, b_size), *others)
                pair = PRIMITIVES["select_n"](a, *cases), PRIMITIVES["select_n"](a, *sizes)
            else:
                pair = a + b if step.name == "add" else a - b, a_size + b_size
            pairs[step.outputs[0]] = pair
            for slot in dead:
                del pairs[slot]
        return [pairs[slot] for slot in self.tail.outputs], list(divisors.values())


def _magnitude(value: Array, sigma: Array | None) -> Any:
    if not is_inexact(value):
        return None
    return np.abs(value) if sigma is None else np.maximum(np.abs(value), sigma / _LEAF_ERROR)
