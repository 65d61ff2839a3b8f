"""Run a traced definition again, with our derivative rules in place of JAX's."""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import JaxprEqn

from gradoracle._derivatives import library_calls
from gradoracle._derivatives.rules import softmax
from gradoracle._derivatives.rules.registry import COMPLEX, COMPOSED, STABLE, TEXTBOOK, Rule
from gradoracle._graph.program import Program, Step, bind, callee, flatten, is_custom, library_name

# Custom rules of JAX's own that only restate the body's derivative, and hide it from `match`.
_TRANSPARENT = {"_logsumexp_impl", "_softmax"}


def read(jaxpr: Any) -> Program:
    """Flatten a definition, keeping whole the calls that have a rule, ours or their own."""
    return flatten(jaxpr, _keeps)


def _keeps(eqn: JaxprEqn) -> bool:
    name = library_name(eqn.primitive, eqn.params)
    if f"{name}()" in STABLE or f"{name}()" in TEXTBOOK:
        return True
    return is_custom(eqn.primitive) and name not in _TRANSPARENT


class Rewriter:
    """Applies the stable rules, or the textbook's where it has one."""

    def __init__(self, program: Program, *, textbook: bool = False, unroll: bool = True) -> None:
        """Loops must be unrolled beyond order 1: linearising a scan discards custom rules."""
        self.program, self.textbook, self.unroll = program, textbook, unroll
        self.tables = [STABLE]
        if textbook:
            self.tables = [COMPOSED] * (len(program.steps) > 1) + [TEXTBOOK, STABLE]
        self.differs = False
        """Whether a textbook rule has been used."""

    def __call__(self, *inputs: Any) -> list[Any]:
        return self.run(self.program, inputs)

    def run(self, program: Program, inputs: Sequence[Any]) -> list[Any]:
        """The program's outputs."""
        values = {**program.constants, **dict(zip(program.inputs, inputs, strict=True))}
        shapes = {slot: jnp.shape(value) for slot, value in values.items()}
        producers: dict[int, Step] = {}
        for step in program.steps:
            if found := softmax.match(step, producers, shapes):
                result = softmax.replace(found, values.__getitem__, self.textbook)
                results = [result.reshape(step.types[0].shape)]
                self.differs |= self.textbook
            else:
                results = self.apply(step, [values[slot] for slot in step.inputs])
            for slot, result in zip(step.outputs, results, strict=True):
                values[slot], shapes[slot], producers[slot] = result, jnp.shape(result), step
        return [values[slot] for slot in program.outputs]

    def apply(self, step: Step, operands: list[Any]) -> list[Any]:
        """One step's results."""
        if step.name == "scan":
            return self.scan(operands, **step.params)
        if step.name == "cond":
            # Every branch runs, and structural zeros keep the ones not taken out of the result.
            results = [self.run(branch, operands[1:]) for branch in step.params["branches"]]
            return [lax.select_n(operands[0], *cases) for cases in zip(*results)]
        if step.name == "convert_element_type" and isinstance(operands[0], np.ndarray):
            return [operands[0].astype(step.params["new_dtype"])]
        name = library_name(step.primitive, step.params)
        for table in self.tables:
            rule = table.get(f"{name}()" if name else step.name)
            if rule and (results := self.attempt(rule, step, name, operands)):
                self.differs |= table is not STABLE
                return results
        if name and not is_custom(step.primitive):
            return self.run(read(callee(step.params)), operands)
        return bind(step, *operands)

    def attempt(self, rule: Rule, step: Step, name: str | None, operands: list[Any]) -> list[Any]:
        """A rule's results, or none if it does not cover these operands."""
        key = f"{name}()" if name else step.name
        dtypes = [jnp.result_type(x) for x in operands] + [t.dtype for t in step.types]
        if not jnp.issubdtype(step.types[0].dtype, jnp.inexact):
            return []
        if key not in COMPLEX and any(dtype.kind == "c" for dtype in dtypes):
            return []
        if name and not library_calls.computes(callee(step.params), rule):
            return []
        result = rule(*operands) if name else rule(*operands, **step.params)
        if result is NotImplemented:
            return []
        results = result if isinstance(result, list | tuple) else [result]
        return [
            jnp.broadcast_to(jnp.asarray(y, t.dtype), t.shape)
            for y, t in zip(results, step.types, strict=True)
        ]

    def scan(
        self, operands: list[Any], body: Program, consts: int, carry: int, **options: Any
    ) -> list[Any]:
        """A loop, with the rules applied to its body."""

        def advance(state: list[Any], row: list[Any]) -> tuple[list[Any], list[Any]]:
            results = self.run(body, [*operands[:consts], *state, *row])
            return results[:carry], results[carry:]

        start, rows = operands[consts : consts + carry], operands[consts + carry :]
        if not self.unroll or not options["length"]:
            state, stacked = lax.scan(advance, start, rows, **options)
            return [*state, *stacked]
        state, turns, direction = start, [], -1 if options["reverse"] else 1
        for turn in range(options["length"])[::direction]:
            state, outputs = advance(state, [row[turn] for row in rows])
            turns.append(outputs)
        return [*state, *(jnp.stack(column[::direction]) for column in zip(*turns))]
