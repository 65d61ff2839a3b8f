"""What a program's steps say about its loops: how often it compares, and how far it converges."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from gradoracle._graph.interpret import interpret
from gradoracle._graph.program import Program, Step
from gradoracle._graph.types import Array

_COMPARISONS = {"ceil", "eq", "floor", "ge", "gt", "le", "lt", "ne", "round", "sign"}
_REMEMBERED = 24
"""A result is compared with this many earlier ones of the same primitive and shape."""
_SAFETY = 16
"""A backward pass may iterate too, and leave an error of its own."""
_LEAST_STEPS, _LEAST_GAIN = 2, 100
"""A sequence converges if its changes have shrunk this much, over at least this many steps."""


def comparisons(program: Program) -> tuple[int, int]:
    """Count the comparisons of floats that depend on the inputs, and those that are their only use.

    Rounding to a whole number counts as a comparison.
    """
    derived, floats = set(program.inputs), set(program.inputs)
    used = set(program.outputs)
    for step in program.steps:
        derived.update(step.outputs if derived.intersection(step.inputs) else ())
        floats.update(y for y, t in zip(step.outputs, step.types) if _is_float(t))
        used.update(() if step.name in _COMPARISONS else step.inputs)
    total = decisions = 0
    for step in program.steps:
        if step.name in _COMPARISONS and (compared := derived & floats & set(step.inputs)):
            total, decisions = total + 1, decisions + bool(compared - used - set(program.inputs))
    for body, turns in program.inner:
        own, own_decisions = comparisons(body)
        total, decisions = total + turns * own, decisions + turns * own_decisions
    return total, decisions


def _is_float(array: Array) -> bool:
    return bool(jnp.issubdtype(array.dtype, jnp.inexact))


class _Term(NamedTuple):
    """One result, as the latest term of a sequence."""

    value: np.ndarray
    change: float = np.inf
    """Its relative distance from the term before."""
    largest: float = 0.0
    steps: int = 0
    """The largest change so far, and how many steps have followed that."""
    ratio: float = 1.0
    """Its change over that of the term before. It is tiny in Newton's method."""

    @property
    def converges(self) -> bool:
        return self.steps >= _LEAST_STEPS and self.change * _LEAST_GAIN <= self.largest

    @property
    def gradient_error(self) -> float:
        """After n steps at the rate ρ, a derivative is off by about n / (1 − ρ) next changes."""
        rate = (self.change / self.largest) ** (1 / self.steps)
        return _SAFETY * self.change * self.ratio * self.steps / (1 - rate)


class Convergence(NamedTuple):
    """What the last steps of an iteration show."""

    error: float
    """The relative error that they leave in a derivative. It is 0 if nothing converges."""
    is_general: bool
    """Whether most of what is computed again and again converges, and not just a step size."""


def convergence(program: Program, inputs: Sequence[np.ndarray]) -> Convergence:
    """Run a program, and look for results that draw ever nearer to earlier ones."""
    recent: dict[tuple[str, tuple[int, ...]], list[_Term]] = defaultdict(list)
    last: dict[tuple[str, tuple[int, ...]], _Term] = {}

    def observe(step: Step, results: list[Array]) -> None:
        y: Any = results[0]
        if not (_is_float(y) and np.size(y) and 0 < (size := np.max(abs(y))) < np.inf):
            return
        terms, term = recent[key := (step.name, np.shape(y))], _Term(y)
        if terms:
            changes = [float(np.max(abs(y - other.value)) / size) for other in terms]
            change, before = min(zip(changes[::-1], terms[::-1]), key=lambda pair: pair[0])
            if change >= before.largest:
                term = _Term(y, change, change)
            elif change or before.steps:  # A value that is merely computed twice shows nothing.
                ratio = change / before.change if change < before.change else 1.0
                term = _Term(y, change, before.largest, before.steps + 1, ratio)
        terms[:] = [*terms[1 - _REMEMBERED :], term]
        if term.converges:
            last[key] = term

    interpret(program, inputs, observe)
    repeated = sum(len(terms) > _LEAST_STEPS + 1 for terms in recent.values())
    errors = [term.gradient_error for term in last.values()]
    return Convergence(max(errors, default=0.0), 2 * len(errors) > repeated)
