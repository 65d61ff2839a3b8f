"""Each derivative of a case, in its product with a direction, as the slope of one function.

Order 1 is the slope of the definition. A higher order is that of the candidate's order below.
Complex arrays follow PyTorch's convention here, in which they are simply pairs of real numbers.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import lru_cache

import numpy as np

from gradoracle._candidate.candidate import Candidate
from gradoracle._core.answers import BlackBox
from gradoracle._core.arrays import to_data
from gradoracle._core.case import Case, Part
from gradoracle._core.formats import FLOAT64, widen
from gradoracle._witness.slopes import Line, slope

Arrays = Sequence[np.ndarray]
Direction = Mapping[Part, np.ndarray]
"""An array for each of some parts of one order. In forward mode they share their input."""
_REMEMBERED_BYTES = 2**25
_NEARBY, _NEARBY_ERROR = 2**-4, 1e-3
"""A relative step, and the error of a gradient there that PyTorch's gradcheck would allow."""


def wide(array: object) -> np.ndarray:
    """An array on the host, with 64 bits if it is floating."""
    return widen(np.asarray(array))


def product(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """The terms of the inner product of two arrays, which may be complex."""
    return np.ravel((a * b.conj()).real)


def remembering(run: Callable[[Arrays], list[np.ndarray]]) -> Callable[[Arrays], list[np.ndarray]]:
    """Keep some of a function's results, since both sets of cotangents take the same steps."""
    known: dict[tuple[bytes, ...], list[np.ndarray]] = {}

    def call(inputs: Arrays) -> list[np.ndarray]:
        if (size := sum(x.nbytes for x in inputs)) * 2**8 > _REMEMBERED_BYTES:
            return run(inputs)
        if (outputs := known.get(key := tuple(x.tobytes() for x in inputs))) is None:
            outputs = run(inputs)
            if (len(known) + 1) * (size + sum(y.nbytes for y in outputs)) < _REMEMBERED_BYTES:
                known[key] = outputs
        return outputs

    return call


class Lines:
    """Makes the lines of a case, which has one set of cotangents."""

    def __init__(
        self, case: Case, box: BlackBox, candidate: Candidate | None, values: Arrays
    ) -> None:
        self.case, self.box, self.candidate, self.values = case, box, candidate, values
        self.inputs = list(map(wide, case.inputs))

    def converted(self, part: Part, array: np.ndarray) -> np.ndarray:
        """Convert a derivative between the case's convention and PyTorch's."""
        return array if self.case.conjugate or part.mode == "forward" else array.conj()

    def origin(self, part: Part) -> np.ndarray | None:
        """The array that a gradient is taken with respect to. None in forward mode."""
        if part.mode == "forward":
            return None
        if part.wrt is not None:
            return self.inputs[part.wrt]
        return wide(self.case.cotangents[0][part.output or 0])

    def along(self, direction: Direction) -> Callable[[float], np.ndarray]:
        """Some terms at each t. Their sum's slope at 0 is the product of parts and direction."""
        part = next(iter(direction))
        terms = self._forward(direction) if part.mode == "forward" else self._reverse(direction)

        @lru_cache(maxsize=3)
        def guarded(t: float) -> np.ndarray:
            try:
                return np.concatenate(terms(t))
            except Exception:  # A step may leave the function's domain, or change a shape.
                return np.full(1, np.nan)

        return guarded

    def line(self, direction: Direction, x: float = 1.0) -> Line:
        """The same as a `Line`. Its steps are relative to `x`, at which it starts."""
        terms = self.along(direction)
        base = terms(0.0)
        finite = np.isfinite(base)

        def change(moved: float) -> tuple[float, float]:
            new = terms(moved - x)
            if new.shape != base.shape:
                return np.nan, np.nan
            # Subtracting before summing keeps a large output from drowning a small one.
            differs = (new != base) & (finite | np.isfinite(new))
            return (new - base)[differs].sum(), abs(new[differs]).sum()

        scale = abs(base[finite]).max() if finite.any() else np.nan
        return Line(change, x, 2 * FLOAT64.unit, float(scale))

    def is_right_nearby(self, direction: Direction) -> bool:
        """Whether, a step along a direction, the candidate's gradient is still the true slope.

        Only then are its differences the next order. A step that cannot be taken shows nothing.
        """
        steps = {part.wrt or 0: d for part, d in direction.items()}
        try:
            inputs = self._moved(steps, _NEARBY)
            moved = replace(self.case, inputs=tuple(inputs))
            there = Lines(moved, self.box, self.candidate, self.box.run(inputs))
            found = dict(zip(self.case.wrt, self._derived(inputs, self.case.cotangents[:1], None)))
        except Exception:
            return True
        terms = np.concatenate(
            [product(self.converted(p, found[p.wrt or 0]), d) for p, d in direction.items()]
        )
        size = float(np.linalg.norm(terms))
        true, error = slope(there.line(direction), size or None)
        return not abs(true - terms.sum()) > 4 * error + _NEARBY_ERROR * size

    def _outputs(self, inputs: Arrays, t: float) -> list[np.ndarray]:
        outputs = self.box.run(inputs) if t else self.values
        if [y.shape for y in outputs] != [y.shape for y in self.values]:
            raise ValueError("the outputs have other shapes")
        kept = zip(outputs, self.box.differentiated or (), strict=True)
        return [y if has_gradient else np.zeros_like(y) for y, has_gradient in kept]

    def _derived(self, inputs: Arrays, vectors: Sequence[Arrays], forward: int | None) -> Arrays:
        assert self.candidate  # Recorded results have only the first order.
        job, device = self.candidate.job, self.candidate.job.inputs[self.case.wrt[0]].device
        job = job._replace(
            inputs=[
                to_data(x, device=old.device) if i in job.wrt else old
                for i, (x, old) in enumerate(zip(inputs, job.inputs))
            ],
            vectors=[[to_data(wide(v), device=device) for v in entry] for entry in vectors],
            forward=forward,
            shared=None,
        )
        found = self.candidate.adapter.evaluate(job)
        return [np.zeros(()) if y is None else np.array(y.values) for y in found]

    def _moved(self, steps: Mapping[int, np.ndarray], t: float) -> Arrays:
        return [
            np.asarray(x + t * steps[i]) if i in steps else x for i, x in enumerate(self.inputs)
        ]

    def _reverse(self, direction: Direction) -> Callable[[float], Arrays]:
        part, cotangents = next(iter(direction)), self.case.cotangents
        steps = {p.wrt: d for p, d in direction.items() if p.wrt is not None}
        head_steps = {p.output: d for p, d in direction.items() if p.wrt is None}
        weights = [self.converted(part, wide(v)) for v in cotangents[part.order - 1]]

        def terms(t: float) -> Arrays:
            inputs = self._moved(steps, t)
            if part.order == 1:
                return list(map(product, self._outputs(inputs, t), weights))
            heads = [wide(v) + t * head_steps.get(k, 0) for k, v in enumerate(cotangents[0])]
            lower = self._derived(inputs, [heads, *cotangents[1 : part.order - 1]], None)
            return list(map(product, lower, weights))

        return terms

    def _forward(self, direction: Direction) -> Callable[[float], Arrays]:
        part, tangents = next(iter(direction)), self.case.tangents
        pairs = zip(self.case.wrt, tangents[part.order - 1])
        steps = {i: wide(v) for i, v in pairs if part.order > 1 or i == part.wrt}

        def terms(t: float) -> Arrays:
            inputs = self._moved(steps, t)
            if part.order == 1:
                lower: Arrays = self._outputs(inputs, t)
            else:
                lower = self._derived(inputs, tangents[: part.order - 1], part.wrt)
            return [product(lower[p.output or 0], d) for p, d in direction.items()]

        return terms
