"""The error that a sum adds: reductions, running sums, scatters, matrix products, convolutions.

The error that the terms already have is not handled here. `sampled.py` measures what becomes of it.
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from gradoracle._core import thresholds
from gradoracle._core.formats import BFLOAT16, FLOAT32, Format
from gradoracle._graph.types import Array, Namespace
from gradoracle._rounding.arithmetic import either, is_possible, larger
from gradoracle._rounding.interpreter import StepContext, rule
from gradoracle._rounding.tracked import Tracked, magnitude, quadrature, root_sum_square, total

PRODUCTS = {"conv_general_dilated", "dot_general"}
SUMS = PRODUCTS | {"cumsum", "reduce_sum", "reduce_window_sum", "scatter-add", "scatter_add"}
_LONG_PRODUCT = 256
"""With more terms in each element, a quick pass saves time by estimating their size."""


def _accumulation(
    ctx: StepContext, y: Array, spread: Array, count: Array | float, repeats: Array | float = 0.0
) -> Array:
    """Return the error of adding `count` terms in turn, whose root sum of squares is `spread`.

    With mixed signs the partial sums are a random walk, and with one sign they grow to the total.
    The more alike the terms are, the more each addition repeats the rounding of the one before.
    `repeats` is the least share of the additions that do.
    """
    xp, size, tiles = ctx.xp, magnitude(y), ctx.step.tiles
    count = xp.asarray(count, size.dtype)
    additions = xp.maximum(count * tiles - 1, 0)
    likeness = xp.where(spread > 0, xp.minimum((size / spread) ** 2 / xp.maximum(count, 1), 1), 0)
    growth = 0.5 * xp.sqrt(additions)
    # The tiles' errors add in quadrature, while partial sums of one sign add in full.
    size = size * (1 + likeness * (math.sqrt(tiles) - 1))
    error = quadrature(
        xp, growth * spread, size * (growth + additions * xp.maximum(likeness**2, repeats) / 12)
    )
    error = ctx.sum_format.unit * error
    if is_possible(underflows := ctx.sum_format.floor > ctx.format.floor):  # As in float16.
        floor = either(underflows, ctx.sum_format.floor, 0.0)
        error = error + xp.minimum(spread, floor) * xp.sqrt(additions)
    return error


def _full(xp: Namespace, array: Array | None, x: Tracked, absent: float = 0.0) -> Array:
    return xp.broadcast_to(absent if array is None else array, x.value.shape)


def _summed(
    ctx: StepContext, add: Callable[..., Any], *terms: Tracked, floor: Array | None = None
) -> Tracked:
    """The result of `add`, a linear function whose coefficients are all 0 or 1."""
    xp, dtype = ctx.xp, ctx.interpreter.dtype
    y = add(*(x.value for x in terms))
    zero = None
    if all(x.zero is not None for x in terms):
        zero = add(*(_full(xp, ~x.zero, x).astype(dtype) for x in terms)) == 0
    if not ctx.track_error:
        return ctx.rounded(y, zero=zero)
    if dtype is np.float32 and ctx.step.name == "reduce_sum":
        # In 16 bits, exact zeros are not worth a count.
        count = terms[0].value.size / max(y.size, 1)
    else:
        count = add(*((x.value != 0).astype(dtype) for x in terms))
    spread = root_sum_square(xp, add, *(abs(x.value) for x in terms))
    unit: Any = ctx.format.unit
    if not any(x.active for x in terms):  # A loss's cotangent is picked by a sum of one term.
        unit = xp.where(spread == abs(y), 0.0, unit).astype(dtype)
    # Kernels may store partial sums in the working format, before they add those up.
    partial_sums = xp.where(count > 2, unit * spread, 0.0)
    reach, repeats = _runs(ctx, terms[0].value, y, spread, count)
    errors = partial_sums, _accumulation(ctx, reach, spread, count, repeats), floor
    return ctx.rounded(y, *errors, unit=unit, zero=zero)


def _runs(ctx: StepContext, x: Array, y: Array, spread: Array, count: Array) -> tuple[Array, Any]:
    """How large the partial sums get, and the share of additions that round as the one before.

    The first is the total, unless long runs of one sign cancel. The backward of an average pool
    makes runs of equal terms, with zeros between them after a ReLU. Giving each term its
    neighbour's sign adds them up, while random signs stay within three times their spread.
    """
    negligible = ctx.interpreter.dtype is np.float32  # Beside the roundings of a 16-bit kernel.
    if ctx.step.name != "reduce_sum" or x.dtype.kind != "f" or negligible:
        return y, 0.0
    xp, axes = ctx.xp, [axis for axis in ctx.step.params["axes"] if x.shape[axis] > 1]
    if not axes:
        return y, 0.0
    neighbours, count = xp.roll(x, 1, max(axes)), xp.maximum(count, 1)
    signed = x * xp.sign(neighbours)
    # The terms whose neighbour is not 0 stand for all.
    pairs = ctx.apply((signed != 0).astype(x.dtype))
    share = xp.maximum(pairs, 1) / count
    by_chance = thresholds.LIKELY_SIGMAS * spread * xp.sqrt(share)
    reach = (magnitude(ctx.apply(signed)) - by_chance) / share
    # The errors of different runs add in quadrature.
    changes = ctx.apply(((signed != 0) & (x != neighbours)).astype(x.dtype))
    runs = (changes + 1) / share
    repeats = xp.minimum(2 / xp.sqrt(runs), 1) - 2 / xp.sqrt(count)
    return xp.fmax(abs(y), reach), repeats


@rule("reduce_sum", "reduce_window_sum")
def _sum(ctx: StepContext, x: Tracked) -> Tracked:
    return _summed(ctx, ctx.apply, x)


@rule("cumsum")
def _cumsum(ctx: StepContext, x: Tracked) -> Tracked:
    xp, floor, params = ctx.xp, None, ctx.step.params
    if ctx.track_error and not ctx.strict:
        # Stick-breaking attention takes a total less a prefix, so each sum has the total's error.
        def whole(terms: Array) -> Array:
            return xp.sum(terms, params["axis"], keepdims=True)

        spread = root_sum_square(xp, whole, abs(x.value))
        floor = _accumulation(ctx, whole(x.value), spread, x.value.shape[params["axis"]])
        floor = floor + 2 * ctx.sum_format.unit * spread
        floor = xp.where(xp.isfinite(floor), floor, 0.0)
    return _summed(ctx, ctx.apply, x, floor=floor)


@rule("scatter-add", "scatter_add")
def _scatter_add(ctx: StepContext, base: Tracked, indices: Tracked, updates: Tracked) -> Tracked:
    return _summed(ctx, lambda a, b: ctx.apply(a, indices.value, b), base, updates)


@rule(*PRODUCTS)
def _bilinear(ctx: StepContext, a: Tracked, b: Tracked) -> Tracked:
    xp, dtype = ctx.xp, np.result_type(a.value.dtype, b.value.dtype)

    def product(left: Array, right: Array) -> Array:
        common = np.result_type(left.dtype, right.dtype, ctx.interpreter.dtype)
        return ctx.apply(left.astype(common, copy=False), right.astype(common, copy=False))

    left, right = a.value.astype(dtype, copy=False), b.value.astype(dtype, copy=False)
    y, zero = product(left, right), None
    if ctx.track_zeros:
        # An infinity or NaN affects the result only if it is not multiplied by a structural zero.
        live_a, live_b = (~_full(xp, x.zero, x, absent=False) for x in (a, b))
        bad_a, bad_b = ~xp.isfinite(left), ~xp.isfinite(right)
        poisoned = product(bad_a, live_b) + product(live_a, bad_b) > 0
        left, right = xp.where(bad_a, 0.0, left), xp.where(bad_b, 0.0, right)
        y, zero = xp.where(poisoned, y, product(left, right)), product(live_a, live_b) == 0
    if not ctx.track_error:
        return ctx.rounded(y, zero=zero)
    count = _terms(ctx, left.shape, right.shape)
    cheap = ctx.interpreter.provisional and ctx.step.name == "dot_general" and count > _LONG_PRODUCT
    format, (_, narrow, _, split) = ctx.format, ctx.interpreter.arithmetic.declared
    sizes = [abs(left), abs(right)]
    if narrow and is_possible(narrow.floor > FLOAT32.floor):
        sizes = [_with_underflow(xp, size, narrow) for size in sizes]
    spread = root_sum_square(xp, _rank_one(ctx) if cheap else product, *sizes)
    # Each product may be rounded, or flushed, before it is added.
    errors = [total(format.unit * spread, xp.minimum(spread, format.floor) * math.sqrt(count))]
    if narrow:
        # Both operands are rounded. The error in proportion to the result stands for rounding it
        # too, as autocast does, or for the bias of operands that are cut to TF32 and not rounded.
        unit = either(narrow.unit > format.unit, narrow.unit, 0.0)
        errors += [
            math.sqrt(2) * unit * spread,
            either(unit > BFLOAT16.unit, BFLOAT16.unit, unit) * magnitude(y),
        ]
    if split:  # Each of the parts is added to a total of about the result's size.
        errors.append(
            split.unit
            * math.sqrt(min(count / thresholds.SPLIT_TERMS, thresholds.SPLIT_PARTS))
            / 2
            * (spread + magnitude(y))
        )
    return ctx.rounded(y, *errors, _accumulation(ctx, y, spread, count), zero=zero)


def _with_underflow(xp: Namespace, size: Array, format: Format) -> Array:
    """Raise tiny operands to the size whose rounding error is that of their underflow.

    A float8 operand is taken to be scaled first, so that its largest element fills the range.
    """
    largest = xp.max(xp.where(xp.isfinite(size), size, 0.0), initial=0.0)
    floor = format.floor * either(format.unit > BFLOAT16.unit, largest / format.largest, 1.0)
    least = either(format.floor > FLOAT32.floor, floor / larger(2 * format.unit, FLOAT32.unit), 0.0)
    return xp.where(size > 0, xp.maximum(size, least), size)


def _terms(ctx: StepContext, left: tuple[int, ...], right: tuple[int, ...]) -> int:
    """How many terms each element of a product or a convolution has."""
    numbers = ctx.step.params["dimension_numbers"]
    if ctx.step.name == "dot_general":
        return math.prod(left[axis] for axis in numbers[0][0])
    return math.prod(right[axis] for axis in numbers.rhs_spec[1:])


def _rank_one(ctx: StepContext) -> Callable[[Array, Array], Array]:
    """A cheap stand-in for a product of arrays without negative elements.

    It is the matrix of rank one that has the true sum in every row and in every column. It is too
    small where a few terms dominate an element, so it must never be the ground for a failure.
    """
    xp, (summed, batch) = ctx.xp, ctx.step.params["dimension_numbers"]

    def product(*sides: Array) -> Array:
        means = [
            xp.mean(x, tuple(set(range(x.ndim)) - {*own, *shared}), keepdims=True)
            for x, own, shared in zip(sides, summed, batch)
        ]
        rows, columns = ctx.apply(sides[0], means[1]), ctx.apply(means[0], sides[1])
        whole = ctx.apply(*means)
        return rows * xp.where(whole > 0, columns / whole, 0.0)

    return product
