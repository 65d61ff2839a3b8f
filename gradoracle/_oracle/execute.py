"""Run an assembled program: in tiles if it is large, and compiled if that pays."""

import math
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, fields, replace
from functools import lru_cache, reduce
from operator import or_
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from tqdm import tqdm

from gradoracle._core import arrays
from gradoracle._core.arrays import Array, Place
from gradoracle._core.blocks import block_size, in_order
from gradoracle._graph import device as devices
from gradoracle._graph.axes import Dimensions, Shape
from gradoracle._graph.program import Program
from gradoracle._graph.settings import own_settings
from gradoracle._graph.tiling import Stage, part_of, plan
from gradoracle._oracle import constants, tiles
from gradoracle._rounding import ELEMENTWISE, ErrorInterpreter, SampledInterpreter, Tracked
from gradoracle._rounding.choices import BranchChoice


class Met(NamedTuple):
    """What the interpreter met on its way through a program."""

    branches: list[Any]
    """For each branch, whether it is open anywhere."""
    opened: Any = None
    """In an elementwise program, the elements at which some branch is open."""
    near_misses: Any = 0
    """How many branches are open through rounding."""


class Piece(NamedTuple):
    """Some of a program's results, by their slots. Those with a place are one tile of an array."""

    outputs: dict[int, Tracked]
    places: dict[int, Place]
    met: list[Met]
    """All that was met since the last piece."""


@dataclass(frozen=True)
class Executor:
    """Runs programs with fresh copies of an interpreter. Results stay where they were computed."""

    interpreter: ErrorInterpreter
    device: str | None
    """Where JAX computes. None leaves it all to NumPy."""
    elementwise: bool = False
    """Whether the program is, in which case the caller has cut it into blocks."""

    @property
    def runs(self) -> int:
        """How many rounded runs there are beside the exact one."""
        return self.interpreter.count if isinstance(self.interpreter, SampledInterpreter) else 0

    def pieces(
        self, program: Program, inputs: Sequence[Array], first: Mapping[int, Place] | None = None
    ) -> Iterator[Piece]:
        """Yield a program's results as they are computed, starting with the places in `first`."""
        given = [Tracked(arrays.kept_on(x, self.device)) for x in inputs]
        return self._run(program, given, first or {})

    def bytes_needed(self, program: Program, shapes: tuple[Shape, ...]) -> int:
        """Estimate the memory that a program takes, with its results handed on in pieces."""
        itemsize = np.dtype(self.interpreter.dtype).itemsize
        return self._most_elements(program, shapes) * (self.runs + 2) * itemsize

    def _most_elements(self, program: Program, shapes: tuple[Shape, ...]) -> int:
        if not (stages := self._stages(program, shapes)):
            return program.most_elements
        known, most = dict(zip(program.inputs, shapes)), 0
        known |= {slot: np.shape(value) for slot, value in program.constants.items()}
        known |= {s: t.shape for step in program.steps for s, t in zip(step.outputs, step.types)}
        stored: set[int] = set()
        for stage, later in zip(stages, _read_later(stages)):
            own = stage.program.most_elements
            if stage.cuts:
                stored |= later.intersection(stage.program.outputs)
                tile = [stage.shape(slot, known, stage.tile) for slot in stage.program.inputs]
                own = self._most_elements(stage.bodies[stage.tile], tuple(tile))
            most = max(most, own + sum(math.prod(known[slot]) for slot in stored))
            stored = later & stored.union(stage.program.outputs)
        return most

    def _stages(self, program: Program, shapes: tuple[Shape, ...]) -> list[Stage] | None:
        copies = self.runs + 1
        limit = constants.BLOCKS_IN_TILE * block_size(self.device or "cpu") // copies
        if self.elementwise or program.size.elements < limit:
            return None
        return _plan(program, shapes, limit, max(constants.LARGEST_STORED // copies, 4 * limit))

    def _run(
        self, program: Program, inputs: list[Tracked], first: Mapping[int, Place] | None
    ) -> Iterator[Piece]:
        """Without `first`, the program is itself a tile's, and its results are given whole."""
        if not (stages := self._stages(program, tuple(x.value.shape for x in inputs))):
            yield self._whole(program, inputs)
            return
        known, final = dict(zip(program.inputs, inputs)), set(program.outputs)
        for stage, later in zip(stages, _read_later(stages)):
            if stage.cuts:
                streamed = set() if first is None else final - later
                piece = yield from self._tiles(stage, known, streamed, first)
            else:
                given = [known[slot] for slot in stage.program.inputs]
                piece = self._part(stage.program, given)
            known = {slot: x for slot, x in (known | piece.outputs).items() if slot in later}
            yield piece._replace(outputs={s: y for s, y in piece.outputs.items() if s in final})

    def _part(self, program: Program, inputs: list[Tracked]) -> Piece:
        """NumPy runs a small part of a program, such as the last steps of a loss."""
        is_short = program.size.elements <= constants.MIN_COMPILED_PART
        has_small_inputs = all(x.value.size <= arrays.SMALL for x in inputs)
        if is_short and has_small_inputs and "scan" not in program.names():
            return replace(self, device=None)._whole(program, jax.device_get(inputs))
        return self._whole(program, inputs)

    def _tiles(
        self,
        stage: Stage,
        known: dict[int, Tracked],
        streamed: set[int],
        first: Mapping[int, Place] | None,
    ) -> Any:
        """Yield each tile of the `streamed` results, and return a piece with the others."""
        order = stage.starting_at(first or {})

        def work(k: int) -> Piece:
            tile = order[k]
            given = [
                tiles.cut(known[stage.source(slot)], stage.place(slot, tile))
                for slot in stage.program.inputs
            ]
            pieces = list(self._run(stage.bodies[len(tile)], given, None))
            outputs = {slot: y for piece in pieces for slot, y in piece.outputs.items()}
            return Piece(outputs, {}, [met for piece in pieces for met in piece.met])

        running: Iterable[Piece] = map(work, range(len(order)))
        if first is not None:
            running = in_order(work, len(order)) if self.device in (None, "cpu") else running
            running = tqdm(running, "gradoracle", len(order), leave=False, disable=None, delay=2)
        joined: dict[int, Tracked] = {}
        met: list[Met] = []
        for tile, piece in zip(order, running):
            places = {slot: stage.place(slot, tile) for slot in streamed & stage.cuts.keys()}
            for slot in piece.outputs.keys() - places.keys():
                y, before = piece.outputs[slot], joined.get(slot)
                if slot in stage.cuts:
                    joined[slot] = tiles.pasted(
                        before, y, stage.place(slot, tile), stage.cuts[slot].shape
                    )
                else:
                    joined[slot] = tiles.added(before, y)
            met += piece.met
            if places:
                yield Piece({slot: piece.outputs[slot] for slot in places}, places, met)
                met = []
        return Piece(joined, {}, met)

    def _whole(self, program: Program, inputs: list[Tracked]) -> Piece:
        if self.device is None or not program.steps:
            with own_settings(), np.errstate(all="ignore"):
                copies = [replace(x) for x in inputs]
                outputs, met = interpret(
                    self.interpreter.fresh(), program, copies, self.elementwise
                )
            return Piece(dict(zip(program.outputs, outputs)), {}, [met])
        known, choice, found = dict(zip(program.inputs, inputs)), self.interpreter.branch_choice, []
        numbers = self.interpreter.arithmetic.numbers()
        with devices.working_on(self.device):
            for part in [program] if self.elementwise else _short_parts(program):
                given = [known[slot] for slot in part.inputs]
                outputs, met = self.compiled(part)(given, numbers, choice and choice.signs)
                known.update(zip(part.outputs, outputs))
                found.append(met)
        return Piece({slot: known[slot] for slot in program.outputs}, {}, found)

    def compiled(self, program: Program) -> Callable[..., tuple[list[Tracked], Met]]:
        """The program as a function of its inputs, the declared formats and a choice's signs."""
        arithmetic, elementwise = self.interpreter.arithmetic.with_numbers(None), self.elementwise
        interpreter = replace(self.interpreter, arithmetic=arithmetic, xp=jnp)

        def run(inputs: list[Tracked], numbers: Any, signs: Any) -> tuple[list[Tracked], Met]:
            choice = None if signs is None else BranchChoice(0, signs=signs, xp=jnp)
            own = replace(interpreter.fresh(), branch_choice=choice)
            own.arithmetic = arithmetic.with_numbers(numbers)
            return interpret(own, program, inputs, elementwise)

        settings = (getattr(interpreter, field.name) for field in fields(interpreter))
        hashable = (setting for setting in settings if isinstance(setting, Hashable))
        key = (program.key, elementwise, self.device, *hashable)
        if not (place := _compiled(key)):
            place.append(devices.jit(run, self.device or "cpu"))
        return place[0]


@lru_cache(maxsize=constants.COMPILED_PROGRAMS)
def _compiled(key: Hashable) -> list[Callable[..., Any]]:
    """A place for a program's jitted function, which an equal program finds again."""
    return []


@lru_cache(maxsize=32)
def _short_parts(program: Program) -> list[Program]:
    """A long program in parts, since the time to compile grows faster than the length."""
    count = math.ceil(len(program.steps) / constants.MAX_COMPILED_STEPS)
    if count == 1:
        return [program]
    needed, parts, length = set(program.outputs), [], math.ceil(len(program.steps) / count)
    for start in reversed(range(0, len(program.steps), length)):
        parts.append(part_of(program, program.steps[start : start + length], needed))
        needed.update(parts[-1].inputs)
    return parts[::-1]


@lru_cache(maxsize=64)
def _plan(
    program: Program, shapes: tuple[Shape, ...], limit: int, largest_stored: int
) -> list[Stage] | None:
    largest = max((math.prod(t.shape) for step in program.steps for t in step.types), default=0)
    # Tiles of a program whose steps are mostly small would only multiply the cost of each step.
    _, executed, elements = program.size
    limit = max(limit, largest * executed * constants.MIN_TILED_STEP // max(elements, 1))
    if largest < 2 * limit:
        return None
    stages = plan(Dimensions(program, shapes, ELEMENTWISE | {"load"}), limit, largest_stored)
    return stages if any(stage.cuts for stage in stages) else None


def _read_later(stages: list[Stage]) -> list[set[int]]:
    """For each stage, the slots that the stages after it read."""
    read: list[set[int]] = [set()]
    for stage in stages[:0:-1]:
        read.append(read[-1] | set(map(stage.source, stage.program.inputs)))
    return read[::-1]


def interpret(
    interpreter: ErrorInterpreter, program: Program, inputs: list[Tracked], elementwise: bool
) -> tuple[list[Tracked], Met]:
    """Run a program once, in NumPy or while JAX traces it."""
    outputs, branches = interpreter.run(program, inputs), interpreter.branches.values()
    opened = reduce(or_, branches) if elementwise and branches else None
    found = [interpreter.xp.any(near) for near in branches]
    return outputs, Met(found, opened, interpreter.near_misses)
