"""The budget of memory, beyond which a check is refused before it starts."""

import os
import sys

from gradoracle._core.arrays import on_devices

VARIABLE = "GRADORACLE_MEMORY_GIB"
_SHARE = 0.8
"""Of the memory that is free. The rest is left to the kernel, and for our estimates being low."""
_NEGLIGIBLE = 2**24
"""Bytes that are not worth asking the system about."""


def require(needed: float, device: str | None, what: str) -> None:
    """Raise `ValueError` if some bytes exceed the budget on a device. None is the CPU."""
    if needed > _NEGLIGIBLE and needed > (most := budget(device)):
        share = f"{_SHARE:.0%} of what is free; {VARIABLE} sets another"
        source = f"from {VARIABLE}" if os.environ.get(VARIABLE, "").strip() else share
        raise ValueError(
            f"{what} would take about {needed / 2**30:,.2f} GiB on {device or 'cpu'}, and the "
            f"budget is {most / 2**30:,.2f} GiB ({source}). Check a smaller size."
        )


def budget(device: str | None) -> float:
    """How many more bytes a check may take on a device."""
    if not (text := os.environ.get(VARIABLE, "").strip()):
        return _SHARE * _free(device)
    try:
        if 0 < (gibibytes := float(text)) < float("inf"):
            return gibibytes * 2**30
    except ValueError:
        pass
    raise ValueError(f"{VARIABLE} must be a positive number, such as 7.5, not {text!r}")


def _free(device: str | None) -> int:
    if device is None or (memory := on_devices().memory_on(device)) is None:
        import psutil

        return psutil.virtual_memory().available
    allowed, pooled = memory
    if (torch := sys.modules.get("torch")) and torch.cuda.is_initialized():
        # JAX does not know what PyTorch holds on the same GPU.
        index = int(device.partition(":")[2] or 0)
        cached = torch.cuda.memory_reserved(index) - torch.cuda.memory_allocated(index)
        return min(allowed, torch.cuda.mem_get_info(index)[0] + cached + pooled)
    return allowed
