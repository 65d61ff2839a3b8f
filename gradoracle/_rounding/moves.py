"""Rules for primitives that only rearrange elements. Errors and zeros move with the values."""

from collections.abc import Callable
from typing import Any

from gradoracle._graph.types import Array
from gradoracle._rounding.constants import BRANCH_SIGMAS
from gradoracle._rounding.interpreter import StepContext, rule
from gradoracle._rounding.tracked import Tracked, is_inexact


def move(
    ctx: StepContext, operands: tuple[Tracked, ...], apply: Callable[..., list[Array]]
) -> list[Tracked]:
    """Call `apply`, which rearranges its operands, on their values, errors and zeros alike."""
    xp = ctx.xp
    data = [x for x in operands if is_inexact(x.value)]
    values = apply(*(x.value for x in operands))

    def carry(
        pick: Callable[[Tracked], Array | None], absent: float, dtype: Any = float
    ) -> list[Any]:
        if all(pick(x) is None for x in data):
            return [None] * len(values)

        def filled(x: Tracked) -> Array:
            array = xp.asarray(absent if pick(x) is None else pick(x), dtype)
            return xp.broadcast_to(array, xp.broadcast_shapes(array.shape, x.value.shape))

        return apply(*(filled(x) if is_inexact(x.value) else x.value for x in operands))

    sigmas = carry(lambda x: x.sigma, 0.0)
    shared_errors = carry(lambda x: x.shared_error, 0.0, data[0].value.dtype)
    nonzeros = carry(lambda x: None if x.zero is None else ~x.zero, 1.0)
    dyadic = all(x.dyadic for x in data)
    return [
        Tracked(value, sigma, shared, None if nonzero is None else nonzero == 0, dyadic)
        if is_inexact(value)
        else Tracked(value)
        for value, sigma, shared, nonzero in zip(values, sigmas, shared_errors, nonzeros)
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

    def choose(*cases: Array) -> list[Array]:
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
    beaten = abs(xp.expand_dims(y, axes) - x.value) > 2 * BRANCH_SIGMAS * x.sigma
    return ctx.settled(Tracked(y, xp.max(xp.where(beaten, 0.0, x.sigma), axes, initial=0.0)))
