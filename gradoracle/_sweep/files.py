"""A sweep over fixtures, without JAX. `plan` lists them, and a worker calls `start` and `run`."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from gradoracle import fixtures
from gradoracle._core.report import Verdict
from gradoracle._sweep.results import TaskResult, split
from gradoracle._sweep.serve import adapter_of, explain, greeting
from gradoracle._sweep.tasks import FileTask, Settings
from gradoracle.fixtures._decode import read
from gradoracle.fixtures._encode import mode_of


def plan(folder: Path) -> list[FileTask]:
    """A task for each fixture in a folder. A ValueError names every file that cannot be read."""
    tasks, unreadable = [], []
    for path in fixtures.find(folder):
        try:
            stored = read(path)
        except ValueError as error:
            unreadable.append(str(error))
            continue
        case, name = stored.case, path.relative_to(folder).as_posix()
        tasks.append(
            FileTask(str(path), case.op, stored.dtype, case.seed, name, case.order, mode_of(case))
        )
    if unreadable:
        raise ValueError("\n".join(unreadable))
    return tasks


def start(fields: dict[str, Any]) -> dict[str, Any]:
    """Load the framework in a new worker."""
    return greeting(Settings(**fields))


def run(fields: dict[str, Any], task: tuple[Any, ...]) -> list[dict[str, Any]]:
    """Verify one file, with the settings, the task and the results as plain data."""
    return list(map(vars, _verify(Settings(**fields), FileTask(*task))))


def _verify(settings: Settings, task: FileTask) -> list[TaskResult]:
    try:
        if not read(Path(task.path)).listed:
            note = f"{task.op} is not the catalogue's; verify it from Python"
            return task.unjudged(settings, Verdict.UNSUPPORTED, note)
        report = fixtures.verify(task.path, framework=adapter_of(settings))
    except Exception as error:
        return task.unjudged(settings, Verdict.ERROR, explain(error))
    results = split(report, dtype=task.dtype, sample=task.sample, mode=task.mode)
    return [replace(r, reproducer=task.reproducer(settings)) if r.failed else r for r in results]
