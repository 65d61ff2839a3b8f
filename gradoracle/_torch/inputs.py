"""The tensors on which a function is recorded. Each is held once, however large it is."""

from typing import Any

import numpy as np
import torch

from gradoracle._torch import storages

_STEPS = 4099
"""How many random steps are drawn, and then repeated. One for each element would take too long."""
_CPU_ROWS, _DEVICE_ROWS = 256, 1024
"""How many repeats are taken at once: what fits a CPU's cache, or is worth a kernel launch."""


class _Computed(torch.autograd.Function):
    """Gives a tensor a `grad_fn` without copying it. A leaf could not be changed in place."""

    @staticmethod
    def forward(ctx: Any, anchor: Any, hidden: list[Any]) -> Any:
        return hidden[0]

    @staticmethod
    def backward(ctx: Any, gradient: Any) -> tuple[None, None]:
        return None, None


def marks_again(function: Any, args: Any) -> bool:
    """Whether a call is `x.requires_grad = True` for an `x` that does, which only a leaf allows."""
    is_setter = getattr(function, "__name__", "") == "__set__"
    is_flag = is_setter and function.__self__ is torch.Tensor.requires_grad
    return bool(is_flag and args[1] and not args[0].is_leaf)


class LikeLeaves(torch.overrides.TorchFunctionMode):
    """Lets a function mark its inputs, as a force field does. The caller's own were leaves."""

    def __torch_function__(self, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        return None if marks_again(func, args) else func(*args, **(kwargs or {}))


def as_input(x: Any, position: int, *, differentiable: bool, distance: float) -> Any:
    """Make a new tensor dense in memory and, if it is differentiable, move it by a distance."""
    x = x if storages.covers_storage(x) else x.clone()
    if not differentiable:
        return x
    if distance and x.numel():
        _move(storages.flat(x, x.dtype), distance, np.random.default_rng(position))
    return _Computed.apply(torch.empty(0, device="cpu", requires_grad=True), [x])


def _move(elements: Any, distance: float, random: np.random.Generator) -> None:
    """Move values in place towards 0, unless they are near it, to stay in most domains."""
    drawn = distance * random.uniform(0.5, 1, min(len(elements), _STEPS)).astype(np.float32)
    rows = min(_CPU_ROWS if elements.is_cpu else _DEVICE_ROWS, len(elements) // len(drawn))
    steps = torch.from_numpy(drawn).to(elements.device).repeat(rows)
    for part in elements.split(len(steps)):
        x = part.float() if part.itemsize < 4 else part
        part.copy_(torch.where(x.abs() < distance, 1, -x).mul_(steps[: len(x)]).add_(x))
