"""Recognise interpolation weights that a definition holds as constants.

A kernel computes such a weight as the fractional part of a position. So its error is one rounding
of the position, which at pixel 300 is hundreds of roundings of the weight itself.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import jax.numpy as jnp
import numpy as np

from gradoracle._derivatives.rewrite import Rewriter
from gradoracle._graph.program import Program

_CLOSE = 1e-5
"""The constants may have been computed in float32."""
_FEWEST = 5
"""Fewer weights could form the pattern by chance, and their positions are too small to matter."""


def with_rounded_positions(program: Program, shapes: Sequence[Any]) -> list[Callable[..., Any]]:
    """The formula that rounds each weight at the size of its position, if there are any weights."""
    longest = max((size for shape in shapes for size in shape), default=1)
    found = {slot: _positions(value, longest) for slot, value in program.constants.items()}
    found = {slot: positions for slot, positions in found.items() if positions is not None}

    def formula(*inputs: Any) -> Any:
        rounded = {slot: jnp.add(program.constants[slot], p) - p for slot, p in found.items()}
        return Rewriter(replace(program, constants=program.constants | rounded))(*inputs)

    return [formula] if found else []


def _positions(value: Any, longest: int) -> Any:
    """For each element of a constant, the position that it comes from. None for other constants."""
    if not isinstance(value, np.ndarray) or value.dtype.kind != "f":
        return None
    weights = value.squeeze()
    if weights.ndim not in (1, 2) or min(weights.shape) < _FEWEST or not np.isfinite(weights).all():
        return None
    if weights.ndim == 1:
        return np.full_like(value, longest) if _are_fractions(weights) else None
    for turn in (np.asarray, np.transpose):
        if (positions := _of_rows(turn(weights))) is not None:
            return turn(positions).reshape(value.shape).astype(value.dtype)
    return None


def _are_fractions(weights: np.ndarray) -> bool:
    """Whether these are the fractional parts of evenly spaced positions, but for the edges."""
    if weights.min() < 0 or weights.max() > 1 or _is_exact(weights):
        return False
    steps = np.diff(weights)
    regular = abs(steps % 1 - np.median(steps % 1)) < _CLOSE * len(weights)
    return bool(regular.mean() > 0.5 and steps[regular].min() < 0 < steps[regular].max())


def _of_rows(matrix: np.ndarray) -> np.ndarray | None:
    """Each row of a resampling matrix sums to 1, and is centred a little after the one before."""
    if abs(matrix.sum(1) - 1).max() > _CLOSE or _is_exact(matrix):
        return None
    centres, taps = matrix @ np.arange(matrix.shape[1]), matrix != 0
    steps, peaks = np.diff(centres), matrix.max(1, keepdims=True)
    pools = np.all((matrix == peaks) == taps)
    # A filter moves by whole steps, so it has no position to round.
    if pools or taps.all() or steps.min() < -0.25 or _is_exact(np.median(steps)):
        return None
    # A weight of exactly 0 beside the others may become a tiny one. Wider kernels are less steep.
    near = taps | np.roll(taps, 1, 1) | np.roll(taps, -1, 1)
    return near * (centres[:, None] + 1) * peaks.max() ** 2


def _is_exact(numbers: Any) -> bool:
    """Whether all are multiples of 1/64, as the positions of an upsampling by 2 or 4 are."""
    return bool(np.all(abs(64 * numbers - np.round(64 * numbers)) < _CLOSE))
