"""Estimate σ for a primitive without a rule, by perturbing its operands with random noise."""

import math
from collections.abc import Callable, Hashable, Iterator
from dataclasses import replace
from functools import lru_cache
from typing import Any

import jax
import numpy as np
from jax.extend.core import Primitive

from gradoracle._graph.jax_compat import apply
from gradoracle._graph.program import Program, flatten
from gradoracle._graph.types import Array, Jaxpr
from gradoracle._rounding.interpreter import OTHER, StepContext, rule
from gradoracle._rounding.linalg import fourier, functions, spectra, systems  # noqa: F401
from gradoracle._rounding.linalg.backward_error import noise, result, rms
from gradoracle._rounding.tracked import Tracked, is_inexact

_PROBES = 16
_ROUNDINGS = 8.0
"""Noise on the operands, and again on the results, in roundings of the accumulator."""
_ON_MATRICES = {"eig", "eigh", "geqrf", "hessenberg", "householder_product", "lu", "qr", "schur"}
"""Primitives that work on a batch of matrices, each of which has its own scale of error."""
_ON_MATRICES |= {"svd", "tridiagonal"}
"""Primitives that treat the matrices of their first operand's batch apart, at any scales."""


def _own(ctx: StepContext, value: Array, batch: int) -> Array:
    """Return a routine's own error: a few roundings of the array's RMS, or of a larger element."""
    xp, axes = ctx.xp, tuple(range(batch, value.ndim))
    magnitude = xp.where(xp.isfinite(value), abs(value), 0.0)
    growth = math.sqrt(math.log2(2 * max(math.prod(value.shape[batch:]), 1)))
    unit = _ROUNDINGS * ctx.accumulator.unit
    return unit * xp.maximum(growth * rms(xp, magnitude, axes), magnitude)


def _prober(primitive: Primitive, params: tuple[tuple[str, Hashable], ...]) -> Callable[..., Any]:
    """Compile a function that pushes a stack of perturbations through a primitive's JVP."""

    def responses(values: list[Array], noises: dict[int, Array]) -> list[Array]:
        def function(varied: dict[int, Array]) -> list[Array]:
            operands = [varied.get(k, x) for k, x in enumerate(values)]
            results = apply(primitive, dict(params), *operands)
            return [y for y in jax.tree.leaves(results) if is_inexact(y)]

        primals = {k: values[k] for k in noises}
        return jax.vmap(lambda noise: jax.jvp(function, (primals,), (noise,))[1])(noises)

    return jax.jit(responses)


_cached_prober = lru_cache(maxsize=32)(_prober)


@rule(OTHER)
def _estimate(ctx: StepContext, *operands: Tracked) -> list[Tracked]:
    xp, step, values = ctx.xp, ctx.step, [x.value for x in operands]
    results = ctx.apply_all(*values)
    if not ctx.track_error or not any(map(is_inexact, results)):
        return [Tracked(y) for y in results]
    batch = values[0].ndim - 2 if step.name in _ON_MATRICES else 0
    random, noises = np.random.default_rng(0), {}
    for k, x in enumerate(operands):
        if is_inexact(x.value):
            signs = random.choice([-1.0, 1.0], (2, _PROBES, *x.value.shape))
            signs[0, 0] = 1.0  # One probe stands for an error that all elements share.
            signs = signs[0] + 1j * signs[1] if x.value.dtype.kind == "c" else signs[0]
            noises[k] = signs * noise(xp, x, _own(ctx, x.value, batch))
    params = tuple(step.params.items())
    try:
        hash(params)
        prober = _cached_prober(step.primitive, params)
    except TypeError:
        prober = _prober(step.primitive, params)
    try:
        responses = iter(prober(values, noises))
    except (NotImplementedError, TypeError, ValueError):
        # The primitive has no JVP, so use finite differences.
        responses = _differences(ctx, values, noises, results)

    def number(y: Array) -> Tracked:
        spread = rms(xp, xp.asarray(next(responses)), (0,))[0]
        return result(ctx, y, spread, _own(ctx, y, batch))

    return [number(y) if is_inexact(y) else Tracked(y) for y in results]


def _differences(
    ctx: StepContext, values: list[Array], noises: dict[int, Array], results: list[Array]
) -> Iterator[Array]:
    moved = [
        ctx.apply_all(*(x + noises[k][probe] if k in noises else x for k, x in enumerate(values)))
        for probe in range(_PROBES)
    ]
    return (ctx.xp.stack(ys) - y for y, *ys in zip(results, *moved) if is_inexact(y))


@lru_cache(maxsize=32)
def _flattened(jaxpr: Jaxpr) -> Program:
    return flatten(jaxpr)


@rule("while")
def _while(ctx: StepContext, *operands: Tracked) -> list[Tracked]:
    """In NumPy, run a loop one iteration at a time, so that the roundings inside it count."""
    if ctx.xp is not np:
        return _estimate(ctx, *operands)
    interpreter, params, key = ctx.interpreter, ctx.step.params, (ctx.path, ctx.step.outputs[0])
    test, body = _flattened(params["cond_jaxpr"]), _flattened(params["body_jaxpr"])
    first, second = params["cond_nconsts"], params["cond_nconsts"] + params["body_nconsts"]
    state, count = list(operands[second:]), 0

    def continues() -> Array:
        # A forced branch could keep the loop from ending, so reuse the first run's iteration count.
        if interpreter.branch_choice and key in interpreter.margins:
            return count < interpreter.margins[key]
        aside = replace(
            interpreter, track_error=True, branch_choice=None, margins={}, branches={}, tie_sizes=[]
        )
        return aside.run(test, [*operands[:first], *state])[0].value

    while np.ndim(more := continues()) == 0 and more:
        state = interpreter.run(body, [*operands[first:second], *state], (key, count))
        count += 1
    if np.ndim(more):  # A batch of loops, each with its own end.
        return _estimate(ctx, *operands)
    interpreter.margins[key] = count
    return state
