"""A function whose loops stop on a tolerance, compiled in float64 for finite differences."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import jax
import numpy as np

from gradoracle._core.formats import has_format, widen
from gradoracle._core.op import Point
from gradoracle._derivatives.replay.paths import Follower, Variation
from gradoracle._graph.settings import own_settings
from gradoracle._graph.types import Array, Jaxpr

_SAME_RESULT = 1e-5
"""A float32 result is this close to that of float64, unless a loop has turned once more or less."""
_STEP = 1e-6
"""The relative step of a difference. Few loops change their length over it."""
_SHRINKING, _ERROR_PER_CHANGE = 0.9, 100
"""Steps that are a tenth shorter remove a tenth of a value's error or more, and a gradient may err
ten times as much as the value."""
_LARGEST_CHANGE = 1e-3
"""A number that changes the result by more is no step size."""


def _joined(arrays: Sequence[Any]) -> np.ndarray:
    return np.concatenate([widen(np.ravel(y)) for y in arrays if has_format(y.dtype)])


@np.errstate(all="ignore")
def _distance(a: np.ndarray, b: np.ndarray) -> float:
    """The largest error of `a`, relative to each element of `b` or to the typical one."""
    a, b = a[used := np.isfinite(b)], b[used]
    return float(np.max(abs(a - b) / np.maximum(abs(b), abs(b).mean()), initial=0.0))


@dataclass
class Solver:
    """`outputs` are those of the real run, which the follower's path is from."""

    follower: Follower
    jaxpr: Jaxpr
    point: Point
    outputs: Sequence[Array]

    @property
    def _inputs(self) -> list[np.ndarray]:
        return [widen(np.asarray(x)) for x in self.point.inputs]

    def _compiled(self, *, is_pinned: bool) -> Callable[..., list[np.ndarray]]:
        @jax.jit
        def function(variation: Variation, *inputs: Array) -> list[Array]:
            follower = replace(self.follower, is_pinned=is_pinned, variation=variation)
            return follower(self.jaxpr, *inputs)

        @own_settings()
        def run(inputs: Sequence[np.ndarray], **changes: Any) -> list[np.ndarray]:
            outputs = function(Variation(**changes), *inputs)
            return [np.array(y) for y in outputs if has_format(y.dtype)]

        return run

    @cached_property
    def _run(self) -> Callable[..., list[np.ndarray]]:
        """Its loops obey their tests, unless in float64 those lead to another result."""

        def miss(run: Callable[..., list[np.ndarray]]) -> float:
            return np.nan_to_num(_distance(_joined(run(self._inputs)), real), nan=np.inf)

        real, free = _joined(self.outputs), self._compiled(is_pinned=False)
        if miss(free) <= _SAME_RESULT:
            return free
        pinned = self._compiled(is_pinned=True)
        return pinned if miss(pinned) < miss(free) / 10 else free

    def run(self, inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
        """The floating outputs, as in `BlackBox`."""
        return self._run(inputs)

    def error(self, most: float) -> float:
        """Estimate the relative error that the tolerance leaves in a gradient.

        Run the loops on, and see how far the value and a slope still move. Then shrink the numbers
        whose gradient is stopped in a loop, as step sizes are, and see how much they matter.
        """
        random, inputs = np.random.default_rng([self.point.seed, 5]), self._inputs
        moved = list(inputs)
        for i in self.point.wrt:
            size = abs(inputs[i]) + (abs(inputs[i]).mean() or 1.0)
            moved[i] = np.asarray(inputs[i] + _STEP * size * random.uniform(-1, 1, size.shape))
        (value, beside), (final, final_beside) = (
            [_joined(self._run(x, runs_on=more)) for x in (inputs, moved)] for more in (False, True)
        )
        with np.errstate(all="ignore"):
            left = 2 * max(_distance(value, final), _distance(beside - value, final_beside - final))
        change = _distance(_joined(self._run(inputs, factor=_SHRINKING)), value)
        # If much is left, the loop does not converge, and its length is part of what it means.
        return max(
            left if left < 4 * most else 0.0,
            _ERROR_PER_CHANGE * change if change < _LARGEST_CHANGE else 0.0,
        )
