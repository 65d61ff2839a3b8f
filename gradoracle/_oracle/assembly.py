"""Assemble the program that is really run: load the arguments, differentiate, measure σ.

One program serves several sets of cotangents, which then share the forward pass.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from jax import lax
from jax.extend.core import Primitive

from gradoracle._core import thresholds
from gradoracle._core.arrays import Array
from gradoracle._core.blocks import BLOCK, blocks
from gradoracle._core.case import Part
from gradoracle._core.formats import BFLOAT16, FLOAT32, FLOAT64, is_floating
from gradoracle._graph.axes import SUMS, Dimensions
from gradoracle._graph.program import Builder, Program, Step
from gradoracle._graph.types import Type
from gradoracle._oracle.problem import Problem
from gradoracle._rounding import ELEMENTWISE, Arithmetic
from gradoracle._rounding.boundary import Source
from gradoracle._rounding.estimate import has_normwise_steps
from gradoracle._rounding.interpreter import facts
from gradoracle._rounding.sums import PRODUCTS

_PRIMITIVES = {name: Primitive(name) for name in ("load", "measure")}
_UNROUNDED = replace(FLOAT64, unit=0.0)


class Recipe(NamedTuple):
    """What to put into the program."""

    arithmetic: Arithmetic
    first_formula: int = 0
    """The formula that gives the value. Those before it are not computed."""
    measured: bool = True
    """Whether results get their σ. Otherwise they come out as the interpreter left them."""
    smooth: bool = False
    zero_vectors: bool = False
    parts: frozenset[Part] | None = None
    """If given, no other parts are computed."""
    any_precision: bool = False
    """Whether the program is to be the same in every precision, so that it is compiled once."""
    with_runs: bool = False
    """Whether measured results keep their runs."""


class Assembly(NamedTuple):
    """A program, and how to call it."""

    program: Program
    constants: list[np.ndarray]
    """The definition's own arrays, such as masks. They are passed after the problems' arrays."""
    results: list[dict[Part, tuple[int, ...]]]
    """For each problem, the slots of its parts."""

    def arguments(self, problems: Sequence[Problem]) -> list[Array]:
        """The arrays to call the program with."""
        count = len(problems[0].case.inputs)
        others = (v for problem in problems[1:] for v in problem.arrays()[count:])
        return [*problems[0].arrays(), *others, *self.constants]


def assemble(problems: Sequence[Problem], recipe: Recipe) -> Assembly:
    """The program for problems that differ only in their cotangents."""
    sources = tuple(
        p.sources(recipe.arithmetic, zero_vectors=recipe.zero_vectors) for p in problems
    )
    wanted = tuple(
        tuple(part for part in p.parts() if recipe.parts is None or part in recipe.parts)
        for p in problems
    )
    cache, key = problems[0].derivatives.cache, (recipe, sources, wanted)
    if key not in cache:
        cache[key] = _assemble(problems, recipe, sources, wanted)
    return cache[key]


def _assemble(
    problems: Sequence[Problem],
    recipe: Recipe,
    sources: Sequence[Sequence[Source]],
    wanted: Sequence[Sequence[Part]],
) -> Assembly:
    derivatives, builder = problems[0].derivatives, Builder()
    original, shared = derivatives.program, len(problems[0].case.inputs)
    inputs: list[int] = []
    types = {slot: type for step in original.steps for slot, type in zip(step.outputs, step.types)}

    def write(
        name: str, slots: Sequence[int], results: Sequence[Type], **params: object
    ) -> tuple[int, ...]:
        return builder.write(Step(name, _PRIMITIVES[name], params, (), (), tuple(results)), *slots)

    def load(slot: int, array: Array, source: Source) -> int:
        if recipe.any_precision and source.stored and source.stored.unit <= FLOAT32.unit:
            # A product's own error is about that of rounding its operands, and costs no more runs.
            source = source._replace(narrowed=not _only_multiplied(original, slot))
        inputs.append(builder.fresh())
        types[slot] = Type(array.shape, array.dtype)
        return write("load", inputs[-1:], [types[slot]], source=source)[0]

    def size(slot: int) -> int:
        return math.prod(types[slot].shape) if slot in types else 1

    loaded: list[dict[int, int]] = []
    for problem, described in zip(problems, sources):
        given = list(zip(original.inputs, problem.arrays(), described))[shared if loaded else 0 :]
        loaded.append({**(loaded[0] if loaded else {}), **{a[0]: load(*a) for a in given}})
    arrays = {
        slot: c for slot, c in original.constants.items() if isinstance(c, np.ndarray) and c.ndim
    }
    constants = {
        slot: load(slot, c, _constant(c, recipe.arithmetic))
        if slot in arrays
        else builder.constant(c, c.dtype)
        for slot, c in original.constants.items()
    }
    values = [
        slot for part in derivatives.parts if not part.order for slot in derivatives.formulas(part)
    ]
    forward = {step.outputs for step in original.only(values).steps}
    axes, _ = room_for_algebra(problems[0])
    outputs: list[int] = []
    results: list[dict[Part, tuple[int, ...]]] = []
    for parts, slots in zip(wanted, loaded):
        chosen = {
            part: list(dict.fromkeys(derivatives.formulas(part)[recipe.first_formula :]))
            for part in parts
        }
        slots |= constants
        for step in original.only([slot for own in chosen.values() for slot in own]).steps:
            # Autodiff sums over axes of length 1 where a kernel does nothing.
            idle = step.name == "reduce_sum" and size(*step.inputs) == size(*step.outputs) > 0
            if idle and step.outputs not in forward:
                params = {"dimensions": step.params["axes"]}
                step = step._replace(name="squeeze", primitive=lax.squeeze_p, params=params)
            operands = [slots[slot] for slot in step.inputs]
            if step.name == "iota" and len(step.params["shape"]) > 1:
                step, operands = _spread_ramp(builder, step)
            slots.update(zip(step.outputs, builder.write(step, *operands)))
        results.append({})
        for part, own in chosen.items():
            found: Sequence[int] = [slots[slot] for slot in own]
            if recipe.measured:
                kinds = [types.get(own[0], Type((), float))] * 2
                if axes.get(part) and part.order and recipe.arithmetic.target.is_half:
                    kinds.append(Type(kinds[0].shape, bool))
                found = write(
                    "measure",
                    found,
                    kinds,
                    axes=axes.get(part, ()),
                    smooth=recipe.smooth,
                    # Under a constant cotangent, errors are too alike for a test of slopes.
                    with_runs=recipe.with_runs and part.order > 0 and len(results) == 1,
                )
            else:  # The other formulas are dropped only now, so that both kinds number steps alike.
                found = found[:1]
            results[-1][part] = tuple(found)
            outputs += found
    return Assembly(builder.program(inputs, outputs), list(arrays.values()), results)


def _spread_ramp(builder: Builder, step: Step) -> tuple[Step, list[int]]:
    """An `iota` as the broadcast of a vector, which a tile can take a slice of, as of a mask."""
    shape, axis = step.params["shape"], step.params["dimension"]
    params = step.params | {"shape": (shape[axis],), "dimension": 0}
    ramp = step._replace(params=params, types=(Type((shape[axis],), step.types[0].dtype),))
    params = {"shape": shape, "broadcast_dimensions": (axis,), "sharding": None}
    spread = step._replace(name="broadcast_in_dim", primitive=lax.broadcast_in_dim_p, params=params)
    return spread, list(builder.write(ramp))


def _constant(array: np.ndarray, arithmetic: Arithmetic) -> Source:
    if not is_floating(array.dtype):
        return Source()
    unit = min(facts(array[place]).unit.min(initial=0.5) for place in blocks(array.shape, BLOCK))
    stored = next((f for f in (BFLOAT16, FLOAT32) if unit >= f.unit), _UNROUNDED)
    narrowed = stored is not BFLOAT16 and arithmetic.working().unit > stored.unit
    dyadic = array.dtype.kind == "f" and bool(unit == 0.5)
    return Source(stored, structural=True, dyadic=dyadic, narrowed=narrowed)


def _only_multiplied(program: Program, slot: int) -> bool:
    """Whether nothing but matrix products and convolutions compute with an array."""
    moved = {slot}
    for step in program.steps:
        if step.name in ("reshape", "squeeze", "transpose") and step.inputs[0] in moved:
            moved.update(step.outputs)
        elif step.name not in PRODUCTS and not moved.isdisjoint(step.inputs):
            return False
    return True


def room_for_algebra(problem: Problem) -> tuple[dict[Part, tuple[int, ...]], int]:
    """Allow for a kernel whose algebra differs from the definition's. See `boundary._measure`.

    Such a kernel may move error between elements, along all but the batch axes. It may also lose a
    rounding of its accumulator for each step in the longest chain, as one that cuts a recurrence
    into chunks does.
    """
    derivatives, program = problem.derivatives, problem.derivatives.program
    if problem.case.strict or derivatives.elementwise:
        return {}, 0
    if "room" not in derivatives.cache:
        arrays = problem.arrays()
        dimensions = Dimensions(program, [x.shape for x in arrays], ELEMENTWISE)
        batch = dimensions.independent(
            s for s, x in zip(program.inputs, arrays) if is_floating(x.dtype)
        )
        axes = {
            part: tuple(k for k, own in enumerate(dimensions.of(slot)) if own not in batch)
            for part, slot in zip(derivatives.parts, program.outputs)
        }
        if has_normwise_steps(program):  # Its batch axes cannot be told, but a matrix's rows can.
            axes = {part: own[-1:] if len(own) > 1 else () for part, own in axes.items()}
        values = [derivatives.formulas(part)[-1] for part in derivatives.parts if not part.order]
        derivatives.cache["room"] = axes, min(_depth(program.only(values)), thresholds.MAX_DEPTH)
    return derivatives.cache["room"]


def _depth(program: Program) -> int:
    """The number of arithmetic steps in a program's longest chain."""
    depths: dict[int, int] = {}
    for step in program.steps:
        own = int(step.name in ("add", "div", "mul", "sub", *SUMS))
        if step.name == "scan":
            own = step.params["length"] * _depth(step.params["body"])
        longest = max((depths.get(slot, 0) for slot in step.inputs), default=0)
        depths.update(dict.fromkeys(step.outputs, longest + own))
    return max(depths.values(), default=0)
