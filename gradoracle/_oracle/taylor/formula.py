"""Elementwise programs with their custom rules kept whole, and the slopes of their steps."""

import itertools
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Literal

from gradoracle._derivatives.rules.registry import STABLE
from gradoracle._graph.program import Program, Step, bind, callee, is_custom
from gradoracle._oracle.taylor.tape import Declined
from gradoracle._rounding import ELEMENTWISE

Type = jax.ShapeDtypeStruct
_CALLS = {"checkpoint", "closed_call", "jit", "remat", "remat2"}


@dataclass(frozen=True, eq=False)
class Formula:
    """A program that treats each element alone, without the steps that only broadcast."""

    program: Program
    operands: tuple[tuple[Type, ...], ...]
    """For each step, the types that its operands were traced in."""

    @classmethod
    def of(cls, jaxpr: Any) -> "Formula":
        """Read a jaxpr, or decline it."""
        reader = _Reader()
        inputs = [next(reader.slots) for _ in getattr(jaxpr, "jaxpr", jaxpr).invars]
        outputs = reader.read(jaxpr, inputs)
        program = Program(tuple(reader.steps), reader.constants, tuple(inputs), ()).only(outputs)
        for step in program.steps:
            if step.name not in ELEMENTWISE and not is_custom(step.primitive):
                raise Declined(f"it uses {step.name}")
        if any(np.ndim(value) for value in program.constants.values()):
            raise Declined("it holds a constant array; pass that as an input")
        return cls(program, tuple(reader.operands[step.outputs] for step in program.steps))

    @classmethod
    def trace(cls, function: Callable[..., Any], types: Sequence[Type]) -> "Formula":
        """The formula of a jax.numpy function."""
        return cls.of(jax.make_jaxpr(function)(*types))

    @cached_property
    def bodies(self) -> dict[int, "Formula"]:
        """What each step with a custom rule computes, by its position."""
        steps = enumerate(self.program.steps)
        return {k: Formula.of(callee(s.params)) for k, s in steps if is_custom(s.primitive)}

    @cached_property
    def key(self) -> Hashable:
        """Equal for formulas that compute the same, whatever shapes they were traced in."""
        program = self.program
        names: dict[int, Hashable] = {slot: k for k, slot in enumerate(program.inputs)}
        names |= {slot: (c.dtype, c.tobytes()) for slot, c in program.constants.items()}
        lines = []
        for k, step in enumerate(program.steps):
            lines.append((self.key_of(k), *(names[slot] for slot in step.inputs)))
            names |= {slot: (k, place) for place, slot in enumerate(step.outputs)}
        return tuple(lines), tuple(names[slot] for slot in program.outputs)

    def key_of(self, k: int) -> Hashable:
        """Equal for steps that compute the same value."""
        step = self.program.steps[k]
        return self.bodies[k].key if k in self.bodies else (step.primitive, *step.params.items())

    def slopes(self, k: int, active: tuple[bool, ...]) -> "Formula":
        """A step's partial derivatives: of all its outputs, for each active operand in turn."""
        step = self.program.steps[k]
        if step.name == "custom_vjp_call":
            raise Declined("it uses a custom_vjp rule, which has no forward mode")

        def partials(*operands: Any) -> list[Any]:
            found = []
            for j in itertools.compress(itertools.count(), active):

                def along(x: Any, j: int = j) -> list[Any]:
                    return bind(step, *operands[:j], x, *operands[j + 1 :])

                found += jax.jvp(along, (operands[j],), (jnp.ones_like(operands[j]),))[1]
            return [0.0 if slope.dtype == jax.dtypes.float0 else slope for slope in found]

        try:
            return Formula.trace(partials, self.operands[k])
        except NotImplementedError as error:
            raise Declined(f"JAX has no derivative for {step.name}") from error


class _Reader:
    """Unlike `program.flatten`, this keeps custom rules whole without looking for more to name."""

    def __init__(self) -> None:
        self.slots = itertools.count()
        self.steps: list[Step] = []
        self.constants: dict[int, Any] = {}
        self.operands: dict[tuple[int, ...], tuple[Type, ...]] = {}

    def constant(self, value: Any, dtype: Any) -> int:
        if jax.dtypes.issubdtype(dtype, jax.dtypes.extended):
            raise Declined("it draws random numbers")
        slot, value = next(self.slots), np.asarray(value, dtype)
        self.constants[slot] = value.reshape(()) if value.size == 1 else value
        return slot

    def read(self, closed: Any, arguments: Sequence[int]) -> list[int]:
        jaxpr = getattr(closed, "jaxpr", closed)
        slots = dict(zip(jaxpr.invars, arguments, strict=True))
        for var, value in zip(jaxpr.constvars, getattr(closed, "consts", ()), strict=True):
            slots[var] = self.constant(value, var.aval.dtype)

        def slot(var: Any) -> int:
            literal: bool = type(var) is Literal
            return self.constant(var.val, var.aval.dtype) if literal else slots[var]

        for eqn in jaxpr.eqns:
            inputs, types = tuple(map(slot, eqn.invars)), tuple(v.aval for v in eqn.outvars)
            outputs: Sequence[int] = tuple(next(self.slots) for _ in types)
            step = Step(eqn.primitive.name, eqn.primitive, eqn.params, inputs, (*outputs,), types)
            given = tuple(Type(var.aval.shape, var.aval.dtype) for var in eqn.invars)
            if step.name in _CALLS:
                outputs = self.read(callee(step.params), inputs)
            elif _changes_nothing(step, given):
                outputs = inputs
            else:
                self.steps.append(step)
                self.operands[step.outputs] = given
            slots.update(zip(eqn.outvars, outputs))
        return list(map(slot, jaxpr.outvars))


def _changes_nothing(step: Step, given: tuple[Type, ...]) -> bool:
    """Whether NumPy's own broadcasting stands in for a step."""
    if step.name == "convert_element_type":
        return given[0].dtype == step.types[0].dtype
    if step.name not in ("broadcast_in_dim", "reshape") or step.params.get("dimensions"):
        return step.name == "copy"
    before, after = given[0].shape, step.types[0].shape
    added = len(after) - len(before)
    if step.name == "reshape":
        return (1,) * added + before == (1,) * -added + after
    axes = step.params["broadcast_dimensions"]
    return all(size == 1 or axis == k + added for k, (size, axis) in enumerate(zip(before, axes)))


@cache
def quotient_key(active: tuple[bool, ...]) -> Hashable:
    """The value and the slopes by which the stable rule for a / b is known."""
    formula = Formula.trace(STABLE["div"], [Type((), np.float64)] * 2)
    return formula.key_of(0), formula.slopes(0, active).key
