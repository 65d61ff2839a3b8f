"""Load the objects that strings such as "module:function" name."""

from __future__ import annotations

import contextlib
import functools
import importlib
import os
import sys
import types
import zlib
from collections.abc import Iterator
from typing import Any


def adapter_source(name: str, python: str | None, device: str | None) -> str:
    """Python source for a `framework=` argument that selects this adapter, for reproducers."""
    places = {"python": python, "device": device}
    options = "".join(f", {key}={place!r}" for key, place in places.items() if place)
    return f"gradoracle.adapter({name!r}{options})" if options else repr(name)


def device_name(device: Any) -> str | None:
    """Name a device such as "cuda:1", which may be given as an object of JAX's or PyTorch's."""
    if not hasattr(device, "platform"):
        return None if device is None else str(device)
    platform = device.platform
    if platform == "gpu":
        platform = "rocm" if "rocm" in device.client.platform_version.lower() else "cuda"
    return f"{platform}:{device.client.devices().index(device)}"


def load_candidate(function: Any) -> Any:
    """A job's function, with each "module:function" or "file.py:function" in it loaded."""
    if isinstance(function, tuple):
        return tuple(map(load_candidate, function))
    if not isinstance(function, str) or function.isidentifier():
        return function
    found = load_object(function)
    if not callable(found) and not isinstance(found, tuple):
        raise TypeError(f"the candidate {function!r} is {type(found).__name__}, not a function")
    return found


def load_object(text: str) -> Any:
    place, _, name = text.rpartition(":")
    is_file = place.endswith(".py")
    if not all(map(str.isidentifier, name.split("."))) or not (
        is_file or all(map(str.isidentifier, place.split(".")))
    ):
        raise ValueError(f"{text!r} must have the form 'module:function' or 'file.py:function'")
    if is_file:
        path = os.path.abspath(os.path.expanduser(place))
        with open(path, "rb") as file:
            module = _run_file(path, file.read())
    else:
        if place not in sys.modules:
            importlib.invalidate_caches()
        module = importlib.import_module(place)
    try:
        return functools.reduce(getattr, name.split("."), module)
    except AttributeError:
        raise ValueError(f"{place} defines no {name!r}") from None


@functools.lru_cache(maxsize=64)
def _run_file(path: str, source: bytes) -> types.ModuleType:
    """Run a file as a module that can import its neighbours. It runs again if it changes."""
    module = types.ModuleType(f"_gradoracle_candidate_{zlib.crc32(os.fsencode(path)):08x}")
    module.__file__ = path
    sys.modules[module.__name__] = module
    with importable(os.path.dirname(path)):
        exec(compile(source, path, "exec", dont_inherit=True), vars(module))
    return module


@contextlib.contextmanager
def importable(folder: str) -> Iterator[None]:
    """Let modules be imported from a folder, without changing which module any name finds."""
    is_added = folder not in sys.path
    if is_added:
        sys.path.append(folder)
    try:
        yield
    finally:
        if is_added:
            sys.path.remove(folder)
