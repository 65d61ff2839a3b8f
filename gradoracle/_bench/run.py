"""Time the rows one after another, each in its own process, so that none disturbs another."""

import math
import os
from collections.abc import Iterator, Sequence
from contextlib import closing

import numpy as np

from gradoracle._api.arguments import MAX_ELEMENTS
from gradoracle._bench.plan import draw_work
from gradoracle._bench.rows import ORACLE, Row, Work
from gradoracle._bench.worker import OUT_OF_MEMORY, Request
from gradoracle._core.op import Op
from gradoracle._remote.pool import Worker
from gradoracle._remote.process import WorkerDied

_EXHAUSTED = ("memory", "timeout", "unsupported")
"""After a row with one of these statuses, the framework's higher orders are skipped."""


def run(
    ops: Sequence[Op],
    sizes: Sequence[int],
    order: int,
    frameworks: Sequence[str],
    device: str | None,
    timeout: float,
) -> Iterator[Row]:
    """A row for the oracle and each framework, for every operator, size, and order from 1."""
    for op in ops:
        if max(sizes) * len(op.domain) > MAX_ELEMENTS:
            raise ValueError(f"{max(sizes):,} elements are too many for {op.name}")
    for op in ops:
        done = set()
        for size in sizes:
            work = draw_work(op, size, order)
            if work.size not in done:
                done.add(work.size)
                yield from _orders(work, order, frameworks, device, timeout)


def _orders(
    work: Work, highest: int, frameworks: Sequence[str], device: str | None, timeout: float
) -> Iterator[Row]:
    stopped: dict[str, str] = {}
    for order in range(1, highest + 1):
        expected = None
        for framework in (ORACLE, *frameworks):
            row = Row(work.op, work.size, order, framework, "skipped", stopped.get(framework, ""))
            if framework != ORACLE and not expected and not row.note:
                row = row._replace(note="no reference to check it against")
            if not row.note:
                request = Request(row, work, device, expected, _memory_limit())
                row, gradients = ask(request, timeout)
                expected = expected or gradients
            if row.status in _EXHAUSTED:
                stopped[framework] = f"{row.status} at order {order}"
            yield row


def _memory_limit() -> float:
    """Half of the machine's memory."""
    if not hasattr(os, "sysconf"):
        return math.inf
    return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") / 2


def ask(request: Request, timeout: float) -> tuple[Row, list[np.ndarray]]:
    """Measure a row in a fresh process. The oracle's row comes with its gradients."""
    # Without JAX's and tinygrad's compile caches, which would make a cold call warm.
    environment = os.environ | {"JAX_ENABLE_COMPILATION_CACHE": "false", "CACHELEVEL": "0"}
    with closing(Worker(environment=environment)) as worker:
        try:
            row, gradients = worker.call("gradoracle._bench.worker:run", *request, timeout=timeout)
            return Row(*row), gradients
        except TimeoutError:
            status, note = "timeout", f"over {timeout:g} s"
        except WorkerDied as error:
            code, last = error.status or 0, error.printed.strip().rpartition("\n")[2]
            ending = f"was killed by signal {-code}" if code < 0 else f"ended with status {code}"
            status, note = "error", f"the process {ending}" + f": {last}" * bool(last)
            if code == OUT_OF_MEMORY:
                status, note = "memory", f"over {request.memory_limit / 2**30:.1f} GiB"
    return request.row._replace(status=status, note=note), []
