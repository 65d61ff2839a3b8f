"""Primitives that only move elements. Errors and structural zeros move with them."""

from collections.abc import Callable
from typing import Any

from gradoracle.oracle.walk.branches import REACH_SIGMAS
from gradoracle.oracle.walk.core import Site, rule
from gradoracle.oracle.walk.number import Number, is_inexact


def move(site: Site, operands: tuple[Number, ...], apply: Callable[..., list[Any]]) -> list[Number]:
    """The results of `apply`, a function that rearranges the floating operands."""
    xp = site.xp
    data = [x for x in operands if is_inexact(x.value)]
    values = apply(*(x.value for x in operands))

    def carry(pick: Callable[[Number], Any], absent: float, dtype: Any = float) -> list[Any]:
        if all(pick(x) is None for x in data):
            return [None] * len(values)

        def filled(x: Number) -> Any:
            array = xp.asarray(absent if pick(x) is None else pick(x), dtype)
            return xp.broadcast_to(array, xp.broadcast_shapes(array.shape, x.value.shape))

        return apply(*(filled(x) if is_inexact(x.value) else x.value for x in operands))

    sigmas = carry(lambda x: x.sigma, 0.0)
    drifts = carry(lambda x: x.drift, 0.0, data[0].value.dtype)
    lives = carry(lambda x: None if x.zero is None else ~x.zero, 1.0)
    dyadic = all(x.dyadic for x in data)
    return [
        Number(value, sigma, drift, None if live is None else live == 0, dyadic)
        if is_inexact(value)
        else Number(value)
        for value, sigma, drift, live in zip(values, sigmas, drifts, lives)
    ]


@rule("copy", "select_n", "stop_gradient", elementwise=True)
@rule("concatenate", "pad", "reshape", "rev", "slice", "split", "squeeze", "transpose")
@rule("dynamic_slice", "dynamic_update_slice", "gather", "scatter", "stack", "tile", "unstack")
@rule("device_put", "name", "optimization_barrier", "sharding_constraint")
def _move(site: Site, *operands: Number) -> list[Number]:
    return move(site, operands, site.apply_all)


@rule("broadcast_in_dim")
def _broadcast(site: Site, x: Number) -> Number:
    (result,) = move(site, (x,), site.apply_all)
    if result.value.size > x.value.size:
        result.drift = result.sigma
    return result


@rule("cond")
def _cond(site: Site, index: Number, *operands: Number) -> list[Number]:
    xp, branches = site.xp, site.step.params["branches"]
    results = [
        site.walk.run(branch, operands, (site.path, site.step.outputs[0], k))
        for k, branch in enumerate(branches)
    ]

    def choose(*cases: Any) -> list[Any]:
        return [xp.stack(cases)[index.value]]

    return [
        move(site, cases, choose)[0]
        if is_inexact(cases[0].value)
        else Number(choose(*(case.value for case in cases))[0])
        for cases in zip(*results)
    ]


@rule("reduce_max", "reduce_min")
def _extreme(site: Site, x: Number) -> Number:
    xp, axes, y = site.xp, tuple(site.step.params["axes"]), site.apply(x.value)
    if x.sigma is None:
        return Number(y)
    beaten = abs(xp.expand_dims(y, axes) - x.value) > 2 * REACH_SIGMAS * x.sigma
    return site.settled(Number(y, xp.max(xp.where(beaten, 0.0, x.sigma), axes, initial=0.0)))
