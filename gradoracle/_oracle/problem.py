"""`Problem`: feed a case's arrays to the program of its derivatives, and read the results."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from gradoracle._core.arrays import Index
from gradoracle._core.case import Case, Part
from gradoracle._core.formats import (
    FLOAT16,
    Format,
    format_of,
    is_floating,
    parse_precision,
    widen,
)
from gradoracle._derivatives.definition import Derivatives
from gradoracle._graph.types import Array, Namespace
from gradoracle._rounding import Arithmetic, ErrorInterpreter, Tracked
from gradoracle._rounding.tracked import magnitude, quadrature


class Reading(NamedTuple):
    """The value and σ of one part."""

    value: Any
    stable: Any
    """σ if the kernel uses the numerically stable formula."""
    sigma: Any
    """The largest σ under any accepted formula."""


@dataclass(frozen=True, eq=False)
class Problem:
    """A case with the program of its derivatives. `claimed` is the caller's `precision`."""

    derivatives: Derivatives
    case: Case
    claimed: Format | None

    @classmethod
    def of(cls, derivatives: Derivatives, case: Case) -> "Problem":
        """Make the problem for a case, in the precision that the case names."""
        return cls(derivatives, case, parse_precision(case.precision) if case.precision else None)

    def arithmetic(self, part: Part) -> Arithmetic:
        """Return the arithmetic in which a kernel is assumed to compute a part."""
        return Arithmetic(self.case.format_of(part), self.claimed, self.case.strict)

    def arrays(self) -> list[np.ndarray]:
        """The program's arguments, in their own dtypes."""
        vectors = (*self.case.cotangents, *self.case.tangents)
        return [*self.case.inputs, *(v for entry in vectors for v in entry)]

    def numbers(
        self, interpreter: ErrorInterpreter, values: Sequence[Array], zero_vectors: bool
    ) -> list[Tracked]:
        """Wrap the program's arguments. With `zero_vectors`, zeros in cotangents are structural."""
        case, numbers = self.case, []
        heads = range(len(case.inputs), len(case.inputs) + case.outputs * bool(case.cotangents))
        for k, (array, value) in enumerate(zip(self.arrays(), values, strict=True)):
            number = Tracked(value, active=k in case.wrt, derivative=k >= len(case.inputs))
            if is_floating(array.dtype):
                held = interpreter.arithmetic.target if k in heads else case.format_of_array(array)
                number.format = held
                if interpreter.track_error:
                    number.sigma = _loading_error(interpreter, value, format_of(array.dtype), held)
                if interpreter.track_zeros and zero_vectors and number.derivative:
                    number.zero = value == 0
            numbers.append(number)
        return numbers

    def read(
        self,
        interpreter: ErrorInterpreter,
        values: Sequence[Array] | None = None,
        *,
        zero_vectors: bool = True,
    ) -> dict[Part, Reading]:
        """Run the program. If σ is not tracked, only the stable formula is computed."""
        xp, parts = interpreter.xp, self.derivatives.parts
        values = values or [widen(array) for array in self.arrays()]
        program = self.derivatives.program if interpreter.track_error else self.derivatives.stable
        results = interpreter.run(program, self.numbers(interpreter, values, zero_vectors))
        readings = {}
        for k, part in enumerate(parts):
            first, *others = results[k :: len(parts)]
            shape = values[0].shape if self.derivatives.elementwise else first.value.shape
            whole = shape and first.value.shape == shape
            value = first.value if whole else xp.broadcast_to(first.value, shape)
            if not interpreter.track_error:
                readings[part] = Reading(value, None, None)
                continue
            sigma = stable = _stored(interpreter, value, first.sigma)
            for other in others:
                if other is not first and other.sigma is not None:
                    sigma = xp.maximum(sigma, _finite_sigma(xp, other))
            readings[part] = Reading(value, stable, sigma)
        return readings

    def subset(self, index: Index | tuple[np.ndarray, ...] | None) -> "Problem":
        """Return the problem for some elements of an elementwise problem."""
        return replace(self, case=self.case.map_arrays(lambda array: array[index]))


def _loading_error(
    interpreter: ErrorInterpreter, value: Array, stored: Format, held: Format
) -> Array | None:
    """Return an input's σ. It is exact unless a kernel flushes it to 0 or casts it down."""
    held = interpreter.arithmetic.claimed or held
    size = interpreter.xp.asarray(abs(value))
    if held.unit > stored.unit:
        return size * held.unit + interpreter.xp.minimum(size, held.floor)
    if stored is FLOAT16 or (interpreter.xp is np and size.min(initial=np.inf) >= stored.floor):
        return None
    flushed = interpreter.xp.where(size < stored.floor, size, 0.0)
    return None if interpreter.xp is np and not flushed.any() else flushed


def _finite_sigma(xp: Namespace, other: Tracked) -> Array:
    """Return the σ of an alternative formula, or 0 where that formula is not finite."""
    finite = xp.isfinite(other.value) & xp.isfinite(other.sigma)
    return other.sigma if xp is np and finite.all() else xp.where(finite, other.sigma, 0.0)


def _stored(interpreter: ErrorInterpreter, value: Array, sigma: Array | None) -> Array:
    """Add the final rounding and underflow of a result to its σ."""
    xp, arithmetic = interpreter.xp, interpreter.arithmetic
    last = magnitude(value) * arithmetic.target.unit
    if sigma is None:
        return last + arithmetic.target.floor
    if arithmetic.claimed:
        return quadrature(xp, sigma, last) + arithmetic.target.floor
    return xp.maximum(sigma, last) + arithmetic.target.floor
