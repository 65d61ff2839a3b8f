"""MLX."""

from __future__ import annotations

import copy
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import mlx.core as mx
import numpy as np

from ._mlx_operators import OPERATORS
from .base import Adapter, Data, Function, Job, storage


class Mlx(Adapter):
    name = "mlx"
    operators = OPERATORS
    dtypes = (*Adapter.dtypes, "complex64")
    conjugate = True
    strided = True
    eager = True
    _array_types = (mx.array,)
    declines = (
        r"\[Primitive::(vjp|jvp)\] Not implemented|(JVP|VJP) .*not (yet )?(implemented|supported)"
        r"|not (yet )?supported on the GPU|Received empty array"
        r"|Cannot calculate (VJP|JVP) with respect to indices|Not supported for complex"
        r"|got unsupported data type"
    )

    def __init__(self, device: str | None = None) -> None:
        self.device, self._place = device, None
        if device is not None:
            self._place = {"cpu": mx.cpu, "gpu": mx.gpu, "cuda": mx.gpu}.get(device)
            if self._place is None or not mx.is_available(self._place):
                raise ValueError(f"MLX has no device {device!r}")

    def array(self, data: Data) -> Any:
        # Without a dtype, MLX narrows float64.
        dtype = mx.bool_ if data.dtype == "bool" else getattr(mx, data.dtype)
        if not data.strides:
            return mx.array(np.array(data.values, order="C"), dtype)
        return mx.as_strided(mx.array(storage(data), dtype), data.values.shape, data.strides)

    def data(self, array: Any) -> Data:
        dtype = str(array.dtype).rpartition(".")[2]
        # A failure inside the buffer protocol would end the process, so evaluate first.
        bits = array.view(mx.uint16) if dtype == "bfloat16" else array
        mx.eval(bits)
        values = np.asarray(bits)
        strides = tuple(abs(step) // values.itemsize for step in values.strides)
        dense = values.flags.c_contiguous
        if dtype == "bfloat16":
            values = np.asarray(values.astype(np.uint32) << np.uint32(16)).view(np.float32)
        return Data(values, dtype, None if dense else strides)

    def context(self, job: Job) -> AbstractContextManager[Any]:
        return nullcontext() if self._place is None else mx.stream(self._place)

    def vjp(
        self, function: Function, primals: list[Any], cotangents: list[Any], nested: bool
    ) -> Sequence[Any]:
        return mx.vjp(_on_copies(function), primals, cotangents)[1]

    def jvp(
        self, function: Function, primals: list[Any], tangents: list[Any], nested: bool
    ) -> Sequence[Any]:
        return mx.jvp(_on_copies(function), primals, tangents)[1]


def _on_copies(function: Function) -> Callable[..., list[Any]]:
    """The function, with inputs and outputs that are arrays of their own.

    `x *= 2` rebinds an input, and MLX would then differentiate with respect to the product.
    Of two outputs that are one array, MLX would use the first cotangent only.
    """
    return lambda *primals: [mx.contiguous(y) for y in function(list(map(copy.copy, primals)))]
