"""Certify a tensor operator against a plain forward function on arrays of mpmath numbers.

A truth takes object arrays for the floating inputs, ordinary arrays for the others, and every
parameter. It knows no derivative. With S = Re Σ f(x) v₀, the gradient G of order k must satisfy
Re Σ G w = ∂w ∂vₖ₋₁ … ∂v₁ S for every direction w, and the right side is a difference quotient
taken with so many digits that neither its truncation nor its rounding shows.
"""

from collections.abc import Callable, Iterator
from typing import Any

import mpmath as mp
import numpy as np

import gradoracle
from gradoracle._catalogue import lookup
from gradoracle._core.op import Op
from gradoracle._core.samples import draw

Truth = Callable[..., Any]
Vector = dict[int, np.ndarray]
"""One array for each floating input, by position."""

ORDER = 3
TOLERANCE = 1e-12
_STEP = 2.0**-80
_BITS = 400
_ELEMENTS = 12
"""How many elements of each gradient the full tier checks one by one."""
_VANISHING = 1e-2
"""A gradient below this share of the lower orders is measured against that share."""


def exact(x: Any) -> np.ndarray:
    """The same numbers in an array of mpf or mpc."""
    return each(mp.mpmathify)(np.asarray(x).astype(object))


def each(function: Callable[..., Any]) -> Callable[..., np.ndarray]:
    """A function of numbers, applied to each element of object arrays."""
    return np.vectorize(function, otypes=[object])


def certify_operator(name: str, truth: Truth, full: bool, tolerance: float = TOLERANCE) -> float:
    """The worst error over an operator's samples, relative to each array's largest element.

    The quick tier takes the first sample to order 3 and the others to order 1, along one random
    direction an input. The full tier takes all to order 3, and also checks single elements.
    """
    op, worst = lookup(name), 0.0
    for dtype in [np.float64, np.complex128][: 1 + op.complex]:
        drawn = [d for d in draw(op, np.dtype(dtype)) if d.label != "strided"]
        assert drawn, f"{name} has no samples"
        for number, (label, inputs, params) in enumerate(drawn):
            if not full and number and dtype is np.complex128:
                break
            order = ORDER if full or not number else 1
            error = worst_error(op, truth, inputs, params, order=order, elements=full)
            assert error <= tolerance, f"{name} [{label}, {dtype.__name__}] is off by {error:.2g}"
            worst = max(worst, error)
    return worst


def worst_error(
    op: Op,
    truth: Truth,
    inputs: list[np.ndarray],
    params: dict[str, Any],
    *,
    order: int = ORDER,
    elements: bool = True,
) -> float:
    """The worst relative error of the reference at one point, or beside it if it is on a kink."""
    random = np.random.default_rng(0)
    with mp.workprec(_BITS):
        problem = _Problem(
            lambda *x: truth(*x, **{**op._defaults, **params}), inputs, order, random
        )
        if problem.on_kink():
            nudge = problem.vector()
            inputs = [x + 1e-3 * nudge[i] if i in nudge else x for i, x in enumerate(inputs)]
            problem = _Problem(problem.function, inputs, order, random)
            assert not problem.on_kink(), f"the truth of {op.name} is not smooth"
        cotangents = [problem.head, *(list(v.values()) for v in problem.vectors)]
        found = gradoracle.reference(
            op,
            inputs,
            order=order,
            params=params,
            cotangents=[v[0] if len(v) == 1 else tuple(v) for v in cotangents],
        )
        errors = [*_value_errors(found.value, problem.value), *problem.errors(found, elements)]
    return float(np.max(np.nan_to_num(errors, nan=np.inf, posinf=np.inf), initial=0.0))


def _as_list(result: Any) -> list[Any]:
    return list(result) if isinstance(result, list | tuple) else [result]


def _size(x: np.ndarray) -> float:
    return float(np.max(abs(x), initial=0.0, where=np.isfinite(x)))


def _value_errors(found: Any, values: list[np.ndarray]) -> Iterator[float]:
    for got, true in zip(_as_list(found), values, strict=True):
        assert got.shape == true.shape, f"the value has shape {got.shape}, not {true.shape}"
        scale = _size(true.astype(complex)) or 1.0
        for a, b in zip(exact(got).flat, true.flat):
            yield 0.0 if a == b else float(abs(a - b)) / scale


class _Problem:
    """S at one point, with its cotangents."""

    def __init__(
        self, function: Truth, inputs: list[np.ndarray], order: int, random: np.random.Generator
    ) -> None:
        self.function, self.inputs, self.random = function, inputs, random
        self.wrt = [i for i, x in enumerate(inputs) if x.dtype.kind in "fc"]
        self.point = [exact(x) if i in self.wrt else x for i, x in enumerate(inputs)]
        self.value = self.outputs(self.point)
        # An output of −inf, as under a mask, gets no cotangent.
        self.head = [
            self.normal(y.shape, any(isinstance(z, mp.mpc) for z in y.flat))
            * np.isfinite(y.astype(complex))
            for y in self.value
        ]
        self.vectors = [self.vector() for _ in range(order - 1)]
        self.base = self.differences(self.point)

    def outputs(self, point: list[np.ndarray]) -> list[np.ndarray]:
        return [exact(y) for y in _as_list(self.function(*point))]

    def normal(self, shape: tuple[int, ...], complex: bool) -> np.ndarray:
        real, imag = self.random.normal(size=(2, *shape))
        return np.asarray(real + 1j * imag if complex else real)

    def vector(self) -> Vector:
        arrays = self.inputs
        return {i: self.normal(arrays[i].shape, arrays[i].dtype.kind == "c") for i in self.wrt}

    def moved(self, point: list[np.ndarray], along: Vector) -> list[np.ndarray]:
        return [
            np.asarray(x + exact(_STEP * along[i]), object) if i in along else x
            for i, x in enumerate(point)
        ]

    def differences(self, point: list[np.ndarray], count: int = ORDER) -> list[Any]:
        """S, ∂v₁ S, ∂v₂ ∂v₁ S, … with at most `count` derivatives."""
        vectors = self.vectors[:count]
        if not vectors:
            pairs = zip(self.outputs(point), self.head)
            return [mp.fsum(mp.re(a * b) for y, v in pairs for a, b in zip(y.flat, v.flat) if b)]
        lower = self.differences(point, len(vectors) - 1)
        ahead = self.differences(self.moved(point, vectors[-1]), len(vectors) - 1)
        return [*lower, (ahead[-1] - lower[-1]) / _STEP]

    def slopes(self, along: Vector) -> np.ndarray:
        """Re Σ G w for each order."""
        ahead = self.differences(self.moved(self.point, along))
        return np.array([float((a - b) / _STEP) for a, b in zip(ahead, self.base)])

    def on_kink(self) -> bool:
        """Whether the one-sided slopes fail to be linear in the direction."""
        a, b = self.vector(), self.vector()
        slopes = [self.slopes(along) for along in (a, b, {i: -a[i] - b[i] for i in a})]
        return bool(np.any(abs(sum(slopes)) > 1e-10 * np.max(np.abs(slopes), 0) + 1e-18))

    def directions(self, i: int, elements: bool) -> Iterator[np.ndarray]:
        x, dense = self.inputs[i], self.vector()[i]
        yield dense / (np.linalg.norm(dense) or 1.0)
        for place in self.random.permutation(x.size)[: _ELEMENTS * elements]:
            single = np.zeros_like(dense)
            single.flat[place] = np.sign(dense.flat[place])
            yield single

    def errors(self, found: gradoracle.Reference, elements: bool) -> Iterator[float]:
        orders = range(1, len(self.vectors) + 2)
        sizes = [max(_size(found.grad(k, i)) for i in self.wrt) for k in orders]
        for i in self.wrt:
            for along in self.directions(i, elements):
                for k, true in zip(orders, self.slopes({i: along})):
                    gradient = found.grad(k, i)
                    assert gradient.shape == along.shape
                    scale = max(_size(gradient), _VANISHING * max(sizes[:k])) or 1.0
                    yield abs(np.sum(gradient * along).real - true) / scale
