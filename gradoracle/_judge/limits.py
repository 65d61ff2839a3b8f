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

from gradoracle._core.answers import ELEMENT_SIGMAS, TYPICAL_ERROR
from gradoracle._core.arrays import Array
from gradoracle._core.formats import BFLOAT16

GROUP_MARGIN = 6
"""The mean or RMS of n independent errors is 6 / √n too large with probability 2e-8."""
SHARED_IN_ARRAY, SHARED_IN_SLICE = 2.0, 3.0
"""Errors that elements share do not average out. All elements of an array may share this many σ,
and those of a row more, since they share the error of a normaliser such as softmax's."""
NOISE_SIGMAS = 3.0
"""How much of a fault a kernel's own rounding may offset, when the power is worked out."""
MIN_LOST_ROW = 8
"""Noise is exactly 0 in about one of 2⁸ elements, but not in every element of a row this long."""
FALSE_ALARMS = 1e-6
"""The rate that the test of slopes is derived from, for one array."""
_TRUNCATION = 0.5 / math.log(2) * BFLOAT16.unit
"""The mean relative error of cutting a number to bfloat16, as some kernels do."""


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
    energy, variance = sums[3], np.max(np.var(drifts, 1, ddof=1), 0)
    # Few runs may agree by chance in one of many slices, so each has at least the spread of all.
    least = np.maximum(np.sum(variance) / np.sum(energy**2), TYPICAL_ERROR**2 / energy)
    spread = np.sqrt(np.maximum(variance / energy**2, least))
    shared = np.maximum(np.max(abs(np.mean(drifts, 1)), 0) / energy, _TRUNCATION)
    normal, student = _quantiles(len(energy))
    # The last allows for a factor that the kernel rounds, and that the definition does not have.
    return np.maximum(np.maximum(shared + normal * spread, student * spread), BFLOAT16.unit)


@cache
def _quantiles(groups: int) -> tuple[float, float]:
    """How many spreads the slope of any of some groups may be off: if the spread is known, and
    if it is estimated from 16 runs. The second is the tail of Student's t, to within 6%."""
    normal = -NormalDist().inv_cdf(FALSE_ALARMS / 2 / groups)
    return normal, math.sqrt(15 * math.expm1(normal**2 / 14.5))


def row_limit(drifts: np.ndarray, rows: float) -> np.ndarray:
    """The limit of the sum of the squared `row_sums`, from the same sum in the oracle's runs."""
    return (
        np.maximum(drifts / TYPICAL_ERROR**2, rows)
        * (SHARED_IN_SLICE + GROUP_MARGIN / rows**0.5) ** 2
    )
