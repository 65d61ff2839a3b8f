"""Shared by the operators on tensors: parameter checks, and `prepare` functions for samples."""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

Axis = int | tuple[int, ...] | None
Sizes = int | Sequence[int]


def one_of(name: str, value: Any, *choices: Any) -> None:
    """Refuse a parameter that is none of its choices."""
    if value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}, not {value!r}")


def per_axis(name: str, value: Sizes, count: int, least: int = 1) -> tuple[int, ...]:
    """A parameter given once for all spatial axes, or once for each."""
    sizes = np.ravel(value)
    if sizes.dtype.kind not in "iu" or len(sizes) not in (1, count) or sizes.min() < least:
        raise ValueError(
            f"{name} must be a whole number from {least}, or {count} of them, not {value!r}"
        )
    return tuple(int(size) for size in np.broadcast_to(sizes, count))


def along(x: Array, axis: int | None) -> tuple[Array, int]:
    """An array and its axis counted from 0. None flattens the array, as in NumPy."""
    if axis is None:
        return x.ravel(), 0
    if not -x.ndim <= axis < x.ndim:
        raise ValueError(f"axis {axis} is out of range for {x.ndim} dimensions")
    return x, axis % x.ndim


def undetermined_where(condition: Array, x: Array) -> Array:
    """x, but NaN in value and in every derivative where the condition holds."""
    return x * jnp.where(condition, np.nan, 1.0)


def tied(x: np.ndarray, *others: np.ndarray) -> list[np.ndarray]:
    """Make the first input's values whole, so that several are equal."""
    return [np.round(x / 2), *others]


def with_zeros(x: np.ndarray) -> list[np.ndarray]:
    """Give the first row one zero, and the second two."""
    x[0, 1] = x[1, 0] = x[1, 2] = 0
    return [x]


def masked(x: np.ndarray, *others: np.ndarray) -> list[np.ndarray]:
    """Put −inf in the last two columns of every other row."""
    x[..., ::2, -2:] = -np.inf
    return [x, *others]


def spread(x: np.ndarray, *others: np.ndarray) -> list[np.ndarray]:
    """Scale the first input until exponentials of it saturate."""
    return [15 * x, *others]


def offset(x: np.ndarray, *others: np.ndarray) -> list[np.ndarray]:
    """Move the first input away from 0, where a one-pass variance cancels."""
    return [x + 10, *others]
