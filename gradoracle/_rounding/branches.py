"""Choices that a tie or rounding leaves open. A walk marks them, and a nudged walk takes them."""

from collections.abc import Callable, Hashable
from typing import Any

import numpy as np

from gradoracle._graph.primitives import compute_division, compute_share, compute_side
from gradoracle._rounding.interpreter import StepContext, rule
from gradoracle._rounding.tracked import Tracked, quadrature, scaled

REACH_SIGMAS = 3.0
"""How many σ rounding can move the operand of a branch."""

_LARGEST_COUNTED_TIE = 8


def _reach(ctx: StepContext, *sigmas: Any, extra: Any = 0.0) -> Any:
    key = (ctx.path, ctx.step.outputs[0])
    if ctx.track_error:
        sigma = quadrature(ctx.xp, *sigmas)
        reach = extra if sigma is None else extra + REACH_SIGMAS * sigma
        ctx.interpreter.reaches[key] = ctx.xp.where(ctx.xp.isnan(reach), 0.0, reach)
    return ctx.interpreter.reaches[key]


def _mark(ctx: StepContext, key: Hashable, near: Any) -> None:
    branches = ctx.interpreter.branches
    branches[key] = branches[key] | near if key in branches else near


def _within(x: Tracked, gap: Any, reach: Any) -> Any:
    """An exact tie is open only to what is differentiated: a mask of zeros and ones is no kink."""
    return gap <= reach if x.active else (gap <= reach) & (reach > 0)


@rule("eq", "ge", "gt", "le", "lt", "ne", "side", "sign", elementwise=True)
def _compare(ctx: StepContext, a: Tracked, b: Tracked | None = None) -> Tracked:
    xp, step, interpreter = ctx.xp, ctx.step, ctx.interpreter
    operands = (a,) if b is None else (a, b)
    b = b or Tracked(np.float64(0))
    signed = step.name in ("side", "sign")
    if a.value.dtype.kind == "c" or a is b:
        y = ctx.apply(*(x.value for x in operands))
        return (
            ctx.rounded(y, scaled(1 / abs(a.value), a.sigma)) if step.name == "sign" else Tracked(y)
        )
    y = compute_side(xp, a.value, b.value) if signed else ctx.apply(a.value, b.value)
    reach = _reach(ctx, a.sigma, b.sigma)
    near = _within(a if a.active else b, abs(a.value - b.value), reach)
    if interpreter.track_zeros and step.name not in ("eq", "ne") and (a.active or b.active):
        near = near | xp.isnan(a.value) | xp.isnan(b.value)  # Kernels send a NaN either way.
    computed = not set(step.inputs) <= set(ctx.program.inputs)
    if step.name in ("eq", "ne") and a.active and b.active and computed:
        near = near & (a.value != b.value)  # `x == max(x)` holds however a kernel rounds.
    # All comparisons of one pair are taken the same way, whichever operand stands first.
    key = (ctx.path, frozenset(step.inputs), step.params.get("kink"))
    _mark(ctx, key, near)
    if interpreter.branch_choice:
        sign = interpreter.branch_choice.sign(key, np.shape(near)) * (
            1 if step.inputs[0] >= step.inputs[-1] else -1
        )
        if step.name in ("eq", "ne"):
            taken = ((reach > 0) & (sign > 0)) == (step.name == "eq")
        else:
            taken = sign if signed else (sign > 0) == (step.name in ("ge", "gt"))
        y = xp.where(near, taken, y)
    return Tracked(y, zero=y == 0 if signed and interpreter.track_zeros else None, dyadic=signed)


@rule("switch", elementwise=True)
def _switch(ctx: StepContext, a: Tracked, b: Tracked) -> Tracked:
    return Tracked(a.value == b.value if ctx.step.params["equal"] else a.value > b.value)


def _either_side(ctx: StepContext, whole: Callable[[Any], Any], x: Any, reach: Any, y: Any) -> Any:
    """`y`, which is `whole(x)`, or its value across a jump; and whether several are in reach."""
    xp, key = ctx.xp, (ctx.path, ctx.step.outputs[0])
    low, high = whole(x - reach), whole(x + reach)
    _mark(ctx, key, high > low)
    if branch_choice := ctx.branch_choice:
        y = xp.where(high > low, xp.where(branch_choice.sign(key, np.shape(low)) > 0, high, low), y)
    return y, high - low > 1


def jump(ctx: StepContext, x: Tracked, whole: Callable[[Any], Any]) -> Tracked:
    """x, rounded to a whole number by `whole`."""
    on_the_jump = abs(x.value) * 2.0**-52 + 1e-300 if x.active else 0.0
    reach = _reach(ctx, x.sigma, extra=on_the_jump)
    y, several = _either_side(ctx, whole, x.value, reach, whole(x.value))
    return Tracked(y, None if x.sigma is None else ctx.xp.where(several, x.sigma, 0.0))


@rule("ceil", "floor", "round", elementwise=True)
def _round(ctx: StepContext, x: Tracked) -> Tracked:
    return jump(ctx, x, ctx.apply)


@rule("division", "rem", elementwise=True)
def _division(ctx: StepContext, a: Tracked, b: Tracked) -> list[Tracked]:
    xp, floor, unit = ctx.xp, ctx.step.params.get("floor", False), ctx.format.unit
    whole, remainder = compute_division(xp, a.value, b.value, floor)
    ratio = a.value / b.value
    errors = (scaled(1 / abs(b.value), a.sigma), scaled(abs(ratio / b.value), b.sigma))
    # A kernel rounds a / b once, or twice if it multiplies by the reciprocal.
    reach = _reach(ctx, *errors, extra=2 * unit * abs(ratio) + ctx.format.floor)
    taken, several = _either_side(ctx, xp.floor if floor else xp.trunc, ratio, reach, whole)
    remainder = xp.where(taken == whole, remainder, remainder + (whole - taken) * b.value)
    quotient = Tracked(taken)
    if ctx.track_error:
        quotient.sigma = xp.where(several, quadrature(xp, unit * abs(ratio), *errors), 0.0)
    rest = ctx.rounded(remainder, a.sigma, scaled(abs(taken), b.sigma))
    return [rest] if ctx.step.name == "rem" else [quotient, rest]


def _tie_breaker(ctx: StepContext, shape: tuple[int, ...]) -> Any:
    """Scores that settle ties: for the first index, for the last, or at random."""
    branch_choice = ctx.branch_choice
    assert branch_choice
    if branch_choice.index > 1:
        return branch_choice.uniform((ctx.path, ctx.step.inputs[0], "tie"), shape)
    return np.linspace(0, 1 if branch_choice.index else -1, int(np.prod(shape))).reshape(shape)


def _contest(
    ctx: StepContext, x: Tracked, scores: Any, axes: tuple[int, ...]
) -> tuple[Any, Any, Any]:
    """The entries that may be the largest, their number, and in a nudged walk the winner."""
    xp, reach = ctx.xp, _reach(ctx, x.sigma)
    lowest_top = xp.max(scores - reach, axes, keepdims=True, initial=-np.inf)
    tied = (scores + reach >= lowest_top) & xp.isfinite(scores)
    count = xp.sum(tied, axes, keepdims=True)
    count = count if x.active or x.sigma is not None else xp.minimum(count, 1)
    _mark(ctx, (ctx.path, ctx.step.outputs[0]), count > 1)
    ctx.interpreter.tie_sizes.append(xp.max(count, initial=0))
    if not ctx.branch_choice:
        return tied, count, None
    luck = np.where(tied, _tie_breaker(ctx, scores.shape), -np.inf)
    return tied, count, luck == np.max(luck, axes, keepdims=True, initial=-np.inf)


@rule("share")
def _share(ctx: StepContext, x: Tracked) -> Tracked:
    axes, branch_choice = ctx.step.params["axes"], ctx.branch_choice
    y = compute_share(ctx.xp, x.value, axes)
    tied, count, winner = _contest(ctx, x, x.value, axes)
    if branch_choice:
        if branch_choice.index < 2:
            # Samples cannot let each member of a crowd win, so the extremes bound their range.
            winner = np.where(
                count > branch_choice.crowd, tied & (branch_choice.index == 0), winner
            )
        y = np.where(count > 1, winner, y)
    return Tracked(y, zero=y == 0 if ctx.track_zeros else None)


@rule("argmax", "argmin")
def _argmax(ctx: StepContext, x: Tracked) -> Tracked:
    (axis,), y = ctx.step.params["axes"], ctx.apply(x.value)
    _, count, winner = _contest(ctx, x, x.value if ctx.step.name == "argmax" else -x.value, (axis,))
    if winner is not None:
        y = np.where(count.squeeze(axis) > 1, winner.argmax(axis), y).astype(y.dtype)
    return Tracked(y)


def _ranking(ctx: StepContext, keys: list[Tracked], sign: float, axis: int, kept: int) -> Any:
    """The indices that sort by `keys`, of which the first `kept` matter."""
    xp, x = ctx.xp, keys[0]
    scores = sign * x.value if sign < 0 else x.value
    others = [key.value for key in reversed(keys[1:])]
    order = xp.lexsort([*others, scores], axis=axis)
    if x.value.dtype.kind != "f":
        return order
    reach = xp.broadcast_to(_reach(ctx, x.sigma), scores.shape)
    ranked, slack = (
        xp.moveaxis(xp.take_along_axis(a, order, axis), axis, 0) for a in (scores, reach)
    )
    size = 1
    for apart in range(1, min(len(ranked), _LARGEST_COUNTED_TIE)):
        near = _within(x, ranked[apart:] - ranked[:-apart], slack[apart:] + slack[:-apart])[:kept]
        size = size + xp.any(near)
    _mark(ctx, (ctx.path, ctx.step.outputs[0]), xp.asarray(size > 1))
    ctx.interpreter.tie_sizes.append(size)
    if (branch_choice := ctx.branch_choice) and size > 1:
        scores = scores + reach * branch_choice.uniform(
            (ctx.path, ctx.step.inputs[0]), scores.shape
        )
        order = np.lexsort([-_tie_breaker(ctx, scores.shape), *others, scores], axis=axis)
    return order


def _taken(xp: Any, x: Tracked, order: Any, axis: int) -> Tracked:
    def take(array: Any) -> Any:
        if array is None:
            return None
        return xp.take_along_axis(xp.broadcast_to(array, x.value.shape), order, axis)

    return Tracked(take(x.value), take(x.sigma), take(x.shared_error), take(x.zero))


@rule("sort")
def _sort(ctx: StepContext, *operands: Tracked) -> list[Tracked]:
    axis, keys = ctx.step.params["dimension"], list(operands[: ctx.step.params["num_keys"]])
    order = _ranking(ctx, keys, 1.0, axis, keys[0].value.shape[axis])
    return [_taken(ctx.xp, x, order, axis) for x in operands]


@rule("top_k")
def _top_k(ctx: StepContext, x: Tracked) -> list[Tracked]:
    xp, k, axis = ctx.xp, ctx.step.params["k"], ctx.step.params["axis"]
    order = xp.take(_ranking(ctx, [x], -1.0, axis, k), np.arange(k), axis)
    return [_taken(xp, x, order, axis), Tracked(order.astype(ctx.step.types[1].dtype))]
