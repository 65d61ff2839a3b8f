"""`gradoracle fixtures write` and `gradoracle fixtures verify`."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from gradoracle.cli import options

if TYPE_CHECKING:
    from gradoracle._core.op import Op
    from gradoracle.fixtures._plan import Planned

_folder = click.argument("folder", metavar="DIR", type=click.Path(file_okay=False, path_type=Path))


@click.group()
def fixtures() -> None:
    """Store expected gradients in files, or check against such files."""


@fixtures.command()
@_folder
@options.ops
@options.dtypes
@options.order
@options.precision
@options.seed
@click.option("--check", is_flag=True, help="Write nothing; tell whether DIR is up to date.")
def write(
    folder: Path, ops: "list[Op]", dtypes: list[str], seed: int, check: bool, **how: Any
) -> None:
    """Write one file into DIR for each operator, dtype and sample.

    By default every operator is written in every dtype. With --check, the exit status is 1 if a
    file is missing, damaged or out of date, or is one that this command would not write.
    """
    import numpy as np

    from gradoracle import fixtures as files
    from gradoracle._catalogue import catalogue
    from gradoracle._core.formats import COMPLEX_DTYPES, REAL_DTYPES
    from gradoracle._render.summary import count
    from gradoracle._render.terminal import progress
    from gradoracle.fixtures._plan import plan, unplanned_files

    if check:
        files.find(folder)
    ops = ops or [op for _, op in sorted(catalogue().items())]
    chosen = list(map(np.dtype, dtypes or REAL_DTYPES + COMPLEX_DTYPES))
    if not (planned := list(plan(ops, chosen, seed))):
        raise ValueError("there is no such case: these operators take real inputs only")
    problems = []
    with progress(len(planned)) as advance:
        for each in planned:
            path, (_, inputs, params) = folder / each.name, each.drawn
            if not check:
                files.write(path, each.op, inputs, params=params, seed=seed, **how)
            elif problem := _check_file(path, each, seed=seed, **how):
                problems.append(problem)
            advance(each.op.name, ())
    agreeing = len(planned) - len(problems)
    stale, others = unplanned_files(folder, (each.name for each in planned), ops, chosen)
    problems += [f"{path}: stale, since this command writes no such file" for path in stale]
    total = count(len(planned), "fixture")
    if not check:
        _print_lines(*problems, f"Wrote {total} to {folder}.")
        return
    summary = f"{agreeing:,} of {total} up to date."
    if others:
        summary += f" Outside this selection, and not checked: {count(len(others), 'file')}."
    cure = ["To bring them up to date, run without --check, and delete any stale file."]
    _print_lines(*problems, summary, *(cure if problems else ()))
    raise SystemExit(1 if problems else 0)


def _check_file(path: Path, planned: "Planned", **options: Any) -> str | None:
    """Why a file is not up to date, or None if it is."""
    from gradoracle.fixtures._decode import read
    from gradoracle.fixtures._outdated import difference, predates

    try:
        stored = read(path)
    except FileNotFoundError:
        return None if predates(path.parent, planned) else f"{path}: missing"
    except ValueError as error:
        return str(error)
    found = difference(stored, planned, **options)
    return found and f"{path}: {found}"


def _print_lines(*lines: str) -> None:
    from gradoracle._core.report import printable

    click.echo(printable("\n".join(lines)))


@fixtures.command()
@_folder
@click.argument("framework")
@options.python
@options.device
@options.jobs
@options.timeout
def verify(folder: Path, jobs: int | None, **how: Any) -> None:
    """Check FRAMEWORK's own operators against the files in DIR. This needs no JAX.

    The exit status is 1 if a case is wrong, imprecise or an error, 2 if a file cannot be read or
    nothing was checked, and else 0.
    """
    from gradoracle._render import terminal
    from gradoracle._sweep import files
    from gradoracle._sweep.tasks import Settings
    from gradoracle.cli.running import run_sweep

    sweep = run_sweep(Settings(**how, cache=False), files.plan(folder), jobs or 1)
    terminal.show(sweep)
    raise SystemExit(sweep.status)
