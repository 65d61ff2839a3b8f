"""tinygrad: compiled for the CPU by clang, or without clang in its slow Python interpreter."""

from __future__ import annotations

import os
import subprocess
from collections.abc import Sequence
from contextlib import AbstractContextManager
from functools import cache
from typing import Any

import numpy as np
from tinygrad import Context, Device, Tensor, dtypes
from tinygrad.helpers import DEV, EMULATED_DTYPES

from ._tinygrad_operators import OPERATORS
from .base import Adapter, Data, Function, Job

_DTYPES = {
    name: getattr(dtypes, name)
    for name in (
        *Adapter.dtypes,
        "bool",
        *(f"{u}int{n}" for u in ("", "u") for n in (8, 16, 32, 64)),
    )
}
_NAMES = {dtype: name for name, dtype in _DTYPES.items()}


@cache
def _cpu_backend() -> str:
    """The best CPU backend. tinygrad's own search opens GPUs, and fails without clang."""
    try:
        return Device["CPU"].device
    except (OSError, RuntimeError, ExceptionGroup):
        return "PYTHON"


@cache
def _clang_lacks_bfloat16() -> bool:
    command = [os.environ.get("CC", "clang"), "-fsyntax-only", "-x", "c", "-"]
    return subprocess.run(command, input=b"__bf16 x;", capture_output=True).returncode != 0


def _settings(place: str) -> AbstractContextManager[Any]:
    """Make new tensors on this device, and emulate bfloat16 for a clang older than 15."""
    kind = place.partition(":")[0]
    # Its pool of compiling processes would compete with a sweep's own.
    settings: dict[str, Any] = {"PARALLEL": 0}
    if kind != DEV.device:
        settings["DEV"] = kind
    if kind == "CPU" and _clang_lacks_bfloat16():
        settings["EMULATED_DTYPES"] = f"{EMULATED_DTYPES.value},bfloat16"
    return Context(**settings)


class Tinygrad(Adapter):
    name = "tinygrad"
    operators = OPERATORS
    eager = True
    _array_types = (Tensor,)
    declines = r"failed to compute gradient for"

    def __init__(self, device: str | None = None) -> None:
        self.device = device
        try:
            Device[self._place(None)]
        except Exception as error:
            raise ValueError(f"tinygrad cannot use the device {device!r}: {error}") from None

    def _place(self, device: str | None) -> str:
        name = (device or self.device or DEV.device or "cpu").upper()
        return _cpu_backend() if name == "CPU" else name

    def array(self, data: Data) -> Any:
        # Through a flat buffer: a scalar would become a constant, one with every equal literal.
        flat = np.append(data.values, np.zeros(1, data.values.dtype))
        with _settings(place := self._place(data.device)):
            tensor = Tensor(flat, place, _DTYPES[data.dtype]).realize()
        return tensor[:-1].reshape(data.values.shape)

    def data(self, array: Any) -> Data:
        device = array.device.lower() if isinstance(array.device, str) else None
        with _settings(self._place(device)):
            values = np.array(array.numpy())
        # A weakly typed constant gets its dtype when it is read.
        dtype = _NAMES.get(array.dtype, array.dtype.name if array.dtype in dtypes.fp8s else None)
        return Data(values, dtype or values.dtype.name, None, device)

    def is_floating(self, array: Any) -> bool:
        return array.is_floating_point()

    def context(self, job: Job) -> AbstractContextManager[Any]:
        return _settings(self._place(job.inputs[0].device))

    def vjp(
        self, function: Function, primals: list[Any], cotangents: list[Any], nested: bool
    ) -> Sequence[Any]:
        # `x *= 2` would write into an input's buffer, so the function gets intermediate results.
        outputs = function([x.contiguous_backward() for x in primals])
        parts = [y.gradient(*primals, gradient=v) for y, v in zip(outputs, cotangents)]
        return [sum(rest, first) for first, *rest in zip(*parts)]

    def notes(self) -> list[str]:
        if self._place(None) != "PYTHON":
            return []
        return ["tinygrad ran in its Python interpreter; with clang it compiles for the CPU"]
