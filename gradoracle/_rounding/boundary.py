"""The two steps that are added around a program: `load` for each input, `measure` for each result.

Being steps, they are tiled and compiled along with the rest.
"""

from typing import NamedTuple

import numpy as np

from gradoracle._core.formats import FLOAT32, Format, finest
from gradoracle._graph.types import Array, Namespace
from gradoracle._rounding import constants
from gradoracle._rounding.interpreter import CONTROL, ErrorInterpreter, StepContext
from gradoracle._rounding.tracked import Tracked, magnitude, quadrature


class Source(NamedTuple):
    """Where an array comes from. This is the parameter of a `load` step."""

    stored: Format | None = None
    """The format in which it is exact. None for integers."""
    held: Format | None = None
    """The format in which a kernel holds it. None for a constant, which takes its step's."""
    active: bool = False
    derivative: bool = False
    structural: bool = False
    """Whether its zeros are structural."""
    flushed: bool = False
    """Whether it has subnormal elements, which a kernel may flush to 0."""
    dyadic: bool = False


def load(interpreter: ErrorInterpreter, value: Array, source: Source) -> Tracked:
    """Wrap an argument. It is exact unless a kernel flushes it to 0 or casts it down."""
    xp, arithmetic = interpreter.xp, interpreter.arithmetic
    value = interpreter.held(value)
    x = Tracked(
        value, None, None, None, source.dyadic, source.held, source.active, source.derivative
    )
    if not source.stored:
        return x
    if interpreter.track_zeros and source.structural:
        x.zero = value == 0
    if not interpreter.track_error:
        return x
    held = arithmetic.claimed or source.held or arithmetic.working(())
    if held.unit > source.stored.unit:
        size = xp.asarray(abs(value))
        x.sigma = xp.where(xp.isinf(size), 0.0, size * held.unit + xp.minimum(size, held.floor))
    elif source.flushed:
        x.sigma = xp.where(magnitude(value) < source.stored.floor, magnitude(value), 0.0)
    return x


def _load(ctx: StepContext, x: Tracked) -> list[Tracked]:
    return [load(ctx.interpreter, x.value, ctx.step.params["source"])]


def _store(ctx: StepContext, x: Tracked) -> list[Tracked]:
    """A fused kernel's output, which its backward reads as it was rounded."""
    rounding = magnitude(x.value) * ctx.interpreter.arithmetic.target.unit
    sigma = quadrature(ctx.xp, x.sigma, ctx.xp.where(ctx.xp.isinf(rounding), 0.0, rounding))
    return [Tracked(x.value, sigma, x.runs, x.zero, False, x.format, x.active)]


def _measure(ctx: StepContext, first: Tracked, *others: Tracked) -> list[Tracked]:
    """Give a result its σ under every formula and, if there are several, under the first alone."""
    xp, interpreter, arithmetic = ctx.xp, ctx.interpreter, ctx.interpreter.arithmetic
    value, own = first.value, interpreter.sigma_of(first)
    size = magnitude(value)
    last = size * arithmetic.target.unit  # The result is rounded at least once, and may underflow.
    if own is not None:
        last = quadrature(xp, own, last) if arithmetic.claimed else xp.maximum(own, last)
    sigma = stable = last + arithmetic.target.floor
    for other in others:
        if (own := interpreter.sigma_of(other)) is not None:
            finite = xp.isfinite(other.value) & xp.isfinite(own)
            sigma = xp.maximum(
                sigma, own if xp is np and finite.all() else xp.where(finite, own, 0.0)
            )
    measured = any(x.runs is not None for x in (first, *others))
    if measured and (depth := ctx.step.params["depth"]):
        sigma = xp.maximum(sigma, size * (depth * finest([arithmetic.working(()), FLOAT32]).unit))
    if axes := ctx.step.params["axes"]:
        sigma = pooled(xp, sigma, axes)
    if measured and ctx.step.params["smooth"]:
        sigma = smoothed(xp, sigma, size)
    sigma = sigma * constants.FUSED_MARGIN if arithmetic.fused else sigma
    return [Tracked(value, sigma), Tracked(stable)][: len(ctx.step.outputs)]


def pooled(xp: Namespace, sigma: Array, axes: tuple[int, ...]) -> Array:
    """Raise σ to a share of its mean along each axis.

    Other algebra moves error between elements. A kernel that takes a total less a prefix sum
    returns an exact 0 with the error of the total.
    """
    finite = xp.where(xp.isfinite(sigma), sigma, 0.0)
    for axis in axes if sigma.size else ():
        sigma = xp.maximum(sigma, constants.POOLED_SHARE * xp.mean(finite, axis, keepdims=True))
    return sigma


def smoothed(xp: Namespace, sigma: Array, size: Array) -> Array:
    """Raise a σ from few runs, which may be small by chance, toward what its neighbours have.

    One floor follows the means of its row and column, and the other the element's magnitude.
    """
    if sigma.size < 2:
        return sigma
    usable = xp.isfinite(sigma)
    finite, size = xp.where(usable, sigma, 0.0), xp.where(usable, size, 0.0)
    rows = xp.mean(finite, -1, keepdims=True)
    columns = (
        xp.mean(finite, tuple(range(sigma.ndim - 1)), keepdims=True) if sigma.ndim > 1 else rows
    )
    mean, typical = xp.mean(rows), xp.mean(size)
    lines = rows * xp.where(mean > 0, columns / mean, 0.0)
    relative = size * xp.where(typical > mean, mean / typical, 1.0)
    return xp.maximum(sigma, constants.SMOOTHED_SHARE * xp.maximum(lines, relative))


CONTROL.update(load=_load, measure=_measure, store=_store)
