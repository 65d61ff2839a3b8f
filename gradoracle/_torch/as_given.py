"""Let a function see copies of the caller's tensors as it would see the tensors themselves."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial, wraps
from typing import Any
from unittest import mock

import torch

from gradoracle._torch.modules import before_backward, with_hooks
from gradoracle._torch.randomness import LOCK
from gradoracle.adapters._torch_training import writable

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


@contextmanager
def lending(tensors: dict[int, Any]) -> Iterator[Callable[[Function], Function]]:
    """Yield a wrapper, under which the caller's tensors are the inputs at their positions.

    Each Python object stands for another tensor until it is given back, so a module or a closure
    that holds it computes with that one. The original is not touched, nor is its `.grad` or any
    graph that it is part of.
    """
    lent = {id(x): x for x in tensors.values()}
    keepers: dict[int, Any] = {}  # Objects of our own, which hold the originals meanwhile.
    hooks = {k: x._backward_hooks for k, x in tensors.items()}

    def wrap(function: Function) -> Function:
        @wraps(function, updated=())
        def call(*inputs: Any, **params: Any) -> Any:
            others, given = {}, list(inputs)
            for k, x in tensors.items():
                if id(x) not in others:
                    others[id(x)] = with_hooks(inputs[k], hooks[k]).view_as(inputs[k])
                    given[k] = x
            for node in filter(None, (other.grad_fn for other in others.values())):
                # A backward pass of the next order starts from the gradients, not from the outputs.
                node.register_prehook(partial(before_backward, hook=partial(lend_all, others)))
            lend_all(others, None)
            return before_backward(function(*given, **params), partial(lend_all, others))

        return call

    def give_back(key: int) -> None:
        if key in keepers:
            torch._C._swap_tensor_impl(lent[key], keepers.pop(key))

    def lend_all(others: dict[int, Any], _gradient: Any) -> None:
        for key, other in others.items():
            if key in lent and keepers.get(key) is not other:
                give_back(key)
                torch._C._swap_tensor_impl(lent[key], other)
                keepers[key] = other

    def register_lent(module: Any, name: str, param: Any) -> None:
        """Let a function build a module from a lent parameter, although that is now no leaf."""
        register(module, name, None if id(param) in lent else param)
        if id(param) in lent:
            module._parameters[name] = param

    with LOCK:
        register = torch.nn.Module.register_parameter
        try:
            with mock.patch.object(torch.nn.Module, "register_parameter", register_lent):
                yield wrap
        finally:
            for key in lent:
                give_back(key)
            lent.clear()  # A hook on a graph that lives on must lend nothing.
