"""`Interceptor`: see each operation, module call and backward pass that one thread makes.

Only operations have a hook in PyTorch. The rest is seen by replacing three functions while the
block lasts. No module is changed, so a model can be copied, saved or compiled as usual.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
import torch._dynamo  # It keeps `Module.__call__` as it is when this import first runs.
from torch._dynamo.utils import set_torch_function_mode_stack
from torch.autograd.function import _SingleLevelFunction
from torch.overrides import TorchFunctionMode, _get_current_function_mode_stack

_ABSENT = object()
_BACKWARD = torch.Tensor.backward, torch.autograd.backward, torch.autograd.grad


@contextmanager
def swapped(owner: Any, name: str, value: Any) -> Iterator[None]:
    """Give an object an attribute of its own for a while, past any `__setattr__` of its class."""
    base: Any = type if isinstance(owner, type) else object
    before = vars(owner).get(name, _ABSENT)
    base.__setattr__(owner, name, value)
    try:
        yield
    finally:
        # Another thread's block may have begun since. What it wraps then stays, and does nothing.
        if vars(owner).get(name) is value:
            base.__delattr__(owner, name)
            if before is not _ABSENT:
                base.__setattr__(owner, name, before)


@contextmanager
def unobserved() -> Iterator[None]:
    """Hide a block from every interceptor."""
    modes = _get_current_function_mode_stack()
    set_torch_function_mode_stack([mode for mode in modes if not isinstance(mode, Interceptor)])
    try:
        yield
    finally:
        set_torch_function_mode_stack(modes)


class Interceptor(TorchFunctionMode):
    """Each method gets `run`, which does what the intercepted code asked for."""

    def operation(self, function: Any, run: Callable[[], Any], args: Any, kwargs: Any) -> Any:
        """A PyTorch function is called, or the `autograd.Function` with this class is applied."""
        raise NotImplementedError

    def module(self, module: Any, run: Callable[[], Any], args: Any, kwargs: Any) -> Any:
        """A module is called, with its hooks."""
        raise NotImplementedError

    def backward(self, roots: Any, run: Callable[[], Any], args: Any, kwargs: Any) -> Any:
        """A backward pass starts, with these arguments for PyTorch's engine."""
        raise NotImplementedError

    def __torch_function__(self, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        if torch.compiler.is_compiling():
            return func(*args, **(kwargs or {}))
        run = partial(func, *args, **(kwargs or {}))
        if func not in _BACKWARD:
            return self.operation(func, run, args, kwargs or {})
        # PyTorch has taken this mode off its stack, but a checkpoint will run modules again.
        self.starting = True
        try:
            return run()
        finally:
            self.starting = False

    def _wrapped(self, original: Any, method: Any) -> Any:
        def wrapper(first: Any, /, *args: Any, **kwargs: Any) -> Any:
            if torch.compiler.is_compiling():
                return original(first, *args, **kwargs)
            run = partial(original, first, *args, **kwargs)
            if self.starting and method == self.backward:
                self.starting = False
                with self:
                    return method(first, run, args, kwargs)
            if self in _get_current_function_mode_stack():
                return method(first, run, args, kwargs)
            return run()

        return wrapper

    @contextmanager
    def installed(self) -> Iterator[None]:
        self.starting = False
        # `Function.apply` may have been bound long ago, but it looks for its parent's each time.
        parent: Any = vars(_SingleLevelFunction).get("apply")
        parent = parent or vars(torch._C._FunctionBase)["apply"]

        def apply(cls: Any, /, *args: Any, **kwargs: Any) -> Any:
            return parent.__get__(None, cls)(*args, **kwargs)

        call = self._wrapped(torch.nn.Module.__call__, self.module)
        engine = self._wrapped(torch.autograd._engine_run_backward, self.backward)
        applied: Any = classmethod(self._wrapped(apply, self.operation))
        with ExitStack() as stack:
            stack.enter_context(swapped(_SingleLevelFunction, "apply", applied))
            stack.enter_context(swapped(torch.nn.Module, "__call__", call))
            stack.enter_context(swapped(torch.autograd, "_engine_run_backward", engine))
            stack.enter_context(self)
            yield
