"""Run an elementwise problem flat and in blocks, so that time and memory stay linear."""

from collections.abc import Callable, Iterator
from dataclasses import fields, replace

import numpy as np

from gradoracle._expected import Expected, Target, Ties
from gradoracle.oracle.evaluate import Problem
from gradoracle.oracle.ties import no_ties

BLOCK = 2**15


def blocks(problem: Problem, size: int = BLOCK) -> Iterator[tuple[slice, Problem]]:
    """The blocks of a flat problem, each with its place."""
    flat = replace(problem, case=problem.case.map_arrays(lambda array: array.reshape(-1)))
    for start in range(0, max(problem.case.inputs[0].size, 1), size):
        yield (place := slice(start, start + size)), flat.subset(place)


def expect_in_blocks(
    problem: Problem, expect: Callable[[Problem], Expected], size: int = BLOCK
) -> Expected:
    """`expect` for each block, joined into targets of the problem's shape."""
    shape, count = problem.case.inputs[0].shape, problem.case.inputs[0].size
    arrays: dict = {part: {} for part in problem.derivatives.parts}
    spans = []
    for place, block in blocks(problem, size):
        expected = expect(block)
        for part, target in expected.targets.items():
            _store(arrays[part], target, place, count)
        if expected.ties is not None:
            which, element = np.divmod(expected.ties.span_index, block.case.inputs[0].size)
            spans.append((which * count + place.start + element, expected.ties.span_basis))
    targets = {
        part: Target(**{name: array.reshape(shape) for name, array in found.items()})
        for part, found in arrays.items()
    }
    ties: Ties | None = None
    if spans:
        index, basis = map(np.concatenate, zip(*spans))
        ties = replace(no_ties(), span_index=index, span_basis=basis)
    return Expected(targets, ties)


def _store(whole: dict[str, np.ndarray], target: Target, place: slice, count: int) -> None:
    for name in (field.name for field in fields(Target) if field.name != "estimated"):
        block, is_range = getattr(target, name), name in ("low", "high")
        if block is not None and block.size == count:
            whole[name] = block
            continue
        if block is not None and name not in whole:
            whole[name] = whole["value"].copy() if is_range else np.zeros(count, block.dtype)
        if block is not None or (is_range and name in whole):
            whole[name][place] = target.value if block is None else block
