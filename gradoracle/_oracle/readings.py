"""`Reading`: the value and σ of one part, with the few numbers that the host needs of it."""

from typing import Any, NamedTuple

import numpy as np

from gradoracle._core import arrays
from gradoracle._core.answers import ELEMENT_SIGMAS, add_slice_sums, slice_sums
from gradoracle._core.arrays import Array, Place, Shape
from gradoracle._core.blocks import block_size, blocks
from gradoracle._oracle.tiles import paste


class Overview(NamedTuple):
    """The sizes in a reading."""

    is_finite: bool = True
    largest: float = 0.0
    largest_resolved: float = 0.0
    """The largest value that is no smaller than its bound."""
    widest_unresolved: float = 0.0
    """The largest bound among the other elements."""
    signal: float = 0.0
    """The sum of the sizes that exceed their σ."""


class Reading(NamedTuple):
    """The value and σ of one part, or of a piece of it."""

    value: Array
    stable: Array
    """σ if the kernel uses the numerically stable formula."""
    sigma: Array
    """The largest σ under any accepted formula."""
    overview: Overview = Overview()
    drifts: tuple[np.ndarray, ...] = ()
    place: Place = ()
    """These two are as in `Target`."""


def of(
    value: Array,
    sigma: Array,
    stable: Array | None,
    runs: Array | None,
    place: Place,
    count: int = 0,
) -> Reading:
    """Make the reading of a result. `runs`, with `count` for each formula, give it drifts."""
    overview = Overview()
    drifts: tuple[np.ndarray, ...] = ()
    device = arrays.device_of(value)
    for block in blocks(value.shape, block_size(device)) if device else [()]:
        own = None if runs is None else arrays.cut(runs, block and (slice(0, len(runs)), *block))
        given = arrays.cut(value, block), arrays.cut(sigma, block), own
        (lost, *sizes), sums = arrays.measure(_overview, *given)
        found = Overview(not lost, *map(float, sizes))
        overview = _merged(overview, found) if block else found
        sums = [own.reshape(len(own) // count, count, own.shape[-1]) for own in sums]
        drifts = add_slice_sums(drifts, sums, block, value.shape)
    return Reading(value, sigma if stable is None else stable, sigma, overview, drifts, place)


def _merged(a: Overview, b: Overview) -> Overview:
    largest, resolved, unresolved = map(max, a[1:-1], b[1:-1])
    return Overview(a.is_finite and b.is_finite, largest, resolved, unresolved, a.signal + b.signal)


def _overview(xp: Any, value: Array, sigma: Array, runs: Array | None) -> Any:
    size, bound, finite = abs(value), ELEMENT_SIGMAS * sigma, xp.isfinite(sigma)
    resolved = bound <= size
    sizes = [
        xp.sum(~finite, dtype=np.float32),
        xp.max(size, initial=0.0),
        xp.max(xp.where(resolved & finite, size, 0.0), initial=0.0),
        xp.max(xp.where(resolved, 0.0, bound), initial=0.0),
        xp.sum(xp.where(sigma < size, size, 0.0)),
    ]
    if runs is None:
        return sizes, []
    along = ((runs - value) / sigma * xp.conj(value / sigma)).real
    return sizes, slice_sums(xp, xp.where(xp.isfinite(along), along, 0.0), value.ndim)


def joined(whole: Reading | None, piece: Reading, shape: Shape) -> Reading:
    """Write a piece into the reading of a whole array of this shape. None starts a new one."""
    whole = whole or Reading(None, None, None)
    value = paste(whole.value, piece.value, piece.place, shape)
    stable = sigma = paste(whole.sigma, piece.sigma, piece.place, shape)
    if piece.stable is not piece.sigma:
        stable = paste(whole.stable, piece.stable, piece.place, shape)
    drifts = add_slice_sums(whole.drifts, piece.drifts, piece.place, shape)
    return Reading(value, stable, sigma, _merged(whole.overview, piece.overview), drifts)
