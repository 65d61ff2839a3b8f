"""Choices that a tie or rounding leaves open. A walk marks them, and a nudged walk takes them."""

from collections.abc import Callable, Hashable
from typing import Any

import numpy as np

from gradoracle.oracle.markers import compute_division, compute_share, compute_side
from gradoracle.oracle.walk.core import Site, rule
from gradoracle.oracle.walk.number import Number, quadrature, scaled

REACH_SIGMAS = 3.0
"""How many σ rounding can move the operand of a branch."""

_LARGEST_COUNTED_TIE = 8


def _reach(site: Site, *sigmas: Any, extra: Any = 0.0) -> Any:
    key = (site.path, site.step.outputs[0])
    if site.walk.noisy:
        sigma = quadrature(site.xp, *sigmas)
        reach = extra if sigma is None else extra + REACH_SIGMAS * sigma
        site.walk.reaches[key] = site.xp.where(site.xp.isnan(reach), 0.0, reach)
    return site.walk.reaches[key]


def _mark(site: Site, key: Hashable, near: Any) -> None:
    branches = site.walk.branches
    branches[key] = branches[key] | near if key in branches else near


def _within(x: Number, gap: Any, reach: Any) -> Any:
    """An exact tie is open only to what is differentiated: a mask of zeros and ones is no kink."""
    return gap <= reach if x.active else (gap <= reach) & (reach > 0)


@rule("eq", "ge", "gt", "le", "lt", "ne", "side", "sign", elementwise=True)
def _compare(site: Site, a: Number, b: Number | None = None) -> Number:
    xp, step, walk = site.xp, site.step, site.walk
    operands = (a,) if b is None else (a, b)
    b = b or Number(np.float64(0))
    signed = step.name in ("side", "sign")
    if a.value.dtype.kind == "c" or a is b:
        y = site.apply(*(x.value for x in operands))
        return (
            site.rounded(y, scaled(1 / abs(a.value), a.sigma)) if step.name == "sign" else Number(y)
        )
    y = compute_side(xp, a.value, b.value) if signed else site.apply(a.value, b.value)
    reach = _reach(site, a.sigma, b.sigma)
    near = _within(a if a.active else b, abs(a.value - b.value), reach)
    if walk.careful and step.name not in ("eq", "ne") and (a.active or b.active):
        near = near | xp.isnan(a.value) | xp.isnan(b.value)  # Kernels send a NaN either way.
    computed = not set(step.inputs) <= set(site.program.inputs)
    if step.name in ("eq", "ne") and a.active and b.active and computed:
        near = near & (a.value != b.value)  # `x == max(x)` holds however a kernel rounds.
    # All comparisons of one pair are taken the same way, whichever operand stands first.
    key = (site.path, frozenset(step.inputs), step.params.get("kink"))
    _mark(site, key, near)
    if walk.nudge:
        sign = walk.nudge.sign(key, np.shape(near)) * (
            1 if step.inputs[0] >= step.inputs[-1] else -1
        )
        if step.name in ("eq", "ne"):
            taken = ((reach > 0) & (sign > 0)) == (step.name == "eq")
        else:
            taken = sign if signed else (sign > 0) == (step.name in ("ge", "gt"))
        y = xp.where(near, taken, y)
    return Number(y, zero=y == 0 if signed and walk.careful else None, dyadic=signed)


@rule("switch", elementwise=True)
def _switch(site: Site, a: Number, b: Number) -> Number:
    return Number(a.value == b.value if site.step.params["equal"] else a.value > b.value)


def _either_side(site: Site, whole: Callable[[Any], Any], x: Any, reach: Any, y: Any) -> Any:
    """`y`, which is `whole(x)`, or its value across a jump; and whether several are in reach."""
    xp, key = site.xp, (site.path, site.step.outputs[0])
    low, high = whole(x - reach), whole(x + reach)
    _mark(site, key, high > low)
    if nudge := site.walk.nudge:
        y = xp.where(high > low, xp.where(nudge.sign(key, np.shape(low)) > 0, high, low), y)
    return y, high - low > 1


def jump(site: Site, x: Number, whole: Callable[[Any], Any]) -> Number:
    """x, rounded to a whole number by `whole`."""
    on_the_jump = abs(x.value) * 2.0**-52 + 1e-300 if x.active else 0.0
    reach = _reach(site, x.sigma, extra=on_the_jump)
    y, several = _either_side(site, whole, x.value, reach, whole(x.value))
    return Number(y, None if x.sigma is None else site.xp.where(several, x.sigma, 0.0))


@rule("ceil", "floor", "round", elementwise=True)
def _round(site: Site, x: Number) -> Number:
    return jump(site, x, site.apply)


@rule("division", "rem", elementwise=True)
def _division(site: Site, a: Number, b: Number) -> list[Number]:
    xp, floor, unit = site.xp, site.step.params.get("floor", False), site.format.unit
    whole, remainder = compute_division(xp, a.value, b.value, floor)
    ratio = a.value / b.value
    errors = (scaled(1 / abs(b.value), a.sigma), scaled(abs(ratio / b.value), b.sigma))
    # A kernel rounds a / b once, or twice if it multiplies by the reciprocal.
    reach = _reach(site, *errors, extra=2 * unit * abs(ratio) + site.format.floor)
    taken, several = _either_side(site, xp.floor if floor else xp.trunc, ratio, reach, whole)
    remainder = xp.where(taken == whole, remainder, remainder + (whole - taken) * b.value)
    quotient = Number(taken)
    if site.walk.noisy:
        quotient.sigma = xp.where(several, quadrature(xp, unit * abs(ratio), *errors), 0.0)
    rest = site.rounded(remainder, a.sigma, scaled(abs(taken), b.sigma))
    return [rest] if site.step.name == "rem" else [quotient, rest]


def _tie_breaker(site: Site, shape: tuple[int, ...]) -> Any:
    """Scores that settle ties: for the first index, for the last, or at random."""
    nudge = site.walk.nudge
    assert nudge
    if nudge.index > 1:
        return nudge.uniform((site.path, site.step.inputs[0], "tie"), shape)
    return np.linspace(0, 1 if nudge.index else -1, int(np.prod(shape))).reshape(shape)


def _contest(site: Site, x: Number, scores: Any, axes: tuple[int, ...]) -> tuple[Any, Any, Any]:
    """The entries that may be the largest, their number, and in a nudged walk the winner."""
    xp, reach = site.xp, _reach(site, x.sigma)
    lowest_top = xp.max(scores - reach, axes, keepdims=True, initial=-np.inf)
    tied = (scores + reach >= lowest_top) & xp.isfinite(scores)
    count = xp.sum(tied, axes, keepdims=True)
    count = count if x.active or x.sigma is not None else xp.minimum(count, 1)
    _mark(site, (site.path, site.step.outputs[0]), count > 1)
    site.walk.tie_sizes.append(xp.max(count, initial=0))
    if not site.walk.nudge:
        return tied, count, None
    luck = np.where(tied, _tie_breaker(site, scores.shape), -np.inf)
    return tied, count, luck == np.max(luck, axes, keepdims=True, initial=-np.inf)


@rule("share")
def _share(site: Site, x: Number) -> Number:
    axes, nudge = site.step.params["axes"], site.walk.nudge
    y = compute_share(site.xp, x.value, axes)
    tied, count, winner = _contest(site, x, x.value, axes)
    if nudge:
        if nudge.index < 2:
            # Samples cannot let each member of a crowd win, so the extremes bound their range.
            winner = np.where(count > nudge.crowd, tied & (nudge.index == 0), winner)
        y = np.where(count > 1, winner, y)
    return Number(y, zero=y == 0 if site.walk.careful else None)


@rule("argmax", "argmin")
def _argmax(site: Site, x: Number) -> Number:
    (axis,), y = site.step.params["axes"], site.apply(x.value)
    _, count, winner = _contest(
        site, x, x.value if site.step.name == "argmax" else -x.value, (axis,)
    )
    if winner is not None:
        y = np.where(count.squeeze(axis) > 1, winner.argmax(axis), y).astype(y.dtype)
    return Number(y)


def _ranking(site: Site, keys: list[Number], sign: float, axis: int, kept: int) -> Any:
    """The indices that sort by `keys`, of which the first `kept` matter."""
    xp, x = site.xp, keys[0]
    scores = sign * x.value if sign < 0 else x.value
    others = [key.value for key in reversed(keys[1:])]
    order = xp.lexsort([*others, scores], axis=axis)
    if x.value.dtype.kind != "f":
        return order
    reach = xp.broadcast_to(_reach(site, x.sigma), scores.shape)
    ranked, slack = (
        xp.moveaxis(xp.take_along_axis(a, order, axis), axis, 0) for a in (scores, reach)
    )
    size = 1
    for apart in range(1, min(len(ranked), _LARGEST_COUNTED_TIE)):
        near = _within(x, ranked[apart:] - ranked[:-apart], slack[apart:] + slack[:-apart])[:kept]
        size = size + xp.any(near)
    _mark(site, (site.path, site.step.outputs[0]), xp.asarray(size > 1))
    site.walk.tie_sizes.append(size)
    if (nudge := site.walk.nudge) and size > 1:
        scores = scores + reach * nudge.uniform((site.path, site.step.inputs[0]), scores.shape)
        order = np.lexsort([-_tie_breaker(site, scores.shape), *others, scores], axis=axis)
    return order


def _taken(xp: Any, x: Number, order: Any, axis: int) -> Number:
    def take(array: Any) -> Any:
        if array is None:
            return None
        return xp.take_along_axis(xp.broadcast_to(array, x.value.shape), order, axis)

    return Number(take(x.value), take(x.sigma), take(x.drift), take(x.zero))


@rule("sort")
def _sort(site: Site, *operands: Number) -> list[Number]:
    axis, keys = site.step.params["dimension"], list(operands[: site.step.params["num_keys"]])
    order = _ranking(site, keys, 1.0, axis, keys[0].value.shape[axis])
    return [_taken(site.xp, x, order, axis) for x in operands]


@rule("top_k")
def _top_k(site: Site, x: Number) -> list[Number]:
    xp, k, axis = site.xp, site.step.params["k"], site.step.params["axis"]
    order = xp.take(_ranking(site, [x], -1.0, axis, k), np.arange(k), axis)
    return [_taken(xp, x, order, axis), Number(order.astype(site.step.types[1].dtype))]
