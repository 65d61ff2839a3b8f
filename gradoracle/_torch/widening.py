"""Run a PyTorch function with 64 bits, whatever dtypes it names, so that it can be differenced."""

from typing import Any

import torch
from torch.utils._pytree import tree_map

from gradoracle._torch.higher_order import Inlining
from gradoracle._torch.operators import AtenCall, OperatorMode
from gradoracle._torch.tape import is_floating

_ONE_TRIANGLE = {"_linalg_eigh", "linalg_cholesky_ex"}
_CONVENTIONAL = {"embedding", "linalg_pinv", "nextafter", *_ONE_TRIANGLE}
"""The operators whose gradient is not always meant to be their slope."""


def _is_conventional(call: AtenCall) -> bool:
    named = call.named
    if call.name in _ONE_TRIANGLE or (call.name == "linalg_pinv" and named.get("hermitian")):
        a = call.args[0]  # The gradient is shared between both triangles, but only one is read.
        return bool(a.numel() and (a - a.mH).abs().max() > 1e-12 * a.abs().max())
    if call.name == "nextafter":  # Its gradient is 0 where it takes no step.
        return bool((call.args[0] == call.args[1]).any())
    padded = call.name == "embedding" and named.get("padding_idx", -1) >= 0
    return bool(padded or named.get("scale_grad_by_freq"))


def may_be_conventional(call: AtenCall) -> bool:
    """Whether an operator's gradient may not be its slope, at this point or one nearby."""
    return _is_conventional(call) if call.name == "nextafter" else call.name in _CONVENTIONAL


def _wide(x: Any) -> Any:
    if isinstance(x, torch.dtype) and (x.is_floating_point or x.is_complex):
        return torch.complex128 if x.is_complex else torch.float64
    return x.to(_wide(x.dtype)) if isinstance(x, torch.Tensor) and is_floating(x) else x


class Impatient(Inlining):
    """Ends a loop that reads far more values than it did, since it may no longer converge."""

    def __init__(self, usual_reads: int) -> None:
        super().__init__()
        self.left = 100 + 20 * usual_reads

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.left -= getattr(func, "__name__", "") in ("__bool__", "__float__", "item")
        if self.left < 0:
            raise ValueError("the function does not end here")
        return super().__torch_function__(func, types, args, kwargs)


class Widening(OperatorMode):
    """Widens the arguments and results of every operator. It refuses where differences mislead."""

    def __torch_dispatch__(self, op: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        with torch._C.DisableTorchFunction():
            call = AtenCall(op, args, kwargs or {})
            if call.name in _CONVENTIONAL and _is_conventional(call):
                raise ValueError(f"the gradient of {op} is not its slope")
            if call.is_view and call.name != "lift_fresh":
                return call.run()
            args, kwargs = tree_map(_wide, (args, call.kwargs))
            if call.name in ("_softmax", "_log_softmax"):
                args = (*args[:2], False)  # There is no half to turn into a float any more.
            return tree_map(_wide, op(*args, **kwargs))
