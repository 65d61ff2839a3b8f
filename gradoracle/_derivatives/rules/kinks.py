"""Functions with kinks, ties or jumps. `side`, `share` and `division` mark each choice of slope."""

import itertools
from functools import partial
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from gradoracle._derivatives.rules.elementary import hypot, logaddexp
from gradoracle._derivatives.rules.registry import STABLE, Rule, rule, with_slopes, with_tangent
from gradoracle._graph.primitives import above, division, share, side


def _weight(sign: Array) -> Array:
    # A choice among constants, so that the error interpreter knows the weight to be exact.
    return jnp.where(above(sign, 0.0), 1.0, jnp.where(above(0.0, sign), 0.0, 0.5))


maximum = STABLE["max"] = with_slopes(
    jnp.maximum,
    lambda a, b, _: _weight(side(a, b, "max")),
    lambda a, b, _: _weight(-side(a, b, "max")),
)
minimum = STABLE["min"] = with_slopes(
    jnp.minimum,
    lambda a, b, _: _weight(-side(a, b, "min")),
    lambda a, b, _: _weight(side(a, b, "min")),
)
_real_abs = with_slopes(lax.abs, lambda x, _: side(x, 0.0, "abs"))


@rule(STABLE, "abs", complex=True)
def absolute(x: Array) -> Array:
    """|x|."""
    return hypot(x.real, x.imag) if jnp.iscomplexobj(x) else _real_abs(x)


def _modulo(floor: bool) -> Rule:
    return with_slopes(
        lambda a, b: division(a, b, floor=floor)[1],
        lambda a, b, _: 1.0,
        lambda a, b, _: -division(a, b, floor=floor)[0],
    )


def _extreme(sign: int, x: Array, *, axes: tuple[int, ...], **_: Any) -> Array:
    """A maximum over some axes or, if the sign is negative, a minimum."""
    return with_tangent(
        lambda x: (lax.reduce_max if sign > 0 else lax.reduce_min)(x, axes),
        lambda _, xs, ts: lax.reduce_sum(ts[0] * share(xs[0] if sign > 0 else -xs[0], axes), axes),
    )(x)


def _pool(sign: int, x: Array, **params: Any) -> Array:
    """A windowed maximum, as the maximum over one shifted copy for each place in the window."""
    window, strides = params["window_dimensions"], params["window_strides"]
    spacing = params["window_dilation"]
    pads = [(*pad, step - 1) for pad, step in zip(params["padding"], params["base_dilation"])]
    x = lax.pad(x, np.array(-sign * np.inf, x.dtype), pads)
    spans = [max(0, n - (w - 1) * d) for n, w, d in zip(x.shape, window, spacing)]
    starts = itertools.product(*(range(0, w * d, d) for w, d in zip(window, spacing)))
    copies = [lax.slice(x, start, np.add(start, spans).tolist(), strides) for start in starts]
    return _extreme(sign, jnp.stack(copies), axes=(0,))


def _running(combine: Rule, x: Array, *, axis: int, reverse: bool) -> Array:
    return lax.associative_scan(combine, x, reverse, axis)


STABLE |= {
    "clamp": lambda low, x, high: minimum(maximum(x, low), high),
    "cumlogsumexp": partial(_running, logaddexp),
    "cummax": partial(_running, maximum),
    "cummin": partial(_running, minimum),
    "floor_divide()": lambda a, b: division(a, b, floor=True)[0],
    "reduce_max": partial(_extreme, 1),
    "reduce_min": partial(_extreme, -1),
    "reduce_window_max": partial(_pool, 1),
    "reduce_window_min": partial(_pool, -1),
    "rem": _modulo(floor=False),
    "remainder()": _modulo(floor=True),
}
