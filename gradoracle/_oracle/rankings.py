"""Judge the indices of an argmax, a top-k or a sort by the scores that they select.

An index is valid if its score equals that of the right index, but for rounding. This holds however
many elements tie, which no sample of the valid orders could show.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import jax.numpy as jnp

from gradoracle._core.arrays import Array
from gradoracle._derivatives.rewrite import Rewriter
from gradoracle._graph.program import Program, Step, bind

RANKINGS = {"argmax", "argmin", "sort", "top_k"}
_MOVES = {"reshape", "squeeze", "slice", "rev", "transpose", "broadcast_in_dim", "gather"}
_MOVES |= {"convert_element_type", "copy"}


class Ranking(NamedTuple):
    """Where an integer output comes from."""

    program: Program
    source: Step
    axis: int
    is_reversed: bool
    """Whether the scores are in the opposite order to their indices, as in a descending sort."""
    moves: list[Step]
    """The steps that carry the indices from the source to the output."""

    def gaps(self, inputs: Sequence[Array], got: Array, right: Array) -> Array:
        """The score at each index in `got`, less that at the `right` one.

        It is infinite for an index that is out of range, or that a ranking holds twice.
        """

        def computed(slots: Sequence[int]) -> list[Array]:
            return Rewriter(self.program.only(slots))(*inputs)

        (scores,) = computed(self.source.inputs[:1])
        scores = jnp.moveaxis(scores, self.axis, -1)[..., :: -1 if self.is_reversed else 1]
        *others, length = scores.shape
        starts = length * jnp.arange(math.prod(others)).reshape(others)
        if self.source.name in ("sort", "top_k"):
            starts = jnp.expand_dims(starts, self.axis)
        starts = jnp.broadcast_to(starts, self.source.types[-1].shape)
        for step in self.moves:
            if step.name != "convert_element_type":
                (starts,) = bind(step, starts, *computed(step.inputs[1:]))
        chosen, wanted = starts + jnp.clip(got, 0, length - 1), starts + right
        counts = [jnp.bincount(k.ravel(), length=scores.size)[k] for k in (chosen, wanted)]
        is_invalid = (got < 0) | (got >= length) | (counts[0] > counts[1])
        return jnp.where(is_invalid, jnp.inf, scores.ravel()[chosen] - scores.ravel()[wanted])


def find(program: Program, slot: int) -> Ranking | None:
    """The ranking of floating scores whose indices a slot holds, if it holds nothing else."""
    makers = {output: step for step in program.steps for output in step.outputs}
    moves: list[Step] = []
    while (step := makers.get(slot)) and step.name in _MOVES and step.types[0].dtype.kind in "iu":
        moves, slot = [step, *moves], step.inputs[0]
    if not step or step.name not in RANKINGS or slot != step.outputs[-1]:
        return None
    if step.name != "sort":
        axis = step.params["axes"][0] if "axes" in step.params else step.params.get("axis", -1)
        return Ranking(program, step, axis, is_reversed=False, moves=moves)
    # A sort gives indices if it carries them along, and has no other floating key.
    axis, carried = step.params["dimension"], makers.get(step.inputs[-1])
    is_reversed = bool(
        carried and carried.name == "rev" and carried.params["dimensions"] == (axis,)
    )
    carried = makers.get(carried.inputs[0]) if carried and is_reversed else carried
    counts_along = carried and carried.name == "iota" and carried.params["dimension"] == axis
    floating = [k for k, type in enumerate(step.types) if type.dtype.kind not in "biu"]
    return (
        Ranking(program, step, axis, is_reversed, moves)
        if counts_along and floating == [0]
        else None
    )
