"""What a sweep will run."""

import itertools
import shlex
import string
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from gradoracle._catalogue import catalogue
from gradoracle._core.domains import Sample
from gradoracle._core.formats import COMPLEX_DTYPES, REAL_DTYPES
from gradoracle._core.op import Op
from gradoracle._core.report import Verdict
from gradoracle._core.samples import describe, samples_of
from gradoracle._sweep.results import Result, unjudged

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

    def command(self, settings: Settings, order: int, mode: str) -> str:
        """A command line that runs this task, along with the operator's other samples."""
        words = ["gradoracle", "check", settings.framework, "--ops", self.op]
        words += ["--opinfo"] * self.op.startswith(OPINFO)
        words += ["--dtypes", self.dtype, "--order", str(order), "--seed", str(self.seed)]
        words += ["--mode", mode] * (mode != "reverse") + ["--strict"] * settings.strict
        words += ["--precision", settings.precision] if settings.precision else []
        words += ["--python", settings.python] if settings.python else []
        words += ["--device", settings.device] if settings.device else []
        words += ["--search", str(settings.search)] if settings.search else []
        return shlex.join(words)

    def unjudged(self, settings: Settings, verdict: Verdict, note: str) -> list[Result]:
        """The results of a task that gave no report."""
        if self.empty and verdict is not Verdict.ERROR:
            return []
        command = self.command(settings, settings.order, settings.mode) * (verdict is Verdict.ERROR)
        case = {"op": self.op, "dtype": self.dtype, "sample": self.sample, "seed": self.seed}
        return unjudged(settings.order, settings.mode, verdict, note, **case, command=command)


class Finished(NamedTuple):
    """A task and its results."""

    task: Task
    results: list[Result]
    version: str | None
    """The framework's version. Only the first task of each process reports it."""


def plan(ops: Sequence[Op], dtypes: Sequence[str], seeds: Sequence[int]) -> list[Task]:
    """List the tasks, grouped by operator. Empty `ops` or `dtypes` means all of them."""
    tasks = []
    for op in ops or [op for _, op in sorted(catalogue().items())]:
        chosen = dtypes or REAL_DTYPES + COMPLEX_DTYPES
        if not op.complex and not (ops and dtypes):
            chosen = [dtype for dtype in chosen if dtype not in COMPLEX_DTYPES]
        tasks += [
            Task(op.name, dtype, seed, number, label, empty)
            for dtype in chosen
            for seed in seeds
            for number, (label, empty) in enumerate(_labels(op, dtype).items())
        ]
    return tasks


def searches(tasks: Sequence[Task]) -> list[Task]:
    """Keep one task for each form of call: a search varies sizes, values and strides by itself."""
    kept: dict[Any, Task] = {}
    for task in tasks:
        sample = sample_of(task)
        form = (task.op, task.dtype, task.seed, *shapes_like(sample), repr(sample.params))
        if not task.empty:
            kept.setdefault(form, task._replace(sample=f"search like {task.sample}"))
    return list(kept.values())


def sample_of(task: Task) -> Sample:
    return samples_of(catalogue()[task.op], task.dtype in COMPLEX_DTYPES)[task.number]


def shapes_like(sample: Sample) -> list[str]:
    """A sample's shapes for a search: equal sizes share a name, and a size of 1 stays."""
    sizes = dict.fromkeys(size for shape in sample.shapes for size in shape if size != 1)
    names = {1: "1", **dict(zip(sizes, string.ascii_lowercase))}
    return [" ".join(names[size] for size in shape) for shape in sample.shapes]


def _labels(op: Op, dtype: str) -> dict[str, bool]:
    """A distinct label for each of an operator's samples, and whether that sample is empty."""
    samples: dict[str, bool] = {}
    for number, sample in enumerate(samples_of(op, dtype in COMPLEX_DTYPES)):
        label = sample.label or describe(sample)
        label = f"{label} #{number}" if label in samples else label
        samples[label] = any(0 in shape for shape in sample.shapes)
    return samples


def batches(tasks: Sequence[Task]) -> list[list[Task]]:
    """Group tasks by operator. A batch stays on one worker, which reuses what JAX has traced."""
    return [list(batch) for _, batch in itertools.groupby(tasks, lambda task: task.op)]
