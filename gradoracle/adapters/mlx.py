"""MLX."""

import copy
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import mlx.core as mx
import numpy as np
from mlx import nn

from .base import Adapter, Data, Function, Job, storage


def _same(module: Any, names: str) -> dict[str, Callable[..., Any]]:
    return {name: getattr(module, name) for name in names.split()}


OPERATORS: dict[str, Callable[..., Any]] = {
    # Elementwise maths
    **_same(mx, "sin cos tan sinh cosh tanh arcsin arccos arctan arcsinh arccosh arctanh"),
    **_same(mx, "exp expm1 log log2 log10 log1p sqrt rsqrt square reciprocal abs negative"),
    **_same(mx, "add subtract multiply divide power maximum minimum arctan2 logaddexp"),
    **_same(mx, "radians degrees floor ceil trunc round sign erf erfinv sigmoid"),
    "clip": lambda x, min, max: mx.clip(x, min, max),
    "mod": mx.remainder,
    # Activations
    **_same(nn, "relu relu6 leaky_relu elu selu celu silu mish log_sigmoid softsign"),
    **_same(nn, "hardswish softshrink"),
    "gelu": lambda x, approximate: (nn.gelu_approx if approximate == "tanh" else nn.gelu)(x),
    "hardshrink": nn.hard_shrink,
    "hardtanh": nn.hard_tanh,
    "prelu": lambda x, weight: nn.prelu(
        x, weight.reshape(() if weight.size == 1 else (-1, *[1] * (x.ndim - 2)))
    ),
    "quick_gelu": nn.gelu_fast_approx,
    "softplus": lambda x, beta: nn.softplus(x) if beta == 1 else nn.softplus(beta * x) / beta,
    "squared_relu": nn.relu2,
}


class Mlx(Adapter):
    name = "mlx"
    operators = OPERATORS
    dtypes = (*Adapter.dtypes, "complex64")
    conjugate = True
    strided = True
    declines = (
        r"\[Primitive::(vjp|jvp)\] Not implemented|(JVP|VJP) .*not (yet )?(implemented|supported)"
        r"|not (yet )?supported on the GPU"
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
