"""Run a failing candidate again on changed cotangents and inputs, to see what it depends on."""

from collections.abc import Callable, Sequence
from copy import copy
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from gradoracle._candidate.candidate import Candidate
from gradoracle._candidate.uses import Use
from gradoracle._core import arrays, bits
from gradoracle._core.arrays import Array, to_data
from gradoracle._core.case import Arrays, Part
from gradoracle._core.formats import widen
from gradoracle._diagnosis.patterns import signed_error
from gradoracle._diagnosis.window import Window

_FACTOR = 0.8125  # Not a power of two, so that every rounding falls differently.


class Experiments:
    """Experiments on one result that failed under `cotangents`, in each of which it is linear."""

    def __init__(
        self, candidate: Candidate, cotangents: tuple[Arrays, ...], part: Part, window: Window
    ) -> None:
        self.candidate, self.part, self.window = candidate, part, window
        self.cotangents = cotangents[: part.order]
        self.last = self.cotangents[-1] if part.order else ()

    def run(self, cotangents: Sequence[Arrays] = (), uses: Sequence[Use] = ()) -> Window:
        """Compute the result again. It is NaN if the kernel refuses what it is given."""
        try:
            if not self.part.order:
                return self.window.on(self.candidate.values(uses)[self.part.output or 0])
            found = self.candidate.reverse(cotangents or self.cotangents, uses)
            return self.window.on(found[self.part])
        except Exception:
            return replace(self.window, got=np.full(self.window.got.shape, np.nan))

    def _under(self, last: Arrays) -> np.ndarray:
        return self.run([*self.cotangents[:-1], last]).got.reshape(-1)

    def _changed(self, change: Callable[[Array], Array], only: int | None) -> Arrays:
        return tuple(change(v) if only in (None, k) else v for k, v in enumerate(self.last))

    def _ignores(self, change: Callable[[Array], Array], only: int | None = None) -> bool:
        changed = self._changed(change, only)
        if all(arrays.measure(_are_equal, *pair) for pair in zip(changed, self.last)):
            return False
        moved = abs(self._under(changed) - self.window.got.reshape(-1))
        return bool(np.all(moved <= np.minimum(self.window.sigma, self.window.error.max() / 8)))

    def ignores_cotangents(self) -> bool:
        """Whether the gradient stays the same when the cotangents change."""
        return self._ignores(partial(_times, -_FACTOR))

    def ignored_output(self) -> int | None:
        """Find one of several cotangents that the gradient does not depend on."""
        several = range(len(self.last) if len(self.last) > 1 and self.part.order == 1 else 0)
        return next((k for k in several if self._ignores(partial(_times, -_FACTOR), k)), None)

    def ignored_tail(self) -> int | None:
        """Find an axis of the cotangent whose last slice the gradient does not depend on."""
        axes = (axis for axis, n in enumerate(self.last[0].shape) if n > 1)
        return next((a for a in axes if self._ignores(partial(_negate_last, a), 0)), None)

    def is_rounding(self, failing: np.ndarray) -> bool:
        """Whether the error is not linear in the cotangent, or not smooth in the inputs.

        A wrong formula is both. The error of a narrow format jumps at the slightest change.
        """
        window, got = self.window, self.window.got.reshape(-1)
        error, sigma = abs(signed_error(window).reshape(-1))[failing], window.sigma[failing]

        def rivals_the_error(change: np.ndarray, noise: float) -> bool:
            change = abs(change)[failing]
            return bool(np.mean((change > error / 3) & (change > noise * sigma)) > 0.25)

        scaled = self._changed(partial(_times, _FACTOR), None)
        if scaled and rivals_the_error(self._under(scaled) / _FACTOR - got, 1.5):
            return True
        # A second difference with this step is about 1/256 of a smooth function's relative error.
        relative = np.median(error / np.maximum(abs(got[failing]), error))
        sides = [self._moved(sign * relative**0.5 / 16) for sign in (1, -1)]
        return bool(relative < 0.05) and rivals_the_error(sides[0] + sides[1] - 2 * got, 4)

    def _moved(self, step: float) -> np.ndarray:
        """The result with the inputs moved at random. Opposite steps are exactly opposite."""
        moved, inputs = copy(self.candidate), list(self.candidate.job.inputs)
        for i in moved.case.wrt:
            values = arrays.run(_shifted, moved.case.inputs[i], np.uint32(i), step)
            inputs[i] = to_data(values, None, inputs[i].device, moved.bits)
        moved.job = moved.job._replace(inputs=inputs)
        return Experiments(moved, self.cotangents, self.part, self.window).run().got.reshape(-1)


def _shifted(xp: Any, x: Array, seed: Array, step: float) -> Array:
    wide, draws = widen(x), bits.uniform(xp, x.shape, seed).astype(float)
    outward = xp.asarray(wide * (1 + abs(step) * (1 + abs(draws)) / 2), x.dtype)
    shift = (widen(outward) - wide) * xp.sign(draws * step)
    return xp.asarray(wide + xp.nan_to_num(shift), x.dtype)


def _are_equal(xp: Any, a: Array, b: Array) -> Array:
    return xp.all(a == b)


def _product(xp: Any, v: Array, factors: Array) -> Array:
    return xp.asarray(widen(v) * factors, v.dtype)


def _times(factors: float | np.ndarray, v: Array) -> Array:
    return arrays.run(_product, v, factors)


def _negate_last(axis: int, v: Array) -> Array:
    signs = np.ones(v.shape[axis])
    signs[-1] = -1
    return _times(signs.reshape(-1, *[1] * (v.ndim - axis - 1)), v)
