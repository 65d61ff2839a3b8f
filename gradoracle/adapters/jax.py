"""JAX, with its own derivative rules and none of the oracle's."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cache, wraps
from itertools import compress
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ._jax_operators import OPERATORS
from ._jax_settings import narrowings
from ._load import device_name
from ._training import StepOutcome, TrainingStep, Usage, decoy, from_opposites, scaled, with_aliases
from .base import FLOAT8, Adapter, Data, Function, Job, as_data, dtype_name

_SMALL = 2**14
"""NumPy prepares arrays of up to this many elements, since JAX compiles for each shape."""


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
        cure = "; a GPU needs a driver, and jax[cuda12] or jax[cuda13]" if platform != "cpu" else ""
        raise ValueError(f"{user} cannot use the device {name!r}{cure} ({error})") from None


def device_of(array: Any) -> str:
    """The name of the device that holds an array, or its first shard."""
    return device_name(min(array.devices(), key=lambda device: device.id)) or "cpu"


def with_shardings(function: Any, shardings: Sequence[Any]) -> Any:
    """A function that first spreads its inputs as the caller's were. None leaves one as it is."""

    @wraps(function)
    def spread(*inputs: Any, **params: Any) -> Any:
        pairs = zip(inputs, shardings)
        return function(*(jax.device_put(x, own) if own else x for x, own in pairs), **params)

    return spread


def _like(cotangent: Any, output: Any) -> Any:
    """A cotangent with its output's dtype, and with its sharding if that is part of its type."""
    sharding, cotangent = jax.typeof(output).sharding, cotangent.astype(output.dtype)
    if sharding.mesh.explicit_axes and cotangent.ndim == output.ndim:
        if isinstance(output, jax.core.Tracer):
            return jax.reshard(cotangent, sharding)
        return jax.device_put(cotangent, output.sharding)
    return cotangent


def _as_bits(data: Data) -> Data:
    is_half = data.dtype == "bfloat16" and data.values.itemsize == 2
    return data._replace(values=data.values.view(np.uint16)) if is_half else data


def _as_numbers(data: Data) -> Data:
    bits = data.dtype == "bfloat16" and data.values.dtype == np.uint16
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
    usages = Adapter.usages | {"batched", "bits", "dlpack", "native", "shared"}

    def __init__(self, device: str | None = None) -> None:
        self.device = device
        find_device(device or "cpu")

    def array(self, data: Data) -> Any:
        dtype = jnp.bfloat16 if data.dtype == "bfloat16" else data.dtype
        values, device = _as_numbers(data).values, find_device(data.device or self.device or "cpu")
        if isinstance(values, jax.Array):  # A copy, since a kernel may donate its input.
            return jax.device_put(values, device, may_alias=False).astype(dtype)
        # A function that uses a mesh refuses an array that has been committed to one device.
        device = None if device == (jax.default_device.value or jax.devices()[0]) else device
        if values.size > _SMALL and not any(values.strides):
            return jnp.full(values.shape, values.flat[0], dtype, device=device)
        return jax.device_put(np.array(values, dtype), device)

    def share(self, array: Any, device: str) -> Data:
        if not isinstance(array, jax.Array):
            return self.data(array)
        return Data(jnp.copy(array), dtype_name(array.dtype), None, device_of(array))

    def data(self, array: Any) -> Data:
        data = self._read(array)
        return as_data(data.values, data.device)

    def raw(self, array: Any) -> Data:
        return _as_bits(self._read(array)) if "bits" in self.served else self.data(array)

    def _read(self, array: Any) -> Data:
        values = np.asarray(array)
        device = device_of(array) if isinstance(array, jax.Array) else None
        return Data(values, dtype_name(values.dtype), None, device)

    def _train(self, job: Job, usage: Usage) -> list[StepOutcome]:
        job, call = self._lifted(job, usage)
        inputs = [self.array(x) for x in job.inputs]
        if not usage.steps:
            return [StepOutcome([self._result(job, y) for y in call(inputs)])]

        def linearize(inputs: list[Any], used: list[bool]) -> Any:
            whole = self._varying(job, lambda x: call(with_aliases(x, usage.aliased)), inputs)
            return jax.vjp(lambda x: [*compress(whole(x), used)], [inputs[i] for i in job.wrt])

        outcomes, used = [], list[bool]()
        for step in usage.steps:
            before, used = used, [v is not None for v in step.cotangents]
            if used != before:  # Arrays cannot change, so one forward pass serves all steps.
                outputs, pull = linearize(inputs, used)
            if step.interleaved:
                with suppress(Exception):  # These may be outside the kernel's domain.
                    linearize([self.array(decoy(_as_numbers(x))) for x in job.inputs], used)
            outcomes.append(self._pull(job, pull, outputs, step))
        return outcomes

    def _result(self, job: Job, array: Any, factor: float = 1) -> Data:
        if shared := self._shared(job, array):
            return scaled(shared, factor)
        return _as_bits(scaled(_as_numbers(self.raw(array)), factor))

    def _pull(self, job: Job, pull: Any, outputs: list[Any], step: TrainingStep) -> StepOutcome:
        vectors = [scaled(_as_numbers(v), step.scale) for v in step.cotangents if v is not None]
        if step.batched:
            pairs = [v.values.__array_namespace__().stack([v.values, -v.values]) for v in vectors]
            vectors = [v._replace(values=pair) for v, pair in zip(vectors, pairs)]
        arrays = [_like(self.array(v), y) for y, v in zip(outputs, vectors)]
        if step.batched:
            rows = [g if job.shared else np.asarray(g) for g in jax.vmap(pull)(arrays)[0]]
            with np.errstate(all="ignore"):
                found = [from_opposites(g).astype(g.dtype) for g in rows]
            return StepOutcome((), [self._result(job, g) for g in found])
        values = [self._result(job, y) for y in outputs if step.values]
        return StepOutcome(values, [self._result(job, g, 1 / step.scale) for g in pull(arrays)[0]])

    def narrowings(self, job: Job) -> list[tuple[str, str]]:
        def derivative() -> Any:
            outputs = self._derive(job._replace(vectors=()))
            ones = [Data(np.broadcast_to(np.float32(1), y.shape), "float32") for y in outputs]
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
        return pull([_like(v, y) for y, v in zip(outputs, cotangents)])[0]

    def jvp(
        self, function: Function, primals: list[Any], tangents: list[Any], nested: bool
    ) -> Sequence[Any]:
        return jax.jvp(function, (primals,), (tangents,))[1]
