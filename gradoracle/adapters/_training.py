"""Requests to call a kernel as training does, and what adapters share in serving them."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import fields, is_dataclass
from typing import Any, NamedTuple

import numpy as np

from ._jobs import Data

DECOY_FACTOR = 0.75
"""Another call's inputs are the real ones reversed and times this, which keeps most domains."""


class TrainingStep(NamedTuple):
    """One backward pass."""

    cotangents: Sequence[Data | None]
    """None stands for an output that the loss does not use. If all are None, the backward pass
    still runs, and gets no cotangent."""
    scale: float = 1.0
    """A power of two that multiplies the cotangents, and then divides the gradients."""
    values: bool = True
    """Whether to return the outputs too, as they are just before the backward pass."""
    offset: bool = False
    """Whether the cotangents start some way into their buffers."""
    fresh: bool = False
    """Whether to run the forward pass again, rather than reuse the previous step's graph."""
    interleaved: bool = False
    """Whether a forward pass on other inputs comes between this one's forward and backward."""
    accumulated: bool = False
    """Whether this step and the previous one, whose cotangents are 0, add into one `.grad`."""
    batched: bool = False
    """Whether to map the backward over the cotangents and their negatives, for the same result."""
    as_gradcheck: bool = False
    """Whether to map it as `torch.autograd.gradcheck` does, and not by `torch.vmap`."""
    held: bool = False
    """Whether to run nothing, and read again the arrays that the first step returned."""


class Usage(NamedTuple):
    """How to call a job's function. Without steps, it runs once and records no gradients."""

    steps: Sequence[TrainingStep] = ()
    aliased: Sequence[int] = ()
    """Positions that all get the array at the first of them."""
    offset: Sequence[int] = ()
    """The inputs that start some way into their buffers."""
    checkpointed: bool = False
    watched: bool = False
    """Whether to look for writes into the arguments, or without steps for integer outputs."""
    frozen_cotangents: bool = False
    """Above order 1, whether the first cotangents need no gradient, as in a gradient penalty."""


class StepOutcome(NamedTuple):
    """What one step gave. In bfloat16, `Data.values` may hold the bits as uint16."""

    values: Sequence[Data] = ()
    """Empty if the framework cannot show the outputs while it differentiates."""
    gradients: Sequence[Data | None] = ()
    written: Sequence[tuple[str, int]] = ()
    """What the kernel changed, with its position: "input", "cotangent", "saved", or "declared"
    for an input whose change the framework knows about."""


def leaves(result: Any) -> list[Any]:
    """The arrays in what a kernel returns, in JAX's order."""
    if is_dataclass(result) and not isinstance(result, (Mapping, type)):
        result = [getattr(result, field.name) for field in fields(result)]
    if isinstance(result, Mapping):
        result = [result[key] for key in sorted(result)]
    if isinstance(result, (list, tuple)):
        return [leaf for item in result for leaf in leaves(item)]
    return [result] if hasattr(result, "dtype") else []


def scaled(data: Data | None, factor: float) -> Any:
    """The same array times a number."""
    if data is None or factor == 1:
        return data
    with np.errstate(all="ignore"):
        values = data.values * factor
    is_numpy = isinstance(data.values, np.ndarray)
    return data._replace(values=np.asarray(values, data.values.dtype) if is_numpy else values)


def decoy(data: Data) -> Data:
    """An input for a forward pass whose only purpose is to disturb another."""
    if not data.floating:
        return data
    backward = (*[slice(None, None, -1)] * data.values.ndim, ...)
    return scaled(data._replace(values=data.values[backward], strides=None), DECOY_FACTOR)


def same_bits(a: np.ndarray, b: np.ndarray) -> bool:
    """Whether two arrays are identical. This is fast in every dtype, and NaN equals NaN."""
    if a.shape != b.shape or a.itemsize != b.itemsize:
        return False
    if a.nbytes <= 2**16 or a.itemsize > 8:
        return a.tobytes() == b.tobytes()
    return bool((a.view(f"u{a.itemsize}") == b.view(f"u{a.itemsize}")).all())


def with_aliases(inputs: Sequence[Any], positions: Sequence[int]) -> list[Any]:
    """The inputs, with one and the same array at all of `positions`."""
    return [inputs[positions[0]] if i in positions else x for i, x in enumerate(inputs)]


def from_opposites(pair: Any) -> Any:
    """The result for a vector, from those for it and its negative. An error in either shows."""
    return pair[0] - (pair[0] + pair[1]) / 2
