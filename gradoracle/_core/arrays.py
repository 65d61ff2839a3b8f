"""The two kinds of array that pass between packages, and the one place that tells them apart.

An array is NumPy's, or JAX's if it belongs to a large problem and so stays on its device. Code for
both is a function `f(xp, *arrays)` without branches on values, where `xp` is `numpy` or
`jax.numpy`. `run` calls it on NumPy's arrays and compiles it for JAX's.
"""

from collections.abc import Callable, Hashable
from types import EllipsisType, ModuleType
from typing import Any, TypeAlias

import numpy as np
from ml_dtypes import bfloat16

from gradoracle.adapters.base import Data, as_numpy, dtype_name

Array: TypeAlias = Any
"""NumPy's or JAX's. JAX is not imported for its type, since fixtures are judged without it."""
Shape = tuple[int, ...]
Strides = tuple[int, ...] | None
"""Counted in elements. None is row-major."""
Place = tuple[slice, ...]
"""A block of an array: a slice for each of its first axes. The empty place is the whole array."""
Index = np.ndarray | slice | EllipsisType | tuple[np.ndarray | slice, ...]

LARGE = 2**20
"""With this many elements in its inputs or its outputs, a problem keeps its arrays on the device.
Below it NumPy is quicker, since JAX compiles each program for each shape."""
SMALL = 2**14
"""An array of up to this many elements is NumPy's even in a large problem, as a loss is."""


def on_devices() -> ModuleType:
    """The module that works on JAX arrays. This imports JAX."""
    from gradoracle._graph import device

    return device


def is_jax(array: Any) -> bool:
    return not isinstance(array, np.ndarray) and hasattr(array, "devices")


def device_of(*arrays: Any) -> str | None:
    """The device of the first JAX array, or None if all are NumPy's."""
    for array in arrays:
        if is_jax(array):
            return on_devices().device_of(array)
    return None


def run(function: Callable[..., Any], *arguments: Any, **static: Hashable) -> Any:
    """Call `function(xp, *arguments, **static)`. An argument may be a list or dict of arrays."""
    if device := _device_among(arguments):
        return on_devices().call(device, function, *arguments, **static)
    return function(np, *arguments, **static)


def measure(function: Callable[..., Any], *arguments: Any, **static: Hashable) -> Any:
    """`run` a function that gives only a few numbers, and return those in NumPy."""
    if device := _device_among(arguments):
        return on_devices().call_for_numbers(device, function, *arguments, **static)
    return function(np, *arguments, **static)


def _device_among(arguments: tuple[Any, ...]) -> str | None:
    for given in arguments:
        if type(given) is dict:
            given = list(given.values())
        if device := device_of(*given) if type(given) is list else device_of(given):
            return device
    return None


def kept_on(array: Any, device: str | None) -> Array:
    """An array as a problem on this device holds it. None stands for NumPy."""
    if device is None or array.size <= SMALL:
        return np.asarray(array)
    return on_devices().put(array, device)


def cut(array: Array, place: Place) -> Array:
    """A block of an array."""
    if not place:
        return array
    if not is_jax(array):
        return array[place]
    shape = (*(s.stop - s.start for s in place), *array.shape[len(place) :])
    return array if shape == array.shape else on_devices().cut(array, starts(place, array), shape)


def paste(whole: Array, block: Array, place: Place) -> Array:
    """Write a block into an array, and return the array."""
    if is_jax(whole):
        return on_devices().paste(whole, block, starts(place, whole))
    whole[place] = block
    return whole


def starts(place: Place, array: Array) -> list[int]:
    """The index of a block's first element."""
    return [s.start for s in place] + [0] * (array.ndim - len(place))


def full(shape: Shape, value: Any, dtype: np.dtype, device: str | None) -> Array:
    """A new array of one value, in NumPy or on a device."""
    if device is None:
        return np.full(shape, value, dtype) if value else np.zeros(shape, dtype)
    return on_devices().put(np.broadcast_to(np.array(value, dtype), shape), device)


def numbers(data: Data) -> np.ndarray:
    """Return the elements in their own dtype, if NumPy has it. They may have come as bits."""
    if data.dtype != "bfloat16":
        return np.asarray(data.values)
    values = np.asarray(data.values)
    return values.view(bfloat16) if values.itemsize == 2 else values.astype(bfloat16)


def from_shared(data: Data, device: str) -> Array:
    """Make a JAX array of what an adapter's `share` gave, on the same memory if possible."""
    array = on_devices().put(data.values, device)
    return run(_viewed, array, dtype=data.dtype) if data.dtype.startswith("float8") else array


def _viewed(xp: Any, array: Array, *, dtype: str) -> Array:
    return array.view(dtype)


def from_data(data: Data) -> np.ndarray:
    """Make a NumPy array with the dtype and strides that `data` describes."""
    values = numbers(data).astype(data.dtype, copy=False)
    if data.strides is None or values.size == 0:
        return values if values.flags.c_contiguous else values.copy()
    return with_strides(values, data.strides)


def with_strides(array: np.ndarray, strides: tuple[int, ...]) -> np.ndarray:
    """A copy of an array, laid out with `strides`, counted in elements."""
    return as_numpy(Data(array, dtype_name(array.dtype), strides), array.dtype)


def strides_of(array: Array) -> Strides:
    """Return the absolute values of the strides, or None for a contiguous array, as JAX's are."""
    if is_jax(array) or array.flags.c_contiguous:
        return None
    if any(stride % array.itemsize for stride in array.strides):
        return None
    return tuple(abs(stride) // array.itemsize for stride in array.strides)


def distinct(array: Array) -> Array:
    """An array without the repeats that broadcasting has made."""
    if is_jax(array) or all(array.strides):
        return array
    return array[tuple(slice(None) if stride else slice(1) for stride in array.strides)]


def snapshot(array: Array) -> Array:
    """Copy an array and keep its strides, so that a kernel that overwrites it does no harm."""
    if is_jax(array):  # Nothing can write to it.
        return array
    strides = strides_of(array)
    return with_strides(array, strides) if strides else np.array(array, order="C")


def to_data(
    array: Array,
    dtype: str | None = None,
    device: str | None = None,
    bits: bool = False,
    strides: Strides = None,
) -> Data:
    """Describe an array to an adapter, which builds its tensor in `dtype` if that is given.

    In NumPy, bfloat16 is held as float32, unless the adapter takes its `bits`. A JAX array is
    passed on as it is, to be laid out with `strides`.
    """
    own = dtype_name(array.dtype)
    held = dtype = dtype or own
    if is_jax(array):
        return Data(array, dtype, strides, device)
    if (dtype == "bfloat16" and not bits) or dtype.startswith("float8"):
        held = "float32"
    elif dtype == "complex32":
        held = "complex64"
    values = array if held == own else distinct(array).astype(held)
    if values.shape != array.shape:
        values = np.broadcast_to(values, array.shape)
    return Data(values, dtype, strides_of(array), device)
