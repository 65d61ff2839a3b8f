"""Rules for comparisons, rounding to integers, maxima and sorts.

Such a branch is open if its operands tie, or lie within a margin that rounding could cross. Every
run records its open branches, and a run with a `BranchChoice` also takes them as that says.
"""

from collections.abc import Callable

import numpy as np

from gradoracle._core.thresholds import LIKELY_SIGMAS, MAX_TIE
from gradoracle._graph.primitives import compute_division, compute_share, compute_side
from gradoracle._graph.types import Array, Namespace
from gradoracle._rounding.interpreter import StepContext, rule
from gradoracle._rounding.tracked import Error, Tracked, magnitude, quadrature, scaled


def _margin(ctx: StepContext, *sigmas: Error, extra: Array | float = 0.0) -> Array:
    """Return how far rounding can move this step's operand, and save it for runs without σ."""
    key = (ctx.path, ctx.step.outputs[0])
    if ctx.track_error:
        sigma = quadrature(ctx.xp, *sigmas)
        margin = extra if sigma is None else extra + LIKELY_SIGMAS * sigma
        ctx.interpreter.margins[key] = ctx.xp.where(ctx.xp.isnan(margin), 0.0, margin)
    return ctx.interpreter.margins[key]


def _within(x: Tracked, a: Array, b: Array, margin: Array) -> Array:
    """Whether a is near b. An exact tie counts only if `x` is differentiated, unlike a mask."""
    near = abs(a - b) <= margin  # type: ignore[operator]
    return near | (a == b) if x.active else near & (margin > 0)


@rule("eq", "ge", "gt", "le", "lt", "ne", "side", "sign", elementwise=True)
def _compare(ctx: StepContext, a: Tracked, b: Tracked | None = None) -> Tracked:
    xp, step, interpreter = ctx.xp, ctx.step, ctx.interpreter
    operands = (a,) if b is None else (a, b)
    b = b or Tracked(np.float64(0))
    signed = step.name in ("side", "sign")
    if a.value.dtype.kind == "c" or a is b:
        y = ctx.apply(*(x.value for x in operands))
        if step.name != "sign":
            return Tracked(y)
        return ctx.rounded(y, scaled(1 / abs(a.value), a.sigma))
    y = compute_side(xp, a.value, b.value) if signed else ctx.apply(a.value, b.value)
    margin = _margin(ctx, a.sigma, b.sigma)
    near = _within(a if a.active else b, a.value, b.value, margin)
    if not (a.active and b.active):  # Comparing with a constant infinity is a test, not a tie.
        near = near & xp.isfinite(a.value)
    if interpreter.track_zeros and step.name not in ("eq", "ne") and (a.active or b.active):
        near = near | xp.isnan(a.value) | xp.isnan(b.value)  # Kernels differ on a NaN.
    if step.name in ("eq", "ne") and a.active and b.active and not ctx.reads_only_inputs:
        near = near & (a.value != b.value)  # `x == max(x)` holds however a kernel rounds.
    # All comparisons of one pair are taken the same way, whichever operand stands first.
    key = (ctx.path, tuple(sorted(step.inputs)), step.params.get("kink"))
    interpreter.mark(key, near, margin)
    if choice := ctx.branch_choice:
        sign = choice.sign(key, np.shape(near)) * (1 if step.inputs[0] >= step.inputs[-1] else -1)
        if step.name in ("eq", "ne"):
            taken = ((margin > 0) & (sign > 0)) == (step.name == "eq")
        else:
            taken = sign if signed else (sign > 0) == (step.name in ("ge", "gt"))
        y = xp.where(near, taken, y)
    return Tracked(y, zero=y == 0 if signed and interpreter.track_zeros else None, dyadic=signed)


@rule("switch", elementwise=True)
def _switch(ctx: StepContext, a: Tracked, b: Tracked) -> Tracked:
    return Tracked(a.value == b.value if ctx.step.params["equal"] else a.value > b.value)


def _either_side(
    ctx: StepContext, whole: Callable[[Array], Array], x: Array, margin: Array, y: Array
) -> tuple[Array, Array]:
    """Return `y = whole(x)` or its value across a jump, and whether several jumps are near."""
    xp, key = ctx.xp, (ctx.path, ctx.step.outputs[0])
    low, high = whole(x - margin), whole(x + margin)
    ctx.interpreter.mark(key, high > low, margin)
    if choice := ctx.branch_choice:
        y = xp.where(high > low, xp.where(choice.sign(key, np.shape(low)) > 0, high, low), y)
    return y, high - low > 1


def jump(ctx: StepContext, x: Tracked, whole: Callable[[Array], Array]) -> Tracked:
    """Round `x` to an integer with the function `whole`, and record where that could differ."""
    on_the_jump = abs(x.value) * 2.0**-52 + 1e-300 if x.active else 0.0
    margin = _margin(ctx, x.sigma, extra=on_the_jump)
    y, several = _either_side(ctx, whole, x.value, margin, whole(x.value))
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
    margin = _margin(ctx, *errors, extra=2 * unit * abs(ratio) + ctx.format.floor)
    taken, several = _either_side(ctx, xp.floor if floor else xp.trunc, ratio, margin, whole)
    remainder = xp.where(taken == whole, remainder, remainder + (whole - taken) * b.value)
    quotient = Tracked(taken)
    if ctx.track_error:
        quotient.sigma = xp.where(several, quadrature(xp, unit * abs(ratio), *errors), 0.0)
    rest = ctx.rounded(remainder, a.sigma, scaled(magnitude(taken), b.sigma))
    return [rest] if ctx.step.name == "rem" else [quotient, rest]


def _tie_breaker(ctx: StepContext, shape: tuple[int, ...]) -> Array:
    """Return scores that break ties: for the first index, for the last, or at random."""
    choice = ctx.branch_choice
    assert choice
    if choice.index > 1:
        return choice.uniform((ctx.path, ctx.step.inputs[0], "tie"), shape)
    return ctx.xp.linspace(0, 1 if choice.index else -1, int(np.prod(shape))).reshape(shape)


def _near_maximum(
    ctx: StepContext, x: Tracked, scores: Array, axes: tuple[int, ...]
) -> tuple[Array, Array, Array | None]:
    """Return the entries that may be the largest, their count, and the chosen winner if any."""
    xp, margin = ctx.xp, _margin(ctx, x.sigma)
    lowest_top = xp.max(scores - margin, axes, keepdims=True, initial=-np.inf)
    tied = (scores + margin >= lowest_top) & xp.isfinite(scores)
    if x.active:  # Equal infinities tie too, as those of a row that is wholly masked do.
        tied = tied | (scores == xp.max(scores, axes, keepdims=True, initial=-np.inf))
    count = xp.sum(tied, axes, keepdims=True)
    count = count if x.active or x.sigma is not None else xp.minimum(count, 1)
    ctx.interpreter.mark((ctx.path, ctx.step.outputs[0]), count > 1, margin)
    ctx.interpreter.tie_sizes.append(xp.max(count, initial=0))
    if not ctx.branch_choice:
        return tied, count, None
    draw = ctx.xp.where(tied, _tie_breaker(ctx, scores.shape), -np.inf)
    return tied, count, draw == ctx.xp.max(draw, axes, keepdims=True, initial=-np.inf)


@rule("share")
def _share(ctx: StepContext, x: Tracked) -> Tracked:
    axes, choice = ctx.step.params["axes"], ctx.branch_choice
    y = compute_share(ctx.xp, x.value, axes)
    tied, count, winner = _near_maximum(ctx, x, x.value, axes)
    if choice and winner is not None:
        if choice.index < 2:
            # A large tie has too many members to sample, so let all win, and then none.
            winner = ctx.xp.where(count > choice.max_tie, tied & (choice.index == 0), winner)
        y = ctx.xp.where(count > 1, winner, y)
    return Tracked(y, zero=y == 0 if ctx.track_zeros else None)


@rule("argmax", "argmin")
def _argmax(ctx: StepContext, x: Tracked) -> Tracked:
    (axis,), y = ctx.step.params["axes"], ctx.apply(x.value)
    scores = x.value if ctx.step.name == "argmax" else -x.value
    _, count, winner = _near_maximum(ctx, x, scores, (axis,))
    if winner is not None:
        y = ctx.xp.where(count.squeeze(axis) > 1, winner.argmax(axis), y).astype(y.dtype)
    return Tracked(y)


def _ranking(ctx: StepContext, keys: list[Tracked], sign: float, axis: int, kept: int) -> Array:
    """The indices that sort by `keys`, of which the first `kept` matter."""
    xp, x = ctx.xp, keys[0]
    scores = sign * x.value if sign < 0 else x.value
    others = [key.value for key in reversed(keys[1:])]
    order = xp.lexsort([*others, scores], axis=axis)
    if x.value.dtype.kind != "f":
        return order
    margin = xp.broadcast_to(_margin(ctx, x.sigma), scores.shape)
    ranked, slack = (
        xp.moveaxis(xp.take_along_axis(a, order, axis), axis, 0) for a in (scores, margin)
    )
    size = 1
    neighbours: Array = np.zeros(0, bool)
    for apart in range(1, min(len(ranked), MAX_TIE + 1)):
        near = _within(x, ranked[apart:], ranked[:-apart], slack[apart:] + slack[:-apart])[:kept]
        size, neighbours = size + xp.any(near), near if apart == 1 else neighbours
    ctx.interpreter.mark((ctx.path, ctx.step.outputs[0]), neighbours, margin)
    ctx.interpreter.tie_sizes.append(size)
    if not (choice := ctx.branch_choice):
        return order
    if choice.index < 2:  # Push odd and even ranks apart, so that each close pair swaps once.
        push = 2.0 * ((xp.argsort(order, axis=axis) + choice.index) % 2) - 1
    else:
        push = choice.uniform((ctx.path, ctx.step.inputs[0]), scores.shape)
    pushed = [-_tie_breaker(ctx, scores.shape), *others, scores + margin * push]
    return xp.where(size > 1, xp.lexsort(pushed, axis=axis), order)


def _taken(xp: Namespace, x: Tracked, order: Array, axis: int) -> Tracked:
    def take(array: Array | None) -> Array | None:
        if array is None:
            return None
        return xp.take_along_axis(xp.broadcast_to(array, x.value.shape), order, axis)

    return Tracked(take(x.value), take(x.sigma), zero=take(x.zero))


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


BRANCHES = {"argmax", "argmin", "ceil", "division", "floor", "rem", "round", "share", "sort"}
BRANCHES |= {"eq", "ge", "gt", "le", "lt", "ne", "side", "sign", "top_k"}
"""The primitives above that rounding can decide either way."""
