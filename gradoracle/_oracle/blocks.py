"""Split an elementwise problem into one-dimensional blocks, to keep its temporaries small."""

import math
import threading
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any, TypeVar

import numpy as np

from gradoracle._core.answers import Expected, Target
from gradoracle._core.blocks import in_blocks, places
from gradoracle._core.case import Part
from gradoracle._oracle.problem import Problem
from gradoracle._oracle.subgradients.ties import no_ties

T = TypeVar("T")


def flattened(problem: Problem) -> Problem:
    """The same problem in one-dimensional arrays."""
    if problem.case.inputs[0].ndim == 1:
        return problem
    return replace(problem, case=problem.case.map_arrays(lambda array: array.reshape(-1)))


def blocks(problem: Problem, size: int) -> Iterator[tuple[slice, Problem]]:
    """Yield the slice and the subproblem of each block."""
    raveled = flattened(problem)
    return ((place, raveled.subset(place)) for place in places(raveled.case.inputs[0].size, size))


def map_blocks(problem: Problem, work: Callable[[slice, Problem], T], size: int | None) -> list[T]:
    """Call `work` with the slice and the subproblem of each block, on several threads."""
    raveled, count = flattened(problem), problem.case.inputs[0].size

    def block(place: slice) -> T:
        return work(place, raveled if place == slice(0, count) else raveled.subset(place))

    return in_blocks(block, count, size)


class Joined:
    """The targets of an elementwise problem, which threads fill in block by block."""

    def __init__(self, shape: tuple[int, ...]) -> None:
        self.shape, self.count = shape, math.prod(shape)
        self._arrays: dict[Part, dict[str, Any]] = {}
        self._without_range: list[tuple[Part, slice]] = []
        self._spans: dict[int, tuple[np.ndarray, np.ndarray]] = {}
        self._only: Expected | None = None
        self._lock = threading.Lock()

    def add(self, place: slice, expected: Expected) -> None:
        """Store the targets of one block."""
        if place == slice(0, self.count):
            self._only = expected
            return
        for part, target in expected.targets.items():
            for name, block in target.arrays().items():
                self._whole(part, name, block.dtype)[place] = block
            if target.low is None:
                self._without_range.append((part, place))
        if expected.ties is not None:
            which, element = np.divmod(expected.ties.span_index, place.stop - place.start)
            index = which * self.count + place.start + element
            self._spans[place.start] = index, expected.ties.span_basis

    def _whole(self, part: Part, name: str, dtype: np.dtype) -> np.ndarray:
        with self._lock:
            arrays = self._arrays.setdefault(part, {})
            if name not in arrays:
                arrays[name] = (np.zeros if dtype.kind == "b" else np.empty)(self.count, dtype)
            return arrays[name]

    def expected(self) -> Expected:
        """Return the targets of the whole problem. Call this after every block has been added."""
        raveled = self._only or self._joined()
        if len(self.shape) == 1:
            return raveled
        shaped = {
            part: target.map_arrays(lambda array: array.reshape(self.shape))
            for part, target in raveled.targets.items()
        }
        return Expected(shaped, raveled.ties)

    def _joined(self) -> Expected:
        for part, place in self._without_range:
            if "low" in (arrays := self._arrays[part]):
                arrays["low"][place] = arrays["high"][place] = arrays["value"][place]
        targets = {part: Target(**arrays) for part, arrays in self._arrays.items()}
        if not self._spans:
            return Expected(targets)
        index, basis = map(np.concatenate, zip(*(self._spans[k] for k in sorted(self._spans))))
        return Expected(targets, replace(no_ties(), span_index=index, span_basis=basis))
