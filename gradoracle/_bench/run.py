"""Time the rows one after another, each in its own process, so that none disturbs another."""

import itertools
import math
import os
from collections.abc import Iterator, Sequence
from contextlib import closing

import numpy as np
import psutil

from gradoracle._bench.plan import draw_shapes, draw_work
from gradoracle._bench.rows import ORACLE, BenchOptions, Row, Work
from gradoracle._bench.worker import OUT_OF_MEMORY, Request
from gradoracle._core import memory
from gradoracle._core.arrays import Shape
from gradoracle._core.op import Op
from gradoracle._remote.pool import Worker
from gradoracle._remote.process import WorkerDied

_EXHAUSTED = ("memory", "timeout", "unsupported")
"""After a row with one of these statuses, the framework's higher orders are skipped."""

_BYTES_PER_ELEMENT = 80
"""An input with its cotangents and gradients, in float64, here and in a worker."""


def run(
    ops: Sequence[Op], sizes: Sequence[int | Sequence[Shape]], options: BenchOptions
) -> Iterator[Row]:
    """A row for each contender, for every operator, size, and order from 1.

    A size is a number of elements, or else one shape for each input.
    """
    for op, size in itertools.product(ops, sizes):
        count = size * len(op.domain) if isinstance(size, int) else sum(map(math.prod, size))
        memory.require(_BYTES_PER_ELEMENT * count, None, f"timing {op.name} on {count:,} elements")
    for op in ops:
        done = set()
        for size in sizes:
            if isinstance(size, int):
                work = draw_work(op, size, options)
            else:
                work = draw_shapes(op, size, options)
            if work.size not in done:
                done.add(work.size)
                yield from _orders(work, options)


def _orders(work: Work, options: BenchOptions) -> Iterator[Row]:
    stopped: dict[tuple[str, str | None], str] = {}
    memory_limit = psutil.virtual_memory().total / 2
    for order in range(1, options.order + 1):
        expected = None
        for framework, candidate in options.contenders:
            note = stopped.get((framework, candidate), "")
            judged = options.judged and framework != ORACLE
            if not (note or framework == ORACLE or judged or expected):
                note = "no reference to check it against"
            row = Row(work.op, work.size, order, framework, "skipped", note, candidate=candidate)
            if not note:
                request = Request(row, work, options.device, expected, memory_limit, judged)
                row, gradients = ask(request, options.timeout)
                expected = None if options.judged else expected or gradients
            if row.status in _EXHAUSTED:
                stopped[framework, candidate] = f"{row.status} at order {order}"
            yield row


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
            status, note = "error", f"the process {ending}" + (f": {last}" if last else "")
            if code == OUT_OF_MEMORY:
                status, note = "memory", f"over {request.memory_limit / 2**30:.1f} GiB"
    return request.row._replace(status=status, note=note), []
