"""A value with its rounding error, and how errors add up without leaving float64's range."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import reduce
from typing import Any

import numpy as np

from gradoracle._core.formats import Format

# Outside this range a square overflows or underflows.
_SMALL, _LARGE = 1e-140, 1e140


@dataclass(slots=True)
class Tracked:
    """An array in float64, and what a kernel's version of it may differ by."""

    value: Any
    sigma: Any = None
    """The scale of each element's error. None if it is exact."""
    shared_error: Any = None
    """The signed part of the error that elements share, because they read one broadcast value."""
    zero: Any = None
    """Where the value is a structural zero, which annihilates infinity and NaN."""
    dyadic: bool = False
    """Whether all elements are 0 or powers of two, so that multiplying by them is exact."""
    format: Format | None = None
    """The format a kernel holds it in. None for a constant, which takes that of its company."""
    active: bool = False
    """Whether it depends on an input that is being differentiated."""
    derivative: bool = False
    """Whether it depends on a cotangent or a tangent."""


def is_inexact(value: Any) -> bool:
    """Whether an array is floating point. Random keys have a dtype without a kind."""
    return getattr(value.dtype, "kind", "") in ("f", "c")


def _in_range(xp: Any, sigma: Any) -> bool:
    return xp is np and (sigma.size == 0 or (sigma.min() > _SMALL and sigma.max() < _LARGE))


def quadrature(xp: Any, *terms: Any) -> Any:
    """√Σ term², skipping the terms that are None. None if all are."""
    present = [term for term in terms if term is not None]
    if len(present) < 2:
        return abs(present[0]) if present else None
    present = [abs(t) if np.iscomplexobj(t) else t for t in present]
    total = xp.sqrt(reduce(xp.add, map(xp.square, present)))
    if _in_range(xp, total):
        return total
    linear = reduce(xp.add, map(abs, present))
    return xp.where((total > _SMALL) & (total < _LARGE), total, linear)


def root_sum_square(xp: Any, add: Callable[..., Any], *factors: Any) -> Any:
    """√Σ term² over the terms that `add` sums. Their plain sum where squares leave the range."""
    total = xp.sqrt(abs(add(*(factor * factor for factor in factors))))
    if _in_range(xp, total):
        return total
    return xp.where((total > _SMALL) & (total < _LARGE), total, abs(add(*factors)))


def scaled(factor: Any, error: Any) -> Any:
    """factor · error, or None without an error."""
    return None if error is None else factor * error


def total(*terms: Any) -> Any:
    """The sum of the terms that are not None, or None."""
    present = [term for term in terms if term is not None]
    return sum(present[1:], present[0]) if present else None
