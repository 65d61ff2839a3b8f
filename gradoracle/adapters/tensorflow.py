"""TensorFlow, run eagerly. Keras functions work as candidates on its TensorFlow back end."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np
import tensorflow as tf
from tensorflow import math

from ._tensorflow_operators import OPERATORS
from .base import Adapter, Data, Function, Job, as_data


def _dense(gradient: Any) -> Any:
    """A gradient as a tensor. That of a gather comes as `IndexedSlices`."""
    return None if gradient is None else tf.convert_to_tensor(gradient)


def _place(device: str) -> str:
    kind, _, number = device.upper().replace("CUDA", "GPU").partition(":")
    return f"/device:{kind}:{number or 0}"


class Tensorflow(Adapter):
    name = "tensorflow"
    operators = OPERATORS
    dtypes = (*Adapter.dtypes, "complex64", "complex128")
    conjugate = True
    eager = True
    _array_types = (tf.Tensor, tf.Variable, tf.IndexedSlices)
    declines = (
        r"gradient registry has no entry|No gradient defined for operation"
        r"|Could not find device for node|is not in the list of allowed values"
        r"|not in list of allowed values|No OpKernel was registered"
        r"|must have `float`-like `dtype`|does not support matrices of type"
        r"|components have incorrect types: (b?float16) \1|RFFT requires tf.float32"
    )

    def __init__(self, device: str | None = None) -> None:
        self.device, self._place = device, None
        if device is not None:
            self._place = _place(device)
            if self._place not in [found.name for found in tf.config.list_logical_devices()]:
                raise ValueError(f"TensorFlow has no device {device!r}")

    def array(self, data: Data) -> Any:
        return tf.constant(np.array(data.values, tf.as_dtype(data.dtype).as_numpy_dtype, order="C"))

    def data(self, array: Any) -> Data:
        tensor = _dense(array)
        place = tf.DeviceSpec.from_string(getattr(tensor, "device", ""))
        kind = (place.device_type or "CPU").lower().replace("gpu", "cuda")
        return as_data(np.asarray(tensor.numpy()), f"{kind}:{place.device_index or 0}")

    def conj(self, array: Any) -> Any:
        return math.conj(array)

    def context(self, job: Job) -> AbstractContextManager[Any]:
        place = self._place_of(job)
        return tf.device(place) if place else nullcontext()

    def narrowings(self, job: Job) -> list[tuple[str, str]]:
        place = self._place_of(job)
        on_gpu = "GPU" in place if place else tf.config.list_logical_devices("GPU")
        allowed = on_gpu and tf.config.experimental.tensor_float_32_execution_enabled()
        if allowed and any(x.dtype in ("float32", "complex64") for x in job.inputs):
            return [("matmul=tf32", "TensorFlow's tensor_float_32_execution is enabled")]
        return []

    def _place_of(self, job: Job) -> str | None:
        """The device that was asked for, or else the one that the floating inputs came from."""
        devices = [x.device for x in job.inputs if x.device and x.floating]
        return self._place or (_place(max(devices)) if devices else None)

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
