"""Run an assembled program: in tiles if it is large, and compiled if that pays."""

import math
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, fields, replace
from functools import lru_cache, reduce
from operator import or_
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from tqdm import tqdm

from gradoracle._core.blocks import in_order
from gradoracle._graph import jax_compat
from gradoracle._graph.axes import Dimensions, Shape
from gradoracle._graph.program import Program
from gradoracle._graph.settings import own_settings
from gradoracle._graph.tiling import Tiling, tile
from gradoracle._oracle import constants
from gradoracle._oracle.assembly import POINTWISE
from gradoracle._rounding import ELEMENTWISE, ErrorInterpreter, Tracked
from gradoracle._rounding.tracked import quadrature
from gradoracle.adapters.jax import find_device


class Outcome(NamedTuple):
    """A program's results, and what the interpreter met on the way."""

    outputs: list[Tracked]
    opened: Any
    """Whether a branch is open: per element if the program is elementwise."""
    near_misses: Any
    """How many branches are open through rounding."""
    estimated: Any


@dataclass(frozen=True)
class Executor:
    """Runs programs with fresh copies of an interpreter. Arrays come and go as NumPy's."""

    interpreter: ErrorInterpreter
    device: str | None
    """Where JAX computes. None leaves it all to NumPy."""
    elementwise: bool

    def __call__(
        self, program: Program, inputs: Sequence[Tracked], nested: bool = False
    ) -> Outcome:
        if self.elementwise:  # The caller has cut it into blocks.
            return self._whole(program, inputs)
        limit = constants.HOST_TILE if self.device in (None, "cpu") else constants.DEVICE_TILE
        limit //= getattr(self.interpreter, "count", 0) + 1
        shapes = tuple(x.value.shape for x in inputs)
        if program.size.elements < limit or not (tiling := _tiling(program, shapes, limit)):
            return self._whole(program, inputs)
        known = dict(zip(program.inputs, inputs))
        known |= {slot: self.interpreter.constant(c) for slot, c in program.constants.items()}
        outcomes = []
        for part in (tiling.head, tiling.body, tiling.tail):
            given = [known[slot] for slot in part.inputs]
            tiled = part is tiling.body
            outcomes.append(
                self._tiles(tiling, given, nested) if tiled else self(part, given, nested)
            )
            known.update(zip(part.outputs, outcomes[-1].outputs))
        return _combined([known[slot] for slot in program.outputs], outcomes)

    def _tiles(self, tiling: Tiling, inputs: Sequence[Tracked], nested: bool) -> Outcome:
        body, tiles = tiling.body, tiling.tiles
        axes = [list(map(tiling.axis, slots)) for slots in (body.inputs, body.outputs)]

        def work(k: int) -> Outcome:
            place, program = tiles[k]
            with own_settings():
                return self(
                    program, [_cut(x, axis, place) for x, axis in zip(inputs, axes[0])], True
                )

        running: Iterable[Outcome] = map(work, range(len(tiles)))
        if not nested:
            running = in_order(work, len(tiles))
            running = tqdm(running, "gradoracle", len(tiles), leave=False, disable=None, delay=2)
        joined: list[Any] = [None] * len(body.outputs)
        outcomes = []
        for (place, _), outcome in zip(tiles, running, strict=True):
            for k, (y, axis) in enumerate(zip(outcome.outputs, axes[1])):
                joined[k] = (
                    _added(joined[k], y)
                    if axis is None
                    else _pasted(joined[k], y, axis, place, tiling.length)
                )
            outcomes.append(outcome._replace(outputs=[]))
        return _combined(joined, outcomes)

    def _whole(self, program: Program, inputs: Sequence[Tracked]) -> Outcome:
        small = (
            self.device == "cpu"
            and program.size.elements < constants.MIN_COMPILED_PIECE
            and "scan" not in program.names()
        )
        if self.device is None or small or not program.steps:
            return _interpret(
                self.interpreter.fresh(), program, [replace(x) for x in inputs], self.elementwise
            )
        device = find_device(self.device, "the oracle")
        with jax.default_device(device):
            outcome = self.function(program)(jax.device_put(list(inputs), device))
        return jax.tree.map(np.asarray, outcome)

    def function(self, program: Program) -> Callable[[list[Tracked]], Outcome]:
        """The program as a function of JAX arrays. A long one is not worth compiling whole."""
        interpreter, elementwise = replace(self.interpreter, xp=jnp), self.elementwise

        def run(inputs: list[Tracked]) -> Outcome:
            return _interpret(interpreter.fresh(), program, inputs, elementwise)

        if program.size.steps > constants.MAX_COMPILED_STEPS and not elementwise:
            return run
        settings = [getattr(interpreter, field.name) for field in fields(interpreter)]
        options = jax_compat.cpu_compiler_options() if str(self.device).startswith("cpu") else {}
        key = (
            program.key,
            elementwise,
            *options,
            *(s for s in settings if isinstance(s, Hashable)),
        )
        return _compiled(key).setdefault(None, jax.jit(run, compiler_options=options))


@lru_cache(maxsize=constants.COMPILED_PROGRAMS)
def _compiled(key: Hashable) -> dict[None, Callable[[list[Tracked]], Outcome]]:
    """A place for a program's jitted function, which an equal program finds again."""
    return {}


@lru_cache(maxsize=32)
def _tiling(program: Program, shapes: tuple[Shape, ...], limit: int) -> Tiling | None:
    largest = max((math.prod(t.shape) for step in program.steps for t in step.types), default=0)
    # Tiles of a program whose steps are mostly small would only multiply the cost of each step.
    _, executed, elements = program.size
    limit = max(limit, largest * executed * constants.MIN_TILED_STEP // max(elements, 1))
    if largest < 2 * limit:
        return None
    return tile(Dimensions(program, shapes, ELEMENTWISE | POINTWISE), limit)


def _interpret(
    interpreter: ErrorInterpreter, program: Program, inputs: list[Tracked], elementwise: bool
) -> Outcome:
    outputs = interpreter.run(program, inputs)
    if elementwise:
        return Outcome(outputs, reduce(or_, interpreter.branches.values(), np.False_), 0, False)
    count, near_misses = interpreter.openings()
    return Outcome(outputs, count > 0, near_misses, interpreter.estimated)


def _combined(outputs: list[Tracked], outcomes: Sequence[Outcome]) -> Outcome:
    _, opened, near_misses, estimated = zip(*outcomes)
    return Outcome(outputs, np.any(opened), sum(near_misses), any(estimated))


def _index(axis: int, rank: int, place: slice) -> tuple[Any, ...]:
    """Counted from the end, so that it also fits an array of runs."""
    return (..., place, *[slice(None)] * (rank - axis - 1))


def _cut(x: Tracked, axis: int | None, place: slice) -> Tracked:
    if axis is None:
        return x
    index, shape = _index(axis, x.value.ndim, place), x.value.shape
    sigma, zero = (
        None if a is None else np.broadcast_to(a, shape)[index] for a in (x.sigma, x.zero)
    )
    runs = None if x.runs is None else x.runs[index]
    return replace(x, value=x.value[index], sigma=sigma, runs=runs, zero=zero)


def _pasted(whole: Tracked | None, y: Tracked, axis: int, place: slice, length: int) -> Tracked:
    """Write a tile into its place. A tile may lack errors that another has."""
    index = _index(axis, y.value.ndim, place)
    if whole is None:
        shape = (*y.value.shape[:axis], length, *y.value.shape[axis + 1 :])
        whole = replace(y, value=np.empty(shape, y.value.dtype), sigma=None, runs=None, zero=None)
    whole.value[index] = y.value
    for name in ("sigma", "zero"):
        if (piece := getattr(y, name)) is not None:
            if getattr(whole, name) is None:
                setattr(whole, name, np.zeros(whole.value.shape, np.result_type(piece)))
            getattr(whole, name)[index] = piece
    if whole.runs is None and y.runs is not None:
        whole.runs = np.repeat(whole.value[None], len(y.runs), 0)
    if whole.runs is not None:
        whole.runs[index] = y.value if y.runs is None else y.runs
    return whole


def _added(total: Tracked | None, y: Tracked) -> Tracked:
    """Add a tile's partial sum to those before it."""
    if total is None:
        return y
    runs = None
    if total.runs is not None or y.runs is not None:
        runs = np.add(*(x.value if x.runs is None else x.runs for x in (total, y)))
    zero = None if total.zero is None or y.zero is None else total.zero & y.zero
    sigma = quadrature(np, total.sigma, y.sigma)
    return replace(y, value=total.value + y.value, sigma=sigma, runs=runs, zero=zero)
