"""`Reading`: the value and σ of one part, with the few numbers that the host needs of it."""

from typing import Any, NamedTuple

import numpy as np

from gradoracle._core import arrays
from gradoracle._core.answers import Drifts, row_sums, run_groups, signal, slice_sums
from gradoracle._core.arrays import Array, Place, Shape
from gradoracle._core.blocks import block_size, blocks
from gradoracle._core.thresholds import ELEMENT_SIGMAS
from gradoracle._oracle.tiles import cut_runs, paste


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

    def __add__(self, other: Any) -> "Overview":  # type: ignore[override]
        a, b, c = map(max, self[1:-1], other[1:-1])
        return Overview(self.is_finite and other.is_finite, a, b, c, self.signal + other.signal)


class Reading(NamedTuple):
    """The value and σ of one part, or of a piece of it."""

    value: Array
    sigma: Array
    """The largest σ under any accepted formula."""
    stable: Array = None
    """σ if the kernel uses the numerically stable formula."""
    nonzero: Array = None
    drifts: Drifts | None = None
    place: Place = ()
    """These three are as in `Target`."""
    overview: Overview = Overview()

    def measured(self, runs: Array = None, count: int = 0, beside: Array = None) -> "Reading":
        """The same with its overview. `runs`, with `count` for each formula, give it drifts."""
        overview, drifts, shape = Overview(), None, self.value.shape
        device = arrays.device_of(self.value)
        for block in blocks(shape, block_size(device)) if device else [()]:
            given = (
                x if x is None else arrays.cut(x, block) for x in (self.value, self.sigma, beside)
            )
            own = None if runs is None else cut_runs(runs, block)
            (lost, *sizes), along, rows = arrays.measure(_overview, *given, own)
            overview += Overview(not lost, *map(float, sizes))
            if along:
                alike = count // run_groups(count)
                along = tuple(x.reshape(len(x) // alike, alike, x.shape[-1]) for x in along)
                rows = rows if rows is None else rows.reshape(2, -1, count).mean(-1).max(-1)
                drifts = Drifts(along, rows).added_to(drifts, block, shape)
        return self._replace(overview=overview, drifts=drifts)

    def added_to(self, whole: "Reading | None", shape: Shape) -> "Reading":
        """Write this piece into the reading of a whole array of this shape. None starts one."""
        whole = whole or Reading(None, None)
        value, sigma, stable, nonzero = (
            None if own is None else paste(before, own, self.place, shape)
            for before, own in zip(whole[:4], self[:4])
        )
        drifts = self.drifts and self.drifts.added_to(whole.drifts, self.place, shape)
        return Reading(value, sigma, stable, nonzero, drifts, (), whole.overview + self.overview)


def _overview(xp: Any, value: Array, sigma: Array, beside: Array, runs: Array) -> Any:
    size, bound, finite = abs(value), ELEMENT_SIGMAS * sigma, xp.isfinite(sigma)
    resolved = bound <= size
    sizes = [
        xp.sum(~finite, dtype=np.float32),
        xp.max(size, initial=0.0),
        xp.max(xp.where(resolved & finite, size, 0.0), initial=0.0),
        xp.max(xp.where(resolved, 0.0, bound), initial=0.0),
        xp.sum(xp.where(sigma < size, size, 0.0)),
    ]
    if runs is None or not value.size:
        return sizes, [], None
    errors = (runs - value) / sigma
    errors = xp.where(xp.isfinite(errors), errors, 0.0)
    along = (errors * xp.conj(signal(xp, value, sigma))).real
    rows = None
    if beside is not None:
        rows = xp.sum(row_sums(xp, errors.real, beside) ** 2, tuple(range(2, value.ndim + 1)))
    return sizes, slice_sums(xp, along, value.ndim), rows
