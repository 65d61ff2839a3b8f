"""Find where PyTorch's own settings narrow a function's arithmetic: its flags and autocast."""

from __future__ import annotations

import re
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch

_FORMATS = {"tf32": "tf32", "bf16": "bfloat16"}
_REDUCTION_FLAGS = {
    "float16": "allow_fp16_reduced_precision_reduction",
    "bfloat16": "allow_bf16_reduced_precision_reduction",
}
_PRODUCTS = re.compile(
    r"_*((r|chain_|linalg_)?matmul|(add|addb|baddb|b)?mm|(add)?mv|(bi)?linear|einsum|tensordot|inner"
    r"|linalg_multi_dot|multi_head_attention_forward|(lstm|gru|rnn_tanh|rnn_relu)(_cell)?)_*"
)
"""The functions that call cuBLAS for a matrix product."""


def float32_products(device: str, kind: str) -> str | None:
    """The narrower format, if any, that the flags allow a float32 "matmul", "conv" or "rnn"."""
    if device not in ("cpu", "cuda"):
        return None
    backends = torch.backends
    on_cuda = backends.cuda if kind == "matmul" else backends.cudnn
    try:
        flags = getattr(on_cuda if device == "cuda" else backends.mkldnn, kind)
        return _FORMATS.get(flags.fp32_precision)
    except AttributeError:  # PyTorch 2.8 and older have only the flags below.
        if device == "cuda":
            return "tf32" if (on_cuda.matmul if kind == "matmul" else on_cuda).allow_tf32 else None
        medium = kind == "matmul" and torch.get_float32_matmul_precision() == "medium"
        return "bfloat16" if medium else None


class SettingsReader(torch.overrides.TorchFunctionMode):
    """Reads the settings at each operator, since a function may change them for a few lines."""

    def __init__(self) -> None:
        super().__init__()
        self.flags: dict[str, str] = {}
        self.autocast: dict[str, str] = {}
        self.reductions: dict[str, str] = {}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        first = result[0] if isinstance(result, tuple) and result else result
        if isinstance(first, torch.Tensor):
            self.read(getattr(func, "__name__", ""), first.device.type, first.dtype)
        return result

    def narrowings(self) -> list[tuple[str, str]]:
        """Each precision that was met, with its reason."""
        return [*self.flags.items(), *self.autocast.items(), *self.reductions.items()]

    def read(self, operator: str, device: str, dtype: torch.dtype) -> None:
        name = str(dtype).removeprefix("torch.")
        autocast = torch.is_autocast_enabled(device) and dtype == torch.get_autocast_dtype(device)
        if autocast:
            reason = f"the function runs under autocast to {name}"
            self.autocast.update({f"matmul={name}": reason, name: reason})
        kind = "conv" if "conv" in operator else "matmul"
        kind = "rnn" if re.match("lstm|gru|rnn", operator) else kind
        if name in ("float32", "complex64") and (format := float32_products(device, kind)):
            self.flags[f"matmul={format}"] = f"PyTorch's flags allow {format} in a {device} {kind}"
        summed = getattr(torch.backends.cuda.matmul, "allow_fp16_accumulation", False)
        if summed and (device, name) == ("cuda", "float16"):
            self.flags["accumulate=float16"] = "PyTorch's allow_fp16_accumulation is set"
        flag = _REDUCTION_FLAGS.get(name)
        is_product = device == "cuda" and _PRODUCTS.fullmatch(operator.partition(".")[0])
        if flag and is_product and getattr(torch.backends.cuda.matmul, flag):
            # cuBLAS may split a long sum, and round the parts to the result's dtype.
            precision = f"compute={name},split={name}" if autocast else f"split={name}"
            self.reductions[precision] = f"PyTorch's {flag} is set"


def narrowings(forward: Callable[[], Any]) -> list[tuple[str, str]]:
    """Run a forward pass, and return what `Adapter.narrowings` does."""
    watcher = SettingsReader()
    # The check has already run this function. One that cannot be watched shows no more settings.
    with suppress(Exception), watcher:
        forward()
    return watcher.narrowings()
