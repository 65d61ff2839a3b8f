"""Catch every call of a framework's own gradient checker, by whatever name it was imported."""

import inspect
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from functools import partial
from importlib.machinery import ModuleSpec, PathFinder
from types import FunctionType, ModuleType
from typing import Any, NamedTuple

_CHECKERS = {
    "torch.autograd.gradcheck": ("gradcheck", "gradgradcheck"),
    "jax.test_util": ("check_grads",),
}
_is_handling = ContextVar("is_handling", default=False)
"""Checkers call one another. Only the outermost call is caught."""


class CaughtCall(NamedTuple):
    """A call of the framework's `checker`, with the `arguments` that were given, by name."""

    checker: Callable[..., Any]
    arguments: dict[str, Any]

    def run(self, **changes: Any) -> Any:
        """Make the call as the framework would have."""
        return self.checker(**self.arguments | changes)


@contextmanager
def redirected(handle: Callable[[CaughtCall], Any]) -> Iterator[None]:
    """Answer each call with `handle`, also in frameworks that are imported later."""

    def replace_checkers(module: ModuleType) -> None:
        for name in _CHECKERS[module.__name__]:
            stack.enter_context(_replaced(inspect.unwrap(getattr(module, name)), handle))

    class Finder:
        def find_spec(self, name: str, path: Any, target: Any = None) -> ModuleSpec | None:
            spec: Any = PathFinder.find_spec(name, path) if name in _CHECKERS else None
            if spec:
                spec.loader.exec_module = partial(load, spec.loader.exec_module)
            return spec

    def load(execute: Callable[[ModuleType], None], module: ModuleType) -> None:
        execute(module)
        replace_checkers(module)

    with ExitStack() as stack:
        for name in _CHECKERS.keys() & sys.modules.keys():
            replace_checkers(sys.modules[name])
        sys.meta_path.insert(0, finder := Finder())
        stack.callback(sys.meta_path.remove, finder)
        yield


@contextmanager
def _replaced(function: Any, handle: Callable[[CaughtCall], Any]) -> Iterator[None]:
    """Replace a function's body in place, since a conftest.py may already hold the function."""
    code, defaults = function.__code__, function.__kwdefaults__
    original = FunctionType(code, function.__globals__, argdefs=function.__defaults__)
    original.__kwdefaults__ = defaults
    signature = inspect.signature(function)

    def catch(*args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        if _is_handling.get():
            return original(*args, **kwargs)
        token = _is_handling.set(True)
        try:
            return handle(CaughtCall(original, signature.bind(*args, **kwargs).arguments))
        finally:
            _is_handling.reset(token)

    def body(*args: Any, _catch: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        return _catch(*args, **kwargs)

    function.__code__, function.__kwdefaults__ = body.__code__, {"_catch": catch}
    function.__signature__ = signature
    try:
        yield
    finally:
        function.__code__, function.__kwdefaults__ = code, defaults
        del function.__signature__
