"""Cut a program along a batch dimension, so that its large arrays exist one tile at a time."""

import math
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import jax

from gradoracle._graph.axes import Dimensions
from gradoracle._graph.program import Program, Step

_SMALL = 1 / 32
"""An array below this share of the largest may exist whole."""


@dataclass(frozen=True, eq=False)
class Tiling:
    """A program in three parts. Each reads slots that an earlier part, or the caller, has filled.

    `head` and `tail` run once, and `body` runs for each tile.
    """

    head: Program
    body: Program
    tail: Program
    dimensions: Dimensions
    dimension: Hashable
    length: int
    """The size of the dimension."""
    tile: int
    """How much of it one tile has. The last may have less."""

    def axis(self, slot: int) -> int | None:
        """Where a slot has the dimension. A result of the body that lacks it is a partial sum."""
        return _axis(self.dimensions, self.dimension, slot)

    @cached_property
    def tiles(self) -> list[tuple[slice, Program]]:
        """Each tile's place, and the body at its size."""
        sizes = {self.tile, self.length % self.tile or self.tile}
        bodies = {
            n: _resized(self.body, self.dimensions, self.dimension, n, self.length) for n in sizes
        }
        return [
            (slice(start, start + self.tile), bodies[min(self.tile, self.length - start)])
            for start in range(0, self.length, self.tile)
        ]


def tile(dimensions: Dimensions, limit: int) -> Tiling | None:
    """A tiling that brings the largest array toward `limit` elements, if there is a valid one."""
    program, shapes = dimensions.program, dimensions.shapes
    largest = max(shapes, key=lambda slot: math.prod(shapes[slot]))
    if (size := math.prod(shapes[largest])) < 2 * limit:
        return None
    for dimension, length in zip(dimensions.of(largest), shapes[largest]):
        if length == 1 or any(dimensions.of(slot).count(dimension) > 1 for slot in shapes):
            continue
        if not (parts := _partition(dimensions, dimension, _SMALL * size)):
            continue
        head, body, tail = _chain(program, parts)
        # Each tile writes a whole partial sum, so a tile should be no smaller than that.
        sums = [s for s in body.outputs if _axis(dimensions, dimension, s) is None]
        wanted = max(limit, *(math.prod(shapes[slot]) for slot in sums), 1)
        most = max(1, length * wanted // size)
        even = next((n for n in range(most, most // 2, -1) if length % n == 0), most)
        if even < length:
            return Tiling(head, body, tail, dimensions, dimension, length, even)
    return None


def _axis(dimensions: Dimensions, dimension: Hashable, slot: int) -> int | None:
    own = dimensions.of(slot)
    return own.index(dimension) if dimension in own else None


def _partition(
    dimensions: Dimensions, dimension: Hashable, small: float
) -> list[list[Step]] | None:
    """The steps of the head, the body and the tail. None if a large one needs several tiles."""
    head, body, tail = range(3)
    parts: list[list[Step]] = [[], [], []]
    ready: dict[int, int] = {}
    for step, use in zip(dimensions.program.steps, dimensions.uses):
        part = max((ready.get(slot, head) for slot in step.inputs), default=head)
        meets = any(dimension in role for role in use)
        sizes = [math.prod(dimensions.shapes[slot]) for slot in (*step.inputs, *step.outputs)]
        if large := meets and max(sizes) >= small:
            part = max(part, body)
        if part == body and dimension in use.mixed:
            part = tail
        if part == tail and large:
            return None
        parts[part].append(step)
        ready.update(
            dict.fromkeys(step.outputs, tail if part == body and dimension in use.summed else part)
        )
    return parts if parts[body] else None


def _chain(program: Program, parts: Sequence[list[Step]]) -> list[Program]:
    """Each list of steps as a program, whose outputs are the slots that later ones need."""
    needed, programs = set(program.outputs), []
    for steps in reversed(parts):
        read = {slot for step in steps for slot in step.inputs}
        written = {slot for step in steps for slot in step.outputs}
        constants = {slot: c for slot, c in program.constants.items() if slot in read}
        inputs = tuple(sorted(read - written - constants.keys()))
        programs.append(Program(tuple(steps), constants, inputs, tuple(sorted(written & needed))))
        needed |= read
    return programs[::-1]


def _resized(
    program: Program, dimensions: Dimensions, dimension: Hashable, size: int, length: int
) -> Program:
    """A program in which a dimension has `size` elements in place of `length`."""

    def resize(shape: Sequence[int], slot: int) -> tuple[int, ...]:
        axis = _axis(dimensions, dimension, slot)
        return tuple(size if k == axis else n for k, n in enumerate(shape))

    steps = []
    for step in program.steps:
        params, results = dict(step.params), step.outputs
        for key in params.keys() & {"shape", "new_sizes"}:
            params[key] = resize(params[key], results[0])
        for key in params.keys() & {"limit_indices", "slice_sizes"} - {
            "slice_sizes" * (step.name == "gather")
        }:
            params[key] = resize(params[key], step.inputs[0])
        if step.name == "scan":
            inner, body = dimensions.bodies[results[0]], params["body"]
            for outer, slot in zip((*step.inputs, *results), (*body.inputs, *body.outputs)):
                if (axis := _axis(dimensions, dimension, outer)) is not None:
                    own = inner.of(slot)[axis - len(dimensions.shapes[outer])]
                    params["body"] = _resized(params["body"], inner, own, size, length)
        meets = [
            _axis(dimensions, dimension, slot) is not None for slot in (*step.inputs, results[0])
        ]
        tiles = step.tiles * (length / size if any(meets) and not meets[-1] else 1)
        types = [
            jax.ShapeDtypeStruct(resize(t.shape, s), t.dtype) for t, s in zip(step.types, results)
        ]
        steps.append(step._replace(params=params, types=tuple(types), tiles=tiles))
    return replace(program, steps=tuple(steps))
