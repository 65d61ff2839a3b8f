"""Trace a definition once, and make a `Program` of its derivatives for each kind of case."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache, partial, reduce
from operator import or_
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from gradoracle._core.case import Arrays, Case, Part
from gradoracle._core.formats import has_format, widen
from gradoracle._core.op import Op
from gradoracle._derivatives import iterations, stops
from gradoracle._derivatives.draws import draws_of, with_draws_of
from gradoracle._derivatives.interpolation import with_rounded_positions
from gradoracle._derivatives.nesting import Vector, all_parts, wide_type
from gradoracle._derivatives.rewrite import Rewriter, read
from gradoracle._graph.axes import SUMS
from gradoracle._graph.caches import limit_caches
from gradoracle._graph.interpret import interpret
from gradoracle._graph.program import Program, flatten
from gradoracle._graph.settings import own_settings
from gradoracle._graph.types import Array, Jaxpr, Type
from gradoracle._rounding import ELEMENTWISE

_ENTANGLED_DEPTH = 3
"""Each such step can make a σ that assumes independence wrong by a factor of about √2."""


@dataclass(frozen=True, eq=False)
class Derivatives:
    """One program that computes every array that a case compares, once for each formula.

    It takes the inputs, the cotangents and the tangents. It returns `parts` under the stable rules,
    which give the reference, and then again under each other formula that a kernel may use.
    """

    program: Program
    parts: tuple[Part, ...]
    elementwise: bool
    """Whether it is elementwise, and so runs on arrays of any one shape."""
    entangled: bool = False
    """Whether, in an elementwise program, one rounding error meets itself again and again."""
    output_shapes: tuple[tuple[int, ...], ...] = ()
    cache: dict[Hashable, Any] = field(default_factory=dict)
    """What the oracle has made of the program."""

    def formulas(self, part: Part) -> tuple[int, ...]:
        """The slots that hold a part: under the stable rules, and then under each other formula."""
        return self.program.outputs[self.parts.index(part) :: len(self.parts)]

    @cached_property
    def unrounded(self) -> "Derivatives":
        """The same without casts to 16 bits or fewer, whose error is no doubt about the value."""
        return replace(self, program=_widened(self.program), cache={})


def _widened(value: Any) -> Any:
    """A program, or a step's parameter that may hold some, with its narrow casts made wide."""
    if not isinstance(value, Program):
        return list(map(_widened, value)) if isinstance(value, list) else value
    steps = []
    for step in value.steps:
        params = {key: _widened(entry) for key, entry in step.params.items()}
        dtype = params.get("new_dtype") if step.name == "convert_element_type" else None
        if dtype is not None and has_format(dtype) and dtype.itemsize < 4:
            params["new_dtype"] = np.dtype(np.float64)
        steps.append(step._replace(params=params))
    return replace(value, steps=tuple(steps))


def _narrows(program: Program) -> bool:
    dtypes = (x for step in program.steps for x in step.params.values() if isinstance(x, np.dtype))
    own = any(dtype.name.startswith(("float16", "float8")) for dtype in dtypes)
    return own or any(_narrows(body) for body, _ in program.inner)


def is_exact(array: Array) -> bool:
    """Whether an array holds integers or booleans."""
    return bool(jnp.issubdtype(array.dtype, jnp.integer) or array.dtype == bool)


class Given(NamedTuple):
    """How a JAX candidate is run, which decides the random numbers that it draws."""

    dtypes: tuple[np.dtype, ...]
    x64: bool


class Definition:
    """An operator, traced at fixed shapes and parameters."""

    @own_settings()
    def __init__(
        self, op: Op, types: tuple[Type, ...], params: Mapping[str, Any], given: Given | None = None
    ) -> None:
        limit_caches(object())
        self.op, self.types, self.params, self._candidate = op, types, params, given
        self.random = False
        """Whether it draws random numbers."""
        self.integers = 0
        """How many integer and boolean outputs it has, which `outputs` leaves out."""
        jaxpr = self._trace(op.function)
        self.jaxpr = jaxpr = jaxpr if op._keeps_stops else stops.without_stops(jaxpr)
        self.outputs: list[Type] = [wide_type(t.shape, np.dtype(t.dtype)) for t in jaxpr.out_avals]
        shapes = {t.shape for t in (*types, *self.outputs)}
        self._program = read(jaxpr, forward_only=op._forward_only)
        self.plain = flatten(jaxpr)
        """Its steps without any rule. They are read now, since a kernel may change a constant."""
        self.elementwise = len(shapes) == 1 and self._has_elementwise_steps()
        if op.elementwise and shapes == {()} and not self.elementwise:
            raise ValueError(f"{op.name} is declared elementwise, but uses primitives that are not")
        self.narrows = _narrows(self._program)
        """Whether it casts to a format with a far smaller range than float32's."""
        self._derivatives: dict[Hashable, Derivatives] = {}

    def _trace(self, function: Callable[..., Any]) -> Any:
        # A new closure each time: JAX would otherwise reuse a trace of the same function object.
        def floating_outputs(*inputs: Array) -> Vector:
            leaves = list(map(jnp.asarray, jax.tree.leaves(function(*inputs, **self.params))))
            if function is self.op.function:
                self.integers = sum(map(is_exact, leaves))
            return [y for y in leaves if jnp.issubdtype(y.dtype, jnp.inexact)]

        wide = jax.make_jaxpr(floating_outputs)(*self.types)
        self.random |= (draws := bool(draws_of(wide)))
        if not draws or not self._candidate:
            return wide
        with own_settings(x64=self._candidate.x64):
            dtypes = map(jax.dtypes.canonicalize_dtype, self._candidate.dtypes)
            types = [Type(t.shape, dtype) for t, dtype in zip(self.types, dtypes)]
            try:
                narrow = jax.make_jaxpr(floating_outputs)(*types)
            except TypeError:  # It needs float64, so that is what a candidate draws in too.
                return wide
        return with_draws_of(narrow, wide)

    def _has_elementwise_steps(self) -> bool:
        if _is_elementwise(self.plain):
            return True
        if self._program.names() & SUMS:  # No rule removes a sum, so spare the trace.
            return False
        # Some of JAX's elementwise functions hide loops and bit casts, which our rules replace.
        return _is_elementwise(flatten(jax.make_jaxpr(self.stable_function())(*self.types)))

    @cached_property
    def is_its_slope(self) -> bool:
        """Whether its derivative is meant to be its slope: it declares no stop and no rule."""
        has_rules = not self.op._forward_only and stops.has_users_rules(self.jaxpr)
        return not (has_rules or stops.users_stops(self.jaxpr))

    @cached_property
    def comparisons(self) -> tuple[int, int]:
        """As `iterations.comparisons` counts them."""
        return iterations.comparisons(self._program)

    @property
    def most_elements(self) -> int:
        """The most elements that its forward holds at once."""
        return self._program.most_elements

    def stable_function(self) -> Callable[..., list[Any]]:
        """The operator under the stable rules, as a function for JAX to transform."""
        return Rewriter(self._program)

    def derivatives(self, case: Case) -> Derivatives:
        """The program for a case's order, modes and `wrt`."""
        key = (case.wrt, len(case.cotangents), len(case.tangents), case.conjugate, case.strict)
        # A 16-bit kernel computes positions in float32, so their error is lost in its own.
        half = any(has_format(x.dtype) and x.dtype.itemsize < 4 for x in case.inputs)
        positions = [] if half else self._with_rounded_positions
        if (key, bool(positions)) not in self._derivatives:
            with own_settings():
                self._derivatives[key, bool(positions)] = self._differentiate(case, positions)
        return self._derivatives[key, bool(positions)]

    @cached_property
    def _with_rounded_positions(self) -> list[Callable[..., Any]]:
        return with_rounded_positions(self._program, [t.shape for t in self.types])

    def _differentiate(self, case: Case, others: list[Callable[..., Any]]) -> Derivatives:
        parts, varied = tuple(case.parts()), [self.types[i] for i in case.wrt]
        cotangents = [varied if k else self.outputs for k in range(len(case.cotangents))]

        def traced(formula: Callable[..., Any]) -> Jaxpr:
            function = partial(all_parts, formula, _for_reverse_mode(formula, case), case)
            return jax.make_jaxpr(function)(self.types, cotangents, [varied] * len(case.tangents))

        first = Rewriter(self._program, textbook=not case.strict)
        jaxprs = [traced(first)]
        if first.departures:  # Otherwise that trace is already the stable one.
            jaxprs.insert(0, traced(Rewriter(self._program)))
        if not case.strict:
            given = [Rewriter(read(self._trace(f)), textbook=True) for f in self.op.formulas]
            jaxprs += [*map(traced, given), *map(traced, others)]
        program = flatten(*jaxprs)
        elementwise = self.elementwise and _is_elementwise(program)
        if not elementwise and self.types and self.types[0].shape != case.inputs[0].shape:
            raise ValueError(f"{self.op.name} is declared elementwise, but its derivative is not")
        if elementwise:  # With its scalars left as scalars, the program runs on any shape.
            program = program.without(lambda step: step.name == "broadcast_in_dim")
        entangled = elementwise and _is_entangled(self._program)
        return Derivatives(
            program, parts, elementwise, entangled, tuple(y.shape for y in self.outputs)
        )


def _for_reverse_mode(formula: Callable[..., Any], case: Case) -> Callable[..., Any]:
    if case.order > 1 and isinstance(formula, Rewriter):
        return replace(formula, nested=True)
    return formula


class Forward:
    """A definition's values in NumPy, at a case's inputs or near them. It is read on demand."""

    def __init__(self, op: Op, case: Case, known: Definition | None = None) -> None:
        self.op, self.case, self.known = op, case, known

    @cached_property
    def _program(self) -> Program:
        types = tuple(wide_type(x.shape, x.dtype) for x in self.case.inputs)
        if self.known and self.known.types == types:
            return self.known.plain
        params = self.known.params if self.known else self.case.params
        return flatten(jax.make_jaxpr(partial(self.op.function, **params))(*types))

    @own_settings()
    def run(self, inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
        """The floating outputs."""
        return [np.asarray(y) for y in interpret(self._program, inputs) if not is_exact(y)]

    @own_settings()
    def convergence(self) -> iterations.Convergence:
        """How far an iteration in it has converged."""
        inputs = [widen(np.asarray(x)) for x in self.case.inputs]
        return iterations.convergence(self._program, inputs)


def trace(op: Op, inputs: Arrays, params: Mapping[str, Any]) -> Definition:
    """The definition for these inputs. An `Op` is traced once; a bare function at every call."""
    limit_caches(tuple((x.shape, x.dtype) for x in inputs))
    scalar = op.elementwise and len({x.shape for x in inputs}) == 1
    types = tuple(wide_type(() if scalar else x.shape, x.dtype) for x in inputs)
    if op._pure and all(map(_is_plain, params.values())):
        definition = _cached(op, types, tuple(params.items()), repr(params))
        if not definition.random:
            return definition
    dtypes = tuple(x.dtype for x in inputs)
    x64 = jax.enable_x64.value or any(dtype in (np.float64, np.complex128) for dtype in dtypes)
    return Definition(op, types, params, Given(dtypes, x64))


def _is_plain(value: Any) -> bool:
    if isinstance(value, tuple):
        return all(map(_is_plain, value))
    return value is None or isinstance(value, bool | int | float | complex | str)


@lru_cache(maxsize=256)
def _cached(op: Op, types: tuple[Type, ...], params: tuple[Any, ...], text: str) -> Definition:
    """`text` is only part of the key. It tells 1 from 1.0 and from True, which compare equal."""
    return Definition(op, types, dict(params))


def _is_elementwise(program: Program) -> bool:
    scalars = {slot for slot, value in program.constants.items() if np.ndim(value) == 0}
    if len(scalars) < len(program.constants):
        return False
    for step in program.steps:
        spreads_scalar = step.name == "broadcast_in_dim" and step.inputs[0] in scalars
        if step.name not in ELEMENTWISE and not spreads_scalar:
            return False
        if scalars.issuperset(step.inputs):
            scalars.update(step.outputs)
    return True


def _is_entangled(program: Program) -> bool:
    """Whether several steps in a row each combine operands that share a computed value.

    The errors of such operands are not independent, as those of y and y / 8 in y + y / 8 are not.
    """
    ancestors, depths = dict.fromkeys(program.inputs, 0), dict.fromkeys(program.inputs, 0)
    for number, step in enumerate(program.steps):
        if not (slots := ancestors.keys() & set(step.inputs)):
            continue
        joined = reduce(or_, (ancestors[slot] for slot in slots))
        shared = joined != sum(ancestors[slot] for slot in slots) and step.name != "select_n"
        depth = max(depths[slot] for slot in slots) + shared
        ancestors.update(dict.fromkeys(step.outputs, joined | 1 << number))
        depths.update(dict.fromkeys(step.outputs, depth))
    return max(depths.values()) >= _ENTANGLED_DEPTH
