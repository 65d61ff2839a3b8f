"""List the tasks of a sweep over the catalogue."""

import string
from collections.abc import Sequence
from typing import Any

from gradoracle._catalogue import catalogue
from gradoracle._core.domains import Sample
from gradoracle._core.formats import COMPLEX_DTYPES, REAL_DTYPES
from gradoracle._core.op import Op
from gradoracle._core.samples import describe, samples_of
from gradoracle._sweep.tasks import Task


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
