"""Run a program for its values alone, in NumPy and with 64 bits, so that nothing is compiled."""

from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any

import jax.numpy as jnp
import numpy as np

from gradoracle._graph.evaluate import evaluate
from gradoracle._graph.program import Program, Step, flatten
from gradoracle._graph.types import Array

Observer = Callable[[Step, list[Array]], None]
_flattened = lru_cache(maxsize=32)(flatten)


def interpret(
    program: Program, inputs: Sequence[Array], observe: Observer | None = None
) -> list[Array]:
    """The program's outputs. `observe` is shown every step's results, also inside loops."""
    slots = {slot: _wide(x) for slot, x in program.constants.items()}
    slots.update(zip(program.inputs, inputs, strict=True))
    for step, dead in zip(program.steps, program.last_uses):
        results = _apply(step, [slots[slot] for slot in step.inputs], observe)
        slots.update(zip(step.outputs, results, strict=True))
        if observe:
            observe(step, results)
        for slot in dead:
            del slots[slot]
    return [slots[slot] for slot in program.outputs]


def _wide(x: Any) -> Any:
    if not jnp.issubdtype(x.dtype, jnp.inexact):
        return x
    return x.astype(complex if x.dtype.kind == "c" else float, copy=False)


def _apply(step: Step, operands: list[Array], observe: Observer | None) -> list[Array]:
    params = step.params
    if step.name == "cond":
        return interpret(params["branches"][int(operands[0])], operands[1:], observe)
    if step.name == "scan":
        return _scan(step, operands, observe)
    if step.name == "while":
        test, body = _flattened(params["cond_jaxpr"]), _flattened(params["body_jaxpr"])
        first, second = params["cond_nconsts"], params["cond_nconsts"] + params["body_nconsts"]
        state = operands[second:]
        while np.any(going := interpret(test, [*operands[:first], *state])[0]):
            new = interpret(body, [*operands[first:second], *state], observe)
            # In a batch of loops, each has its own end.
            state = [np.where(np.transpose(going), a.T, b.T).T for a, b in zip(new, state)]
        return state
    if step.name == "convert_element_type":
        x, dtype = np.asarray(operands[0]), _wide(np.zeros((), params["new_dtype"])).dtype
        return [(x if dtype.kind in "bc" else x.real).astype(dtype)]
    if step.name == "reduce_precision":
        return operands
    return list(map(_wide, evaluate(np, step, *operands)))


def _scan(step: Step, operands: list[Array], observe: Observer | None) -> list[Array]:
    consts, carry, length = (step.params[key] for key in ("consts", "carry", "length"))
    state, rows = operands[consts : consts + carry], operands[consts + carry :]
    stacked = [_wide(np.zeros(t.shape, t.dtype)) for t in step.types[carry:]]
    for turn in reversed(range(length)) if step.params["reverse"] else range(length):
        given = [*operands[:consts], *state, *(row[turn] for row in rows)]
        results = interpret(step.params["body"], given, observe)
        state = results[:carry]
        for whole, y in zip(stacked, results[carry:]):
            whole[turn] = y
    return [*state, *stacked]
