"""What an adapter is asked for, and the form in which arrays reach it."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

MIXED, MIXED_COTANGENT = -1, -2
"""As `Job.forward`: forward mode over reverse mode, along the inputs or along the cotangents. The
tangents come last in `Job.vectors`."""
JOINT = -3
"""As `Job.forward`: forward mode along all of `wrt` at once."""


class Unsupported(Exception):
    """The framework declines this operator, order, mode or dtype."""


class Data(NamedTuple):
    """An array on its way into or out of a framework."""

    values: Any
    """The elements in NumPy. For bfloat16, which NumPy lacks, the same numbers as float32. An
    adapter with the usage "dlpack" may instead get a JAX array, and give one of its own."""
    dtype: str
    strides: tuple[int, ...] | None = None
    """The layout, counted in elements. None is row-major."""
    device: str | None = None
    """None is the adapter's device."""

    @property
    def floating(self) -> bool:
        """Whether the dtype is real or complex floating point."""
        return "float" in self.dtype or "complex" in self.dtype


class Job(NamedTuple):
    """A request for one derivative, of one order, at given inputs."""

    function: str | Callable[..., Any]
    """A catalogue name, for the framework's own operator, or a candidate, or "module:function"."""
    inputs: Sequence[Data]
    params: Mapping[str, Any]
    wrt: Sequence[int] = ()
    vectors: Sequence[Sequence[Data]] = ()
    """The cotangents or tangents, as one list for each order. In reverse mode the first list has
    one array per output. Every other list has one array per input in `wrt`."""
    forward: int | None = None
    """None for reverse mode. In forward mode, the input that the first order is taken along, or
    one of the constants above if the adapter has that usage."""
    conjugate: bool = False
    """Whether complex gradients are wanted in PyTorch's convention rather than JAX's."""
    shared: tuple[int, str] | None = None
    """A number of elements and a device. Larger results are wanted there, as `share` gives them."""
    batched: bool = False
    """Whether to map forward mode over the tangents and their negatives, for the same result."""
    made: list[Any] | None = None
    """If given, it receives the framework's arrays for the last of `vectors`."""
