"""A convolution as a few matrix products on shifted slices.

On the CPU, XLA's own takes minutes for a large depthwise one, and is compiled for every shape.
"""

import itertools
import math
from typing import Any

import numpy as np
from jax import lax

from gradoracle._graph import host
from gradoracle._graph.program import Step
from gradoracle._graph.types import Array, Namespace

_MAX_HOST_SLICES, _MAX_COMPILED_SLICES = 256, 16


def suits(xp: Namespace, step: Step, left: Array, right: Array) -> bool:
    """Whether `convolve` should run a step. A compiled program gains only if it has groups."""
    slices = min(map(math.prod, _sizes(step, left.shape, right.shape)))
    grouped = step.params["feature_group_count"] * step.params["batch_group_count"] > 1
    most = _MAX_HOST_SLICES if xp is np else _MAX_COMPILED_SLICES
    return bool(left.size and right.size) and (xp is np or grouped) and 0 < slices <= most


def _sizes(step: Step, left: Any, right: Any) -> tuple[list[int], list[int]]:
    """The spatial sizes of the window and of the result."""
    numbers = step.params["dimension_numbers"]
    window = [right[axis] for axis in numbers.rhs_spec[2:]]
    names = ("padding", "lhs_dilation", "rhs_dilation", "window_strides")
    each = zip(numbers.lhs_spec[2:], window, *(step.params[name] for name in names))
    return window, [
        max(((left[axis] - 1) * apart + sum(padding) - (taps - 1) * gap) // stride + 1, 0)
        for axis, taps, padding, apart, gap, stride in each
    ]


def convolve(xp: Namespace, step: Step, left: Array, right: Array) -> Array:
    """Compute a step of `conv_general_dilated`."""
    pad = host.PRIMITIVES["pad"] if xp is np else lax.pad
    params, numbers = step.params, step.params["dimension_numbers"]
    window, positions = _sizes(step, left.shape, right.shape)
    edges = [(*both, apart - 1) for both, apart in zip(params["padding"], params["lhs_dilation"])]
    x = left.transpose(numbers.lhs_spec)
    x = pad(x, np.zeros((), x.dtype), padding_config=[(0, 0, 0)] * 2 + edges)
    groups = params["feature_group_count"] * params["batch_group_count"]
    # x becomes (group, sample, channel, ...), and w (group, output channel, channel, ...).
    if params["batch_group_count"] > 1:
        x = x.reshape(groups, -1, *x.shape[1:])
    else:
        x = x.reshape(len(x), groups, -1, *x.shape[2:]).swapaxes(0, 1)
    w = right.transpose(numbers.rhs_spec)
    w = w.reshape(groups, -1, *w.shape[1:])
    strides, gaps = params["window_strides"], params["rhs_dilation"]

    def piece(index: Any, offsets: Any, counts: Any, steps: Any) -> Array:
        starts = [k * offset for k, offset in zip(index, offsets)]
        place = (slice(a, a + (n - 1) * by + 1, by) for a, n, by in zip(starts, counts, steps))
        return x[(..., *place)].reshape(*x.shape[:3], -1)

    def indices(sizes: list[int]) -> Any:
        return itertools.product(*map(range, sizes))

    if math.prod(window) <= math.prod(positions):
        product = xp.multiply if w.shape[2] == 1 else xp.matmul
        terms = (
            product(w[(..., *tap)][:, None], piece(tap, gaps, positions, strides))
            for tap in indices(window)
        )
        y = sum(terms, next(terms))
    else:  # The gradient of a weight has a large window, and few positions.
        flat = w.reshape(*w.shape[:2], -1).mT
        pieces = (piece(at, strides, window, gaps) for at in indices(positions))
        y = xp.stack([each.reshape(*x.shape[:2], -1) @ flat for each in pieces], -1)
    y = y.swapaxes(0, 1).reshape(x.shape[1], -1, *positions)
    return y.transpose(np.argsort(numbers.out_spec).tolist())
