"""The inputs of a timing (`Work`) and its result (`Row`)."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

ORACLE = "gradoracle"
JITTED = "jax.jit"


class BenchOptions(NamedTuple):
    """What all rows of a bench have in common."""

    order: int
    frameworks: Sequence[str]
    device: str | None = None
    timeout: float = 60.0
    dtype: str = "float64"
    candidate: str | None = None
    in_place: bool = False

    @property
    def judged(self) -> bool:
        """Whether each row gets a verdict, in place of a quick test of float64 agreement."""
        return self.candidate is not None or self.dtype != "float64"

    @property
    def contenders(self) -> list[tuple[str, str | None]]:
        """The framework and the candidate of each row of one order."""
        # NumPy runs a candidate's pair of functions, and has no gradients of its own.
        own = [(name, None) for name in (ORACLE, *self.frameworks) if name != "numpy"]
        return [*own, *((name, self.candidate) for name in self.frameworks if self.candidate)]


class Work(NamedTuple):
    """An operator's inputs, and a cotangent for each order. Floating arrays are held in float64."""

    op: str
    inputs: tuple[np.ndarray, ...]
    params: dict[str, Any]
    wrt: tuple[int, ...]
    cotangents: tuple[tuple[np.ndarray, ...], ...] | None
    """None stands for ones, in the shape of the inputs."""
    defaults: dict[str, Any] | None = None
    """The definition's default arguments."""
    dtype: str = "float64"
    """The dtype in which the frameworks compute. It holds every number of the arrays exactly."""
    in_place: bool = False
    """Whether the candidate may overwrite its arguments."""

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
    candidate: str | None = None
    """The user's kernel as "module:function". None stands for the framework's own operator."""
    verdict: str | None = None
    """What `compare` says of the same inputs up to this order, if the bench asks it."""

    @property
    def label(self) -> str:
        """What was timed, for the table and the plot."""
        if self.candidate is None:
            return self.framework
        return f"{self.candidate.rpartition(':')[2]} ({self.framework})"
