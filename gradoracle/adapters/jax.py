"""JAX, with its own derivative rules and none of the oracle's."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cache
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ._jax_operators import OPERATORS
from ._jax_settings import narrowings
from ._load import device_name
from ._training import Outcome, Step, Usage, decoy, scaled, with_aliases
from .base import FLOAT8, Adapter, Data, Function, Job, as_data, dtype_name


@cache
def host() -> str:
    """Name the CPU, or the default device if JAX has already been started without the CPU."""
    platforms = jax.config.jax_platforms  # type: ignore[attr-defined]
    if platforms and "cpu" not in platforms.split(","):
        jax.config.update("jax_platforms", f"{platforms},cpu")  # The first remains the default.
    try:
        return jax.devices("cpu")[0].platform
    except RuntimeError:
        return (platforms or jax.default_backend()).split(",")[0]


def find_device(name: str, user: str = "JAX") -> Any:
    """JAX's device for a name such as "cuda:1" or "cpu". An error names `user` as its subject."""
    platform, _, number = name.lower().partition(":")
    cpu = host()
    try:
        return jax.devices(cpu if platform == "cpu" else platform)[int(number or 0)]
    except (IndexError, RuntimeError, ValueError) as error:
        cure = "; a GPU needs a driver, and jax[cuda12] or jax[cuda13]" * (platform != "cpu")
        raise ValueError(f"{user} cannot use the device {name!r}{cure} ({error})") from None


def _as_bits(data: Data) -> Data:
    return data._replace(values=data.values.view(np.uint16)) if data.dtype == "bfloat16" else data


def _as_numbers(data: Data) -> Data:
    bits = data.dtype == "bfloat16" and data.values.itemsize == 2
    return data._replace(values=data.values.view(jnp.bfloat16)) if bits else data


class Jax(Adapter):
    name = "jax"
    operators = OPERATORS
    dtypes = (*Adapter.dtypes, *FLOAT8, "complex64", "complex128")
    declines = (
        r"Differentiation rule for .* not implemented|Unsupported dtype|does not accept dtype"
        r"|can't apply forward-mode autodiff|Reverse-mode differentiation does not work"
        r"|is not supported, see docstring|gradient with respect to .* not supported"
    )
    lacks_derivative = (
        r"callbacks do not support (JVP|transpose)|FFI call to .* cannot be differentiated"
        r"|Transpose rule .* not implemented|Linearization failed to produce known values"
        r"|pallas_call's \w*(jvp|transpose|linearize)\w*"
    )
    usages = Adapter.usages | {"batched", "bits", "shared"}

    def __init__(self, device: str | None = None) -> None:
        self.device = device
        find_device(device or "cpu")

    def array(self, data: Data) -> Any:
        dtype = jnp.bfloat16 if data.dtype == "bfloat16" else data.dtype
        values = np.array(_as_numbers(data).values, dtype)
        return jax.device_put(values, find_device(data.device or self.device or "cpu"))

    def data(self, array: Any) -> Data:
        data = self._read(array)
        return as_data(data.values, data.device)

    def raw(self, array: Any) -> Data:
        return _as_bits(self._read(array))

    def _read(self, array: Any) -> Data:
        values, device = np.asarray(array), None
        if isinstance(array, jax.Array):
            device = device_name(min(array.devices(), key=lambda device: device.id))
        return Data(values, dtype_name(values.dtype), None, device)

    def train(self, job: Job, usage: Usage) -> list[Outcome]:
        with self._running(job) as job:
            call, inputs = self._caller(job), [self.array(x) for x in job.inputs]
            if not usage.steps:
                return [Outcome(list(map(self.raw, call(inputs))))]
            used = [v is not None for v in usage.steps[0].cotangents]

            def linearize(inputs: list[Any]) -> Any:
                def function(varied: list[Any]) -> list[Any]:
                    given = dict(zip(job.wrt, varied))
                    arrays = [given.get(i, x) for i, x in enumerate(inputs)]
                    outputs = filter(self.is_floating, call(with_aliases(arrays, usage.aliased)))
                    return [y for y, wanted in zip(outputs, used) if wanted]

                return jax.vjp(function, [inputs[i] for i in job.wrt])

            outputs, pull = linearize(inputs)
            outcomes = []
            for step in usage.steps:
                if step.interleaved:
                    with suppress(Exception):  # These may be outside the kernel's domain.
                        linearize([self.array(decoy(_as_numbers(x))) for x in job.inputs])
                outcomes += self._pull(pull, outputs, step)
            return outcomes

    def _pull(self, pull: Any, outputs: list[Any], step: Step) -> list[Outcome]:
        # NumPy does the scaling, since JAX would compile it for every new shape.
        def read(values: Any, factor: float) -> Data:
            return _as_bits(scaled(self._read(values), factor))

        vectors = [scaled(_as_numbers(v), step.scale) for v in step.cotangents if v is not None]
        if step.batched:
            vectors = [v._replace(values=np.stack([v.values, -v.values])) for v in vectors]
        arrays = [self.array(v).astype(y.dtype) for y, v in zip(outputs, vectors)]
        if step.batched:
            rows = list(map(np.asarray, jax.vmap(pull)(arrays)[0]))
            return [Outcome((), [read(g[k], 1 - 2 * k) for g in rows]) for k in range(2)]
        values = [self.raw(y) for y in outputs if step.values]
        return [Outcome(values, [read(g, 1 / step.scale) for g in pull(arrays)[0]])]

    def narrowings(self, job: Job) -> list[tuple[str, str]]:
        def derivative() -> Any:
            outputs = self._derive(job._replace(vectors=()))
            ones = [Data(np.ones(y.shape, np.float32), "float32") for y in outputs]
            return self._derive(job._replace(vectors=[ones]))

        platform = find_device(job.inputs[0].device or self.device or "cpu").platform
        with self._running(job) as job:
            return narrowings(derivative, platform)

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
