"""Process a long array in blocks, so that temporaries stay small and in the CPU's cache."""

import os
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextvars import copy_context
from functools import lru_cache
from typing import TypeVar

import numpy as np

T = TypeVar("T")

BLOCK = 2**16
"""Elements in a block."""
_THREADS = min(os.cpu_count() or 1, 4)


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
    context = copy_context()
    with ThreadPoolExecutor(_THREADS) as pool:
        ahead: deque[Future[T]] = deque()
        for k in range(1, count + _THREADS):
            if k < count:
                ahead.append(pool.submit(context.copy().run, work, k))
            if k > _THREADS:
                yield ahead.popleft().result()


def sample(array: np.ndarray) -> np.ndarray:
    """An array's elements or, of a large one, enough to estimate a mean or a quantile."""
    flat = array.reshape(-1)
    return flat if flat.size <= BLOCK else flat[evenly(BLOCK // 4, flat.size)]


@lru_cache(maxsize=16)
def evenly(count: int, size: int) -> np.ndarray:
    """`count` indices below `size`. Steps of the golden ratio fall in step with no shape."""
    return (np.arange(count) * 0.6180339887498949 % 1 * size).astype(int)
