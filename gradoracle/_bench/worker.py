"""Measure one row. This runs as a process of its own, given a folder to talk through."""

import os
import pickle
import statistics
import sys
import threading
import time
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from gradoracle._bench import memory
from gradoracle._bench.calls import Call, make_call
from gradoracle._bench.rows import ORACLE, Row, Work
from gradoracle.adapters.base import Unsupported

_AGREEMENT = 1e-6
_WARM_SECONDS = 0.25


class Request(NamedTuple):
    """What a worker is asked."""

    row: Row
    work: Work
    device: str | None
    expected: list[np.ndarray] | None
    """The oracle's gradients. None if the row is the oracle's own."""
    memory_limit: float


def disagreement(got: list[np.ndarray], expected: list[np.ndarray]) -> str:
    """Why some gradients cannot stand for the oracle's, or "" if they can."""
    for mine, right in zip(got, expected, strict=True):
        if mine.shape != right.shape:
            return f"shape {mine.shape}, not {right.shape}"
        known = np.isfinite(right)
        if 2 * known.sum() <= known.size:
            return "most of the reference is undetermined"
        mine, right = mine[known], right[known]
        allowed = _AGREEMENT * (abs(right) + np.median(abs(right)) + 1e-3)
        if (off := np.flatnonzero(~(abs(mine - right) <= allowed))).size:
            example = f"{mine[off[0]]:.9g} for {right[off[0]]:.9g}"
            return f"{off.size:,} of {known.size:,} elements, such as {example}"
    return ""


def _timed(call: Call) -> tuple[float, list[np.ndarray]]:
    start = time.perf_counter()
    gradients = call()
    return time.perf_counter() - start, gradients


def measure(request: Request) -> tuple[Row, list[np.ndarray]]:
    """A row, and the gradients behind it. Figures are given only for results that are right."""
    row, work, device = request.row, request.work, request.device
    with suppress(Unsupported):  # Starting the framework is no part of any operator's cost.
        tiny = Work("multiply", (np.ones(1), np.ones(1)), {}, (0,), None)
        make_call(row.framework, tiny, 1, device)()
    call = make_call(row.framework, work, row.order, device)
    before = memory.restart_peak()
    cold, first = _timed(call)
    peak = memory.peak() - before
    expected = request.expected or first
    if fault := disagreement(first, expected):
        return replace(row, status="differs", note=fault), []
    times: list[float] = []
    while sum(times) < _WARM_SECONDS and len(times) < 100:
        seconds, last = _timed(call)
        times.append(seconds)
    if fault := disagreement(last, expected):
        return replace(row, status="differs", note=f"in a later call, {fault}"), []
    warm = statistics.median(times)
    row = replace(row, status="ok", cold_seconds=cold, warm_seconds=warm, peak_bytes=peak)
    return replace(row, compile_seconds=max(cold - warm, 0.0)), first * (row.framework == ORACLE)


def _finish(folder: Path, row: Row, gradients: list[np.ndarray]) -> None:
    draft = folder / f"draft-{threading.get_ident()}"
    draft.write_bytes(pickle.dumps((row, gradients)))
    draft.replace(folder / "reply")
    os._exit(0)  # Some frameworks take seconds to shut down.


def _watch(folder: Path, request: Request) -> None:
    while memory.peak() < request.memory_limit:
        time.sleep(0.1)
    note = f"over {request.memory_limit / 2**30:.1f} GiB"
    _finish(folder, replace(request.row, status="memory", note=note), [])


def main(folder: Path) -> None:
    """Answer the request in a folder."""
    request: Request = pickle.loads((folder / "request").read_bytes())
    threading.Thread(target=_watch, args=(folder, request), daemon=True).start()
    try:
        row, gradients = measure(request)
    except Exception as error:
        status = "unsupported" if isinstance(error, Unsupported) else "error"
        note = str(error).strip().partition("\n")[0]
        note = note if status == "unsupported" else f"{type(error).__name__}: {note}"
        row, gradients = replace(request.row, status=status, note=note), []
    _finish(folder, row, gradients)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
