"""Run the rows one after another, so that none disturbs another and a failure costs one."""

import math
import os
import pickle
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from gradoracle._api.arguments import MAX_ELEMENTS
from gradoracle._bench.plan import draw_work
from gradoracle._bench.rows import ORACLE, Row, Work
from gradoracle._bench.worker import Request
from gradoracle._core.op import Op

_EXHAUSTED = ("memory", "timeout", "unsupported")
"""After one of these, a higher order has no chance."""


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
                row = replace(row, note="no reference to check it against")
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
    """Measure a row in a fresh process."""
    # The worker finds this very package, and no compile cache that would make a cold call warm.
    environment = os.environ | {
        "PYTHONPATH": os.pathsep.join(path or os.getcwd() for path in sys.path),
        "JAX_ENABLE_COMPILATION_CACHE": "false",
        "CACHELEVEL": "0",  # tinygrad's.
    }
    with tempfile.TemporaryDirectory(prefix="gradoracle-bench-") as name:
        folder = Path(name)
        (folder / "request").write_bytes(pickle.dumps(request))
        with (folder / "log").open("wb") as log:
            try:
                code = subprocess.run(
                    [sys.executable, "-P", "-m", "gradoracle._bench.worker", name],
                    stdin=subprocess.DEVNULL,
                    stdout=log,
                    stderr=log,
                    env=environment,
                    timeout=timeout,
                ).returncode
            except subprocess.TimeoutExpired:
                return replace(request.row, status="timeout", note=f"over {timeout:g} s"), []
        if (folder / "reply").exists():
            return pickle.loads((folder / "reply").read_bytes())
        last = (folder / "log").read_text(errors="replace").strip().rpartition("\n")[2]
    ending = f"was killed by signal {-code}" if code < 0 else f"ended with status {code}"
    note = f"the process {ending}" + f": {last}" * bool(last)
    return replace(request.row, status="error", note=note), []
