"""The script of a worker process: it calls the functions that its parent names.

A request is `("module:function", *arguments)`. The reply is `(True, result)`, or `(False,
description)` after an exception. Both travel on a socket, so nothing printed can mix with them.
The script's arguments are that socket's descriptor and then, optionally, a `sys.path` to use.
"""

import contextlib
import importlib.util
import os
import socket
import sys
import traceback
from functools import lru_cache
from typing import Any

OLDEST_PYTHON = (3, 9)


def _import_alone(name: str, path: str) -> None:
    """Import a package from its file. Adding its folder to `sys.path` could bring another NumPy."""
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec and spec.loader
    sys.modules[name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(sys.modules[name])


@lru_cache(maxsize=1)
def _adapter(target: str, parents_file: str, device: Any) -> Any:
    """Make an adapter once. If its package is not installed here, use the parent's copy."""
    from gradoracle.adapters.base import make_adapter

    package = target.partition(":")[0].partition(".")[0]
    if parents_file and package not in sys.modules and not importlib.util.find_spec(package):
        _import_alone(package, parents_file)
    return make_adapter(target, device)


def attributes(*which: Any) -> Any:
    """The attributes that `Remote` copies from the real adapter. `which` selects that adapter."""
    adapter, names = _adapter(*which), ("name", "device", "dtypes", "conjugate", "strided")
    return {
        **{name: getattr(adapter, name) for name in names},
        "operators": dict.fromkeys(adapter.operators),
        "compositions": list(adapter.compositions),
        "usages": list(adapter.served),
    }


def call(which: Any, directory: str, method: str, *arguments: Any) -> Any:
    """Call an adapter's method in the parent's directory. The first argument, if any, is a job."""
    from gradoracle.adapters._load import load_candidate

    adapter = _adapter(*which)
    os.chdir(directory)
    jobs = [job._replace(function=load_candidate(job.function)) for job in arguments[:1]]
    return list(getattr(adapter, method)(*jobs, *arguments[1:]))


def _describe(error: BaseException) -> Any:
    from gradoracle.adapters._refusals import stage_of

    return {
        "stage": stage_of(error),
        "types": [f"{cls.__module__}.{cls.__name__}" for cls in type(error).__mro__],
        "message": str(error),
        "module": error.name if isinstance(error, ImportError) else None,
        "traceback": traceback.format_exc(),
    }


def _serve(descriptor: int) -> None:
    """Answer requests until the parent closes the socket."""
    from gradoracle._remote import wire
    from gradoracle.adapters._load import load_object

    connection = socket.socket(fileno=descriptor)
    connection.set_inheritable(False)
    connection.setblocking(True)
    if os.name == "posix":
        # A copy of the socket in a forked child would hide this process's death from the parent.
        nowhere = os.open(os.devnull, os.O_RDWR)
        os.register_at_fork(after_in_child=lambda: os.dup2(nowhere, descriptor, inheritable=False))
    stream: Any = connection.makefile("rwb")
    with contextlib.suppress(EOFError, ConnectionError):
        while True:
            function, *arguments = wire.read(stream)
            try:
                reply = wire.encode((True, load_object(function)(*arguments)))
            except Exception as error:
                reply = wire.encode((False, _describe(error)))
            wire.write(stream, reply)


def main() -> None:
    if sys.version_info < OLDEST_PYTHON:
        sys.exit("it must be Python {}.{} or later".format(*OLDEST_PYTHON))
    here = os.path.dirname(os.path.realpath(__file__))
    # The working directory comes last: it offers candidates, and shadows no installed package.
    sys.path[:] = sys.argv[2:] or [*(p for p in sys.path if os.path.realpath(p) != here), ""]
    if not importlib.util.find_spec("numpy"):
        sys.exit("NumPy is not installed there")
    _import_alone("gradoracle", os.path.join(os.path.dirname(here), "__init__.py"))
    _serve(int(sys.argv[1]))


if __name__ == "__main__":
    main()
