"""Measure one row of the bench. This runs in a worker process."""

import faulthandler
import os
import statistics
import sys
import threading
import time
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np

from gradoracle._bench import memory
from gradoracle._bench.calls import Call, judge, make_call
from gradoracle._bench.rows import ORACLE, Row, Work
from gradoracle._core.report import Report, first_line
from gradoracle.adapters.base import Unsupported

OUT_OF_MEMORY = 77  # The exit status of a worker that went past its memory limit.
_TOLERANCE = 1e-6
_WARM_SECONDS = 0.25


class Request(NamedTuple):
    row: Row
    work: Work
    device: str | None
    expected: list[np.ndarray] | None
    """The oracle's gradients. None if the row is the oracle's own."""
    memory_limit: float
    judged: bool = False
    """Whether the row gets the verdict of `compare`, and so needs no `expected`."""


def disagreement(got: list[np.ndarray], expected: list[np.ndarray]) -> str:
    """How some gradients differ from the oracle's, or "" if they agree."""
    for mine, right in zip(got, expected, strict=True):
        if mine.shape != right.shape:
            return f"shape {mine.shape}, not {right.shape}"
        known = np.isfinite(right)
        if 2 * known.sum() <= known.size:
            return "most of the reference is undetermined"
        mine, right = mine[known], right[known]
        allowed = _TOLERANCE * (abs(right) + np.median(abs(right)) + 1e-3)
        if (off := np.flatnonzero(~(abs(mine - right) <= allowed))).size:
            example = f"{mine[off[0]]:.9g} for {right[off[0]]:.9g}"
            return f"{off.size:,} of {known.size:,} elements, such as {example}"
    return ""


def _timed(call: Call) -> tuple[float, list[np.ndarray]]:
    start = time.perf_counter()
    gradients = call()
    return time.perf_counter() - start, gradients


def measure(request: Request) -> tuple[Row, list[np.ndarray]]:
    """Time a row. Unless it gets a verdict, it has no timings if it differs from the oracle."""
    row, work, device = request.row, request.work, request.device
    with suppress(Unsupported):  # Starting the framework is no part of any operator's cost.
        tiny = Work("multiply", (np.ones(1), np.ones(1)), {}, (0,), None, dtype=work.dtype)
        make_call(row._replace(order=1, candidate=None), tiny, device)()
    call = make_call(row, work, device)
    before = memory.restart_peak()
    cold, first = _timed(call)
    peak = memory.peak() - before
    expected = request.expected or first
    if not request.judged and (fault := disagreement(first, expected)):
        return row._replace(status="differs", note=fault), []
    times: list[float] = []
    while sum(times) < _WARM_SECONDS and len(times) < 100:
        seconds, last = _timed(call)
        times.append(seconds)
    if request.judged:  # Last, since the check would warm the kernel up and raise the peak.
        report = judge(row, work, device)
        row = row._replace(verdict=str(report.verdict), note=_reason(report))
    elif fault := disagreement(last, expected):
        return row._replace(status="differs", note=f"in a later call, {fault}"), []
    warm = statistics.median(times)
    row = row._replace(status="ok", cold_seconds=cold, warm_seconds=warm, peak_bytes=peak)
    row = row._replace(compile_seconds=max(cold - warm, 0.0))
    return row, first if row.framework == ORACLE else []


def _reason(report: Report) -> str:
    """Why a verdict is not `pass`, on one line."""
    if found := next((f for f in report.findings if f.verdict is report.verdict), None):
        return ", ".join(line.strip() for line in str(found).splitlines()[:2])
    return "" if report.ok else "; ".join(report.notes)


def _limit_memory(limit: float) -> None:
    while memory.peak() < limit:
        time.sleep(0.1)
    os._exit(OUT_OF_MEMORY)


def run(row: Any, work: Any, *rest: Any) -> tuple[Row, list[np.ndarray]]:
    """`measure`, given the fields of a request as plain data. An exception becomes a status."""
    faulthandler.disable()  # A crash's note is the last line printed, so add no stack to it.
    sys.path.append(os.getcwd())  # A candidate's module may be there.
    request = Request(Row(*row), Work(*work), *rest)
    threading.Thread(target=_limit_memory, args=(request.memory_limit,), daemon=True).start()
    try:
        return measure(request)
    except Unsupported as error:
        status, note = "unsupported", first_line(error)
    except Exception as error:
        status, note = "error", f"{type(error).__name__}: {first_line(error)}"
    return request.row._replace(status=status, note=note), []
