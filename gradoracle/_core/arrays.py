"""NumPy arrays with their strides, and their conversion to and from an adapter's `Data`."""

from types import EllipsisType

import numpy as np
from ml_dtypes import bfloat16

from gradoracle.adapters.base import Data, as_numpy, dtype_name

Shape = tuple[int, ...]
Index = np.ndarray | slice | EllipsisType | tuple[np.ndarray | slice, ...]
Mask = np.ndarray | np.bool_  # A scalar stands for every element.


def numbers(data: Data) -> np.ndarray:
    """Return the elements in their own dtype, if NumPy has it. They may have come as bits."""
    if data.dtype != "bfloat16":
        return np.asarray(data.values)
    values = np.asarray(data.values)
    return values.view(bfloat16) if values.itemsize == 2 else values.astype(bfloat16)


def from_data(data: Data) -> np.ndarray:
    """Make a NumPy array with the dtype and strides that `data` describes."""
    values = numbers(data).astype(data.dtype, copy=False)
    if data.strides is None or values.size == 0:
        return values if values.flags.c_contiguous else values.copy()
    return with_strides(values, data.strides)


def with_strides(array: np.ndarray, strides: tuple[int, ...]) -> np.ndarray:
    """A copy of an array, laid out with `strides`, counted in elements."""
    return as_numpy(Data(array, dtype_name(array.dtype), strides), array.dtype)


def strides_of(array: np.ndarray) -> tuple[int, ...] | None:
    """Return the absolute values of the strides, in elements, or None for a contiguous array."""
    if array.flags.c_contiguous or any(stride % array.itemsize for stride in array.strides):
        return None
    return tuple(abs(stride) // array.itemsize for stride in array.strides)


def snapshot(array: np.ndarray) -> np.ndarray:
    """Copy an array and keep its strides, so that a kernel that overwrites it does no harm."""
    strides = strides_of(array)
    return with_strides(array, strides) if strides else np.array(array, order="C")


def to_data(
    array: np.ndarray, dtype: str | None = None, device: str | None = None, bits: bool = False
) -> Data:
    """Describe an array to an adapter, which builds its tensor in `dtype` if that is given.

    bfloat16 is held as float32, unless the adapter takes its `bits`.
    """
    own = dtype_name(array.dtype)
    held = dtype = dtype or own
    if (dtype == "bfloat16" and not bits) or dtype.startswith("float8"):
        held = "float32"
    elif dtype == "complex32":
        held = "complex64"
    values = array if held == own else array.astype(held)
    return Data(values, dtype, strides_of(array), device)
