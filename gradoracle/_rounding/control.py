"""Rules for loops and conditionals, which run their bodies with the same interpreter."""

from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache
from typing import Any

import jax
import numpy as np
from jax import lax

from gradoracle._graph.program import Step, flatten
from gradoracle._graph.types import Array, Namespace
from gradoracle._rounding.estimate import estimate
from gradoracle._rounding.interpreter import CONTROL, StepContext
from gradoracle._rounding.tracked import Tracked, is_inexact

_flattened = lru_cache(maxsize=32)(flatten)


def _scan(ctx: StepContext, *operands: Tracked) -> list[Tracked]:
    xp, interpreter, params = ctx.xp, ctx.interpreter, ctx.step.params
    body, consts, carry, length = (params[key] for key in ("body", "consts", "carry", "length"))
    given = list(map(interpreter.sampled, operands))
    fixed, state, rows = given[:consts], given[consts : consts + carry], given[consts + carry :]
    if not length:
        empty = (interpreter.held(xp.zeros(t.shape, t.dtype)) for t in ctx.step.types[carry:])
        return [*state, *map(Tracked, empty)]
    if xp is not np:
        return _compiled_scan(ctx, fixed, state, rows)
    results_at: list[list[Tracked]] = [[] for _ in range(length)]
    for i in reversed(range(length)) if params["reverse"] else range(length):
        path = (ctx.path, ctx.step.outputs[0], i)
        results = interpreter.run(body, [*fixed, *state, *(_row(x, i) for x in rows)], path)
        results = list(map(interpreter.sampled, results))
        state, results_at[i] = results[:carry], results[carry:]
    return [*state, *(_stack(xp, column) for column in zip(*results_at))]


def _row(x: Tracked, i: int | Array) -> Tracked:
    runs = None if x.runs is None else x.runs[:, i]
    zero = None if x.zero is None else x.zero if np.ndim(x.zero) == 0 else x.zero[i]
    return replace(x, value=x.value[i], runs=runs, zero=zero)


def _stack(xp: Namespace, rows: Sequence[Tracked]) -> Tracked:
    noisy = next((x.runs for x in rows if x.runs is not None), None)
    rows = [_uniform(xp, x, noisy, any(x.zero is not None for x in rows)) for x in rows]
    return replace(
        _merged(rows),
        value=xp.stack([x.value for x in rows]),
        runs=None if noisy is None else xp.stack([x.runs for x in rows], 1),
        zero=None if rows[0].zero is None else xp.stack([x.zero for x in rows]),
    )


def _uniform(xp: Namespace, x: Tracked, noisy: Array | None, zeros: bool) -> Tracked:
    """Fill in the runs, as many as `noisy` has, and the mask of zeros, where `x` lacks them."""
    shape, runs, zero = x.value.shape, None, None
    if noisy is not None:
        runs = xp.broadcast_to(x.value if x.runs is None else x.runs, (len(noisy), *shape))
    if zeros:
        zero = xp.broadcast_to(False if x.zero is None else x.zero, shape)
    return replace(x, runs=runs, zero=zero)


def _merged(group: Sequence[Tracked]) -> Tracked:
    """What is known of an array that may be any of a group."""
    return Tracked(
        None,
        dyadic=all(x.dyadic for x in group),
        format=next((x.format for x in group if x.format), None),
        active=any(x.active for x in group),
        derivative=any(x.derivative for x in group),
    )


def _compiled_scan(
    ctx: StepContext, fixed: list[Tracked], start: list[Tracked], rows: list[Tracked]
) -> list[Tracked]:
    """Trace the body once. The state must then have the same form in every iteration."""
    xp, interpreter, params = ctx.xp, ctx.interpreter, ctx.step.params
    key, known = (ctx.path, ctx.step.outputs[0]), _merged([*fixed, *start, *rows])
    noisy = getattr(interpreter, "seeds", None)

    def carried(x: Tracked) -> Tracked:
        floating = is_inexact(x.value)
        x = _uniform(xp, x, noisy if floating else None, floating and interpreter.track_zeros)
        flags = replace(known, dyadic=False) if floating else Tracked(None)
        return replace(flags, value=xp.asarray(x.value), runs=x.runs, zero=x.zero)

    def advance(state: list[Tracked], i: Array) -> tuple[list[Tracked], Any]:
        inner = interpreter.fresh()
        results = inner.run(params["body"], [*fixed, *state, *(_row(x, i) for x in rows)], key)
        results = list(map(inner.sampled, results))
        outputs = [_uniform(xp, y, y.runs, y.zero is not None) for y in results[len(state) :]]
        return list(map(carried, results[: len(state)])), (outputs, inner.openings())

    rows = jax.tree.map(xp.asarray, rows)
    turns = xp.arange(params["length"])
    state, (stacked, counts) = lax.scan(
        advance, list(map(carried, start)), turns, reverse=params["reverse"]
    )
    interpreter.add_openings(key, *(count.sum() for count in counts))
    return [
        *state,
        *(replace(y, runs=None if y.runs is None else y.runs.swapaxes(0, 1)) for y in stacked),
    ]


def _cond(ctx: StepContext, index: Tracked, *operands: Tracked) -> list[Tracked]:
    interpreter, key = ctx.interpreter, (ctx.path, ctx.step.outputs[0])
    if ctx.xp is np and index.runs is None:  # Another branch may raise an error.
        taken = int(index.value)
        return interpreter.run(ctx.step.params["branches"][taken], operands, (key, taken))
    results = [
        interpreter.run(b, operands, (key, k)) for k, b in enumerate(ctx.step.params["branches"])
    ]
    chosen = []
    for slot, type, *cases in zip(ctx.step.outputs, ctx.step.types, *results):
        select = Step("select_n", lax.select_n_p, {}, (), (slot,), (type,))
        chosen += interpreter.step(select, [index, *cases], ctx.program, ctx.path)
    return chosen


def _while(ctx: StepContext, *operands: Tracked) -> list[Tracked]:
    """In NumPy, run a loop one iteration at a time, so that the roundings inside it count."""
    interpreter, params, key = ctx.interpreter, ctx.step.params, (ctx.path, ctx.step.outputs[0])
    test, body = _flattened(params["cond_jaxpr"]), _flattened(params["body_jaxpr"])
    first, second = params["cond_nconsts"], params["cond_nconsts"] + params["body_nconsts"]
    state, count = list(operands[second:]), 0

    def continues() -> Array:
        # A forced branch could keep the loop from ending, so reuse the first run's iteration count.
        if interpreter.branch_choice and key in interpreter.margins:
            return count < interpreter.margins[key]
        aside = replace(interpreter.fresh(), track_error=True, branch_choice=None)
        return aside.run(test, [*operands[:first], *state])[0].value

    while ctx.xp is np and np.ndim(more := continues()) == 0:
        if not more:
            interpreter.margins[key] = count
            return state
        state = interpreter.run(body, [*operands[first:second], *state], (key, count))
        count += 1
    # On a device, or for a batch of loops that each have their own end, the loop is one step.
    whole = [replace(x, sigma=interpreter.sigma_of(x)) for x in operands]
    known = _merged(operands)
    return [
        replace(known, value=y.value, sigma=y.sigma, dyadic=False) for y in estimate(ctx, *whole)
    ]


CONTROL.update({"cond": _cond, "scan": _scan, "while": _while})
