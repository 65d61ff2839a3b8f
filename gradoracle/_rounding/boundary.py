"""The two steps that are added around a program: `load` for each input, `measure` for each result.

Being steps, they are tiled and compiled along with the rest.
"""

from dataclasses import replace
from functools import reduce
from typing import NamedTuple

import numpy as np

from gradoracle._core.answers import ELEMENT_SIGMAS
from gradoracle._core.formats import FLOAT32, Format
from gradoracle._graph.types import Array, Namespace
from gradoracle._rounding import constants
from gradoracle._rounding.arithmetic import either
from gradoracle._rounding.interpreter import CONTROL, ErrorInterpreter, StepContext
from gradoracle._rounding.tracked import Tracked, magnitude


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
    narrowed: bool = False
    """Whether a kernel may compute on it in a narrower format than it is stored in."""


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
    if source.flushed:
        x.sigma = xp.where(magnitude(value) < source.stored.floor, magnitude(value), 0.0)
    if source.narrowed:
        held, size = arithmetic.working(source.held), xp.asarray(abs(value))
        error = xp.where(xp.isinf(size), 0.0, size * held.unit + xp.minimum(size, held.floor))
        x.sigma = either(held.unit > source.stored.unit, error, x.sigma if source.flushed else 0.0)
    return x


def _load(ctx: StepContext, x: Tracked) -> list[Tracked]:
    return [load(ctx.interpreter, x.value, ctx.step.params["source"])]


def _measure(ctx: StepContext, first: Tracked, *others: Tracked) -> list[Tracked]:
    """Give a result its σ under every formula, and under the first alone.

    A third output marks the elements that rounding cannot turn into an exact 0, however wide
    the floors have made their σ.
    """
    xp, interpreter, arithmetic = ctx.xp, ctx.interpreter, ctx.interpreter.arithmetic
    value, own = first.value, interpreter.sigma_of(first)
    size = magnitude(value)
    last = size * arithmetic.target.unit  # The result is rounded at least once, and may underflow.
    if own is not None:
        last = xp.maximum(own, last)
    sigma = stable = last + arithmetic.target.floor
    for other in others:
        if (own := interpreter.sigma_of(other)) is not None:
            finite = xp.isfinite(other.value) & xp.isfinite(own)
            sigma = xp.maximum(
                sigma, own if xp is np and finite.all() else xp.where(finite, own, 0.0)
            )
    measured = any(x.runs is not None for x in (first, *others))
    if measured and (depth := ctx.step.params["depth"]):
        share = depth * arithmetic.accumulator(arithmetic.working()).unit
        share = constants.FLOAT64_ROOM if arithmetic.is_float64 else share
        sigma = xp.maximum(sigma, size * share)
    # Where zeros are not tracked, anything that is not finite leads to another pass anyway.
    usable = xp.isfinite(sigma) if ctx.track_zeros else None
    floors = pooled(xp, sigma, ctx.step.params["axes"], usable)
    if measured and ctx.step.params["smooth"]:
        floors.append(smoothed(xp, sigma, size, usable))
    own, sigma, runs = sigma, reduce(xp.maximum, floors, sigma), None
    if ctx.step.params["with_runs"]:
        drawn = [interpreter.sampled(replace(x)) for x in (first, *others)]
        each = [
            x.runs + (value - x.value) if k else x.runs
            for k, x in enumerate(drawn)
            if x.runs is not None
        ]
        runs = xp.concatenate(each) if each else None
    if len(ctx.step.outputs) == 2:
        return [Tracked(value, sigma, runs), Tracked(stable)]
    # Other algebra may still absorb an element in its accumulator.
    absorbed = sigma * (FLOAT32.unit / arithmetic.target.unit)
    nonzero = size > ELEMENT_SIGMAS * xp.maximum(own, absorbed)
    return [Tracked(value, sigma, runs), Tracked(stable), Tracked(nonzero)]


def pooled(xp: Namespace, sigma: Array, axes: tuple[int, ...], usable: Array | None) -> list[Array]:
    """Floors for σ: a share of its mean along each axis.

    Other algebra moves error between elements. A kernel that takes a total less a prefix sum
    returns an exact 0 with the error of the total.
    """
    sigma = sigma if usable is None else xp.where(usable, sigma, 0.0)
    return [
        constants.POOLED_SHARE * xp.mean(sigma, axis, keepdims=True) for axis in axes if sigma.size
    ]


def smoothed(xp: Namespace, sigma: Array, size: Array, usable: Array | None) -> Array:
    """A floor for a σ from few runs, which may be small by chance: what its neighbours predict.

    One prediction follows the means of its row and column, and the other the element's magnitude.
    """
    if usable is not None:
        sigma, size = xp.where(usable, sigma, 0.0), xp.where(usable, size, 0.0)
    if sigma.size < 2:
        return sigma
    rows = columns = xp.mean(sigma, -1, keepdims=True)
    if sigma.ndim > 1:
        columns = xp.mean(sigma, tuple(range(sigma.ndim - 1)), keepdims=True)
    mean, typical = xp.mean(rows), xp.mean(size)
    lines = rows * xp.where(mean > 0, columns / mean, 0.0)
    relative = size * xp.where(typical > mean, mean / typical, 1.0)
    return constants.SMOOTHED_SHARE * xp.maximum(lines, relative)


CONTROL.update(load=_load, measure=_measure)
