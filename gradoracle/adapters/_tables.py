"""Helpers that several frameworks' operator tables share.

An operator table maps each catalogue name, such as "softmax", to a function that computes it with
the framework's own operators and takes the catalogue's arguments.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from .base import Unsupported

Operator = Callable[..., Any]


def rows(make: Callable[[str], Operator], names: str) -> dict[str, Operator]:
    """Table rows whose operators are made from their names."""
    return {name: make(name) for name in names.split()}


def named(module: Any, names: str) -> dict[str, Operator]:
    """Table rows for the functions that `module` has under the catalogue's own names."""
    return rows(lambda name: getattr(module, name), names)


def require(framework: str, supported: Any, feature: str) -> None:
    """Raise `Unsupported` if a call needs a feature that the framework lacks."""
    if not supported:
        raise Unsupported(f"{framework} has no {feature}")


def only_with(framework: str, function: Operator, **fixed: Any) -> Operator:
    """An operator that a framework has for just one value of some of the catalogue's parameters."""

    def call(*arrays: Any, **params: Any) -> Any:
        for key, value in fixed.items():
            given = params.pop(key)
            require(framework, given == value, f"{key}={given!r} for this operator")
        return function(*arrays, **params)

    return call


def per_axis(sizes: Any, count: int) -> tuple[int, ...]:
    """Expand an argument such as `stride=2` to one number for each of `count` axes."""
    return tuple(np.broadcast_to(sizes, count).tolist())


def axes_of(x: Any, axis: Any) -> tuple[int, ...]:
    """An `axis` argument as a tuple. None stands for all axes."""
    return tuple(range(x.ndim)) if axis is None else tuple(np.ravel(axis).tolist())


def along(x: Any, axis: int | None) -> tuple[Any, int]:
    """The array and the axis to work along. As in NumPy, `axis=None` flattens the array."""
    return (x.flatten(), 0) if axis is None else (x, axis % max(x.ndim, 1))


def scan(function: Operator) -> Operator:
    """Let a cumulative operator `function(x, axis)` take `axis=None`."""
    return lambda x, axis, **params: function(*along(x, axis), **params)


def at_axis(x: Any, axis: int, key: Any) -> tuple[Any, ...]:
    """The index that applies `key` to one axis of `x`."""
    return (slice(None),) * (axis % x.ndim) + (key,)


def slice_axis(x: Any, start: int | None, stop: int | None, step: int, axis: int) -> Any:
    return x[at_axis(x, axis, slice(start, stop, step))]


def take_by_indexing(x: Any, indices: Any, axis: int | None) -> Any:
    x, axis = along(x, axis)
    return x[at_axis(x, axis, indices)]


def full_index(indices: Any, axis: int) -> tuple[Any, ...]:
    """The index of the elements that a gather or a scatter along an axis reaches."""
    grid = list(np.indices(indices.shape))
    grid[axis] = indices
    return tuple(grid)


def normalized_rank(weights: Sequence[Any], normalized_shape: Any) -> int:
    """Over how many of the last axes a layer norm or an RMS norm works."""
    if weights and normalized_shape is None:
        return max(weights[0].ndim, 1)
    return np.size(normalized_shape)


def channels_last(transpose: Operator, function: Operator, x: Any, rank: int) -> Any:
    """A layer on (N, …, C), applied to (N, C, …)."""
    if x.ndim < rank + 2:
        return channels_last(transpose, function, x[None], rank)[0]
    y = function(transpose(x, [0, *range(2, x.ndim), 1]))
    return transpose(y, [0, y.ndim - 1, *range(1, y.ndim - 1)])


def affine(y: Any, weight: Any = None, bias: Any = None) -> Any:
    y = y if weight is None else y * weight
    return y if bias is None else y + bias


def gated(split: Operator, activation: Operator) -> Operator:
    """A gated linear unit. It takes `gate` and `up`, or one array that holds both as its halves."""

    def unit(*inputs: Any, **params: Any) -> Any:
        gate, up = inputs if len(inputs) == 2 else split(inputs[0], 2, -1)
        return activation(gate, **params) * up

    return unit
