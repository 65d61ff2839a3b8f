"""Run an elementwise problem flat and in blocks, so that time and memory stay linear."""

import os
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import fields, replace
from typing import TypeVar

import numpy as np

from gradoracle._expected import Expected, Target, Ties
from gradoracle.oracle.evaluate import Problem
from gradoracle.oracle.ties import no_ties

T = TypeVar("T")

BLOCK = 2**15
"""Elements in a block on the host, few enough for a walk to stay in the processor's cache."""
_ARRAYS = [field.name for field in fields(Target) if field.name != "estimated"]
_THREADS = min(os.cpu_count() or 1, 4)


def blocks(problem: Problem, size: int = BLOCK) -> Iterator[tuple[slice, Problem]]:
    """The blocks of a flat problem, each with its place."""
    flat = replace(problem, case=problem.case.map_arrays(lambda array: array.reshape(-1)))
    count = problem.case.inputs[0].size
    for start in range(0, max(count, 1), size):
        place = slice(start, min(start + size, count))
        yield place, flat if count <= size else flat.subset(place)


def map_blocks(
    problem: Problem, work: Callable[[Problem], T], size: int = BLOCK
) -> Iterator[tuple[slice, T]]:
    """`work` for each block, on several threads, in order and with the block's place."""
    places, problems = zip(*blocks(problem, size))
    if len(places) == 1:
        yield places[0], work(problems[0])
        return
    with ThreadPoolExecutor(_THREADS) as pool:
        # A few blocks at a time: finished ones would otherwise pile up in memory.
        for start in range(0, len(places), 4 * _THREADS):
            batch = slice(start, start + 4 * _THREADS)
            yield from zip(places[batch], pool.map(work, problems[batch]))


def expect_in_blocks(
    problem: Problem, expect: Callable[[Problem], Expected], size: int = BLOCK
) -> Expected:
    """`expect` for each block, joined into targets of the problem's shape."""
    shape, count = problem.case.inputs[0].shape, problem.case.inputs[0].size
    arrays: dict = {part: {} for part in problem.derivatives.parts}
    spans = []
    for place, expected in map_blocks(problem, expect, size):
        for part, target in expected.targets.items():
            _store(arrays[part], target, place, count)
        if expected.ties is not None:
            which, element = np.divmod(expected.ties.span_index, place.stop - place.start)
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
    for name in _ARRAYS:
        block, is_range = getattr(target, name), name in ("low", "high")
        if block is not None and block.size == count:
            whole[name] = block
            continue
        if block is not None and name not in whole:
            whole[name] = whole["value"].copy() if is_range else np.zeros(count, block.dtype)
        if block is not None or (is_range and name in whole):
            whole[name][place] = target.value if block is None else block
