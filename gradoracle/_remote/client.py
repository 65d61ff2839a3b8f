"""The adapter that stands in for one in another interpreter."""

import builtins
import os
import shutil
import sys
import threading
from importlib.util import find_spec
from typing import Any

from gradoracle._remote import wire
from gradoracle._remote.process import Process
from gradoracle.adapters._load import adapter_source
from gradoracle.adapters.base import Adapter, Data, Job, Unsupported

_UNSUPPORTED = f"{Unsupported.__module__}.{Unsupported.__name__}"


class Remote(Adapter):
    """Passes each job to a worker, which lives as long as this object and is replaced if it fails.

    `target` is the adapter's class, as "module:Class", and `key` the name that finds it.
    """

    python: str

    def __init__(self, key: str, target: str, python: Any, device: str | None) -> None:
        self.python = _find_interpreter(python)
        self._arguments = (key, target, self.python, device)
        self._locks: dict[int, threading.Lock] = {}
        self._start()

    def __repr__(self) -> str:
        key, _, python, device = self._arguments
        return adapter_source(key, python, device)

    def __reduce__(self) -> tuple[Any, ...]:
        return Remote, self._arguments

    def data(self, array: Any) -> Data:
        raise TypeError(
            f"{self.name} runs in another interpreter, so its inputs must be NumPy arrays, "
            f"not {type(array).__name__}"
        )

    def evaluate(self, job: Job) -> list[Data | None]:
        functions = job.function if isinstance(job.function, tuple) else [job.function]
        if any(map(callable, functions)):
            raise TypeError(
                f"a Python function cannot pass to {self.python}; put the candidate in a file, "
                "and name it as candidate='file.py:function' or 'module:function'"
            )
        return self._request("evaluate", tuple(job), os.getcwd())

    def notes(self) -> list[str]:
        return self._request("notes")

    def _start(self) -> None:
        _, target, python, device = self._arguments
        spec = find_spec(target.partition(":")[0].partition(".")[0])
        request = wire.encode(("start", target, spec and spec.origin, device))
        try:
            process = Process(python)
        except OSError as error:
            raise ValueError(f"cannot run {python}: {error.strerror}") from None
        succeeded, reply = process.exchange(request)
        if not succeeded:
            process.stop()
            raise _exception(reply, python)
        process.output()  # What a framework says as it loads is of no interest once it has loaded.
        facts, operators = reply
        vars(self).update(facts, operators=dict.fromkeys(operators))
        self._process = process

    def _request(self, *message: Any) -> Any:
        request = wire.encode(message)
        # A lock for each process, since a fork may copy one that another thread holds.
        with self._locks.setdefault(os.getpid(), threading.Lock()):
            if not self._process.running:
                self._process.stop()
                self._start()
            succeeded, reply = self._process.exchange(request)
            if printed := self._process.output():
                print(printed, end="", file=sys.stderr)
            if succeeded:
                return reply
            if _UNSUPPORTED not in reply["types"]:
                # After one error, MXNet's oneDNN stream or a CUDA context fails all that follows.
                self._process.stop()
        raise _exception(reply, self.python)


def _find_interpreter(python: Any) -> str:
    if not isinstance(python, str | os.PathLike):
        raise TypeError(f"python must be the path of an interpreter, not {python!r}")
    path = os.path.expanduser(python)
    if found := shutil.which(path):
        return os.path.abspath(found)  # Following links would leave a virtual environment.
    if os.path.isdir(path):
        reason = f"is a directory; name the program, such as {os.path.join(path, 'bin', 'python')}"
    else:
        reason = "is not executable" if os.path.exists(path) else "does not exist"
    raise ValueError(f"the interpreter {path!r} {reason}")


def _exception(described: dict[str, Any], python: str) -> Exception:
    """The worker's exception as its nearest built-in class, with its traceback in a note."""
    own, message = described["types"][0], described["message"]
    if _UNSUPPORTED in described["types"]:
        return Unsupported(message)
    if own not in _BUILT_IN:
        message = f"{own.rpartition('.')[2]}: {message}"
    error = next((_BUILT_IN[n] for n in described["types"] if n in _BUILT_IN), RuntimeError)(
        message
    )
    if isinstance(error, ImportError):
        error.name = described["module"]
    error.add_note(f"In {python}:\n{described['traceback'].rstrip()}")
    return error


# Those that take a message alone, and mean the same in any process.
_BUILT_IN = {
    f"builtins.{name}": cls
    for name, cls in vars(builtins).items()
    if isinstance(cls, type)
    and issubclass(cls, Exception)
    and name.endswith("Error")
    and not issubclass(cls, UnicodeError | KeyError)
}
