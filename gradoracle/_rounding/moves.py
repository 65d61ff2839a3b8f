"""Primitives that only move elements. Errors and structural zeros move with them."""

from collections.abc import Callable
from typing import Any

from gradoracle._rounding.branches import REACH_SIGMAS
from gradoracle._rounding.interpreter import StepContext, rule
from gradoracle._rounding.tracked import Tracked, is_inexact


def move(
    ctx: StepContext, operands: tuple[Tracked, ...], apply: Callable[..., list[Any]]
) -> list[Tracked]:
    """The results of `apply`, a function that rearranges the floating operands."""
    xp = ctx.xp
    data = [x for x in operands if is_inexact(x.value)]
    values = apply(*(x.value for x in operands))

    def carry(pick: Callable[[Tracked], Any], absent: float, dtype: Any = float) -> list[Any]:
        if all(pick(x) is None for x in data):
            return [None] * len(values)

        def filled(x: Tracked) -> Any:
            array = xp.asarray(absent if pick(x) is None else pick(x), dtype)
            return xp.broadcast_to(array, xp.broadcast_shapes(array.shape, x.value.shape))

        return apply(*(filled(x) if is_inexact(x.value) else x.value for x in operands))

    sigmas = carry(lambda x: x.sigma, 0.0)
    shared_errors = carry(lambda x: x.shared_error, 0.0, data[0].value.dtype)
    lives = carry(lambda x: None if x.zero is None else ~x.zero, 1.0)
    dyadic = all(x.dyadic for x in data)
    return [
        Tracked(value, sigma, shared_error, None if live is None else live == 0, dyadic)
        if is_inexact(value)
        else Tracked(value)
        for value, sigma, shared_error, live in zip(values, sigmas, shared_errors, lives)
    ]


@rule("copy", "select_n", "stop_gradient", elementwise=True)
@rule("concatenate", "pad", "reshape", "rev", "slice", "split", "squeeze", "transpose")
@rule("dynamic_slice", "dynamic_update_slice", "gather", "scatter", "stack", "tile", "unstack")
@rule("device_put", "name", "optimization_barrier", "sharding_constraint")
def _move(ctx: StepContext, *operands: Tracked) -> list[Tracked]:
    return move(ctx, operands, ctx.apply_all)


@rule("broadcast_in_dim")
def _broadcast(ctx: StepContext, x: Tracked) -> Tracked:
    (result,) = move(ctx, (x,), ctx.apply_all)
    if result.value.size > x.value.size:
        result.shared_error = result.sigma
    return result


@rule("cond")
def _cond(ctx: StepContext, index: Tracked, *operands: Tracked) -> list[Tracked]:
    xp, branches = ctx.xp, ctx.step.params["branches"]
    results = [
        ctx.interpreter.run(branch, operands, (ctx.path, ctx.step.outputs[0], k))
        for k, branch in enumerate(branches)
    ]

    def choose(*cases: Any) -> list[Any]:
        return [xp.stack(cases)[index.value]]

    return [
        move(ctx, cases, choose)[0]
        if is_inexact(cases[0].value)
        else Tracked(choose(*(case.value for case in cases))[0])
        for cases in zip(*results)
    ]


@rule("reduce_max", "reduce_min")
def _extreme(ctx: StepContext, x: Tracked) -> Tracked:
    xp, axes, y = ctx.xp, tuple(ctx.step.params["axes"]), ctx.apply(x.value)
    if x.sigma is None:
        return Tracked(y)
    beaten = abs(xp.expand_dims(y, axes) - x.value) > 2 * REACH_SIGMAS * x.sigma
    return ctx.settled(Tracked(y, xp.max(xp.where(beaten, 0.0, x.sigma), axes, initial=0.0)))
