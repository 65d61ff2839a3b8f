"""Run tasks on a Dask cluster.

Each thread of a Dask worker keeps a process of its own for the framework, so that a crash or a
hang never takes the Dask worker, and the results that it holds, with it.
"""

import contextlib
import threading
import uuid
from collections.abc import Generator, Sequence
from concurrent.futures import CancelledError
from functools import partial

from gradoracle._core.report import Verdict
from gradoracle._remote.pool import Worker
from gradoracle._sweep.run import new_worker, run_task
from gradoracle._sweep.tasks import AnyTask, Finished, Settings, batches

_CONNECT_SECONDS = 15
_WORKER_SECONDS = 300

_workers: dict[int, tuple[str, Worker]] = {}
"""Filled in a Dask worker: for each of its threads, the id of its latest sweep, and its worker."""


def _run_batch(batch: list[AnyTask], settings: Settings, sweep: str) -> list[Finished]:
    thread = threading.get_ident()
    last = _workers.get(thread)
    if not last or last[0] != sweep:
        if last:
            last[1].close()
        last = _workers[thread] = (sweep, new_worker(settings))
    return [run_task(settings, last[1], task) for task in batch]


def _stop_workers(sweep: str) -> None:
    for served, worker in list(_workers.values()):
        if served == sweep:
            worker.stop()


def run(settings: Settings, tasks: Sequence[AnyTask], address: str) -> Generator[Finished]:
    """Yield tasks as their batches finish. Closing the generator ends the sweep's processes."""
    try:
        import distributed
    except ModuleNotFoundError:
        message = "--scheduler needs Dask; install it with: pip install 'dask[distributed]'"
        raise ModuleNotFoundError(message) from None
    patience = min(settings.timeout, _CONNECT_SECONDS)
    try:
        client = distributed.Client(address, timeout=patience, set_as_default=False)
    except (OSError, ValueError) as error:
        raise ConnectionError(f"no Dask scheduler answers at {address!r}: {error}") from None
    sweep, futures = uuid.uuid4().hex, {}
    with client:
        try:
            client.wait_for_workers(1, timeout=max(settings.timeout, _WORKER_SECONDS))
            for batch in batches(tasks):
                key = f"gradoracle-{sweep}-{batch[0].op}"
                futures[client.submit(partial(_run_batch, batch, settings, sweep), key=key)] = batch
            for future in distributed.as_completed(futures, loop=client.loop):
                try:
                    yield from future.result()
                except distributed.KilledWorker:
                    note = "crashed: every Dask worker that took this operator died"
                    for task in futures[future]:
                        yield Finished(task, task.unjudged(settings, Verdict.ERROR, note), None)
                except CancelledError:
                    raise ConnectionError("the Dask scheduler was lost") from None
                except (ImportError, RuntimeError) as error:
                    raise ConnectionError(
                        "the Dask cluster cannot run the sweep; its scheduler and workers need "
                        f"this version of gradoracle ({type(error).__name__}: {error})"
                    ) from None
        finally:
            with contextlib.suppress(Exception):  # The cluster may be gone.
                client.cancel(list(futures))
                client.run(_stop_workers, sweep, on_error="ignore")
