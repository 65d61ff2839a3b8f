"""Judge the indices of an argmax, a top-k or a sort by the scores that they select.

An index is valid if its score equals that of the right index, but for rounding. This holds however
many elements tie, which no sample of the valid orders could show.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

from gradoracle._core.arrays import Array
from gradoracle._derivatives.rewrite import Rewriter
from gradoracle._graph import evaluate
from gradoracle._graph.program import Program, Step, bind

RANKINGS = {"argmax", "argmin", "sort", "top_k"}
_MOVES = {"reshape", "squeeze", "slice", "rev", "transpose", "broadcast_in_dim", "gather"}
_MOVES |= {"convert_element_type", "copy"}


class Ranking(NamedTuple):
    """Where an integer output comes from."""

    program: Program
    source: Step
    """The argmax, top-k or sort."""
    axis: int
    places: np.ndarray | None
    """For each index, where its score lies along the axis, if the scores have been reordered."""
    moves: list[Step]
    """The steps that carry the indices from the source to the output."""

    def gaps(self, inputs: Sequence[Array], got: Array, right: Array) -> Array:
        """The score at each index in `got`, less that at the `right` one.

        It is infinite for an index that is out of range, or that a ranking holds twice.
        """

        def computed(slots: Sequence[int]) -> list[Array]:
            return Rewriter(self.program.only(slots))(*inputs)

        (scores,) = computed(self.source.inputs[:1])
        if self.places is not None:
            scores = jnp.take_along_axis(scores, self.places, self.axis)
        scores = jnp.moveaxis(scores, self.axis, -1)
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
        if step.name == "gather" and (table := _constant(program, step.inputs[0])) is not None:
            return _reordered(program, makers, step, table, moves)
        moves, slot = [step, *moves], step.inputs[0]
    if not step or step.name not in RANKINGS or slot != step.outputs[-1]:
        return None
    if step.name != "sort":
        axis = step.params["axes"][0] if "axes" in step.params else step.params.get("axis", -1)
        return Ranking(program, step, axis, None, moves)
    # A sort gives indices if it carries them along, and has no other floating key.
    floating = [k for k, type in enumerate(step.types) if type.dtype.kind not in "biu"]
    axis = step.params["dimension"]
    places = _inverse(_constant(program, step.inputs[-1]), axis) if floating == [0] else None
    return None if places is None else Ranking(program, step, axis, places, moves)


def _reordered(
    program: Program, makers: dict[int, Step], gather: Step, table: Array, moves: list[Step]
) -> Ranking | None:
    """Find a ranking of shuffled scores, whose indices `gather` looks up in the shuffle's table."""
    slot = gather.inputs[1]
    while (step := makers.get(slot)) and step.name in ("reshape", "select_n"):
        # `take_along_axis` wraps negative indices.
        slot = step.inputs[1 if step.name == "select_n" else 0]
    if not (inner := find(program, slot)) or not (shuffle := makers.get(inner.source.inputs[0])):
        return None
    is_alike = gather.params["dimension_numbers"].start_index_map == (inner.axis,)
    is_alike &= table.shape == shuffle.types[0].shape
    is_alike &= gather.types[0].shape == makers[slot].types[-1].shape
    if not is_alike or (places := _inverse(table, inner.axis)) is None:
        return None
    if inner.places is not None:
        places = np.take_along_axis(inner.places, places, inner.axis)
    return inner._replace(places=places, moves=[*inner.moves, *moves])


def _constant(program: Program, slot: int) -> np.ndarray | None:
    """A slot's value, if it does not depend on the inputs."""
    own = program.only([slot])
    if set(program.inputs) & {slot, *(k for step in own.steps for k in step.inputs)}:
        return None
    return np.asarray(evaluate.run(own, ())[0])


def _inverse(table: np.ndarray | None, axis: int) -> np.ndarray | None:
    """The inverse of a permutation along an axis, or None if the table is none."""
    if table is None:
        return None
    is_whole = np.moveaxis(np.sort(table, axis), axis, -1) == np.arange(table.shape[axis])
    return np.argsort(table, axis) if is_whole.all() else None
