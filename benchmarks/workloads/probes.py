"""The measurements of a workload. Each is meant to run in a fresh process.

Every check ends by bringing a verdict to the host, so its time includes a GPU's work.
"""

import statistics
import time
from collections.abc import Callable
from functools import partial
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor

import gradoracle
from benchmarks import memory
from benchmarks.planting import planted
from benchmarks.timing import once, side_by_side
from benchmarks.workloads.definitions import WORKLOADS, Workload

REPEATS = 5


def usual_check(workload: Workload, inputs: list[Tensor]) -> bool:
    """Run the kernel, then plain PyTorch in float64, and compare the two with `allclose`."""

    def results(function: Callable[..., Tensor], dtype: torch.dtype, cotangent: Any) -> list[Any]:
        given = [x.detach().to(dtype).requires_grad_() if x.requires_grad else x for x in inputs]
        y = function(*given)
        cotangent = torch.randn_like(y) if cotangent is None else cotangent.to(dtype)
        leaves = [x for x in given if x.requires_grad]
        return [cotangent, y, *torch.autograd.grad(y, leaves, cotangent)]

    cotangent, *got = results(workload.kernel, inputs[0].dtype, None)
    _, *exact = results(workload.plain, torch.float64, cotangent)
    close = [torch.allclose(a.double(), b, 1e-2, 1e-2) for a, b in zip(got, exact)]
    return all(close)


def passing_check(workload: Workload, inputs: list[Tensor]) -> None:
    report = gradoracle.gradcheck(workload.kernel, inputs, reference=workload.plain)
    if not report.device.startswith(inputs[0].device.type):
        raise RuntimeError(f"the reference was computed on {report.device}, not beside the inputs")


def failing_check(workload: Workload, inputs: list[Tensor]) -> None:
    faulty = planted(workload.kernel, 1.1)
    report = gradoracle.gradcheck(faulty, inputs, reference=workload.plain, raise_exception=False)
    if not report.findings:
        raise RuntimeError(f"a planted error of 10% was not found:\n{report}")


CHECKS = {"passing": passing_check, "usual": usual_check, "failing": failing_check}


def seconds_in_kernel(workload: Workload, inputs: list[Tensor]) -> float:
    """The time that a passing check spends inside the kernel's forward and backward passes."""
    total, is_running = 0.0, False

    def now() -> float:
        if inputs[0].is_cuda:
            torch.cuda.synchronize()
        return time.perf_counter()

    def timed(function: Callable[..., Any]) -> Callable[..., Any]:
        def call(*args: Any, **kwargs: Any) -> Any:
            nonlocal total, is_running
            if is_running:  # A checkpoint runs both passes inside a backward pass.
                return function(*args, **kwargs)
            start, is_running = now(), True
            try:
                return function(*args, **kwargs)
            finally:
                total, is_running = total + now() - start, False

        return call

    passes = {name: timed(getattr(torch.autograd, name)) for name in ("grad", "backward")}
    with patch.multiple(torch.autograd, **passes):
        passing_check(workload._replace(kernel=timed(workload.kernel)), inputs)
    return total


def _prepared(name: str, size: str, device: str) -> tuple[Workload, list[Tensor]]:
    """A workload and its inputs, once the imports are done that are no part of a first check."""
    gradoracle.gradcheck(torch.sin, torch.ones(2, device=device).requires_grad_())
    return WORKLOADS[name], WORKLOADS[name].inputs(size, device)


def _time_and_memory(call: Callable[[], Any], device: str) -> list[float]:
    before = memory.restart_peak(device)
    return [once(call), memory.peak(device) - before]


def _medians(checks: list[str], workload: Workload, inputs: list[Tensor]) -> dict[str, float]:
    calls = [partial(CHECKS[check], workload, inputs) for check in checks]
    seconds = dict(zip(checks, side_by_side(*calls, repeats=REPEATS)))
    in_kernel = statistics.median(seconds_in_kernel(workload, inputs) for _ in range(REPEATS))
    return seconds | {"in kernel": in_kernel}


def first(name: str, size: str, check: str) -> list[float]:
    """The time and the added memory of the first check in a process, on the CPU."""
    return _time_and_memory(partial(CHECKS[check], *_prepared(name, size, "cpu")), "cpu")


def repeated(name: str, size: str) -> dict[str, float]:
    """The median time of each check on the CPU, and of the kernel's runs in a passing one."""
    return _medians(list(CHECKS), *_prepared(name, size, "cpu"))


def growth(name: str, size: str, check: str) -> float:
    """How many times as long a repeated check takes on ten times the batch, on the CPU."""
    workload = WORKLOADS[name]
    calls = [partial(CHECKS[check], workload, workload.inputs(size, "cpu", n)) for n in (10, 1)]
    tenfold, single = side_by_side(*calls, repeats=2)
    return tenfold / single


def first_and_repeated(name: str, size: str, device: str) -> dict[str, float]:
    """The main figures from one process, since a GPU's time is too short to start several."""
    workload, inputs = _prepared(name, size, device)
    # The usual check comes first, since JAX's peak on a GPU cannot be reset.
    _, usual_memory = _time_and_memory(partial(usual_check, workload, inputs), device)
    seconds, added = _time_and_memory(partial(passing_check, workload, inputs), device)
    figures = {"first": seconds, "memory": added, "usual memory": usual_memory}
    return figures | _medians(["passing", "usual"], workload, inputs)
