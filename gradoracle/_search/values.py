"""The kinds of values that break kernels, and how to fill an array with each.

A kind puts its feature in the first elements too, so that it survives the shrinking of the shape.
"""

from typing import NamedTuple

import ml_dtypes
import numpy as np

from gradoracle._core.domains import Reals

REAL_KINDS = (
    "ordinary values",
    "zeros",
    "ties",
    "kinks",
    "rows of zeros",
    "constant rows",
    "large values",
    "small values",
    "a large mean",
    "a large negative mean",
    "outliers",
    "masked elements",
    "masked starts of rows",
    "values near the ends of the range",
    "the ends of the range",
)
WHOLE_KINDS = ("ordinary values", "one repeated value", "few distinct values", "the ignored index")
MASK_KINDS = ("ordinary values", "all true", "all false", "false rows")
GRADED = REAL_KINDS[6:11]
"""The kinds that have a strength: at level k, a factor of 2**EXPONENTS[k]."""
EXPONENTS = (2, 3, 4, 5, 6, 7, 8, 10, 12, 14, 17, 20, 24)
HEADROOM = 16
"""Within this factor of the largest number a sound kernel may overflow, as x · 6 / 6 does."""
_KINKS = (0, 1, -1, 0.5, -0.5, 2, -2, 3, -3, 6, -6, 20, -20)


class Span(NamedTuple):
    """A floating argument's ordinary values, and the limits that no value may cross."""

    usual: Reals
    low: float = -np.inf
    high: float = np.inf
    elementwise: bool = False
    """Whether the operator is elementwise, and so has no sum that could overflow."""
    maskable: bool = False
    """Whether the operator is of the kind in which −inf hides an element, as softmax is."""


def reals(
    span: Span, kind: str, level: int, shape: tuple[int, ...], dtype: np.dtype, seed: list[int]
) -> np.ndarray:
    """Fill a floating array. A complex one gets real and imaginary parts of the same kind."""
    if dtype.kind == "c":
        part = np.zeros(0, dtype).real.dtype
        parts = np.empty((*shape, 2), part)
        for k in (0, 1):
            parts[..., k] = reals(span, kind, level, shape, part, [*seed, k])
        return parts.view(dtype).reshape(shape)
    unit, some, rows = _draw(shape, seed)
    x, factor, info = span.usual.place(unit), 2.0 ** EXPONENTS[level], ml_dtypes.finfo(dtype)
    top, tiny = float(info.max), float(info.smallest_normal)
    if kind == "zeros":
        x[some] = 0
    elif kind == "ties":
        x = span.usual.place(np.floor(3 * unit) / 3 + 0.1)
        x[:, :2] = x.max(initial=span.low)
    elif kind == "kinks":
        points = np.roll([*span.usual.special, *_KINKS], -seed[1])
        x = np.where(rows | some, np.resize(points, x.shape), x)
    elif kind in ("rows of zeros", "constant rows"):
        x = np.where(rows, x[:, :1] * (kind == "constant rows"), x)
    elif kind in ("large values", "small values"):
        x = x * factor if kind == "large values" else x / factor
    elif kind in ("a large mean", "a large negative mean"):
        x = x + factor if kind == "a large mean" else x - factor
    elif kind == "outliers":
        x = np.where(unit == unit.max(1, keepdims=True, initial=0), x * factor, x)
    elif kind.endswith("the ends of the range"):
        # A sound kernel may sum products of up to four inputs, as the backward of a norm does.
        # In float16 it sums them in float32, so the true ends are fair.
        root = 1 if span.elementwise or dtype == np.float16 else 1 / 5
        large, small = top**root, tiny**root
        near = [large / (2 * HEADROOM), small * HEADROOM, 4 * large**0.5, small**0.5 / 4]
        least = small / 4 if dtype == np.float16 else small  # Other subnormals may be read as 0.
        ends = np.outer(near if "near" in kind else [large, small, least], [1, -1])
        ends = np.roll(ends, -seed[1])
        x = np.where(some, np.resize(ends, x.shape), x)
    special = np.isin(x, span.usual.special)
    x = np.where(special, x, np.clip(x, max(span.low, -top), min(span.high, top)))
    if kind.startswith("masked"):
        start = np.arange(x.shape[1]) < x.shape[1] * 3 // 4
        x[:, :-1][(some if kind == "masked elements" else rows & start)[:, :-1]] = -np.inf
    with np.errstate(over="ignore"):
        return x.reshape(shape).astype(dtype)


def integers(
    low: int, high: int, kind: str, ignored: int | None, shape: tuple[int, ...], seed: list[int]
) -> np.ndarray:
    """Fill an array with integers from `low` up to, but not including, `high`."""
    unit, some, _ = _draw(shape, seed)
    x = low + np.floor((high - low) * unit).astype(np.int64)
    x.flat[:1], x.flat[1:2] = high - 1, low
    if kind == "one repeated value":
        x[:] = (high - 1, low)[seed[1] % 2]
    elif kind == "few distinct values":
        x = np.array([low, (low + high) // 2, high - 1])[(3 * unit).astype(int)]
    elif kind == "the ignored index" and ignored is not None:
        x.flat[np.flatnonzero(some.flat[:-1])] = ignored
    return x.reshape(shape)


def mask(kind: str, shape: tuple[int, ...], seed: list[int]) -> np.ndarray:
    """Fill a boolean array."""
    unit, _, rows = _draw(shape, seed)
    share = {"all true": 1, "all false": 0, "false rows": 0.6 * ~rows}.get(kind, 0.6)
    return (unit < share).reshape(shape)


def _draw(shape: tuple[int, ...], seed: list[int]) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Draw numbers in [0, 1), and masks for a third of them and for every other row."""
    matrix = (int(np.prod(shape[:-1])), shape[-1] if shape else 1)
    both = np.random.default_rng(seed).random((*matrix, 2))
    some = both[..., 1] < 1 / 3
    some.flat[:1] = True
    return both[..., 0], some, np.arange(matrix[0])[:, None] % 2 == 0
