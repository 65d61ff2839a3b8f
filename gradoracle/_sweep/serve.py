"""What every kind of worker process does: load the framework, and describe exceptions."""

import faulthandler
import sys
import traceback
from collections.abc import Callable
from functools import lru_cache
from typing import Any

from gradoracle._candidate import frameworks
from gradoracle._sweep.tasks import Settings
from gradoracle.adapters.base import Adapter

_MESSAGE_LINES = 8
_LINE_LENGTH = 300
_ORACLE = tuple(f"gradoracle._{name}" for name in ("oracle", "derivatives", "rounding", "graph"))


@lru_cache(maxsize=1)
def adapter_of(settings: Settings) -> Adapter:
    """The sweep's adapter, which is made once in each process."""
    return frameworks.adapter(settings.framework, python=settings.python, device=settings.device)


def greeting(settings: Settings, load: Callable[[Settings], object] = adapter_of) -> dict[str, Any]:
    """Load the framework. The reply has its "version", or why it is "refused"."""
    faulthandler.enable(all_threads=False)  # A thread's id would make a crash's note vary.
    try:
        load(settings)
    except Exception as error:
        plain = isinstance(error, ValueError | ImportError | OSError)
        return {"refused": str(error) if plain else explain(error)}
    module = None if settings.python else sys.modules.get(adapter_of(settings).name)
    return {"version": str(getattr(module, "__version__", "")) or None}


def explain(error: Exception) -> str:
    """A note for an exception: the start of its message, and its innermost frames."""
    lines = f"{type(error).__name__}: {error}".strip().splitlines()[:_MESSAGE_LINES]
    lines = [line if len(line) < _LINE_LENGTH else f"{line[:_LINE_LENGTH]}..." for line in lines]
    frames = traceback.walk_tb(error.__traceback__)
    if any(f.f_globals.get("__name__", "").startswith(_ORACLE) for f, _ in frames):
        lines[0] = f"the oracle failed, not the framework: {lines[0]}"
    return "\n".join([*lines, "".join(traceback.format_tb(error.__traceback__, -3)).rstrip()])
