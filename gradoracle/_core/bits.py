"""Facts about an array that are read from its bits.

That is quick in every dtype, and exact on a device that flushes subnormal numbers to 0.
"""

import weakref
from functools import cache
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np

from gradoracle._core.arrays import Array, distinct, is_jax, measure, on_devices
from gradoracle.adapters._training import same_bits


class Extent(NamedTuple):
    """The sizes in a floating-point array. A complex number has the size of its larger part."""

    largest: float
    """Of those that are finite. 0 if there are none."""
    smallest: float
    """Of those that are not 0. Infinite if there are none."""
    has_zero: bool
    is_finite: bool

    @property
    def is_zero(self) -> bool:
        return self.is_finite and not self.largest


_extents: dict[int, Extent] = {}
"""Those of the JAX arrays that exist, by their `id`."""


def extent(array: Array) -> Extent:
    """Measure a floating-point array."""
    if not array.size:
        return Extent(0.0, np.inf, has_zero=False, is_finite=True)
    if id(array) in _extents:
        return _extents[id(array)]
    real, unsigned, most = _layout(array.dtype)
    top, finite, below, least = map(int, measure(_extremes, distinct(array)))
    largest, smallest = np.array([finite, min(below + 1, most)], unsigned).view(real)
    smallest = float(smallest) if below < most else np.inf
    found = Extent(float(largest), smallest, least == 0, top <= most)
    if is_jax(array):
        _extents[id(array)] = found
        weakref.finalize(array, _extents.pop, id(array), None)
    return found


@cache
def _layout(dtype: np.dtype) -> tuple[np.dtype, np.dtype, int]:
    """The real dtype, the unsigned one of its size, and the bits of its largest number."""
    info = ml_dtypes.finfo(dtype)
    unsigned = np.dtype(f"uint{8 * info.dtype.itemsize}")
    return info.dtype, unsigned, int(np.array(info.max, info.dtype).view(unsigned))


def _parts(xp: Any, array: Array) -> list[Array]:
    parts = [array.real, array.imag] if array.dtype.kind == "c" else [array]
    return [xp.atleast_1d(part).view(f"uint{8 * part.itemsize}") for part in parts]


def _extremes(xp: Any, array: Array) -> list[Array]:
    _, unsigned, most = _layout(array.dtype)
    sizes = [bits & unsigned.type(np.iinfo(unsigned).max >> 1) for bits in _parts(xp, array)]
    size = xp.maximum(*sizes) if len(sizes) > 1 else sizes[0]
    below = size - unsigned.type(1)  # This makes a zero the largest.
    if xp is np:
        top = size.max()
        finite = top if top <= most else size.max(initial=0, where=size <= most)
        return [top, finite, below.min(), size.min()]
    finite = xp.where(size <= unsigned.type(most), size, 0)
    return on_devices().reduce_together([size, finite, below, size], [True, True, False, False])


def identical(a: Array, b: Array) -> bool:
    """Whether two arrays have the same shape and bits. NaN equals NaN."""
    if not (is_jax(a) or is_jax(b)):
        return same_bits(a, b)
    return a.shape == b.shape and a.dtype == b.dtype and not measure(_difference, a, b)


def _difference(xp: Any, a: Array, b: Array) -> Array:
    changed = [x ^ y for x, y in zip(_parts(xp, a), _parts(xp, b))]
    return xp.max(xp.stack(on_devices().reduce_together(changed, [True] * len(changed))))


def first(array: Array) -> Any:
    """The first element of an array that has one."""
    return measure(_ends, array)[0] if is_jax(array) else array.flat[0]


def is_constant(array: Array) -> bool:
    """Whether an array has elements, and all are equal."""
    if not array.size:
        return False
    ends = measure(_ends, array)  # These settle nearly every case.
    return bool(ends[0] == ends[1] and measure(_all_equal, distinct(array)))


def _ends(xp: Any, array: Array) -> Array:
    return xp.stack([array[(0,) * array.ndim], array[(-1,) * array.ndim]])


def _all_equal(xp: Any, array: Array) -> Array:
    return xp.all(array == array[(0,) * array.ndim])


def uniform(xp: Any, shape: tuple[int, ...], seed: Array) -> Array:
    """Numbers from (−1, 1) in float32, which depend on a 32-bit seed and on their places alone."""
    size = np.prod(shape, dtype=int)
    # This is MurmurHash3's ending, so that near places give unrelated bits.
    bits = (xp.arange(max(size, 1), dtype=np.uint32) + seed) * np.uint32(0x9E3779B1)
    bits = (bits ^ (bits >> 16)) * np.uint32(0x85EBCA6B)
    bits = (bits ^ (bits >> 13)) * np.uint32(0xC2B2AE35)
    bits = (bits ^ (bits >> 16))[:size].reshape(shape)
    return ((bits >> 8).astype(np.float32) + np.float32(0.5 - 2**23)) * np.float32(2.0**-23)
