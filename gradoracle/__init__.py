"""Check gradients against autodiff references, with bounds derived from rounding error."""

import os as _os
import sys as _sys
from importlib import import_module as _import_module
from typing import TYPE_CHECKING

__version__ = "0.4.0"


def _share_gpu() -> None:
    """JAX would reserve most of a GPU's memory when it starts, and a framework needs some too."""
    _os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")


# Every pytest run imports this package for its plugin, so there the setting waits for a first use.
if "_pytest" not in _sys.modules:
    _share_gpu()

if TYPE_CHECKING:
    from gradoracle import fixtures
    from gradoracle._api.check_grads import check_grads
    from gradoracle._api.compare import assert_gradients, compare
    from gradoracle._api.gradcheck import gradcheck, gradgradcheck
    from gradoracle._api.numerical import numerical_gradient
    from gradoracle._api.reference import Reference, reference
    from gradoracle._candidate.frameworks import adapter
    from gradoracle._core.op import Op, define
    from gradoracle._core.report import Cause, Finding, GradientError, Report, Verdict
    from gradoracle._models.checks import check_rules, check_step, watch
    from gradoracle._search.search import search
    from gradoracle._torch import from_torch
    from gradoracle.adapters.base import Adapter, Unsupported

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
    "check_grads",
    "check_rules",
    "check_step",
    "compare",
    "define",
    "fixtures",
    "from_torch",
    "gradcheck",
    "gradgradcheck",
    "numerical_gradient",
    "reference",
    "search",
    "watch",
]

# Names load on first use, so that importing the package costs nothing and loads no framework.
_HOMES = {
    "_api.check_grads": ("check_grads",),
    "_api.compare": ("assert_gradients", "compare"),
    "_api.gradcheck": ("gradcheck", "gradgradcheck"),
    "_api.numerical": ("numerical_gradient",),
    "_api.reference": ("Reference", "reference"),
    "_candidate.frameworks": ("adapter",),
    "_core.op": ("Op", "define"),
    "_core.report": ("Cause", "Finding", "GradientError", "Report", "Verdict"),
    "_torch": ("from_torch",),
    "_models.checks": ("check_rules", "check_step", "watch"),
    "_search.search": ("search",),
    "adapters.base": ("Adapter", "Unsupported"),
}


def __getattr__(name: str) -> object:
    if name in __all__:
        _share_gpu()
    if name in ("fixtures", "testing"):
        return _import_module(f"gradoracle.{name}")
    for home, names in _HOMES.items():
        if name in names:
            globals()[name] = getattr(_import_module(f"gradoracle.{home}"), name)
            return globals()[name]
    raise AttributeError(f"module 'gradoracle' has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
