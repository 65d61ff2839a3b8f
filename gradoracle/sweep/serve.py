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


def main() -> None:
    """Serve until the parent closes the pipe."""
    replies = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # What a framework prints goes to the log.
    faulthandler.enable(all_threads=False)
    messages = _listen()
    _use_compile_cache()  # JAX reads its settings when it is imported, which is next.

    from gradoracle._frameworks import adapter as find_adapter
    from gradoracle.ops import catalogue
    from gradoracle.oracle.devices import choose_device
    from gradoracle.sweep.execute import execute, explain
    from gradoracle.sweep.plan import Settings, Task

    def reply(**message: Any) -> None:
        print(json.dumps(message), file=replies, flush=True)

    settings = Settings(**messages.get())
    try:
        adapter = find_adapter(settings.framework, python=settings.python, device=settings.device)
        choose_device(settings.device)
        if not adapter.operators:
            raise ValueError(f"{adapter.name} has no operators of its own to check")
    except Exception as error:
        plain = isinstance(error, ValueError | ImportError | OSError)
        return reply(refused=str(error) if plain else explain(error))
    # Load what the first task needs now, so that its time limit is not spent on imports.
    catalogue()
    for name in ("gradoracle.oracle.answer", "scipy.stats"):
        import_module(name)
    module = None if settings.python else sys.modules.get(adapter.name)
    reply(version=str(getattr(module, "__version__", "")) or None)
    while True:
        results = execute(settings, adapter, Task(*messages.get()))
        reply(results=[vars(result) for result in results])
