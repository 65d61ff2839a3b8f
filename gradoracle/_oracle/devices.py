"""Choose where the oracle runs."""

from collections.abc import Iterable

from gradoracle.adapters.jax import find_device


def choose_device(asked: str | None, inputs: Iterable[str | None] = ()) -> str:
    """Return the device asked for, or else the inputs' if JAX can use it, or else the CPU."""
    if asked is not None:
        find_device(str(asked), "the oracle")
        return str(asked).lower().replace("cpu:0", "cpu")
    for name in inputs:
        if name not in (None, "cpu", "cpu:0"):
            try:
                return choose_device(name)
            except ValueError:
                break
    return "cpu"
