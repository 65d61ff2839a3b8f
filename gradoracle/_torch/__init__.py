"""PyTorch functions as definitions.

A function is run once on the inputs of a call, while `record` notes each ATen operator on a
`Tape`. Replaying the tape gives a jax.numpy function like any other, because `table` holds a
*lowering* for each operator: the same computation in jax.numpy.
This file imports no PyTorch, and the others are loaded only when they are needed.
"""

from collections.abc import Callable
from typing import Any

from gradoracle._core.op import Op


def place_of(tensor: Any) -> tuple[Any, ...]:
    """What tells a dense tensor from others, whichever Python object stands for it."""
    return tensor.data_ptr() or id(tensor), tensor.shape, tensor.stride()


def from_torch(function: Callable[..., Any]) -> Op:
    """Use a PyTorch function as the definition of an operator.

    The function runs once for each check, on copies of the inputs, so it may branch on values and
    work in place. The backward of an `autograd.Function` or a custom operator inside it is
    ignored, and its forward is differentiated instead. `detach` and `no_grad` keep their meaning.

    Args:
        function: Takes tensors, and returns a tensor or a tuple, dict or dataclass of them.

    Returns:
        An `Op`, for `compare`, `search`, `reference`, `fixtures.write` and `testing.sweep`.

    Example:
        >>> import gradoracle, torch
        >>> op = gradoracle.from_torch(lambda x: x / x.std())
        >>> x = torch.linspace(-1, 2, 9)
        >>> gradoracle.compare(op, [x], candidate=lambda x: x * x.var().rsqrt()).ok
        True
    """
    if isinstance(function, Op) and function._specialize:
        return function
    if isinstance(function, Op | type) or not callable(function):
        raise TypeError(
            f"from_torch needs a PyTorch function, not {function!r}. For a "
            "torch.autograd.Function, pass its .apply."
        )
    import torch

    from gradoracle._torch import definition

    owner = getattr(function, "__self__", None)  # `Kernel.apply` is named after its class.
    named = owner if isinstance(owner, type) and hasattr(owner, "backward") else function
    name = str(getattr(named, "__name__", type(named).__name__))
    module = function if isinstance(function, torch.nn.Module) else None
    callable_op = definition.on_any_arrays(function)
    return Op(name, callable_op, _specialize=definition.specialize, _module=module)
