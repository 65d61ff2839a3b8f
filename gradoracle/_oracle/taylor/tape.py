"""A flat elementwise program under construction, and sums of products written onto it."""

from collections.abc import Hashable, Iterable, Sequence
from functools import cache
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import lax

from gradoracle._graph.program import Program, Step, flatten

_MAX_STEPS = 400_000
_WEIGHT_RANGE = 2.0**64


class Declined(Exception):
    """Taylor mode cannot take this case. The text completes "but ...", in a message."""


class Term(NamedTuple):
    """A slot times a number. Where a term may be None, that is a structural zero."""

    weight: float
    slot: int


@cache
def step_of(name: str) -> Step:
    """A step of a binary `lax` function, with whatever parameters this JAX gives it."""
    return flatten(jax.make_jaxpr(getattr(lax, name))(np.float64(2), np.float64(2))).steps[0]


class Tape:
    """Steps in the order in which they were asked for. None is written twice."""

    def __init__(self) -> None:
        self.steps: list[Step] = []
        self.constants: dict[int, Any] = {}
        self._known: dict[Hashable, tuple[int, ...]] = {}
        self._count = 0
        self.one = self.constant(1.0)

    def fresh(self) -> int:
        """A slot that no step writes."""
        self._count += 1
        return self._count

    def constant(self, value: Any) -> int:
        """The slot of a scalar."""
        value = np.asarray(value)
        key = (value.dtype, value.tobytes())
        if key not in self._known:
            self._known[key] = (self.fresh(),)
            self.constants[self._known[key][0]] = value
        return self._known[key][0]

    def write(self, step: Step, *inputs: int) -> tuple[int, ...]:
        """The results of a step's primitive on these slots."""
        key = (step.primitive, inputs, *step.params.items())
        if key not in self._known:
            if len(self.steps) >= _MAX_STEPS:
                raise Declined(f"its derivatives take more than {_MAX_STEPS:,} steps")
            self._known[key] = outputs = tuple(self.fresh() for _ in step.outputs)
            self.steps.append(step._replace(inputs=inputs, outputs=outputs))
        return self._known[key]

    def program(self, inputs: Sequence[int], outputs: Sequence[int]) -> Program:
        """The steps that these outputs need."""
        return Program(tuple(self.steps), self.constants, tuple(inputs), ()).only(outputs)

    def term(self, slot: int) -> Term | None:
        """A slot as a term. A short constant of moderate size becomes the weight."""
        value = self.constants.get(slot)
        if value is not None and value == 0:
            return None
        moderate = value is not None and value.dtype.kind == "f" and 2.0**-8 <= abs(value) <= 2.0**8
        if moderate and np.float32(value) == value:
            return Term(float(self.constants[slot]), self.one)
        return Term(1.0, slot)

    def slot(self, term: Term | None) -> int:
        """A term's value."""
        if term is None or term.slot == self.one:
            return self.constant(0.0 if term is None else term.weight)
        if term.weight == 1:
            return term.slot
        return self.write(step_of("mul"), self.constant(term.weight), term.slot)[0]

    def product(self, a: Term | None, b: Term | None, weight: float = 1.0) -> Term | None:
        """weight · a · b."""
        if a is None or b is None:
            return None
        slots = sorted(slot for slot in (a.slot, b.slot) if slot != self.one) or [self.one]
        slot = self.write(step_of("mul"), *slots)[0] if len(slots) == 2 else slots[0]
        term = Term(weight * a.weight * b.weight, slot)
        in_range = 1 / _WEIGHT_RANGE < abs(term.weight) < _WEIGHT_RANGE
        return term if in_range else Term(1.0, self.slot(term))

    def quotient(self, a: Term | None, divisor: int) -> Term | None:
        """a / divisor."""
        return a and Term(a.weight, self.write(step_of("div"), a.slot, divisor)[0])

    def total(self, terms: Iterable[Term | None]) -> Term | None:
        """The sum of some terms."""
        weights: dict[int, float] = {}
        for weight, slot in filter(None, terms):
            weights[slot] = weights.get(slot, 0.0) + weight
        kept = [Term(weight, slot) for slot, weight in weights.items() if weight]
        if len(kept) < 2:
            return kept[0] if kept else None
        # A power of two leaves the sum exactly, and spares the first term its multiplication.
        common = kept[0].weight if abs(np.frexp(kept[0].weight)[0]) == 0.5 else 1.0
        total = self.slot(Term(kept[0].weight / common, kept[0].slot))
        for weight, slot in kept[1:]:
            step = step_of("add" if weight / common > 0 else "sub")
            (total,) = self.write(step, total, self.slot(Term(abs(weight / common), slot)))
        return Term(common, total)
