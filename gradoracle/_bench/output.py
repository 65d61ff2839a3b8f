"""Rows as a table, as JSON and as a plot."""

import json
import os
import platform
import re
from collections.abc import Sequence
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path

from rich import box
from rich.table import Table
from rich.text import Text

from gradoracle import __version__
from gradoracle._bench.rows import ORACLE, BenchOptions, Row
from gradoracle._core.report import printable

_PLOT_FORMATS = (".pdf", ".png", ".svg")


def hardware() -> str:
    """The processor, and how many of its cores this process may use."""
    name = platform.processor() or platform.machine()
    with suppress(OSError):
        found = re.search(r"model name\s*: (.+)", Path("/proc/cpuinfo").read_text())
        name = found[1] if found else name
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return f"{name}, {cores} core{'' if cores == 1 else 's'}"


def duration(seconds: float | None) -> str:
    """Format a time with three significant digits."""
    if seconds is None:
        return ""
    if seconds >= 0.9995:
        return f"{seconds:.3g} s" if seconds < 100 else f"{seconds:.0f} s"
    return f"{seconds * 1e3:.3g} ms"


def table(rows: Sequence[Row]) -> Table:
    """The rows of one operator at one size. The caption says what is amiss with a row."""
    notes = [
        printable(f"{row.label}, order {row.order}: {row.note}")
        for row in rows
        if row.note and row.status != "skipped"
    ]
    judged = any(row.verdict for row in rows)
    result = Table(
        title=f"{rows[0].op}, {rows[0].size:,} elements",
        caption=Text("\n".join(notes)) if notes else None,
        box=box.SIMPLE_HEAD,
        pad_edge=False,
        collapse_padding=True,
        title_justify="left",
        caption_justify="left",
    )
    for name in ("order", "framework", "verdict" if judged else "status"):
        result.add_column(name, no_wrap=True)
    for name in ("cold", "compile", "warm", "memory"):
        result.add_column(name, justify="right")
    for row in rows:
        if row.framework == ORACLE and row is not rows[0]:
            result.add_section()
        times = map(duration, (row.cold_seconds, row.compile_seconds, row.warm_seconds))
        peak = "" if row.peak_bytes is None else f"{row.peak_bytes / 2**20:.1f} MiB"
        outcome = row.verdict or ("" if judged and row.status == "ok" else row.status)
        result.add_row(str(row.order), Text(printable(row.label)), outcome, *times, peak)
    return result


def to_json(rows: Sequence[Row], options: BenchOptions) -> str:
    """The rows, with what they were measured on."""
    document = {
        "format": 1,
        "gradoracle": __version__,
        "hardware": hardware(),
        "device": options.device or "cpu",
        "dtype": options.dtype,
        "results": [row._asdict() for row in rows],
    }
    return json.dumps(document, indent=2) + "\n"


def check_plot(path: Path) -> None:
    """Raise now, before anything is timed, if the plot could not be drawn."""
    if path.suffix.lower() not in _PLOT_FORMATS:
        raise ValueError(f"--plot must end in {', '.join(_PLOT_FORMATS)}, unlike {path.name!r}")
    if not find_spec("matplotlib"):
        raise ModuleNotFoundError("--plot needs matplotlib: pip install matplotlib")


def plot(groups: Sequence[Sequence[Row]], path: Path) -> None:
    """Plot cost against order, with one line per framework and panels per operator and size."""
    from matplotlib.figure import Figure

    panels = {
        "warm_seconds": ("warm time (ms)", 1e3),
        "compile_seconds": ("compile time (ms)", 1e3),
        "peak_bytes": ("peak memory (MiB)", 2**-20),
    }
    figure = Figure(figsize=(12, 0.6 + 3 * len(groups)), layout="constrained")
    lines = {}
    for rows, axes in zip(groups, figure.subplots(len(groups), len(panels), squeeze=False)):
        for ax, (field, (label, factor)) in zip(axes, panels.items()):
            for k, name in enumerate(dict.fromkeys(row.label for row in rows)):
                shown = [row for row in rows if row.label == name and getattr(row, field)]
                (lines[name],) = ax.plot(
                    [row.order for row in shown],
                    [getattr(row, field) * factor for row in shown],
                    color=f"C{k - 1}" if k else "black",
                    marker="osD^vP<X>"[k % 9],
                    markersize=4,
                )
            ax.set(xlabel="order", ylabel=label, xticks=range(1, rows[-1].order + 1))
            ax.set_yscale("log" if any(getattr(row, field) for row in rows) else "linear")
            ax.grid(alpha=0.3)
        axes[0].set_title(f"{rows[0].op}, {rows[0].size:,} elements", loc="left")
    figure.legend(lines.values(), lines, loc="outside upper center", ncols=len(lines))
    figure.savefig(path, dpi=120)
