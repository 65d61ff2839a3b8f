"""Read whatever a caller passes as an array: a framework's tensor, a NumPy array, or numbers."""

import math
import re
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from gradoracle._candidate.frameworks import adapter, owner
from gradoracle._core import arrays
from gradoracle._core.arrays import Array, Strides
from gradoracle._core.formats import COMPLEX_DTYPES, FLOAT8_DTYPES, REAL_DTYPES, is_floating
from gradoracle.adapters.base import Adapter, Data

_reader = cache(adapter)


def as_list(inputs: Any) -> list[Any]:
    """Return the `inputs` argument as a list. A bare array becomes a list of one."""
    return list(inputs) if isinstance(inputs, list | tuple) else [inputs]


def size_of(given: Any) -> tuple[int, int]:
    """The elements and the bytes of an array, without reading it. Both are 0 for anything else."""
    if not hasattr(given, "dtype") or _special_layout(given):
        return 0, 0
    count = math.prod(getattr(given, "shape", ()))
    return count, count * getattr(given.dtype, "itemsize", 4)


def device_of(given: Any) -> str | None:
    """The device of a PyTorch tensor or a JAX array."""
    return str(given.device) if owner(given) == "torch" else arrays.device_of(given)


def shardings_of(given: list[Any]) -> tuple[Any, ...]:
    """As in `Point`. Empty if no array is on a mesh."""
    found = [getattr(x, "sharding", None) if owner(x) == "jax" else None for x in given]
    found = [own if hasattr(own, "mesh") else None for own in found]
    return tuple(found) if any(found) else ()


def is_floating_array(given: Any, what: str) -> bool:
    """Whether an argument is differentiated by default. A large tensor is not read for this."""
    if size_of(given)[0] > arrays.SMALL and (name := owner(given)):
        return _reader(name).is_floating(given)
    return is_floating(read_array(given, what)[0].dtype)


class Copy(NamedTuple):
    """Our own copy of a caller's array."""

    array: Array
    device: str | None
    """Where the caller's array is."""
    strides: Strides


def copy_of(
    given: Any, what: str, reader: Adapter | None, home: str | None, *, integers: bool = False
) -> Copy:
    """Copy an argument into NumPy or, in a large problem, into JAX on the device `home`."""
    name = owner(given)
    if home and name and size_of(given)[0] > arrays.SMALL and "dlpack" in _reader(name).served:
        with arrays.on_devices().working_on():
            data = _usable(_reader(name).share(given, home), what)
        return Copy(arrays.from_shared(data, home), data.device, data.strides)
    array, device = read_array(given, what, reader, integers)
    return Copy(arrays.kept_on(arrays.snapshot(array), home), device, arrays.strides_of(array))


def _usable(data: Data, what: str) -> Data:
    if data.floating and data.dtype not in REAL_DTYPES + COMPLEX_DTYPES + FLOAT8_DTYPES:
        raise TypeError(_unusable(what, data.dtype))
    return data


def read_array(
    given: Any, what: str, reader: Adapter | None = None, integers: bool = False
) -> tuple[np.ndarray, str | None]:
    """Convert anything array-like to NumPy, and also return the device that it came from.

    Python numbers become float64, unless they are whole and `integers` are expected.
    `what` names the argument in errors. `reader` is the adapter of a third party's framework.
    """
    if name := owner(given):
        reader = _reader(name)
    elif isinstance(given, np.ndarray | np.generic) or not hasattr(given, "dtype"):
        reader = None
    if reader:
        if kind := _special_layout(given):
            raise TypeError(
                f"{what} is a {kind} tensor, which gradoracle cannot pass on as it is; pass a "
                "dense one, and convert it inside the candidate"
            )
        data = _usable(reader.raw(given), what)
        return arrays.from_data(data), data.device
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


def is_special_constant(item: Any) -> bool:
    """Whether an item is a sparse, nested or quantized tensor that needs no gradient."""
    is_constant = owner(item) == "torch" and not getattr(item, "requires_grad", True)
    return is_constant and bool(_special_layout(item))


def _special_layout(array: Any) -> str | None:
    """Name the way in which a tensor is not a plain strided array, if there is one."""
    if getattr(array, "is_nested", False) is True:
        return "nested"
    if getattr(array, "is_quantized", False) is True:
        return "quantized"
    names = f"{getattr(array, 'layout', '') if owner(array) == 'torch' else ''} {type(array)}"
    found = re.search("sparse|mkldnn|ragged|indexedslices", names.lower())
    return found and found[0].replace("indexedslices", "sparse")


def _unusable(what: str, dtype: object) -> str:
    return (
        f"{what} is {dtype}; inputs must be bfloat16, float16, float32, float64, complex64, "
        "complex128, float8_e4m3fn, float8_e5m2, integer or boolean arrays or numbers, and "
        "other arguments go in params="
    )
