"""`gradoracle bench`."""

import math
from pathlib import Path
from typing import TYPE_CHECKING

import click

from gradoracle.cli import options

if TYPE_CHECKING:
    from gradoracle._core.op import Op


def _read_sizes(ctx: click.Context, parameter: click.Parameter, text: str) -> list[int]:
    try:
        sizes = [float(word) for word in text.replace(",", " ").split()]
    except ValueError:
        sizes = []
    if not sizes or not all(size >= 1 and size.is_integer() for size in sizes):
        raise click.BadParameter(f"sizes must be whole numbers from 1, as in 1000,1e6: {text!r}")
    return sorted(set(map(int, sizes)))


def _read_frameworks(text: str | None) -> list[str]:
    from gradoracle._bench.plan import installed

    known = installed()
    if text is None:
        return known
    names = list(dict.fromkeys(text.lower().replace(",", " ").split()))
    for name in names:
        if name not in known:
            raise ValueError(f"{name!r} is no installed framework; choose from {', '.join(known)}")
    return names


@click.command()
@options.ops
@click.option("--order", default=3, metavar="N", help="Time every order up to N.  [default: 3]")
@click.option(
    "--sizes",
    default="1e3,1e5",
    callback=_read_sizes,
    metavar="A,B",
    help="Elements in the first input.  [default: 1e3,1e5]",
)
@click.option("--frameworks", metavar="A,B", help="Beside the oracle.  [default: all installed]")
@options.device
@click.option("--timeout", default=60.0, metavar="SECONDS", help="For each row.  [default: 60]")
@click.option("--json", "json_file", type=options.OutputFile(), help="Write the rows as JSON.")
@click.option("--plot", type=options.OutputFile(), help="Draw them, as PNG, SVG or PDF.")
def bench(
    ops: "list[Op]",
    order: int,
    sizes: list[int],
    frameworks: str | None,
    device: str | None,
    timeout: float,
    json_file: Path | None,
    plot: Path | None,
) -> None:
    """Time the oracle and each framework's nested autodiff, in float64. Default: on arcsin."""
    from rich.console import Console

    from gradoracle._api.arguments import read_whole
    from gradoracle._api.reference import MAX_TAYLOR_ORDER
    from gradoracle._bench import output
    from gradoracle._bench.run import run
    from gradoracle._catalogue import lookup
    from gradoracle._oracle.devices import choose_device

    read_whole("order", order, 1, MAX_TAYLOR_ORDER)
    if not 0 < timeout < math.inf:
        raise ValueError(f"timeout must be a positive number of seconds, not {timeout:g}")
    names = _read_frameworks(frameworks)
    choose_device(device)
    if plot:
        output.check_plot(plot)

    console, groups = Console(highlight=False, markup=False), []
    console.print(f"float64 on {device or 'cpu'}; {output.hardware()}\n")
    rows = run(ops or [lookup("arcsin")], sizes, order, names, device, timeout)
    each = order * (1 + len(names))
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
        options.write_file(json_file, output.to_json(everything, device))
    if all(row.status != "ok" for row in everything):
        raise ValueError("nothing could be timed")
    if plot:
        output.plot(groups, plot)
