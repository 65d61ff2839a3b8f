"""`shard_map` on one device: a `jax.vmap` for each axis of the mesh, and its collectives."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

Sizes = Mapping[str, int]
"""The number of devices along each axis of a mesh."""
Function = Callable[..., list[Any]]


def _names(axes: Any) -> tuple[Any, ...]:
    return () if axes is None else axes if isinstance(axes, tuple) else (axes,)


def on_every_device(body: Function, sizes: Sizes) -> Function:
    """Map `body` over arrays that start with the mesh's axes. One of length 1 is shared."""
    if not sizes:
        return body
    (name, size), *others = sizes.items()

    def mapped(*arrays: Array) -> list[Array]:
        axes = tuple(0 if len(x) == size else None for x in arrays)
        inner = jax.vmap(on_every_device(body, dict(others)), axes, axis_name=name, axis_size=size)
        return inner(*(x if len(x) == size else x[0] for x in arrays))

    return mapped


def _layout(spec: Any, rank: int, sizes: Sizes) -> list[list[Any]]:
    """For each dimension, the mesh axes that cut it, and then its own number."""
    entries = [*spec.partitions, *[None] * rank][:rank]
    return [[*(n for n in _names(own) if n in sizes), k] for k, own in enumerate(entries)]


def _split(x: Array, spec: Any, sizes: Sizes) -> Array:
    labels: list[Any] = []
    shape: list[int] = []
    for length, own in zip(x.shape, _layout(spec, x.ndim, sizes)):
        counts = [sizes[name] for name in own[:-1]]
        labels, shape = labels + own, [*shape, *counts, length // int(np.prod(counts))]
    shared = [name for name in sizes if name not in labels]
    order = [(labels + shared).index(label) for label in (*sizes, *range(x.ndim))]
    return jnp.reshape(x, shape + [1] * len(shared)).transpose(order)


def _joined(y: Array, spec: Any, sizes: Sizes, shape: tuple[int, ...]) -> Array:
    wanted = [label for own in _layout(spec, len(shape), sizes) for label in own]
    labels = [*sizes, *range(len(shape))]
    for name in (name for name in sizes if name not in wanted):
        axis = labels.index(name)
        y = y.sum(axis) if name in spec.unreduced else lax.index_in_dim(y, 0, axis, keepdims=False)
        labels.remove(name)
    return y.transpose([labels.index(label) for label in wanted]).reshape(shape)


def shard_map(body: Function, operands: Sequence[Array], eqn: Any) -> list[Array]:
    """The results of a `shard_map` equation whose body is this function."""
    params = eqn.params
    manual = params.get("newly_manual_axes", params.get("manual_axes"))
    sizes = {name: size for name, size in params["mesh"].shape.items() if name in manual}
    shards = [_split(x, spec, sizes) for x, spec in zip(operands, params["in_specs"])]
    results = zip(on_every_device(body, sizes)(*shards), params["out_specs"], eqn.outvars)
    return [_joined(y, spec, sizes, var.aval.shape) for y, spec, var in results]


def _swapped(xs: Array, rank: Array, *, split_axis: int, concat_axis: int, **_: Any) -> Array:
    return jnp.concatenate([_part(x, rank, len(xs), split_axis) for x in xs], concat_axis)


def _part(x: Array, rank: Array, count: int, axis: int) -> Array:
    return jnp.stack(jnp.split(x, count, axis))[rank]


def _gathered(xs: Array, _: Array, *, all_gather_dimension: int, tiled: bool, **__: Any) -> Array:
    return (jnp.concatenate if tiled else jnp.stack)(list(xs), all_gather_dimension)


def _scattered(xs: Array, rank: Array, *, scatter_dimension: int, tiled: bool, **_: Any) -> Array:
    part = _part(xs.sum(0), rank, len(xs), scatter_dimension)
    return part if tiled else part.squeeze(scatter_dimension)


def _permuted(xs: Array, rank: Array, *, perm: Any, **_: Any) -> Array:
    sources = {target: xs[source] for source, target in perm}
    return jnp.stack([sources.get(k, jnp.zeros_like(xs[0])) for k in range(len(xs))])[rank]


def _reduction(reduce: Callable[..., Array]) -> Callable[..., Array]:
    # A number among the axes is one of the array's own.
    return lambda xs, _, axes, **__: reduce(xs, [0, *(k + 1 for k in axes if isinstance(k, int))])


COLLECTIVES: dict[str, Callable[..., Array]] = {
    **dict.fromkeys(("all_gather", "all_gather_invariant", "all_gather_reduced"), _gathered),
    **dict.fromkeys(("psum", "psum_invariant", "unreduced_psum"), _reduction(lax.reduce_sum)),
    **dict.fromkeys(("reduce_scatter", "unreduced_reduce_scatter"), _scattered),
    "all_to_all": _swapped,
    "pbroadcast": lambda xs, _, source, **__: xs[source],
    "pmax": _reduction(lax.reduce_max),
    "pmin": _reduction(lax.reduce_min),
    "ppermute": _permuted,
}
"""A device's result, from the stacked operands of its group and its own place among them."""


def collective(name: str, x: Array, params: dict[str, Any]) -> Array:
    """A collective's result on one device, inside `on_every_device`."""
    axes = [n for n in _names(params.get("axis_name", params.get("axes"))) if isinstance(n, str)]
    everyone, rank = x[None], jnp.int32(0)
    for axis in reversed(axes):
        rank += lax.axis_index(axis) * len(everyone)
        everyone = lax.all_gather(everyone, axis, tiled=True)
    if groups := params.get("axis_index_groups"):
        group, rank = divmod(jnp.asarray(np.argsort(np.ravel(groups)))[rank], len(groups[0]))
        everyone = everyone[jnp.asarray(groups)[group]]
    return COLLECTIVES[name](everyone, rank, **params)
