"""Operators that make tensors, or move elements in a fixed way. Views need no lowering."""

import math
from collections.abc import Mapping
from typing import Any

import jax.numpy as jnp
import numpy as np
import torch
from jax import Array, lax

from gradoracle._torch.table import along_dim, lower_all, lowers
from gradoracle._torch.tape import is_floating, map_leaves


def _has_whole_steps(named: Mapping[str, Any]) -> bool:
    return all(named.get(name, 0) % 1 == 0 for name in ("start", "step"))


@lowers("arange")
@lowers("arange", exact=True, when=_has_whole_steps)
def _arange(*, start: Any = 0, end: Any, step: Any = 1, out: Any) -> Array:
    counts = lax.iota(np.int64, out.shape[0])
    counts = counts if step == 1 else counts * step
    return counts + start if start else counts


def _concatenate(tensors: Any, dim: int = 0, *, out: Any) -> Array:
    filled = [x for x in tensors if x.size]  # PyTorch skips an empty vector of any rank.
    return jnp.concatenate(filled, dim) if filled else jnp.zeros(out.shape)


def _pad(x: Array, pad: Any, value: Any = 0) -> Array:
    margins = [(low, high, 0) for low, high in zip(pad[::2], pad[1::2])][::-1]
    return lax.pad(x, np.array(value, x.dtype), [(0, 0, 0)] * (x.ndim - len(margins)) + margins)


lower_all(
    {
        "zeros zeros_like new_zeros zero": lambda *_, out: np.zeros((), out.dtype),
        "ones ones_like new_ones": lambda *_, out: np.ones((), out.dtype),
        "full full_like new_full scalar_tensor fill": lambda *args: args[-1],
        "eye": lambda n, m=None, *, out: jnp.eye(out.shape[0], out.shape[1], dtype=bool),
        "clone _to_copy lift_fresh_copy alias_copy": lambda x: x,
        "copy": lambda x, source: jnp.broadcast_to(source, x.shape),
        "where": lambda mask, a, b: jnp.where(mask, a, b),
        "masked_fill": lambda x, mask, value: jnp.where(mask, value, x),
        "cat": _concatenate,
        "stack": lambda tensors, dim=0: jnp.stack(tensors, dim),
        "repeat": lambda x, repeats: jnp.tile(x, repeats),
        "flip": along_dim(lambda x, dims: jnp.flip(x, dims)),
        "roll": lambda x, shifts, dims=None: jnp.roll(x, shifts, dims) if x.size else x,
        "tril": lambda x, diagonal=0: jnp.tril(x, diagonal),
        "triu": lambda x, diagonal=0: jnp.triu(x, diagonal),
        "constant_pad_nd": _pad,
    },
    exact=True,
)

_MOVES = """block_diag channel_shuffle diag_embed diagonal_copy diagonal_scatter
    im2col masked_scatter masked_select max_unpool2d max_unpool3d pixel_shuffle pixel_unshuffle
    reflection_pad1d reflection_pad2d reflection_pad3d replication_pad1d replication_pad2d
    replication_pad3d rot90 select_scatter slice_scatter narrow_copy unfold_copy
    upsample_nearest1d upsample_nearest2d upsample_nearest3d _upsample_nearest_exact1d
    _upsample_nearest_exact2d _upsample_nearest_exact3d"""


@lowers(_MOVES, concrete=lambda _, x: not is_floating(x), exact=True)
def _moved(*args: Any, op: Any, **kwargs: Any) -> Any:
    """Run PyTorch's own operator on the elements' numbers, to see where each one goes."""
    pool = [jnp.zeros(1)]

    def numbered(x: Any) -> Any:
        if not isinstance(x, Array):
            return torch.tensor(x) if isinstance(x, np.ndarray) else x
        start = sum(map(len, pool))
        pool.append(x.ravel())
        # Nearest neighbours are found in the tensor's own arithmetic, which is mostly float32.
        dtype = torch.float32 if start + x.size <= 2**24 else torch.float64
        dtype = dtype if "nearest" in op.name() else torch.float64
        return torch.arange(start, start + math.prod(x.shape), dtype=dtype).reshape(x.shape)

    places = op(*map_leaves(numbered, args), **map_leaves(numbered, kwargs)).numpy()
    return jnp.concatenate(pool)[places.astype(int)] if len(pool) > 1 else places
