"""Read an elementwise function, and find the slopes (first partial derivatives) of its steps."""

import itertools
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from gradoracle._derivatives.rules.registry import STABLE
from gradoracle._graph.jax_compat import CUSTOM_CALLS, CUSTOM_VJP, PLAIN_CALLS, callee, unpack
from gradoracle._graph.program import Program, Step, bind, flatten
from gradoracle._graph.types import Array, ArrayLike, Jaxpr, Type
from gradoracle._oracle.taylor.tape import Declined
from gradoracle._rounding import ELEMENTWISE


@dataclass(frozen=True, eq=False)
class Formula:
    """An elementwise program without broadcasts. A call with a custom rule stays one step."""

    program: Program
    operands: tuple[tuple[Type, ...], ...]
    """For each step, the types that its operands were traced in."""

    @classmethod
    def of(cls, jaxpr: Jaxpr) -> "Formula":
        """Read a jaxpr. Raises `Declined` unless it is elementwise."""
        program = flatten(jaxpr, keep=lambda eqn: eqn.primitive.name not in PLAIN_CALLS)
        if not all(isinstance(value, np.ndarray) for value in program.constants.values()):
            raise Declined("it draws random numbers")
        # Note each step's operand types now, since dropping the broadcasts changes them.
        input_types = [var.aval for var in unpack(jaxpr)[0].invars]
        traced = program.constants | dict(zip(program.inputs, input_types))
        given = {}
        for step in program.steps:
            given[step.outputs] = tuple(Type(traced[s].shape, traced[s].dtype) for s in step.inputs)
            traced.update(zip(step.outputs, step.types))
        program = program.without(lambda step: _changes_nothing(step, given[step.outputs]))
        for step in program.steps:
            if step.name not in ELEMENTWISE and step.name not in CUSTOM_CALLS:
                raise Declined(f"it uses {step.name}")
        if any(value.size != 1 for value in program.constants.values()):
            raise Declined("it holds a constant array; pass that as an input")
        scalars = {slot: value.reshape(()) for slot, value in program.constants.items()}
        return cls(
            replace(program, constants=scalars), tuple(given[s.outputs] for s in program.steps)
        )

    @classmethod
    def trace(cls, function: Callable[..., Any], types: Sequence[Type]) -> "Formula":
        """The formula of a jax.numpy function."""
        return cls.of(jax.make_jaxpr(function)(*types))

    @cached_property
    def bodies(self) -> dict[int, "Formula"]:
        """What each step with a custom rule computes, by its position."""
        steps = enumerate(self.program.steps)
        return {k: Formula.of(callee(s.params)) for k, s in steps if s.name in CUSTOM_CALLS}

    @cached_property
    def key(self) -> Hashable:
        """A key that is equal for formulas that compute the same, whatever their shapes."""
        program = self.program
        names: dict[int, Hashable] = {slot: k for k, slot in enumerate(program.inputs)}
        names |= {slot: (c.dtype, c.tobytes()) for slot, c in program.constants.items()}
        lines = []
        for k, step in enumerate(program.steps):
            lines.append((self.key_of(k), *(names[slot] for slot in step.inputs)))
            names |= {slot: (k, place) for place, slot in enumerate(step.outputs)}
        return tuple(lines), tuple(names[slot] for slot in program.outputs)

    def key_of(self, k: int) -> Hashable:
        """A key that is equal for steps that compute the same value."""
        step = self.program.steps[k]
        return self.bodies[k].key if k in self.bodies else (step.primitive, *step.params.items())

    def slopes(self, k: int, active: tuple[bool, ...]) -> "Formula":
        """The slopes of all outputs of step k, for each operand in turn that `active` selects."""
        step = self.program.steps[k]
        if step.name == CUSTOM_VJP:
            raise Declined("it uses a custom_vjp rule, which has no forward mode")

        def partials(*operands: Array) -> list[ArrayLike]:
            found = []
            for j in itertools.compress(itertools.count(), active):

                def along(x: Array, j: int = j) -> list[Array]:
                    return bind(step, *operands[:j], x, *operands[j + 1 :])

                found += jax.jvp(along, (operands[j],), (jnp.ones_like(operands[j]),))[1]
            return [0.0 if slope.dtype == jax.dtypes.float0 else slope for slope in found]

        try:
            return Formula.trace(partials, self.operands[k])
        except NotImplementedError as error:
            raise Declined(f"JAX has no derivative for {step.name}") from error


def _changes_nothing(step: Step, given: tuple[Type, ...]) -> bool:
    """Whether a step can be left out, given that NumPy broadcasts by itself."""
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
    """The keys of the value and of the slopes that identify the stable rule for a / b."""
    formula = Formula.trace(STABLE["div"], [Type((), np.float64)] * 2)
    return formula.key_of(0), formula.slopes(0, active).key
