"""Floating-point formats: their names, their rounding errors and their range."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import ml_dtypes
import numpy as np


@dataclass(frozen=True, eq=False)
class Format:
    """What rounding to one format can do to a number."""

    name: str
    unit: float
    """The unit roundoff: the largest relative error of one rounding. float64 counts ours too."""
    floor: float
    """The largest error of underflow. Kernels may flush subnormals to 0, except in float16."""
    largest: float

    @property
    def is_half(self) -> bool:
        """Whether this is bfloat16 or float16."""
        return self.name in ("bfloat16", "float16")

    @property
    def computed(self) -> "Format":
        """The format in which kernels compute on such arrays. float8 is only for storage."""
        return BFLOAT16 if self.unit > BFLOAT16.unit else self


BFLOAT16 = Format("bfloat16", 2.0**-8, 2.0**-126, float(ml_dtypes.finfo(ml_dtypes.bfloat16).max))
FLOAT16 = Format("float16", 2.0**-11, 2.0**-24, 65504.0)
FLOAT32 = Format("float32", 2.0**-24, 2.0**-126, float(np.finfo(np.float32).max))
FLOAT64 = Format("float64", 2.0**-52.5, 2.0**-1022, float(np.finfo(np.float64).max))
TF32 = Format("tf32", 2.0**-11, FLOAT32.floor, FLOAT32.largest)

REAL_DTYPES = ("bfloat16", "float16", "float32", "float64")
COMPLEX_DTYPES = ("complex64", "complex128")
FLOAT8_DTYPES = ("float8_e4m3fn", "float8_e5m2")

_FORMATS = {
    np.dtype(ml_dtypes.bfloat16): BFLOAT16,
    np.dtype(np.float16): FLOAT16,
    np.dtype(np.float32): FLOAT32,
    np.dtype(np.float64): FLOAT64,
    np.dtype(np.complex64): FLOAT32,
    np.dtype(np.complex128): FLOAT64,
}
_NARROW = {
    np.dtype(kind): Format(
        name, float(info.eps) / 2, float(info.smallest_subnormal), float(info.max)
    )
    for name, kind in vars(ml_dtypes).items()
    if name.startswith(("float4_", "float6_", "float8_")) and (info := ml_dtypes.finfo(kind))
}
"""The formats of 8 bits and fewer, to which a definition may cast."""
_FORMATS |= {np.dtype(name): _NARROW[np.dtype(name)] for name in FLOAT8_DTYPES}
_SPELLINGS = {
    "bf16": "bfloat16",
    **dict.fromkeys(("f16", "fp16", "half"), "float16"),
    **dict.fromkeys(("f32", "fp32", "single"), "float32"),
    **dict.fromkeys(("f64", "fp64", "double"), "float64"),
    **dict.fromkeys(("c64", "cfloat"), "complex64"),
    **dict.fromkeys(("c128", "cdouble"), "complex128"),
    **dict.fromkeys(("e4m3", "e4m3fn"), "float8_e4m3fn"),
    "e5m2": "float8_e5m2",
    "tensorfloat32": "tf32",
}


def canonical_name(dtype: Any) -> str:
    """Return the name of a format that is given in any common spelling."""
    if dtype is float:
        return "float64"
    text = getattr(dtype, "name", None) or getattr(dtype, "__name__", None) or str(dtype)
    text = text.strip().lower().rpartition(".")[2]
    return _SPELLINGS.get(text, text)


def parse_dtype(dtype: Any) -> np.dtype:
    """Read a dtype in any common spelling: "fp16", "half", `torch.float16`, `np.float16`."""
    name = canonical_name(dtype)
    if name not in REAL_DTYPES + COMPLEX_DTYPES:
        choices = ", ".join(REAL_DTYPES + COMPLEX_DTYPES)
        raise ValueError(f"unknown dtype {dtype!r}; choose from {choices}")
    return np.dtype(name)


def is_floating(dtype: np.dtype) -> bool:
    """Whether arrays of this dtype are differentiated: real or complex floating point."""
    return dtype in _FORMATS


def has_format(dtype: np.dtype) -> bool:
    """Whether this is a floating-point dtype of any width, even one that no input may have."""
    return dtype in _FORMATS or dtype in _NARROW


def format_of(dtype: np.dtype) -> Format:
    """Return the format of a real dtype, or of the real and imaginary parts of a complex one."""
    return _FORMATS.get(dtype) or _NARROW[dtype]


def coarsest(formats: Iterable[Format]) -> Format:
    """Return the least precise format."""
    return max(formats, key=lambda format: (format.unit, format.floor))


def finest(formats: Iterable[Format]) -> Format:
    """Return the most precise format."""
    return min(formats, key=lambda format: format.unit)


def widen(array: Any) -> Any:
    """The same numbers as float64 or complex128. Integers and booleans stay as they are."""
    if not has_format(array.dtype):
        return array
    return array.astype(np.complex128 if array.dtype.kind == "c" else np.float64, copy=False)
