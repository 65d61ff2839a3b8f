"""The folders in the user's cache, in which compiled programs and a sweep's answers are kept."""

import contextlib
import os
from pathlib import Path

LIMIT = 2**29
"""The size in bytes to which each folder is trimmed."""


def folder(name: str) -> Path | None:
    """Make a folder in the user's cache and trim it. None if that fails, which only costs time."""
    import platformdirs  # Not at the top, since `fixtures verify` runs without it.

    try:
        path = platformdirs.user_cache_path("gradoracle", appauthor=False) / name
        path.mkdir(parents=True, exist_ok=True)
        trim(path, LIMIT)
    except (OSError, RuntimeError):
        return None
    return path


def trim(folder: Path, limit: int) -> None:
    """Delete the oldest files of a folder until the rest take at most `limit` bytes."""
    files = []
    for entry in os.scandir(folder):
        with contextlib.suppress(FileNotFoundError):  # Other workers trim too.
            files.append((entry.stat(), entry.path))
    for stat, path in sorted(files, key=lambda file: -file[0].st_mtime):
        if (limit := limit - stat.st_size) < 0:
            with contextlib.suppress(OSError):
                os.unlink(path)
