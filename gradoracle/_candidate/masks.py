"""Split cotangents into a block and the rest, whose gradients must add up to the whole's.

A masked loss sends zeros for whole rows or steps. A backward pass may divide by such a row's
size, or skip the step and lose what it should have carried through.
"""

from typing import Any

from gradoracle._candidate.probes import Observed
from gradoracle._core import arrays
from gradoracle._core.arrays import Array
from gradoracle._core.case import Arrays, Case


def split(cotangents: Arrays) -> tuple[Arrays, Arrays]:
    """Cotangents that are 0 outside the middle third of each axis, and those that are 0 inside."""
    inside, outside = zip(*(arrays.run(_split, v) for v in cotangents))
    return inside, outside


def _split(xp: Any, v: Array) -> tuple[Array, Array]:
    is_inside = xp.ones((), bool)
    for size in v.shape:
        index, start = xp.arange(size), (size + 1) // 3
        is_middle = (start <= index) & (index < max(start + 1, 2 * size // 3))
        is_inside = is_inside[..., None] & is_middle
    zero = xp.zeros((), v.dtype)
    return xp.where(is_inside, v, zero), xp.where(is_inside, zero, v)


def joined(case: Case, whole: Observed, inside: Observed, outside: Observed) -> Observed:
    """The sums of the two gradients. An element that is near the whole's becomes equal to it.

    The two may be far larger than their sum, so half of their digits are left to rounding.
    """
    sums = Observed()
    for part in inside:
        terms = [y for y in (inside[part], outside[part]) if y is not None]
        if part.order and (plain := whole[part]) is not None:
            misshapen = [y for y in terms if y.shape != plain.shape]
            share = case.format_of(part).unit ** 0.5
            sums[part] = misshapen[0] if misshapen else arrays.run(_joined, plain, terms, share)
    return sums


def _joined(xp: Any, plain: Array, terms: list[Array], share: float) -> Array:
    wide = plain.dtype if plain.itemsize > 2 else xp.float32
    whole, terms = plain.astype(wide), [y.astype(wide) for y in terms]
    total, size = sum(terms, xp.zeros_like(whole)), sum(map(abs, terms))
    is_near = (abs(total - whole) <= share * size) | ~xp.isfinite(whole)
    return xp.where(is_near, plain, total.astype(plain.dtype))
