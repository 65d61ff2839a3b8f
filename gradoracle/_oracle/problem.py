"""`Problem`: a case, the program of its derivatives, and the arithmetic to bound it in."""

from dataclasses import dataclass, replace
from enum import IntEnum

import numpy as np

from gradoracle._core.arrays import Index
from gradoracle._core.case import Case, Part
from gradoracle._core.formats import FLOAT16, Format, format_of, is_floating
from gradoracle._derivatives.definition import Derivatives
from gradoracle._rounding import Arithmetic
from gradoracle._rounding.boundary import Source


class Care(IntEnum):
    """How much time a large problem is given. A small one is always treated thoroughly."""

    QUICK = 0
    """Few runs of the textbook formulas alone, in float32 if the kernel has 16 bits."""
    PRECISE = 1
    """Few runs, but of every formula and in float64."""
    THOROUGH = 2
    """The same with more runs. Only this may blame a kernel."""


@dataclass(frozen=True, eq=False)
class Problem:
    """A case with the program of its derivatives. `claimed` is the format of every step."""

    derivatives: Derivatives
    case: Case
    claimed: Format | None
    device: str = "cpu"
    care: Care = Care.THOROUGH
    fused: bool = False
    """Whether 16-bit parts are held to `Arithmetic.fused`."""

    @classmethod
    def of(cls, derivatives: Derivatives, case: Case, device: str = "cpu") -> "Problem":
        """Make the problem for a case, in the precision that the case names."""
        return cls(derivatives, case, case.claimed.compute, device)

    @property
    def is_sampled(self) -> bool:
        """Whether σ is measured from runs. Rules alone serve a plain elementwise program better."""
        return self.derivatives.entangled or not self.derivatives.elementwise

    def parts(self) -> list[Part]:
        """The parts of the program that the case asks for. A probe may have fewer orders."""
        case = self.case
        return [
            part
            for part in self.derivatives.parts
            if part.order <= case.order and (part.mode == "reverse" or case.tangents)
        ]

    def arithmetic(self, part: Part) -> Arithmetic:
        """Return the arithmetic in which a kernel is assumed to compute a part."""
        format, (_, matmul, accumulate) = self.case.format_of(part), self.case.claimed
        fused = self.fused and format.is_half
        return Arithmetic(format, self.claimed, self.case.strict, fused, matmul, accumulate)

    def arrays(self) -> list[np.ndarray]:
        """The program's arguments, in their own dtypes."""
        vectors = (*self.case.cotangents, *self.case.tangents)
        return [*self.case.inputs, *(v for entry in vectors for v in entry)]

    def sources(self, arithmetic: Arithmetic, zero_vectors: bool) -> tuple[Source, ...]:
        """Describe each argument. With `zero_vectors`, zeros in cotangents are structural."""
        case, count = self.case, len(self.case.inputs)
        heads = range(count, count + case.outputs * bool(case.cotangents))

        def source(k: int, array: np.ndarray) -> Source:
            if not is_floating(array.dtype):
                return Source()
            held = arithmetic.target if k in heads else case.format_of_array(array)
            stored, vector = format_of(array.dtype), k >= count
            flushed = stored is not FLOAT16 and _has_subnormals(array)
            return Source(stored, held, k in case.wrt, vector, zero_vectors and vector, flushed)

        return tuple(source(k, array) for k, array in enumerate(self.arrays()))

    def subset(self, index: Index | None) -> "Problem":
        """Return the problem for some elements of an elementwise problem."""
        return replace(self, case=self.case.map_arrays(lambda array: array[index]))


def _has_subnormals(array: np.ndarray) -> bool:
    if array.dtype.kind == "c":
        return _has_subnormals(array.real) or _has_subnormals(array.imag)
    unsigned = f"uint{8 * array.itemsize}"
    normal = np.array(format_of(array.dtype).floor, array.dtype).view(unsigned)
    # Doubling the bits drops the sign, and subtracting 1 makes a zero the largest.
    bits = (
        array[tuple(slice(None) if stride else slice(1) for stride in array.strides)][None].view(
            unsigned
        )
        * 2
    )
    bits -= 1
    return bool(bits.size and bits.min() < 2 * normal - 1)
