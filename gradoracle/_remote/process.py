"""One worker process: start it, exchange messages with it, and make sure that it ends."""

import contextlib
import os
import signal
import socket
import subprocess
import sys
import tempfile
import weakref
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from gradoracle._remote import wire

_SCRIPT = Path(__file__).with_name("worker.py")
# A hung worker cannot notice that its parent is gone, so a shell in its process group kills it. The
# shell waits on a pipe that only the parent holds, which the system closes however the parent ends.
_GUARD = ("/bin/sh", "-c", "trap '' HUP INT TERM; read line; kill -s KILL 0")
_OUTPUT_BYTES = 2**16
_LAST_LINES = 20
_EXIT_SECONDS = 10
_LONGEST_TIMEOUT = 2e6  # A socket's timeout must fit 31 bits of milliseconds.


class WorkerDied(RuntimeError):
    """A worker process ended, or sent something that is no reply, in the middle of a request."""

    status: int | None = None
    """The exit status, or minus the number of the signal. None if the process had not ended."""
    printed: str = ""


class Process:
    """One run of the worker script. After any failure to get a reply, it is closed for good.

    Without `python`, it runs this interpreter with this `sys.path`.
    """

    def __init__(self, python: str | None, environment: Mapping[str, str] | None) -> None:
        self.python = python or sys.executable
        with contextlib.ExitStack() as stack:
            self._output = stack.enter_context(tempfile.TemporaryFile(buffering=0))
            self._socket, theirs = map(stack.enter_context, socket.socketpair())
            self._stream: Any = self._socket.makefile("rwb")
            stack.callback(_close, self._stream)
            options: Any = {"stdout": self._output, "stderr": self._output}
            guard = None
            if sys.platform == "win32":
                theirs.set_inheritable(True)
                handles = {"handle_list": [theirs.fileno()]}
                options["startupinfo"] = subprocess.STARTUPINFO(lpAttributeList=handles)
            else:
                # In a group of its own, the worker gets no Ctrl-C: the parent decides what to do.
                guard = subprocess.Popen(_GUARD, stdin=subprocess.PIPE, process_group=0, **options)
                stack.callback(guard.communicate)
                options |= {"pass_fds": [theirs.fileno()], "process_group": guard.pid}
            command = [self.python, "-u", "-X", "faulthandler", str(_SCRIPT), str(theirs.fileno())]
            command += [] if python else sys.path
            worker = subprocess.Popen(command, stdin=subprocess.DEVNULL, env=environment, **options)
            theirs.close()
            stack.callback(_kill, worker, guard)
            self._worker, self._guard = worker, guard
            self.close = weakref.finalize(self, stack.pop_all().close)
        _STARTED.add(self)

    @property
    def running(self) -> bool:
        """Whether it can take a request."""
        return self.close.alive and self._worker.poll() is None

    def exchange(self, request: list[bytes], timeout: float | None) -> Any:
        """Send an encoded request and wait for the reply. Raises `WorkerDied` or `TimeoutError`."""
        try:
            try:
                self._socket.settimeout(timeout and min(timeout, _LONGEST_TIMEOUT))
                wire.write(self._stream, request)
                return wire.read(self._stream)
            except (EOFError, ConnectionError):
                with contextlib.suppress(subprocess.TimeoutExpired):
                    self._worker.wait(_EXIT_SECONDS)
                raise self._died(_describe_exit(self._worker.returncode)) from None
            except wire.WireError as error:
                raise self._died(f"sent no valid reply ({error})") from None
        except BaseException:  # After Ctrl-C too, or a late reply would answer the next request.
            self.close()
            raise

    def output(self) -> str:
        """Take what the worker has printed since the last call. Only its end is kept."""
        self._output.seek(max(0, self._output.tell() - _OUTPUT_BYTES))
        text = self._output.read()
        self._output.truncate(self._output.seek(0))  # The worker shares this file's position.
        return text.decode(errors="replace")

    def kill(self) -> None:
        """End the process and its children. Unlike `close`, this is safe during an `exchange`."""
        _kill(self._worker, self._guard)

    def _died(self, how: str) -> WorkerDied:
        lines = (printed := self.output()).strip().splitlines()[-_LAST_LINES:]
        last = "\n".join(line[:200] for line in lines)
        ending = f"; it last printed:\n{last}" if len(lines) > 1 else last and f": {last}"
        error = WorkerDied(f"the worker in {self.python} {how}{ending}")
        error.status, error.printed = self._worker.returncode, printed
        return error


def _describe_exit(status: int | None) -> str:
    if status is None:
        return "closed its connection"
    if status >= 0:
        return f"exited with status {status}"
    return f"was killed by signal {-status} ({signal.strsignal(-status)})"


def _kill(worker: subprocess.Popen[bytes], guard: subprocess.Popen[bytes] | None) -> None:
    if guard and guard.returncode is None:  # Once it has been waited for, its id may be reused.
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(guard.pid, signal.SIGKILL)
    worker.kill()
    worker.wait()


def _close(stream: Any) -> None:
    with contextlib.suppress(OSError):  # Closing flushes, and the other side may be gone.
        stream.close()


def _leave_workers_to_parent() -> None:
    """In a forked child, close the copies of the parent's pipes, which would keep workers alive."""
    for process in _STARTED:
        if process.close.detach() and process._guard and process._guard.stdin:
            process._guard.stdin.close()
            process._guard.returncode = process._worker.returncode = 0  # Not ours to wait for.
            with open(os.devnull, "r+b") as nowhere:
                os.dup2(nowhere.fileno(), process._socket.fileno(), inheritable=False)


_STARTED: weakref.WeakSet[Process] = weakref.WeakSet()
if sys.platform != "win32":
    os.register_at_fork(after_in_child=_leave_workers_to_parent)
