"""Hold one array against its target: the element test, the RMS test and the test of ties."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple, TypeVar

import numpy as np

from gradoracle._core.answers import ELEMENT_SIGMAS, Target, Ties
from gradoracle._core.blocks import BLOCK, in_blocks
from gradoracle._core.case import Arrays
from gradoracle._core.formats import widen

T = TypeVar("T")

_RMS_SIGMAS = 2.0
_NOISE_SIGMAS = 3.0
"""The most that a sound kernel's own error can hide of a fault, in one element."""
_SAMPLE = 4096


def _rms_limit(count: int) -> float:
    return _RMS_SIGMAS + 6 / np.sqrt(count)


def _flat(mask: np.ndarray | None) -> Any:
    return np.False_ if mask is None else mask.reshape(-1)


class _lazy(cached_property[T]):
    """Without the lock that, until Python 3.12, makes the threads of all blocks take turns."""

    def __get__(self, instance: Any, owner: Any = None) -> T:  # type: ignore[override]
        if instance is None:
            return self  # type: ignore[return-value]
        value = vars(instance)[self.attrname] = self.func(instance)
        return value


class _Extremes(NamedTuple):
    peak: float
    """The largest error / σ."""
    sharpness: float
    """The largest |reference| / σ."""
    ratio: float
    """error / σ at that sharpest element."""


@dataclass(frozen=True, eq=False)
class Measurement:
    """The errors of one array, flattened.

    What a pass needs is found block by block. Only a failure needs arrays of the full size.
    """

    target: Target
    result: np.ndarray
    """What the candidate gave, of the target's shape."""
    largest: float
    """The largest number of the array's format, at which a kernel may saturate."""
    inputs: Arrays = ()
    """The inputs, if each element of the array depends on its own alone."""

    @_lazy
    def got(self) -> np.ndarray:
        """The result in float64."""
        return widen(self.result)

    def _at(self, index: Any) -> "Measurement":
        return Measurement(
            self._flat_target.at(index), self.result.reshape(-1)[index], self.largest
        )

    @_lazy
    def _flat_target(self) -> Target:
        return self.target.map_arrays(lambda array: array.reshape(-1))

    @_lazy
    def nearest(self) -> np.ndarray:
        """For each element, the valid answer that is nearest to the candidate's."""
        target, got = self.target, self.got.reshape(-1)
        if target.low is None or target.high is None:
            return target.value.reshape(-1)
        low, high = target.low.reshape(-1), target.high.reshape(-1)
        end = np.where(abs(got - low) <= abs(got - high), low, high)
        nearest = np.where(_flat(target.endpoints_only), end, np.clip(got.real, low, high))
        return np.where(np.isnan(nearest), target.value.reshape(-1), nearest)

    @_lazy
    def error(self) -> np.ndarray:
        """|got − nearest|. Zero where nothing can be judged, and infinite for a NaN that can."""
        got, nearest, target = self.got.reshape(-1), self.nearest, self.target
        error = abs(got - nearest)
        if target.unchecked is None and error.max(initial=0.0) < np.inf:
            return error
        if got.dtype.kind == "f":
            saturated = (abs(nearest) > self.largest) & (got * np.sign(nearest) >= self.largest)
            error = np.where(saturated, 0.0, error)
        error = np.where(
            np.isfinite(got), error, np.where(_flat(target.may_be_nonfinite), 0.0, np.inf)
        )
        unjudged = ~np.isfinite(nearest) | ~np.isfinite(self.sigma) | _flat(target.no_reference)
        return np.where(unjudged, 0.0, error)

    @property
    def sigma(self) -> np.ndarray:
        """Each element's σ."""
        return self.target.sigma.reshape(-1)

    @_lazy
    def ratio(self) -> np.ndarray:
        """error / σ."""
        ratio = self.error / self.sigma
        return ratio if self.target.unchecked is None else np.where(self.error == 0, 0.0, ratio)

    @_lazy
    def checked(self) -> Any:
        """Where the candidate has been put to a real test, or True for everywhere."""
        target = self.target
        checked = True if target.unchecked is None else ~_flat(target.unchecked)
        if target.may_be_nonfinite is not None:
            checked = checked & ~(
                _flat(target.may_be_nonfinite) & ~np.isfinite(self.result.reshape(-1))
            )
        return checked

    @property
    def count(self) -> int:
        """How many elements are checked."""
        return self.result.size if self.checked is True else int(np.count_nonzero(self.checked))

    @_lazy
    def on_kink(self) -> Any:
        """Where more than one answer is valid."""
        target = self.target
        return False if target.low is None else (target.low < target.high).reshape(-1)

    @_lazy
    def _extremes(self) -> _Extremes:
        if self.result.size <= BLOCK:
            return self._own_extremes()
        blocks = in_blocks(lambda place: self._at(place)._own_extremes(), self.result.size)
        peak = np.max([block.peak for block in blocks])
        return blocks[np.argmax([block.sharpness for block in blocks])]._replace(peak=peak)

    def _own_extremes(self) -> _Extremes:
        if not self.result.size:
            return _Extremes(0.0, 0.0, 0.0)
        sharpness = self._sharpness()
        k = sharpness.argmax()
        return _Extremes(self.ratio.max(), sharpness[k], self.ratio[k])

    @property
    def peak(self) -> float:
        """The largest error / σ."""
        return float(self._extremes.peak)

    @_lazy
    def biased(self) -> bool:
        """Whether the errors, each within its bound, are too large together."""
        if self.peak <= _RMS_SIGMAS:
            return False
        for index in self._panels:
            if np.sqrt(np.mean(np.square(self._at(index).ratio))) > _rms_limit(len(index)):
                return True
        return self.peak > _NOISE_SIGMAS and self._worst_line() > 1

    def _worst_line(self) -> float:
        """The RMS test for each row, column and slice, as a share of its limit.

        The other elements would dilute a fault in one line. A line may share one error, such as
        its normaliser's, so the limit starts from that of one element.
        """
        shape, worst = self.result.shape, 0.0
        usable = np.broadcast_to(self.checked & ~np.asarray(self.on_kink), self.result.size)
        if len(shape) < 2 or not usable.any():
            return worst
        sharpness = abs(self.target.value.reshape(-1)) / self.sigma
        axes = range(len(shape))
        lines = {(k,) for k in axes} | {tuple(j for j in axes if j != k) for k in axes}
        for chosen in (usable, usable & (sharpness >= np.quantile(sharpness[usable], 0.75))):
            squares = np.where(chosen, self.ratio**2, 0.0).reshape(shape)
            for along in lines:
                count = np.maximum(chosen.reshape(shape).sum(along), 1)
                rms = np.sqrt(squares.sum(along) / count)
                worst = max(worst, float(np.max(rms / (_NOISE_SIGMAS + 6 / np.sqrt(count)))))
        return worst

    @property
    def passes(self) -> bool:
        """Whether rounding explains every error."""
        return self.peak <= ELEMENT_SIGMAS and not self.biased

    @_lazy
    def _panels(self) -> list[np.ndarray]:
        """The sets of elements whose RMS is tested: all, and the sharpest quarter and sixteenth.

        A sample stands for a large array. Elements that repeat one computation repeat one error,
        and count once. Which elements are chosen never depends on the candidate's errors.
        """
        value, usable = self.target.value.reshape(-1), self.checked & ~np.asarray(self.on_kink)
        count = np.count_nonzero(usable) if np.ndim(usable) else value.size
        index = np.arange(min(count, _SAMPLE))
        if count > _SAMPLE:
            # Steps of the golden ratio meet all rows and columns alike.
            index = (index * 0.6180339887498949 % 1 * count).astype(int)
        index = np.flatnonzero(usable)[index] if np.ndim(usable) else index
        identity = abs(value[index])
        if self.inputs:
            columns = [widen(x.flat[index]) * np.pi**k for k, x in enumerate(self.inputs)]
            identity = np.sum(columns, 0)
        index = index[np.unique(identity, return_index=True)[1]]
        index = index[np.argsort(self.sigma[index] / abs(value[index]), kind="stable")]
        index = index[: max(np.count_nonzero(value[index]), min(len(index), 1))]
        sizes = [
            len(index),
            *(len(index) // share for share in (4, 16) if len(index) >= 32 * share),
        ]
        return [index[:size] for size in sizes if size]

    @property
    def unconvincing(self) -> bool:
        """Whether the sharpest element stands above its noise, and still has no right digit."""
        peak, sharpness, ratio = self._extremes
        return bool(peak > _RMS_SIGMAS and sharpness > _NOISE_SIGMAS and ratio > 0.9 * sharpness)

    def _sharpness(self) -> np.ndarray:
        """|reference| / σ, and 0 where an element proves nothing."""
        sharpness = abs(self.target.value.reshape(-1)) / self.sigma
        if self.checked is True and self.on_kink is False:
            return sharpness
        return np.where(self.checked & ~np.asarray(self.on_kink), sharpness, 0.0)

    def power(self) -> float | None:
        """The smallest error, as a share of every element, that is sure to fail."""
        sharpest = self._extremes.sharpness
        if not sharpest > 0:
            return None
        power = (ELEMENT_SIGMAS + _NOISE_SIGMAS) / sharpest
        if power > 1e-4:  # Below that, a finer figure is not worth a sort.
            for index in self._panels:
                rms = np.sqrt(np.mean(np.square(self._at(index)._sharpness())))
                power = min(power, (_rms_limit(len(index)) + 1.5) / rms)
        return float(power)


def broken_ties(ties: Ties, gradients: list[Measurement]) -> np.ndarray:
    """The elements, in the joined gradients, that each lie in range but are not valid together."""
    error = np.concatenate([(m.got - m.target.value).reshape(-1) for m in gradients])
    error = np.where(np.isfinite(error), error, 0.0)
    sigma = np.concatenate([m.sigma for m in gradients])
    whitened = np.nan_to_num(error[ties.span_index] / sigma[ties.span_index])
    free = np.einsum("gmr,gm->gr", ties.span_basis, whitened)
    rest = abs(whitened - np.einsum("gmr,gr->gm", ties.span_basis, free))
    # Projecting in float64 has an error of its own, which matters if the candidate is as precise.
    slack = 2.0**-48 * np.linalg.norm(whitened, axis=-1, keepdims=True)
    outside = ties.span_index[rest > ELEMENT_SIGMAS + slack]

    index, label = ties.sum_index, ties.sum_label
    if not len(index):
        return np.unique(outside)
    ranges = [(m.target.low, m.target.high) for m in gradients]
    width = np.concatenate([np.ravel(np.subtract(high, low)) for low, high in ranges])  # type: ignore[arg-type]
    own = ties.sum_sigma + sigma[index] * np.minimum(3 * abs(error[index]) / width[index], 1)
    # Equal shares are rounded alike, so their errors may add up in full.
    allowed = np.maximum(
        ELEMENT_SIGMAS * np.sqrt(np.bincount(label, own**2)), 2 * np.bincount(label, own)
    )
    leaking = abs(np.bincount(label, error[index])) > allowed
    return np.union1d(outside, index[leaking[label]])
