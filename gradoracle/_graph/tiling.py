"""Cut a program into stages, so that its largest arrays exist one tile at a time.

A tiled stage starts from the program's largest array and one of its axes. It takes in every step
that can work on one slice of that axis, and ends at the steps that need the whole axis. What later
stages read is stored, or computed again if it is too large to store.
"""

import math
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import jax

from gradoracle._graph.axes import SUMS, Dimensions, Names, Shape
from gradoracle._graph.program import Program, Step

_ALIAS = 2**32
"""A stage reads the tiles of an array under a slot of their own, since `x[:, None] - x[None]` needs
all of `x` too. It differs by a multiple of this, which leaves the array's drawn errors alike."""
_MOVES = {"broadcast_in_dim", "convert_element_type", "load", "reshape", "squeeze", "transpose"}
"""Steps that cost less to run again than to store."""


class Cut(NamedTuple):
    """How an array is cut into tiles."""

    axis: int
    shape: Shape
    """That of the whole array."""
    source: int
    """The slot of the whole array."""


@dataclass(frozen=True, eq=False)
class Stage:
    """A part of a program. It reads slots that the caller or an earlier stage has filled."""

    program: Program
    cuts: dict[int, Cut] = field(default_factory=dict)
    """Empty if it runs whole. An output that is not cut is a sum, to which each tile adds."""
    length: int = 1
    """How many units the axis has. In an array whose axis is longer, a unit is several slices."""
    tile: int = 1
    """How many units a tile has. The last may have fewer."""
    bodies: dict[int, Program] = field(default_factory=dict)
    """The program for a tile of each size."""

    def starting_at(self, places: Mapping[int, tuple[slice, ...]]) -> list[range]:
        """The units of each tile. Those that hold the given places of some slots come first."""
        tiles = [range(self.length)[k : k + self.tile] for k in range(0, self.length, self.tile)]
        units = [
            place[axis].start * self.length // shape[axis]
            for slot, place in places.items()
            if slot in self.cuts
            for axis, shape, _ in [self.cuts[slot]]
            if axis < len(place)
        ]
        return sorted(tiles, key=lambda tile: not any(unit in tile for unit in units))

    def source(self, slot: int) -> int:
        """The slot of the whole array that an input is read from."""
        return self.cuts[slot].source if slot in self.cuts else slot

    def shape(self, slot: int, shapes: Mapping[int, Shape], units: int) -> Shape:
        """An input's shape in a tile, given the shapes of the whole arrays."""
        place, whole = self.place(slot, range(units)), shapes[self.source(slot)]
        return (*(s.stop for s in place), *whole[len(place) :])

    def place(self, slot: int, tile: range) -> tuple[slice, ...]:
        """Where a tile lies in an array. Empty if the array is not cut."""
        if slot not in self.cuts:
            return ()
        axis, shape, _ = self.cuts[slot]
        unit = shape[axis] // self.length
        return (*(slice(0, n) for n in shape[:axis]), slice(tile.start * unit, tile.stop * unit))


def plan(dimensions: Dimensions, limit: int, largest_stored: int) -> list[Stage]:
    """Plan a program's stages, with tiles of about `limit` elements in their largest array."""
    planner = _Planner(dimensions, limit, largest_stored)
    planner.compute(dimensions.program.outputs)
    planner.close_whole_stage()
    return planner.stages


def part_of(program: Program, steps: Sequence[Step], outputs: Iterable[int]) -> Program:
    """Some steps as a program, whose inputs are the slots that they read and do not write."""
    read = {slot for step in steps for slot in step.inputs}
    written = {slot for step in steps for slot in step.outputs}
    constants = {slot: c for slot, c in program.constants.items() if slot in read}
    inputs = tuple(sorted(read - written - constants.keys()))
    return Program(tuple(steps), constants, inputs, tuple(sorted(written.intersection(outputs))))


@dataclass
class _Body:
    """The steps that could run for each tile of one axis."""

    length: int
    axes: dict[int, list[int | None]] = field(default_factory=dict)
    """By a step's number, the axis that is cut in each of its operands and results."""
    needs: set[int] = field(default_factory=set)
    """The slots that must be computed whole before it."""
    outputs: set[int] = field(default_factory=set)
    tile: int = 1
    cost: int = 0
    """How many elements it makes exist whole, or be computed twice."""


class _Planner:
    def __init__(self, dimensions: Dimensions, limit: int, largest_stored: int) -> None:
        self.dimensions, self.limit, self.largest_stored = dimensions, limit, largest_stored
        self.program, self.shapes = dimensions.program, dimensions.shapes
        self.steps = self.program.steps
        self.sizes = {slot: math.prod(shape) for slot, shape in self.shapes.items()}
        self.ready = {*self.program.inputs, *self.program.constants}
        self.stages: list[Stage] = []
        self.whole: list[int] = []
        """The steps that run whole before the next tiled stage."""

    def pending(self, slots: Iterable[int]) -> list[int]:
        """The numbers of the steps that must still run to give some slots."""
        needed, numbers = set(slots) - self.ready, []
        for number in reversed(range(len(self.steps))):
            if not needed.isdisjoint(self.steps[number].outputs):
                needed.update(set(self.steps[number].inputs) - self.ready)
                numbers.append(number)
        return numbers[::-1]

    def compute(self, wanted: Iterable[int]) -> None:
        """Add the stages that give some slots."""
        while numbers := self.pending(wanted):
            slots = [slot for number in numbers for slot in self.steps[number].outputs]
            seed = max(slots, key=self.sizes.__getitem__)
            axes = range(len(self.shapes[seed]) if self.sizes[seed] >= 2 * self.limit else 0)
            bodies = [body for axis in axes if (body := self.body(numbers, seed, axis, wanted))]
            if not bodies:
                # After an array that is too large to store, other arrays may still need tiles.
                numbers = (
                    self.pending([seed]) if self.sizes[seed] > self.largest_stored else numbers
                )
                self.whole += numbers
                self.ready.update(slot for k in numbers for slot in self.steps[k].outputs)
            elif (best := min(bodies, key=lambda body: body.cost)).needs:
                self.compute(best.needs)
            else:
                self.close_whole_stage()
                self.stages.append(self.stage(best))
                self.ready |= best.outputs

    def close_whole_stage(self) -> None:
        if self.whole:
            later = [self.steps[number] for number in self.pending(self.program.outputs)]
            read = {*self.program.outputs, *(slot for step in later for slot in step.inputs)}
            steps = [self.steps[number] for number in self.whole]
            self.stages.append(Stage(part_of(self.program, steps, read)))
            self.whole = []

    def body(self, numbers: list[int], seed: int, axis: int, wanted: Iterable[int]) -> _Body | None:
        """Gather the steps around one axis of `seed`. None if tiles would gain nothing."""
        body = _Body(self.shapes[seed][axis])
        # First the steps that follow from the seed. `follows` has None for what no tile can give.
        follows: dict[int, int | None] = {}
        for number in numbers:
            step = self.steps[number]
            known = {slot: follows[slot] for slot in step.inputs if slot in follows}
            if seed in step.outputs:
                known = {seed: axis}
            if known:
                axes = self.join(body, number, known)
                results = axes[len(step.inputs) :] if axes else [None] * len(step.outputs)
                follows.update(zip(step.outputs, results))
        if follows[seed] is None:
            return None
        # Then the steps that make their other operands, if only one cut of those is read.
        read: dict[int, set[int | None]] = {}
        for number in reversed(numbers):
            step = self.steps[number]
            asked = {slot: read[slot] for slot in step.outputs if slot in read}
            if asked and step.outputs[0] not in follows:
                known = {slot: min(a) if len(a) == 1 else None for slot, a in asked.items()}  # type: ignore[type-var]
                if not self.join(body, number, known):
                    body.needs.update(asked)
            for slot, own in zip(step.inputs, body.axes.get(number, ())):
                if slot not in self.ready:
                    read.setdefault(slot, set()).add(own)
        return body if self.weigh(body, wanted) else None

    def join(self, body: _Body, number: int, known: dict[int, int | None]) -> list[int | None]:
        """Add a step to a body, if it can work on the given cuts. Return its axes, or none."""
        step, names = self.steps[number], self.names(number)
        slots = (*step.inputs, *step.outputs)
        met = {
            None if (axis := known[slot]) is None else own[axis]
            for slot, own in zip(slots, names)
            if slot in known
        }
        if len(met) > 1 or (name := met.pop()) is None:
            return []
        axes = [
            own.index(name) if name in own and self.shapes[slot][own.index(name)] > 1 else None
            for slot, own in zip(slots, names)
        ]
        lengths = [self.shapes[slot][axis] for slot, axis in zip(slots, axes) if axis is not None]
        kept = None not in axes[len(step.inputs) :]
        twice = any(own.count(name) > 1 for own in names)
        if twice or math.gcd(body.length, *lengths) < 2 or not (kept or step.name in SUMS):
            return []
        body.length, body.axes[number] = math.gcd(body.length, *lengths), axes
        return axes

    def names(self, number: int) -> list[Names]:
        """The names of a step's axes, with two more ways to cut than `Dimensions` knows."""
        step = self.steps[number]
        shapes = [self.shapes[slot] for slot in (*step.inputs, *step.outputs)]
        if step.name == "measure":  # It averages along some axes, and a tile is enough for that.
            return [list(range(len(shape))) for shape in shapes]
        if step.name == "reshape" and not step.params["dimensions"]:
            # Half of the batch is also half of the batch merged with the sequence.
            starts: list[list[Hashable]] = [
                [math.prod(shape[:k]) if n > 1 else None for k, n in enumerate(shape)]
                for shape in shapes
            ]
            return starts
        return self.dimensions.names[number]

    def weigh(self, body: _Body, wanted: Iterable[int]) -> bool:
        """Choose a body's outputs and its tile, and return whether it saves more than it costs."""
        steps = [(self.steps[number], axes) for number, axes in sorted(body.axes.items())]
        cut = {
            slot: axis
            for step, axes in steps
            for slot, axis in zip(step.outputs, axes[len(step.inputs) :])
        }
        cheap: set[int] = set()
        for step, _ in steps:
            if step.name in _MOVES and all(s in cheap or s not in cut for s in step.inputs):
                cheap.update(step.outputs)
        large = {slot for slot in cut if self.sizes[slot] > self.largest_stored}
        again = {slot for slot in cheap | large if cut[slot] is not None}
        final = set(self.program.outputs)
        again -= {*wanted, *final}
        before, self.ready = self.ready, self.ready | (cut.keys() - again)
        later = [self.steps[number] for number in self.pending(final)]
        self.ready = before
        read = {*wanted, *final, *(slot for step in later for slot in step.inputs)}
        body.outputs = (cut.keys() - again) & read
        whole = [
            self.sizes[slot]
            for step, axes in steps
            for slot, axis in zip((*step.inputs, *step.outputs), axes)
            if axis is None
        ]
        # Each tile reads or writes these whole, so a tile should be no smaller than they are.
        size = max([self.limit, *whole])
        most = max(1, body.length * size // max(self.sizes[slot] for slot in cut))
        body.tile = next((n for n in range(most, most // 2, -1) if body.length % n == 0), most)
        costly = body.needs | (body.outputs - final) | (again & read) - cheap
        body.cost = sum(self.sizes[slot] for slot in costly)
        saved = sum(self.sizes[slot] for slot in cut.keys() - body.outputs)
        return bool(body.outputs) and body.tile < body.length and saved >= body.cost

    def stage(self, body: _Body) -> Stage:
        cuts: dict[int, Cut] = {}
        steps, beyond = [], (max(self.shapes) // _ALIAS + 1) * _ALIAS
        for number, axes in sorted(body.axes.items()):
            step = self.steps[number]
            slots = [*step.inputs, *step.outputs]
            for k, (slot, axis) in enumerate(zip(slots, axes)):
                if axis is not None:
                    if k < len(step.inputs) and slot in self.ready:
                        slots[k] += beyond * (1 + axis)
                    cuts[slots[k]] = Cut(axis, self.shapes[slot], slot)
            steps.append(step._replace(inputs=tuple(slots[: len(step.inputs)])))
        program = part_of(self.program, steps, body.outputs)
        program = program.only(program.outputs)
        axis_of = {slot: cut.axis - len(cut.shape) for slot, cut in cuts.items()}
        bodies = {
            size: _resized(program, self.dimensions, axis_of, size, body.length)
            for size in {body.tile, body.length % body.tile or body.tile}
        }
        return Stage(program, cuts, body.length, body.tile, bodies)


def _resized(
    program: Program, dimensions: Dimensions, axis_of: dict[int, int], size: int, length: int
) -> Program:
    """A program in which some axes, counted from the end, have `size` units and not `length`."""

    def resize(shape: Sequence[int], slot: int) -> tuple[int, ...]:
        axis = axis_of.get(slot)
        return tuple(
            n * size // length if k == axis else n for k, n in enumerate(shape, -len(shape))
        )

    steps = []
    for step in program.steps:
        params, results = dict(step.params), step.outputs
        for key in params.keys() & {"shape", "new_sizes"}:
            params[key] = resize(params[key], results[0])
        for key in params.keys() & {"limit_indices", "slice_sizes"}:
            # A gather takes one element along an axis that has its own indices for each row.
            pairs = zip(params[key], resize(params[key], step.inputs[0]))
            params[key] = tuple(1 if old == 1 else new for old, new in pairs)
        if step.name == "scan":
            inner, body = dimensions.bodies[results[0]], params["body"]
            cut = {
                inner.of(slot)[axis_of[outer]]
                for outer, slot in zip((*step.inputs, *results), (*body.inputs, *body.outputs))
                if outer in axis_of
            }
            axes = {
                slot: axis
                for slot, shape in inner.shapes.items()
                for axis, own in enumerate(inner.of(slot), -len(shape))
                if own in cut
            }
            params["body"] = _resized(body, inner, axes, size, length)
        summed = results[0] not in axis_of and not axis_of.keys().isdisjoint(step.inputs)
        tiles = step.tiles * length / size if summed else step.tiles
        types = [
            jax.ShapeDtypeStruct(resize(t.shape, s), t.dtype) for t, s in zip(step.types, results)
        ]
        steps.append(step._replace(params=params, types=tuple(types), tiles=tiles))
    return replace(program, steps=tuple(steps))
