"""Where autograd lets a gradient flow, and which line has stopped it elsewhere."""

import sys
import weakref
from enum import Enum, auto
from typing import Any, NamedTuple

import torch

from gradoracle._torch.lines import where
from gradoracle._torch.operators import AtenCall


def in_custom_forward() -> bool:
    """Whether autograd is off because of `Function.forward`, and not by the user's wish."""
    return not torch._C._is_fwd_grad_enabled() and not torch.is_inference_mode_enabled()


def _in_checkpoint() -> bool:
    """Whether the innermost `autograd.Function` only reruns the user's code in its backward."""
    frame: Any = sys._getframe()
    while frame.f_back and frame.f_back.f_code.co_qualname != "Function.apply":
        frame = frame.f_back
    return bool(frame.f_code.co_qualname == "CheckpointFunction.forward")


class Origin(Enum):
    """How a tensor was made, which decides whether a gradient flows through it."""

    COMPUTED = auto()
    """Made by an ordinary operator. A gradient always flows, even if it left no `grad_fn`."""
    FORWARD = auto()
    """Made in `Function.forward`. A gradient flows within it, and later if autograd says so."""
    DETACHED = auto()
    """Made by `detach`, or a view of such a tensor. A gradient flows only if autograd says so."""


class _Made(NamedTuple):
    reference: Any
    """A weak one, which drops the entry along with the tensor."""
    origin: Origin
    line: str


class Flow:
    """Follows the tensors of one recording. `opened` is the recorder's own list."""

    def __init__(self, opened: list[Any]) -> None:
        self.opened, self.grad_enabled = opened, True
        self._made: dict[int, _Made] = {}

    def note_grad_mode(self) -> None:
        """Keep the user's mode while an operator's inside runs, which may switch it."""
        if not self.opened:
            self.grad_enabled = torch.is_grad_enabled()

    def note(self, tensor: Any, origin: Origin, line: str = "") -> None:
        made, key = self._made, id(tensor)
        made[key] = _Made(weakref.ref(tensor, lambda _: made.pop(key, None)), origin, line)

    def note_results(self, call: AtenCall, results: list[Any]) -> None:
        origin, line = Origin.FORWARD if in_custom_forward() else Origin.COMPUTED, ""
        if call.is_view and (not self.passes(call.args[0]) or self._detaches(call)):
            origin, line = Origin.DETACHED, self.stopped_at(call.args[0])
        for k, y in enumerate(() if call.written else results):
            further = k and not call.is_view and not self.opened  # These may have no gradient.
            self.note(y, Origin.FORWARD if further else origin, line)

    def passes(self, tensor: Any) -> bool:
        """Whether a gradient flows back through a tensor from the operator that now reads it."""
        enabled = self.grad_enabled if self.opened else torch.is_grad_enabled()
        if not enabled and not in_custom_forward():
            return False
        origin = made.origin if (made := self._made.get(id(tensor))) else Origin.FORWARD
        if origin is Origin.COMPUTED or (origin is Origin.FORWARD and in_custom_forward()):
            return True
        base = tensor._base
        new_leaf = base is not None and base.is_leaf and base.requires_grad
        return tensor.grad_fn is not None and not new_leaf

    def stopped_at(self, tensor: Any) -> str:
        """The line that detached a tensor, or else the one that is running."""
        return made.line if (made := self._made.get(id(tensor))) and made.line else where()

    def _detaches(self, call: AtenCall) -> bool:
        """Inside a custom forward, `detach` only gets at the numbers, and means nothing more."""
        if call.name != "detach":
            return False
        return _in_checkpoint() if in_custom_forward() else not self.opened
