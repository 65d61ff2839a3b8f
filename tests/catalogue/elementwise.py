"""Elementwise operators: every partial derivative of orders 0 to 4, against mpmath."""

import itertools
import math
import sys
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from mpmath import mp

import gradoracle
from gradoracle._catalogue import lookup
from gradoracle._core.domains import Reals
from tests.catalogue import complex_plane
from tests.catalogue.elementwise_truths import TRUTHS, Truth
from tests.catalogue.partials import ROUNDING, UNDERFLOW, Orders, multi_indices, partials, step

NAMES = set(TRUTHS)
ORDER = 4
TOLERANCE = 1e-12
NEGLIGIBLE = 1e-50
"""What the differences may leave of a derivative that vanishes at 0."""


def certify(name: str, full: bool) -> float:
    """The worst relative error at the well-conditioned points."""
    op = lookup(name)
    worst = complex_plane.certify(name) if op.complex else 0.0
    for truth in TRUTHS[name] if full else TRUTHS[name][:2]:
        points = list(truth.points)
        if full:
            points += [*truth.more, *_ordinary_points(op)]
        worst = max(worst, check(_one_slope_each if name == "prelu" else op, truth, points))
    return worst


def _one_slope_each(x, weight):
    return lookup("prelu")(x[None], weight)[0]


def _ordinary_points(op: gradoracle.Op) -> list[tuple[Any, ...]]:
    random = np.random.default_rng(0)
    count = 40 if len(op.domain) == 1 else 8
    return list(zip(*(domain.place(random.random(count)).tolist() for domain in op.domain)))


def check(op: Any, truth: Truth, points: list[tuple[Any, ...]]) -> float:
    """Compare an operator, or a bare function, with mpmath at some points."""
    domains = getattr(op, "domain", [Reals()] * len(points[0]))
    varied = sum(isinstance(domain, Reals) for domain in domains)
    worst, failures = 0.0, []
    for point, got in zip(points, _derivatives(op, truth, points, varied)):
        function = _with_rest(truth.function, point[varied:], truth.params)
        right = partials(function, point[:varied], ORDER + 1)
        for k, value in got:
            if abs(right[k]) > sys.float_info.max / 1e3:
                continue
            error = abs(value - right[k]) if math.isfinite(value) else mp.inf
            slack = _conditioning(right, k, point[:varied])
            if math.isnan(value) and slack > max(abs(right[k]), NEGLIGIBLE):
                continue  # Rounding an input leaves no digit, so "undetermined" is the truth.
            if slack <= TOLERANCE * abs(right[k]) / 16:
                worst = max(worst, float(error / abs(right[k])))
            if error > max(TOLERANCE * abs(right[k]), slack):
                failures.append(f"∂{k} at {point}: {value!r}, not {mp.nstr(right[k], 17)}")
    failures = list(dict.fromkeys(failures))
    assert not failures, "\n  ".join([f"{op} {truth.params}", *failures])
    return worst


def _with_rest(function: Callable[..., Any], rest: Any, params: Any) -> Callable[..., Any]:
    return lambda *varied: function(*varied, *rest, **params)


def _conditioning(right: dict[Orders, Any], k: Orders, point: tuple[float, ...]) -> Any:
    """How far a derivative moves when the inputs are rounded, or across the differences' steps."""
    slack = mp.mpf(NEGLIGIBLE if 0 in point else UNDERFLOW)
    for axis, x in enumerate(point):
        following = tuple(n + (j == axis) for j, n in enumerate(k))
        slack += abs(right[following]) * (ROUNDING * abs(x) + ORDER * step(x))
    return slack


def _derivatives(
    op: Any, truth: Truth, points: list[tuple[Any, ...]], varied: int
) -> Iterator[list[tuple[Orders, float]]]:
    """For each point, the reference's partial derivatives. One-hot cotangents pick them out."""
    paths = list(itertools.combinations_with_replacement(range(varied), ORDER - 1))
    columns = [np.array(column) for column in zip(*points)]
    inputs = [np.repeat(column, len(paths)) for column in columns]
    inputs[:varied] = [x.astype(np.float64) for x in inputs[:varied]]
    cotangents: list[Any] = [None]
    for choices in zip(*paths):
        hot = [np.tile(np.equal(choices, i) * 1.0, len(points)) for i in range(varied)]
        cotangents.append(tuple(hot) if varied > 1 else hot[0])
    reference = gradoracle.reference(
        op, inputs, order=ORDER, params=truth.params, cotangents=cotangents
    )
    for row in range(len(points)):
        found = [((0,) * varied, float(reference.value[row * len(paths)]))]
        for (column, path), order, wrt in itertools.product(
            enumerate(paths), range(1, ORDER + 1), range(varied)
        ):
            taken = [*path[: order - 1], wrt]
            value = float(reference.grad(order, wrt)[row * len(paths) + column])
            found.append((tuple(map(taken.count, range(varied))), value))
        assert {k for k, _ in found} == set(multi_indices(varied, ORDER))
        yield found
