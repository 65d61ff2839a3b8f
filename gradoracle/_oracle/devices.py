"""Choose where the oracle runs."""

from collections.abc import Iterable
from typing import Any

from gradoracle.adapters._load import device_name
from gradoracle.adapters.jax import find_device, host

_WITH_FLOAT64 = ("cpu", "gpu")


def choose_device(asked: Any, inputs: Iterable[str | None] = (), shared: str | None = None) -> str:
    """Return the device asked for, or else the inputs' if JAX can use it, or else the CPU.

    `shared` is the candidate's device. The oracle need not be able to follow it there.
    """
    if (asked := device_name(asked)) is not None and asked != shared:
        find_device(asked, "the oracle")
        return asked.lower().replace("cpu:0", "cpu")
    for name in [asked] if asked else [shared, *inputs]:
        if name is not None and name not in ("cpu", "cpu:0"):
            try:
                return name.lower() if find_device(name).platform in _WITH_FLOAT64 else host()
            except ValueError:
                break
    return host()
