"""The adapter that `gradoracle.adapter(name, python=...)` returns."""

import os
import shutil
import sys
import threading
from importlib.util import find_spec
from typing import Any

from gradoracle._remote.pool import Worker
from gradoracle.adapters._load import adapter_source
from gradoracle.adapters._training import StepOutcome, Usage
from gradoracle.adapters.base import Adapter, Data, Job, Unsupported

_WORKER = "gradoracle._remote.worker"


class Remote(Adapter):
    """Passes each job to the real adapter, in a worker process that lives as long as this object.

    `target` is the real adapter's class, as "module:Class", and `key` is the framework's name.
    """

    python: str
    usages: frozenset[str] = frozenset()
    """Those that the real adapter serves, once it has started."""

    def __init__(self, key: str, target: str, python: Any, device: str | None) -> None:
        self.python = _find_interpreter(python)
        self._arguments = (key, target, self.python, device)
        spec = find_spec(target.partition(":")[0].partition(".")[0])
        self._which = (target, spec and spec.origin, device)
        self._worker = Worker(self.python)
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
        return self._call("evaluate", self._plain(job))

    def train(self, job: Job, usage: Usage) -> list[StepOutcome]:
        return self._call("train", self._plain(job), usage)

    def notes(self) -> list[str]:
        return self._call("notes")

    def narrowings(self, job: Job) -> list[tuple[str, str]]:
        return self._call("narrowings", self._plain(job))

    def _plain(self, job: Job) -> Job:
        functions = job.function if isinstance(job.function, tuple) else [job.function]
        if any(map(callable, functions)):
            raise TypeError(
                f"a Python function cannot pass to {self.python}; put the candidate in a file, "
                "and name it as candidate='file.py:function' or 'module:function'"
            )
        return job

    def _start(self) -> None:
        try:
            copied = self._worker.call(f"{_WORKER}:attributes", *self._which)
            sets = {name: frozenset(copied[name]) for name in ("compositions", "usages")}
            vars(self).update(copied | sets)
        except Exception as error:
            answered = self._worker.running
            self._worker.close()
            if isinstance(error, OSError) and not answered:
                raise ValueError(f"cannot run {self.python}: {error.strerror}") from None
            raise

    def _call(self, method: str, *arguments: Any) -> Any:
        # A lock for each process, since a fork may copy one that another thread holds.
        with self._locks.setdefault(os.getpid(), threading.Lock()):
            if not self._worker.running:
                self._start()  # A separate call, so that what a framework prints on import is lost.
            self._worker.printed = ""
            try:
                return self._worker.call(
                    f"{_WORKER}:call", self._which, os.getcwd(), method, *arguments
                )
            except Exception as error:
                if not isinstance(error, Unsupported):
                    # After one error, MXNet's oneDNN stream or a CUDA context fails every call.
                    self._worker.close()
                raise
            finally:
                print(self._worker.printed, end="", file=sys.stderr)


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
