"""Run a problem's program: once always, and again if a result is not finite or branches are open.

Each function takes a list of problems that differ only in their cotangents, and runs them as one.
"""

import math
from collections.abc import Generator, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import jax
import numpy as np

from gradoracle._core import arrays, memory, thresholds
from gradoracle._core.arrays import Array, Place
from gradoracle._core.bits import extent
from gradoracle._core.case import Part
from gradoracle._oracle import effort
from gradoracle._oracle.assembly import Assembly, Recipe, assemble
from gradoracle._oracle.execute import Executor, Piece
from gradoracle._oracle.problem import Care, Problem
from gradoracle._oracle.readings import Reading
from gradoracle._rounding import ErrorInterpreter, SampledInterpreter, Tracked

_PADDED_SIZES = (2**12, 2**16, 2**20)
"""A small elementwise problem on a device gets one of these, so new shapes compile nothing."""


@dataclass
class Pass:
    """The results of running a problem's program, or one piece of them."""

    readings: dict[Part, Reading] = field(default_factory=dict)
    device: str = "cpu"
    """Where they were computed."""
    is_open: bool = False
    """Whether a branch could go either way, and its effect is not yet in σ."""
    opened: Array = None
    """In an elementwise problem, at which elements."""
    near_misses: int = 0
    """How many branches are open through rounding, and not through an exact tie."""
    track_zeros: bool = False
    rescued: dict[Part, Array] | None = None
    """Where a part is finite only because a cotangent is zero."""

    def is_finite(self) -> bool:
        """Whether every value and σ is finite."""
        return all(reading.overview.is_finite for reading in self.readings.values())


@dataclass(frozen=True)
class Options:
    """What a pass does beyond computing values and σ."""

    track_zeros: bool = False
    """Whether 0 × ∞ counts as 0 for masks and literals."""
    zero_vectors: bool = False
    """Whether it does so for cotangents too."""
    flip: bool = False
    """Whether the runs take open branches both ways, so that the effect becomes part of σ."""
    with_runs: bool = False
    """Whether even an elementwise problem gets drifts."""
    doubts: Mapping[Part, Place] | None = None
    """As in `Question`."""


def block_size(problem: Problem) -> int | None:
    """The block size for an elementwise problem in NumPy arrays. None is the usual size."""
    return _PADDED_SIZES[-1] if problem.pinned else None


def _programs(problems: Sequence[Problem], options: Options) -> Iterator[tuple[Executor, Assembly]]:
    """Yield a program and its executor for each arithmetic among the parts."""
    first = problems[0]
    # A quick pass has the same program whatever is in doubt, so that it is compiled only once.
    parts = options.doubts if options.doubts and first.care is Care.THOROUGH else first.parts()
    for arithmetic in dict.fromkeys(map(first.arithmetic, options.doubts or first.parts())):
        interpreter, device, first_formula, smooth = effort.choose(
            first, arithmetic, track_zeros=options.track_zeros
        )
        if isinstance(interpreter, SampledInterpreter):
            interpreter.flip = options.flip
        recipe = Recipe(
            arithmetic,
            first_formula,
            smooth=smooth,
            zero_vectors=options.zero_vectors,
            parts=frozenset(part for part in parts if first.arithmetic(part) == arithmetic),
            any_precision=bool(device) and interpreter.provisional,
            with_runs=options.with_runs or not first.derivatives.elementwise,
        )
        executor = Executor(interpreter, device, first.derivatives.elementwise)
        yield executor, assemble(problems, recipe)


def require_memory(problems: Sequence[Problem], options: Options, *, whole: bool) -> None:
    """Raise `ValueError` if a pass would exceed the budget. With `whole`, its results are kept."""
    for executor, assembly in _programs(problems, options):
        program, itemsize = assembly.program, np.dtype(executor.interpreter.dtype).itemsize
        needed = executor.bytes_needed(
            program, tuple(x.shape for x in assembly.arguments(problems))
        )
        if whole:  # Each has a value, a σ and some masks.
            types = (t for step in program.steps if step.name == "measure" for t in step.types)
            needed += 3 * itemsize * sum(math.prod(t.shape) for t in types)
        memory.require(needed, executor.device, f"the reference for {problems[0].case.op}")


def pieces(problems: Sequence[Problem], options: Options) -> Generator[list[Pass], None, None]:
    """Run the program, and yield each problem's readings as they are computed."""
    first = problems[0]
    for executor, assembly in _programs(problems, options):
        places = {
            slot: place
            for results in assembly.results
            for part, place in (options.doubts or {}).items()
            for slot in results.get(part, ())
        }
        given = assembly.arguments(problems)
        if executor.elementwise and executor.device and not first.case.device:
            padded = next(size for size in _PADDED_SIZES if size >= given[0].size)
            given = [np.pad(array, (0, padded - array.size), "edge") for array in given]
        for piece in executor.pieces(assembly.program, given, places):
            met = piece.met
            if executor.device:
                met = jax.device_get([m._replace(opened=None) for m in met])
            shared = Pass(
                device=executor.device or "cpu",
                is_open=not options.flip and any(any(m.branches) for m in met),
                near_misses=sum(int(m.near_misses) for m in met),
                track_zeros=options.track_zeros,
            )
            if shared.is_open and executor.elementwise:
                shared.opened = _placed(first, piece.met[0].opened, whole=True)
            known: dict[tuple[int, ...], Reading] = {}  # The problems share their outputs.
            for results in assembly.results:
                for part, slots in results.items():
                    if slots[0] in piece.outputs and slots not in known:
                        known[slots] = _reading(
                            first, part, piece, slots, executor.runs, flip=options.flip
                        )
            yield [
                replace(shared, readings={p: known[s] for p, s in results.items() if s in known})
                for results in assembly.results
            ]


def _reading(
    problem: Problem, part: Part, piece: Piece, slots: Sequence[int], count: int, *, flip: bool
) -> Reading:
    place, (y, *others) = piece.places.get(slots[0], ()), (piece.outputs[slot] for slot in slots)
    given = y.value, y.sigma, *(x.value for x in others)
    placed: list[Array] = [_placed(problem, x, whole=not place) for x in given]
    reading = Reading(*placed)._replace(place=place)
    # Only coarse rounding and flipped branches make σ so wide that drifts can sharpen a test.
    if y.runs is None or not (flip or problem.is_coarse(part)) or problem.has_biased_rounding(part):
        return reading.measured()
    place_like = (lambda x: x) if arrays.is_jax(reading.value) else np.asarray
    if (beside := problem.case.input_of(part)) is None or not problem.has_row_term(part):
        return reading.measured(place_like(y.runs), count)
    return reading.measured(place_like(y.runs), count, place_like(arrays.cut(beside, place)))


def _placed(problem: Problem, array: Array | None, *, whole: bool) -> Array | None:
    """A result as its problem holds arrays: in NumPy, unless both it and the problem are large."""
    if array is None:
        return None
    if not problem.case.device or (whole and array.size <= arrays.SMALL):
        array = np.asarray(array)
    shape = problem.case.inputs[0].shape
    if not problem.derivatives.elementwise or array.shape == shape:
        return array
    # A constant is a scalar, and a small problem was padded on a device.
    return array[: shape[0]] if array.ndim else np.broadcast_to(array, shape)


def run(problems: Sequence[Problem], options: Options) -> list[Pass]:
    """Run the program, and return each problem's whole readings."""
    if effort.is_large(problems[0]):
        require_memory(problems, options, whole=True)
    passes = [Pass(track_zeros=options.track_zeros) for _ in problems]
    for found in pieces(problems, options):
        for problem, whole, piece in zip(problems, passes, found):
            for part, reading in piece.readings.items():
                if reading.place:
                    reading = reading.added_to(whole.readings.get(part), problem.shape(part))
                whole.readings[part] = reading
            whole.device = piece.device
            whole.is_open |= piece.is_open
            whole.near_misses = max(whole.near_misses, piece.near_misses)
            if piece.opened is not None:
                whole.opened = piece.opened if whole.opened is None else whole.opened | piece.opened
    for problem, whole in zip(problems, passes):
        whole.readings = {part: whole.readings[part] for part in problem.parts()}
    return passes


def read(
    problem: Problem, interpreter: ErrorInterpreter, device: str | None
) -> tuple[dict[Part, Reading], list[bool]]:
    """Run every part in one arithmetic, and also return which branches are open.

    In NumPy the interpreter itself runs, so that the caller can look at it afterwards.
    """
    recipe = Recipe(interpreter.arithmetic, measured=interpreter.track_error, zero_vectors=True)
    assembly = assemble([problem], recipe)
    program, given = assembly.program, assembly.arguments([problem])
    if device:
        (piece,) = Executor(interpreter, device, elementwise=True).pieces(program, given)
        outputs, opened = piece.outputs, piece.met[0].branches
    else:
        outputs = dict(zip(program.outputs, interpreter.run(program, list(map(Tracked, given)))))
        opened = [np.any(near) for near in interpreter.branches.values()]
    found = {}
    for part, (slot, *_) in assembly.results[0].items():
        value, sigma = (
            _placed(problem, x, whole=True) for x in (outputs[slot].value, outputs[slot].sigma)
        )
        found[part] = Reading(value, sigma)
    return found, list(map(bool, opened))


def settle(problems: Sequence[Problem], *, flips: bool) -> tuple[Sequence[Problem], list[Pass]]:
    """Run until all that can be finite is. Return the problems as they were last run.

    With `flips`, open branches become part of σ if they are too many for a survey of each.
    """

    def finite(passes: list[Pass]) -> bool:
        return all(found.is_finite() for found in passes)

    options = Options(flip=flips and effort.is_large(problems[0]))
    passes = plain = run(problems, options)
    if not finite(plain):
        passes = run(problems, options := replace(options, track_zeros=True))
    if not finite(passes) and problems[0].care is Care.QUICK and effort.is_large(problems[0]):
        return settle([replace(problem, care=Care.PRECISE) for problem in problems], flips=flips)
    earlier, count = passes, len(problems[0].case.inputs)
    vectors = (v for problem in problems for v in problem.arrays()[count:])
    if not finite(passes) and any(extent(v).has_zero for v in vectors):
        passes = run(problems, options := replace(options, zero_vectors=True))
    many = passes[0].is_open and passes[0].near_misses > thresholds.MAX_SURVEYED_BRANCHES
    if flips and many and not problems[0].derivatives.elementwise:
        passes = run(problems, replace(options, flip=True))
    for first, before, found in zip(plain, earlier, passes) if options.track_zeros else ():
        found.rescued = {} if options.zero_vectors else None
        for part, reading in found.readings.items():
            if found.rescued is not None:
                found.rescued[part] = arrays.run(
                    _rescued, before.readings[part].sigma, reading.sigma
                )
            if not part.order:  # The forward value follows IEEE arithmetic, where 0 × ∞ is NaN.
                value = arrays.run(_with_nans, first.readings[part].value, reading.value)
                found.readings[part] = reading._replace(value=value)
    return problems, passes


def _rescued(xp: Any, before: Array, now: Array) -> Array:
    return ~xp.isfinite(before) & xp.isfinite(now)


def _with_nans(xp: Any, plain: Array, value: Array) -> Array:
    return xp.where(xp.isnan(plain), np.nan, value)
