"""Process a long array in blocks, so that temporaries stay small and in the CPU's cache."""

import math
import os
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextvars import copy_context
from typing import Any, TypeVar

import numpy as np

from gradoracle._core.arrays import Array, Place, Shape

T = TypeVar("T")

BLOCK = 2**16
"""Elements in a block in NumPy."""
COMPILED_BLOCK, GPU_BLOCK = 2**18, 2**26
"""The same for a compiled program, whose every call has a cost, on the CPU and on a GPU. On the
CPU, larger temporaries would be mapped afresh for each call, which takes several times as long."""
_SAMPLE = 4096
_THREADS = min(os.cpu_count() or 1, 4)


def block_size(device: str | None) -> int:
    """The elements in a block, on one of JAX's devices or else in NumPy."""
    return BLOCK if device is None else COMPILED_BLOCK if device.startswith("cpu") else GPU_BLOCK


def blocks(shape: Shape, size: int) -> list[Place]:
    """Split an array into blocks of about `size` elements, each contiguous, and in order."""
    if math.prod(shape) <= size * 3 // 2:
        return [()]
    axis = next(k for k in range(len(shape)) if math.prod(shape[k + 1 :]) <= size)
    most = size // math.prod(shape[axis + 1 :])
    step = next((n for n in range(most, most // 2, -1) if shape[axis] % n == 0), most)
    return [
        (*(slice(k, k + 1) for k in leading), last)
        for leading in np.ndindex(shape[:axis])
        for last in places(shape[axis], step)
    ]


def places(count: int, size: int) -> list[slice]:
    """Split `count` elements into slices of at most `size`. There is always at least one."""
    return [slice(start, min(start + size, count)) for start in range(0, max(count, 1), size)]


def in_blocks(work: Callable[[slice], T], count: int, size: int | None = None) -> list[T]:
    """Call `work` on the slice of each block, on several threads, and return the results."""
    if len(blocks := places(count, size or BLOCK)) == 1:
        return [work(blocks[0])]
    context = copy_context()  # It holds NumPy's error state.
    with ThreadPoolExecutor(_THREADS) as pool:
        return list(pool.map(lambda place: context.copy().run(work, place), blocks))


def in_order(work: Callable[[int], T], count: int) -> Iterator[T]:
    """Yield `work(0)`, `work(1)` and so on, while threads compute a few results ahead.

    The first call runs alone, since the others reuse what it compiles.
    """
    yield work(0)
    if count == 1:
        return
    context = copy_context()
    with ThreadPoolExecutor(_THREADS) as pool:
        ahead: deque[Future[T]] = deque()
        for k in range(1, count + _THREADS):
            if k < count:
                ahead.append(pool.submit(context.copy().run, work, k))
            if k > _THREADS:
                yield ahead.popleft().result()


def sample(xp: Any, array: Array) -> Array:
    """An array's elements or, of a large one, enough to estimate a mean."""
    if array.size <= _SAMPLE:
        return array.reshape(-1)
    # Steps of the golden ratio fall in step with no shape.
    places = (np.arange(_SAMPLE) * 0.6180339887498949 % 1 * array.size).astype(int)
    return array[np.unravel_index(places, array.shape)]
