"""How error passes through sums: reductions, scans, scatters, matrix products, convolutions."""

from collections.abc import Callable
from typing import Any

import numpy as np
from jax import lax

from gradoracle.oracle.walk.core import Site, rule
from gradoracle.oracle.walk.number import Number, quadrature, root_sum_square, scaled, total

_COHERENCE = 0.7
"""The weight of an error that all terms share. One draw of it stands for the whole sum."""


def _accumulation(site: Site, y: Any, spread: Any, count: Any) -> Any:
    """The error of adding `count` terms one by one, whose root sum square is `spread`.

    Partial sums of mixed signs walk at random. Those of one sign grow to the total, and the
    more alike the terms are, the more each addition repeats the last one's rounding.
    """
    xp, size = site.xp, abs(y)
    additions = xp.maximum(count - 1, 0)
    likeness = xp.where(spread > 0, xp.minimum((size / spread) ** 2 / xp.maximum(count, 1), 1), 0)
    growth = 0.5 * xp.sqrt(additions)
    error = quadrature(xp, growth * spread, size * (growth + additions * likeness**2 / 12))
    return site.accumulator.unit * error


def _inherited(xp: Any, independent: Any, *coherent: Any) -> Any:
    """Errors cancel in a sum only if they are independent, and like terms err alike."""
    for error in coherent:
        if error is not None:
            independent = xp.maximum(independent, xp.fmax(_COHERENCE * abs(error), 0.0))
    return independent


def _full(xp: Any, array: Any, x: Number, absent: Any = 0.0) -> Any:
    return xp.broadcast_to(absent if array is None else array, x.value.shape)


def _summed(site: Site, add: Callable[..., Any], *terms: Number, floor: Any = None) -> Number:
    """The result of `add`, a linear function whose coefficients are all 0 or 1."""
    xp = site.xp
    y = add(*(x.value for x in terms))
    zero = None
    if all(x.zero is not None for x in terms):
        zero = add(*(_full(xp, ~x.zero, x).astype(float) for x in terms)) == 0
    if not site.walk.noisy:
        return site.rounded(y, zero=zero)
    count = add(*((x.value != 0).astype(float) for x in terms))
    spread = root_sum_square(xp, add, *(abs(x.value) for x in terms))
    inherited = None
    if any(x.sigma is not None for x in terms):
        sigmas = [_full(xp, x.sigma, x) for x in terms]
        inherited = _inherited(
            xp,
            root_sum_square(xp, add, *sigmas),
            add(*(sigma * xp.sign(x.value) for sigma, x in zip(sigmas, terms))),
            add(*(_full(xp, x.drift, x).astype(x.value.dtype) for x in terms))
            if any(x.drift is not None for x in terms)
            else None,
        )
    # Kernels may store partial sums in the working format, before they add those up.
    partial_sums = xp.where(count > 2, site.format.unit * spread, 0.0)
    own = _accumulation(site, y, spread, count)
    return site.rounded(y, inherited, partial_sums, own, floor, zero=zero)


@rule("reduce_sum", "reduce_window_sum")
def _sum(site: Site, x: Number) -> Number:
    return _summed(site, site.apply, x)


@rule("cumsum")
def _cumsum(site: Site, x: Number) -> Number:
    xp, floor, params = site.xp, None, site.step.params
    if x.derivative and site.walk.noisy and not site.walk.arithmetic.strict:
        # A kernel may take the total less a prefix, which puts the total's error everywhere.
        def whole(terms: Any) -> Any:
            return xp.sum(terms, params["axis"], keepdims=True)

        spread = root_sum_square(xp, whole, abs(x.value))
        floor = _accumulation(site, whole(x.value), spread, x.value.shape[params["axis"]])
        floor = floor + 2 * site.accumulator.unit * spread
        floor = xp.where(xp.isfinite(floor), floor, 0.0)
    return _summed(site, site.apply, x, floor=floor)


@rule("scatter-add", "scatter_add")
def _scatter_add(site: Site, base: Number, indices: Number, updates: Number) -> Number:
    def add(a: Any, b: Any) -> Any:
        layout, mode = site.step.params["dimension_numbers"], site.step.params["mode"]
        return site.xp.asarray(lax.scatter_add(a, indices.value, b, layout, mode=mode))

    return _summed(site, add, base, updates)


@rule("dot_general", "conv_general_dilated")
def _bilinear(site: Site, a: Number, b: Number) -> Number:
    xp, dtype = site.xp, np.result_type(a.value.dtype, b.value.dtype)

    def product(left: Any, right: Any) -> Any:
        common = np.result_type(left.dtype, right.dtype, float)
        return site.apply(_full(xp, left, a).astype(common), _full(xp, right, b).astype(common))

    left, right = a.value.astype(dtype), b.value.astype(dtype)
    y, zero, poisoned = product(left, right), None, None
    if site.walk.careful:
        # Only infinities that meet no structural zero may reach the result.
        live_a, live_b = (~_full(xp, x.zero, x, False) for x in (a, b))
        bad_a, bad_b = ~xp.isfinite(left), ~xp.isfinite(right)
        poisoned = product(bad_a, live_b) + product(live_a, bad_b) > 0
        left, right = xp.where(bad_a, 0.0, left), xp.where(bad_b, 0.0, right)
        y, zero = xp.where(poisoned, y, product(left, right)), product(live_a, live_b) == 0
    if not site.walk.noisy:
        return site.rounded(y, zero=zero)

    sigma_a, sigma_b = a.sigma, b.sigma
    if poisoned is not None:
        sigma_a = None if sigma_a is None else xp.where(bad_a, 0.0, sigma_a)
        sigma_b = None if sigma_b is None else xp.where(bad_b, 0.0, sigma_b)
    size_a, size_b = abs(left), abs(right)
    from_a = from_b = None
    if sigma_a is not None:
        from_a = _inherited(
            xp,
            root_sum_square(xp, product, sigma_a, quadrature(xp, size_b, sigma_b)),
            product(sigma_a * xp.sign(left), right),
            None if a.drift is None else product(a.drift, right),
        )
    if sigma_b is not None:
        from_b = _inherited(
            xp,
            root_sum_square(xp, product, size_a, sigma_b),
            product(left, sigma_b * xp.sign(right)),
            None if b.drift is None else product(left, b.drift),
        )
    spread, count = root_sum_square(xp, product, size_a, size_b), product(left != 0, right != 0)
    # Each product may be rounded, or flushed, before it is added.
    flushed = xp.minimum(spread, site.format.floor) * xp.sqrt(count)
    products = total(scaled(site.format.unit, spread), flushed)
    return site.rounded(
        y, from_a, from_b, products, _accumulation(site, y, spread, count), zero=zero
    )
