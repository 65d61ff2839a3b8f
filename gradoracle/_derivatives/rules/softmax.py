"""Softmax, log-softmax and log-sum-exp, which leave no name in a jaxpr and are found by shape."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from gradoracle._graph.primitives import above, accumulated, exact, stored
from gradoracle._graph.program import Step

Axes = tuple[int, ...]


class Match(NamedTuple):
    """A step whose result is `kind` of `scores`, a slot, over `axes`."""

    kind: str
    scores: int
    axes: Axes
    shift: int | None
    """The slot that was subtracted from the scores, if it is constant along the axes."""
    unshifted: int


def match(step: Step, producers: dict[int, Step], shapes: dict[int, Any]) -> Match | None:
    """Recognise exp(z) / Σ exp(z), z − log Σ exp(z) and log Σ exp(z)."""

    def behind(slot: int, *names: str) -> Step | None:
        found = producers.get(slot)
        return found if found and found.name in names else None

    def sum_of_exp(slot: int, kept: bool) -> tuple[Step, Axes] | None:
        """The exp under a sum. If `kept`, the sum must line up with its terms again."""
        spread = behind(slot, "broadcast_in_dim")
        slot = spread.inputs[0] if spread else slot
        slot = magnitude.inputs[0] if (magnitude := behind(slot, "abs")) else slot
        total = behind(slot, "reduce_sum")
        exp = behind(total.inputs[0], "exp") if total else None
        if not total or not exp or 0 in exp.types[0].shape:
            return None
        axes = total.params["axes"]
        others = tuple(k for k in range(len(exp.types[0].shape)) if k not in axes)
        if not spread:
            return None if kept and others else (exp, axes)
        keepdims = tuple(1 if k in axes else n for k, n in enumerate(exp.types[0].shape))
        lines_up = tuple(spread.params["broadcast_dimensions"]) == others
        return (exp, axes) if lines_up and spread.types[0].shape == keepdims else None

    def found(kind: str, exp: Step, axes: Axes) -> Match:
        scores = exp.inputs[0]
        if difference := behind(scores, "sub"):
            x, shift = difference.inputs
            flat = shapes[shift] == () or all(shapes[shift][k] == 1 for k in axes)
            if flat and shapes[x] == shapes[scores]:
                return Match(kind, scores, axes, shift, x)
        return Match(kind, scores, axes, None, scores)

    if step.name not in ("div", "sub", "log") or step.types[0].dtype.kind != "f":
        return None
    if step.name == "log":
        hit = sum_of_exp(step.inputs[0], kept=False)
        return found("logsumexp", *hit) if hit else None
    first, second = step.inputs
    if step.name == "div":
        hit = sum_of_exp(second, kept=True)
        return found("softmax", *hit) if hit and hit[0].outputs[0] == first else None
    log = behind(second, "log")
    hit = sum_of_exp(log.inputs[0], kept=True) if log else None
    return found("log_softmax", *hit) if hit and hit[0].inputs[0] == first else None


def replace(found: Match, read: Callable[[int], Any], textbook: bool) -> Array:
    """The matched step's result, under the stable or the textbook rule."""
    if found.kind == "softmax":
        return softmax(read(found.unshifted), found.axes, textbook)
    if found.kind == "log_softmax":
        return log_softmax(read(found.unshifted), found.axes, textbook)
    shift = 0.0 if found.shift is None else lax.stop_gradient(read(found.shift))
    return _logsumexp(read(found.scores), shift, found.axes, textbook)


def _sum(x: Array, axes: Axes) -> Array:
    return jnp.sum(x, axes, keepdims=True)


def _peak(x: Array, axes: Axes) -> Array:
    peak = jnp.max(lax.stop_gradient(x), axes, keepdims=True)
    return exact(jnp.where(jnp.isfinite(peak), peak, 0.0))


def _shifted(x: Array, axes: Axes, textbook: bool) -> Array:
    # Kernels that recompute probabilities keep the log-sum-exp in the accumulator's format.
    return x - (accumulated(_peak(x, axes)) if textbook else _peak(x, axes))


def _anchored(t: Array, probabilities: Array, axes: Axes, textbook: bool) -> Array:
    """t, measured from a dominant entry. The result is the same, but 1 − p never cancels."""
    if textbook:
        return t
    dominant = above(probabilities, 0.75)
    return jnp.where(dominant, 0.0, t - _sum(jnp.where(dominant, t, 0.0), axes))


def _log_total(shifted: Array, axes: Axes, textbook: bool) -> Array:
    terms = lax.exp(shifted)
    total = _sum(terms, axes)
    if textbook:
        return lax.log(total)
    dominant = above(terms, 0.75 * total)
    rest = lax.log1p(_sum(jnp.where(dominant, 0.0, terms), axes))
    peak = _sum(jnp.where(dominant, shifted, 0.0), axes)  # 0, but it carries the peak's error.
    return jnp.where(jnp.any(dominant, axes, keepdims=True), peak + rest, lax.log(total))


@partial(jax.custom_jvp, nondiff_argnums=(1, 2))
def softmax(x: Array, axes: Axes, textbook: bool) -> Array:
    """exp(x) / Σ exp(x)."""
    terms = lax.exp(_shifted(x, axes, textbook))
    return terms / _sum(terms, axes)


@softmax.defjvp
def _softmax_jvp(axes: Axes, textbook: bool, primals: Any, tangents: Any) -> tuple[Array, Array]:
    y = softmax(primals[0], axes, textbook)
    # This form transposes to y · (g − Σ y g), in which the error of y does not count twice.
    weighted = y * _anchored(tangents[0], y, axes, textbook)
    return y, weighted - y * _sum(weighted, axes)


@partial(jax.custom_jvp, nondiff_argnums=(1, 2))
def log_softmax(x: Array, axes: Axes, textbook: bool) -> Array:
    """x − log Σ exp(x)."""
    shifted = _shifted(x, axes, textbook)
    return shifted - _log_total(shifted, axes, textbook)


@log_softmax.defjvp
def _log_softmax_jvp(
    axes: Axes, textbook: bool, primals: Any, tangents: Any
) -> tuple[Array, Array]:
    y = log_softmax(primals[0], axes, textbook)
    probabilities = lax.exp(y) if textbook else softmax(primals[0], axes, False)
    t = _anchored(tangents[0], probabilities, axes, textbook)
    return y, t - _sum(probabilities * t, axes)


@partial(jax.custom_jvp, nondiff_argnums=(2, 3))
def _logsumexp(z: Array, shift: Any, axes: Axes, textbook: bool) -> Array:
    peak = _peak(z, axes)
    return peak + _log_total(z - peak, axes, textbook)


@_logsumexp.defjvp
def _logsumexp_jvp(axes: Axes, textbook: bool, primals: Any, tangents: Any) -> tuple[Array, Array]:
    z, shift = primals
    y = _logsumexp(z, shift, axes, textbook)
    # The textbook takes exp(x − output), from the output as it was rounded.
    probabilities = lax.exp(z - stored(y, shift)) if textbook else softmax(z, axes, False)
    return y, _sum(probabilities * tangents[0], axes)
