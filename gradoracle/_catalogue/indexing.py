"""Selecting, gathering and scattering. An index out of range makes the reference NaN."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from gradoracle._catalogue._tensors import along, one_of, undetermined_where
from gradoracle._core.domains import Booleans, Integers, Reals, Sample
from gradoracle._core.op import define


def _length(shapes: Sequence[tuple[int, ...]], params: Mapping[str, Any]) -> int:
    """How many places an index can point to."""
    if "num_segments" in params:
        return params["num_segments"]
    return math.prod(shapes[0]) if params["axis"] is None else shapes[0][params["axis"]]


_GATHER = [Reals(), Integers(0, 4, _length)]
_SCATTER = [*_GATHER, Reals()]
_TABLE = [Integers(0, 4, lambda shapes, _: shapes[1][0]), Reals()]


def _as_int64(indices: Array) -> Array:
    """The indices in 64 bits. In a narrow dtype, JAX's test of their range overflows."""
    if not jnp.issubdtype(indices.dtype, jnp.integer):
        raise TypeError(f"indices must be integers, not {indices.dtype}")
    return indices.astype(int)


def _checked(x: Array, indices: Array, size: int, *, negative: bool = True) -> Array:
    """x, or NaN in value and derivative if an index is out of range. JAX would clip or drop it."""
    indices = _as_int64(indices)
    valid = jnp.all((indices >= (-size if negative else 0)) & (indices < size))
    return undetermined_where(~valid, x)


def _full_index(x: Array, indices: Array, axis: int) -> tuple[Array, ...]:
    """A full index for each entry of `indices`, which gives its position along `axis`."""
    if indices.ndim != x.ndim:
        raise ValueError(f"indices must have {x.ndim} dimensions, as x has")
    if any(n > m for k, (n, m) in enumerate(zip(indices.shape, x.shape)) if k != axis):
        raise ValueError("indices must not be longer than x on the other axes")
    grid = jnp.indices(indices.shape, sparse=True)
    return tuple(_as_int64(indices) if k == axis else place for k, place in enumerate(grid))


@define(
    domain=[Booleans(), Reals(), Reals()],
    samples=[
        Sample((3, 5), (3, 5), (3, 5)),
        Sample((2, 3), (3,), (2, 3)),
        Sample((4,), (3, 1), ()),
    ],
    complex=True,
)
def where(condition: Array, a: Array, b: Array) -> Array:
    """a where the condition holds, and b elsewhere."""
    return jnp.where(condition, a, b)


@define(
    domain=[Reals(), Booleans()],
    samples=[Sample((3, 5), (3, 5)), Sample((2, 3, 4), (4,), value=-2.0)],
)
def masked_fill(x: Array, mask: Array, *, value: float = 0.0) -> Array:
    """`value` where the mask holds, and x elsewhere."""
    return jnp.where(mask, value, x)


@define(
    domain=[Reals(), Booleans()],
    samples=[Sample((3, 67), (3, 67)), Sample((2, 3, 4), (2, 3, 1), p=0.1)],
)
def dropout(x: Array, mask: Array, *, p: float = 0.5) -> Array:
    """x · mask / (1 − p). The mask is true for the elements that are kept."""
    if not 0 <= p < 1:
        raise ValueError(f"p must be from 0 up to, and without, 1, not {p!r}")
    return x * mask * (1 / (1 - p))


@define(
    domain=_GATHER,
    samples=[
        Sample((5, 3), (7,), axis=0),
        Sample((2, 3), (5,)),
        Sample((3, 4), (2, 3), axis=1),
        Sample((4, 2), (600,), axis=0, label="repeated"),
    ],
    aliases=["index_select"],
    complex=True,
)
def take(x: Array, indices: Array, *, axis: int | None = None) -> Array:
    """The slices of x at `indices` along an axis; without one, elements of the flat array."""
    x, axis = along(x, axis)
    return jnp.take(_checked(x, indices, x.shape[axis]), _as_int64(indices), axis)


@define(
    domain=_GATHER,
    samples=[Sample((3, 5), (3, 6)), Sample((4, 3), (2, 3), axis=0)],
    aliases=["take_along_dim"],
    complex=True,
)
def take_along_axis(x: Array, indices: Array, *, axis: int = -1) -> Array:
    """y[i, j] = x[i, indices[i, j]], for the last of two axes. The other axes broadcast."""
    x, axis = along(x, axis)
    return jnp.take_along_axis(_checked(x, indices, x.shape[axis]), _as_int64(indices), axis)


@define(domain=_GATHER, samples=[Sample((3, 5), (3, 6)), Sample((4, 3), (5, 2), axis=0)])
def gather(x: Array, indices: Array, *, axis: int = -1) -> Array:
    """As `take_along_axis`, but the result has the shape of `indices`: nothing broadcasts."""
    x, axis = along(x, axis)
    return _checked(x, indices, x.shape[axis])[_full_index(x, indices, axis)]


@define(
    domain=_TABLE,
    samples=[
        Sample((2, 5), (6, 3)),
        Sample((7,), (4, 3), padding_idx=1),
        Sample((600,), (4, 2), label="repeated"),
    ],
)
def embedding(indices: Array, weight: Array, *, padding_idx: int | None = None) -> Array:
    """weight[indices]. The row `padding_idx` is read, but gets no gradient."""
    rows = take(weight, indices, axis=0)
    if padding_idx is None:
        return rows
    if not -len(weight) <= padding_idx < len(weight):
        raise ValueError(f"padding_idx {padding_idx} is out of range for {len(weight)} rows")
    padding = _as_int64(indices) % len(weight) == padding_idx % len(weight)
    return jnp.where(padding[..., None], lax.stop_gradient(rows), rows)


@define(
    domain=_TABLE,
    samples=[
        Sample((3, 4), (5, 3)),
        Sample((3, 2), (4, 3), mode="sum"),
        Sample((3, 2), (4, 3), mode="max"),
    ],
)
def embedding_bag(indices: Array, weight: Array, *, mode: str = "mean") -> Array:
    """The sum, mean or max of weight[indices] over each row of `indices`."""
    one_of("mode", mode, "sum", "mean", "max")
    if indices.ndim != 2:
        raise ValueError("indices must have one row for each bag")
    return getattr(jnp, mode)(take(weight, indices, axis=0), 1)


def _distinct(x: np.ndarray, indices: np.ndarray, source: np.ndarray) -> list[np.ndarray]:
    return [x, (indices[:, :1] + np.arange(indices.shape[1])) % x.shape[1], source]


@define(
    domain=_SCATTER,
    samples=[Sample((3, 5), (3, 2), (3, 2), prepare=_distinct)],
    aliases=["put_along_axis"],
)
def scatter(x: Array, indices: Array, source: Array, *, axis: int = -1) -> Array:
    """x with x[i, indices[i, j]] = source[i, j]. Two writes to one place are undetermined."""
    x, axis = along(x, axis)
    writes = jnp.zeros(x.shape, int).at[_full_index(x, indices, axis)].add(1)
    y = scatter_add(jnp.where(writes > 0, 0.0, x), indices, source, axis=axis)
    return undetermined_where(writes > 1, y)


@define(
    domain=_SCATTER,
    samples=[Sample((3, 5), (3, 6), (3, 6)), Sample((4, 3), (5, 2), (5, 2), axis=0)],
    complex=True,
)
def scatter_add(x: Array, indices: Array, source: Array, *, axis: int = -1) -> Array:
    """x with x[i, indices[i, j]] += source[i, j], for the last of two axes."""
    x, axis = along(x, axis)
    places = _full_index(x, indices, axis)
    source = source[tuple(map(slice, indices.shape))] if source.ndim else source
    return _checked(x.at[places].add(source), indices, x.shape[axis])


@define(
    domain=_SCATTER,
    samples=[Sample((5, 3), (6,), (6, 3)), Sample((2, 4), (3,), (2, 3), axis=1, alpha=-0.5)],
)
def index_add(x: Array, indices: Array, source: Array, *, axis: int = 0, alpha: float = 1) -> Array:
    """x with x[indices[i]] += alpha · source[i], along an axis."""
    x, axis = along(x, axis)
    places = (slice(None),) * axis + (_as_int64(indices),)
    y = x.at[places].add(source if alpha == 1 else alpha * source)
    return _checked(y, indices, x.shape[axis])


@define(domain=_GATHER, samples=[Sample((7, 3), (7,), num_segments=5)])
def segment_sum(x: Array, segment_ids: Array, *, num_segments: int) -> Array:
    """The sum of the rows of x in each segment."""
    y = jnp.zeros((num_segments, *x.shape[1:]), x.dtype).at[_as_int64(segment_ids)].add(x)
    return _checked(y, segment_ids, num_segments, negative=False)
