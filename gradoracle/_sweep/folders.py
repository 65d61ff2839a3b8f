"""The folders in which sweeps keep work for the next one."""

import contextlib
import os
from pathlib import Path

LIMIT = 2**29
"""The bytes that a folder keeps."""


def folder(name: str) -> Path | None:
    """One of the cache's folders, trimmed. None if it cannot be made: a sweep is then slower."""
    try:
        path = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "gradoracle", name)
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


def use_compile_cache() -> None:
    """Keep what JAX compiles, unless the user has a cache of their own. JAX must not be loaded."""
    if "JAX_COMPILATION_CACHE_DIR" not in os.environ and (path := folder("jax")):
        os.environ["JAX_COMPILATION_CACHE_DIR"] = str(path)
        os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0")
