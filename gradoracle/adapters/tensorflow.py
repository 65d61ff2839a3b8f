"""TensorFlow, run eagerly. Keras functions work as candidates on its TensorFlow back end."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np
import tensorflow as tf
from tensorflow import math, nn

from .base import Adapter, Data, Function, Job


def _same(module: Any, names: str) -> dict[str, Callable[..., Any]]:
    return {name: getattr(module, name) for name in names.split()}


def _clip(x: Any, min: float | None, max: float | None) -> Any:
    return tf.clip_by_value(x, -np.inf if min is None else min, np.inf if max is None else max)


OPERATORS: dict[str, Callable[..., Any]] = {
    # Elementwise maths
    **_same(math, "sin cos tan sinh cosh tanh exp expm1 log log1p sqrt rsqrt square reciprocal"),
    **_same(math, "abs negative add subtract multiply divide maximum minimum"),
    **_same(math, "floor ceil round sign"),
    "arccos": math.acos,
    "arccosh": math.acosh,
    "arcsin": math.asin,
    "arcsinh": math.asinh,
    "arctan": math.atan,
    "arctan2": math.atan2,
    "arctanh": math.atanh,
    "clip": _clip,
    "mod": math.floormod,
    "power": math.pow,
    # Activations
    **_same(nn, "relu relu6 selu sigmoid silu softsign"),
    "elu": lambda x, alpha: nn.elu(x) if alpha == 1 else tf.where(x > 0, x, alpha * nn.elu(x)),
    "gelu": lambda x, approximate: nn.gelu(x, approximate == "tanh"),
    "leaky_relu": lambda x, negative_slope: nn.leaky_relu(x, negative_slope),
    "log_sigmoid": math.log_sigmoid,
    "softplus": lambda x, beta: nn.softplus(x) if beta == 1 else nn.softplus(beta * x) / beta,
    # Special functions
    **_same(math, "erf erfc erfinv ndtri digamma xlogy xlog1py zeta"),
    "gammainc": math.igamma,
    "gammaincc": math.igammac,
    "gammaln": math.lgamma,
    "i0": math.bessel_i0,
    "i0e": math.bessel_i0e,
    "i1": math.bessel_i1,
    "i1e": math.bessel_i1e,
    "polygamma": lambda x, n: math.polygamma(tf.constant(n, x.dtype), x),
    "spence": math.special.spence,
}


def _dense(gradient: Any) -> Any:
    """A gradient as a tensor. That of a gather comes as `IndexedSlices`."""
    return None if gradient is None else tf.convert_to_tensor(gradient)


class Tensorflow(Adapter):
    name = "tensorflow"
    operators = OPERATORS
    dtypes = (*Adapter.dtypes, "complex64", "complex128")
    conjugate = True
    declines = (
        r"gradient registry has no entry|No gradient defined for operation"
        r"|Could not find device for node|is not in the list of allowed values"
        r"|not in list of allowed values|No OpKernel was registered"
    )

    def __init__(self, device: str | None = None) -> None:
        self.device, self._place = device, None
        if device is not None:
            kind, _, number = device.upper().replace("CUDA", "GPU").partition(":")
            self._place = f"/device:{kind}:{number or 0}"
            if self._place not in [found.name for found in tf.config.list_logical_devices()]:
                raise ValueError(f"TensorFlow has no device {device!r}")

    def array(self, data: Data) -> Any:
        return tf.constant(np.array(data.values, tf.as_dtype(data.dtype).as_numpy_dtype, order="C"))

    def data(self, array: Any) -> Data:
        values = np.asarray(_dense(array).numpy())
        dtype = values.dtype.name
        return Data(values.astype(np.float32) if dtype == "bfloat16" else values, dtype)

    def conj(self, array: Any) -> Any:
        return math.conj(array)

    def context(self, job: Job) -> AbstractContextManager[Any]:
        return tf.device(self._place) if self._place else nullcontext()

    def vjp(
        self, function: Function, primals: list[Any], cotangents: list[Any], nested: bool
    ) -> Sequence[Any]:
        with tf.GradientTape(watch_accessed_variables=False) as tape:
            tape.watch(primals)
            # Two outputs that are one tensor must each get their cotangent.
            outputs = [tf.identity(y) for y in function(primals)]
        return [_dense(g) for g in tape.gradient(outputs, primals, cotangents)]

    def jvp(
        self, function: Function, primals: list[Any], tangents: list[Any], nested: bool
    ) -> Sequence[Any]:
        with tf.autodiff.ForwardAccumulator(primals, tangents) as accumulator:
            outputs = function(primals)
        return accumulator.jvp(outputs, tf.UnconnectedGradients.ZERO)
