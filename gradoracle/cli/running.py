"""Run a sweep's tasks for a command: under a progress bar, and until the user interrupts."""

import signal
from collections.abc import Sequence
from contextlib import closing
from functools import partial
from typing import Any

import click

from gradoracle._render.terminal import progress
from gradoracle._sweep import cluster, run
from gradoracle._sweep.results import Sweep
from gradoracle._sweep.tasks import AnyTask, Settings


def run_sweep(
    settings: Settings, tasks: Sequence[AnyTask], jobs: int, scheduler: str | None = None
) -> Sweep:
    """Run the tasks. Whatever stops them, the results so far are kept."""
    if scheduler is None:
        running = run.locally(settings, tasks, jobs)
    else:
        running = cluster.run(settings, tasks, scheduler)
    done, stopped = {}, None
    try:
        _allow_one_interruption()
        with progress(len(tasks)) as advance, closing(running):
            for finished in running:
                done[finished.task] = finished
                advance(finished.task.op, finished.results)
    except KeyboardInterrupt:
        stopped = "interrupted"
    except OSError as error:
        stopped = str(error)
        if not done:
            raise
    if stopped and not done:
        raise KeyboardInterrupt  # Do not overwrite earlier reports with empty ones.
    return Sweep(
        framework=settings.framework,
        version=next((each.version for each in done.values() if each.version), None),
        results=[result for task in tasks if task in done for result in done[task].results],
        stopped=stopped and f"{stopped} after {len(done):,} of {len(tasks):,} inputs",
    )


def _allow_one_interruption() -> None:
    """Treat SIGTERM as Ctrl-C. After either, ignore both, so that the results can be written."""
    signals = (signal.SIGINT, signal.SIGTERM)

    def interrupt(number: int, frame: Any) -> None:
        for each in signals:
            signal.signal(each, signal.SIG_IGN)
        raise KeyboardInterrupt

    for each in signals:
        before = signal.signal(each, interrupt)
        click.get_current_context().call_on_close(partial(signal.signal, each, before))
