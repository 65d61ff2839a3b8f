"""A jaxpr as a flat list of steps over numbered slots: calls inlined, twins merged."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.extend.core import JaxprEqn, Literal, Primitive

from gradoracle._graph.patterns import with_names

_CALLS = {"jit", "closed_call", "core_call", "remat", "remat2", "checkpoint"}
_CUSTOM_CALLS = {"custom_jvp_call", "custom_vjp_call"}


class Step(NamedTuple):
    """One primitive applied to some slots."""

    name: str
    primitive: Primitive
    params: dict[str, Any]
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]
    types: tuple[Any, ...]
    """The shape and dtype of each output, as traced."""


@dataclass(frozen=True, eq=False)
class Program:
    """Steps in the order of execution."""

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
        bodies = [step.params["body"] for step in self.steps if step.name == "scan"]
        return {step.name for step in self.steps}.union(*(body.names() for body in bodies))

    def without_broadcasts(self) -> "Program":
        """An elementwise program with its scalars left as scalars, to run on any shape."""
        source: dict[int, int] = {}
        steps = []
        for step in self.steps:
            inputs = tuple(source.get(slot, slot) for slot in step.inputs)
            if step.name == "broadcast_in_dim":
                source[step.outputs[0]] = inputs[0]
            else:
                steps.append(step._replace(inputs=inputs))
        outputs = tuple(source.get(slot, slot) for slot in self.outputs)
        return replace(self, steps=tuple(steps), outputs=outputs)


def callee(params: dict[str, Any]) -> Any:
    """The jaxpr that a call runs."""
    return params["call_jaxpr"] if "call_jaxpr" in params else params["jaxpr"]


def library_name(primitive: Primitive, params: dict[str, Any]) -> str | None:
    """The name of the JAX library function that a call runs. A user's namesake has none."""
    if primitive.name not in _CALLS | _CUSTOM_CALLS:
        return None
    jaxpr = callee(params)
    name, _, path = getattr(jaxpr, "jaxpr", jaxpr).debug_info.func_src_info.partition(" at ")
    return name if "/jax/_src/" in path.replace("\\", "/") else None


def is_custom(primitive: Primitive) -> bool:
    """Whether this is a call that brings its own derivative rule."""
    return primitive.name in _CUSTOM_CALLS


def flatten(jaxpr: Any, keep: Callable[[JaxprEqn], bool] | None = None) -> Program:
    """Flatten a jaxpr. Calls for which `keep` holds stay whole.

    Without `keep` the program is only fit to be run: inlining a custom rule's call changes
    what differentiating it would give.
    """
    builder = _Builder(keep)
    inputs = [builder.fresh() for _ in getattr(jaxpr, "jaxpr", jaxpr).invars]
    outputs = builder.inline(jaxpr, inputs)
    return Program(tuple(builder.steps), builder.constants, tuple(inputs), ()).only(outputs)


class _Builder:
    def __init__(self, keep: Callable[[JaxprEqn], bool] | None) -> None:
        self.keep = keep
        self.steps: list[Step] = []
        self.constants: dict[int, Any] = {}
        self.known: dict[Hashable, tuple[int, ...]] = {}
        self.count = 0

    def fresh(self) -> int:
        self.count += 1
        return self.count

    def constant(self, value: Any, dtype: Any) -> int:
        key: Hashable = id(value)
        if not jax.dtypes.issubdtype(dtype, jax.dtypes.extended):
            value = np.array(value, dtype)  # A copy: the caller's array may change.
            key = (value.dtype, value.shape, value.tobytes())
        if key not in self.known:
            self.known[key] = (self.fresh(),)
            self.constants[self.known[key][0]] = value
        return self.known[key][0]

    def inline(self, closed: Any, arguments: Sequence[int]) -> list[int]:
        jaxpr = getattr(closed, "jaxpr", closed)
        slots = dict(zip(jaxpr.invars, arguments, strict=True))
        for var, value in zip(jaxpr.constvars, getattr(closed, "consts", ()), strict=True):
            slots[var] = self.constant(value, var.aval.dtype)

        def read(var: Any) -> int:
            if type(var) is Literal:
                return self.constant(var.val, var.aval.dtype)  # type: ignore[attr-defined]
            return slots[var]

        for eqn in with_names(jaxpr.eqns) if self.keep else jaxpr.eqns:
            slots.update(zip(eqn.outvars, self.add(eqn, tuple(map(read, eqn.invars)))))
        return list(map(read, jaxpr.outvars))

    def add(self, eqn: JaxprEqn, inputs: tuple[int, ...]) -> Sequence[int]:
        name, params = eqn.primitive.name, eqn.params
        if name in _CALLS | _CUSTOM_CALLS and not (self.keep and self.keep(eqn)):
            return self.inline(callee(params), inputs)
        if name == "cond" and params.get("branches_platforms"):
            return self.inline(params["branches"][-1], inputs[1:])
        if name == "custom_linear_solve" and not self.keep:
            lengths = params["const_lengths"]
            start = lengths.matvec + lengths.vecmat
            arguments = inputs[start : start + lengths.solve] + inputs[sum(lengths) :]
            return self.inline(params["jaxprs"].solve, arguments)
        if name == "cond":
            params = {"branches": [flatten(branch, self.keep) for branch in params["branches"]]}
        if name == "scan":
            params = _scan_params(params, self.keep)
        key: Hashable = (eqn.primitive, inputs, tuple(params.items()))
        try:
            return self.known[key]
        except TypeError:  # Unhashable parameters: the step has no twin that we could find.
            key = object()
        except KeyError:
            pass
        self.known[key] = outputs = tuple(self.fresh() for _ in eqn.outvars)
        types = tuple(var.aval for var in eqn.outvars)
        self.steps.append(Step(name, eqn.primitive, params, inputs, outputs, types))
        return outputs


def _scan_params(params: dict[str, Any], keep: Callable[[JaxprEqn], bool] | None) -> dict[str, Any]:
    if "num_consts" in params:
        consts, carry = params["num_consts"], params["num_carry"]
    else:  # JAX 0.12 describes the arguments by a tree.
        consts, carry, _ = map(len, params["ft_in"].unpack())
    return {
        "body": flatten(params["jaxpr"], keep),
        "consts": consts,
        "carry": carry,
        "length": params["length"],
        "reverse": params["reverse"],
    }


def bind(step: Step, *values: Any) -> list[Any]:
    """Apply a step's primitive with JAX."""
    result = step.primitive.bind(*values, **step.primitive.get_bind_params(step.params))
    return list(result) if step.primitive.multiple_results else [result]
