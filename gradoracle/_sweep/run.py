"""Hand a sweep's tasks to worker processes, and turn a crash or a hang into an `error` result."""

import os
import signal
from collections.abc import Generator, Sequence
from functools import partial

from gradoracle._core.folders import folder
from gradoracle._core.report import Verdict
from gradoracle._remote.pool import Worker, run_batches
from gradoracle._remote.process import WorkerDied
from gradoracle._sweep.results import TaskResult
from gradoracle._sweep.tasks import AnyTask, Finished, Settings, batches

_START_SECONDS = 300.0
_LOG_LINES = 12


def locally(settings: Settings, tasks: Sequence[AnyTask], jobs: int) -> Generator[Finished]:
    """Yield tasks as they finish on `jobs` processes. Closing the generator ends the processes."""
    groups = batches(tasks)
    workers = [new_worker(settings) for _ in groups[:jobs]]
    return run_batches(partial(run_task, settings), groups, workers)


def new_worker(settings: Settings) -> Worker:
    """A worker with the environment that a sweep needs."""
    # One thread, so that the order of a sum does not depend on the machine's cores or its load.
    defaults = {"OMP_NUM_THREADS": "1"}
    if not settings.cache:
        defaults["JAX_ENABLE_COMPILATION_CACHE"] = "false"
    elif path := folder("jax"):  # For JAX as the framework. The oracle always keeps its programs.
        defaults["JAX_COMPILATION_CACHE_DIR"] = str(path)
        defaults["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0"
    return Worker(environment={**defaults, **os.environ})


def run_task(settings: Settings, worker: Worker, task: AnyTask) -> Finished:
    """Run one task. Raises `ChildProcessError` if no process can load the framework."""
    version = None if worker.running else _load_framework(settings, worker, task.runner)
    try:
        found = worker.call(f"{task.runner}:run", vars(settings), task, timeout=settings.timeout)
        results = [TaskResult(**{**r, "verdict": Verdict(r["verdict"])}) for r in found]
    except (WorkerDied, TimeoutError) as error:
        if worker.stopped:
            raise ChildProcessError("the sweep was stopped") from None
        results = task.unjudged(settings, Verdict.ERROR, _explain(error, settings.timeout))
    if settings.device not in (None, "cpu") and any(r.verdict is Verdict.ERROR for r in results):
        worker.close()  # After a fault on a GPU, every later call in the process fails.
    return Finished(task, results, version)


def _load_framework(
    settings: Settings, worker: Worker, runner: str, attempts: int = 2
) -> str | None:
    """Start a process outside any task's time limit, and return the framework's version."""
    seconds = max(settings.timeout, _START_SECONDS)
    try:
        reply = worker.call(f"{runner}:start", vars(settings), timeout=seconds)
    except (WorkerDied, TimeoutError) as error:
        if attempts > 1:
            return _load_framework(settings, worker, runner, attempts - 1)
        reply = {"refused": f"cannot load {settings.framework}: {_explain(error, seconds)}"}
    if "refused" in reply:
        worker.close()
        raise ChildProcessError(reply["refused"])
    return reply["version"]


def _explain(error: Exception, seconds: float) -> str:
    """The note for a hang or a crash. A crash's has the last output and the top of the stack."""
    if not isinstance(error, WorkerDied):
        return f"timed out: no answer within {seconds:g} s"
    names, status = {-each.value: each.name for each in signal.Signals}, error.status
    how = f"died of {names[status]}" if status in names else f"exited with status {status}"
    before, mark, stack = error.printed.partition("Extension modules:")[0].partition("Fatal Python")
    lines = before.splitlines()[-_LOG_LINES:] + (mark + stack).splitlines()[:_LOG_LINES]
    return "\n".join([f"crashed: the worker {how}", *filter(str.strip, lines)])
