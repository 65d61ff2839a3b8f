"""The format of messages between processes. Unlike pickle, reading one never runs code.

A message is a magic number, the length of a JSON tree, that tree, and the little-endian bytes of
each array in the tree, in order. Numbers, strings, booleans and None are JSON's own; everything
else is a list that starts with a tag, such as "tuple".
"""

from __future__ import annotations

import json
import math
import struct
from collections.abc import Mapping
from typing import IO, Any

import numpy as np

from gradoracle.adapters._training import StepOutcome, TrainingStep, Usage
from gradoracle.adapters.base import Data, Job, dtype_name

MAX_TREE_BYTES = 2**24
MAX_ARRAY_BYTES = 2**36
"""The limit on all arrays of a message together, and on the memory that any strides span."""
MAX_DEPTH = 32

_MAGIC = b"GOR1"
_HEAD = struct.Struct("<4sI")
_CHUNK = 2**20
_RECORDS = (Job, StepOutcome, TrainingStep, Usage)
"""The named tuples that arrive as such, with their class's name as their tag."""
_DTYPES = {
    name: np.dtype(name).newbyteorder("<")
    for name in (
        *(f"{kind}{bits}" for kind in ("int", "uint") for bits in (8, 16, 32, 64)),
        *("bool", "float16", "float32", "float64", "complex64", "complex128"),
    )
}


class WireError(ValueError):
    """The bytes are not a message, or the message is beyond a limit."""


def encode(message: Any) -> list[bytes]:
    """The pieces of a message, to be written in order. TypeError if it is not plain data."""
    arrays: list[np.ndarray] = []
    tree = json.dumps(_tree(message, arrays, 0), separators=(",", ":")).encode()
    _check_size("description", len(tree), MAX_TREE_BYTES)
    _check_size("arrays", sum(x.nbytes for x in arrays), MAX_ARRAY_BYTES)
    pieces = [x.astype(_DTYPES[dtype_name(x.dtype)], copy=False).tobytes() for x in arrays]
    return [_HEAD.pack(_MAGIC, len(tree)) + tree, *pieces]


def write(stream: IO[bytes], pieces: list[bytes]) -> None:
    """Send what `encode` made."""
    stream.writelines(pieces)
    stream.flush()


def read(stream: IO[bytes]) -> Any:
    """The next message. EOFError if the stream ends first, and WireError for anything malformed."""
    magic, length = _HEAD.unpack(_read_exactly(stream, _HEAD.size))
    if magic != _MAGIC:
        raise WireError(f"a message starts with {_MAGIC!r}, not {magic!r}")
    _check_size("description", length, MAX_TREE_BYTES)
    try:
        return _Reader(stream).value(json.loads(_read_exactly(stream, length).decode()), 0)
    except WireError:
        raise
    except (ValueError, TypeError, OverflowError, RecursionError) as error:
        raise WireError(f"malformed message: {error}") from None


def _check_size(what: str, size: int, limit: int) -> None:
    if size > limit:
        raise WireError(f"{size:,} bytes for the {what} of a message; the limit is {limit:,}")


def _read_exactly(stream: IO[bytes], count: int) -> bytearray:
    """Read `count` bytes in chunks, so that a false count cannot reserve much memory."""
    buffer = bytearray()
    while len(buffer) < count:
        if not (chunk := stream.read(min(count - len(buffer), _CHUNK))):
            raise EOFError(f"the stream ended {count - len(buffer):,} bytes early")
        buffer += chunk
    return buffer


def _tree(value: Any, arrays: list[np.ndarray], depth: int) -> Any:
    def node(tag: str, *items: Any) -> list[Any]:
        return [tag, *(_tree(item, arrays, depth + 1) for item in items)]

    if depth > MAX_DEPTH:
        raise WireError(f"a message is nested more than {MAX_DEPTH} deep")
    if isinstance(value, (np.ndarray, np.generic)) and dtype_name(value.dtype) in _DTYPES:
        arrays.append(np.asarray(value))
        tag = "array" if isinstance(value, np.ndarray) else "scalar"
        return [tag, dtype_name(value.dtype), *value.shape]
    if value is None or isinstance(value, (bool, int, float, str)):
        return value
    if isinstance(value, Data):
        values = np.asarray(value.values)
        if value.dtype == "bfloat16" and values.itemsize == 2:  # The reader may lack ml_dtypes.
            values = values.view(np.uint16)
        strides = None if value.strides is None else tuple(map(int, value.strides))
        return node("data", values, value.dtype, strides, value.device)
    if isinstance(value, _RECORDS):
        return node(type(value).__name__, *value)
    if isinstance(value, (list, tuple)):
        return node("list" if isinstance(value, list) else "tuple", *value)
    if isinstance(value, Mapping):
        return node("dict", *value.items())
    if isinstance(value, complex):
        return node("complex", value.real, value.imag)
    if isinstance(value, slice):
        return node("slice", value.start, value.stop, value.step)
    if value is Ellipsis:
        return node("ellipsis")
    raise TypeError(f"{value!r} is not plain data, so it cannot pass to another interpreter")


def _are_sizes(items: Any) -> bool:
    return all(type(n) is int and n >= 0 for n in items)


class _Reader:
    def __init__(self, stream: IO[bytes]) -> None:
        self.stream, self.size = stream, 0

    def value(self, tree: Any, depth: int) -> Any:
        if depth > MAX_DEPTH:
            raise WireError(f"a message is nested more than {MAX_DEPTH} deep")
        if not isinstance(tree, (list, dict)):
            return tree
        if isinstance(tree, dict) or not tree:
            raise WireError("a node has no tag")
        tag, *rest = tree
        if tag in ("array", "scalar"):
            array = self.array(*rest)
            return array if tag == "array" else array[()]
        if tag not in _BUILDERS:
            raise WireError(f"unknown tag {tag!r:.40}")
        return _BUILDERS[tag](*[self.value(item, depth + 1) for item in rest])

    def array(self, name: str, *shape: int) -> np.ndarray:
        if name not in _DTYPES or len(shape) > 64 or not _are_sizes(shape):
            raise WireError(f"no array has the dtype {name!r:.40} and the shape {shape!r:.80}")
        size = math.prod(shape) * _DTYPES[name].itemsize
        self.size += size
        _check_size("arrays", self.size, MAX_ARRAY_BYTES)
        flat = np.frombuffer(
            _read_exactly(self.stream, size), "uint8" if name == "bool" else _DTYPES[name]
        )
        return flat.astype(name, copy=False).reshape(shape)


def _data(values: Any, dtype: Any, strides: Any, device: Any) -> Data:
    if not isinstance(values, np.ndarray) or not isinstance(dtype, str):
        raise WireError("data needs an array and the name of a dtype")
    if not (device is None or isinstance(device, str)):
        raise WireError("a device must be a name")
    if strides is not None:
        if not isinstance(strides, tuple) or len(strides) != values.ndim or not _are_sizes(strides):
            raise WireError(f"the strides {strides!r:.80} do not fit the shape {values.shape}")
        span = sum(max(size - 1, 0) * stride for size, stride in zip(values.shape, strides))
        _check_size("strides", span * values.itemsize, MAX_ARRAY_BYTES)
    return Data(values, dtype, strides, device)


_BUILDERS: dict[str, Any] = {
    **{record.__name__: record for record in _RECORDS},
    "complex": complex,
    "data": _data,
    "dict": lambda *pairs: dict(pairs),
    "ellipsis": lambda: Ellipsis,
    "list": lambda *items: list(items),
    "slice": slice,
    "tuple": lambda *items: items,
}
