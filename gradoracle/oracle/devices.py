"""Where the oracle runs."""

from collections.abc import Iterable
from typing import Any

import jax


def find_device(name: str) -> Any:
    """JAX's device for a name such as "cuda", "cuda:1" or "cpu"."""
    platform, _, number = name.lower().partition(":")
    try:
        return jax.devices(platform)[int(number or 0)]
    except (IndexError, RuntimeError, ValueError) as error:
        cure = "; a GPU needs a driver and `pip install 'jax[cuda13]'`" * (platform != "cpu")
        raise ValueError(f"the oracle cannot use the device {name!r}{cure} ({error})") from None


def choose_device(asked: str | None, inputs: Iterable[str | None] = ()) -> str:
    """The device asked for, which must exist; else the inputs', if JAX reaches it; else the CPU."""
    if asked is not None:
        find_device(str(asked))
        return str(asked).lower().replace("cpu:0", "cpu")
    for name in inputs:
        if name not in (None, "cpu", "cpu:0"):
            try:
                return choose_device(name)
            except ValueError:
                break
    return "cpu"
