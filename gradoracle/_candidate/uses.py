"""The ways in which training calls a kernel, none of which may change its gradients."""

from enum import Enum
from itertools import accumulate
from operator import mul
from typing import NamedTuple

from gradoracle._core.report import Cause
from gradoracle.adapters.base import Data

OFFSET_LAYOUTS = ("offset", "row-padded")
"""The layouts whose first element is not the first of their buffer."""
_PADDING = 8  # Elements after each row, which keep its alignment.
_NONE_IS_ZERO = "a cotangent that is None must act as zeros"


class Way(Enum):
    """A kind of call. Its value holds its name, and the cause and advice if it alone fails."""

    INPUTS = "{how} input{s} {positions}", Cause.LAYOUT, "wrong for an input laid out like this"
    COTANGENTS = "{how} cotangents", Cause.LAYOUT, "wrong for a cotangent laid out like this"
    DIFFERENTIATED = "differentiation", Cause.GRAD_MODE, "right only while no graph is recorded"
    FROZEN = "all frozen but input{s} {positions}", Cause.FROZEN_INPUT, "check needs_input_grad"
    UNUSED = "a loss on output{s} {positions} alone", Cause.UNUSED_OUTPUT, _NONE_IS_ZERO
    UNDEFINED = "passed as None", Cause.UNUSED_OUTPUT, _NONE_IS_ZERO
    ALIASED = (
        "one array as inputs {positions}",
        Cause.ALIASING,
        "its gradient must be the sum of those that separate copies get",
    )
    INTERLEAVED = (
        "another forward pass before the backward pass",
        Cause.INTERLEAVING,
        "calls share state; does the forward keep something in a global or a reused buffer?",
    )
    HELD = "a later call", Cause.INTERLEAVING, "it overwrites the gradient that it returned before"
    ACCUMULATED = (
        "accumulation into .grad over two steps",
        Cause.ACCUMULATION,
        "the backward writes to .grad itself, or returns memory that it uses for something else",
    )
    CHECKPOINTED = (
        "a reentrant checkpoint",
        Cause.CHECKPOINT,
        "wrong if the forward first runs without gradients, and again inside the backward pass",
    )
    SCALED = (
        "cotangents scaled by 2**{how}",
        Cause.COTANGENT_SCALE,
        "not proportional to the cotangent; look for a cast to float16, a clamp or an epsilon",
    )
    MASKED = (
        "cotangents that are 0 in places",
        Cause.MASKED_COTANGENT,
        "wrong under a masked loss; does it skip a row of zeros, or divide by that row's size?",
    )
    BATCHED = "batched cotangents", Cause.BATCHING, "the backward is wrong under vmap"
    BATCHED_FORWARD = "batched tangents", Cause.BATCHING, "forward mode is wrong under vmap"
    MIXED = (
        "forward mode over reverse mode",
        Cause.FORWARD_OVER_REVERSE,
        "the forward derivative of the backward pass is wrong",
    )
    SHARED = "a second backward pass", Cause.IN_PLACE, "the backward overwrites what it saved"
    REPEATED = (
        "a repeated call",
        Cause.NOT_REPEATABLE,
        "the first call was right; is a buffer not cleared, or is there a race?",
    )

    def __init__(self, title: str, cause: Cause, advice: str) -> None:
        self.title, self.cause, self.advice = title, cause, advice


class Use(NamedTuple):
    """One departure from the plain call."""

    way: Way
    how: str = ""
    """A layout's name, a scale's exponent, or "copies" for equal arrays in place of aliases."""
    positions: tuple[int, ...] = ()
    asked: bool = False
    """Whether the caller asked for it, so that a check which cannot make it does not pass."""

    def __str__(self) -> str:
        positions = ", ".join(map(str, self.positions))
        s = "s" if len(self.positions) > 1 else ""
        return self.way.title.format(how=self.how, positions=positions, s=s)


def laid_out(data: Data, layout: str) -> Data:
    """Give an array the strides of a named layout."""
    shape = list(data.values.shape)
    axes, step = list(range(len(shape))), 1
    long = [axis for axis in axes if shape[axis] > 1]
    if not long or not data.values.size or layout in ("contiguous", "offset"):
        return data._replace(strides=None)
    if layout == "broadcast":
        return data._replace(strides=(0,) * len(shape))
    if layout == "row-padded":
        shape[-1] += _PADDING * (len(shape) > 1)
    elif layout == "strided" or len(long) == 1:
        axes, step = axes[::-1], 2
    elif layout == "permuted" and len(long) > 2:  # As attention's heads and tokens often are.
        axes[long[-3]], axes[long[-2]] = long[-2], long[-3]
    elif len(shape) >= 4 and 1 in long[:-1]:  # Channels last, also for a batch of one image.
        axes.append(axes.pop(1))
    else:
        axes[long[-2]], axes[long[-1]] = long[-1], long[-2]
    strides = dict(zip(axes[::-1], accumulate((shape[k] for k in axes[::-1]), mul, initial=step)))
    return data._replace(strides=tuple(strides[k] for k in range(len(shape))))
