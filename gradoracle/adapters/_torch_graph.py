"""What PyTorch's autograd graph shows of a kernel, and the tensors that a kernel is given."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any

import torch
from torch.autograd import forward_ad

from ._jobs import Unsupported

REENTRANT = r"compatible with \.grad\(\)"
"""How a reentrant checkpoint refuses every backward pass but a plain `backward()`."""
_NO_BACKWARD = ("torch::autograd::Error", "torch::autograd::WarnNotImplemented")
"""The nodes of a `once_differentiable` backward, and of an operator that has no derivative."""


class _WritableAlias(torch.autograd.Function):
    """An identity whose result is neither a leaf nor a view, so a kernel may modify it in place.

    It shares memory with its input, which is rebuilt before it is used for another forward pass.
    """

    @staticmethod
    def forward(ctx: Any, x: Any) -> Any:
        ctx.set_materialize_grads(False)
        return x.resolve_conj().data

    @staticmethod
    def backward(ctx: Any, grad: Any) -> Any:
        return grad


def writable(x: Any) -> Any:
    """A tensor that a kernel may modify in place. For small ones a copy is the cheaper way."""
    plain = x.numel() <= 2**14 and x.is_contiguous() and not x.storage_offset()
    dual = not plain and forward_ad.unpack_dual(x).tangent is not None
    return x.clone() if plain or dual else _WritableAlias.apply(x)


def nodes(outputs: Sequence[Any]) -> Iterator[Any]:
    """Yield every node of the outputs' autograd graph."""
    stack, seen = [y.grad_fn for y in outputs], set()
    while stack:
        if (node := stack.pop()) is not None and node not in seen:
            seen.add(node)
            yield node
            stack += [following for following, _ in node.next_functions]


def is_freed(x: Any) -> bool:
    dense = type(x) is torch.Tensor and x.layout == torch.strided
    return dense and x.numel() > 0 and not x.untyped_storage().nbytes()


def is_custom(node: Any) -> bool:
    """Whether a node's backward is a user's, in Python or in C++, rather than PyTorch's own."""
    return isinstance(node, torch.autograd.function.BackwardCFunction) or "CppNode" in node.name()


def would_crash(node: Any) -> bool:
    """Whether a backward writes through a null pointer, as this one does in PyTorch 2.13."""
    if node.name() != "NativeGroupNormBackward0" or node.next_functions[0][0] is not None:
        return False
    x = node._saved_input
    return bool(x.is_cpu and not x.is_contiguous())


def frees_what_it_saved(outputs: Sequence[Any]) -> bool:
    """Whether a second backward pass would read freed memory, which could end the process."""
    for node in nodes(outputs):
        if isinstance(node, torch.autograd.function.BackwardCFunction):
            with suppress(RuntimeError):  # Then the second backward pass raises the same error.
                if any(map(is_freed, [*vars(node).values(), *node.saved_tensors])):
                    return True
    return False


def require_backward(outputs: Sequence[Any]) -> None:
    """Decline outputs whose missing derivative would look like a zero gradient."""
    if any(node.name() in _NO_BACKWARD for node in nodes(outputs)):
        raise Unsupported(
            "the backward is once_differentiable, or calls an operator without autograd"
        )


def scaled_copy(x: Any, factor: float) -> Any:
    """A contiguous copy of a tensor, times a number."""
    if factor != 1 and x.is_contiguous() and not x.is_complex():
        return x * factor
    copy = x.clone(memory_format=torch.contiguous_format)
    if factor != 1:  # Part by part, since a complex product turns an infinity into NaN.
        (torch.view_as_real(copy) if copy.is_complex() else copy).mul_(factor)
    return copy
