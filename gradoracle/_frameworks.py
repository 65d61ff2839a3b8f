"""Find the adapter for a framework, by its name or by one of its arrays."""

import difflib
import os
from importlib import import_module
from typing import Any, NamedTuple

from gradoracle.adapters.base import Adapter


class Framework(NamedTuple):
    """A framework with an adapter in `gradoracle/adapters/`, in the file of the same name."""

    adapter: str
    """The adapter's class."""
    packages: tuple[str, ...]
    """The top-level modules that its arrays come from."""
    install: str


FRAMEWORKS = {
    "jax": Framework("Jax", ("jax", "jaxlib"), "pip install jax"),
    "autograd": Framework("Autograd", ("autograd",), "pip install autograd"),
    "mlx": Framework("Mlx", ("mlx",), "pip install 'mlx[cpu]'"),
    "mxnet": Framework("Mxnet", ("mxnet",), "pip install mxnet numpy==1.23.5"),
    "numpy": Framework("Numpy", (), "pip install numpy"),
    "tensorflow": Framework("Tensorflow", ("tensorflow",), "pip install tensorflow"),
    "tinygrad": Framework("Tinygrad", ("tinygrad",), "pip install tinygrad"),
    "tvm": Framework("Tvm", ("tvm", "tvm_ffi"), "pip install apache-tvm"),
    "torch": Framework("Torch", ("torch",), "pip install torch"),
}
_ALIASES = {"pytorch": "torch"}


def adapter(
    name: str, *, python: str | os.PathLike[str] | None = None, device: str | None = None
) -> Adapter:
    """The adapter for a framework.

    Args:
        name: "torch", "jax", or another of the frameworks in docs/frameworks.md.
        python: Another interpreter to run the framework in. It needs only that and NumPy.
        device: Where the framework computes, such as "cuda:0". Default: where the inputs are.
    """
    if not isinstance(name, str):
        raise TypeError(f"framework must be a name or an Adapter, not {name!r}")
    key = _ALIASES.get(name.lower(), name.lower())
    if key not in FRAMEWORKS:
        nearest = difflib.get_close_matches(key, FRAMEWORKS, 1)
        hint = (
            f"did you mean {nearest[0]!r}?" if nearest else f"choose from {', '.join(FRAMEWORKS)}"
        )
        raise ValueError(f"unknown framework {name!r}; {hint}")
    framework = FRAMEWORKS[key]
    try:
        module = import_module(f"gradoracle.adapters.{key}")
    except ModuleNotFoundError as error:
        if (error.name or "").partition(".")[0] not in framework.packages:
            raise
        message = f"{key} is not installed; install it with: {framework.install}"
        raise ModuleNotFoundError(message, name=error.name) from None
    return getattr(module, framework.adapter)(device)


def owner(array: Any) -> str | None:
    """The framework that an array belongs to. None for NumPy's arrays and Python's numbers."""
    packages = {cls.__module__.partition(".")[0] for cls in type(array).__mro__}
    return next((name for name, f in FRAMEWORKS.items() if packages & set(f.packages)), None)


def choose(framework: Any, inputs: list[Any], device: str | None) -> Adapter:
    """The adapter that `compare` uses: the one asked for, or else the inputs' own, or else JAX."""
    if isinstance(framework, Adapter):
        return framework
    if framework is None:
        owners = sorted({name for name in map(owner, inputs) if name})
        if len(owners) > 1:
            raise ValueError(f"the inputs mix arrays of {' and '.join(owners)}; pass framework=")
        framework = owners[0] if owners else "jax"
    return adapter(framework, device=device)
