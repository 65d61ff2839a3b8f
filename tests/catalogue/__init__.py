"""Every catalogue operator against mpmath.

A module here certifies the operators in its `NAMES` with `certify(name, full)`, which returns the
worst relative error and raises `AssertionError` if that is too large.
"""

import pkgutil
from collections.abc import Callable
from functools import cache
from importlib import import_module


@cache
def certifiers() -> dict[str, Callable[[str, bool], float]]:
    """The function that certifies each operator."""
    found = {}
    for entry in pkgutil.iter_modules(__path__):
        if not entry.name.startswith(("_", "test_")):
            module = import_module(f"{__name__}.{entry.name}")
            for name in getattr(module, "NAMES", ()):
                assert name not in found, f"{name} is certified by two modules"
                found[name] = module.certify
    return found
