"""Matrix products: plain, grouped, and of float8 matrices with scales."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import jax.numpy as jnp
import numpy as np
import torch
from jax import Array

from gradoracle._catalogue import lookup
from gradoracle._torch.table import Function, lower_all, lowers
from gradoracle._torch.tape import leaves

_BLOCK = 128
"""The length of a block that shares one float32 scale."""
_LINE_BLOCKS, _SQUARE_BLOCKS = 4, 5
"""The values of `ScalingType.BlockWise1x128` and `ScalingType.BlockWise128x128`."""


def _added(product: Function) -> Function:
    """beta · x + alpha · product(a, b). With a beta of 0, x is not read."""

    def lowering(x: Array, a: Array, b: Array, beta: Any = 1, alpha: Any = 1) -> Array:
        y = product(a, b) if alpha == 1 else alpha * product(a, b)
        return y if beta == 0 else y + (x if beta == 1 else beta * x)

    return lowering


lower_all(
    {
        "mm bmm mv dot": lookup("matmul"),
        "vdot": lambda a, b: jnp.vdot(a, b),
        "addmm addmv baddbmm _sparse_addmm": _added(jnp.matmul),
        "addbmm": _added(partial(jnp.einsum, "bij,bjk->ik")),
        "addr": _added(jnp.outer),
    }
)


def _has_float32_scales(named: Mapping[str, Any]) -> bool:
    """The 8-bit scales of MXFP8 and NVFP4 are stored in an order that depends on the hardware."""
    return all(x.dtype == torch.float32 for x in leaves([named["scale_a"], named["scale_b"]]))


def _scaled(x: Array, scale: Array) -> Array:
    """A matrix times its scales. Along each axis one serves all, one element, or one block."""
    if scale.size == 1:
        return x * scale.reshape(())
    for axis, length in enumerate(x.shape):
        if scale.shape[axis] not in (1, length):
            scale = jnp.take(scale, np.arange(length) // _BLOCK, axis)
    return x * scale


@lowers("_scaled_mm", when=_has_float32_scales)
def _scaled_mm(
    a: Array,
    b: Array,
    scale_a: Array,
    scale_b: Array,
    bias: Array | None = None,
    use_fast_accum: bool = False,
) -> Array:
    y = _scaled(a, scale_a) @ _scaled(b, scale_b)
    return y if bias is None else y + bias


@lowers("_scaled_mm_v2", when=_has_float32_scales)
def _scaled_mm_v2(
    a: Array,
    b: Array,
    scale_a: Any,
    recipe_a: Any,
    swizzle_a: Any,
    scale_b: Any,
    recipe_b: Any,
    swizzle_b: Any,
    bias: Array | None,
    use_fast_accum: bool = False,
) -> Array:
    """Here the scales of a's square blocks and of b's lines are stored transposed."""
    (of_a,), (of_b,) = scale_a, scale_b
    of_a = of_a.T if recipe_a[0] == _SQUARE_BLOCKS else of_a
    of_b = of_b.T if recipe_b[0] == _LINE_BLOCKS else of_b
    return _scaled_mm(a, b, of_a, of_b, bias)


@lowers("_grouped_mm", concrete="offs")
def _grouped_mm(a: Array, b: Array, offs: Any = None) -> Array:
    """One product for each group. A 3-d operand has a matrix for each, and a 2-d one is cut.

    `offs` holds where each group ends. What lies beyond the last is not read, and gives 0.
    """
    if offs is None:
        return a @ b
    ends = offs.tolist()
    if a.ndim == b.ndim:
        return jnp.stack(list(map(jnp.matmul, jnp.split(a, ends, 1)[:-1], jnp.split(b, ends)[:-1])))
    if a.ndim == 3:
        return _grouped_mm(b.T, a.mT, offs).T
    *groups, unused = jnp.split(a, ends)
    products = [rows @ matrix for rows, matrix in zip(groups, jnp.unstack(b)) if len(rows)]
    return jnp.concatenate([*products, jnp.zeros((len(unused), b.shape[-1]), a.dtype)])


@lowers("_scaled_grouped_mm", concrete="offs", when=_has_float32_scales)
def _scaled_grouped_mm(
    a: Array,
    b: Array,
    scale_a: Array,
    scale_b: Array,
    offs: Any = None,
    use_fast_accum: bool = False,
) -> Array:
    """Each row of a and each column of b has a scale, in each group that it is part of."""
    if a.ndim == b.ndim == 2:
        rows, columns = scale_a.reshape(len(offs), -1, 1), scale_b.reshape(len(offs), 1, -1)
        return _grouped_mm(a, b, offs) * rows * columns
    rows, columns = scale_a.reshape(*a.shape[:-1], 1), scale_b.reshape(*b.shape[:-2], 1, -1)
    return _grouped_mm(a * rows, b * columns, offs)


@lowers("_scaled_grouped_mm_v2", concrete="offs", when=_has_float32_scales)
def _scaled_grouped_mm_v2(
    a: Array,
    b: Array,
    scale_a: Any,
    recipe_a: Any,
    swizzle_a: Any,
    scale_b: Any,
    recipe_b: Any,
    swizzle_b: Any,
    offs: Any = None,
    use_fast_accum: bool = False,
) -> Array:
    (of_a,), (of_b,) = scale_a, scale_b
    return _scaled_grouped_mm(a, b, of_a, of_b, offs)
