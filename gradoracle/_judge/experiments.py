"""Run a failing candidate again on changed cotangents and inputs, to see what it depends on."""

from collections.abc import Callable, Iterator
from copy import copy
from functools import partial

import numpy as np

from gradoracle._candidate.observe import Observer
from gradoracle._core.arrays import to_data
from gradoracle._core.case import Arrays, Part
from gradoracle._core.formats import widen
from gradoracle._judge.measure import Measurement
from gradoracle._judge.patterns import signed_error

_FACTOR = 0.8125  # Not a power of two, so that every rounding falls differently.


class Experiments:
    """Experiments on one gradient that failed under `cotangents`, in each of which it is linear."""

    def __init__(
        self, candidate: Observer, cotangents: tuple[Arrays, ...], part: Part, measured: Measurement
    ) -> None:
        self.candidate, self.part, self.measured = candidate, part, measured
        *self.earlier, self.last = cotangents[: part.order]

    def _run(self, last: Arrays, candidate: Observer | None = None) -> np.ndarray:
        """Return the gradient, flat, or NaN if the kernel refuses what it is given."""
        try:
            got = (candidate or self.candidate).reverse([*self.earlier, last])[self.part]
            return widen(np.zeros(1) if got is None else got).reshape(-1) + 0 * self.measured.sigma
        except Exception:
            return np.full(self.measured.sigma.shape, np.nan)

    def _changed(self, change: Callable[[np.ndarray], np.ndarray], only: int | None) -> Arrays:
        return tuple(
            np.asarray(change(widen(v).copy()), v.dtype) if only in (None, k) else v
            for k, v in enumerate(self.last)
        )

    def _ignores(self, change: Callable[[np.ndarray], np.ndarray], only: int | None = None) -> bool:
        changed = self._changed(change, only)
        if all(map(np.array_equal, changed, self.last)):
            return False
        moved = abs(self._run(changed) - self.measured.got.reshape(-1))
        return bool(np.all(moved <= np.minimum(self.measured.sigma, self.measured.error.max() / 8)))

    def ignores_cotangents(self) -> bool:
        """Whether the gradient stays the same when the cotangents change."""
        return self._ignores(lambda v: -_FACTOR * v)

    def ignored_output(self) -> int | None:
        """Find one of several cotangents that the gradient does not depend on."""
        several = range(len(self.last) if len(self.last) > 1 and self.part.order == 1 else 0)
        return next((k for k in several if self._ignores(lambda v: -_FACTOR * v, k)), None)

    def _axes(self) -> Iterator[int]:
        return (axis for axis, n in enumerate(self.last[0].shape) if n > 1)

    def single_slice(self) -> int | None:
        """Find an axis of the cotangent of which the gradient uses only the first or last slice."""
        ends = [(axis, end) for axis in self._axes() for end in (slice(1, None), slice(-1))]
        return next((a for a, rest in ends if self._ignores(partial(_negate, a, rest), 0)), None)

    def ignored_tail(self) -> int | None:
        """Find an axis of the cotangent whose last slice the gradient does not depend on."""
        last = slice(-1, None)
        return next((a for a in self._axes() if self._ignores(partial(_negate, a, last), 0)), None)

    def is_rounding(self, failing: np.ndarray) -> bool:
        """Whether the error is not linear in the cotangent, or not smooth in the inputs.

        A wrong formula is both. The error of a narrow format jumps at the slightest change.
        """
        measured, got = self.measured, self.measured.got.reshape(-1)
        error, sigma = abs(signed_error(measured).reshape(-1))[failing], measured.sigma[failing]

        def rivals_the_error(change: np.ndarray, noise: float) -> bool:
            change = abs(change)[failing]
            return bool(np.mean((change > error / 3) & (change > noise * sigma)) > 0.25)

        scaled = self._run(self._changed(lambda v: _FACTOR * v, None))
        if rivals_the_error(scaled / _FACTOR - got, 1.5):
            return True
        # A second difference with this step is about 1/256 of a smooth function's relative error.
        relative = np.median(error / np.maximum(abs(got[failing]), error))
        sides = [self._run(self.last, self._moved(sign * relative**0.5 / 16)) for sign in (1, -1)]
        return bool(relative < 0.05) and rivals_the_error(sides[0] + sides[1] - 2 * got, 4)

    def _moved(self, step: float) -> Observer:
        """The candidate with its inputs moved at random. Opposite steps are exactly opposite."""
        moved, random = copy(self.candidate), np.random.default_rng(0)
        inputs = list(moved.job.inputs)
        for i in moved.case.wrt:
            x = moved.case.inputs[i]
            wide = widen(x)
            outward = np.asarray(wide * (1 + abs(step) * random.uniform(0.5, 1, x.shape)), x.dtype)
            shift = (widen(outward) - wide) * random.choice([-1, 1], x.shape) * np.sign(step)
            values = np.asarray(wide + np.nan_to_num(shift), x.dtype)
            inputs[i] = to_data(values, None, inputs[i].device, moved.bits)
        moved.job = moved.job._replace(inputs=inputs)
        return moved


def _negate(axis: int, which: slice, v: np.ndarray) -> np.ndarray:
    v[(slice(None),) * axis + (which,)] *= -1
    return v
