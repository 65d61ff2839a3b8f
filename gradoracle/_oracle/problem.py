"""`Problem`: a case, the program of its derivatives, and the arithmetic to bound it in."""

from dataclasses import dataclass, replace
from enum import IntEnum

from gradoracle._core.arrays import Array, Index, Place, cut
from gradoracle._core.bits import extent
from gradoracle._core.case import Case, Part
from gradoracle._core.formats import BFLOAT16, FLOAT16, coarsest, format_of, is_floating
from gradoracle._core.precision import Precision
from gradoracle._derivatives.definition import Derivatives
from gradoracle._rounding import ELEMENTWISE, Arithmetic
from gradoracle._rounding.boundary import Source
from gradoracle._rounding.estimate import has_normwise_steps

_RESHAPES = {"broadcast_in_dim", "reshape", "squeeze"}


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
    """A case, with the program of its derivatives and the precision that a kernel may have."""

    derivatives: Derivatives
    case: Case
    precision: Precision
    device: str = "cpu"
    """Where JAX runs the program, if it is compiled."""
    pinned: bool = False
    """Whether it is compiled however small it is, because the caller has named the device."""
    care: Care = Care.THOROUGH
    is_one_of_many: bool = False
    """Whether it is one module of a model, which cannot spend a whole budget of runs on each."""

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

    def shape(self, part: Part) -> tuple[int, ...]:
        """The shape of a part."""
        if part.output is None or self.derivatives.elementwise:
            return self.case.inputs[part.wrt or 0].shape
        return self.derivatives.output_shapes[part.output]

    def arithmetic(self, part: Part) -> Arithmetic:
        """Return the arithmetic in which a kernel is assumed to compute a part."""
        return Arithmetic.of(self.case.format_of(part), self.precision, self.case.strict)

    def _unit(self, part: Part) -> float:
        return coarsest(filter(None, [self.case.format_of(part), *self.precision])).unit

    def is_coarse(self, part: Part) -> bool:
        """Whether some step of a part has only the digits of a 16-bit format, or fewer."""
        return self._unit(part) >= FLOAT16.unit

    def has_biased_rounding(self, part: Part) -> bool:
        """Whether the runs lack a bias: that of float8, of a 16-bit sum that stops growing, or of
        the operands of linear algebra, of whose error only the size is kept."""
        sums = self.precision.accumulate
        is_narrow = self._unit(part) > BFLOAT16.unit or bool(sums and sums.unit >= FLOAT16.unit)
        return is_narrow or has_normwise_steps(self.derivatives.program)

    def has_row_term(self, part: Part) -> bool:
        """Whether a part spreads each row's sum over that row, as a softmax's gradient does."""
        program, reached = self.derivatives.program, set(self.derivatives.formulas(part)[:1])
        for step in reversed(program.steps):
            if reached.isdisjoint(step.outputs):
                continue
            if step.name == "reduce_sum" and step.outputs[0] in program.spread_again:
                if len(step.types[0].shape) + len(step.params["axes"]) - 1 in step.params["axes"]:
                    return True
            elif step.name in ELEMENTWISE or step.name in _RESHAPES:
                reached.update(step.inputs)
        return False

    def arrays(self) -> list[Array]:
        """The program's arguments, in their own dtypes."""
        vectors = (*self.case.cotangents, *self.case.tangents)
        return [*self.case.inputs, *(v for entry in vectors for v in entry)]

    def sources(self, arithmetic: Arithmetic, *, zero_vectors: bool) -> tuple[Source, ...]:
        """Describe each argument. With `zero_vectors`, zeros in cotangents are structural."""
        case, count = self.case, len(self.case.inputs)
        heads = range(count, count + case.outputs) if case.cotangents else ()

        def source(k: int, array: Array) -> Source:
            if not is_floating(array.dtype):
                return Source()
            held = arithmetic.target if k in heads else case.format_of_array(array)
            stored, vector = format_of(array.dtype), k >= count
            flushed = stored is not FLOAT16 and extent(array).smallest < stored.floor
            return Source(
                stored,
                held,
                active=k in case.wrt,
                derivative=vector,
                structural=zero_vectors and vector,
                flushed=flushed,
                narrowed=arithmetic.working(held).unit > stored.unit,
            )

        return tuple(source(k, array) for k, array in enumerate(self.arrays()))

    def subset(self, index: Index | None) -> "Problem":
        """Return the problem for some elements of an elementwise problem."""
        return replace(self, case=self.case.map_arrays(lambda array: array[index]))

    def block(self, place: Place) -> "Problem":
        """Return the problem for a block of an elementwise problem."""
        return replace(self, case=self.case.map_arrays(lambda array: cut(array, place)))
