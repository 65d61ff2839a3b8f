"""Choose where the oracle runs."""

from collections.abc import Iterable
from contextlib import suppress
from typing import Any, NamedTuple

from gradoracle.adapters._load import device_name
from gradoracle.adapters.jax import find_device, host

_WITH_FLOAT64 = ("cpu", "gpu")


class Device(NamedTuple):
    """Where JAX runs the oracle's programs."""

    name: str = "cpu"
    pinned: bool = False
    """Whether a small problem runs there too. Otherwise NumPy runs it, which is quicker."""


CPU = Device()


def choose_device(
    asked: Any, inputs: Iterable[str | None] = (), shared: str | None = None
) -> Device:
    """Return the device asked for, or else the inputs' if JAX can use it, or else the CPU.

    `shared` is the candidate's device. The oracle need not be able to follow it there.
    """
    if (asked := device_name(asked)) is not None and asked != shared:
        find_device(asked, "the oracle")
        name = asked.lower().replace("cpu:0", "cpu")
        return Device(name, pinned=name != "cpu")
    for name in filter(None, [asked] if asked else [shared, *inputs]):
        if name not in ("cpu", "cpu:0"):
            with suppress(ValueError):
                if find_device(name).platform in _WITH_FLOAT64:
                    return Device(name.lower(), pinned=asked is not None)
            break
    return Device(host())
