"""The inputs of a timing (`Work`) and its result (`Row`)."""

from typing import Any, NamedTuple

import numpy as np

ORACLE = "gradoracle"
JITTED = "jax.jit"


class Work(NamedTuple):
    """An operator's inputs in float64, and a cotangent for each order."""

    op: str
    inputs: tuple[np.ndarray, ...]
    params: dict[str, Any]
    wrt: tuple[int, ...]
    cotangents: tuple[tuple[np.ndarray, ...], ...] | None
    """None stands for ones, in the shape of the inputs."""

    @property
    def size(self) -> int:
        """The number of elements in the first input."""
        return self.inputs[0].size


class Row(NamedTuple):
    """The cost of one derivative in one framework. Only a row whose status is "ok" has timings."""

    op: str
    size: int
    order: int
    framework: str
    status: str
    """"ok", "differs", "unsupported", "timeout", "memory", "error" or "skipped"."""
    note: str = ""
    cold_seconds: float | None = None
    """The first call, in a process that has only started the framework."""
    warm_seconds: float | None = None
    """The median of the later calls."""
    compile_seconds: float | None = None
    """What the first call costs beyond a later one: tracing and compiling."""
    peak_bytes: int | None = None
    """How far the process's resident memory rose."""
