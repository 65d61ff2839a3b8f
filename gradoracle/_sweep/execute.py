"""What a sweep's worker process does: load the framework with `start`, then `run` each task."""

from collections.abc import Callable
from dataclasses import replace
from functools import lru_cache, partial
from importlib import import_module
from typing import Any

import numpy as np

from gradoracle._api.candidate import try_candidate
from gradoracle._candidate.candidate import Candidate
from gradoracle._catalogue import catalogue, lookup
from gradoracle._core import folders
from gradoracle._core.case import Case
from gradoracle._core.domains import Reals
from gradoracle._core.formats import COMPLEX_DTYPES, parse_dtype, widen
from gradoracle._core.report import Report, Verdict
from gradoracle._core.samples import Drawn, draw, rounded
from gradoracle._diagnosis.reproduce import reproducer
from gradoracle._search.search import search
from gradoracle._sweep import opinfo
from gradoracle._sweep.plan import sample_of, shapes_like
from gradoracle._sweep.results import TaskResult, belongs, derivatives, split
from gradoracle._sweep.serve import adapter_of, explain, greeting
from gradoracle._sweep.store import Store
from gradoracle._sweep.tasks import Settings, Task
from gradoracle.adapters._load import adapter_source
from gradoracle.adapters.base import Adapter


def start(fields: dict[str, Any]) -> dict[str, Any]:
    """Load the framework and all that the first task needs, so that its time goes to the task."""
    settings = Settings(**fields)
    if "refused" not in (reply := greeting(settings, _load)):
        catalogue()
        if settings.opinfo:
            opinfo.entries()
        import_module("scipy.stats")
    return reply


def run(fields: dict[str, Any], task: tuple[Any, ...]) -> list[dict[str, Any]]:
    """`execute`, with the settings, the task and the results as plain data."""
    settings = Settings(**fields)
    return list(map(vars, execute(settings, *_load(settings), Task(*task))))


@lru_cache(maxsize=1)
def _load(settings: Settings) -> tuple[Adapter, Store]:
    adapter = adapter_of(settings)
    if not adapter.operators:
        raise ValueError(f"{adapter.name} has no operators of its own to check")
    return adapter, Store(folders.folder("answers") if settings.cache else None)


@lru_cache(maxsize=1)
def _drawn(op: str, dtype: str, seed: int) -> list[Drawn]:
    return list(draw(lookup(op), parse_dtype(dtype), seed))


def execute(settings: Settings, adapter: Adapter, store: Store, task: Task) -> list[TaskResult]:
    """Run one task. After an exception, retry each mode and lower order, so that only the
    derivatives that raise it become `error`.
    """
    if not settings.opinfo and (reason := _why_unsupported(adapter, task)):
        return task.unjudged(settings, Verdict.UNSUPPORTED, reason)
    try:
        if settings.opinfo:
            return opinfo.results(settings, task)
        if settings.search:
            return _search(settings, adapter, task)
        return _compare(settings, adapter, store, task)
    except Exception as error:
        errors = task.unjudged(settings, Verdict.ERROR, explain(error))
    if settings.mode == "both":
        modes = [replace(settings, mode=mode) for mode in ("reverse", "forward")]
        apart = [result for each in modes for result in execute(each, adapter, store, task)]
        return apart if any(result.verdict is Verdict.ERROR for result in apart) else errors
    if settings.order == 1:
        return errors
    lower = replace(settings, order=settings.order - 1)
    return [*execute(lower, adapter, store, task), errors[-1]]


def _compare(settings: Settings, adapter: Adapter, store: Store, task: Task) -> list[TaskResult]:
    drawn = _drawn(task.op, task.dtype, task.seed)[task.number]
    case, oracle = store.ask(lookup(task.op), drawn, task.seed, settings, adapter)
    report = try_candidate(case, oracle, adapter, None)
    results = []
    for result in split(report, dtype=task.dtype, sample=task.sample, mode=settings.mode):
        if result.failed:
            code = _reproducer(settings, adapter, case, report, result)
            command = task.command(settings, result.order, result.mode)
            results.append(replace(result, reproducer=code, command=command))
        elif not task.empty:
            results.append(result)
    return results


def _search(settings: Settings, adapter: Adapter, task: Task) -> list[TaskResult]:
    """Search each order and mode apart, so that a failure in one hides none in another."""
    assert settings.search
    sample, results = sample_of(task), []
    op, ordinary = lookup(task.op), None
    if sample.prepare:  # It makes valid inputs only from ordinary values.
        ordinary = [(d.low, d.high) if isinstance(d, Reals) else None for d in op.domain]
        ordinary = ordinary[: len(sample.shapes)]
    for order, mode in derivatives(settings.order, settings.mode):
        found = search(
            op,
            shapes=shapes_like(sample),
            framework=adapter,
            dtypes=task.dtype,
            seed=task.seed,
            domain=ordinary,
            prepare=sample.prepare and partial(_prepared, sample.prepare, parse_dtype(task.dtype)),
            examples=settings.search,
            remember=settings.cache,
            params=sample.params,
            device=settings.device,
            **replace(settings, order=order, mode=mode).options,
        )
        result = split(found, dtype=task.dtype, sample=task.sample, mode=mode)[-1]
        if not found.findings:
            result = replace(result, verdict=found.verdict, notes=list(found.notes))
        elif not result.failed:  # The search ended early, so it has not covered this order.
            note = "not reached: the search ended at a failure of a lower order"
            result = replace(result, verdict=Verdict.INCONCLUSIVE, notes=[note])
        if result.failed:
            shapes = ", ".join(str(list(shape)) for shape in found.shapes)
            result = replace(
                result,
                notes=[f"the smallest failing shapes are {shapes}", *result.notes],
                reproducer=found.reproducer if "found.inputs" not in found.reproducer else "",
                command=task.command(settings, order, mode),
            )
        results.append(result)
    return results


def _prepared(
    prepare: Callable[..., Any], dtype: np.dtype, *arrays: np.ndarray
) -> list[np.ndarray]:
    return rounded(prepare(*map(widen, arrays)), dtype)


def _why_unsupported(adapter: Adapter, task: Task) -> str | None:
    """A reason to skip the task that is known without asking the oracle, if there is one."""
    if task.op not in adapter.operators:
        return f"{adapter.name} has no operator for {task.op}"
    if task.dtype not in adapter.dtypes:
        return f"{adapter.name} has no {task.dtype}"
    if task.dtype in COMPLEX_DTYPES and not lookup(task.op).complex:
        return f"the catalogue defines {task.op} for real inputs only"
    return None


def _reproducer(
    settings: Settings, adapter: Adapter, case: Case, report: Report, result: TaskResult
) -> str:
    """Python that reproduces this result's failure, or "" if the inputs are too large to print."""
    own = [found for found in report.findings if belongs(found, result.order, result.mode)]
    framework = adapter_source(adapter.name, settings.python, settings.device)
    first = min(own, key=lambda found: found.verdict is not result.verdict)
    code = reproducer(
        case, first, repr(result.op), {"framework": framework}, partial(Candidate, adapter)
    )
    return code if "\ninputs = " in code else ""
