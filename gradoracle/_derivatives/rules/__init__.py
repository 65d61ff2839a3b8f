"""Derivative rules that replace JAX's. Start at `registry`; importing a module fills its tables."""

import pkgutil
from importlib import import_module

for _module in pkgutil.iter_modules(__path__):
    import_module(f"{__name__}.{_module.name}")
