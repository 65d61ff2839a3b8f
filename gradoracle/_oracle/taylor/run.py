"""Run a case in Taylor mode: broadcast it, evaluate it in blocks, and sum the gradients back."""

from dataclasses import replace
from itertools import repeat

import numpy as np

from gradoracle._core.case import Case, Part
from gradoracle._core.formats import FLOAT64, widen
from gradoracle._core.thresholds import ELEMENT_SIGMAS
from gradoracle._derivatives.definition import Definition
from gradoracle._graph.program import Program
from gradoracle._graph.settings import own_settings
from gradoracle._oracle import answer, passes
from gradoracle._oracle.blocks import blocks
from gradoracle._oracle.devices import CPU, Device
from gradoracle._oracle.problem import Problem
from gradoracle._oracle.taylor.expand import expand
from gradoracle._oracle.taylor.screen import Screen
from gradoracle._oracle.taylor.tape import Declined

_LIVE_ELEMENTS = 2**23
"""How many intermediate numbers a block may hold at once."""
_CACHED_BLOCK = 2**13
_NEGLIGIBLE = 1e-9


@own_settings()
def values(definition: Definition, case: Case, device: Device = CPU) -> dict[Part, np.ndarray]:
    """The values and input gradients, as `answer.values` gives them. Raises `Declined`."""
    shape = _common_shape(definition, case)
    ones = all(np.all(v == 1) for entry in case.cotangents for v in entry)
    spread = replace(case, cotangents=() if ones else case.cotangents, elementwise=True)
    derivatives = expand(definition, spread)
    spread = spread.map_arrays(lambda array: np.broadcast_to(widen(array), shape))
    largest = _CACHED_BLOCK if not device.pinned else _LIVE_ELEMENTS
    size = int(np.clip(_LIVE_ELEMENTS // _width(derivatives.program), 2**8, largest))

    found = {}
    for part in derivatives.parts:
        like = case.inputs[part.wrt or 0] if part.order else definition.outputs[part.output or 0]
        found[part] = np.empty(spread.inputs[0].size, complex if like.dtype.kind == "c" else float)
    problem, screen = Problem(derivatives, spread, spread.claimed), Screen(derivatives.program)
    trusted = np.zeros(spread.inputs[0].size, bool)
    if not device.pinned:
        for place, block in blocks(problem, size):
            arrays, trusted[place] = screen(block)
            for part, array in zip(derivatives.parts, arrays):
                found[part][place] = array
    if (index := np.flatnonzero(~trusted)).size:
        doubtful = problem.subset(np.unravel_index(index, shape) if shape else None)
        for place, block in blocks(doubtful, size):
            settled = answer.values(derivatives, block.case, device)
            for part, array in _with_roots(block, settled).items():
                found[part][index[place]] = array
    shapes = {part: case.inputs[part.wrt].shape for part in found if part.wrt is not None}
    return {p: _summed(array.reshape(shape), shapes.get(p, shape)) for p, array in found.items()}


def _with_roots(problem: Problem, found: dict[Part, np.ndarray]) -> dict[Part, np.ndarray]:
    """Restore the derivatives that became NaN, for want of a correct digit, by being near 0.

    High derivatives are large. The twelfth of arctan at 1 is 0 to within 1e-8, which is as good as
    exact beside an eleventh of 56,700.
    """
    if not any(np.isnan(array).any() for array in found.values()):
        return found
    with np.errstate(all="ignore"):
        result, case = passes.run([problem], passes.Options())[0], problem.case
        for part, (value, _, sigma, *_) in result.readings.items():
            if part.order > 1:
                lower = [abs(found[part._replace(order=part.order - 1, wrt=i)]) for i in case.wrt]
                vector = case.cotangents[part.order - 1] if case.cotangents else repeat(1.0)
                scale = sum(gradient * abs(v) for gradient, v in zip(lower, vector))
                root = ELEMENT_SIGMAS * sigma < _NEGLIGIBLE * scale
                root = root & ~result.opened if result.is_open else root
                found[part] = np.where(root & np.isnan(found[part]), value, found[part])
    return found


def _common_shape(definition: Definition, case: Case) -> tuple[int, ...]:
    """The shape that the inputs broadcast to, which must be that of every output."""
    try:
        shape = np.broadcast_shapes(*(x.shape for x in case.inputs))
    except ValueError:
        raise Declined("its inputs do not broadcast together") from None
    if not definition.elementwise and any(y.shape != shape for y in definition.outputs):
        raise Declined("an output has another shape than the inputs")
    return shape


def _width(program: Program) -> int:
    """The most slots that are in use at once."""
    changes = [len(s.outputs) - len(dead) for s, dead in zip(program.steps, program.last_uses)]
    return len(program.inputs) + len(program.constants) + int(np.cumsum([0, *changes]).max())


def _summed(terms: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """The gradient of an input that was broadcast. NaN where the sum leaves no correct digit."""
    if terms.shape == shape:
        return terms
    padded = (1,) * (terms.ndim - len(shape)) + shape
    axes = tuple(k for k, size in enumerate(padded) if size == 1)
    with np.errstate(all="ignore"):
        total, sigma = terms.sum(axes), FLOAT64.unit * abs(terms).sum(axes)
        lost = ELEMENT_SIGMAS * sigma > np.maximum(abs(total), _NEGLIGIBLE)
    return np.where(lost, np.nan, total).reshape(shape)
