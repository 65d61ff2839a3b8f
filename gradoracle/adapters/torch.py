"""PyTorch."""

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch.autograd import forward_ad

from .base import Adapter, Data, Function, Job, Unsupported, storage


def _same(module: Any, names: str) -> dict[str, Callable[..., Any]]:
    return {name: getattr(module, name) for name in names.split()}


OPERATORS: dict[str, Callable[..., Any]] = {
    # Elementwise maths
    **_same(torch, "sin cos tan sinh cosh tanh arcsin arccos arctan arcsinh arccosh arctanh"),
    **_same(torch, "exp exp2 expm1 log log2 log10 log1p sqrt rsqrt square reciprocal abs negative"),
    **_same(torch, "add subtract multiply divide fmod maximum minimum fmax fmin copysign sinc"),
    **_same(torch, "arctan2 hypot logaddexp logaddexp2 ldexp lerp frac floor ceil trunc sign"),
    "addcdiv": lambda x, a, b, value: torch.addcdiv(x, a, b, value=value),
    "addcmul": lambda x, a, b, value: torch.addcmul(x, a, b, value=value),
    # PyTorch has no cube root. These are the compositions that its users write.
    "cbrt": lambda x: x.sign() * x.abs().pow(1 / 3),
    "rcbrt": lambda x: x.sign() * x.abs().pow(-1 / 3),
    "clip": lambda x, min, max: torch.clamp(x, min, max),
    "degrees": torch.rad2deg,
    "mod": torch.remainder,
    "power": torch.pow,
    "radians": torch.deg2rad,
    "round": torch.round,
    # Activations
    **_same(F, "relu relu6 elu selu celu silu mish softsign hardsigmoid hardswish tanhshrink"),
    **_same(F, "leaky_relu prelu hardshrink softshrink hardtanh threshold"),
    "gelu": lambda x, approximate: F.gelu(x, approximate=approximate),
    "log_sigmoid": F.logsigmoid,
    "sigmoid": torch.sigmoid,
    "softplus": F.softplus,
    # Special functions
    **_same(torch.special, "erf erfc erfcx erfinv gammaln digamma entr logit ndtr ndtri log_ndtr"),
    **_same(torch.special, "i0 i0e i1 i1e xlogy xlog1py gammainc gammaincc zeta"),
    "multigammaln": lambda x, d: torch.special.multigammaln(x, d),
    "polygamma": lambda x, n: torch.special.polygamma(n, x),
    # Reductions
    "mean": lambda x, axis, keepdims: x.mean(axis, keepdims),
    "sum": lambda x, axis, keepdims: x.sum(axis, keepdims),
    # Layers
    "linear": F.linear,
    "matmul": torch.matmul,
    "softmax": lambda x, axis: x.softmax(axis),
}

_DUAL_LEVEL = threading.Lock()  # PyTorch has one for the whole process.


class _Fresh(torch.autograd.Function):
    """A copy with the same strides that is no leaf, so that a kernel may write into it."""

    @staticmethod
    def forward(ctx: Any, x: Any) -> Any:
        if x.is_contiguous():
            return x.clone()
        x = x.resolve_conj()
        buffer = x.untyped_storage().clone()
        return x.new_empty(0).set_(buffer, x.storage_offset(), x.shape, x.stride())

    @staticmethod
    def backward(ctx: Any, grad: Any) -> Any:
        return grad


def _refuses_to_differentiate(outputs: list[Any]) -> bool:
    """Whether a backward was marked `once_differentiable`, which would look like a zero gradient."""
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
    )

    def __init__(self, device: str | None = None) -> None:
        self.device = device
        try:
            torch.empty(0, device=device)
        except (AssertionError, RuntimeError) as error:
            raise ValueError(f"PyTorch cannot use the device {device!r}: {error}") from None

    def array(self, data: Data) -> Any:
        values = storage(data) if data.strides else np.array(data.values, order="C")
        device = data.device or self.device or "cpu"
        tensor = torch.from_numpy(values).to(device, getattr(torch, data.dtype))
        return tensor.as_strided(data.values.shape, data.strides) if data.strides else tensor

    def data(self, array: Any) -> Data:
        tensor = array.detach()
        if tensor.layout != torch.strided:
            tensor = tensor.to_dense()
        strides = None if tensor.is_contiguous() else tensor.stride()
        dtype = str(tensor.dtype).removeprefix("torch.")
        if tensor.is_floating_point() and dtype not in ("float16", "float32", "float64"):
            tensor = tensor.float()
        return Data(tensor.numpy(force=True), dtype, strides, str(array.device))

    @contextmanager
    def context(self, job: Job) -> Iterator[None]:
        with torch.inference_mode(False), torch.enable_grad():
            yield

    def vjp(
        self, function: Function, primals: list[Any], cotangents: list[Any], nested: bool
    ) -> Sequence[Any]:
        primals = [x if nested else x.requires_grad_() for x in primals]
        # The gradient is taken for a node of its own, whatever the kernel does to its argument.
        anchors = [x.view_as(x) for x in primals]
        outputs = function([_Fresh.apply(x) for x in anchors])
        if _refuses_to_differentiate(outputs):
            raise Unsupported("the backward is marked once_differentiable")
        pairs = [(y, v) for y, v in zip(outputs, cotangents) if y.requires_grad]
        if not pairs:
            return [None] * len(primals)
        ys, vs = zip(*((y, _Fresh.apply(v) if nested else v) for y, v in pairs))
        return torch.autograd.grad(ys, anchors, vs, create_graph=nested, allow_unused=True)

    def jvp(
        self, function: Function, primals: list[Any], tangents: list[Any], nested: bool
    ) -> Sequence[Any]:
        def on_copies(*primals: Any) -> list[Any]:
            return function([x.clone() for x in primals])

        primals = [x.clone() for x in primals]  # A dual tensor cannot overlap itself.
        if nested:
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
