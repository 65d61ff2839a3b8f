"""`Cuts`: follow the tensors that a reentrant checkpoint has left without a gradient.

Such a checkpoint gives a gradient only to the tensors that it returns, and only if one of its own
arguments requires grad. A stored loss gets none, nor does a trained block after a frozen one.
"""

from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves
from torch.utils.weak import WeakIdKeyDictionary

CUT = (
    "a reentrant checkpoint has left a tensor without its gradient, which is used{}; pass "
    "use_reentrant=False"
)


def _floats(nest: Any) -> list[Any]:
    return [x for x in tree_leaves(nest) if torch.is_tensor(x) and x.is_floating_point()]


def _is_stop(function: Any) -> bool:
    name = getattr(function, "__name__", "")
    is_data = name == "__get__" and function.__self__ is torch.Tensor.data
    return is_data or name == "detach" or name.startswith("new_") or name.endswith("_like")


class Cuts(TorchFunctionMode):
    """A checkpoint's first run takes place under this mode."""

    def __init__(self) -> None:
        super().__init__()
        self.tensors = WeakIdKeyDictionary()
        """Those that were computed from a tensor that requires grad."""

    def __torch_function__(self, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if not torch.compiler.is_compiling() and not _is_stop(func):
            with torch._C.DisableTorchFunction():
                given = _floats((args, kwargs))
                if any(x.requires_grad or x in self.tensors for x in given):
                    self._add(result, given)
        return result

    def _add(self, result: Any, given: list[Any]) -> None:
        # An argument that comes back, as running statistics do, is state.
        self.tensors.update({y: True for y in _floats(result) if not any(y is x for x in given)})

    def joins_graph(self, function: Any, given: Any, result: Any) -> bool:
        """Follow an operation outside a checkpoint. Return whether it takes a cut tensor in."""
        if not torch.is_grad_enabled() or _is_stop(function):
            return False
        given = _floats(given)
        if not any(x in self.tensors and not x.requires_grad for x in given):
            return False
        self._add(result, given)
        return any(y.requires_grad for y in _floats(result))
