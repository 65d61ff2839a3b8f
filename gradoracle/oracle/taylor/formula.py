"""Elementwise programs with their custom rules kept whole, and the slopes of their steps."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from gradoracle.oracle.program import Program, Step, bind, callee, flatten, is_custom
from gradoracle.oracle.rules.registry import STABLE
from gradoracle.oracle.taylor.tape import Declined
from gradoracle.oracle.walk import ELEMENTWISE

Type = jax.ShapeDtypeStruct


@dataclass(frozen=True, eq=False)
class Formula:
    """A program that treats each element alone, without the steps that only broadcast."""

    program: Program
    operands: tuple[tuple[Type, ...], ...]
    """For each step, the types that its operands were traced in."""

    @classmethod
    def of(cls, jaxpr: Any) -> "Formula":
        """Read a jaxpr, or decline it."""
        program = flatten(jaxpr, lambda eqn: is_custom(eqn.primitive))
        if any(np.size(value) != 1 for value in program.constants.values()):
            raise Declined("it holds a constant array; pass that as an input")
        variables = getattr(jaxpr, "jaxpr", jaxpr).invars
        types = program.constants | {s: v.aval for s, v in zip(program.inputs, variables)}
        source: dict[int, int] = {}
        steps, operands = [], []
        for step in program.steps:
            types.update(zip(step.outputs, step.types))
            given = tuple(Type(types[slot].shape, types[slot].dtype) for slot in step.inputs)
            inputs = tuple(source.get(slot, slot) for slot in step.inputs)
            if _changes_nothing(step, given):
                source[step.outputs[0]] = inputs[0]
            elif step.name in ELEMENTWISE or is_custom(step.primitive):
                steps.append(step._replace(inputs=inputs))
                operands.append(given)
            else:
                raise Declined(f"it uses {step.name}")
        program = replace(
            program,
            steps=tuple(steps),
            constants={slot: np.reshape(value, ()) for slot, value in program.constants.items()},
            outputs=tuple(source.get(slot, slot) for slot in program.outputs),
        )
        return cls(program, tuple(operands))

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
            for j in np.flatnonzero(active):

                def along(x: Any, j: int = j) -> list[Any]:
                    return bind(step, *operands[:j], x, *operands[j + 1 :])

                found += jax.jvp(along, (operands[j],), (jnp.ones_like(operands[j]),))[1]
            return [0.0 if slope.dtype == jax.dtypes.float0 else slope for slope in found]

        try:
            return Formula.trace(partials, self.operands[k])
        except NotImplementedError as error:
            raise Declined(f"JAX has no derivative for {step.name}") from error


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
