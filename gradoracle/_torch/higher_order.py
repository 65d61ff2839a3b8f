"""Run `flex_attention`, `torch.cond` and the other higher-order operators as plain PyTorch code.

Their public functions compile their arguments, and then call an operator that takes functions.
Here nothing is compiled, and that operator is replaced by the steps that it stands for.
"""

import sys
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest import mock

import torch
from torch.overrides import TorchFunctionMode

from gradoracle._torch.randomness import LOCK


def _cond(test: Any, if_true: Callable[..., Any], if_false: Callable[..., Any], given: Any) -> Any:
    return (if_true if test else if_false)(*given)


def _scan(step: Callable[..., Any], state: Any, rows: Any, additional_inputs: Any = ()) -> Any:
    count, columns = len(state), []
    for row in zip(*rows):
        results = step(*state, *row, *additional_inputs)
        state = results[:count]
        columns.append(results[count:])
    return *state, *(None if ys[0] is None else torch.stack(ys) for ys in zip(*columns))


def _flex_attention(*args: Any, **kwargs: Any) -> Any:
    from torch._higher_order_ops.flex_attention import math_attention

    return math_attention(*args, **kwargs)


_PLAIN: dict[str, Callable[..., Any]] = {
    "cond": _cond,
    "flex_attention": _flex_attention,
    "scan": _scan,
}
"""PyTorch's own eager kernels for these refuse to run under a recorder, or hide from autograd."""


class Inlining(TorchFunctionMode):
    """Replaces each higher-order operator by ordinary ones."""

    has_inlined = False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if isinstance(func, torch._ops.HigherOrderOperator):
            eager = func.py_kernels.get(torch._C.DispatchKey.CompositeExplicitAutograd)
            if plain := _PLAIN.get(func.name(), eager):
                self.has_inlined = True
                with self:
                    return plain(*args, **(kwargs or {}))
        return func(*args, **(kwargs or {}))


@contextmanager
def uncompiled() -> Iterator[None]:
    """Switch `torch.compile` off, and let `flex_attention` be differentiated on any device."""
    with LOCK, ExitStack() as stack:

        def compile_later(*args: Any, **kwargs: Any) -> Any:
            if torch.compile is compile_later:
                stack.enter_context(torch.compiler.set_stance("force_eager"))
            return compile(*args, **kwargs)

        if "torch._dynamo" in sys.modules:
            stack.enter_context(torch.compiler.set_stance("force_eager"))
        else:  # Nothing is compiled yet, and setting the stance would take seconds to import that.
            compile = torch.compile
            stack.enter_context(mock.patch.object(torch, "compile", compile_later))
        if flex := sys.modules.get("torch.nn.attention.flex_attention"):
            stack.enter_context(mock.patch.object(flex, "_validate_device", lambda *_: None))
            stack.enter_context(warnings.catch_warnings())
            warnings.filterwarnings("ignore", "flex_attention called without torch.compile")
        yield
