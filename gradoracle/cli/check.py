"""`gradoracle check`."""

from pathlib import Path
from typing import Any

import click

from gradoracle.cli import options

_COUNT = click.IntRange(min=1)
_FILE = options.OutputFile()


@click.command(short_help="Check a framework's own operators, as in: check torch --ops sin")
@click.argument("framework")
@options.ops
@click.option(
    "--opinfo",
    is_flag=True,
    is_eager=True,
    help="For torch: use PyTorch's own test operators and inputs (its OpInfo database).",
)
@click.option("--samples", type=_COUNT, metavar="N", help="With --opinfo: N inputs per operator.")
@options.dtypes
@options.order
@click.option(
    "--mode",
    type=click.Choice(["reverse", "forward", "both"], case_sensitive=False),
    default="reverse",
    help="Backward passes, forward-mode autodiff, or both.  [default: reverse]",
)
@click.option("--strict", is_flag=True, help="Also demand correct digits in tiny gradients.")
@options.precision
@options.seed
@click.option("--seeds", type=_COUNT, default=1, metavar="N", help="Run N seeds, from --seed up.")
@click.option(
    "--search",
    type=_COUNT,
    metavar="N",
    help="Try N inputs of many sizes and values, in place of each fixed sample.",
)
@options.python
@options.device
@click.option("--known", type=Path, metavar="FILE", help="Excuse the failures listed in FILE.")
@click.option("--write-known", type=_FILE, help="List this run's failures in FILE, for --known.")
@click.option("--json", "json_file", type=_FILE, help="Write the results as JSON.")
@click.option("--junit", type=_FILE, help="Write the results as JUnit XML.")
@click.option("--html", type=_FILE, help="Write the results as one web page.")
@options.jobs
@click.option("--scheduler", metavar="ADDRESS", help="Run on this Dask cluster instead.")
@options.timeout
@click.option("--no-cache", is_flag=True, help="Neither reuse nor store references on disk.")
def check(
    ops: list[Any],
    samples: int | None,
    dtypes: list[str],
    seed: int,
    seeds: int,
    known: Path | None,
    write_known: Path | None,
    json_file: Path | None,
    junit: Path | None,
    html: Path | None,
    jobs: int | None,
    scheduler: str | None,
    no_cache: bool,
    **how: Any,
) -> None:
    """Check the gradients of FRAMEWORK's own operators, on random inputs.

    FRAMEWORK is torch, jax, tensorflow, mlx, tinygrad, autograd, mxnet, tvm, or the name of an
    adapter of your own. For a kernel of your own, call gradoracle.gradcheck from Python.
    By default every operator is checked in every dtype, which takes minutes.

    The exit status is 1 if a case is wrong, imprecise or an error, unless --known lists it. It
    is 2 if the command could not do its job, was interrupted or checked nothing. Otherwise it is 0.
    """
    from gradoracle._render import data, page, terminal
    from gradoracle._sweep import known_failures, opinfo
    from gradoracle._sweep.plan import plan, searches
    from gradoracle._sweep.tasks import Settings
    from gradoracle.cli.running import run_sweep

    settings = Settings(**how, cache=not no_cache)
    if settings.opinfo and (
        settings.framework.lower() not in ("torch", "pytorch") or settings.python
    ):
        raise click.UsageError("--opinfo is for the framework torch, in this interpreter")
    if samples and not settings.opinfo:
        raise click.UsageError("--samples is for --opinfo")
    if settings.search and settings.opinfo:
        raise click.UsageError("--search draws the catalogue's inputs; leave it out with --opinfo")
    if jobs and scheduler:
        raise click.UsageError("--jobs is for local processes; leave it out with --scheduler")
    reports = [(json_file, data.as_json), (junit, data.as_junit), (html, page.as_html)]
    named = [path for path in (json_file, junit, html, write_known) if path]
    if known and not (write_known and known.resolve() == write_known.resolve()):
        named.append(known)
    for k, path in enumerate(named):
        if path.resolve() in map(Path.resolve, named[:k]):
            raise click.UsageError(f"two options name the file {str(path)!r}")
    listed = known_failures.read(known) if known else known_failures.KnownFailures()
    earlier = known_failures.read(write_known) if write_known and write_known.is_file() else listed

    if settings.opinfo:
        tasks = opinfo.plan(ops, dtypes, range(seed, seed + seeds), settings.device, samples)
    else:
        tasks = plan(ops, dtypes, range(seed, seed + seeds))
    sweep = run_sweep(settings, searches(tasks) if settings.search else tasks, jobs or 1, scheduler)
    sweep = listed.apply(sweep)
    for file, render in reports:
        if file:
            options.write_file(file, render(sweep))
    if write_known:
        options.write_file(write_known, earlier.updated(sweep).as_toml())
    terminal.show(sweep)
    raise SystemExit(sweep.status)
