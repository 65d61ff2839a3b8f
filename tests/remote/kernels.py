"""Forward and backward functions for a worker to load, some of which misbehave."""

import ctypes
import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np


def cube(x):
    return x**3


def cube_backward(cotangent, x):
    return 3 * x**2 * cotangent


def doubled_backward(cotangent, x):
    return 6 * x**2 * cotangent


cube_pair = (cube, cube_backward)


def pid(x):
    return np.array(float(os.getpid()))


def noisy(x):
    print("from Python")
    os.write(1, b"GOR1\xff\xff\xff\xff from a descriptor\n")
    os.write(2, b"\x00" * 200_000 + b"after a flood\n")  # More than any pipe holds.
    libc = ctypes.CDLL(None)
    libc.puts(b"from C")
    libc.fflush(None)
    return x + len(sys.stdin.read())


def segfault(x):
    print("about to crash")
    os.kill(os.getpid(), signal.SIGSEGV)


def fork_and_exit(x):
    if not os.fork():
        signal.pause()
    os._exit(3)


def garble(x):
    os.write(int(sys.argv[1]), b"not a message")
    return x


def hang(x, *, record):
    """Start a child, write both ids to a file, and spin in C with the interpreter's lock held."""
    child = subprocess.Popen([sys.executable, "-c", "import signal; signal.pause()"])
    for number in (signal.SIGTERM, signal.SIGHUP, signal.SIGINT):
        signal.signal(number, signal.SIG_IGN)
    Path(f"{record}.new").write_text(f"{os.getpid()} {child.pid}")
    os.rename(f"{record}.new", record)
    re.match("(a*)*b", "a" * 200)


class KernelError(ZeroDivisionError):
    pass


def fail(x):
    raise KernelError("no such lane")


def has_loaded(x, *, modules):
    return np.array([float(name in sys.modules) for name in modules])
