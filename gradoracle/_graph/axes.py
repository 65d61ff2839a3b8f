"""Find which axes of a program's arrays are one and the same dimension, such as the batch.

Each step names the axes of its operands and results, as the letters of an einsum do. Axes that
share a name, directly or through other steps, belong to one *dimension*.
"""

import math
from collections.abc import Hashable, Iterable, Sequence
from typing import NamedTuple

import numpy as np
from scipy.cluster.hierarchy import DisjointSet

from gradoracle._graph.program import Program, Step

Shape = tuple[int, ...]
Names = list[Hashable]
"""A name for each axis of an array. None marks an axis whose elements the step mixes."""

SUMS = {"conv_general_dilated", "dot_general", "reduce_sum"}
"""The steps that add up an axis whose name no result has. Other steps mix such an axis."""
_SAME_RANK = {"concatenate", "cumsum", "dynamic_slice", "dynamic_update_slice", "measure", "pad"}
_SAME_RANK |= {"rev", "share", "slice", "sort", "split", "tile", "top_k", "iota"}
_FEWER_AXES = {"argmax", "argmin", "reduce_and", "reduce_max", "reduce_min", "reduce_or"}
_FEWER_AXES |= {"reduce_sum", "squeeze", "unstack"}


class StepAxes(NamedTuple):
    """The dimensions that one step meets."""

    kept: frozenset[Hashable]
    """Those along which it treats each slice alone."""
    summed: frozenset[Hashable]
    mixed: frozenset[Hashable]


class Dimensions:
    """The dimensions of a program whose inputs have these shapes."""

    def __init__(self, program: Program, inputs: Sequence[Shape], elementwise: set[str]) -> None:
        self.program, self._elementwise = program, elementwise
        self.shapes = {slot: tuple(value.shape) for slot, value in program.constants.items()}
        self.shapes.update(zip(program.inputs, inputs, strict=True))
        self.bodies: dict[int, Dimensions] = {}
        """For each loop, by its first result, the dimensions of its body."""
        self.names: list[list[Names]] = []
        """For each step, the names of the axes of its operands and results."""
        self._same = DisjointSet()
        roles = [self._join(step) for step in program.steps]
        self.uses = [
            StepAxes(*(frozenset(map(self._root, axes)) for axes in role)) for role in roles
        ]

    def of(self, slot: int) -> list[Hashable]:
        """The dimension of each axis of an array."""
        return [self._root((slot, axis)) for axis in range(len(self.shapes[slot]))]

    def independent(self, sources: Iterable[int] = ()) -> set[Hashable]:
        """The dimensions whose slices never meet, except in a sum that only leads to results.

        Sums that depend on none of the slots in `sources`, such as a count of labels, are ignored.
        """
        found = {dimension for slot in self.shapes for dimension in self.of(slot)}
        behind: dict[int, frozenset[Hashable]] = dict.fromkeys(sources, frozenset())
        for step, use in zip(self.program.steps, self.uses):
            found -= use.mixed
            if sums := [behind[slot] for slot in step.inputs if slot in behind]:
                earlier = frozenset().union(*sums)
                found -= earlier & (use.kept | use.summed)
                behind.update(dict.fromkeys(step.outputs, earlier | use.summed))
        return found

    def _root(self, axis: Hashable) -> Hashable:
        self._same.add(axis)
        return self._same[axis]

    def _join(self, step: Step) -> tuple[list[Hashable], ...]:
        self.shapes.update((slot, tuple(t.shape)) for slot, t in zip(step.outputs, step.types))
        slots = (*step.inputs, *step.outputs)
        shapes = [self.shapes[slot] for slot in slots]
        names = self._loop(step, shapes) if step.name == "scan" else self._names(step, shapes)
        self.names.append(names)
        in_results = {name for own in names[len(step.inputs) :] for name in own}
        first: dict[Hashable, Hashable] = {}
        roles: tuple[list[Hashable], ...] = [], [], []
        kept, summed, mixed = roles
        for slot, shape, own in zip(slots, shapes, names, strict=True):
            for axis, (size, name) in enumerate(zip(shape, own, strict=True)):
                if size == 1:  # It broadcasts, and so belongs to no dimension.
                    continue
                self._same.add((slot, axis))
                if name is not None:
                    self._same.merge(first.setdefault(name, (slot, axis)), (slot, axis))
                if name is None or not (name in in_results or step.name in SUMS):
                    mixed.append((slot, axis))
                else:
                    (kept if name in in_results else summed).append((slot, axis))
        return roles

    def _loop(self, step: Step, shapes: list[Shape]) -> list[Names]:
        """A loop keeps the dimensions that its body keeps, and that its state carries in place."""
        body, consts, carry = (step.params[key] for key in ("body", "consts", "carry"))
        count, rows = len(step.inputs), consts + carry
        inputs = [*shapes[:rows], *(shape[1:] for shape in shapes[rows:count])]
        inner = self.bodies[step.outputs[0]] = Dimensions(body, inputs, self._elementwise)
        blocked = {dimension for use in inner.uses for dimension in use.summed | use.mixed}
        blocked.update(dimension for slot in body.constants for dimension in inner.of(slot))
        for before, after in zip(body.inputs[consts:rows], body.outputs):
            for axis in range(len(inner.shapes[before])):
                inner._same.merge(inner._root((before, axis)), inner._root((after, axis)))
        blocked = set(map(inner._root, blocked))
        for axes in map(inner.of, inner.shapes):  # As in the outer product of a row with itself.
            blocked.update(dimension for dimension in axes if axes.count(dimension) > 1)
        names = [
            [None if dimension in blocked else dimension for dimension in inner.of(slot)]
            for slot in (*body.inputs, *body.outputs)
        ]
        return [[None] * (len(shape) - len(own)) + own for shape, own in zip(shapes, names)]

    def _names(self, step: Step, shapes: list[Shape]) -> list[Names]:
        params, first, last = step.params, shapes[0], shapes[-1]
        named = next(
            (params[k] for k in ("axes", "axis", "dimension", "dimensions") if k in params), ()
        )
        named = set() if named is None else set(np.ravel(named).tolist())
        if step.name in self._elementwise:
            return [list(range(-len(shape), 0)) for shape in shapes]
        if step.name in _SAME_RANK:
            named.update(k for k, pads in enumerate(params.get("padding_config", ())) if any(pads))
            sizes = zip(*filter(None, shapes))
            same: Names = [
                None if k in named or len(set(size)) > 1 else k for k, size in enumerate(sizes)
            ]
            return [same if shape else [] for shape in shapes]
        if step.name in _FEWER_AXES or step.name == "stack":
            rank = max(len(first), len(last))
            whole: Names = [None if k in named and step.name == "stack" else k for k in range(rank)]
            rest: Names = [k for k in range(rank) if k not in named]
            return [whole if len(shape) == rank else rest for shape in shapes]
        if step.name == "broadcast_in_dim" and len(shapes) == 2:
            return [list(params["broadcast_dimensions"]), list(range(len(last)))]
        if step.name == "transpose":
            return [list(range(len(first))), list(params["permutation"])]
        if step.name == "reshape" and not named:
            # An axis survives if it keeps its size, and the number of elements before it.
            ours, theirs = (
                [(math.prod(s[:k]), s[k]) for k in range(len(s))] for s in (first, last)
            )
            return [
                [a if a in ours and a in theirs else None for a in own] for own in (ours, theirs)
            ]
        if step.name == "dot_general":
            return _product(*params["dimension_numbers"], len(first), len(shapes[1]))
        if step.name == "conv_general_dilated":
            return _convolution(step, len(first))
        if step.name in ("gather", "scatter", "scatter-add", "scatter_add"):
            return _indexing(step, shapes)
        return [[None] * len(shape) for shape in shapes]


def _product(summed: Sequence[Shape], batch: Sequence[Shape], *ranks: int) -> list[Names]:
    sides: list[Names] = [[("free", side, k) for k in range(n)] for side, n in enumerate(ranks)]
    free = [n for s in (0, 1) for k, n in enumerate(sides[s]) if k not in (*summed[s], *batch[s])]
    for kind, axes in (("summed", summed), ("batch", batch)):
        for number, pair in enumerate(zip(*axes)):
            sides[0][pair[0]] = sides[1][pair[1]] = (kind, number)
    return [*sides, [*(("batch", number) for number in range(len(batch[0]))), *free]]


def _convolution(step: Step, rank: int) -> list[Names]:
    names: list[Names] = [[None] * rank for _ in range(3)]
    left, right, result = step.params["dimension_numbers"]
    if step.params["batch_group_count"] == 1:
        names[0][left[0]] = names[2][result[0]] = "batch"
        if step.params["feature_group_count"] == 1:
            names[0][left[1]] = names[1][right[1]] = "inputs"
            names[1][right[0]] = names[2][result[1]] = "outputs"
    return names


def _indexing(step: Step, shapes: list[Shape]) -> list[Names]:
    """A gather or a scatter keeps the axes along which each row has indices of its own, and those
    that it takes whole, as an embedding does its features."""
    window, dropped, indexed, table_axes, index_axes = step.params["dimension_numbers"]
    names: list[Names] = [[None] * len(shape) for shape in shapes[:3]]
    table, indices, pieces = names
    for k, axis in enumerate(axis for axis in range(len(pieces)) if axis not in window):
        indices[k] = pieces[axis] = k
    for axis, k in zip(table_axes, index_axes):
        table[axis] = k
    kept = (axis for axis in range(len(table)) if axis not in (*dropped, *table_axes))
    for axis, own in zip(kept, window):
        if axis not in indexed and shapes[0][axis] == shapes[2][own]:
            table[axis] = pieces[own] = ("window", axis)
    return names if step.name == "gather" else [*names, table]
