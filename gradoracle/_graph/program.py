"""The one reader of jaxprs. It inlines calls, and computes a repeated operation only once.

The result is a `Program`: a list of steps that read and write slots, which are numbered values.
"""

import hashlib
import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.extend.core import Literal, Primitive

from gradoracle._graph import jax_compat
from gradoracle._graph.patterns import with_names
from gradoracle._graph.types import ArrayLike, Equation, Jaxpr


class Step(NamedTuple):
    """One primitive (JAX's counterpart of an ATen operator), applied to some slots."""

    name: str
    primitive: Primitive
    params: dict[str, Any]
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]
    types: tuple[Any, ...]
    """The shape and dtype of each output, as traced."""
    tiles: float = 1
    """For a sum that a tiling has cut, into how many parts."""


class Size(NamedTuple):
    """The cost of a program."""

    steps: int
    """A loop's body counts once here, and once for each iteration in the other fields."""
    executed: int
    elements: int
    """How many its steps write."""


@dataclass(frozen=True, eq=False)
class Program:
    """Steps in the order of execution, with the values of the slots that are constant."""

    steps: tuple[Step, ...]
    constants: dict[int, Any]
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]

    @cached_property
    def last_uses(self) -> list[set[int]]:
        """For each step, the slots that nothing reads after it."""
        needed, uses = set(self.outputs), []
        for step in reversed(self.steps):
            uses.append(set(step.inputs) - needed)
            needed.update(step.inputs)
        return uses[::-1]

    @cached_property
    def last_readers(self) -> set[tuple[int, ...]]:
        """The outputs of each step after which none of its inputs is read again."""
        return {s.outputs for s, dead in zip(self.steps, self.last_uses) if dead >= set(s.inputs)}

    @cached_property
    def readers(self) -> dict[int, list[Step]]:
        """For each slot, the steps that read it."""
        readers = defaultdict(list)
        for step in self.steps:
            for slot in step.inputs:
                readers[slot].append(step)
        return readers

    @cached_property
    def spread_again(self) -> set[int]:
        """The slots from which a larger array is computed, directly or not."""
        largest: dict[int, int] = {}
        found: set[int] = set()
        for step in reversed(self.steps):
            own = max(math.prod(type.shape) for type in step.types)
            later = max(largest.get(slot, 0) for slot in step.outputs)
            found.update(step.outputs if later > own else ())
            largest.update({slot: max(largest.get(slot, 0), own, later) for slot in step.inputs})
        return found

    @cached_property
    def summed(self) -> set[int]:
        """The slots that are terms of a sum."""
        sums = (step for step in self.steps if step.name in ("add", "log1p", "reduce_sum"))
        return {slot for step in sums for slot in step.inputs}

    @cached_property
    def key(self) -> Hashable:
        """Equal for programs that compute the same, even if they were traced apart."""
        steps = [(*s[:2], _frozen(s.params), *s[3:5], s.tiles) for s in self.steps]
        return _frozen([steps, self.constants, self.inputs, self.outputs])

    @property
    def inner(self) -> Iterator[tuple["Program", int]]:
        """The body of each scan and each branch of a cond, with how often it is computed."""
        for step in self.steps:
            if step.name == "scan":
                yield step.params["body"], step.params["length"]
            elif step.name == "cond":
                yield from ((branch, 1) for branch in step.params["branches"])

    @cached_property
    def size(self) -> Size:
        """What it takes to compile and to run."""
        elements = sum(math.prod(type.shape) for step in self.steps for type in step.types)
        steps = executed = len(self.steps)
        for body, length in ((inner.size, turns) for inner, turns in self.inner):
            steps, executed = steps + body.steps, executed + length * body.executed
            elements += length * body.elements
        return Size(steps, executed, elements)

    @cached_property
    def most_elements(self) -> int:
        """The most elements that its steps' results have at any one time."""
        sizes: dict[int, int] = {}
        alive = most = 0
        for step, dead in zip(self.steps, self.last_uses):
            if step.name != "broadcast_in_dim":  # That takes no memory.
                sizes.update((s, math.prod(t.shape)) for s, t in zip(step.outputs, step.types))
                alive += sum(sizes[slot] for slot in step.outputs)
            most = max(most, alive)
            alive -= sum(sizes.get(slot, 0) for slot in dead)
        return most

    def only(self, outputs: Sequence[int]) -> "Program":
        """The part of the program that these slots need."""
        needed, steps = set(outputs), []
        for step in reversed(self.steps):
            if needed.intersection(step.outputs):
                needed.update(step.inputs)
                steps.append(step)
        constants = {slot: c for slot, c in self.constants.items() if slot in needed}
        return Program(tuple(reversed(steps)), constants, self.inputs, tuple(outputs))

    def names(self) -> set[str]:
        """The primitives in use, those inside loops included."""
        return {step.name for step in self.steps}.union(*(own.names() for own, _ in self.inner))

    def without(self, is_identity: Callable[[Step], bool]) -> "Program":
        """The program without the chosen steps. Each one's first input stands in for its output."""
        source: dict[int, int] = {}
        steps = []
        for step in self.steps:
            inputs = tuple(source.get(slot, slot) for slot in step.inputs)
            if is_identity(step):
                source[step.outputs[0]] = inputs[0]
            else:
                steps.append(step._replace(inputs=inputs))
        outputs = tuple(source.get(slot, slot) for slot in self.outputs)
        return replace(self, steps=tuple(steps), outputs=outputs)


def _frozen(value: Any) -> Hashable:
    if isinstance(value, Program):
        return value.key
    if isinstance(value, np.ndarray):
        return value.dtype, value.shape, hashlib.sha256(value.tobytes()).digest()
    if isinstance(value, dict | list | tuple):
        return tuple(map(_frozen, value.items() if isinstance(value, dict) else value))
    return value if isinstance(value, Hashable) else object()


def _may_change(value: Any) -> bool:
    """Whether something can write to an array's memory."""
    return isinstance(value, np.ndarray) and (value.flags.writeable or _may_change(value.base))


def flatten(
    *jaxprs: Jaxpr, keep: Callable[[Equation], bool] | None = None, recognise: bool = False
) -> Program:
    """Read a jaxpr, or several that take the same inputs, as one program with all their outputs.

    A call is inlined, which drops its custom derivative rule, unless `keep` says that it stays one
    step. With `recognise`, the functions that `patterns` knows become one step each.
    """
    reader = _JaxprReader(keep, recognise)
    inputs = [reader.fresh() for _ in jax_compat.unpack(jaxprs[0])[0].invars]
    outputs = [slot for jaxpr in jaxprs for slot in reader.inline(jaxpr, inputs)]
    return reader.program(inputs, outputs)


class Builder:
    """A program under construction. Equal constants share a slot, and so do equal steps."""

    def __init__(self) -> None:
        self.steps: list[Step] = []
        self.constants: dict[int, Any] = {}
        self._known: dict[Hashable, tuple[int, ...]] = {}
        self.fresh = itertools.count(1).__next__
        """Call this for a new slot."""

    def constant(self, value: Any, dtype: Any = None) -> int:
        """The slot of a constant."""
        key: Hashable = id(value)  # NumPy cannot hold a random key, whose dtype is "extended".
        if dtype is None or not jax.dtypes.issubdtype(dtype, jax.dtypes.extended):
            # The caller may change an array later. What cannot change is shared, as weights are.
            value = np.array(value, dtype, copy=_may_change(value) or None)
            key = _frozen(value)
        if key not in self._known:
            self._known[key] = (self.fresh(),)
            self.constants[self._known[key][0]] = value
        return self._known[key][0]

    def write(self, step: Step, *inputs: int) -> tuple[int, ...]:
        """Apply a step's primitive and parameters to these slots, and return the results' slots."""
        key: Hashable = (step.primitive, inputs, *step.params.items())
        try:
            outputs = self._known.get(key)
        except TypeError:  # With unhashable parameters, an equal step cannot be looked up.
            key, outputs = object(), None
        if outputs is None:
            self._known[key] = outputs = tuple(self.fresh() for _ in step.types)
            self.steps.append(step._replace(inputs=inputs, outputs=outputs))
        return outputs

    def program(self, inputs: Sequence[int], outputs: Sequence[int]) -> Program:
        """The steps that these outputs need."""
        return Program(tuple(self.steps), self.constants, tuple(inputs), ()).only(outputs)


class _JaxprReader(Builder):
    def __init__(self, keep: Callable[[Equation], bool] | None, recognise: bool) -> None:
        super().__init__()
        self.keep, self.recognise = keep, recognise

    def inline(self, closed: Jaxpr, arguments: Sequence[int]) -> list[int]:
        jaxpr, constants = jax_compat.unpack(closed)
        slots = dict(zip(jaxpr.invars, arguments, strict=True))
        for var, value in zip(jaxpr.constvars, constants, strict=True):
            slots[var] = self.constant(value, var.aval.dtype)

        def read(var: Any) -> int:
            literal: bool = type(var) is Literal
            return self.constant(var.val, var.aval.dtype) if literal else slots[var]

        for eqn in with_names(jaxpr.eqns) if self.recognise else jaxpr.eqns:
            slots.update(zip(eqn.outvars, self.add(eqn, tuple(map(read, eqn.invars)))))
        return list(map(read, jaxpr.outvars))

    def add(self, eqn: Equation, inputs: tuple[int, ...]) -> Sequence[int]:
        name, params = eqn.primitive.name, eqn.params
        is_kept = bool(self.keep and self.keep(eqn))
        if not is_kept and (call := jax_compat.body_of(eqn, inputs)):
            return self.inline(*call)
        nested = partial(flatten, keep=self.keep, recognise=self.recognise)
        if name == "cond":
            params = {"branches": list(map(nested, params["branches"]))}
        if name == "scan":
            loop = {"length": params["length"], "reverse": params["reverse"]}
            params = {"body": nested(params["jaxpr"]), **jax_compat.scan_counts(params), **loop}
        types = tuple(var.aval for var in eqn.outvars)
        return self.write(Step(name, eqn.primitive, params, (), (), types), *inputs)


def bind(step: Step, *values: ArrayLike) -> list[Any]:
    """Apply a step's primitive with JAX."""
    return jax_compat.apply(step.primitive, step.params, *values)
