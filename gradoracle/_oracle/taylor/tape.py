"""Write sums of products into an elementwise program."""

from collections.abc import Iterable
from functools import cache
from typing import NamedTuple

import jax
import numpy as np
from jax import lax

from gradoracle._graph.program import Builder, Step, flatten

_MAX_STEPS = 400_000
_WEIGHT_RANGE = 2.0**64


class Declined(Exception):
    """Taylor mode cannot take this case. The text completes "but ...", in a message."""


class Term(NamedTuple):
    """A slot times a number. In place of a term, None stands for a value that is always 0."""

    weight: float
    slot: int


@cache
def step_of(name: str) -> Step:
    """A step of a binary `lax` function, with whatever parameters this JAX gives it."""
    return flatten(jax.make_jaxpr(getattr(lax, name))(np.float64(2), np.float64(2))).steps[0]


class SeriesTape(Builder):
    """A builder that also writes sums and products of terms, and folds their weights together."""

    def __init__(self) -> None:
        super().__init__()
        self.one = self.constant(1.0)

    def write(self, step: Step, *inputs: int) -> tuple[int, ...]:
        if len(self.steps) > _MAX_STEPS:
            raise Declined(f"its derivatives take more than {_MAX_STEPS:,} steps")
        return super().write(step, *inputs)

    def term(self, slot: int) -> Term | None:
        """A slot as a term. A constant of moderate size that float32 holds becomes the weight."""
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
        # Factoring out a power of two is exact, and saves the first term's multiplication.
        common = kept[0].weight if abs(np.frexp(kept[0].weight)[0]) == 0.5 else 1.0
        total = self.slot(Term(kept[0].weight / common, kept[0].slot))
        for weight, slot in kept[1:]:
            step = step_of("add" if weight / common > 0 else "sub")
            (total,) = self.write(step, total, self.slot(Term(abs(weight / common), slot)))
        return Term(common, total)
