"""Read and write a tensor's elements within its storage, in jax.numpy.

Every view that PyTorch can make is a shape, strides and an offset, so no view operator needs a
lowering of its own. A storage is held as `whole`, the value of one tensor that covers it.
"""

import math
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax


class Layout(NamedTuple):
    """Where a tensor's elements lie in its storage, and how they are read."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    """Counted in elements. An axis of length 1 has stride 0."""
    offset: int
    dtype: Any
    conjugated: bool = False
    negated: bool = False

    @property
    def axes(self) -> list[int]:
        """The axes that move through memory, from the longest stride to the shortest."""
        return sorted((k for k, s in enumerate(self.strides) if s), key=lambda k: -self.strides[k])

    def covers(self, nbytes: int) -> bool:
        """Whether the tensor holds each element of a storage of this size exactly once."""
        size = 1
        for k in reversed(self.axes):
            if self.strides[k] != size:
                return False
            size *= self.shape[k]
        return size == math.prod(self.shape) and size * self.dtype.itemsize == nbytes


class _Box(NamedTuple):
    """A view that is one slice of its storage, once that has been reshaped to `shape`."""

    shape: list[int]
    starts: list[int]
    sizes: list[int]


def _box(size: int, layout: Layout) -> _Box | None:
    strides = [layout.strides[k] for k in layout.axes]
    sizes = [layout.shape[k] for k in layout.axes]
    if strides[-1:] != [1]:
        strides, sizes = [*strides, 1], [*sizes, 1]
    spans = list(zip([size, *strides], strides))
    if any(outer % inner for outer, inner in spans):
        return None
    shape = [outer // inner for outer, inner in spans]
    starts = [layout.offset % outer // inner for outer, inner in spans]
    fits = all(start + n <= length for start, n, length in zip(starts, sizes, shape))
    return _Box(shape, starts, sizes) if fits else None


def _positions(layout: Layout) -> np.ndarray:
    grids = np.indices(layout.shape, sparse=True)
    return np.asarray(layout.offset + sum(g * s for g, s in zip(grids, layout.strides)))


def _signed(x: Array, layout: Layout) -> Array:
    x = jnp.conj(x) if layout.conjugated else x
    return -x if layout.negated else x


def _in_memory_order(x: Array, layout: Layout) -> Array:
    x = x.reshape([n for n, stride in zip(layout.shape, layout.strides) if stride])
    return _signed(x, layout).transpose(np.argsort(np.argsort(layout.axes)).tolist())


def _in_tensor_order(x: Array, layout: Layout) -> Array:
    x = x.reshape([layout.shape[k] for k in layout.axes])
    x = _signed(x, layout).transpose(np.argsort(layout.axes).tolist())
    if x.shape == layout.shape:
        return x
    return lax.broadcast_in_dim(x, layout.shape, sorted(layout.axes))


def _as_kind(memory: Array, layout: Layout) -> Array:
    """The same memory as complex numbers or as pairs of reals, whichever the layout reads."""
    if jnp.iscomplexobj(memory) == layout.dtype.is_complex:
        return memory
    if layout.dtype.is_complex:
        return lax.complex(*jnp.unstack(memory.reshape(-1, 2), axis=1))
    return jnp.stack([memory.real, memory.imag], -1)


def view(whole: Array, held: Layout, wanted: Layout, *, shared: dict[Any, Any]) -> Array:
    """The tensor with the layout `wanted`. All views of one storage get the same `shared`."""
    memory = _as_kind(_in_memory_order(whole, held), wanted)
    if not (box := _box(memory.size, wanted)):
        return _signed(memory.ravel()[_positions(wanted)], wanted)
    memory = memory.reshape(box.shape)
    cut = [k for k, n in enumerate(box.sizes) if n < box.shape[k]]
    if len(cut) == 1:
        # A loop over time takes every row in turn. The gradient of one split is one array, where
        # that of T slices is the sum of T arrays of the full size.
        length, start, size = (field[cut[0]] for field in box)
        if not length % size and not start % size and length // size <= 2 * shared["readers"]:
            key = (*box.shape, cut[0], size)
            if key not in shared:
                shared[key] = lax.split(memory, [size] * (length // size), cut[0])
            return _in_tensor_order(shared[key][start // size], wanted)
    if cut:
        memory = lax.slice(memory, box.starts, np.add(box.starts, box.sizes).tolist())
    return _in_tensor_order(memory, wanted)


def update(whole: Array, held: Layout, value: Array, written: Layout) -> Array:
    """`whole`, after `value` has been stored in the tensor with the layout `written`."""
    memory = _as_kind(_in_memory_order(whole, held), written)
    if box := _box(memory.size, written):
        value = _in_memory_order(value, written).reshape(box.sizes)
        margins = [(start, length - start - size, 0) for length, start, size in zip(*box)]
        inside = lax.pad(jnp.ones(box.sizes, bool), False, margins)
        padded = lax.pad(value, np.zeros((), value.dtype), margins)
        memory = lax.select(inside, padded, memory.reshape(box.shape))
    else:
        memory = memory.ravel().at[_positions(written)].set(_signed(value, written))
    return _in_tensor_order(_as_kind(memory, held), held)
