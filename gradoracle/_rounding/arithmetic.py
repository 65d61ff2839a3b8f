"""`Arithmetic`: the formats in which a kernel is taken to compute.

A compiled program gets the numbers of the declared formats as an argument, so that another
precision compiles nothing. A rule must therefore not branch on a format's numbers in Python. It
uses `either`, `larger` and `is_possible`, which cost nothing on plain numbers.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax.numpy as jnp
import numpy as np

from gradoracle._core.formats import FLOAT32, FLOAT64, Format, coarsest, finest
from gradoracle._core.precision import Precision

_NONE, _UNDECLARED = Precision(), Format("", 0.0, 0.0, np.inf)


def either(condition: Any, yes: Any, no: Any) -> Any:
    """Choose between two numbers, arrays or formats, by a condition that may be traced."""
    if isinstance(condition, bool | np.bool_):
        return yes if condition else no
    if isinstance(yes, Format):
        numbers: Any = [jnp.where(condition, *pair) for pair in zip(_numbers(yes), _numbers(no))]
        return Format("", *numbers)
    return jnp.where(condition, yes, no)


def larger(a: Any, b: Any) -> Any:
    """The larger of two numbers."""
    return either(a > b, a, b)


def is_possible(condition: Any) -> bool:
    """Whether a condition holds, or is traced and so may hold."""
    return bool(condition) if isinstance(condition, bool | np.bool_) else True


def _numbers(format: Format) -> tuple[float, float, float]:
    return format.unit, format.floor, format.largest


@dataclass(frozen=True)
class Arithmetic:
    """The precision in which a kernel is assumed to compute one result."""

    target: Format
    """The format of the result. No step is expected to be more precise than this."""
    declared: Precision
    strict: bool
    is_float64: bool
    """Whether steps are as precise as the oracle's own."""

    @classmethod
    def of(cls, target: Format, declared: Precision = _NONE, strict: bool = False) -> "Arithmetic":
        return cls(target, declared, strict, (declared.compute or target) is FLOAT64)

    def usual(self, formats: Sequence[Format | None]) -> Format:
        """The format of a step whose operands have these formats, if none is declared."""
        known = [format for format in formats if format and format is not self.target]
        if not known or any(format is self.target for format in formats):
            return self.target.computed
        return coarsest([self.target, finest(known)]).computed

    def working(self, usual: Format | None = None) -> Format:
        """The format of such a step."""
        return _or(self.declared.compute, usual or self.target.computed)

    def accumulator(self, working: Format) -> Format:
        """The format of the arithmetic inside library functions, and by default of sums."""
        return either(working.unit <= FLOAT32.unit, working, FLOAT32)

    def summing(self, working: Format) -> Format:
        """The format of the running sum of a reduction, a scatter or a product."""
        return _or(self.declared.accumulate, self.accumulator(working))

    def numbers(self) -> list[tuple[float, float, float]]:
        """The declared formats, as the argument of a compiled program."""
        return [_numbers(format or _UNDECLARED) for format in self.declared]

    def with_numbers(self, numbers: Sequence[Any] | None) -> "Arithmetic":
        """The same with those formats in place of its own. With None, it declares nothing."""
        return replace(self, declared=Precision(*(Format("", *own) for own in numbers or ())))


def _or(declared: Format | None, usual: Format) -> Format:
    return usual if declared is None else either(declared.unit > 0, declared, usual)
