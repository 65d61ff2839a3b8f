"""Rules for primitives that only rearrange elements. Errors and zeros move with the values."""

from collections.abc import Callable
from typing import Any

from gradoracle._graph.types import Array
from gradoracle._rounding.interpreter import StepContext, rule
from gradoracle._rounding.tracked import Tracked, is_inexact


@rule("copy", "select_n", "stop_gradient", elementwise=True)
@rule("broadcast_in_dim", "concatenate", "pad", "reshape", "rev", "slice", "split", "squeeze")
@rule("dynamic_slice", "dynamic_update_slice", "gather", "scatter", "stack", "tile", "unstack")
@rule("device_put", "name", "optimization_barrier", "sharding_constraint", "transpose")
def _move(ctx: StepContext, *operands: Tracked) -> list[Tracked]:
    xp, data = ctx.xp, [x for x in operands if is_inexact(x.value)]
    values = ctx.apply_all(*(x.value for x in operands))

    def carry(pick: Callable[[Tracked], Array | None], absent: float) -> list[Any]:
        if all(pick(x) is None for x in data):
            return [None] * len(values)

        def filled(x: Tracked) -> Array:
            array = xp.asarray(absent if pick(x) is None else pick(x), ctx.interpreter.dtype)
            return xp.broadcast_to(array, xp.broadcast_shapes(array.shape, x.value.shape))

        return ctx.apply_all(*(filled(x) if is_inexact(x.value) else x.value for x in operands))

    sigmas = carry(lambda x: x.sigma, 0.0)
    nonzeros = carry(lambda x: None if x.zero is None else ~x.zero, 1.0)
    dyadic = all(x.dyadic for x in data)
    return [
        Tracked(value, sigma, None, None if nonzero is None else nonzero == 0, dyadic)
        if is_inexact(value)
        else Tracked(value)
        for value, sigma, nonzero in zip(values, sigmas, nonzeros)
    ]


@rule("reduce_max", "reduce_min")
def _extreme(ctx: StepContext, x: Tracked) -> Tracked:
    return Tracked(ctx.apply(x.value))
