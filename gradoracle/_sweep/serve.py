"""A worker process. It reads its settings and then tasks, and answers each, in lines of JSON."""

import ctypes
import faulthandler
import json
import os
import queue
import signal
import sys
import threading
from importlib import import_module
from typing import Any

from gradoracle._sweep import folders

_PR_SET_PDEATHSIG = 1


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
    given = messages.get()
    if given["cache"]:
        folders.use_compile_cache()  # JAX reads its settings when it is imported, which is next.

    from gradoracle._candidate.frameworks import adapter as find_adapter
    from gradoracle._catalogue import catalogue
    from gradoracle._oracle.devices import choose_device
    from gradoracle._sweep.execute import execute, explain
    from gradoracle._sweep.plan import Settings, Task
    from gradoracle._sweep.store import Store

    def reply(**message: Any) -> None:
        print(json.dumps(message), file=replies, flush=True)

    settings = Settings(**given)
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
    import_module("scipy.stats")
    store = Store(folders.folder("answers") if settings.cache else None)
    module = None if settings.python else sys.modules.get(adapter.name)
    reply(version=str(getattr(module, "__version__", "")) or None)
    while True:
        results = execute(settings, adapter, store, Task(*messages.get()))
        reply(results=[vars(result) for result in results])
