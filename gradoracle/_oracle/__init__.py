"""Compute the reference derivatives of a case, and how far rounding may move each element.

The way in is `answer.oracle`. The names below load JAX on first use, so that a caller may import
`compare` and set JAX's environment variables afterwards, and may verify fixtures without JAX.
"""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from gradoracle._derivatives import definition, replay
    from gradoracle._oracle import answer, devices, integers, taylor

__all__ = ["answer", "definition", "devices", "integers", "replay", "taylor"]


def __getattr__(name: str) -> object:
    if name not in __all__:
        raise AttributeError(name)
    package = "gradoracle._derivatives" if name in ("definition", "replay") else __name__
    return import_module(f"{package}.{name}")
