"""Let a function see copies of the caller's tensors as it would see the tensors themselves."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial, wraps
from typing import Any

import torch

from gradoracle._torch.modules import with_hooks
from gradoracle._torch.randomness import LOCK
from gradoracle.adapters._torch_training import writable
from gradoracle.adapters._training import leaves

Function = Callable[..., Any]


def requiring_grad(function: Function, positions: Sequence[int]) -> Function:
    """Wrap a function so that these inputs require grad even if no gradient is asked for."""

    @wraps(function, updated=())
    def call(*inputs: Any, **params: Any) -> Any:
        if any(x.requires_grad for x in inputs) or torch._C._are_functorch_transforms_active():
            return function(*inputs, **params)
        given = [
            writable(x.requires_grad_()) if k in positions else x for k, x in enumerate(inputs)
        ]
        return function(*given, **params)

    return call


class _Loan:
    """A caller's tensor, whose Python object stands for another tensor until it is given back.

    A module or a closure holds that object, so it then computes with the other tensor. The original
    is not touched, nor is its `.grad` or any graph that it is part of.
    """

    def __init__(self, tensor: Any) -> None:
        self.tensor, self.keeper = tensor, None

    def lend(self, other: Any) -> None:
        """`other` must be an object of our own. It holds the original meanwhile."""
        self.give_back()
        torch._C._swap_tensor_impl(self.tensor, other)
        self.keeper = other

    def give_back(self) -> None:
        if self.keeper is not None:
            torch._C._swap_tensor_impl(self.tensor, self.keeper)
            self.keeper = None


@contextmanager
def lending(tensors: dict[int, Any]) -> Iterator[Callable[[Function], Function]]:
    """Yield a wrapper, under which the caller's tensors are the inputs at their positions."""
    loans = {id(x): _Loan(x) for x in tensors.values()}
    hooks = {k: x._backward_hooks for k, x in tensors.items()}

    def wrap(function: Function) -> Function:
        @wraps(function, updated=())
        def call(*inputs: Any, **params: Any) -> Any:
            others, given = {}, list(inputs)
            for k, x in tensors.items():
                if id(x) not in others:
                    others[id(x)] = with_hooks(inputs[k], hooks[k]).view_as(inputs[k])
                    given[k] = x
            lend_all(others, None)
            result = function(*given, **params)
            # A checkpointed block runs again during the backward, perhaps after another forward.
            for y in leaves(result):
                if getattr(y, "grad_fn", None) is not None:
                    y.register_hook(partial(lend_all, others))
            return result

        return call

    def lend_all(others: dict[int, Any], _gradient: Any) -> None:
        for key, other in others.items():
            if key in loans and loans[key].keeper is not other:
                loans[key].lend(other)

    def register_lent(module: Any, name: str, param: Any) -> None:
        """Let a function build a module from a lent parameter, although that is now no leaf."""
        register(module, name, None if id(param) in loans else param)
        if id(param) in loans:
            module._parameters[name] = param

    with LOCK:
        register = torch.nn.Module.register_parameter
        torch.nn.Module.register_parameter = register_lent
        try:
            yield wrap
        finally:
            torch.nn.Module.register_parameter = register
            while loans:
                loans.popitem()[1].give_back()
