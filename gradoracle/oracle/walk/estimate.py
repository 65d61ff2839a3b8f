"""σ for a primitive without a rule, estimated from its response to random noise."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from gradoracle.oracle.program import Step, bind
from gradoracle.oracle.walk.core import OTHER, Site, rule
from gradoracle.oracle.walk.number import Number, is_inexact, quadrature, root_sum_square

_PROBES = 16
_ROUNDINGS = 8.0
"""Normwise noise on the operands, and again on the results, in roundings of the accumulator."""


def _normwise(site: Site, value: Any) -> Any:
    xp, size = site.xp, max(value.size, 1)
    magnitude = xp.where(xp.isfinite(value), abs(value), 0.0)
    rms = root_sum_square(xp, xp.sum, magnitude) / np.sqrt(size)
    return _ROUNDINGS * site.accumulator.unit * rms * np.sqrt(np.log2(2 * size))


def _responses(step: Step, values: list[Any], noises: dict[int, Any]) -> list[Any]:
    """The floating results' tangents, for a stack of tangents on some operands."""

    def function(varied: dict[int, Any]) -> list[Any]:
        results = bind(step, *(varied.get(k, value) for k, value in enumerate(values)))
        return [y for y in results if is_inexact(y)]

    primals = {k: jnp.asarray(values[k]) for k in noises}
    return jax.vmap(lambda noise: jax.jvp(function, (primals,), (noise,))[1])(noises)


@rule(OTHER)
def _estimate(site: Site, *operands: Number) -> list[Number]:
    xp, values = site.xp, [x.value for x in operands]
    results = site.apply_all(*values)
    if not site.walk.noisy or not any(map(is_inexact, results)):
        return [Number(y) for y in results]
    site.walk.estimated = True
    random, noises = np.random.default_rng(0), {}
    for k, x in enumerate(operands):
        if is_inexact(x.value):
            signs = random.choice([-1.0, 1.0], (_PROBES, *x.value.shape)).astype(x.value.dtype)
            noises[k] = signs * quadrature(xp, x.sigma, _normwise(site, x.value))
    try:
        responses = iter(_responses(site.step, values, noises))
    except NotImplementedError:  # Without a derivative, nothing bounds the error.
        return [Number(y, xp.full(y.shape, np.inf) if is_inexact(y) else None) for y in results]

    def number(y: Any) -> Number:
        response = abs(xp.asarray(next(responses)))
        spread = root_sum_square(xp, lambda terms: xp.sum(terms, 0), response) / np.sqrt(_PROBES)
        return site.rounded(y, spread, _normwise(site, y))

    return [number(y) if is_inexact(y) else Number(y) for y in results]
