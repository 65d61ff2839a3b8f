"""The folders in which sweeps keep work for the next one."""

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


def compile_cache_settings() -> dict[str, str]:
    """Environment variables that make JAX keep what it compiles, unless the user has a cache."""
    if "JAX_COMPILATION_CACHE_DIR" in os.environ or not (path := folder("jax")):
        return {}
    least_seconds = "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"
    return {"JAX_COMPILATION_CACHE_DIR": str(path), least_seconds: "0"}
