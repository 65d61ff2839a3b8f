"""How error passes through sums: reductions, scans, scatters, matrix products, convolutions."""

from collections.abc import Callable
from typing import Any

import numpy as np
from jax import lax

from gradoracle._graph.types import Array, Namespace
from gradoracle._rounding.interpreter import StepContext, rule
from gradoracle._rounding.tracked import (
    Tracked,
    magnitude,
    quadrature,
    root_sum_square,
    scaled,
    total,
)

_COHERENCE = 0.7
"""The weight of an error that all terms share, and that so cannot average out. Fitted."""


def _accumulation(ctx: StepContext, y: Array, spread: Array, count: Array) -> Array:
    """Return the error of adding `count` terms in turn, whose root sum of squares is `spread`.

    With mixed signs the partial sums are a random walk, and with one sign they grow to the total.
    The more alike the terms are, the more each addition repeats the rounding of the one before.
    """
    xp, size = ctx.xp, magnitude(y)
    additions = xp.maximum(count - 1, 0)
    likeness = xp.where(spread > 0, xp.minimum((size / spread) ** 2 / xp.maximum(count, 1), 1), 0)
    growth = 0.5 * xp.sqrt(additions)
    error = quadrature(xp, growth * spread, size * (growth + additions * likeness**2 / 12))
    return ctx.accumulator.unit * error


def _inherited(xp: Namespace, independent: Array, *coherent: Array | None) -> Array:
    """Return the larger of the terms' independent error and their common errors, which add up."""
    for error in coherent:
        if error is not None:
            independent = xp.maximum(independent, xp.fmax(_COHERENCE * magnitude(error), 0.0))
    return independent


def _full(xp: Namespace, array: Array | None, x: Tracked, absent: float = 0.0) -> Array:
    return xp.broadcast_to(absent if array is None else array, x.value.shape)


def _summed(
    ctx: StepContext, add: Callable[..., Any], *terms: Tracked, floor: Array | None = None
) -> Tracked:
    """The result of `add`, a linear function whose coefficients are all 0 or 1."""
    xp = ctx.xp
    y = add(*(x.value for x in terms))
    zero = None
    if all(x.zero is not None for x in terms):
        zero = add(*(_full(xp, ~x.zero, x).astype(float) for x in terms)) == 0
    if not ctx.track_error:
        return ctx.rounded(y, zero=zero)
    count = add(*((x.value != 0).astype(float) for x in terms))
    spread = root_sum_square(xp, add, *(abs(x.value) for x in terms))
    inherited = None
    if any(x.sigma is not None for x in terms):
        sigmas = [_full(xp, x.sigma, x) for x in terms]
        inherited = _inherited(
            xp,
            root_sum_square(xp, add, *sigmas),
            add(*(sigma * xp.sign(x.value) for sigma, x in zip(sigmas, terms))),
            add(*(_full(xp, x.shared_error, x).astype(x.value.dtype) for x in terms))
            if any(x.shared_error is not None for x in terms)
            else None,
        )
    # Kernels may store partial sums in the working format, before they add those up.
    partial_sums = xp.where(count > 2, ctx.format.unit * spread, 0.0)
    own = _accumulation(ctx, y, spread, count)
    return ctx.rounded(y, inherited, partial_sums, own, floor, zero=zero)


@rule("reduce_sum", "reduce_window_sum")
def _sum(ctx: StepContext, x: Tracked) -> Tracked:
    return _summed(ctx, ctx.apply, x)


@rule("cumsum")
def _cumsum(ctx: StepContext, x: Tracked) -> Tracked:
    xp, floor, params = ctx.xp, None, ctx.step.params
    if x.derivative and ctx.track_error and not ctx.strict:
        # A kernel may subtract a prefix sum from the total, so every element has the total's error.
        def whole(terms: Array) -> Array:
            return xp.sum(terms, params["axis"], keepdims=True)

        spread = root_sum_square(xp, whole, abs(x.value))
        floor = _accumulation(ctx, whole(x.value), spread, x.value.shape[params["axis"]])
        floor = floor + 2 * ctx.accumulator.unit * spread
        floor = xp.where(xp.isfinite(floor), floor, 0.0)
    return _summed(ctx, ctx.apply, x, floor=floor)


@rule("scatter-add", "scatter_add")
def _scatter_add(ctx: StepContext, base: Tracked, indices: Tracked, updates: Tracked) -> Tracked:
    def add(a: Array, b: Array) -> Array:
        layout, mode = ctx.step.params["dimension_numbers"], ctx.step.params["mode"]
        return ctx.xp.asarray(lax.scatter_add(a, indices.value, b, layout, mode=mode))

    return _summed(ctx, add, base, updates)


@rule("dot_general", "conv_general_dilated")
def _bilinear(ctx: StepContext, a: Tracked, b: Tracked) -> Tracked:
    xp, dtype = ctx.xp, np.result_type(a.value.dtype, b.value.dtype)

    def product(left: Array, right: Array) -> Array:
        common = np.result_type(left.dtype, right.dtype, float)
        return ctx.apply(_full(xp, left, a).astype(common), _full(xp, right, b).astype(common))

    left, right = a.value.astype(dtype), b.value.astype(dtype)
    y, zero, poisoned = product(left, right), None, None
    if ctx.track_zeros:
        # An infinity or NaN affects the result only if it is not multiplied by a structural zero.
        live_a, live_b = (~_full(xp, x.zero, x, False) for x in (a, b))
        bad_a, bad_b = ~xp.isfinite(left), ~xp.isfinite(right)
        poisoned = product(bad_a, live_b) + product(live_a, bad_b) > 0
        left, right = xp.where(bad_a, 0.0, left), xp.where(bad_b, 0.0, right)
        y, zero = xp.where(poisoned, y, product(left, right)), product(live_a, live_b) == 0
    if not ctx.track_error:
        return ctx.rounded(y, zero=zero)

    sigma_a, sigma_b = a.sigma, b.sigma
    if poisoned is not None:
        sigma_a = None if sigma_a is None else xp.where(bad_a, 0.0, sigma_a)
        sigma_b = None if sigma_b is None else xp.where(bad_b, 0.0, sigma_b)
    size_a, size_b = abs(left), abs(right)
    from_a = from_b = None
    if sigma_a is not None:
        from_a = _inherited(
            xp,
            root_sum_square(xp, product, sigma_a, quadrature(xp, size_b, sigma_b)),
            product(sigma_a * xp.sign(left), right),
            None if a.shared_error is None else product(a.shared_error, right),
        )
    if sigma_b is not None:
        from_b = _inherited(
            xp,
            root_sum_square(xp, product, size_a, sigma_b),
            product(left, sigma_b * xp.sign(right)),
            None if b.shared_error is None else product(left, b.shared_error),
        )
    spread, count = root_sum_square(xp, product, size_a, size_b), product(left != 0, right != 0)
    # Each product may be rounded, or flushed, before it is added.
    flushed = xp.minimum(spread, ctx.format.floor) * xp.sqrt(count)
    products = total(scaled(ctx.format.unit, spread), flushed)
    return ctx.rounded(y, from_a, from_b, products, _accumulation(ctx, y, spread, count), zero=zero)
