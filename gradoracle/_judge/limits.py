"""How large an error rounding can explain: in one element, and in a group such as a row.

Errors are in units of σ. An element's *signal* is its reference, also in units of σ. The *slope* of
a group is the relative error that its elements share: Σ error · signal / Σ signal².

The limits allow a correct kernel about one false alarm in a million checks, if its errors are
normal with a standard deviation of at most σ.
"""

import math
from functools import cache
from statistics import NormalDist
from typing import Any

import numpy as np

from gradoracle._core.answers import TYPICAL_ERROR
from gradoracle._core.arrays import Array
from gradoracle._core.formats import BFLOAT16
from gradoracle._core.thresholds import (
    ELEMENT_SIGMAS,
    FALSE_ALARMS,
    GROUP_MARGIN,
    MIN_GROUP,
    SHARED_IN_SLICE,
)


def element_limit(size: int) -> float:
    """The limit of one error in an array of this size. It grows, to keep false alarms as rare."""
    return math.sqrt(ELEMENT_SIGMAS**2 + 2 * math.log(max(size / 2**28, 1)))


def excess(xp: Any, sums: Array, shared: float) -> Array:
    """For each group, its RMS error or its slope over what σ allows. Above 1, it fails."""
    count, squares, along, energy, signal = sums
    count = xp.maximum(count, 1)
    rms = xp.sqrt(squares / count) / (shared + GROUP_MARGIN / xp.sqrt(count))
    return xp.maximum(rms, abs(along) / (shared * signal + GROUP_MARGIN * xp.sqrt(energy) + 1e-30))


def slope_limit(sums: np.ndarray, shared: float) -> np.ndarray:
    """The slope at which `excess` reaches 1."""
    *_, energy, signal = sums
    return (shared * signal + GROUP_MARGIN * np.sqrt(energy)) / energy


def measured_slope_limit(sums: np.ndarray, drifts: np.ndarray) -> np.ndarray:
    """The largest slope of each group, from the slopes that the oracle's runs have in it.

    This is far tighter than `slope_limit`, since most errors do average out. The runs' mean is
    what all elements share, such as the error of 1/n, and their spread is the rest.
    """
    count, squares, along, energy, _ = sums
    variance = np.max(np.var(drifts, 1, ddof=1), 0)
    # A kernel with other algebra may scatter more than the runs, which its residual then shows.
    residual = np.nan_to_num((squares - along**2 / energy) / np.maximum(count - 1, 1))
    scatter = np.maximum(residual, max(np.mean(residual), TYPICAL_ERROR**2))
    # Few runs may agree by chance in one of many slices, so each has at least the spread of all.
    least = np.maximum(np.sum(variance) / np.sum(energy**2), scatter / energy)
    spread = np.sqrt(np.maximum(variance / energy**2, least))
    shared = np.max(abs(np.mean(drifts, 1)), 0) / energy
    shared = np.maximum(shared, 2 * shared - BFLOAT16.unit)  # Of many roundings, it is a guess.
    normal, student = _quantiles(len(energy))
    # One rounding is for a factor that only the kernel has, or for cutting in place of rounding.
    most = np.maximum(np.maximum(shared + normal * spread, student * spread), BFLOAT16.unit)
    return np.where(count < MIN_GROUP, np.inf, most)


@cache
def _quantiles(groups: int) -> tuple[float, float]:
    """How many spreads the slope of any of some groups may be off: if the spread is known, and
    if it is estimated from 16 runs. The second is the tail of Student's t, to within 6%."""
    normal = -NormalDist().inv_cdf(FALSE_ALARMS / 2 / groups)
    return normal, math.sqrt(15 * math.expm1(normal**2 / 14.5))


def row_limit(drifts: np.ndarray, rows: float) -> np.ndarray:
    """The limit of the sum of the squared `row_sums`, from the same sum in the oracle's runs."""
    sigmas = SHARED_IN_SLICE + GROUP_MARGIN / rows**0.5
    return np.maximum(drifts / TYPICAL_ERROR**2, rows) * sigmas**2
