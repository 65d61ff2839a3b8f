"""PyTorch."""

from __future__ import annotations

import threading
from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any

import numpy as np
import torch
from torch.autograd import forward_ad

from ._torch_graph import REENTRANT, require_backward, scaled_copy, writable
from ._torch_operators import COMPOSITIONS, OPERATORS
from ._torch_settings import narrowings
from ._torch_training import train
from ._training import StepOutcome, Usage, from_opposites
from .base import FLOAT8, Adapter, Data, Function, Job

_DUAL_LEVEL = threading.RLock()  # Forward-mode AD has one level for the whole process.
_OWN_DTYPES = {torch.float16: "float16", torch.float32: "float32", torch.float64: "float64"}


class Torch(Adapter):
    name = "torch"
    operators = OPERATORS
    compositions = COMPOSITIONS
    dtypes = (*Adapter.dtypes, *FLOAT8, "complex64", "complex128")
    _array_types = (torch.Tensor,)
    conjugate = True
    strided = True
    declines = (
        r"not implemented for '|derivative (for|of) .* is not (implemented|supported)"
        r"|Trying to use forward AD with|You must implement the jvp|must override the setup_context"
        r"|Unsupported dtype|Low precision dtypes not supported|support double backward"
        r"|not (yet )?(implemented|supported) for complex|does not support complex"
        r"|is not differentiable with respect to argument|tensor must be either float or double"
        r"|Expected both inputs to be Half, Float or Double|of float, double, cfloat or cdouble"
        r"|cuFFT (only supports|doesn't support)|not currently (implemented|supported) .* MPS"
        r"|compiled with non-empty donated buffers|only allowed to backward once on any region"
        r"|FlexAttention does not support backward"
    )
    lacks_derivative = (
        rf"no autograd formula was registered|Can't call numpy\(\) on Tensor that|{REENTRANT}"
        r"|Cannot access data pointer of Tensor that doesn't have storage"
    )
    usages = Adapter.usages | {"accumulated", "batched", "batched_forward", "checkpointed", "held"}
    usages |= {"bits", "dlpack", "native", "offset", "shared", "undefined"}

    def __init__(self, device: str | None = None) -> None:
        self.device = device
        if device is not None and str(device).startswith("mps"):
            self.dtypes = tuple(set(self.dtypes) - {"float64", "complex128", *FLOAT8})
        try:
            if device is not None:
                torch.empty(0, device=device)
        except (AssertionError, RuntimeError) as error:
            raise ValueError(f"PyTorch cannot use the device {device!r}: {error}") from None

    def array(self, data: Data) -> Any:
        return self.placed(data, 0)

    def placed(self, data: Data, offset: int) -> Any:
        """A new tensor that starts this many elements into its buffer."""
        tensor, dtype = self.view(data), getattr(torch, data.dtype)
        # In PyTorch's own memory, which kernels may take to be aligned, and may free.
        device = data.device or self.device or "cpu"
        shape, size = data.values.shape, data.values.size
        if not (data.strides or offset) or not size:
            return tensor.to(device, dtype, copy=True)
        # As in `storage`, a kernel that ignores the layout reads other numbers, and stays inside.
        strides = data.strides or tensor.stride()
        span = 1 + sum((length - 1) * stride for length, stride in zip(shape, strides))
        buffer = torch.empty(offset + max(span, size), dtype=dtype, device=device)
        if span != tensor.numel() or span < size:
            buffer.fill_(3 if data.floating else 0)
        elif offset:
            buffer[:offset] = 3 if data.floating else 0
        buffer.as_strided(tensor.shape, strides, offset).copy_(tensor)
        return buffer.as_strided(shape, strides, offset).data

    def view(self, data: Data) -> Any:
        """A tensor on the memory of `data`, only to be read. A broadcast loses its repeats."""
        values, dtype = data.values, getattr(torch, data.dtype)
        once = tuple(slice(None if stride else 1) for stride in data.strides or ())
        if not isinstance(values, np.ndarray):
            if values.dtype.name in FLOAT8:  # Older releases of PyTorch lack these in DLPack.
                bits = torch.from_dlpack(values.view(np.uint8))
                return bits.view(getattr(torch, values.dtype.name))[once]
            return torch.from_dlpack(values)[once]
        values = values[once] if 0 in (data.strides or ()) else values
        if not (values.flags.c_contiguous and values.flags.writeable and values.size > 1):
            values = np.array(values, order="C")
        if data.dtype == "bfloat16" and values.itemsize == 2:
            return torch.from_numpy(values.view(np.int16)).view(dtype)
        return torch.from_numpy(values)

    def share(self, array: Any, device: str, factor: float = 1) -> Data:
        """This also multiplies the copy by `factor`."""
        tensor = array.detach().to_dense()
        dtype = str(tensor.dtype).removeprefix("torch.")
        copy = scaled_copy(tensor, factor).to("cpu" if device.startswith("cpu") else tensor.device)
        copy = copy.to(torch.complex64) if dtype == "complex32" else copy
        strides = None if tensor.is_contiguous() else tensor.stride()
        return Data(
            copy.view(torch.uint8) if dtype in FLOAT8 else copy, dtype, strides, str(array.device)
        )

    def data(self, array: Any) -> Data:
        return self._read(array, bits=False)

    def raw(self, array: Any) -> Data:
        return self._read(array, bits=True) if "bits" in self.served else self.data(array)

    def _read(self, array: Any, bits: bool) -> Data:
        tensor = array if array.layout == torch.strided else array.detach().to_dense()
        strides = None if tensor.is_contiguous() else tensor.stride()
        dtype = _OWN_DTYPES.get(tensor.dtype) or str(tensor.dtype).removeprefix("torch.")
        device = "cpu" if array.is_cpu else str(array.device)
        if bits and tensor.dtype == torch.bfloat16:
            values = tensor.detach().resolve_neg().view(torch.int16).numpy(force=True)
            return Data(values.view(np.uint16), dtype, strides, device)
        if tensor.dtype == torch.complex32:
            tensor = tensor.to(torch.complex64)
        elif tensor.dtype not in _OWN_DTYPES and tensor.is_floating_point():
            tensor = tensor.float()
        return Data(tensor.numpy(force=True), dtype, strides, device)

    def is_floating(self, array: Any) -> bool:
        known = isinstance(array, torch.Tensor) and array.is_floating_point()
        return known or super().is_floating(array)

    def _train(self, job: Job, usage: Usage) -> list[StepOutcome]:
        return train(self, job, usage)

    def context(self, job: Job) -> AbstractContextManager[Any]:
        # Leaving inference mode enables gradients too.
        inferring = torch.is_inference_mode_enabled()
        return torch.inference_mode(False) if inferring else torch.enable_grad()

    def vjp(
        self, function: Function, primals: list[Any], cotangents: list[Any], nested: bool
    ) -> Sequence[Any]:
        primals = [x if x.requires_grad else x.requires_grad_() for x in primals]
        outputs = function(list(map(writable, primals)))
        require_backward(outputs)
        pairs = [(y, v) for y, v in zip(outputs, cotangents) if y.requires_grad]
        if not pairs:
            return [None] * len(primals)
        ys, vs = zip(*((y, writable(v) if nested else v) for y, v in pairs))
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

    def _forward(self, job: Job, function: Function, vectors: list, varied: list) -> list[Any]:
        if not job.batched:
            return super()._forward(job, function, vectors, varied)
        from torch._vmap_internals import _vmap  # The one that PyTorch's gradcheck uses.

        def push(*tangents: Any) -> tuple[Any, ...]:
            found = self.jvp(function, varied, list(tangents), False)
            absent[:] = [t is None for t in found]
            return tuple(torch.zeros(()) if t is None else t for t in found)

        absent: list[bool] = []
        pairs = _vmap(push)(*(torch.stack([t, -t]) for t in vectors[0]))
        return [None if lost else from_opposites(pair) for pair, lost in zip(pairs, absent)]

    def narrowings(self, job: Job) -> list[tuple[str, str]]:
        with self._running(job) as job:
            return narrowings(lambda: self._derive(job._replace(vectors=())))
