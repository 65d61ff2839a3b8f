"""A sweep in the terminal. Names and messages are printed as text, never as markup."""

import itertools
import textwrap
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from rich import box
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn
from rich.table import Table
from rich.text import Text

from gradoracle._core.report import printable
from gradoracle._render import summary
from gradoracle._sweep.results import Sweep, TaskResult

_STYLES = {
    "pass": "green",
    "unsupported": "dim",
    "inconclusive": "cyan",
    "imprecise": "yellow",
    "wrong": "bold red",
    "error": "bold magenta",
    "known": "blue",
}
_SHORT = {
    "bfloat16": "bf16",
    "complex64": "c64",
    "complex128": "c128",
    "unsupported": "unsup.",
    "inconclusive": "inconc.",
    "imprecise": "imprec.",
}
"""Abbreviations for a narrow terminal."""
_MAX_OPERATORS = 40
"""With more operators than this, those with nothing to report are only counted."""
_MAX_NOTES = 5
_LOG_SECONDS = 60
"""Without a terminal, a line of progress is printed this often, or CI may end the job as stuck."""


@contextmanager
def progress(total: int) -> Iterator[Callable[[str, Sequence[TaskResult]], None]]:
    """Show a progress bar. Call the function that this yields with each step's name and results."""
    console, failures, logged = Console(stderr=True), 0, time.monotonic()
    columns = (
        BarColumn(),
        MofNCompleteColumn(),
        TimeElapsedColumn(),
        TextColumn("{task.description}", markup=False),
    )
    bar = Progress(*columns, console=console, transient=True, disable=not console.is_terminal)
    task = bar.add_task("starting", total=total)

    def advance(name: str, results: Sequence[TaskResult]) -> None:
        nonlocal failures, logged
        failures += sum(result.failed for result in results)
        state = f"{failures:,} failing, at {printable(name)}"
        bar.update(task, advance=1, description=state)
        if bar.disable and time.monotonic() > logged + _LOG_SECONDS:
            logged = time.monotonic()
            console.print(Text(f"{bar.tasks[0].completed:.0f}/{total} {state}"))

    with bar:
        yield advance


def show(sweep: Sweep) -> None:
    """Print the table, each failure with its diagnosis, and the summary."""
    console = Console()
    if not console.is_terminal:
        console.width = 200  # A log file has no width of its own.

    def say(text: str, style: str = "") -> None:
        console.print(Text(printable(text), style), soft_wrap=True)

    table, remarks = _table(sweep, {})
    if console.measure(table, options=console.options.update_width(999)).maximum > console.width:
        table, remarks = _table(sweep, _SHORT)
    if table.row_count:
        console.print(table)
    for remark in remarks:
        say(remark, "dim")
    failures = [r for r in sweep.results if r.failed and r.known is None]
    for group in summary.grouped(failures, lambda r: (r.op, r.order, r.mode)).values():
        shown = summary.clearest(group)
        title = f"{shown.op}, {shown.dtype}, {shown.derivative}"
        say(f"\n{shown.verdict}: {title} (sample {shown.sample})", _STYLES[shown.verdict])
        say(textwrap.indent(_explain(shown, group), "  "))
    say("")
    if sweep.checked_nothing:
        reasons = Counter(note for result in sweep.results for note in result.notes)
        for reason, _ in reasons.most_common(_MAX_NOTES):
            say(f"note: {reason}")
    for warning in summary.warnings(sweep):
        say(warning, "yellow")
    counts = [
        Text(f"{number:,} {outcome}", _STYLES[outcome] if number else "dim")
        for outcome, number in sweep.counts.items()
        if number or outcome in ("pass", "unsupported", "inconclusive")
    ]
    lead = Text(printable(f"{sweep.title}, {summary.headline(sweep)}: "))
    console.print(lead + Text(", ").join(counts), soft_wrap=True)


def _explain(shown: TaskResult, group: list[TaskResult]) -> str:
    lines = [shown.diagnosis()]
    if others := Counter(result.dtype for result in group if result is not shown):
        counts = ", ".join(f"{n} in {dtype}" for dtype, n in others.items())
        lines.append(f"other failing cases: {counts}")
    if how := shown.reproducer or shown.command:
        lines += ["to reproduce:", textwrap.indent(how, "  ")]
    return "\n".join(lines)


def _table(sweep: Sweep, short: dict[str, str]) -> tuple[Table, list[str]]:
    dtypes, by_op = summary.dtypes(sweep), summary.grouped(sweep.results, lambda r: r.op)
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    for heading in ("operator", "order", *dtypes):
        table.add_column(Text(printable(short.get(heading, heading))), overflow="fold")
    quiet: Counter[str] = Counter()
    partial = False
    for op, results in by_op.items():
        by_cell = summary.grouped(results, lambda r: (r.mode, r.order, r.dtype))
        cells = {key: summary.cell(cases) for key, cases in by_cell.items()}
        outcomes = {cell.outcome for cell in cells.values()}
        if len(by_op) > _MAX_OPERATORS and outcomes <= {"pass", "unsupported"}:
            quiet["pass wherever supported" if "pass" in outcomes else "unsupported"] += 1
            continue
        partial |= any(cell.partial for cell in cells.values())
        rows = {
            (mode, order): [_cell_text(cells.get((mode, order, dtype)), short) for dtype in dtypes]
            for mode, order, _ in cells
        }
        # Consecutive orders with the same outcomes share a row.
        alike = itertools.groupby(rows.items(), lambda row: (row[0][0], row[1]))
        for k, ((mode, words), merged) in enumerate(alike):
            first, *rest = (order for (_, order), _ in merged)
            orders = f"{first}-{rest[-1]}" if rest else str(first)
            name = Text("" if k else printable(op))
            table.add_row(name, f"{orders} forward" if mode == "forward" else orders, *words)
    remarks = ["pass 3/4: the other inputs were inconclusive or unsupported."] if partial else []
    if quiet:
        remarks.append(f"Operators not shown: {', '.join(f'{n} {w}' for w, n in quiet.items())}.")
    return table, remarks


def _cell_text(cell: summary.Cell | None, short: dict[str, str]) -> Text:
    if cell is None:
        return Text()
    share = f" {cell.share}/{cell.cases}" if cell.partial else ""
    return Text(short.get(cell.outcome, cell.outcome) + share, _STYLES[cell.outcome])
