"""Workers that replace their process when it fails, and a pool that spreads tasks over them."""

import builtins
import queue
import threading
from collections.abc import Callable, Generator, Mapping, Sequence
from contextlib import closing, suppress
from typing import Any

from gradoracle._remote import wire
from gradoracle._remote.process import Process
from gradoracle.adapters._refusals import set_stage
from gradoracle.adapters.base import Unsupported

_UNSUPPORTED = f"{Unsupported.__module__}.{Unsupported.__name__}"
# The exception classes that take a message alone, and mean the same in any process.
_BUILT_IN = {
    f"builtins.{name}": cls
    for name, cls in vars(builtins).items()
    if name.endswith("Error") and not issubclass(cls, UnicodeError | KeyError)
}


class Worker:
    """Calls functions in a process that is started when needed, and again after a failure.

    One thread at a time may `call`. Any thread may `stop` the worker.
    """

    def __init__(self, python: str | None = None, environment: Mapping[str, str] | None = None):
        self._python, self._environment = python, environment
        self._process: Process | None = None
        self.stopped = False
        self.printed = ""  # The output of the last call that was answered.

    @property
    def running(self) -> bool:
        """Whether the next call will find the process, and any state, of the last one."""
        return bool(self._process and self._process.running)

    def call(self, function: str, *arguments: Any, timeout: float | None = None) -> Any:
        """Call "module:function" in the worker. Arguments and result must be plain data.

        The function's exception is raised here, as its nearest built-in class. A crash raises
        `WorkerDied`, a hang `TimeoutError`, and any call after `stop` `ChildProcessError`.
        """
        request = wire.encode((function, *arguments))
        if not self.running and not self.stopped:
            self.close()
            self._process = Process(self._python, self._environment)
        if self.stopped:  # Checked again, since `stop` may have missed the new process.
            raise ChildProcessError("the worker was stopped")
        assert self._process
        succeeded, reply = self._process.exchange(request, timeout)
        self.printed = self._process.output()
        if not succeeded:
            raise _exception(reply, self._process.python)
        return reply

    def close(self) -> None:
        """End the process. The next call starts another."""
        if self._process:
            self._process.close()

    def stop(self) -> None:
        """End the process for good, even in the middle of a call."""
        self.stopped = True
        if self._process:
            self._process.kill()


def run_batches(
    run: Callable[[Worker, Any], Any], batches: Sequence[Sequence[Any]], workers: Sequence[Worker]
) -> Generator[Any]:
    """Yield `run(worker, task)` for every task, as each finishes. A batch stays on one worker.

    An exception from `run` is raised here. That, or closing the generator, stops the workers.
    """
    waiting: queue.SimpleQueue[Sequence[Any]] = queue.SimpleQueue()
    finished: queue.SimpleQueue[Any] = queue.SimpleQueue()

    def serve(worker: Worker) -> None:
        try:
            with closing(worker), suppress(queue.Empty):
                while True:
                    for task in waiting.get_nowait():
                        finished.put(run(worker, task))
        except Exception as error:
            finished.put(error)

    for batch in batches:
        waiting.put(batch)
    try:
        for worker in workers:
            threading.Thread(target=serve, args=(worker,), daemon=True).start()
        for _ in range(sum(map(len, batches))):
            if isinstance(result := finished.get(), Exception):
                raise result
            yield result
    finally:
        for worker in workers:
            worker.stop()


def _exception(described: dict[str, Any], python: str) -> Exception:
    """Rebuild a worker's exception as its nearest built-in class, with its traceback in a note."""
    types, message = described["types"], described["message"]
    if _UNSUPPORTED in types:
        return Unsupported(message)
    if types[0] not in _BUILT_IN:
        message = f"{types[0].rpartition('.')[2]}: {message}"
    error = next((_BUILT_IN[name] for name in types if name in _BUILT_IN), RuntimeError)(message)
    if isinstance(error, ImportError):
        error.name = described["module"]
    set_stage(error, described["stage"])
    error.add_note(f"In {python}:\n{described['traceback'].rstrip()}")
    return error
