"""Find the adapter for a framework, by its name or by one of its arrays."""

import difflib
import os
from functools import lru_cache
from typing import Any, NamedTuple

from gradoracle.adapters._load import device_name
from gradoracle.adapters.base import Adapter, make_adapter


class Framework(NamedTuple):
    """A framework whose adapter is in `gradoracle/adapters/`, as a file and a class of its name."""

    packages: tuple[str, ...]
    """The top-level modules that its arrays come from."""
    install: str


FRAMEWORKS = {
    "jax": Framework(("jax", "jaxlib"), "pip install jax"),
    "autograd": Framework(("autograd",), "pip install autograd"),
    "mlx": Framework(("mlx",), "pip install 'mlx[cpu]'"),
    "mxnet": Framework(("mxnet",), "pip install mxnet numpy==1.23.5"),
    "numpy": Framework((), "pip install numpy"),
    "tensorflow": Framework(("tensorflow",), "pip install tensorflow"),
    "tinygrad": Framework(("tinygrad",), "pip install tinygrad"),
    "tvm": Framework(("tvm", "tvm_ffi"), "pip install apache-tvm"),
    "torch": Framework(("torch",), "pip install torch"),
}
_ALIASES = {"pytorch": "torch"}
ENTRY_POINT_GROUP = "gradoracle.adapters"


def adapter(
    name: str, *, python: str | os.PathLike[str] | None = None, device: str | None = None
) -> Adapter:
    """Get the adapter that runs a framework, to choose its interpreter or its device.

    Args:
        name: "torch", "jax", "tensorflow", "mlx", "tinygrad", "autograd", "mxnet", "tvm", "numpy",
            or a name in the entry point group "gradoracle.adapters".
        python: Another interpreter to run the framework in. It needs only the framework and NumPy.
            Its process lasts as long as the adapter, so reuse one adapter for many calls.
        device: Where the framework computes, such as "cuda:0". Default: where the inputs are.

    Returns:
        An `Adapter`, to pass as `framework=`.

    Raises:
        ModuleNotFoundError: The framework is not installed. The message says how to install it.
        ValueError: The name is unknown, `python` cannot be run, or the device cannot be used.

    Example:
        >>> import gradoracle
        >>> cpu = gradoracle.adapter("torch", device="cpu")
        >>> gradoracle.compare("sin", [[0.5, -0.3]], framework=cpu).ok
        True
    """
    if not isinstance(name, str):
        raise TypeError(f"framework must be a name or an Adapter, not {name!r}")
    device = device_name(device)
    key = _ALIASES.get(name.lower(), name.lower())
    framework = FRAMEWORKS.get(key)
    target = f"gradoracle.adapters.{key}:{key.capitalize()}" if framework else _registered(name)
    try:
        if python is None:
            return make_adapter(target, device)
        if os.name != "posix":
            raise ValueError("python= needs a POSIX system, such as Linux or macOS")
        from gradoracle._remote.client import Remote

        return Remote(key, target, python, device)
    except ModuleNotFoundError as error:
        if not framework or error.name not in framework.packages:
            raise
        where = "" if python is None else f" in {os.fspath(python)}"
        message = f"{key} is not installed{where}; install it with: {framework.install}"
        if key == "mxnet" and python is None:
            message = (
                "mxnet needs an older NumPy than JAX does, so it runs in an interpreter of its "
                f"own: there, {framework.install}; here, name that one with python= or --python"
            )
        raise ModuleNotFoundError(message, name=error.name) from None


def _registered(name: str) -> str:
    """The "module:Class" that an installed distribution registers under a name."""
    from importlib.metadata import entry_points

    points = entry_points(group=ENTRY_POINT_GROUP)
    targets = sorted({f"{p.module}:{p.attr}" for p in points if p.name.lower() == name.lower()})
    if len(targets) > 1:
        raise ValueError(f"the adapter {name!r} is registered twice: {' and '.join(targets)}")
    if targets:
        return targets[0]
    names = list(dict.fromkeys([*FRAMEWORKS, *sorted(p.name.lower() for p in points)]))
    nearest = difflib.get_close_matches(name.lower(), names, 1)
    hint = f"did you mean {nearest[0]!r}?" if nearest else f"choose from {', '.join(names)}"
    raise ValueError(f"unknown framework {name!r}; {hint}")


def owner(array: Any) -> str | None:
    """The framework that an array belongs to. None for NumPy's arrays and Python's numbers."""
    return _owner(type(array))  # type: ignore[arg-type]


@lru_cache(maxsize=64)
def _owner(kind: type) -> str | None:
    packages = {cls.__module__.partition(".")[0] for cls in kind.__mro__}
    return next((name for name, f in FRAMEWORKS.items() if packages & set(f.packages)), None)


def choose(framework: Any, inputs: list[Any], device: str | None) -> Adapter:
    """Return the adapter that was asked for, or else that of the inputs' framework, or JAX's."""
    if isinstance(framework, Adapter):
        return _moved(framework, device_name(device))
    if framework is None:
        owners = sorted({name for name in map(owner, inputs) if name})
        if len(owners) > 1:
            raise ValueError(f"the inputs mix arrays of {' and '.join(owners)}; pass framework=")
        framework = owners[0] if owners else "jax"
    return adapter(framework, device=device)


def _moved(given: Adapter, device: str | None) -> Adapter:
    """Put an adapter on a device. One that has a device, or runs only on the CPU, stays."""
    kind = type(given)
    if device is None or given.device or kind.__init__ is Adapter.__init__:
        return given
    if given.python and device != "cpu":
        return adapter(given.name, python=given.python, device=device)
    if kind.__module__.startswith("gradoracle.adapters."):
        return kind(device)
    if device == "cpu":
        return given
    raise ValueError(f"device={device!r} cannot move {given!r}; make the adapter for that device")
