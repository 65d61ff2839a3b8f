"""Test one array against its target: each element alone, the RMS error, and tied elements.

Errors are measured in units of σ. An element's signal-to-noise ratio (SNR) is |reference| / σ: the
higher it is, the smaller the relative error that shows there.
"""

from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, NamedTuple, TypeVar

import numpy as np

from gradoracle._core.answers import (
    ELEMENT_SIGMAS,
    NOISE_SIGMAS,
    POWER_MARGIN,
    RMS_MARGIN,
    RMS_SIGMAS,
    Target,
    Ties,
    rms_limit,
)
from gradoracle._core.arrays import Index, Mask
from gradoracle._core.blocks import BLOCK, evenly, in_blocks
from gradoracle._core.case import Arrays
from gradoracle._core.formats import widen
from gradoracle._judge import limits

T = TypeVar("T")


def _raveled(mask: np.ndarray | None) -> Mask:
    return np.False_ if mask is None else mask.reshape(-1)


class _cached(cached_property[T]):
    """`cached_property` without the lock that, before Python 3.12, serialises all threads."""

    def __get__(self, instance: Any, owner: Any = None) -> T:  # type: ignore[override]
        if instance is None:
            return self  # type: ignore[return-value]
        value = vars(instance)[self.attrname] = self.func(instance)
        return value


class _Extremes(NamedTuple):
    peak: float
    """The largest error / σ."""
    snr: float
    """The largest SNR."""
    ratio: float
    """error / σ at the element with that SNR."""
    best: np.ndarray
    """The index of the largest SNR in each of many stretches of the array."""
    outliers: np.ndarray
    """The indices at which error / σ exceeds the least limit of a row's RMS."""


@dataclass(frozen=True, eq=False)
class Measurement:
    """The errors of one result against its target, as one-dimensional arrays.

    A pass is decided block by block. Only a failure needs temporaries of the full size.
    """

    target: Target
    result: np.ndarray
    """The candidate's array, which has the target's shape."""
    largest: float
    """The largest number of the array's format, at which a kernel may saturate."""
    inputs: Arrays = ()
    """The inputs of an elementwise operator, by which repeated computations are recognised."""

    @_cached
    def got(self) -> np.ndarray:
        """The result in float64."""
        return widen(self.result)

    def _at(self, index: Index) -> "Measurement":
        return Measurement(
            self._raveled_target.at(index), self.result.reshape(-1)[index], self.largest
        )

    @_cached
    def _raveled_target(self) -> Target:
        return self.target.map_arrays(lambda array: array.reshape(-1))

    @_cached
    def nearest(self) -> np.ndarray:
        """For each element, the valid answer that is nearest to the candidate's."""
        target, got = self.target, self.got.reshape(-1)
        if target.low is None or target.high is None:
            return target.value.reshape(-1)
        low, high = target.low.reshape(-1), target.high.reshape(-1)
        end = np.where(abs(got - low) <= abs(got - high), low, high)
        nearest = np.where(_raveled(target.endpoints_only), end, np.clip(got.real, low, high))
        return np.where(np.isnan(nearest), target.value.reshape(-1), nearest)

    @_cached
    def error(self) -> np.ndarray:
        """|got − nearest|. It is 0 where nothing can be judged, and infinite for a wrong NaN."""
        got, nearest, target = self.got.reshape(-1), self.nearest, self.target
        error = abs(got - nearest)
        if target.unchecked is None and error.max(initial=0.0) < np.inf:
            return error
        if got.dtype.kind == "f":
            saturated = (abs(nearest) > self.largest) & (got * np.sign(nearest) >= self.largest)
            error = np.where(saturated, 0.0, error)
        nan_ok = _raveled(target.may_be_nonfinite)
        error = np.where(np.isfinite(got), error, np.where(nan_ok, 0.0, np.inf))
        unjudged = ~np.isfinite(nearest) | ~np.isfinite(self.sigma) | _raveled(target.no_reference)
        return np.where(unjudged, 0.0, error)

    @property
    def sigma(self) -> np.ndarray:
        """Each element's σ."""
        return self.target.sigma.reshape(-1)

    @_cached
    def ratio(self) -> np.ndarray:
        """error / σ."""
        ratio = self.error / self.sigma
        return ratio if self.target.unchecked is None else np.where(self.error == 0, 0.0, ratio)

    @_cached
    def checked(self) -> Any:
        """A mask of the elements at which a wrong result would fail, or True for all of them."""
        target = self.target
        checked = True if target.unchecked is None else ~_raveled(target.unchecked)
        if target.may_be_nonfinite is not None:
            checked = checked & ~_raveled(target.may_be_nonfinite & ~np.isfinite(self.result))
        return checked

    @property
    def count(self) -> int:
        """How many elements are checked."""
        return self.result.size if self.checked is True else int(np.count_nonzero(self.checked))

    @_cached
    def on_kink(self) -> Any:
        """Where more than one answer is valid."""
        target = self.target
        return False if target.low is None else (target.low < target.high).reshape(-1)

    @_cached
    def _extremes(self) -> _Extremes:
        if self.result.size <= BLOCK:
            return self._own_extremes()
        blocks = in_blocks(lambda place: self._at(place)._own_extremes(), self.result.size)
        peak = np.max([block.peak for block in blocks])
        best, outliers = (
            np.concatenate([k * BLOCK + block[field] for k, block in enumerate(blocks)])
            for field in (3, 4)
        )
        return _Extremes(
            peak, *blocks[np.argmax([block.snr for block in blocks])][1:3], best, outliers
        )

    def _own_extremes(self) -> _Extremes:
        if not self.result.size:
            return _Extremes(0.0, 0.0, 0.0, np.zeros(0, int), np.zeros(0, int))
        snr = self._snr()
        k, width = snr.argmax(), -(-snr.size // limits.STRETCHES)
        best = snr[: snr.size // width * width].reshape(-1, width).argmax(1)
        best += width * np.arange(len(best))
        peak = self.ratio.max()
        outliers = (
            np.flatnonzero(self.ratio > limits.LINE_SIGMAS)
            if peak > limits.LINE_SIGMAS
            else best[:0]
        )
        return _Extremes(peak, snr[k], self.ratio[k], best, outliers)

    @property
    def peak(self) -> float:
        """The largest error / σ."""
        return float(self._extremes.peak)

    @_cached
    def biased(self) -> bool:
        """Whether the RMS test fails: the errors are each within bounds, but too large together."""
        if (bound := self.target.scale_bound) is not None and abs(self._scale_error()) > bound:
            return True
        if self.peak <= RMS_SIGMAS:
            return False
        for index in self._rms_subsets:
            if np.sqrt(np.mean(np.square(self._at(index).ratio))) > rms_limit(len(index)):
                return True
        return self.peak > limits.LINE_SIGMAS and self._worst_line() > 1

    def _scale_error(self) -> float:
        """The relative error along the reference, over the elements that exceed their σ."""
        value, got = self.target.value.reshape(-1), self.got.reshape(-1)
        clear = (abs(value) > self.sigma) & np.isfinite(got)
        return float((got[clear] - value[clear]) @ np.sign(value[clear]) / abs(value[clear]).sum())

    def _worst_line(self) -> float:
        """Return the largest RMS error of any row, column or slice, divided by its limit.

        In the RMS of the whole array, the other elements would dilute a fault in one row. A row may
        share a single error, such as its normaliser's, so its limit is higher.
        """
        shape, outliers = self.result.shape, self._extremes.outliers
        if len(shape) < 2 or not len(outliers):
            return 0.0
        some = self._at(evenly(min(self.result.size, BLOCK), self.result.size))
        snr = some._snr()[np.broadcast_to(some._usable, some.result.size)]
        sharp, worst = np.quantile(snr, limits.LINE_QUANTILE) if snr.size else np.inf, 0.0
        # A line can fail only in a slice whose outliers exceed the limit by enough together.
        excess = self._at(outliers).ratio ** 2 - limits.LINE_SIGMAS**2
        least = RMS_MARGIN * (2 * limits.LINE_SIGMAS + RMS_MARGIN)
        for axis, places in enumerate(np.unravel_index(outliers, shape)):
            suspects = np.flatnonzero(np.bincount(places, excess) > least)
            work = partial(self._worst_line_in, axis, suspects, sharp)
            worst = max(
                worst, *in_blocks(work, len(suspects), BLOCK * shape[axis] // self.result.size + 1)
            )
        return worst

    def _worst_line_in(self, axis: int, suspects: np.ndarray, sharp: float, place: slice) -> float:
        """The same within some slices: for all elements, and for those with an SNR from `sharp`."""
        index = (slice(None),) * axis + (suspects[place],)
        part = Measurement(self.target.at(index), self.result[index], self.largest)
        shape, worst = part.result.shape, 0.0
        others = tuple(k for k in range(len(shape)) if k != axis)
        usable = np.broadcast_to(part._usable, part.result.size)
        for chosen in (usable, usable & (part._snr() >= sharp)):
            squares = np.where(chosen, part.ratio**2, 0.0).reshape(shape)
            for along in {others, *((k,) for k in others)}:
                count = np.maximum(chosen.reshape(shape).sum(along), 1)
                limit = limits.LINE_SIGMAS + RMS_MARGIN / np.sqrt(count)
                worst = max(
                    worst, float(np.max(np.sqrt(squares.sum(along) / count) / limit, initial=0.0))
                )
        return worst

    @property
    def _usable(self) -> Any:
        """The elements that the RMS tests may use, as a mask or as True."""
        return self.checked & ~np.asarray(self.on_kink)

    @property
    def passes(self) -> bool:
        """Whether rounding explains every error."""
        return self.peak <= ELEMENT_SIGMAS and not self.biased

    @_cached
    def _rms_subsets(self) -> list[np.ndarray]:
        """The indices for the RMS test: all elements, and the subsets with the highest SNR.

        A large array is sampled. Elements with equal inputs have equal errors, so they count once.
        The choice never depends on the candidate's errors.
        """
        value, usable = self.target.value.reshape(-1), self._usable
        count = np.count_nonzero(usable) if np.ndim(usable) else value.size
        index = evenly(limits.RMS_SAMPLE, count) if count > limits.RMS_SAMPLE else np.arange(count)
        index = np.flatnonzero(usable)[index] if np.ndim(usable) else index
        index = self._ranked(index)
        sizes = [len(index) // k for k in limits.RMS_DIVISORS]
        subsets = [index[:n] for n in sizes if n >= limits.MIN_SUBSET or 0 < n == len(index)]
        # The few best elements, such as the targets of a cross entropy, may all miss the sample.
        best = self._extremes.best
        best = self._ranked(best[usable[best]] if np.ndim(usable) else best)[: limits.MIN_SUBSET]
        return subsets + [best] * (len(best) == limits.MIN_SUBSET)

    def _ranked(self, index: np.ndarray) -> np.ndarray:
        """Some elements in the order of their SNR, without zeros and without repeats."""
        value = self.target.value.reshape(-1)
        identity = abs(value[index])
        if self.inputs:
            columns = [widen(x.flat[index]) * np.pi**k for k, x in enumerate(self.inputs)]
            identity = np.sum(columns, 0)
        index = index[np.unique(identity, return_index=True)[1]]
        index = index[np.argsort(self.sigma[index] / abs(value[index]), kind="stable")]
        return index[: max(np.count_nonzero(value[index]), min(len(index), 1))]

    @property
    def unconvincing(self) -> bool:
        """Whether even the element with the best SNR has no correct digit, though it passes."""
        peak, snr, ratio, *_ = self._extremes
        above_noise = peak > RMS_SIGMAS and snr > NOISE_SIGMAS
        return bool(above_noise and ratio > limits.NO_CORRECT_DIGIT * snr)

    def _snr(self) -> np.ndarray:
        """Return |reference| / σ, with 0 where unchecked. On a kink, the range counts as noise."""
        low, high = self.target.low, self.target.high
        size, sigma = abs(self.target.value.reshape(-1)), self.sigma
        if low is not None and high is not None:
            least = np.maximum(np.maximum(low, -high), 0.0).reshape(-1)
            width = (high - low).reshape(-1) / (ELEMENT_SIGMAS + NOISE_SIGMAS)
            size, sigma = np.where(self.on_kink, (least, sigma + width), (size, sigma))
        return size / sigma if self.checked is True else np.where(self.checked, size / sigma, 0.0)

    def power(self) -> float | None:
        """Return the smallest relative error, common to all elements, that is sure to fail."""
        best_snr = self._extremes.snr
        if not best_snr > 0:
            return None
        power = (ELEMENT_SIGMAS + NOISE_SIGMAS) / best_snr
        if power > limits.REFINE_POWER_ABOVE:
            for index in self._rms_subsets:
                rms = np.sqrt(np.mean(np.square(self._at(index)._snr())))
                power = min(power, (rms_limit(len(index)) + POWER_MARGIN) / rms)
        if (bound := self.target.scale_bound) is not None:
            power = min(power, bound * limits.SCALE_POWER_MARGIN)
        return float(power)


def broken_ties(ties: Ties, gradients: list[Measurement]) -> np.ndarray:
    """Find tied elements whose gradients are each in range, but are not valid together."""
    error = np.concatenate([(m.got - m.target.value).reshape(-1) for m in gradients])
    error = np.where(np.isfinite(error), error, 0.0)
    sigma = np.concatenate([m.sigma for m in gradients])
    scaled = np.nan_to_num(error[ties.span_index] / sigma[ties.span_index])
    free = np.einsum("gmr,gm->gr", ties.span_basis, scaled)
    rest = abs(scaled - np.einsum("gmr,gr->gm", ties.span_basis, free))
    slack = limits.PROJECTION_ERROR * np.linalg.norm(scaled, axis=-1, keepdims=True)
    outside = ties.span_index[rest > ELEMENT_SIGMAS + slack]

    index, label = ties.sum_index, ties.sum_label
    if not len(index):
        return np.unique(outside)
    ranges = [(m.target.low, m.target.high) for m in gradients]
    width = np.concatenate([np.ravel(np.subtract(high, low)) for low, high in ranges])  # type: ignore[arg-type]
    share = np.minimum(limits.TIE_SHARE_SLOPE * abs(error[index]) / width[index], 1)
    own = ties.sum_sigma + sigma[index] * share
    independent = ELEMENT_SIGMAS * np.sqrt(np.bincount(label, own**2))
    allowed = np.maximum(independent, limits.TIE_SUM_SIGMAS * np.bincount(label, own))
    wrong_sum = abs(np.bincount(label, error[index])) > allowed
    return np.union1d(outside, index[wrong_sum[label]])
