"""Check gradients against autodiff references, with bounds derived from rounding error."""

import os as _os
from importlib import import_module as _import_module
from typing import TYPE_CHECKING

__version__ = "0.2.0"

# JAX would reserve most of a GPU's memory when it starts, and we share the GPU with a framework.
_os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")

if TYPE_CHECKING:
    from gradoracle import fixtures
    from gradoracle._compare import assert_gradients, compare
    from gradoracle._frameworks import adapter
    from gradoracle._numerical import numerical_gradient
    from gradoracle._op import Op, define
    from gradoracle._reference import Reference, reference
    from gradoracle.adapters.base import Adapter, Unsupported
    from gradoracle.verdict.report import Cause, Finding, GradientError, Report, Verdict

del TYPE_CHECKING

__all__ = [
    "Adapter",
    "Cause",
    "Finding",
    "GradientError",
    "Op",
    "Reference",
    "Report",
    "Unsupported",
    "Verdict",
    "adapter",
    "assert_gradients",
    "compare",
    "define",
    "fixtures",
    "numerical_gradient",
    "reference",
]

# Names load on first use, so that importing the package costs nothing and loads no framework.
_HOMES = {
    "_compare": ("assert_gradients", "compare"),
    "_frameworks": ("adapter",),
    "_numerical": ("numerical_gradient",),
    "_op": ("Op", "define"),
    "_reference": ("Reference", "reference"),
    "adapters.base": ("Adapter", "Unsupported"),
    "verdict.report": ("Cause", "Finding", "GradientError", "Report", "Verdict"),
}


def __getattr__(name: str) -> object:
    if name == "fixtures":
        return _import_module("gradoracle.fixtures")
    for home, names in _HOMES.items():
        if name in names:
            globals()[name] = getattr(_import_module(f"gradoracle.{home}"), name)
            return globals()[name]
    raise AttributeError(f"module 'gradoracle' has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
