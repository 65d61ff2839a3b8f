"""A worker process. It reads its settings and then tasks, and answers each, in lines of JSON."""

import contextlib
import ctypes
import faulthandler
import json
import os
import queue
import signal
import sys
import threading
import traceback
from importlib import import_module
from pathlib import Path
from typing import Any

_CACHE_BYTES = 2**29
_PR_SET_PDEATHSIG = 1


def _use_compile_cache() -> None:
    """Keep what JAX compiles for the next sweep, unless the user has a cache of their own."""
    if "JAX_COMPILATION_CACHE_DIR" in os.environ:
        return
    # Without a home or room in it, a sweep is only slower.
    with contextlib.suppress(OSError, RuntimeError):
        folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "gradoracle/jax")
        folder.mkdir(parents=True, exist_ok=True)
        os.environ["JAX_COMPILATION_CACHE_DIR"] = str(folder)
        os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0")
        trim(folder, _CACHE_BYTES)


def trim(folder: Path, limit: int) -> None:
    """Delete the oldest files of a folder until the rest take at most `limit` bytes."""
    files = [(path.stat(), path) for path in folder.iterdir()]
    for stat, path in sorted(files, key=lambda file: -file[0].st_mtime):
        if (limit := limit - stat.st_size) < 0:
            path.unlink(missing_ok=True)


def _listen() -> "queue.SimpleQueue[Any]":
    """The parent's messages. When it is gone, so is this process, whatever it is doing."""
    messages: queue.SimpleQueue[Any] = queue.SimpleQueue()
    source = os.fdopen(os.dup(0), "rb")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    if sys.platform == "linux":  # The thread below cannot run while a hung kernel holds the GIL.
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)

    def read() -> None:
        try:
            for line in source:
                messages.put(json.loads(line))
        finally:
            os._exit(0)

    threading.Thread(target=read, daemon=True).start()
    return messages


def _explain(error: BaseException) -> str:
    """The exception, then the innermost frames."""
    frames = traceback.format_tb(error.__traceback__)[-3:]
    return "".join([*traceback.format_exception_only(error), *frames]).rstrip()


def main() -> None:
    """Serve until the parent closes the pipe."""
    replies = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # What a framework prints goes to the log.
    faulthandler.enable(all_threads=False)
    messages = _listen()
    _use_compile_cache()

    def reply(**message: Any) -> None:
        print(json.dumps(message), file=replies, flush=True)

    try:
        import gradoracle
        from gradoracle.ops import catalogue
        from gradoracle.oracle.devices import choose_device
        from gradoracle.sweep.execute import execute
        from gradoracle.sweep.plan import Settings, Task

        settings = Settings(**messages.get())
        adapter = gradoracle.adapter(
            settings.framework, python=settings.python, device=settings.device
        )
        choose_device(settings.device)
        if not adapter.operators:
            raise ValueError(f"{adapter.name} has no operators of its own to check")
        # Load what the first task needs now, so that its time limit is not spent on imports.
        for module_name in ("gradoracle.oracle.answer", "scipy.stats"):
            import_module(module_name)

        catalogue()
    except Exception as error:
        plain = isinstance(error, ValueError | ImportError | OSError)
        return reply(refused=str(error) if plain else _explain(error))
    module = None if settings.python else sys.modules.get(adapter.name)
    reply(version=str(getattr(module, "__version__", "")) or None)
    while True:
        task = Task(*messages.get())
        try:
            reply(results=[vars(result) for result in execute(settings, adapter, task)])
        except Exception as error:
            reply(raised=_explain(error))
