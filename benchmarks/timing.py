"""Time calls side by side or in fresh processes, and print the ratios as rows of a table."""

import json
import platform
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from importlib.metadata import version
from typing import Any, NamedTuple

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


def fresh(probe: Callable[..., Any], *arguments: Any) -> Any:
    """Call a function of the running benchmark in a process of its own."""
    module = sys.modules["__main__"].__spec__.name
    code = f"import json, {module} as m; print(json.dumps(m.{probe.__name__}(*{arguments!r})))"
    done = subprocess.run([sys.executable, "-c", code], stdout=subprocess.PIPE, check=True)
    return json.loads(done.stdout.splitlines()[-1])


def print_heading() -> None:
    packages = ", ".join(f"{name} {version(name)}" for name in ("jax", "torch", "numpy"))
    print(f"{hardware()}; Python {platform.python_version()}, {packages}.\n")
    print("| Work | gradoracle | Against | Ratio | Target | Met |\n|---|---|---|---|---|---|")
