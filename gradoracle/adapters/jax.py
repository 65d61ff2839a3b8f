"""JAX, with its own derivative rules and none of the oracle's."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ._jax_operators import OPERATORS
from .base import Adapter, Data, Function, Job, as_data


def find_device(name: str, user: str = "JAX") -> Any:
    """JAX's device for a name such as "cuda:1" or "cpu". An error names `user` as its subject."""
    platform, _, number = name.lower().partition(":")
    try:
        return jax.devices(platform)[int(number or 0)]
    except (IndexError, RuntimeError, ValueError) as error:
        cure = "; a GPU needs a driver and `pip install 'jax[cuda13]'`" * (platform != "cpu")
        raise ValueError(f"{user} cannot use the device {name!r}{cure} ({error})") from None


class Jax(Adapter):
    name = "jax"
    operators = OPERATORS
    dtypes = (*Adapter.dtypes, "complex64", "complex128")
    declines = (
        r"Differentiation rule for .* not implemented|Unsupported dtype|does not accept dtype"
        r"|can't apply forward-mode autodiff|Reverse-mode differentiation does not work"
        r"|is not supported, see docstring|gradient with respect to .* not supported"
    )

    def __init__(self, device: str | None = None) -> None:
        self.device = device
        find_device(device or "cpu")

    def array(self, data: Data) -> Any:
        values = np.array(data.values, jnp.bfloat16 if data.dtype == "bfloat16" else data.dtype)
        return jax.device_put(values, find_device(data.device or self.device or "cpu"))

    def data(self, array: Any) -> Data:
        values, device = np.asarray(array), None
        if isinstance(array, jax.Array):
            found = min(array.devices(), key=lambda device: device.id)
            platform = "cuda" if found.platform == "gpu" else found.platform
            device = f"{platform}:{jax.devices(found.platform).index(found)}"
        return as_data(values, device)

    @contextmanager
    def context(self, job: Job) -> Iterator[None]:
        wide = any(x.dtype in ("float64", "complex128") for x in job.inputs)
        with jax.enable_x64(wide or jax.enable_x64.value):
            yield

    def vjp(
        self, function: Function, primals: list[Any], cotangents: list[Any], nested: bool
    ) -> Sequence[Any]:
        outputs, pull = jax.vjp(function, primals)
        return pull([v.astype(y.dtype) for y, v in zip(outputs, cotangents)])[0]

    def jvp(
        self, function: Function, primals: list[Any], tangents: list[Any], nested: bool
    ) -> Sequence[Any]:
        return jax.jvp(function, (primals,), (tangents,))[1]
