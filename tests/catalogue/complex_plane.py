"""Elementwise operators at complex arguments: orders 0 to 3 against mpmath, in all quadrants.

A holomorphic function's reference is its complex derivative. The points lie on both sides of both
axes, where every branch cut is, beside the branch points, and at tiny and huge magnitudes.
"""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from mpmath import mp

import gradoracle
from gradoracle._catalogue import lookup
from tests.catalogue.partials import ROUNDING, UNDERFLOW
from tests.catalogue.tensors import TOLERANCE, each, worst_error

ORDER = 3
_STEP_BITS = 90


def quadrants(*points: complex) -> list[complex]:
    """Each point, and its mirror images in both axes."""
    return [complex(a * z.real, b * z.imag) for z in points for a in (1, -1) for b in (1, -1)]


ORDINARY = quadrants(2 + 1j, 0.3 + 0.4j)
BESIDE_CUTS = quadrants(2.5 + 1e-12j, 0.6 + 1e-12j, 1e-12 + 2.5j, 1e-12 + 0.6j)
BESIDE_BRANCH_POINTS = quadrants(1 + 1e-7 + 1e-7j, 1e-7 + (1 - 1e-7) * 1j)
TAILS = quadrants(1e-20 + 2e-20j, 45 + 0.7j, 0.7 + 45j)
FAR = quadrants(800 + 0.7j, 0.7 + 800j)
HUGE = quadrants(1e170 + 3e169j, 1e-170 + 3e-170j)
PLANE = ORDINARY + BESIDE_CUTS + BESIDE_BRANCH_POINTS + TAILS

_PAIRS = [(z, w) for z, w in zip(PLANE, itertools.cycle([*ORDINARY, 2 + 0j]))]
_TRIPLES = [(z, w, z * w - 1) for z, w in zip(ORDINARY, ORDINARY[3:] + ORDINARY[:3])]
_ENTIRE = "sin cos tan sinh cosh tanh exp expm1"
_INVERSE = "sin cos tan sinh cosh tanh"

TRUTHS: dict[str, tuple[Callable[..., Any], Sequence[Any]]] = {
    **{name: (getattr(mp, name), PLANE + FAR) for name in _ENTIRE.split()},
    **{f"arc{name}": (getattr(mp, f"a{name}"), PLANE + HUGE) for name in _INVERSE.split()},
    **{name: (getattr(mp, name), PLANE + HUGE) for name in ("log", "log10", "log1p", "sqrt")},
    "exp2": (lambda z: 2**z, PLANE + FAR),
    "sigmoid": (lambda z: 1 / (1 + mp.exp(-z)), PLANE + FAR),
    "log2": (lambda z: mp.log(z, 2), PLANE + HUGE),
    "rsqrt": (lambda z: 1 / mp.sqrt(z), PLANE + HUGE),
    "reciprocal": (lambda z: 1 / z, PLANE + HUGE),
    "square": (lambda z: z * z, PLANE),
    "negative": (lambda z: -z, ORDINARY),
    "add": (lambda a, b: a + b, _PAIRS[:8]),
    "subtract": (lambda a, b: a - b, _PAIRS[:8]),
    "multiply": (lambda a, b: a * b, _PAIRS[:8]),
    "divide": (lambda a, b: a / b, [*_PAIRS[:8], *((z * (2 - 1j), z) for z in HUGE)]),
    "power": (mp.power, _PAIRS),
    "lerp": (lambda a, b, w: a + w * (b - a), _TRIPLES),
    "addcmul": (lambda x, a, b: x + a * b, _TRIPLES),
    "addcdiv": (lambda x, a, b: x + a / b, _TRIPLES),
}


def _truths(function: Callable[..., Any], point: Sequence[complex]) -> Callable[..., Any]:
    """The partial derivative of given orders, from differences with digits to spare."""
    sizes = [min(abs(z), 1.0) if abs(z) < 1e100 else abs(z) for z in point]
    steps = [mp.ldexp(size or 1.0, -_STEP_BITS) for size in sizes]
    extra = int(max(3 * min(abs(z), 900) + 4 * abs(math.log2(abs(z) or 1)) for z in point))
    known: dict[tuple[int, ...], Any] = {}

    def at(offsets: tuple[int, ...]) -> Any:
        if offsets not in known:
            known[offsets] = function(
                *(mp.mpc(z) + n * h for z, n, h in zip(point, offsets, steps))
            )
        return known[offsets]

    def partial(orders: Sequence[int]) -> Any:
        with mp.workprec((ORDER + 3) * _STEP_BITS + extra):
            terms = (
                at(k) * math.prod((-1) ** (n - j) * math.comb(n, j) for n, j in zip(orders, k))
                for k in itertools.product(*(range(n + 1) for n in orders))
            )
            return mp.fsum(terms) / mp.fprod(h**n for h, n in zip(steps, orders))

    return partial


def check(
    op: Any, function: Callable[..., Any], points: Sequence[Any], tolerance: float = TOLERANCE
) -> float:
    """The worst relative error at the well-conditioned points. Raises if one is too large."""
    points = [p if isinstance(p, tuple) else (p,) for p in points]
    count, inputs = len(points[0]), [np.array(column, complex) for column in zip(*points)]
    truths, worst, failures = [_truths(function, point) for point in points], 0.0, []
    for path in itertools.combinations_with_replacement(range(count), ORDER - 1):
        hot = [tuple(np.full(len(points), i == j, complex) for i in range(count)) for j in path]
        cotangents = [None, *(v if count > 1 else v[0] for v in hot)]
        found = gradoracle.reference(op, inputs, order=ORDER, cotangents=cotangents)
        arrays = {(): found.value} | {
            (*path[: order - 1], wrt): found.grad(order, wrt)
            for order in range(1, ORDER + 1)
            for wrt in range(count)
        }
        for (taken, array), (row, point) in itertools.product(arrays.items(), enumerate(points)):
            right, *following = (
                truths[row]([(*taken, more).count(i) for i in range(count)])
                for more in (None, *range(count))
            )
            if abs(right) > 1e305:
                continue
            slack = UNDERFLOW + ROUNDING * sum(abs(d * z) for d, z in zip(following, point))
            slack += 1e-40 * (abs(right) < 1e-40 and count > 1)  # A derivative that is 0.
            error = abs(array[row] - right) if np.isfinite(array[row]) else mp.inf
            if slack <= tolerance * abs(right) / 16:
                worst = max(worst, float(error / abs(right)))
            if error > max(tolerance * abs(right), slack):
                failures.append(f"∂{taken} at {point}: {array[row]}, not {mp.nstr(right, 17)}")
    assert not failures, "\n  ".join([str(op), *failures])
    return worst


def certify(name: str) -> float:
    """The worst relative error of an elementwise operator that takes complex arguments."""
    if name == "abs":  # It is not holomorphic.
        points = np.array(ORDINARY + BESIDE_CUTS)
        error = worst_error(lookup(name), each(abs), [points], {})
        assert error <= TOLERANCE, f"abs of a complex number is off by {error:.2g}"
        return error
    return check(name, *TRUTHS[name])
