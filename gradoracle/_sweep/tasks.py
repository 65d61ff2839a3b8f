"""The units of work that a sweep hands to its workers. This needs no JAX."""

import itertools
import shlex
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from gradoracle._core.report import Verdict
from gradoracle._sweep.results import TaskResult, derivatives
from gradoracle.adapters._load import adapter_source

OPINFO = "opinfo:"
"""Starts the name of an entry in PyTorch's OpInfo database, which is no catalogue name."""


@dataclass(frozen=True)
class Settings:
    """What all tasks of a sweep have in common."""

    framework: str
    order: int = 1
    mode: str = "reverse"
    strict: bool = False
    precision: str | None = None
    python: str | None = None
    device: str | None = None
    timeout: float = 300.0
    cache: bool = True
    search: int | None = None
    """If set, each task searches this many inputs that are shaped like its sample."""
    opinfo: bool = False

    @property
    def options(self) -> dict[str, Any]:
        """Those of the settings that are arguments of `compare` and shape its case."""
        return {key: getattr(self, key) for key in ("order", "mode", "strict", "precision")}


class Task(NamedTuple):
    """One call of `compare`, on one sample input of an operator. A crash loses only one task."""

    op: str
    dtype: str
    seed: int
    number: int
    """The sample's position among the operator's."""
    sample: str
    empty: bool
    """Whether an input has no elements. Such a task gives a result only if it fails."""

    @property
    def runner(self) -> str:
        """The module whose `start` and `run` a worker calls."""
        return "gradoracle._sweep.execute"

    def command(self, settings: Settings, order: int, mode: str) -> str:
        """A command line that runs this task, along with the operator's other samples."""
        words = ["gradoracle", "check", settings.framework, "--ops", self.op]
        words += ["--opinfo"] if self.op.startswith(OPINFO) else []
        words += ["--dtypes", self.dtype, "--order", str(order), "--seed", str(self.seed)]
        words += ["--mode", mode] if mode != "reverse" else []
        words += ["--strict"] if settings.strict else []
        words += ["--precision", settings.precision] if settings.precision else []
        words += ["--python", settings.python] if settings.python else []
        words += ["--device", settings.device] if settings.device else []
        words += ["--search", str(settings.search)] if settings.search else []
        return shlex.join(words)

    def unjudged(self, settings: Settings, verdict: Verdict, note: str) -> list[TaskResult]:
        """The results of a task that gave no report."""
        if self.empty and verdict is not Verdict.ERROR:
            return []
        order, mode = settings.order, settings.mode
        command = self.command(settings, order, mode) if verdict is Verdict.ERROR else ""
        return _unjudged(self, order, mode, verdict=verdict, notes=[note], command=command)


class FileTask(NamedTuple):
    """One call of `fixtures.verify`, with what is needed to report that it gave no answer."""

    path: str
    op: str
    dtype: str
    seed: int
    sample: str
    """The file's name in reports."""
    order: int
    mode: str

    @property
    def runner(self) -> str:
        """The module whose `start` and `run` a worker calls."""
        return "gradoracle._sweep.files"

    def reproducer(self, settings: Settings) -> str:
        """Python that runs this task."""
        source = adapter_source(settings.framework, settings.python, settings.device)
        call = f"gradoracle.fixtures.verify({self.path!r}, framework={source})"
        return f"import gradoracle\nprint({call})"

    def unjudged(self, settings: Settings, verdict: Verdict, note: str) -> list[TaskResult]:
        """The results of a task that gave no report."""
        code = self.reproducer(settings) if verdict is Verdict.ERROR else ""
        return _unjudged(
            self, self.order, self.mode, verdict=verdict, notes=[note], reproducer=code
        )


AnyTask = Task | FileTask


def _unjudged(task: AnyTask, order: int, mode: str, **fields: Any) -> list[TaskResult]:
    """The same result for every order and mode."""
    fields |= {"op": task.op, "dtype": task.dtype, "sample": task.sample, "seed": task.seed}
    return [TaskResult(order=k, mode=each, **fields) for k, each in derivatives(order, mode)]


class Finished(NamedTuple):
    task: AnyTask
    results: list[TaskResult]
    version: str | None
    """The framework's version. Only the first task of each process reports it."""


def batches(tasks: Sequence[AnyTask]) -> list[list[AnyTask]]:
    """Group tasks by operator. A batch stays on one worker, which reuses what JAX has traced."""
    return [list(batch) for _, batch in itertools.groupby(tasks, lambda task: task.op)]
