"""References by finite differences, for a float64 definition that cannot be traced."""

from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any

import numpy as np

from gradoracle._core.answers import Answers, Expected, Oracle, Target
from gradoracle._core.arrays import to_data
from gradoracle._core.case import Case, Part
from gradoracle._core.formats import FLOAT64, format_of, is_floating
from gradoracle._core.op import Point, Specialized, Untraceable
from gradoracle.adapters.base import Adapter, Job, Unsupported

MAX_ELEMENTS = 2**13
"""Each element takes 40 to 400 calls of the function."""
_ROUNDINGS = 64
"""The σ of a kernel's own rounding, in roundings of the largest element."""
_USELESS = 1e-4
"""An element whose σ exceeds this share of the typical gradient proves too little."""


def admit(name: str, found: Specialized, point: Point, allowed: bool) -> str:
    """Raise unless differences can stand in for a definition, and return a note that they do."""
    wide = all(format_of(x.dtype) is FLOAT64 for x in point.inputs if is_floating(x.dtype))
    small = sum(point.inputs[i].size for i in point.wrt) <= MAX_ELEMENTS
    if allowed and wide and small and found.weights:
        return f"the reference comes from finite differences, because {found.problem}"
    other = f" Up to {MAX_ELEMENTS:,} elements in float64 can be checked without one."
    error = Untraceable(
        f"{name} cannot serve as the definition: {found.problem}. Write one with the framework's "
        "ordinary operators; in gradcheck, pass it as reference=."
        + (other if allowed and not (wide and small) else "")
    )
    error.problem = found.problem
    raise error


def numerical_gradient(function: Callable[..., Any], point: list[Any]) -> Any:
    from gradoracle._api import numerical  # It loads SciPy, which stored fixtures do without.

    return numerical.numerical_gradient(function, point)


class _Side:
    """A function in its framework, which can be run at other inputs."""

    def __init__(self, adapter: Adapter, function: Any, case: Case, devices: Sequence[Any]) -> None:
        self.adapter, self.case, self.devices = adapter, case, devices
        self.job = Job(function, (), case.params, case.wrt, conjugate=case.conjugate)

    def run(self, varied: Sequence[Any], vectors: Any = (), forward: Any = None) -> list[Any]:
        given, device = dict(zip(self.case.wrt, varied)), self.devices[self.case.wrt[0]]
        inputs = [
            to_data(np.asarray(given.get(i, x)), device=self.devices[i])
            for i, x in enumerate(self.case.inputs)
        ]
        entries = [[to_data(np.asarray(v), device=device) for v in entry] for entry in vectors]
        job = self.job._replace(inputs=inputs, vectors=entries, forward=forward)
        try:
            return [0.0 if y is None else y.values for y in self.adapter.evaluate(job)]
        except (RuntimeError, Unsupported) as error:
            raise ValueError(error) from error  # A step may leave the function's domain.


def _target(value: Any, error: Any) -> Target:
    value, size = np.asarray(value), np.where(np.isfinite(value), abs(value), 0.0)
    sigma = error / 2 + _ROUNDINGS * FLOAT64.unit * size.max(initial=0.0) + FLOAT64.floor
    unknown = np.asarray(~np.isfinite(value + sigma))
    typical = np.median(size[size > 0]) if size.any() else 1.0
    unchecked = unknown | (sigma > _USELESS * np.maximum(size, typical))
    # A failed estimate does not show that there is no derivative, so it only goes unchecked.
    sigma = np.where(unknown, np.inf, sigma)
    return Target(np.where(unknown, 0.0, value), sigma, np.asarray(unchecked), None, unknown)


def _reverse(case: Case, order: int, side: _Side, weights: Any) -> dict[Part, Target]:
    """Differentiate the order below, in its product with this order's cotangents."""
    count, vectors = len(case.wrt), case.cotangents[order - 1]
    vectors = vectors if order > 1 else tuple(v * w for v, w in zip(vectors, weights))
    convention = np.conj if case.conjugate else np.asarray

    def products(*arrays: np.ndarray) -> list[np.ndarray]:
        lower = [arrays[count:], *case.cotangents[1 : order - 1]] * (order > 1)
        results = side.run(arrays[:count], lower)
        return [y * convention(v) for y, v in zip(results, vectors)]

    point = [*(case.inputs[i] for i in case.wrt), *case.cotangents[0] * (order > 1)]
    found = numerical_gradient(products, point)
    parts = [Part(order, "reverse", "input", i) for i in case.wrt]
    parts += [Part(order, "reverse", "cotangent", output=k) for k in range(len(point) - count)]
    return {
        part: _target(convention(found.grad(wrt=k)), found.error(wrt=k))
        for k, part in enumerate(parts)
    }


def _forward(
    case: Case, order: int, side: _Side, i: int, values: list[Any], weights: Any
) -> dict[Part, Target]:
    """Differentiate each element of the order below along this order's tangents."""
    moves = [v * (order > 1 or k == i) for k, v in zip(case.wrt, case.tangents[order - 1])]

    @cache
    def at(step: float) -> list[Any]:
        varied = [case.inputs[k] + step * v for k, v in zip(case.wrt, moves)]
        return side.run(varied, case.tangents[: order - 1], i if order > 1 else None)

    def elementwise(k: int, half: Callable[..., Any], steps: np.ndarray) -> Any:
        return sum(np.where(steps == h, weights[k] * half(at(h)[k]), 0.0) for h in np.unique(steps))

    targets = {}
    for k, y in enumerate(values):
        halves = [np.real, np.imag] if np.iscomplexobj(y) else [np.real]
        found = [
            numerical_gradient(partial(elementwise, k, h), [np.zeros(y.shape)]) for h in halves
        ]
        slope = sum(unit * each.grad() for unit, each in zip((1, 1j), found))
        targets[Part(order, "forward", "input", i, k)] = _target(
            slope, sum(f.error() for f in found)
        )
    return targets


def oracle(
    case: Case,
    definition: tuple[Adapter, Any],
    candidate: tuple[Adapter, Any],
    devices: Sequence[str | None],
    weights: Any,
) -> Oracle:
    """Order 1 differences the definition. A higher one differences the candidate's order below."""
    case = case.on_host()
    sides = [_Side(*each, case, devices) for each in (definition, candidate)]
    values = [np.array(y) for y in sides[0].run([case.inputs[i] for i in case.wrt])]

    def expected(case: Case) -> Expected:
        targets = {}
        for k, y in enumerate(values):
            own = _target(y, 2 * _ROUNDINGS * format_of(y.dtype).unit * abs(y))
            targets[Part(0, "reverse", "value", output=k)] = own
        for order in range(1, case.order + 1):
            try:
                if case.cotangents:
                    targets |= _reverse(case, order, sides[order > 1], weights)
                for i in case.wrt if case.tangents else ():
                    targets |= _forward(case, order, sides[order > 1], i, values, weights)
            except ValueError:
                if order == 1:
                    raise
        for part in case.parts():  # The candidate has declined the order below these.
            like = case.inputs[part.wrt or 0] if part.output is None else values[part.output]
            targets.setdefault(part, _target(np.full(like.shape, np.nan), np.inf))
        return Expected(targets)

    @cache
    def answers() -> Answers:
        with np.errstate(all="ignore"):
            broadcast = expected(case.broadcast_probe()) if case.cotangents else None
            return Answers(expected(case), broadcast)

    shapes = [y.shape for y in values]
    return Oracle(shapes, lambda asked: [answers()] if asked.precision == case.claimed else None)
