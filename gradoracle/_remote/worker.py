"""The script that another interpreter runs: it makes one adapter and answers requests for it.

Its argument is the descriptor of a socket, so that nothing printed can mix with the answers.
"""

import contextlib
import importlib
import importlib.util
import os
import socket
import sys
import traceback
from typing import Any

OLDEST_PYTHON = (3, 9)


def mount(name: str, path: str) -> None:
    """Import one package from its file, and leave its neighbours, such as another NumPy, unseen."""
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec and spec.loader
    sys.modules[name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(sys.modules[name])


class Server:
    """Each method answers the request of the same name."""

    def start(self, target: str, home: str, device: Any) -> Any:
        from gradoracle.adapters.base import make_adapter

        package = target.partition(":")[0].partition(".")[0]
        if home and package not in sys.modules and not importlib.util.find_spec(package):
            mount(package, home)
        self.adapter = make_adapter(target, device)
        facts = ("name", "device", "dtypes", "conjugate", "strided")
        return {key: getattr(self.adapter, key) for key in facts}, list(self.adapter.operators)

    def evaluate(self, fields: Any, directory: str) -> Any:
        from gradoracle.adapters._load import load_candidate
        from gradoracle.adapters.base import Job

        os.chdir(directory)
        job = Job(*fields)
        return list(self.adapter.evaluate(job._replace(function=load_candidate(job.function))))

    def notes(self) -> Any:
        return self.adapter.notes()


def describe(error: BaseException) -> Any:
    """An exception as plain data."""
    return {
        "types": [f"{cls.__module__}.{cls.__name__}" for cls in type(error).__mro__],
        "message": str(error),
        "module": error.name if isinstance(error, ImportError) else None,
        "traceback": traceback.format_exc(),
    }


def serve(descriptor: int) -> None:
    """Answer requests until the other side closes."""
    from gradoracle._remote import wire

    os.set_inheritable(descriptor, False)
    # A copy of the socket in a forked child would hide this process's death from the other side.
    nowhere = os.open(os.devnull, os.O_RDWR)
    os.register_at_fork(after_in_child=lambda: os.dup2(nowhere, descriptor, inheritable=False))
    connection, server = socket.socket(fileno=descriptor), Server()
    connection.setblocking(True)
    stream: Any = connection.makefile("rwb")
    with contextlib.suppress(EOFError, ConnectionError):
        while True:
            method, *arguments = wire.read(stream)
            try:
                reply = wire.encode((True, getattr(server, method)(*arguments)))
            except Exception as error:
                reply = wire.encode((False, describe(error)))
            wire.write(stream, reply)


def main() -> None:
    if sys.version_info < OLDEST_PYTHON:
        sys.exit("it must be Python {}.{} or later".format(*OLDEST_PYTHON))
    here = os.path.dirname(os.path.realpath(__file__))
    # The working directory comes last: it offers candidates, and shadows no installed package.
    sys.path[:] = [*(entry for entry in sys.path if os.path.realpath(entry) != here), ""]
    if not importlib.util.find_spec("numpy"):
        sys.exit("NumPy is not installed there")
    mount("gradoracle", os.path.join(os.path.dirname(here), "__init__.py"))
    serve(int(sys.argv[1]))


if __name__ == "__main__":
    main()
