"""Draw cotangents and tangents ("vectors") from the seed, or read those that the caller gave."""

import math
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any

import numpy as np

from gradoracle._api.inputs import copy_of, read_array, size_of
from gradoracle._core import arrays, bits
from gradoracle._core.arrays import Array
from gradoracle._core.blocks import BLOCK, places
from gradoracle._core.case import Arrays, drawn_on
from gradoracle._core.formats import format_of, is_floating

Slot = tuple[tuple[int, ...], bool]
"""The shape of one vector, and whether it is complex."""

_SHORT = 8
_CACHED_SIZE = 2**14
"""Vectors of up to this many elements are kept for the next call of the same shape."""


def _reals(random: np.random.Generator, shape: tuple[int, ...]) -> np.ndarray:
    """Draw random signs and magnitudes from 0.5 to 0.9, which neither hide a fault nor overflow."""
    while True:
        v = np.empty(shape)
        for place in places(v.size, BLOCK):
            block = random.random(out=v.reshape(-1)[place])
            block *= 0.8
            block -= 0.4
            block += np.copysign(0.5, block)
        # Redraw a short vector that has only one sign or a sum near 0: a gradient could vanish.
        if not 1 < v.size <= _SHORT or (v.min() < 0 < v.max() and abs(v.sum()) > 0.25):
            return v


def _rounded(array: np.ndarray, complex: bool, dtypes: Sequence[np.dtype]) -> np.ndarray:
    """Round an array to values that every one of the inputs' dtypes holds exactly."""
    reals = {np.zeros(0, dtype).real.dtype for dtype in dtypes}
    ordered = sorted(reals, key=lambda dtype: (-dtype.itemsize, format_of(dtype).unit))

    def narrow(part: np.ndarray) -> np.ndarray:
        for dtype in ordered:
            part = part.astype(np.float64, copy=False).astype(dtype, copy=False)
        return part

    if not complex:
        return narrow(array)
    wide = ordered[-1] == np.float64
    both = narrow(array.real).astype(float) + 1j * narrow(array.imag).astype(float)
    return np.asarray(both, np.complex128 if wide else np.complex64)


def drawn(
    seed: int, stream: int, dtypes: Sequence[np.dtype], device: str | None = None
) -> Callable[[int, int, Slot], Array]:
    """Return a function that draws the vector for an order and position, independent of others."""

    def draw(order: int, place: int, slot: Slot) -> Array:
        arguments = (seed, stream, order, place), slot, tuple(dtypes)
        if device and math.prod(slot[0]) > arrays.SMALL:
            digits = min(24, *(round(-math.log2(format_of(dtype).unit)) for dtype in dtypes))
            dtype = _rounded(np.zeros(()), slot[1], dtypes).dtype
            return drawn_on(device, slot[0], dtype, digits, arguments[0])
        small = math.prod(slot[0]) <= _CACHED_SIZE
        return _cached_draw(*arguments).copy() if small else _draw(*arguments)

    return draw


def _draw(seed: tuple[int, ...], slot: Slot, dtypes: tuple[np.dtype, ...]) -> np.ndarray:
    random, (shape, complex) = np.random.default_rng(seed), slot
    v = _reals(random, shape)
    return _rounded(np.asarray(v + 1j * _reals(random, shape)) if complex else v, complex, dtypes)


_cached_draw = lru_cache(maxsize=32)(_draw)


def ones(order: int, place: int, slot: Slot) -> np.ndarray:
    """Return a vector of ones, which is `reference`'s default cotangent."""
    return np.ones(slot[0], complex if slot[1] else float)


def leaning_towards(output: Array, drawn: Array) -> Array:
    """Give half of a drawn cotangent's elements the sign of the output.

    What a stopped norm or sum leaves out of a gradient is proportional to ⟨output, cotangent⟩.
    Under random signs alone, that sinks below the rounding error as the array grows.
    """
    if drawn.size <= _SHORT or drawn.dtype.kind == "c" or output.shape != drawn.shape:
        return drawn
    return arrays.run(_leaning, output, drawn)


def _leaning(xp: Any, output: Array, drawn: Array) -> Array:
    return xp.where((abs(drawn) > 0.7) & ((output < 0) != (drawn < 0)), -drawn, drawn)


def for_all_outputs(given: Any, differentiated: Sequence[bool] | None) -> Any:
    """As in PyTorch, the first cotangents may leave out the outputs that do not require grad."""
    if not differentiated or all(differentiated) or not (isinstance(given, list) and given):
        return given
    first = list(given[0]) if isinstance(given[0], list | tuple) else [given[0]]
    if len(first) != sum(differentiated):
        return given
    return [[first.pop(0) if is_given else None for is_given in differentiated], *given[1:]]


def complete(
    given: Any,
    slots: Sequence[Sequence[Slot]],
    source: Callable[[int, int, Slot], Array],
    dtypes: Sequence[np.dtype],
    device: str | None = None,
) -> tuple[Arrays, ...]:
    """Convert the `cotangents` argument to one tuple per order. `source` supplies missing ones."""
    if given is not None and not isinstance(given, list | tuple):
        given = [given]
    given = list(given or ())
    if len(given) > len(slots):
        raise ValueError(
            f"cotangents has {len(given)} entries, but the order is {len(slots)}; pass one "
            "entry per order, so a single vector for order 1 is written [[1.0, 0.0]]"
        )
    entries = []
    for order, wanted in enumerate(slots):
        what, entry = f"cotangents[{order}]", given[order] if order < len(given) else None
        if entry is None:
            entry = [None] * len(wanted)
        elif len(wanted) == 1 and not _is_wrapped(entry, wanted[0]):
            entry = [entry]
        if not isinstance(entry, list | tuple) or len(entry) != len(wanted):
            each = "input in wrt" if order else "output"
            raise ValueError(f"{what} must be a tuple of {len(wanted)} arrays, one per {each}")
        entries.append(
            tuple(
                source(order, k, slot) if v is None else _read(v, what, slot, dtypes, device)
                for k, (v, slot) in enumerate(zip(entry, wanted))
            )
        )
    return tuple(entries)


def _is_wrapped(entry: Any, slot: Slot) -> bool:
    if not isinstance(entry, list | tuple) or len(entry) != 1:
        return False
    if size_of(entry[0])[0] > arrays.SMALL:
        return tuple(entry[0].shape) == slot[0]
    return entry[0] is None or read_array(entry[0], "cotangents")[0].shape == slot[0]


def _read(
    given: Any, what: str, slot: Slot, dtypes: Sequence[np.dtype], device: str | None
) -> Array:
    (shape, complex), (array, _, strides) = slot, copy_of(given, what, None, device)
    own = hasattr(given, "dtype") and is_floating(array.dtype) and array.dtype in dtypes
    if arrays.is_jax(array) and (strides or not own):  # NumPy keeps strides, and rounds it below.
        array = arrays.snapshot(read_array(given, what)[0])
    if array.ndim == 0:
        array = np.full(shape, array)
    if array.shape != shape:
        raise ValueError(f"{what} has shape {array.shape}, but must have shape {shape}")
    if array.dtype.kind == "c" and not complex:
        raise ValueError(f"{what} is complex, but the array that it belongs to is real")
    if not own or complex != (array.dtype.kind == "c"):
        with np.errstate(over="ignore"):
            array = _rounded(np.asarray(array), complex, dtypes)
    if not bits.extent(array).is_finite:
        raise ValueError(f"{what} must be finite in {array.dtype.name}")
    return array
