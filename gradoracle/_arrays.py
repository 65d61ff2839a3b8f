"""Arrays as callers give them, as host arrays, and as data for an adapter."""

from functools import cache
from typing import Any

import numpy as np

from gradoracle._formats import COMPLEX_DTYPES, REAL_DTYPES, dtype_name, is_floating
from gradoracle._frameworks import adapter, owner
from gradoracle.adapters.base import Adapter, Data, storage


def from_data(data: Data) -> np.ndarray:
    """A host array with the dtype and strides that `data` describes."""
    values = data.values.astype(data.dtype, copy=False)
    if data.strides is None or values.size == 0:
        return values if values.flags.c_contiguous else values.copy()
    return with_strides(values, data.strides)


def with_strides(array: np.ndarray, strides: tuple[int, ...]) -> np.ndarray:
    """A copy of an array, laid out with `strides`, counted in elements."""
    buffer = storage(Data(array, array.dtype.name, strides))
    steps = [stride * array.itemsize for stride in strides]
    return np.ndarray(array.shape, array.dtype, buffer.view(np.uint8).data, strides=steps)


def strides_of(array: np.ndarray) -> tuple[int, ...] | None:
    """An array's strides in elements, or None if it is row-major. Reversed axes run forward."""
    if array.flags.c_contiguous or any(stride % array.itemsize for stride in array.strides):
        return None
    return tuple(abs(stride) // array.itemsize for stride in array.strides)


def snapshot(array: np.ndarray) -> np.ndarray:
    """A copy in the same layout. A kernel may reach the caller's own array, and write into it."""
    strides = strides_of(array)
    return with_strides(array, strides) if strides else np.array(array, order="C")


def to_data(array: np.ndarray, dtype: str | None = None, device: str | None = None) -> Data:
    """A host array for an adapter, to be made in `dtype` if that is not its own."""
    own = dtype_name(array.dtype)
    held = "float32" if (dtype := dtype or own) == "bfloat16" else dtype
    values = array if held == own else array.astype(held)
    return Data(values, dtype, strides_of(array), device)


@cache
def _reader(framework: str) -> Adapter:
    return adapter(framework)


def read_array(
    given: Any, what: str, reader: Adapter | None = None, integers: bool = False
) -> tuple[np.ndarray, str | None]:
    """Anything array-like as a host array, and the device it came from.

    Python numbers become float64, unless they are whole and `integers` are expected.
    `reader` reads the arrays of a framework that we do not know.
    """
    if name := owner(given):
        reader = _reader(name)
    elif isinstance(given, np.ndarray | np.generic) or not hasattr(given, "dtype"):
        reader = None
    if reader:
        data = reader.data(given)
        if data.floating and data.dtype not in REAL_DTYPES + COMPLEX_DTYPES:
            raise TypeError(_unusable(what, data.dtype))
        return from_data(data), data.device
    try:
        array = np.asarray(given)
    except (ValueError, TypeError, RuntimeError) as error:
        raise ValueError(f"{what} is not a rectangular array of numbers: {error}") from None
    if np.ma.is_masked(given):
        raise TypeError(f"{what} is a masked array; pass its filled values")
    if not hasattr(given, "dtype") and array.dtype.kind in "iuf":
        whole = integers and (array.dtype.kind != "f" or array.size == 0)
        array = array.astype(np.int64 if whole else np.float64)
    if not array.dtype.isnative:
        array = array.astype(array.dtype.newbyteorder("="))
    if array.dtype.kind not in "biu" and not is_floating(array.dtype):
        raise TypeError(_unusable(what, type(given).__name__ if array.ndim == 0 else array.dtype))
    return array, None


def _unusable(what: str, dtype: object) -> str:
    return (
        f"{what} is {dtype}; inputs must be bfloat16, float16, float32, float64, complex64, "
        "complex128, integer or boolean arrays or numbers, and other arguments go in params="
    )
