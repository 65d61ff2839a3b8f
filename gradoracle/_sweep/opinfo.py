"""A sweep over PyTorch's own OpInfo samples, with each operator's forward as its definition."""

import difflib
import warnings
from collections.abc import Sequence
from dataclasses import replace
from functools import cache, lru_cache
from typing import Any

import numpy as np

from gradoracle._api.compare import compare
from gradoracle._api.pytrees import Arguments
from gradoracle._core.formats import REAL_DTYPES
from gradoracle._core.op import Untraceable
from gradoracle._core.report import Verdict
from gradoracle._sweep.results import TaskResult, split
from gradoracle._sweep.tasks import OPINFO, Settings, Task
from gradoracle._torch import from_torch

_SMALL = 2**15
_BEYOND_THE_INPUT = ("as_strided.partial_views", "as_strided_scatter")


@cache
def entries() -> dict[str, Any]:
    """The OpInfo entries that have a gradient, by name."""
    try:
        with warnings.catch_warnings(action="ignore"):
            from torch.testing._internal.common_methods_invocations import op_db
    except ModuleNotFoundError as error:
        raise ValueError(
            f"--opinfo needs {error.name}; install it with: pip install 'gradoracle[opinfo]'"
        ) from None
    return {OPINFO + entry.full_name: entry for entry in op_db if entry.supports_autograd}


@lru_cache(maxsize=1)
def _samples(name: str, dtype: str, seed: int, device: str | None) -> list[Any]:
    import torch

    entry, wanted, device = entries()[name], getattr(torch, dtype), device or "cpu"
    kind = torch.device(device).type
    if wanted not in entry.supported_dtypes(kind) & entry.supported_backward_dtypes(kind):
        return []
    torch.manual_seed(seed)
    np.random.seed(seed % 2**32)
    with warnings.catch_warnings(action="ignore"):
        return list(entry.sample_inputs(device, wanted, requires_grad=True, set_seed=False))


def _arguments(sample: Any) -> Arguments:
    arguments = Arguments([sample.input, *sample.args], sample.kwargs, leaf=_is_dense)
    arguments.varied = [k for k, x in enumerate(arguments.arrays) if x.requires_grad and x.numel()]
    return arguments


def _is_dense(item: Any) -> bool:
    return str(getattr(item, "layout", "")) == "torch.strided"


def _chosen(samples: list[Any], limit: int | None) -> list[int]:
    """The samples that have something to differentiate, or a few small ones, spread evenly."""
    calls = {k: call for k, sample in enumerate(samples) if (call := _arguments(sample)).varied}
    if not limit:
        return list(calls)
    small = [k for k, call in calls.items() if sum(x.numel() for x in call.arrays) <= _SMALL]
    pool = small or list(calls)
    count = min(limit, len(pool))
    return [pool[(2 * k + 1) * len(pool) // (2 * count)] for k in range(count)]


def plan(
    names: Sequence[str],
    dtypes: Sequence[str],
    seeds: Sequence[int],
    device: str | None,
    limit: int | None,
) -> list[Task]:
    """The tasks for some entries, or for all, with up to `limit` samples each."""
    chosen = [OPINFO + name.removeprefix(OPINFO) for name in names]
    if unknown := next((name for name in chosen if name not in entries()), None):
        nearest = difflib.get_close_matches(unknown, entries(), 1)
        hint = f"; did you mean {nearest[0]!r}?" if nearest else ""
        raise ValueError(f"OpInfo has no entry {unknown!r} with a gradient{hint}")
    tasks = []
    for name in chosen or sorted(entries()):
        for dtype in dtypes or REAL_DTYPES:
            for seed in seeds:
                numbers = _chosen(_samples(name, dtype, seed, device), limit)
                tasks += [Task(name, dtype, seed, k, str(k), empty=False) for k in numbers]
    return tasks


def results(settings: Settings, task: Task) -> list[TaskResult]:
    """Check one sample."""
    import torch

    entry = entries()[task.op]
    if entry.full_name in _BEYOND_THE_INPUT:
        return task.unjudged(settings, Verdict.UNSUPPORTED, "it uses memory beyond its input")
    sample = _samples(task.op, task.dtype, task.seed, settings.device)[task.number]

    def function(*args: Any, **kwargs: Any) -> Any:
        if entry.name.startswith("as_strided"):  # Its value depends on the layout by design.
            args = (args[0].clone(memory_format=torch.contiguous_format), *args[1:])
        # As in PyTorch's own tests, these keep a matrix symmetric and remove arbitrary phases.
        return sample.output_process_fn_grad(entry.gradcheck_wrapper(entry.op, *args, **kwargs))

    op = replace(from_torch(function), name=task.op)
    try:
        with warnings.catch_warnings(action="ignore"):
            report = compare(op, _arguments(sample), seed=task.seed, **settings.options)
    except Untraceable as error:
        return task.unjudged(settings, Verdict.UNSUPPORTED, str(error))
    except ValueError as error:
        if not str(error).startswith("nothing to differentiate"):
            raise
        return []
    parts = split(report, dtype=task.dtype, sample=task.sample, mode=settings.mode)
    return [
        replace(r, command=task.command(settings, r.order, r.mode)) if r.failed else r
        for r in parts
    ]
