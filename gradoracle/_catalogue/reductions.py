"""Reductions. As in NumPy, `axis=None` reduces the whole array."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax, nn

from gradoracle._catalogue._tensors import Axis, masked, offset, spread, tied, with_zeros
from gradoracle._core.domains import Sample
from gradoracle._core.op import Op, define
from gradoracle._graph.primitives import above, exact

_SHAPES = [Sample((3, 5)), Sample((3, 67), axis=1), Sample((2, 3, 4), axis=(0, 2), keepdims=True)]
_EDGES = [Sample((), label="scalar"), Sample((0, 3), axis=1, label="empty")]
_TIES = Sample((3, 5), axis=1, prepare=tied, label="ties")
_MOMENTS = [
    *_SHAPES,
    Sample((4, 3), axis=0, correction=0),
    Sample((3, 8), axis=1, prepare=offset, label="offset"),
]


def _reduction(name: str, function: Callable[..., Array], *samples: Sample, **options: Any) -> Op:
    def reduce(x: Array, *, axis: Axis = None, keepdims: bool = False) -> Array:
        return function(x, axis, keepdims=keepdims)

    return define(name=name, samples=samples, **options)(reduce)


sum = _reduction("sum", jnp.sum, *_SHAPES, *_EDGES, complex=True)
mean = _reduction("mean", jnp.mean, *_SHAPES, *_EDGES, complex=True)
prod = _reduction(
    "prod",
    jnp.prod,
    Sample((3, 5), axis=1),
    Sample((5,)),
    Sample((2, 3, 2), axis=(0, 2), keepdims=True),
    Sample((3, 4), axis=1, prepare=with_zeros, label="zeros"),
    *_EDGES,
    domain=(-2, 2),
    complex=True,
)
max = _reduction("max", jnp.max, *_SHAPES, _TIES, *_EDGES, aliases=["amax"])
min = _reduction("min", jnp.min, *_SHAPES, _TIES, *_EDGES, aliases=["amin"])
ptp = _reduction("ptp", jnp.ptp, *_SHAPES, _TIES)


def _uncentred(
    x: Array, *, axis: Axis = None, keepdims: bool = False, correction: float = 1
) -> Array:
    """The variance, with a tangent that is not centred, since the deviations sum to 0 anyway."""

    def variance(x: Array) -> Array:
        return var(x, axis=axis, keepdims=keepdims, correction=correction)

    def tangent(t: Array, y: Array, x: Array) -> Array:
        terms = (t * jnp.conj(x - jnp.mean(x, axis, keepdims=True))).real
        return 2 * jnp.sum(terms, axis, keepdims=keepdims) / (x.size // (y.size or 1) - correction)

    function = jax.custom_jvp(variance)
    function.defjvps(tangent)
    return function(x)


@define(samples=_MOMENTS, aliases=["variance"], formulas=[_uncentred])
def var(x: Array, *, axis: Axis = None, keepdims: bool = False, correction: float = 1) -> Array:
    """Σ (x − mean x)² / (n − correction)."""
    centre = jnp.mean(x, axis, keepdims=True)
    freedom = x.size // (centre.size or 1) - correction
    total = jnp.sum(_square(x - centre), axis, keepdims=keepdims)
    return total / freedom if freedom > 0 else total * np.nan


@define(samples=_MOMENTS, formulas=[lambda x, **params: jnp.sqrt(_uncentred(x, **params))])
def std(x: Array, *, axis: Axis = None, keepdims: bool = False, correction: float = 1) -> Array:
    """√var(x)."""
    return jnp.sqrt(var(x, axis=axis, keepdims=keepdims, correction=correction))


def _square(x: Array) -> Array:
    return jnp.square(x.real) + jnp.square(x.imag) if jnp.iscomplexobj(x) else jnp.square(x)


@define(
    samples=[
        *_SHAPES,
        Sample((3, 5), axis=1, ord=1),
        Sample((3, 5), axis=0, ord=3),
        Sample((3, 5), axis=1, ord=math.inf),
    ],
    aliases=["vector_norm"],
)
def norm(x: Array, *, ord: float = 2, axis: Axis = None, keepdims: bool = False) -> Array:
    """(Σ |x|^ord)^(1 / ord), over all of `axis` as one vector."""
    if isinstance(ord, str) or ord == 0:
        raise ValueError(f"ord must be a number other than 0, not {ord!r}")
    if ord in (1, math.inf, -math.inf):
        reduce = jnp.sum if ord == 1 else jnp.max if ord > 0 else jnp.min
        return reduce(abs(x), axis, keepdims=keepdims)
    # The powers of a huge or tiny vector would leave float64's range, so it is scaled first.
    peak = exact(jnp.max(abs(lax.stop_gradient(x)), axis, keepdims=True, initial=0.0))
    limit = 2.0 ** int(np.clip(400 / abs(ord), 1, 200))
    extreme = jnp.isfinite(peak) & above(peak, 0) & (above(peak, limit) | above(1 / limit, peak))
    scale = jnp.where(extreme, peak, 1.0)
    x = jnp.where(extreme, x / scale, x)
    if ord == 2:
        y = jnp.sqrt(jnp.sum(_square(x), axis, keepdims=True))
    else:
        powers = _square(x) ** (ord / 2) if ord % 2 == 0 else abs(x) ** ord
        y = jnp.sum(powers, axis, keepdims=True) ** (1 / ord)
    y = jnp.where(extreme, y * scale, y)
    return y if keepdims else y.squeeze(axis)


logsumexp = _reduction(
    "logsumexp",
    nn.logsumexp,
    *_SHAPES,
    Sample((3, 5), axis=1, prepare=masked, label="masked"),
    Sample((3, 5), axis=1, prepare=spread, label="saturated"),
    _TIES,
    *_EDGES,
)


@define(samples=[Sample((3, 5), (3, 5)), Sample((4, 3), (4, 3), axis=0)], aliases=["trapz"])
def trapezoid(y: Array, x: Array | None = None, *, axis: int = -1) -> Array:
    """∫ y dx by the trapezoidal rule. Without x, the points are 1 apart."""
    return jnp.trapezoid(y, x, axis=axis)
