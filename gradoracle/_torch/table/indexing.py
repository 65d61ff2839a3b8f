"""Operators that take indices. Indices stay traced, so that a near tie in top-k goes both ways."""

from typing import Any

import jax.numpy as jnp
import numpy as np
import torch
from jax import Array

from gradoracle._catalogue import lookup
from gradoracle._torch.table import along_dim, lower_all, lowers, straight_through

_REDUCTIONS: dict[str, Any] = {
    "prod": (jnp.prod, 1.0),
    **dict.fromkeys(("amax", "max"), (jnp.max, -np.inf)),
    **dict.fromkeys(("amin", "min"), (jnp.min, np.inf)),
}


def _is_mask(name: str, x: Any) -> bool:
    """The number of elements that a mask selects is a shape, so a mask cannot stay traced."""
    return name == "indices" and x.dtype in (torch.bool, torch.uint8)


def _key(indices: Any) -> tuple[Any, ...]:
    masks = [i.astype(bool) if isinstance(i, np.ndarray) else i for i in indices]
    return tuple(slice(None) if i is None else i for i in masks)


def _put(x: Array, key: Any, values: Any, accumulate: bool) -> Array:
    values = jnp.asarray(values, x.dtype)
    return x.at[key].add(values) if accumulate else x.at[key].set(values)


def _slices(x: Array, dim: int, index: Any) -> tuple[Any, ...]:
    return (slice(None),) * (dim % x.ndim) + (index,)


def _places(dim: int, index: Any) -> tuple[Any, ...]:
    """A full index for each entry of `index`, which gives its position along `dim`."""
    grid: list[Any] = list(np.indices(index.shape, sparse=True))
    grid[dim] = index
    return tuple(grid)


def _corner(source: Any, index: Any) -> Any:
    return source[tuple(map(slice, index.shape))] if jnp.ndim(source) else source


def _scatter(x: Array, dim: int, index: Any, source: Any, accumulate: bool = False) -> Array:
    return _put(x, _places(dim, index), _corner(source, index), accumulate) if index.size else x


def _grouped(values: Array, groups: np.ndarray, count: int, reduce: str) -> Array:
    """Reduce the rows of `values` that belong to each of `count` groups."""
    sizes, trailing = np.bincount(groups, minlength=count), [1] * (values.ndim - 1)
    if reduce in ("sum", "mean"):
        total = jnp.zeros((count, *values.shape[1:]), values.dtype).at[groups].add(values)
        return total if reduce == "sum" else total / np.maximum(sizes, 1).reshape(-1, *trailing)
    # Each group becomes one padded row, so that ties and zeros meet the rules for reductions.
    function, neutral = _REDUCTIONS[reduce]
    order = np.argsort(groups, kind="stable")
    members = np.full((count, sizes.max(initial=1)), len(groups))
    members[groups[order], np.arange(len(groups)) - (np.cumsum(sizes) - sizes)[groups[order]]] = (
        order
    )
    padded = jnp.concatenate([values, jnp.full((1, *values.shape[1:]), neutral)])
    return function(padded[members], 1)


def _reduce_into(x: Array, key: Any, source: Any, reduce: str, include_self: bool) -> Array:
    places = np.arange(x.size).reshape(x.shape)[key]
    source, places = jnp.broadcast_to(source, places.shape).ravel(), places.ravel()
    own = np.arange(x.size) if include_self else np.setdiff1d(np.arange(x.size), places)
    values = jnp.concatenate([x.ravel()[own], source])
    return _grouped(values, np.concatenate([own, places]), x.size, reduce)


lower_all(
    {
        "index _unsafe_index": lambda x, indices: x[_key(indices)],
        "index_put _unsafe_index_put _index_put_impl": (
            lambda x, indices, values, accumulate=False, unsafe=False: _put(
                x, _key(indices), values, accumulate
            )
        ),
    },
    concrete=_is_mask,
    exact=True,
)
_ALONG_DIM: dict[str, Any] = {
    "gather": lambda x, dim, index, sparse_grad=False: (
        x[_places(dim, index)] if index.size else 0.0
    ),
    "scatter": lambda x, dim, index, src=None, value=None: _scatter(
        x, dim, index, value if src is None else src
    ),
    "scatter_add": lambda x, dim, index, source: _scatter(x, dim, index, source, True),
    "index_select": lambda x, dim, index: x[_slices(x, dim, index)],
    "index_copy index_fill": lambda x, dim, index, y: _put(x, _slices(x, dim, index), y, False),
    "index_add": lambda x, dim, index, y, alpha=1: _put(
        x, _slices(x, dim, index), y if alpha == 1 else alpha * y, True
    ),
    "take": lambda x, index: x.ravel()[index],
    "put": lambda x, index, y, accumulate=False: _put(
        x.ravel(), index.ravel(), y.ravel(), accumulate
    ),
}
lower_all({names: along_dim(function) for names, function in _ALONG_DIM.items()}, exact=True)


@lowers("scatter_reduce scatter", concrete="index")
@along_dim
def _scatter_reduce(
    x: Array,
    dim: int,
    index: Any,
    src: Any = None,
    value: Any = None,
    *,
    reduce: str,
    include_self: bool = True,
) -> Array:
    source = value if src is None else src
    reduce = {"add": "sum", "multiply": "prod"}.get(reduce, reduce)
    if not index.size:
        return x
    return _reduce_into(x, _places(dim, index), _corner(source, index), reduce, include_self)


@lowers("index_reduce", concrete="index")
@along_dim
def _index_reduce(
    x: Array, dim: int, index: Any, source: Array, reduce: str, include_self: bool = True
) -> Array:
    return _reduce_into(x, _slices(x, dim, index), source, reduce, include_self)


@lowers("embedding", exact=True)
def _embedding(
    weight: Array,
    indices: Array,
    padding_idx: int = -1,
    scale_grad_by_freq: bool = False,
    sparse: bool = False,
) -> Array:
    rows = lookup("embedding")(
        indices, weight, padding_idx=None if padding_idx < 0 else padding_idx
    )
    if not scale_grad_by_freq:
        return rows
    counts = jnp.zeros(len(weight), int).at[indices].add(1)
    return straight_through(rows / counts[indices][..., None], rows)


@lowers("embedding_renorm")
def _renormalised(weight: Array, indices: Array, max_norm: float, norm_type: float) -> Array:
    norms = lookup("norm")(weight, ord=norm_type, axis=1, keepdims=True)
    used = jnp.zeros((len(weight), 1), bool).at[indices].set(True)
    return jnp.where(used & (norms > max_norm), weight * (max_norm / (norms + 1e-7)), weight)


@lowers("_embedding_bag _embedding_bag_forward_only", concrete="indices offsets", outputs=1)
def _embedding_bag(
    weight: Array,
    indices: Any,
    offsets: Any,
    mode: int = 0,
    sparse: bool = False,
    per_sample_weights: Any = None,
    include_last_offset: bool = False,
    padding_idx: int = -1,
) -> Array:
    count = len(offsets) - include_last_offset
    bags = np.searchsorted(offsets, np.arange(len(indices)), "right") - 1
    kept = np.flatnonzero((indices != padding_idx) & (bags < count))
    rows = weight[indices[kept]]
    rows = rows if per_sample_weights is None else rows * per_sample_weights[kept, None]
    y = _grouped(rows, bags[kept], count, ("sum", "mean", "max")[mode])
    return jnp.where(np.isin(np.arange(count), bags[kept])[:, None], y, 0.0)
