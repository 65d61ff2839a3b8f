"""`gradoracle bench`."""

import math
import os
from pathlib import Path
from typing import TYPE_CHECKING

import click
from click.core import ParameterSource

from gradoracle.cli import options

if TYPE_CHECKING:
    from gradoracle._bench.rows import Row
    from gradoracle._core.op import Op


def _read_ops(texts: tuple[str, ...]) -> "list[Op]":
    from gradoracle._bench.plan import load_op
    from gradoracle.adapters._load import importable

    try:
        with importable(os.getcwd()):  # A definition's module may be there.
            return list(map(load_op, dict.fromkeys(options.split_names(texts))))
    except (ImportError, OSError, SyntaxError, TypeError) as error:
        raise ValueError(str(error)) from None


def _read_sizes(text: str) -> list[int]:
    try:
        sizes = [float(word) for word in text.replace(",", " ").split()]
    except ValueError:
        sizes = []
    if not sizes or not all(size >= 1 and size.is_integer() for size in sizes):
        raise ValueError(f"sizes must be whole numbers from 1, as in 1000,1e6: {text!r}")
    return sorted(set(map(int, sizes)))


def _read_shapes(text: str | None) -> list[tuple[int, ...]] | None:
    if text is None:
        return None
    shapes = [word.split("x") for word in text.lower().replace(",", " ").split()]
    if not shapes or not all(size.isdecimal() and int(size) for s in shapes for size in s):
        raise ValueError(f"give one shape for each input, as in 512x1024,1024: {text!r}")
    return [tuple(map(int, shape)) for shape in shapes]


def _read_frameworks(text: str | None, ops: "list[Op]", *, has_candidate: bool) -> list[str]:
    from gradoracle._bench.plan import installed, own_frameworks

    known = [*installed(), "numpy"] if has_candidate else installed()
    names = list(dict.fromkeys((text or "").lower().replace(",", " ").split()))
    for name in names:
        if name not in known:
            raise ValueError(
                f"{name!r} is not an installed framework; choose from {', '.join(known)}"
            )
    if has_candidate and len({name.removesuffix(".jit") for name in names}) != 1:
        raise click.UsageError(
            "--candidate needs the one framework that it is written in, as in --frameworks torch"
        )
    if ops and all(":" in op.name for op in ops):
        known = [name for name in known if any(name in own_frameworks(op) for op in ops)]
    return known if text is None else names


@click.command(short_help="Time the gradients of gradoracle and of the frameworks.")
@options.option(
    "--ops",
    _read_ops,
    multiple=True,
    metavar="A,B",
    help="Operators that `gradoracle ops` lists, or your own definitions as MODULE:FUNCTION.",
)
@click.option("--order", default=3, metavar="N", help="Time every order up to N.  [default: 3]")
@options.option(
    "--sizes",
    _read_sizes,
    default="1e3,1e5",
    metavar="A,B",
    help="Elements in the first input.  [default: 1e3,1e5]",
)
@options.option(
    "--shapes", _read_shapes, metavar="AxB,C", help="In place of --sizes, one shape for each input."
)
@click.option(
    "--candidate",
    metavar="MODULE:FUNCTION",
    help="Also time and check your own kernel for the operator. MODULE may be a .py file.",
)
@click.option("--in-place", is_flag=True, help="Let the candidate overwrite its arguments.")
@click.option(
    "--dtype", default="float64", metavar="D", help="The inputs' dtype.  [default: float64]"
)
@click.option("--frameworks", metavar="A,B", help="Frameworks to time.  [default: all installed]")
@options.device
@click.option(
    "--timeout", default=60.0, metavar="SECONDS", help="Time limit for each row.  [default: 60]"
)
@click.option("--json", "json_file", type=options.OutputFile(), help="Write the rows as JSON.")
@click.option("--plot", type=options.OutputFile(), help="Plot the times, as PNG, SVG or PDF.")
def bench(
    ops: "list[Op]",
    order: int,
    sizes: list[int],
    shapes: list[tuple[int, ...]] | None,
    candidate: str | None,
    in_place: bool,
    dtype: str,
    frameworks: str | None,
    device: str | None,
    timeout: float,
    json_file: Path | None,
    plot: Path | None,
) -> None:
    """Time the gradients of an operator in each framework, at each order.

    The default operator is arcsin. With --candidate, or with a --dtype other than float64, each
    row also gets a verdict. The exit status is 1 if the candidate fails, 2 if the candidate or
    every row could not be timed, and otherwise 0.
    """
    from rich.console import Console

    from gradoracle._api.arguments import MAX_ORDER, read_whole
    from gradoracle._api.reference import MAX_TAYLOR_ORDER
    from gradoracle._bench import output
    from gradoracle._bench.rows import BenchOptions
    from gradoracle._bench.run import run
    from gradoracle._catalogue import lookup
    from gradoracle._core.formats import parse_dtype
    from gradoracle._oracle.devices import choose_device

    if not 0 < timeout < math.inf:
        raise ValueError(f"timeout must be a positive number of seconds, not {timeout:g}")
    if (chosen := parse_dtype(dtype)).kind == "c":
        raise ValueError(f"the bench takes real dtypes only, not {chosen.name}")
    source = click.get_current_context().get_parameter_source("sizes")
    if shapes and source is not ParameterSource.DEFAULT:
        raise click.UsageError("give either --sizes or --shapes")
    if candidate is not None and ":" not in candidate:
        raise ValueError(f"--candidate must be module:function or file.py:function: {candidate!r}")
    if candidate and len(ops) != 1:
        raise click.UsageError("--candidate needs the one operator that it computes, in --ops")
    names = _read_frameworks(frameworks, ops, has_candidate=bool(candidate))
    how = BenchOptions(order, names, device, timeout, chosen.name, candidate, in_place)
    read_whole("order", order, 1, MAX_ORDER if how.judged else MAX_TAYLOR_ORDER)
    choose_device(device)
    if plot:
        output.check_plot(plot)

    console, groups = Console(highlight=False, markup=False), []
    console.print(f"{how.dtype} on {device or 'cpu'}; {output.hardware()}\n")
    rows = run(ops or [lookup("arcsin")], [shapes] if shapes else sizes, how)
    each = order * len(how.contenders)
    with Console(stderr=True).status("") as status:
        group = []
        for row in rows:
            group.append(row)
            status.update(f"{row.op}, {row.size:,} elements: {len(group)} of {each} rows")
            if len(group) == each:  # One operator at one size is complete.
                status.stop()
                console.print(output.table(group))
                status.start()
                groups.append(group)
                group = []
    everything = [row for group in groups for row in group]
    if json_file:
        options.write_file(json_file, output.to_json(everything, how))
    if all(row.status != "ok" for row in everything):
        raise ValueError("nothing could be timed")
    if plot:
        output.plot(groups, plot)
    if candidate:
        raise SystemExit(_exit_status([row for row in everything if row.candidate]))


def _exit_status(rows: "list[Row]") -> int:
    """The status for the candidate's rows. Without any verdict on it, the command has failed."""
    from gradoracle._core.report import FAILURES

    if not any(row.verdict in (*FAILURES, "pass") for row in rows):
        raise ValueError(f"the candidate could not be timed and checked: {rows[0].note}")
    return int(any(row.verdict in FAILURES or row.status == "error" for row in rows))
