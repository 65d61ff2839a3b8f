"""A worker's process: start it, exchange messages with it, and see that it ends."""

import contextlib
import fcntl
import os
import signal
import socket
import subprocess
import tempfile
import weakref
from pathlib import Path
from typing import Any

from gradoracle._remote import wire

_SCRIPT = Path(__file__).with_name("worker.py")
# A hung worker cannot notice that we are gone, so a shell in its process group does: the shell's
# input is a pipe that only we hold, and the system closes it however we end.
_GUARD = ("/bin/sh", "-c", "trap '' HUP INT TERM; read line; kill -s KILL 0")
_OUTPUT_BYTES = 2**16
_LAST_LINES = 20
_EXIT_SECONDS = 10


class WorkerDied(RuntimeError):
    """The other interpreter ended, or stopped making sense, in the middle of a request."""


class Process:
    """One run of the worker script. After any failure to get a reply, it is stopped for good."""

    def __init__(self, python: str) -> None:
        self.python = python
        with contextlib.ExitStack() as stack:
            self._output = stack.enter_context(tempfile.TemporaryFile(buffering=0))
            fcntl.fcntl(self._output, fcntl.F_SETFL, os.O_APPEND)  # So that we can empty it.
            self._socket, theirs = map(stack.enter_context, socket.socketpair())
            self._socket.setblocking(True)
            self._stream: Any = self._socket.makefile("rwb")
            stack.callback(_close, self._stream)
            quiet: Any = {"stdout": self._output, "stderr": self._output}
            self._guard = subprocess.Popen(_GUARD, stdin=subprocess.PIPE, process_group=0, **quiet)
            stack.callback(self._guard.communicate)
            self._worker = subprocess.Popen(
                [python, "-u", "-X", "faulthandler", _SCRIPT, str(theirs.fileno())],
                stdin=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                process_group=self._guard.pid,
                **quiet,
            )
            theirs.close()
            stack.callback(_kill, self._worker, self._guard.pid)
            self.stop = weakref.finalize(self, stack.pop_all().close)
        _STARTED.add(self)

    @property
    def running(self) -> bool:
        """Whether it can take a request."""
        return self.stop.alive and self._worker.poll() is None

    def exchange(self, request: list[bytes]) -> Any:
        """Send an encoded request, and wait for the reply."""
        try:
            try:
                wire.write(self._stream, request)
                return wire.read(self._stream)
            except (EOFError, ConnectionError):
                raise WorkerDied(self._obituary(self._fate())) from None
            except wire.WireError as error:
                raise WorkerDied(self._obituary(f"sent no valid reply ({error})")) from None
        except BaseException:  # After Ctrl-C too, or a late reply would answer the next request.
            self.stop()
            raise

    def output(self) -> str:
        """The end of what the worker has printed since the last call of this."""
        size = os.fstat(self._output.fileno()).st_size
        if not size:
            return ""
        text = os.pread(self._output.fileno(), _OUTPUT_BYTES, max(0, size - _OUTPUT_BYTES))
        self._output.truncate(0)
        return text.decode(errors="replace")

    def _fate(self) -> str:
        try:
            status = self._worker.wait(_EXIT_SECONDS)
        except subprocess.TimeoutExpired:
            return "closed its connection"
        if status >= 0:
            return f"exited with status {status}"
        return f"was killed by signal {-status} ({signal.strsignal(-status)})"

    def _obituary(self, fate: str) -> str:
        lines = self.output().strip().splitlines()[-_LAST_LINES:]
        last = "\n".join(line[:200] for line in lines)
        separator = "; it last printed:\n" if len(lines) > 1 else ": " * len(lines)
        return f"the worker in {self.python} {fate}{separator}{last}"

    def _disown(self) -> None:
        """In a forked child: leave the worker to the parent, and keep none of its pipes open."""
        if self.stop.detach():
            assert self._guard.stdin
            self._guard.stdin.close()
            self._guard.returncode = self._worker.returncode = 0  # Not ours to wait for.
            with open(os.devnull, "r+b") as nowhere:
                os.dup2(nowhere.fileno(), self._socket.fileno(), inheritable=False)


def _kill(worker: subprocess.Popen[bytes], group: int) -> None:
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(group, signal.SIGKILL)
    worker.kill()
    worker.wait()


def _close(stream: Any) -> None:
    with contextlib.suppress(OSError):  # Closing flushes, and the other side may be gone.
        stream.close()


def _disown_all() -> None:
    for process in _STARTED:
        process._disown()


_STARTED: weakref.WeakSet[Process] = weakref.WeakSet()
os.register_at_fork(after_in_child=_disown_all)
