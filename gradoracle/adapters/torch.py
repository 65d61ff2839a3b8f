"""PyTorch."""

from __future__ import annotations

import threading
from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any

import numpy as np
import torch
from torch.autograd import forward_ad

from ._torch_operators import OPERATORS
from .base import Adapter, Data, Function, Job, Unsupported, storage

_DUAL_LEVEL = threading.RLock()  # Forward-mode AD has one level for the whole process.


class _WritableAlias(torch.autograd.Function):
    """An identity whose result is neither a leaf nor a view, so a kernel may modify it in place.

    It shares memory with its input. That is safe because each job uses its own arrays only once.
    """

    @staticmethod
    def forward(ctx: Any, x: Any) -> Any:
        return x.resolve_conj().data

    @staticmethod
    def backward(ctx: Any, grad: Any) -> Any:
        return grad


def _writable(x: Any) -> Any:
    """A tensor that a kernel may modify in place. For small ones a copy is the cheaper way."""
    return x.clone() if x.numel() <= 2**14 and x.is_contiguous() else _WritableAlias.apply(x)


def _refuses_to_differentiate(outputs: list[Any]) -> bool:
    """Whether a backward is `once_differentiable`, which would look like a zero gradient."""
    nodes, seen = [y.grad_fn for y in outputs], set()
    while nodes:
        if (node := nodes.pop()) is not None and node not in seen:
            if node.name() == "torch::autograd::Error":
                return True
            seen.add(node)
            nodes += [following for following, _ in node.next_functions]
    return False


class Torch(Adapter):
    name = "torch"
    operators = OPERATORS
    dtypes = (*Adapter.dtypes, "complex64", "complex128")
    conjugate = True
    strided = True
    declines = (
        r"not implemented for '|derivative (for|of) .* is not (implemented|supported)"
        r"|Trying to use forward AD with|You must implement the jvp|must override the setup_context"
        r"|Unsupported dtype|Low precision dtypes not supported|support double backward"
        r"|not (yet )?(implemented|supported) for complex|does not support complex"
        r"|is not differentiable with respect to argument|tensor must be either float or double"
        r"|Expected both inputs to be Half, Float or Double|of float, double, cfloat or cdouble"
    )

    def __init__(self, device: str | None = None) -> None:
        self.device = device
        try:
            if device is not None:
                torch.empty(0, device=device)
        except (AssertionError, RuntimeError) as error:
            raise ValueError(f"PyTorch cannot use the device {device!r}: {error}") from None

    def array(self, data: Data) -> Any:
        values = storage(data) if data.strides else data.values
        if not (values.flags.c_contiguous and values.flags.writeable and values.size > 1):
            values = np.array(values, order="C")
        # In PyTorch's own memory, which kernels may take to be aligned, and may free.
        tensor, dtype = torch.from_numpy(values), getattr(torch, data.dtype)
        device = data.device or self.device or "cpu"
        stays = device == "cpu" and tensor.dtype == dtype
        tensor = tensor.clone() if stays else tensor.to(device, dtype, copy=True)
        return tensor.as_strided(data.values.shape, data.strides) if data.strides else tensor

    def data(self, array: Any) -> Data:
        tensor = array if array.layout == torch.strided else array.detach().to_dense()
        if tensor.dtype == torch.complex32:
            tensor = tensor.to(torch.complex64)
        strides = None if tensor.is_contiguous() else tensor.stride()
        dtype = str(tensor.dtype).removeprefix("torch.")
        if dtype not in ("float16", "float32", "float64") and tensor.is_floating_point():
            tensor = tensor.float()
        return Data(tensor.numpy(force=True), dtype, strides, str(array.device))

    def context(self, job: Job) -> AbstractContextManager[Any]:
        # Leaving inference mode enables gradients too.
        inferring = torch.is_inference_mode_enabled()
        return torch.inference_mode(False) if inferring else torch.enable_grad()

    def vjp(
        self, function: Function, primals: list[Any], cotangents: list[Any], nested: bool
    ) -> Sequence[Any]:
        primals = [x if nested else x.requires_grad_() for x in primals]
        outputs = function(list(map(_writable, primals)))
        if _refuses_to_differentiate(outputs):
            raise Unsupported("the backward is marked once_differentiable")
        pairs = [(y, v) for y, v in zip(outputs, cotangents) if y.requires_grad]
        if not pairs:
            return [None] * len(primals)
        ys, vs = zip(*((y, _writable(v) if nested else v) for y, v in pairs))
        return torch.autograd.grad(ys, primals, vs, create_graph=nested, allow_unused=True)

    def jvp(
        self, function: Function, primals: list[Any], tangents: list[Any], nested: bool
    ) -> Sequence[Any]:
        def on_copies(*primals: Any) -> list[Any]:
            return function([x.clone() for x in primals])

        primals = [x.clone() for x in primals]  # A dual tensor cannot overlap itself.
        if nested:
            with _DUAL_LEVEL:
                return torch.func.jvp(on_copies, tuple(primals), tuple(tangents))[1]
        # Unlike torch.func, this also takes a Function that has no setup_context.
        with _DUAL_LEVEL, forward_ad.dual_level():
            outputs = on_copies(*map(forward_ad.make_dual, primals, tangents))
            return [forward_ad.unpack_dual(y).tangent for y in outputs]

    def notes(self) -> list[str]:
        if not torch.cuda.is_initialized():
            return []
        matmul, conv = torch.backends.cuda.matmul, torch.backends.cudnn.conv
        return [
            f"PyTorch's float32 precision on CUDA is {matmul.fp32_precision!r} for matmul and "
            f"{conv.fp32_precision!r} for convolution; where it is 'tf32', pass precision='tf32'."
        ]
