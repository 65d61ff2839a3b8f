"""Large 16-bit matrix products on the CPU, which can take 70 times as long as in float32."""

from itertools import product
from typing import Any

import torch

from gradoracle._torch.operators import AtenCall

aten = torch.ops.aten
_RANKS = {aten.mm.default: 2, aten.addmm.default: 2, aten.bmm.default: 3, aten.baddbmm.default: 3}
_MIN_MULTIPLICATIONS = 2**22
"""A smaller product takes a few milliseconds at most."""
_TILE = 512
"""The side of a tile of the result. Its operands are widened one tile at a time, to save memory."""


def is_slow(call: AtenCall) -> bool:
    """Whether a call is such a product. One that PyTorch would refuse is left for it to refuse."""
    if call.op not in _RANKS or call.args[0].dtype not in (torch.bfloat16, torch.float16):
        return False
    a, b = call.args[-2:]
    alike = all(x.is_cpu and x.dtype == a.dtype and x.layout == torch.strided for x in call.args)
    fitting = a.ndim == b.ndim == _RANKS[call.op] and a.shape[:-2] == b.shape[:-2]
    return alike and fitting and a.numel() * b.shape[-1] >= _MIN_MULTIPLICATIONS


def in_float32(call: AtenCall) -> Any:
    """The product, summed in float32 and rounded once. Its last bits may not be PyTorch's."""
    *added, a, b = call.args
    result = a.new_empty(*a.shape[:-1], b.shape[-1])
    added = [x.expand(result.shape) for x in added]
    # Small matrices of a batch are taken together, until they fill about one tile.
    rows, terms, columns = a.shape[-2], a.shape[-1], b.shape[-1]
    matrices = max(1, _TILE**2 // max(rows * terms, terms * columns, rows * columns))
    steps = (matrices, _TILE, _TILE)[-result.ndim :]
    cuts = [[slice(k, k + step) for k in range(0, n, step)] for n, step in zip(result.shape, steps)]
    for tile in product(*cuts):
        operands = *(x[tile] for x in added), a[tile[:-1]], b[*tile[:-2], :, tile[-1]]
        result[tile] = call.op(*(x.float() for x in operands), **call.kwargs)
    return result
