"""Work on JAX arrays, which is how a large array stays on its device.

`_core/arrays.py` loads this file only when it meets such an array.
"""

import threading
from collections.abc import Callable, Hashable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cache, lru_cache, partial, wraps
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental.compilation_cache import compilation_cache

from gradoracle._core import folders
from gradoracle._graph import jax_compat
from gradoracle._graph.settings import own_settings
from gradoracle._graph.types import Array, Namespace
from gradoracle.adapters.jax import device_of, find_device

_cache_users: list[None] = []
"""One entry for each block that is now using our folder as JAX's persistent cache."""
_cache_lock = threading.Lock()


@cache
def _cache_folder() -> Path | None:
    return folders.folder("jax")


@contextmanager
def _persistent_cache() -> Iterator[None]:
    """Keep what JAX compiles in this block on disk: in the user's cache if there is one."""
    location = jax_compat.setting("compilation_cache_dir")
    with jax_compat.setting("persistent_cache_min_compile_time_secs")(0.0):
        if location.value or not (folder := _cache_folder()):
            yield
            return
        with _cache_lock:
            _cache_users.append(None)
        try:
            with location(str(folder)):
                yield
        finally:
            # JAX opens one cache for the whole process. Closing ours leaves the user free to
            # choose theirs later, and keeps their own programs out of our folder.
            with _cache_lock:
                _cache_users.pop()
                if not _cache_users:
                    compilation_cache.reset_cache()


@contextmanager
def working_on(device: str | None = None) -> Iterator[None]:
    """The settings for all of the oracle's work on JAX arrays. New arrays go to `device`."""
    with ExitStack() as stack:
        stack.enter_context(own_settings())
        stack.enter_context(_persistent_cache())
        if device:
            stack.enter_context(jax.default_device(_handle(device)))
        yield


def jit(function: Callable[..., Any], device: str, **options: Any) -> Callable[..., Any]:
    """`jax.jit`, with the compiler's options that suit our programs on a device."""
    compiler = jax_compat.cpu_compiler_options() if device.startswith("cpu") else {}
    return jax.jit(function, compiler_options=compiler, **options)


@lru_cache(maxsize=256)
def _compiled(
    function: Callable[..., Any], device: str, static: tuple[tuple[str, Hashable], ...]
) -> Callable[..., Any]:
    return jit(
        wraps(function, assigned=["__name__"])(partial(function, jnp, **dict(static))), device
    )


def call(device: str, function: Callable[..., Any], *arguments: Any, **static: Hashable) -> Any:
    """Compile and run `function(jax.numpy, *arguments, **static)` on a device."""
    with working_on(device):
        return _compiled(function, device, tuple(static.items()))(*arguments)


def call_for_numbers(
    device: str, function: Callable[..., Any], *arguments: Any, **static: Hashable
) -> Any:
    """The same, with the results brought to the host."""
    with working_on(device):
        return jax.device_get(_compiled(function, device, tuple(static.items()))(*arguments))


def put(array: Any, device: str) -> jax.Array:
    """Make a JAX array on a device from NumPy's, JAX's, or a contiguous tensor with DLPack.

    It may share the memory of `array`, so nothing may write to that afterwards.
    """
    with working_on():  # Outside 64-bit mode, JAX would narrow float64 without a word.
        if isinstance(array, np.ndarray | np.generic):
            if array.size > 1 and not any(array.strides):
                array = call(device, _full, array.flat[0], shape=array.shape)
        elif not isinstance(array, jax.Array):
            array = jax.dlpack.from_dlpack(array)
        return jax.device_put(array, _handle(device))


def _handle(device: str) -> Any:
    return find_device(device, "the oracle")


def _full(xp: Namespace, value: Array, *, shape: tuple[int, ...]) -> Array:
    return xp.broadcast_to(value, shape)


def cut(array: jax.Array, starts: list[int], shape: tuple[int, ...]) -> jax.Array:
    """A block of an array. Blocks of one shape share one compiled program."""
    return call(device_of(array), _block, array, np.array(starts), shape=shape)


def _block(xp: Namespace, array: Array, starts: Array, *, shape: tuple[int, ...]) -> Array:
    return lax.dynamic_slice(array, list(starts), shape)


@partial(jax.jit, donate_argnums=0)
def _pasted(whole: Array, block: Array, starts: Array) -> Array:
    return lax.dynamic_update_slice(whole, jnp.asarray(block, whole.dtype), list(starts))


def paste(whole: jax.Array, block: Array, starts: list[int]) -> jax.Array:
    """Write a block into an array, in its own memory. `whole` cannot be used afterwards."""
    with working_on():
        return _pasted(whole, block, np.array(starts))


def reduce_together(arrays: list[Array], largest: list[bool]) -> list[Array]:
    """The maximum or minimum of each of some unsigned arrays. XLA does this fastest in one pass."""
    starts = [
        np.array(0 if top else np.iinfo(x.dtype).max, x.dtype) for x, top in zip(arrays, largest)
    ]

    def combine(left: list[Array], right: list[Array]) -> list[Array]:
        return [(lax.max if top else lax.min)(a, b) for a, b, top in zip(left, right, largest)]

    return lax.reduce(arrays, starts, combine, range(arrays[0].ndim))


def memory_on(device: str) -> tuple[int, int] | None:
    """How many more bytes JAX may use on a GPU, and how many of those it holds. None for a CPU."""
    found = _handle(device).memory_stats() or {}
    if "bytes_limit" not in found:
        return None
    used = found["bytes_in_use"]
    return found["bytes_limit"] - used, found.get("pool_bytes", used) - used
