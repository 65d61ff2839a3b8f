"""`Tracked`, a value with its rounding error, and ways to add errors without overflow."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import reduce
from typing import Any

import jax
import numpy as np

from gradoracle._core.formats import Format
from gradoracle._graph.types import Array, Namespace

Error = Array | float | None
"""An error of each element, or of all. None means that there is no error."""
magnitude: Callable[[Any], Array] = abs  # mypy cannot infer `abs` of a union.
# Outside this range a square overflows or underflows.
_SMALL, _LARGE = 1e-140, 1e140


_STATIC = {"static": True}  # JAX then takes the field for part of the type, and not for an array.


@jax.tree_util.register_dataclass
@dataclass(slots=True)
class Tracked:
    """An array's reference value, with the error that a kernel's version of it may have."""

    value: Any
    sigma: Any = None
    """The scale of each element's error, apart from what `runs` show. None if there is none."""
    runs: Any = None
    """The array in each of several differently rounded runs, stacked along a new first axis."""
    zero: Any = None
    """Where it is a structural zero: a mask, literal or cotangent, for which 0 × ∞ counts as 0."""
    dyadic: bool = field(default=False, metadata=_STATIC)
    """Whether all elements are 0 or powers of two, so that multiplying by them is exact."""
    format: Format | None = field(default=None, metadata=_STATIC)
    """The format a kernel holds it in. None for a constant, which takes the other operand's."""
    active: bool = field(default=False, metadata=_STATIC)
    """Whether it depends on an input that is being differentiated."""
    derivative: bool = field(default=False, metadata=_STATIC)
    """Whether it depends on a cotangent or a tangent."""

    @property
    def is_exact(self) -> bool:
        """Whether a kernel has this very value."""
        return self.sigma is None and self.runs is None


def is_inexact(value: Array) -> bool:
    """Whether an array is floating point. Random keys have a dtype without a kind."""
    return getattr(value.dtype, "kind", "") in ("f", "c")


def _in_range(xp: Namespace, sigma: Array) -> bool:
    if sigma.dtype == np.float32:  # Only a quick first pass uses it, which may fail but not blame.
        return True
    return xp is np and (sigma.size == 0 or bool(sigma.min() > _SMALL and sigma.max() < _LARGE))


def quadrature(xp: Namespace, *terms: Error) -> Any:
    """Add independent errors as √Σ term², skipping any that are None. Return None if all are."""
    present: list[Any] = [term for term in terms if term is not None]
    if len(present) < 2:
        return abs(present[0]) if present else None
    present = [abs(t) if np.iscomplexobj(t) else t for t in present]
    total = xp.sqrt(reduce(xp.add, map(xp.square, present)))
    if _in_range(xp, total):
        return total
    linear = reduce(xp.add, map(abs, present))
    return xp.where((total > _SMALL) & (total < _LARGE), total, linear)


def root_sum_square(xp: Namespace, add: Callable[..., Any], *factors: Array) -> Array:
    """Return √Σ term² over the terms that `add` sums, or their plain sum if squares overflow."""
    total = xp.sqrt(abs(add(*(factor * factor for factor in factors))))
    if _in_range(xp, total):
        return total
    return xp.where((total > _SMALL) & (total < _LARGE), total, abs(add(*factors)))


def known_error(xp: Namespace, value: Array, margin: Array | float, unit: float) -> Array:
    """The largest error of rounding a number that is within `margin` of `value`."""
    ends = [xp.frexp(value + sign * margin) for sign in (-1, 1)]
    low, high = (xp.ldexp(xp.round(digits / unit) * unit, exponent) for digits, exponent in ends)
    return xp.maximum(abs(low - value), abs(high - value))


def scaled(factor: Array | float, error: Error) -> Any:
    """factor · error, or None without an error."""
    return None if error is None else factor * error


def total(*terms: Error) -> Any:
    """The sum of the terms that are not None, or None."""
    present: list[Any] = [term for term in terms if term is not None]
    return sum(present[1:], present[0]) if present else None
