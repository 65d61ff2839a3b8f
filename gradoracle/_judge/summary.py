"""Reduce the errors of one result to a few numbers, and say from those whether it passes.

`summarize` has fixed shapes and no branch on values, so it runs where the arrays are. `Summary`
adds up its results for the blocks of an array, and is plain Python.
"""

import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from gradoracle._candidate.results import Slack
from gradoracle._core import arrays, thresholds
from gradoracle._core.answers import Drifts, Target, add_slice_sums, row_sums, signal, slice_sums
from gradoracle._core.arrays import Array, Shape
from gradoracle._core.blocks import block_size, blocks, in_blocks
from gradoracle._core.formats import BFLOAT16, FLOAT32
from gradoracle._judge import limits

WINDOW = 2**20
"""The most elements of a failing array that are brought to the host, to find the cause."""


class Errors(NamedTuple):
    """Each element's error."""

    nearest: Array
    """The valid answer that is nearest to the candidate's."""
    error: Array
    """got − nearest. It is 0 where nothing can be judged, and infinite for a wrong NaN."""
    checked: Array | bool
    """Where a wrong result would fail."""
    on_kink: Array | bool
    """Where more than one answer is valid."""


def errors(xp: Any, got: Array, target: dict[str, Array], largest: float) -> Errors:
    """Compare a result with the arrays of its target. A kernel may saturate at `largest`."""
    nearest = value = target["value"]
    got = got.astype(value.dtype if got.dtype.kind != "c" else np.result_type(value.dtype, 1j))
    finite, checked, on_kink = xp.isfinite(got), True, False
    if "low" in target:
        low, high = target["low"], target["high"]
        end = xp.where(abs(got - low) <= abs(got - high), low, high)
        nearest = xp.where(target.get("endpoints_only", False), end, xp.clip(got.real, low, high))
        nearest, on_kink = xp.where(xp.isnan(nearest), value, nearest), low < high
    error = xp.where(finite, got - nearest, np.inf)
    if "may_be_nonfinite" in target:
        checked = finite | ~target["may_be_nonfinite"]
        error = xp.where(checked, error, 0.0)
    if "unchecked" in target:
        is_defined = xp.isfinite(nearest) & xp.isfinite(target["sigma"])
        unjudged = ~is_defined | target.get("no_reference", False)
        if got.dtype.kind == "f":
            unjudged |= finite & (abs(nearest) > largest) & (got * xp.sign(nearest) >= largest)
        error, checked = xp.where(unjudged, 0.0, error), checked & ~target["unchecked"]
    return Errors(nearest, error, checked, on_kink)


def summarize(
    xp: Any,
    got: Array,
    target: dict[str, Array],
    beside: Array | None,
    slack: Slack,
    limit: float,
    *,
    largest: float,
) -> tuple[dict[str, Array], dict[str, Array], list[Array]]:
    """Return a block's peaks, its counts, and the sums over its slices that `limits` needs."""
    value, sigma = target["value"], target["sigma"]
    _, error, checked, on_kink = errors(xp, got, target, largest)
    error = error / (slack.factor * sigma + slack.absolute)
    ratio, weight = abs(error), signal(xp, value, sigma)
    if "unchecked" in target:
        ratio = xp.where(ratio > 0, ratio, 0.0)  # 0 / ∞ and 0 / NaN
    usable = (value != 0) & checked & xp.logical_not(on_kink)
    error, weight = xp.where(usable & (ratio < 1e6), error, 0.0), xp.where(usable, weight, 0.0)
    size, best, width = abs(weight), abs(weight), sigma
    counts = {"failing": ratio > limit}
    if checked is not True:
        counts["unchecked"] = ~xp.broadcast_to(checked, value.shape)
        counts["nonfinite"] = ~xp.isfinite(value)
        counts["undefined"] = xp.isnan(value)
    if "no_reference" in target:
        counts["no_reference"] = target["no_reference"]
    if "may_be_nonfinite" in target:
        counts["nan_for_zero"] = target["may_be_nonfinite"] & ~xp.isfinite(got) & (value == 0)
    if "low" in target:
        low, high = target["low"], target["high"]
        # The range of valid answers counts as noise.
        width = sigma + (high - low) / (thresholds.ELEMENT_SIGMAS + thresholds.LIKELY_SIGMAS)
        least = xp.maximum(xp.maximum(low, -high), 0.0)
        best = xp.where(on_kink & checked, least / width, best)
        counts["on_kink"] = on_kink
        singular = target.get("no_reference", False) & xp.isfinite(value)
        counts["unchecked_kink"] = (on_kink & target.get("unchecked", False)) | singular
    if "nonzero" in target:
        is_zero = xp.broadcast_to(got == 0, value.shape)
        is_evident = xp.sum(target["nonzero"], -1) >= thresholds.MIN_GROUP
        counts["lost_rows"] = xp.all(is_zero, -1) & is_evident
    along = (error * xp.conj(weight)).real if weight.dtype.kind == "c" else error.real * weight
    # A signal is at most 1 / unit roundoff, so below float64 its square fits float32.
    dtype = np.float32 if xp is not np and largest <= FLOAT32.largest else size.dtype
    each = usable, abs(error) ** 2, along, size * size, size, ratio, best
    terms = xp.stack([x.astype(dtype) for x in each])  # XLA reduces one array faster than seven.
    peaks = dict(zip(("peak", "best"), xp.max(terms, tuple(range(1, terms.ndim)), initial=0.0)[5:]))
    peaks["widest"] = xp.max(xp.where(checked, width, 0.0), initial=0.0)
    peaks["largest"] = xp.max(xp.where(usable, abs(value), 0.0), initial=0.0)
    if value.ndim > 2:  # In a matrix, the rows and columns are the slices.
        for name, axis in ("row", -1), ("column", -2):
            lines = limits.excess(xp, xp.sum(terms, axis)[:5], thresholds.SHARED_IN_SLICE)
            peaks[name] = xp.max(lines, initial=0.0)
    counts = {name: xp.sum(mask, dtype=np.int32) for name, mask in counts.items()}
    if beside is not None:
        # An eager kernel absorbs a term of less than one rounding, in every element alike.
        absorbed = BFLOAT16.unit * xp.sum(terms, -1)[4] / value.shape[-1] ** 0.5
        rows = xp.maximum(abs(row_sums(xp, error.real, beside)) - absorbed, 0.0).reshape(2, -1)
        counts["rows"] = np.int32(rows.shape[1])
        counts["row_sums"], counts["signed_row_sums"] = xp.sum(rows * rows, 1)
    return peaks, counts, [sums[:5] for sums in slice_sums(xp, terms, value.ndim)]


class Slope(NamedTuple):
    """A relative error that the elements of a group share, and that rounding does not explain."""

    slope: float
    limit: float
    axis: int | None
    position: int
    """The group is this slice along that axis, or the whole array."""


@dataclass(eq=False)
class Summary:
    """The errors of one result, as far as its target has been seen."""

    shape: Shape
    largest: float
    """The largest number of the array's format, at which a kernel may saturate."""
    slack: Slack = field(default_factory=Slack)
    beside: Array | None = None
    """For a gradient, its input."""
    seen: int = 0
    """How many elements have been compared."""
    peaks: dict[str, float] = field(default_factory=dict)
    """The largest error / σ ("peak"), signal ("best"), and excess of a "row" or a "column"."""
    counts: Counter[str] = field(default_factory=Counter)
    """The totals of `summarize`, most of which count elements."""
    sums: tuple[np.ndarray, ...] = ()
    drifts: Drifts | None = None
    has_ranges: bool = False
    tied: np.ndarray | None = None
    """The elements of `window` that are each in range, but not valid together."""
    window: Target | None = None
    """The piece of the target in which the result is worst."""
    _worst: tuple[float, ...] = ()

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def checked(self) -> int:
        return self.seen - self.counts["unchecked"]

    def add(self, got: Array | None, target: Target) -> None:
        """Compare a piece of the target with that piece of the whole result."""
        device = arrays.device_of(target.value)
        places = blocks(target.value.shape, block_size(device))
        inputs = self.beside if target.drifts and target.drifts.rows is not None else None

        def work(numbers: slice) -> Any:
            block = target.block(places[numbers.start])
            own = np.zeros((), block.value.dtype) if got is None else arrays.cut(got, block.place)
            beside = None if inputs is None else arrays.cut(inputs, block.place)
            own, beside = (x if device or x is None else np.asarray(x) for x in (own, beside))
            given = own, block.arrays(), beside, self.slack, limits.element_limit(self.size)
            return block.place, arrays.measure(summarize, *given, largest=self.largest)

        for inner, (place, (peaks, counts, sums)) in zip(places, in_blocks(work, len(places), 1)):
            for name, peak in peaks.items():
                self.peaks[name] = max(self.peaks.get(name, 0.0), float(peak))
            for name, count in counts.items():
                self.counts[name] += count.item()
            self.sums = add_slice_sums(self.sums, sums, place, self.shape)
            count, squares, *_ = sums[0][:, 0]
            peak = float(peaks["peak"]) if counts["failing"] else 0.0
            worst = peak, float(counts.get("lost_rows", 0)), squares / max(count, 1)
            if worst > self._worst and self.tied is None:
                self._worst = worst
                self.window = target if target.value.size <= WINDOW else target.block(inner)
        if target.drifts:
            self.drifts = target.drifts.added_to(self.drifts, target.place, self.shape)
        self.seen += target.value.size
        self.has_ranges |= target.low is not None

    @property
    def passes(self) -> bool:
        """Whether rounding explains every error."""
        if self.counts["failing"] or self.counts["lost_rows"] or self.tied is not None:
            return False
        return not (self.is_biased or self.slope or self.lacks_a_sum)

    @property
    def lacks_a_sum(self) -> bool:
        """Whether the errors in each row add up to more than those of the oracle's runs do."""
        if not self.drifts or self.drifts.rows is None or not self.counts["rows"]:
            return False
        squares = [self.counts["row_sums"], self.counts["signed_row_sums"]]
        return bool(np.any(squares > limits.row_limit(self.drifts.rows, self.counts["rows"])))

    def _slope_limits(self) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Yield the sums of the whole and of the slices along each axis, with their limits."""
        for sums, drifts in zip(self.sums, self.drifts.along if self.drifts else ()):
            sums, drifts = sums.astype(float), drifts.astype(float)
            drifts = drifts * sums[3] if self.drifts and self.drifts.are_slopes else drifts
            with np.errstate(all="ignore"):
                most = limits.measured_slope_limit(sums, drifts)
            yield sums, most

    @property
    def is_biased(self) -> bool:
        """Whether the errors of some group are too large together, for their σ."""
        if self.peaks.get("peak", 0.0) <= thresholds.SHARED_IN_ARRAY:
            return False
        whole, *slices = self.sums
        found = [limits.excess(np, whole, thresholds.SHARED_IN_ARRAY).max()]
        found += [limits.excess(np, sums, thresholds.SHARED_IN_SLICE).max() for sums in slices]
        return max(*found, self.peaks.get("row", 0.0), self.peaks.get("column", 0.0)) > 1

    @property
    def slope(self) -> Slope | None:
        """The slope of the whole array, or else of a slice, that the oracle's runs rule out."""
        worst, found = 1.0, None
        for axis, (sums, most) in enumerate(self._slope_limits(), -1):
            slopes = sums[2] / np.maximum(sums[3], 1e-300)
            over = np.where(slopes != 0, abs(slopes) / most, 0.0)
            if over.size and over[k := int(over.argmax())] > worst:
                worst, found = over[k], Slope(slopes[k], most[k], None if axis < 0 else axis, k)
                if axis < 0:
                    break
        return found

    @property
    def power(self) -> float | None:
        """The smallest relative error, common to all elements, that is sure to fail."""
        if not (best := self.peaks.get("best", 0.0)) > 0:
            return None
        power = (limits.element_limit(self.size) + thresholds.LIKELY_SIGMAS) / best
        whole = self.sums[0].astype(float)
        if (energy := whole[3, 0]) > 0:
            most = limits.slope_limit(whole, thresholds.SHARED_IN_ARRAY)[0]
            if self.drifts:
                most = min(most, next(self._slope_limits())[1][0])
            own = min(abs(whole[2, 0]) / energy, most)
            power = min(power, most + own + thresholds.LIKELY_SIGMAS / math.sqrt(energy))
        return float(f"{power * 1.005:.3g}")  # Rounded up, so that stored bounds give the same.

    @property
    def element_power(self) -> float | None:
        """The smallest error in any one element that is sure to fail, over the largest element."""
        if not (largest := self.peaks.get("largest")):
            return None
        sigmas = limits.element_limit(self.size) + thresholds.LIKELY_SIGMAS
        return sigmas * self.peaks["widest"] / largest
