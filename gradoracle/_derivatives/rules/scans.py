"""The running log-sum-exp, whose backward kernels take from the output as it was rounded."""

import jax.numpy as jnp
from jax import Array, lax

from gradoracle._derivatives.rules.elementary import logaddexp
from gradoracle._derivatives.rules.registry import TEXTBOOK, Rule, rule, with_slopes

_NEGLIGIBLE = 1024.0
"""A term this far below another adds nothing to it. Unlike −inf, it leaves σ finite."""


def _weight(x: Array, y: Array) -> Array:
    return lax.exp(x - jnp.where(jnp.isfinite(y), y, 0.0))


_from_output: Rule = with_slopes(
    logaddexp, lambda a, _, y: _weight(a, y), lambda _, b, y: _weight(b, y)
)


@rule(TEXTBOOK, "cumlogsumexp")
def _running_logsumexp(x: Array, *, axis: int, reverse: bool) -> Array:
    # A kernel computes exp(xⱼ − yᵢ) even for the first element, where that is exactly 1.
    alone = _from_output(x, lax.stop_gradient(x) - _NEGLIGIBLE)
    return lax.associative_scan(_from_output, alone, reverse, axis)
