"""A process that runs tasks, and is replaced when one of them kills or hangs it."""

import contextlib
import json
import os
import queue
import signal
import subprocess
import sys
import tempfile
import threading
from typing import Any

from gradoracle._core.report import Verdict
from gradoracle._sweep.plan import Finished, Settings, Task
from gradoracle._sweep.results import Result

_START_SECONDS = 300.0
_LOG_LINES = 12
_PROGRAM = (
    "import sys; sys.path[:] = sys.argv[1:]; from gradoracle._sweep.serve import main; main()"
)


class _Lost(Exception):
    """The process died or did not answer."""


class _Process:
    """One process, with its pipes and its log."""

    def __init__(self) -> None:
        self.log = tempfile.TemporaryFile("a+b")  # noqa: SIM115
        self.popen = subprocess.Popen(
            [sys.executable, "-c", _PROGRAM, *sys.path],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self.log,
            # The order of a sum must not depend on the machine's cores or on the other workers.
            env={"OMP_NUM_THREADS": "1", **os.environ},
            start_new_session=True,  # Ctrl-C is for the parent, which decides what to keep.
        )
        self.replies: queue.SimpleQueue[bytes] = queue.SimpleQueue()
        threading.Thread(target=self._read, daemon=True).start()

    def _read(self) -> None:
        assert self.popen.stdout
        with self.popen.stdout as lines:
            for line in lines:
                self.replies.put(line)
        self.replies.put(b"")

    def ask(self, message: Any, seconds: float) -> dict[str, Any]:
        assert self.popen.stdin
        self.log.truncate(0)
        with contextlib.suppress(OSError):  # A dead process shows as the end of its replies.
            self.popen.stdin.write(json.dumps(message).encode() + b"\n")
            self.popen.stdin.flush()
        try:
            line = self.replies.get(timeout=min(seconds, threading.TIMEOUT_MAX))
        except queue.Empty:
            raise _Lost(f"timed out: no answer within {seconds:g} s") from None
        if not line.endswith(b"\n"):
            raise _Lost(self._death())
        return json.loads(line)

    def _death(self) -> str:
        with contextlib.suppress(subprocess.TimeoutExpired):
            self.popen.wait(5)
        status = self.popen.returncode
        names = {-each.value: each.name for each in signal.Signals}
        how = f"died of {names[status]}" if status in names else f"exited with status {status}"
        self.log.seek(max(0, self.log.seek(0, os.SEEK_END) - 2**16))
        printed = self.log.read().decode(errors="replace")
        before, mark, stack = printed.partition("Extension modules:")[0].partition("Fatal Python")
        lines = before.splitlines()[-_LOG_LINES:] + (mark + stack).splitlines()[:_LOG_LINES]
        return "\n".join([f"crashed: the worker {how}", *filter(str.strip, lines)])

    def kill(self) -> None:
        """End the process and whatever it has started."""
        with contextlib.suppress(OSError):
            if sys.platform != "win32":
                os.killpg(self.popen.pid, signal.SIGKILL)
            self.popen.kill()
        self.popen.wait()

    def close(self) -> None:
        self.kill()
        self.log.close()
        with contextlib.suppress(OSError):
            assert self.popen.stdin
            self.popen.stdin.close()


class Worker:
    """Runs tasks for one thread, whose end also ends the process. Any thread may `stop` it."""

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self._process: _Process | None = None
        self._version: str | None = None
        self._stopped = False
        self._lock = threading.Lock()

    def run(self, task: Task) -> Finished:
        """The task's results. A crash, an exception or a hang makes them `error`.

        Raises `ChildProcessError` if no process can be started, or after `stop`.
        """
        process = self._process or self._start()
        try:
            plain = process.ask(task, self.settings.timeout)["results"]
            results = [Result(**{**r, "verdict": Verdict(r["verdict"])}) for r in plain]
        except _Lost as lost:
            self._discard()
            results = task.unjudged(self.settings, Verdict.ERROR, str(lost))
        if self._stopped:
            raise ChildProcessError("the sweep was stopped")
        on_gpu = self.settings.device not in (None, "cpu")
        if on_gpu and any(result.verdict is Verdict.ERROR for result in results):
            self._discard()  # After a fault on a GPU, every later call of the process fails.
        return Finished(task, results, self._version)

    def stop(self) -> None:
        """End the process for good, also in the middle of a task."""
        with self._lock:
            self._stopped = True
            if self._process:
                self._process.kill()

    def close(self) -> None:
        """Stop, and free the pipes. No task may be running."""
        self._stopped = True
        self._discard()

    def _start(self, attempts: int = 2) -> _Process:
        with self._lock:
            if self._stopped:
                raise ChildProcessError("the sweep was stopped")
            process = self._process = _Process()
        try:
            reply = process.ask(vars(self.settings), max(self.settings.timeout, _START_SECONDS))
        except _Lost as lost:
            self._discard()
            if attempts > 1:
                return self._start(attempts - 1)
            raise ChildProcessError(f"cannot load {self.settings.framework}: {lost}") from None
        if "refused" in reply:
            self._discard()
            raise ChildProcessError(reply["refused"])
        self._version = reply["version"]
        return process

    def _discard(self) -> None:
        with self._lock:
            if self._process:
                self._process.close()
            self._process = None
