"""Time calls side by side or in fresh processes, and print the ratios as rows of a table."""

import json
import os
import platform
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from importlib.metadata import version
from typing import Any, NamedTuple
from unittest.mock import patch

from gradoracle._bench.output import duration, hardware


class Line(NamedTuple):
    """Our figure beside another, and the ratio that it should reach."""

    work: str
    ours: float
    against: str
    theirs: float
    target: float | None
    """None for a line that only explains another."""
    faster: bool = False
    """Whether the target is a least theirs / ours, rather than a largest ours / theirs."""
    unit: Callable[[float], str] = duration

    def __str__(self) -> str:
        ratio = self.theirs / self.ours if self.faster else self.ours / self.theirs
        shown = f"{ratio:,.0f}" if ratio >= 100 else f"{ratio:.3g}"
        cells = [self.work, self.unit(self.ours), f"{self.against}: {self.unit(self.theirs)}"]
        cells.append(f"{shown}× as fast" if self.faster else f"{shown}×")
        if self.target is None:
            cells += ["", ""]
        elif self.faster:
            cells += [f"at least {self.target:,}× as fast", "yes" if ratio >= self.target else "no"]
        else:
            cells += [f"at most {self.target}×", "yes" if ratio <= self.target else "no"]
        return f"| {' | '.join(cells)} |"


def mebibytes(count: float) -> str:
    return f"{count / 2**20:,.0f} MiB"


def once(call: Callable[[], Any]) -> float:
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


def side_by_side(*calls: Callable[[], Any], repeats: int) -> list[float]:
    """Warm medians. The calls take turns, so that a busy moment falls on all of them."""
    rounds = [[once(call) for call in calls] for _ in range(repeats + 1)]
    return [statistics.median(times) for times in zip(*rounds[1:])]


@contextmanager
def empty_cache() -> Iterator[None]:
    """Keep compiled programs in a new folder, so that a first call finds none on disk."""
    with tempfile.TemporaryDirectory() as folder, patch.dict(os.environ, XDG_CACHE_HOME=folder):
        os.environ.pop("JAX_COMPILATION_CACHE_DIR", None)
        yield


def fresh(
    probe: Callable[..., Any],
    *arguments: Any,
    keep_cache: bool = False,
    timeout: float | None = None,
) -> Any:
    """Call a benchmark's function in a process of its own, by default with an empty cache."""
    module = sys.modules[probe.__module__].__spec__.name
    code = f"import json, {module} as m; print(json.dumps(m.{probe.__name__}(*{arguments!r})))"
    with nullcontext() if keep_cache else empty_cache():
        printed = subprocess.check_output([sys.executable, "-c", code], timeout=timeout)
    return json.loads(printed.splitlines()[-1])


def print_heading() -> None:
    packages = ", ".join(f"{name} {version(name)}" for name in ("jax", "torch", "numpy"))
    print(f"{hardware()}; Python {platform.python_version()}, {packages}.\n")
    print("| Work | gradoracle | Against | Ratio | Target | Met |\n|---|---|---|---|---|---|")
