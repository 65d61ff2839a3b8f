"""Take a tile out of a `Tracked` array, and put the tiles' results together again."""

from dataclasses import replace
from typing import Any

import numpy as np

from gradoracle._core import arrays
from gradoracle._core.arrays import Array, Place, Shape
from gradoracle._rounding import Tracked
from gradoracle._rounding.tracked import quadrature


def cut(x: Tracked, place: Place) -> Tracked:
    """One tile of an array, with its errors."""
    if not place:
        return x
    sigma, zero = (
        None if a is None else arrays.cut(_like(a, x.value), place) for a in (x.sigma, x.zero)
    )
    runs = None if x.runs is None else cut_runs(x.runs, place)
    return replace(x, value=arrays.cut(x.value, place), sigma=sigma, runs=runs, zero=zero)


def cut_runs(runs: Array, place: Place) -> Array:
    """The same tile of every run."""
    return arrays.cut(runs, (slice(0, len(runs)), *place))


def _like(array: Array, value: Array) -> Array:
    """A σ or a mask in the shape of its array. One number may have stood for all elements."""
    return (
        array if np.shape(array) == value.shape else arrays.run(_spread, array, shape=value.shape)
    )


def _spread(xp: Any, array: Array, *, shape: Shape) -> Array:
    return xp.broadcast_to(array, shape)


def pasted(whole: Tracked | None, y: Tracked, place: Place, shape: Shape) -> Tracked:
    """Write a tile into its place in an array of this shape. None starts a new array."""
    if whole is None:
        whole = replace(y, value=None, sigma=None, runs=None, zero=None)
    whole.value = paste(whole.value, y.value, place, shape)
    if y.sigma is not None:
        whole.sigma = paste(whole.sigma, _like(y.sigma, y.value), place, shape)
    if y.zero is not None:
        whole.zero = paste(whole.zero, _like(y.zero, y.value), place, shape)
    if y.runs is not None:
        count = len(y.runs)
        whole.runs = paste(whole.runs, y.runs, (slice(0, count), *place), (count, *shape))
    return whole


def paste(whole: Array | None, tile: Array, place: Place, shape: Shape) -> Array:
    """The same for a plain array."""
    if whole is None:
        whole = arrays.full(shape, 0, tile.dtype, arrays.device_of(tile))
    return arrays.paste(whole, tile, place)


def added(total: Tracked | None, y: Tracked) -> Tracked:
    """Add a tile's partial sum to those before it."""
    if total is None:
        return y
    return replace(y, **arrays.run(_sum, _errors(total), _errors(y)))


def _errors(x: Tracked) -> dict[str, Array]:
    return {"value": x.value, "sigma": x.sigma, "runs": x.runs, "zero": x.zero}


def _sum(xp: Any, a: dict[str, Array], b: dict[str, Array]) -> dict[str, Array]:
    return {
        "value": a["value"] + b["value"],
        "sigma": quadrature(xp, a["sigma"], b["sigma"]),
        "runs": None if a["runs"] is None else a["runs"] + b["runs"],
        "zero": None if a["zero"] is None else a["zero"] & b["zero"],
    }
