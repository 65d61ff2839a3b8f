"""A faster interpreter for elementwise programs. Its values are the same, and σ is within 1%.

Most steps of a derivative are products, quotients and powers, whose *relative* error does not
depend on the values. So their rules are applied once, to the number 1, and σ is computed per
element only where another kind of step needs it. A step that meets a zero, an extreme value or a
large error falls back on the ordinary rule.
"""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from gradoracle._core.formats import Format
from gradoracle._graph import host
from gradoracle._graph.program import Program, Step
from gradoracle._graph.types import Array
from gradoracle._rounding.constants import UNDERFLOW_MARGIN
from gradoracle._rounding.interpreter import Arithmetic, ErrorInterpreter
from gradoracle._rounding.tracked import Tracked

_EXPONENTS: dict[str, tuple[float, ...]] = {
    "copy": (1,),
    "div": (1, -1),
    "mul": (1, 1),
    "neg": (1,),
    "rsqrt": (-0.5,),
    "sqrt": (0.5,),
    "square": (2,),
}
_RANGE = 1e100
"""Sizes and relative variances within this factor of 1 can be multiplied and squared safely."""
_LINEAR = 1e-8
"""Up to this relative variance, terms of second order are negligible."""
_COMMON = 0.03
"""The largest relative σ that all elements may share. Its square is then negligible too."""


class _One(NamedTuple):
    """The fields of a `Tracked` whose value is 1, so that its σ is a relative error."""

    sigma: float | None
    dyadic: bool
    format: Format | None
    active: bool
    derivative: bool

    @classmethod
    def like(cls, x: Tracked, sigma: float | None = None) -> "_One":
        sigma = None if sigma is None else float(sigma)
        return cls(sigma, x.dyadic, x.format, x.active, x.derivative)

    def times(self, value: Array, sigma: Array | None) -> Tracked:
        return Tracked(value, sigma, None, None, *self[1:])


@dataclass(slots=True)
class _Factor:
    """An array without zeros. Its relative variance is `one.sigma² + weight · variance`."""

    value: Any
    one: _One
    least: float
    most: float
    """Bounds on |value|."""
    variance: Any = None
    weight: float = 0.0
    worst: float = 0.0
    """A bound on `weight · variance`."""

    @classmethod
    def of(cls, x: Tracked) -> "_Factor | None":
        if getattr(x.value, "dtype", None) != np.float64 or not x.value.size:
            return None
        size = abs(x.value)
        least, most = float(size.min()), float(size.max())
        if not 1 / _RANGE < least <= most < _RANGE:
            return None
        if x.sigma is None:
            return cls(x.value, _One.like(x), least, most)
        relative = x.sigma / size
        worst = float(relative.max())
        if worst < _COMMON and worst - relative.min() <= 1e-12 * worst:
            return cls(x.value, _One.like(x, worst), least, most)
        if not worst * worst < _RANGE:
            return None
        relative *= relative
        return cls(x.value, _One.like(x, 0.0), least, most, relative, 1.0, worst * worst)

    def number(self) -> Tracked:
        sigma = self.one.sigma
        if self.variance is not None:
            sigma = np.sqrt(self.weight * self.variance + (sigma or 0.0) ** 2)
        return self.one.times(self.value, None if sigma is None else abs(self.value) * sigma)


@lru_cache(maxsize=4096)
def _on_ones(
    arithmetic: Arithmetic, name: str, primitive: Any, power: int | None, *ones: _One
) -> tuple[_One, float]:
    """Apply the ordinary rule to ones. Also return the smallest result safe from underflow."""
    step = Step(name, primitive, {} if power is None else {"y": power}, (), (), ())
    operands = [x.times(np.ones(()), None if x.sigma is None else np.array(x.sigma)) for x in ones]
    (y,) = ErrorInterpreter(arithmetic).step(step, operands, Program((step,), {}, (), ()), ())
    format = y.format or arithmetic.working(())
    relative = None if y.sigma is None else y.sigma / abs(y.value)
    return _One.like(y, relative), max(UNDERFLOW_MARGIN * format.floor / format.unit, 1 / _RANGE)


def _product(arithmetic: Arithmetic, step: Step, factors: list[_Factor]) -> _Factor | None:
    """Compute a product, quotient or power, or return None if it needs the ordinary rule."""
    name, power = step.name, step.params.get("y")
    if name == "mul" and factors[0] is factors[1]:
        name, factors = "square", factors[:1]
    exponents = _EXPONENTS.get(name) or (step.params["y"],)
    one, smallest = _on_ones(arithmetic, name, step.primitive, power, *[x.one for x in factors])
    y, nonlinear = _Factor(None, one, 1.0, 1.0), 0
    for x, p in zip(factors, exponents):
        y.least *= (x.least if p > 0 else x.most) ** p
        y.most *= (x.most if p > 0 else x.least) ** p
        y.worst += p * p * x.worst
        # One factor of exponent 1 may have a large error, since the result is linear in it.
        nonlinear += (p * p * x.worst > _LINEAR) * (1 if p == 1 else 2)
    if nonlinear > 1 or (one.sigma or 0.0) > _COMMON or not smallest < y.least <= y.most < _RANGE:
        return None
    for x, p in zip(factors, exponents):
        if y.variance is None or y.variance is x.variance:
            y.variance, y.weight = x.variance, y.weight + p * p * x.weight
        elif x.variance is not None:
            y.variance = y.variance + p * p * x.weight / y.weight * x.variance
    apply = np.divide if name == "div" else host.PRIMITIVES[name]
    y.value = apply(*[x.value for x in factors], **({} if power is None else {"y": power}))
    return y


def _sum(arithmetic: Arithmetic, step: Step, a: Tracked, b: Tracked) -> _Factor | None:
    """Compute a sum of exact numbers, whose only error is its own rounding, or return None."""
    if a.sigma is not None or b.sigma is not None or (a.derivative and b.derivative):
        return None
    y = _Factor.of(Tracked(host.PRIMITIVES[step.name](a.value, b.value)))
    if y is None:
        return None
    y.one, smallest = _on_ones(arithmetic, "add", None, None, _One.like(a), _One.like(b))
    return y if y.least > smallest else None


class ProductInterpreter(ErrorInterpreter):
    """Runs an elementwise program in NumPy."""

    def run(
        self, program: Program, inputs: Sequence[Tracked], path: Hashable = ()
    ) -> list[Tracked]:
        numbers = {slot: self.constant(value) for slot, value in program.constants.items()}
        numbers.update(zip(program.inputs, inputs, strict=True))
        factors: dict[int, Any] = {}

        def number(slot: int) -> Tracked:
            if slot not in numbers:
                numbers[slot] = factors[slot].number()
            return numbers[slot]

        def factor(slot: int) -> Array:
            if slot not in factors:
                factors[slot] = _Factor.of(numbers[slot])
            return factors[slot]

        for step, dead in zip(program.steps, program.last_uses):
            product = None
            if _is_product(step) and all(map(factor, step.inputs)):
                product = _product(self.arithmetic, step, [factors[slot] for slot in step.inputs])
            elif step.name in ("add", "sub"):
                product = _sum(self.arithmetic, step, *map(number, step.inputs))
            if product:
                factors[step.outputs[0]] = product
            else:
                results = self.step(step, list(map(number, step.inputs)), program, path)
                for slot, result in zip(step.outputs, results, strict=True):
                    numbers[slot] = result
            for slot in dead:
                numbers.pop(slot, None)
                factors.pop(slot, None)
        return list(map(number, program.outputs))


def _is_product(step: Step) -> bool:
    if step.name == "integer_pow":
        return 0 < abs(step.params["y"]) <= 3  # A higher power of `_RANGE` overflows.
    return step.name in _EXPONENTS
