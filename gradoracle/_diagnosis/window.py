"""`Window`: a result beside its target in NumPy, all of it or the block where it is worst."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from gradoracle._core import arrays
from gradoracle._core.answers import Target
from gradoracle._core.arrays import Array, Shape
from gradoracle._core.formats import widen
from gradoracle._judge.summary import Errors, Summary, errors


@dataclass(frozen=True, eq=False)
class Window:
    """The errors of a result, element by element, as one-dimensional arrays."""

    target: Target
    got: np.ndarray
    """The candidate's array in float64, in the target's shape."""
    largest: float
    """The largest number of the array's format."""
    whole: Shape
    """The shape of the whole array."""

    @classmethod
    def of(cls, got: Array | None, summary: Summary) -> "Window":
        """The window on a result where its summary is worst."""
        assert summary.window
        target = summary.window.map_arrays(lambda array: widen(np.asarray(array)))
        factor, absolute = summary.slack
        if (factor, absolute) != (1, 0):
            target = replace(target, sigma=factor * target.sigma + absolute, drifts=None)
        return cls(target, target.value, summary.largest, summary.shape).on(got)

    def on(self, got: Array | None) -> "Window":
        """The same window on another result for the whole array."""
        return replace(self, got=np.zeros(self.got.shape) if got is None else self.take(got))

    def take(self, array: Array) -> np.ndarray:
        """The window's block of any array that has the result's whole shape."""
        return widen(np.asarray(arrays.cut(array, self.target.place)))

    @property
    def start(self) -> list[int]:
        """The index of the window's first element in the whole array."""
        return arrays.starts(self.target.place, self.got)

    @cached_property
    def passes(self) -> bool:
        """Whether rounding explains every error in the window."""
        summary = Summary(self.got.shape, self.largest)
        summary.add(self.got, replace(self.target, place=()))
        return summary.passes

    @cached_property
    def _errors(self) -> Errors:
        found = errors(np, self.got, self.target.arrays(), self.largest)
        return Errors(*(x if type(x) is bool else np.ravel(x) for x in found))

    @property
    def nearest(self) -> np.ndarray:
        """For each element, the valid answer that is nearest to the candidate's."""
        return self._errors.nearest

    @cached_property
    def error(self) -> np.ndarray:
        """|got − nearest|. It is 0 where nothing can be judged, and infinite for a wrong NaN."""
        return abs(self._errors.error)

    @property
    def sigma(self) -> np.ndarray:
        return np.ravel(self.target.sigma)

    @cached_property
    def ratio(self) -> np.ndarray:
        """error / σ."""
        return np.where(self.error == 0, 0.0, self.error / self.sigma)

    @property
    def checked(self) -> Any:
        """A mask of the elements at which a wrong result would fail, or True for all of them."""
        return self._errors.checked

    @property
    def on_kink(self) -> Any:
        """A mask of the elements that have more than one valid answer, or False."""
        return self._errors.on_kink

    @property
    def relative_error(self) -> float:
        """The norm of the errors over that of the reference."""
        value = np.ravel(self.target.value)
        size = np.linalg.norm(value[np.isfinite(value)])
        return float(np.linalg.norm(self.error) / size) if size else 0.0
