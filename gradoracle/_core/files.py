"""Write a file so that no reader ever sees part of it.

The bytes go into a hidden draft, which is then renamed. A writer keeps its draft locked, and the
system lifts the lock however the writer ends, so a draft without a lock has been abandoned.
"""

import os
import sys
import uuid
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

_DRAFTS = f".{'[0-9a-f]' * 32}.partial"


def write_atomically(path: Path, data: bytes, *, sync: bool = True) -> None:
    """Replace a file whole, or leave it as it was. With `sync`, that holds after a power cut."""
    draft = path.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        with draft.open("xb") as file:
            with suppress(OSError):  # Where nothing can be locked, nothing is removed either.
                _lock(file, wait=True)
            if not draft.exists():  # `remove_drafts` came between the two steps above.
                return write_atomically(path, data, sync=sync)
            file.write(data)
            file.flush()
            if sync:
                os.fsync(file.fileno())
            if sys.platform == "win32":  # Windows cannot rename an open file.
                file.close()
            draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def remove_drafts(folder: Path) -> None:
    """Delete the drafts that killed writers have left in a folder."""
    for draft in folder.glob(_DRAFTS):
        with suppress(OSError):
            if sys.platform == "win32":  # Windows refuses while a writer has the file open.
                draft.unlink()
                continue
            with draft.open("r+b") as file:
                _lock(file, wait=False)
                draft.unlink()


def _lock(file: BinaryIO, wait: bool) -> None:
    if sys.platform != "win32":
        import fcntl

        fcntl.flock(file, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
