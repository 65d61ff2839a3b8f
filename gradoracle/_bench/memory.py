"""This process's peak resident memory."""

import re
import sys
from contextlib import suppress
from pathlib import Path


def peak() -> int:
    """The most bytes that have been resident. 0 where the system does not tell."""
    with suppress(OSError):
        # On Linux, getrusage starts from the peak of the process that started this one.
        if found := re.search(r"VmHWM:\s*(\d+) kB", Path("/proc/self/status").read_text()):
            return int(found[1]) * 1024
    if sys.platform == "win32":
        return 0
    import resource

    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit


def restart_peak() -> int:
    """Reset the recorded peak to the current usage, where the system allows it, and return it."""
    with suppress(OSError):
        Path("/proc/self/clear_refs").write_text("5")
    return peak()
