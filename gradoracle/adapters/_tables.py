"""Helpers that several frameworks' operator tables share.

An operator table maps each catalogue name, such as "softmax", to a function that computes it with
the framework's own operators and takes the catalogue's arguments.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from .base import Unsupported

Operator = Callable[..., Any]


def named(module: Any, names: str) -> dict[str, Operator]:
    """Table rows for the functions that `module` has under the catalogue's own names."""
    return {name: getattr(module, name) for name in names.split()}


def require(framework: str, supported: Any, feature: str) -> None:
    """Raise `Unsupported` if a call needs a feature that the framework lacks."""
    if not supported:
        raise Unsupported(f"{framework} has no {feature}")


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


def slice_axis(x: Any, start: int | None, stop: int | None, step: int, axis: int) -> Any:
    return x[(slice(None),) * (axis % x.ndim) + (slice(start, stop, step),)]


def affine(y: Any, weight: Any = None, bias: Any = None) -> Any:
    y = y if weight is None else y * weight
    return y if bias is None else y + bias


def gated(split: Operator, activation: Operator) -> Operator:
    """A gated linear unit. It takes `gate` and `up`, or one array that holds both as its halves."""

    def unit(*inputs: Any, **params: Any) -> Any:
        gate, up = inputs if len(inputs) == 2 else split(inputs[0], 2, -1)
        return activation(gate, **params) * up

    return unit
