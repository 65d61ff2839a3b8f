"""Run a traced definition again, with our derivative rules in place of JAX's."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from gradoracle._derivatives import library_calls, loops
from gradoracle._derivatives.rules import roots, softmax
from gradoracle._derivatives.rules.registry import (
    COMPLEX,
    COMPOSED,
    OF_COMPLEX,
    STABLE,
    TEXTBOOK,
    Rule,
)
from gradoracle._graph.jax_compat import (
    CUSTOM_CALLS,
    SOFTMAX_CALLS,
    approximates,
    callee,
    hides_arguments,
    inside_jax,
    is_foreign,
    library_name,
    rule_source,
)
from gradoracle._graph.matching import Node
from gradoracle._graph.program import Program, Step, bind, flatten
from gradoracle._graph.types import Array, Equation, Jaxpr

_WITH_OWN_RULE = {*CUSTOM_CALLS, "custom_linear_solve"}


def read(jaxpr: Jaxpr, *, forward_only: bool = False) -> Program:
    """Flatten a definition. A call stays one step if it has a derivative rule, ours or its own.

    With `forward_only`, the rules that the definition's author wrote are dropped.
    """
    return flatten(jaxpr, keep=_has_library_rule if forward_only else _has_rule, recognise=True)


def _has_library_rule(eqn: Equation) -> bool:
    # Who has called `defjvps` cannot be told, so such a rule stays only if ours replaces it.
    is_jaxs = library_name(eqn.primitive, eqn.params) and inside_jax(rule_source(eqn.params))
    if eqn.primitive.name in CUSTOM_CALLS and not is_jaxs:
        return _has_our_rule(eqn)
    return _has_rule(eqn)


def _has_our_rule(eqn: Equation) -> bool:
    name = library_name(eqn.primitive, eqn.params)
    return any(f"{name}()" in table for table in (STABLE, TEXTBOOK, OF_COMPLEX))


def _has_rule(eqn: Equation) -> bool:
    name = library_name(eqn.primitive, eqn.params)
    if hides_arguments(eqn):
        return False
    if _has_our_rule(eqn):
        return True
    if approximates(eqn.primitive, eqn.params) or is_foreign(eqn.primitive):
        return True
    # JAX's rules for softmax only restate the body's derivative, and would hide its pattern.
    return eqn.primitive.name in _WITH_OWN_RULE and name not in SOFTMAX_CALLS


def _without_reference(step: Step, operands: list[Array]) -> list[Array]:
    """NaN results with NaN derivatives, in place of an approximation that may be far off."""
    total = sum(jnp.sum(x).real for x in operands)
    return [jnp.broadcast_to(jnp.exp(np.nan * total), t.shape).astype(t.dtype) for t in step.types]


def _key(step: Step) -> str:
    """The name under which the tables would hold a step's rule."""
    name = library_name(step.primitive, step.params)
    return f"{name}()" if name else step.name


def _attempt(rule: Rule, step: Step, operands: list[Array]) -> list[Array]:
    """A rule's results, or none if it does not cover these operands."""
    if not jnp.issubdtype(step.types[0].dtype, jnp.inexact):
        return []
    if library_name(step.primitive, step.params):
        constants = operands[: step.params.get("num_consts", 0)]
        if not all(isinstance(x, np.ndarray) for x in constants):
            return []
        tables = tuple(np.asarray(x).tobytes() for x in constants)
        if not library_calls.computes(callee(step.params), rule, tables):
            return []
        result = rule(*operands[len(tables) :])
    else:
        result = rule(*operands, **step.params)
    if result is NotImplemented:
        return []
    results = result if isinstance(result, list | tuple) else [result]
    return [
        jnp.broadcast_to(jnp.asarray(y, t.dtype), t.shape)
        for y, t in zip(results, step.types, strict=True)
    ]


@dataclass(frozen=True, eq=False)
class Rewriter:
    """A program as a function that JAX differentiates by our rules (see `rules.registry`)."""

    program: Program
    textbook: bool = False
    nested: bool = False
    """Whether it is for reverse mode beyond order 1, which rules out forward mode."""
    departures: set[str] = field(default_factory=set)
    """The steps for which it, or a copy of it, has used another rule than the stable one."""

    def __call__(self, *inputs: Array) -> list[Array]:
        return self.run(self.program, inputs)

    def run(self, program: Program, inputs: Sequence[Array]) -> list[Array]:
        """The program's outputs."""
        program = softmax.as_single_steps(program, inputs)
        values = program.constants | dict(zip(program.inputs, inputs))
        nodes = {slot: Node(value=value) for slot, value in values.items()}
        for step in program.steps:
            operands = tuple(nodes[slot] for slot in step.inputs)
            node = Node(_key(step), operands, step.params)
            results = self.apply(step, [x.value for x in operands])
            results[0] = roots.through_zero(node, results[0])
            for slot, result in zip(step.outputs, results, strict=True):
                nodes[slot] = replace(node, value=result)
        return [nodes[slot].value for slot in program.outputs]

    def apply(self, step: Step, operands: list[Array]) -> list[Array]:
        """One step's results."""
        if step.name == "scan":
            return self.scan(operands, **step.params)
        if step.name == "cond":
            # Every branch runs. Those not taken get a zero cotangent, which masks their NaNs.
            branches = [self.run(branch, operands[1:]) for branch in step.params["branches"]]
            return [lax.select_n(operands[0], *cases) for cases in zip(*branches)]
        if step.name == "convert_element_type" and isinstance(operands[0], np.ndarray):
            return [operands[0].astype(step.params["new_dtype"])]
        key, tables = _key(step), [STABLE]
        dtypes = [jnp.result_type(x) for x in operands] + [t.dtype for t in step.types]
        if key not in COMPLEX and any(jnp.issubdtype(t, jnp.complexfloating) for t in dtypes):
            tables = [OF_COMPLEX]
            if self.textbook and key in OF_COMPLEX and not key.endswith("()"):
                tables = []
                self.departures.add(key)
        elif self.textbook:
            is_composed = len(self.program.steps) > 1
            tables = [COMPOSED, TEXTBOOK, STABLE] if is_composed else [TEXTBOOK, STABLE]
        for table in tables:
            if key in table and (results := _attempt(table[key], step, operands)):
                if table is TEXTBOOK or table is COMPOSED:
                    self.departures.add(key)
                return results
        if approximates(step.primitive, step.params):
            return _without_reference(step, operands)
        if library_name(step.primitive, step.params) and step.name not in CUSTOM_CALLS:
            return self.run(read(callee(step.params)), operands)
        return bind(step, *operands)

    def scan(
        self, operands: list[Array], body: Program, consts: int, carry: int, **options: Any
    ) -> list[Array]:
        """A loop, with the rules applied to its body."""

        def advance(fixed: Any, state: list[Array], row: list[Array]) -> Any:
            results = self.run(body, [*fixed, *state, *row])
            return results[:carry], results[carry:]

        start, rows = operands[consts : consts + carry], operands[consts + carry :]
        loop = loops.scan if self.nested else loops.plain_scan
        state, stacked = loop(advance, operands[:consts], start, rows, **options)
        return [*state, *stacked]
