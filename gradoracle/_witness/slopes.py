"""The slope of a function of one number by central differences, with an estimate of its error.

No single step size suits log at 1e-200, sin at 1e9 and arcsin near 1. So a geometric series of
steps is tried. Each window of neighbouring steps gives one estimate, and the best estimate that no
smaller step contradicts is returned.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from gradoracle._core.formats import FLOAT64

_RATIO = math.sqrt(5)
"""The ratio of neighbouring steps. It is irrational, so no period divides several of them."""
_WINDOW = 4
"""The steps per estimate: three for a formula of order 6, and one more to check it."""
_SAFETY = 4.0
_GOOD = 1e-9
"""If the first eleven steps reach this relative error, no others are tried."""
ENOUGH = 1e-8
"""The same for the first five, relative to a size that the caller knows."""
_CONVERGED = 1e-2
"""An estimate counts as converged below this relative error."""
_TINY_STEP = 1e-12
"""A smaller step may be lost when a function adds it to a number of ordinary size."""


class Line(NamedTuple):
    """A sum of outputs, as a function of one number."""

    change: Callable[[float], tuple[float, float]]
    """Gives the change in the sum at another argument, and Σ|y| of the outputs that moved."""
    x: float
    unit: float
    """The relative error of an output."""
    scale: float
    """The size of the largest output."""


def slope(line: Line, size: float | None = None, enough: float = ENOUGH) -> tuple[float, float]:
    """Return the slope and its error.

    Given the `size` of a usual slope, it takes fewer steps, none of which changes the sign. It
    then also prefers a slope that holds over all ordinary steps to that of one tiny stair, such as
    a bisection leaves.
    """
    x = line.x
    if not (math.isfinite(x) and math.isfinite(line.scale)):
        return math.nan, math.inf
    top = 0.7 * max(abs(x), 1.0)
    samples: dict[int, tuple[float, ...]] = {}

    def step_number(step: float) -> int:
        return int((math.log(top) - math.log(max(step, 5e-324))) / math.log(_RATIO))

    def estimate(first: int, last: int) -> tuple[float, float]:
        for k in range(first, last + 1):
            if k not in samples:
                step = top * _RATIO ** -(k // 2) * _RATIO ** -(k - k // 2)
                (up, up_size), (down, down_size) = (line.change(x + h) for h in (step, -step))
                # x ± step is rounded, so each change is divided by the step really taken.
                slopes = np.divide([up, down], [(x + step) - x, (x - step) - x])
                samples[k] = (step, *slopes, np.maximum(up_size, down_size))
        table = np.array([samples[k] for k in range(first, last + 1)])
        return _choose(_estimates(line, *table.T), x)

    last = step_number(4 * math.ulp(x) if x else 1e-30)
    if 0 < abs(x) < 1e5 * _TINY_STEP:
        return estimate(0, last)
    first, enough = step_number((abs(x) or 1.0) / 16), enough * (size or 0.0)
    if enough and (found := estimate(first + 5, first + 9))[1] < enough:
        return found
    found = estimate(first, first + 10)
    if found[1] < max(_GOOD * abs(found[0]), enough):
        return found
    if size is None:
        return estimate(0, last)
    fine = estimate(first, last)
    coarse = min(found, estimate(first - 2, first + 10), key=lambda each: each[1])
    is_finer = fine[1] < coarse[1] and abs(fine[0] - coarse[0]) <= 2 * coarse[1]
    return fine if is_finer or not coarse[1] < _CONVERGED * max(size, abs(coarse[0])) else coarse


class _Estimates(NamedTuple):
    """One estimate for each window of neighbouring steps, from large steps to small."""

    step: np.ndarray
    slope: np.ndarray
    scatter: np.ndarray
    """The error estimated from how much the differences in the window disagree."""
    rounding: np.ndarray
    """The error that rounding the outputs must cause."""
    still: np.ndarray
    """Whether the smallest step of the window changed no output."""


def _estimates(
    line: Line, step: np.ndarray, right: np.ndarray, left: np.ndarray, size: np.ndarray
) -> _Estimates:
    """Extrapolate the difference quotients on both sides to a step of zero."""
    from scipy.differentiate import derivative  # It is slow to import, and seldom needed.

    # The two sides' mean tends to the derivative. Their gap tends to zero, except on a kink.
    mean, gap = (sliding_window_view(q, _WINDOW) for q in (right / 2 + left / 2, right - left))
    table = np.concatenate([mean, gap * _RATIO ** np.arange(_WINDOW)])
    scale = np.max(abs(table), 1) + FLOAT64.floor  # SciPy's sums must stay in range.
    table = table / scale[:, None]

    def sampled(h: np.ndarray, row: np.ndarray) -> np.ndarray:
        k = np.rint(-np.log(np.where(h == 0, 1.0, abs(h))) / math.log(_RATIO)).astype(int)
        return h * table[row.astype(int), k]

    found = derivative(
        sampled,
        np.zeros(len(table)),
        args=(np.arange(len(table)),),
        tolerances={"atol": 0, "rtol": 0},
        maxiter=2,
        order=2 * (_WINDOW - 1),
        initial_step=1.0,
        step_factor=_RATIO,
    )
    spread, kink = np.split(found.error * scale, 2)
    scatter = spread + kink / _RATIO**_WINDOW
    slope, step = (found.df * scale)[: len(mean)], step[_WINDOW - 1 :]
    size = np.max(sliding_window_view(size, _WINDOW), 1)
    still = (mean[:, -1] == 0) & (gap[:, -1] == 0)
    # Outputs that do not move may still depend on the input, below their last digit.
    size = np.where(size > 0, size, np.min(size[size > 0], initial=line.scale))
    rounding = (line.unit * size + 5e-324) / step + line.unit * abs(slope)
    return _Estimates(step, slope, scatter, rounding, still)


def _choose(found: _Estimates, x: float) -> tuple[float, float]:
    """Return the best estimate, with an error that also covers every other converged one."""
    usable = np.isfinite(found.slope + found.scatter + found.rounding)
    if not usable.any():
        return math.nan, math.inf
    step, slope, scatter, rounding, still = (array[usable] for array in found)
    # Noise seen at small steps is present at larger ones too, even if it cancels there by chance.
    noise = np.maximum.accumulate((scatter * step)[::-1])[::-1]
    error = _SAFETY * (np.maximum(scatter, noise / step) + rounding)
    converged = error < _CONVERGED * abs(slope)
    if converged.any():
        # If tiny steps contradict a converged slope, blame rounding inside the function.
        suspect = (step < _TINY_STEP) | (still & (step < 1e-5 * max(abs(x), 1.0)))
        clear = np.argmin(np.where(converged, np.where(suspect, 1e308, error), np.inf))
        keep = ~suspect | (abs(slope - slope[clear]) <= error + error[clear])
        keep |= suspect[clear] & ~still
        slope, error, converged = slope[keep], error[keep], converged[keep]
    elif noise[-1] > max(1e-11 * noise[0], 1e3 * rounding[-1] * step[-1], 1e-12):
        return math.nan, math.inf  # Not smooth even at the smallest step: a jump or a pole.
    elif not still.all():
        error = np.where(still, np.maximum(error, _SAFETY * rounding[~still][0]), error)
    apart = abs(slope - slope[:, None]) - error
    best = int(np.argmin(np.maximum(error, np.triu(apart).max(1))))
    rivals = converged & (apart[best] > error[best])
    return slope[best], max([error[best], *(apart[best] + 2 * error)[rivals]])
