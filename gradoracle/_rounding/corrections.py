"""Find the *corrections* of a derivative: sums that are spread again and taken from their terms."""

import math

from gradoracle._core.arrays import Shape
from gradoracle._graph.program import Program, Step

ADDITIONS = ("add", "add_any", "sub")
_FACTORS = ("convert_element_type", "div", "mul", "neg", "select_n")
_REACH = 8
"""How many steps are followed from a sum. It only saves time."""


def is_correction(step: Step, terms: int, program: Program) -> bool:
    """Whether a step is a sum, over this many terms in all, that a kernel may get another way.

    Autodiff's sum cancels the errors of its own terms. A kernel's need not: FlashAttention takes
    softmax's from the output, and a variance leaves its own out, since it is 0. So such a sum gets
    a second, independent error, as large as its first.
    """
    (slot, *_), shape = step.outputs, step.types[0].shape
    if step.name != "reduce_sum" or terms == math.prod(shape) or slot not in program.spread_again:
        return False
    return not _is_mixed(program, slot, shape, shape, _REACH)


def _is_mixed(program: Program, slot: int, whole: Shape, own: Shape, reach: int) -> bool:
    """Whether copies of a sum's elements go straight into a sum over different ones.

    So they do in a CRF and in Sinkhorn's iteration. Nothing cancels there, and a second error would
    double the variance at every step. The slot has the shape `whole`, and `own` has 1 along the
    axes of the copies.
    """
    for step in program.readers[slot] if reach else ():
        shape = step.types[0].shape
        is_same_size = math.prod(shape) == math.prod(own)
        if step.name == "reduce_sum" and own != whole:
            if any(own[axis] > 1 for axis in step.params["axes"]):
                return True
            continue
        if step.name == "broadcast_in_dim":
            kept = dict(zip(step.params["broadcast_dimensions"], own))
            following = tuple(kept.get(axis, 1) for axis in range(len(shape)))
        elif is_same_size and step.name in (*ADDITIONS, "reduce_sum", "reshape", "squeeze"):
            following = shape
        elif step.name in _FACTORS:
            following = own or (1,) * len(shape)
        else:
            continue
        if _is_mixed(program, step.outputs[0], shape, following, reach - 1):
            return True
    return False
