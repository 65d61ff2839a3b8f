"""Softmax, log-softmax and log-sum-exp, which leave no name in a jaxpr and are found by pattern."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from gradoracle._derivatives.rules.registry import STABLE, TEXTBOOK, Rule, with_tangent
from gradoracle._graph.matching import Match, Node, match, op
from gradoracle._graph.primitives import above, accumulated, exact, stored
from gradoracle._graph.program import Program, Step
from gradoracle._graph.types import ArrayLike

Axes = tuple[int, ...]

_SCORES, _UNSHIFTED, _SHIFT = Node(), Node(), Node()
_EXP = op("exp", _SCORES)
_SUM = op("reduce_sum", _EXP)
_MAGNITUDE = op("either", _SUM, op("abs", _SUM))  # JAX's logsumexp takes the absolute value.
_BROADCAST = op("broadcast_in_dim", _MAGNITUDE)
_TOTAL = op("either", _BROADCAST, _MAGNITUDE)
_PATTERNS = {
    "softmax": op("div", _EXP, _TOTAL),
    "log_softmax": op("sub", _SCORES, op("log", _TOTAL)),
    "logsumexp": op("log", _TOTAL),
}


class _Value(NamedTuple):
    """What a node stands for."""

    slot: int
    shape: tuple[int, ...]
    dtype: Any = None


def as_single_steps(program: Program, inputs: Sequence[Any]) -> Program:
    """The program with one step for each of the three functions, in place of its parts."""
    given = program.constants | dict(zip(program.inputs, inputs, strict=True))
    nodes = {slot: Node(value=_Value(slot, np.shape(x))) for slot, x in given.items()}
    steps = []
    for step in program.steps:
        operands = tuple(nodes[slot] for slot in step.inputs)
        for slot, t in zip(step.outputs, step.types):
            nodes[slot] = Node(step.name, operands, step.params, _Value(slot, t.shape, t.dtype))
        steps.append(_matched(step, nodes[step.outputs[0]]))
    return replace(program, steps=tuple(steps)).only(program.outputs)


def _matched(step: Step, node: Node) -> Step:
    """The step for the whole function that this step ends, or else the step itself."""
    for kind, pattern in _PATTERNS.items():
        found = match(pattern, node)
        if found and found[_EXP].value.dtype.kind == "f" and _lines_up(found, kind == "logsumexp"):
            axes = found[_SUM].params["axes"]
            x, *shift = _split_shift(found[_SCORES], axes)
            inputs = (found[_SCORES].value.slot, *shift) if kind == "logsumexp" else (x,)
            params = {"axes": axes, "shape": step.types[0].shape}
            return step._replace(name=f"matched {kind}", params=params, inputs=inputs)
    return step


def _lines_up(found: Match, may_drop_axes: bool) -> bool:
    """Whether the sum has terms, and each total broadcasts against its own terms."""
    shape, axes = found[_EXP].value.shape, found[_SUM].params["axes"]
    others = tuple(k for k in range(len(shape)) if k not in axes)
    if 0 in shape or _BROADCAST not in found:
        return 0 not in shape and (may_drop_axes or not others)
    params = found[_BROADCAST].params
    keepdims = [1 if k in axes else n for k, n in enumerate(shape)]
    return tuple(params["broadcast_dimensions"]) == others and list(params["shape"]) == keepdims


def _split_shift(scores: Node, axes: Axes) -> list[int]:
    """The slots of x and of a shift that is constant along the axes, if the scores are x − shift.

    Otherwise that of the scores alone.
    """
    if found := match(op("sub", _UNSHIFTED, _SHIFT), scores):
        x, shift = found[_UNSHIFTED].value, found[_SHIFT].value
        is_constant = not shift.shape or all(shift.shape[k] == 1 for k in axes)
        if is_constant and x.shape == scores.value.shape:
            return [x.slot, shift.slot]
    return [scores.value.slot]


def _sum(x: Array, axes: Axes) -> Array:
    return jnp.sum(x, axes, keepdims=True)


def _peak(x: Array, axes: Axes) -> Array:
    peak = jnp.max(lax.stop_gradient(x), axes, keepdims=True)
    return exact(jnp.where(jnp.isfinite(peak), peak, 0.0))


def _total(terms: Array, peak: ArrayLike, axes: Axes, textbook: bool) -> Array:
    """Σ terms. FlashAttention keeps it as peak + log Σ, whose rounding grows with the peak."""
    return accumulated(_sum(terms, axes), peak) if textbook else _sum(terms, axes)


def _anchored(t: Array, probabilities: Array, axes: Axes, textbook: bool) -> Array:
    """t, less its entry where p > 0.75. The derivative is the same, but 1 − p cannot cancel."""
    if textbook:
        return t
    dominant = above(probabilities, 0.75)
    return jnp.where(dominant, 0.0, t - _sum(jnp.where(dominant, t, 0.0), axes))


def _log_total(shifted: Array, peak: ArrayLike, axes: Axes, textbook: bool) -> Array:
    terms = lax.exp(shifted)
    total = _total(terms, peak, axes, textbook)
    if textbook:
        return lax.log(total)
    dominant = above(terms, 0.75 * total)
    rest = lax.log1p(_sum(jnp.where(dominant, 0.0, terms), axes))
    top = _sum(jnp.where(dominant, shifted, 0.0), axes)  # 0, but it carries the peak's error.
    return jnp.where(jnp.any(dominant, axes, keepdims=True), top + rest, lax.log(total))


def _softmax(x: Array, *, axes: Axes, textbook: bool = False) -> Array:
    """exp(x) / Σ exp(x)."""

    def value(x: Array) -> Array:
        peak = _peak(x, axes)
        terms = lax.exp(x - peak)
        return terms / _total(terms, peak, axes, textbook)

    def tangent(y: Array, _: Sequence[Array], tangents: Sequence[Array]) -> Array:
        # This form transposes to y · (g − Σ y g), in which the error of y does not count twice.
        weighted = y * _anchored(tangents[0], y, axes, textbook)
        return weighted - y * _sum(weighted, axes)

    return with_tangent(value, tangent)(x)


def _log_softmax(x: Array, *, axes: Axes, textbook: bool) -> Array:
    """x − log Σ exp(x)."""

    def value(x: Array) -> Array:
        peak = _peak(x, axes)
        return x - peak - _log_total(x - peak, peak, axes, textbook)

    def tangent(y: Array, operands: Sequence[Array], tangents: Sequence[Array]) -> Array:
        probabilities = lax.exp(y) if textbook else _softmax(operands[0], axes=axes)
        t = _anchored(tangents[0], probabilities, axes, textbook)
        return t - _sum(probabilities * t, axes)

    return with_tangent(value, tangent)(x)


def _logsumexp(z: Array, shift: Array | None = None, *, axes: Axes, textbook: bool) -> Array:
    def value(z: Array, _: Array) -> Array:
        peak = _peak(z, axes)
        return peak + _log_total(z - peak, 0.0, axes, textbook)

    def tangent(y: Array, operands: Sequence[Array], tangents: Sequence[Array]) -> Array:
        z, shift = operands
        # The textbook takes exp(x − output), from the output as it was rounded.
        probabilities = lax.exp(z - stored(y, shift)) if textbook else _softmax(z, axes=axes)
        return _sum(probabilities * tangents[0], axes)

    return with_tangent(value, tangent)(z, 0.0 if shift is None else lax.stop_gradient(shift))


def _rule(function: Rule, *, textbook: bool) -> Rule:
    return lambda *xs, axes, shape: function(*xs, axes=axes, textbook=textbook).reshape(shape)


_FUNCTIONS: dict[str, Rule] = {
    "matched log_softmax": _log_softmax,
    "matched logsumexp": _logsumexp,
    "matched softmax": _softmax,
}
STABLE |= {name: _rule(function, textbook=False) for name, function in _FUNCTIONS.items()}
TEXTBOOK |= {name: _rule(function, textbook=True) for name, function in _FUNCTIONS.items()}
