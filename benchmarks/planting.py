"""Plant an error of scale in the gradient of any PyTorch function."""

from collections.abc import Callable
from typing import Any


def planted(function: Callable[..., Any], factor: float) -> Callable[..., Any]:
    """`function`, with the gradient of its first input multiplied by `factor`.

    A hook does this, so the forward pass copies nothing and the graph has no custom function.
    """

    def faulty(first: Any, *rest: Any) -> Any:
        first = first.view_as(first)
        if first.requires_grad:
            first.register_hook(lambda grad: None if grad is None else grad * factor)
        return function(first, *rest)

    return faulty
