"""How large an error rounding can explain: in one element, and in a group such as a row.

Errors are in units of σ. An element's *signal* is its reference, also in units of σ. The *slope* of
a group is the relative error that its elements share: Σ error · signal / Σ signal².

The limits allow a correct kernel about one false alarm in a million checks, if its errors are
normal with a standard deviation of at most σ.
"""

import math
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
UNKNOWN_FACTOR = BFLOAT16.unit
"""A slope that is always allowed. A kernel may round a factor such as 1/n, or truncate."""
SLOPE_SPREADS = 7
"""Student's t for the spread of 16 runs exceeds this with probability 4e-6."""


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

    This is far tighter than `slope_limit`, since most errors do average out.
    """
    energy = sums[3]
    variance = np.max(np.var(drifts, 1, ddof=1), 0)
    # Few runs may agree by chance in one of many slices, so each has at least the spread of all.
    pooled = np.sum(variance) / np.sum(energy**2)
    spread = np.sqrt(
        np.maximum(np.maximum(variance / energy**2, pooled), TYPICAL_ERROR**2 / energy)
    )
    return UNKNOWN_FACTOR + np.max(abs(np.mean(drifts, 1)), 0) / energy + SLOPE_SPREADS * spread
