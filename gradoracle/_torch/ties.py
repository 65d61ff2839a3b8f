"""The order in which PyTorch took tied elements in a sort, a top-k or a median.

It is free to take any, but what the program does next may depend on it. The replay ranks stably, so
it reproduces PyTorch's choice if its elements are first put into this order.
"""

from typing import Any

import torch

from gradoracle._torch.operators import AtenCall
from gradoracle._torch.tape import Constant


def order(call: AtenCall, outputs: list[Any]) -> tuple[int, Constant] | None:
    """Return an axis and a permutation along it, or None if a stable ranking does the same."""
    x, named = call.args[0], call.named
    if len(outputs) < 2 or x.numel() < 2 or not outputs[1].numel() or named.get("stable"):
        return None
    dim, (values, indices) = named.get("dim", -1) % x.ndim, outputs
    descending = named.get("largest", True) if call.name == "topk" else named.get("descending")
    ranked, places = x.sort(dim=dim, descending=bool(descending), stable=True)
    if call.name in ("sort", "topk"):
        ranks = torch.arange(indices.shape[dim], device=x.device)
        ranks = ranks.view(-1, *[1] * (x.ndim - 1 - dim))
        if not named.get("sorted", True):
            by_rank = values.argsort(dim=dim, descending=descending, stable=True)
            indices = indices.gather(dim, by_rank)
    else:
        indices = indices.reshape([1 if k == dim else n for k, n in enumerate(x.shape)])
        ranks = (ranked == ranked).sum(dim, keepdim=True).sub(1).clamp(min=0) // 2
        ranks = torch.full_like(indices, named["k"] - 1) if "k" in named else ranks
    ranks = ranks.expand_as(indices)
    if torch.equal(places.gather(dim, ranks), indices):
        return None
    # The chosen elements go to their ranks, and the others fill the remaining ranks in turn.
    is_chosen = torch.zeros_like(places, dtype=torch.bool).scatter(dim, indices, True)
    is_taken = torch.zeros_like(is_chosen).scatter(dim, ranks, True)
    permutation = places.scatter(dim, ranks, indices)
    others = places.movedim(dim, -1)[~is_chosen.gather(dim, places).movedim(dim, -1)]
    permutation.movedim(dim, -1)[~is_taken.movedim(dim, -1)] = others
    return dim, Constant(permutation)
