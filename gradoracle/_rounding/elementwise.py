"""How error passes through the elementwise primitives."""

from dataclasses import replace

import numpy as np

from gradoracle._core import thresholds
from gradoracle._core.formats import FLOAT64, coarsest, format_of, has_format
from gradoracle._graph.types import Array, Namespace
from gradoracle._rounding.arithmetic import either, is_possible
from gradoracle._rounding.branches import jump
from gradoracle._rounding.interpreter import StepContext, rule
from gradoracle._rounding.tracked import (
    Tracked,
    is_inexact,
    known_error,
    magnitude,
    quadrature,
    scaled,
    total,
)


def _either(a: Array | None, b: Array | None) -> Array | None:
    return b if a is None else a if b is None else a | b


def near_pole(xp: Namespace, ratio: Array) -> Array | float:
    """Return the factor on a first-order error, when σ is `ratio` times the distance to a pole."""
    if xp is np and ratio.max(initial=0.0) < 1e-3:
        return 1.0
    return xp.where(ratio >= 1, np.inf, 1 / xp.maximum(1 - 2 * ratio, 1 / 32))


def hypot(a: float, b: float) -> float:
    return (a * a + b * b) ** 0.5


def rounding(ctx: StepContext, value: Array) -> float:
    return ctx.format.unit * (2 if value.dtype.kind == "c" else 1)


@rule("add", "add_any", "sub", elementwise=True)
def _add(ctx: StepContext, a: Tracked, b: Tracked) -> Tracked:
    y = a.value - b.value if ctx.step.name == "sub" else a.value + b.value
    zero = None if a.zero is None or b.zero is None else a.zero & b.zero
    errors = [a.sigma, b.sigma]
    if a.derivative and b.derivative and ctx.track_error and not ctx.strict:
        # A kernel may scale, and so round, each of two exact cotangents before it adds them.
        errors = [ctx.format.unit * x.value if x.is_exact else x.sigma for x in (a, b)]
    return ctx.rounded(y, *errors, zero=zero)


@rule("mul", elementwise=True)
def _mul(ctx: StepContext, a: Tracked, b: Tracked) -> Tracked:
    y = a.value * b.value
    if a is b:
        return _power(ctx, a, y, 2)
    result = ctx.rounded(
        y,
        scaled(b.value, a.sigma),
        scaled(a.value, b.sigma),
        None if a.sigma is None else scaled(a.sigma, b.sigma),
        unit=rounding(ctx, y),
        is_rounded=not (a.dyadic or b.dyadic),
        zero=_either(a.zero, b.zero),
    )
    result.dyadic = a.dyadic and b.dyadic
    return result


@rule("div", elementwise=True)
def _div(ctx: StepContext, a: Tracked, b: Tracked) -> Tracked:
    y = a.value / b.value
    errors = [None if a.sigma is None else a.sigma / abs(b.value)]
    if b.sigma is not None:
        ratio = b.sigma / abs(b.value)
        size = quadrature(ctx.xp, abs(y), errors[0])
        errors.append(size * ratio * near_pole(ctx.xp, ratio))
    return ctx.rounded(
        y,
        *errors,
        unit=rounding(ctx, y),
        is_rounded=not b.dyadic,
        zero=a.zero,
    )


@rule("square", "integer_pow", "sqrt", "rsqrt", elementwise=True)
def _fixed_power(ctx: StepContext, x: Tracked) -> Tracked:
    exponent = {"square": 2, "sqrt": 0.5, "rsqrt": -0.5}.get(ctx.step.name)
    return _power(ctx, x, ctx.apply(x.value), exponent or ctx.step.params["y"])


def _power(ctx: StepContext, x: Tracked, y: Array, p: float) -> Tracked:
    xp, error = ctx.xp, None
    if p == 0 or p == 1:
        return replace(x) if p else Tracked(y)
    if x.sigma is not None and p > 1:
        # Take the slope one σ further from 0, since at 0 itself it would give no error.
        size = abs(x.value) + x.sigma
        error = p * x.sigma * (size if p == 2 else size ** (p - 1))
    elif x.sigma is not None and p > 0:
        error = x.sigma / (2 * magnitude(y) + xp.sqrt(x.sigma) / 2 + 1e-300)
    elif x.sigma is not None:
        ratio = x.sigma / abs(x.value)
        error = -p * magnitude(y) * ratio * near_pole(xp, ratio) ** max(1, -p)
    # An integer power takes several multiplications, and a root may come from a fast approximation.
    unit = rounding(ctx, y) * max(1, abs(p) - 1) ** 0.5
    unit = hypot(unit, ctx.accumulator.unit) if p == -0.5 else unit
    return ctx.rounded(y, error, unit=unit)


@rule("neg", "conj", "real", "imag", elementwise=True)
def _exact_linear(ctx: StepContext, x: Tracked) -> Tracked:
    return replace(x, value=ctx.apply(x.value))


@rule("abs", elementwise=True)
def _abs(ctx: StepContext, x: Tracked) -> Tracked:
    return replace(x, value=abs(x.value))


@rule("complex", elementwise=True)
def _complex(ctx: StepContext, real: Tracked, imag: Tracked) -> Tracked:
    zero = None if real.zero is None or imag.zero is None else real.zero & imag.zero
    value = ctx.apply(*ctx.xp.broadcast_arrays(real.value, imag.value))
    return Tracked(value, quadrature(ctx.xp, real.sigma, imag.sigma), zero=zero)


@rule("max", "min", elementwise=True)
def _extreme(ctx: StepContext, a: Tracked, b: Tracked) -> Tracked:
    xp, y = ctx.xp, ctx.apply(a.value, b.value)
    sigma = None
    for x in (a, b):
        if x.sigma is not None:
            margin = thresholds.LIKELY_SIGMAS * quadrature(xp, a.sigma, b.sigma)
            own = xp.where(abs(y - x.value) > margin, 0.0, x.sigma)
            sigma = own if sigma is None else xp.maximum(sigma, own)
    return ctx.settled(Tracked(y, sigma))


@rule("is_finite")
def _is_finite(ctx: StepContext, x: Tracked) -> Tracked:
    return Tracked(ctx.xp.isfinite(x.value))


@rule("exact", elementwise=True)
def _exact(ctx: StepContext, x: Tracked) -> Tracked:
    return Tracked(x.value)


@rule("accumulated", elementwise=True)
def _accumulated(ctx: StepContext, x: Tracked, extra: Tracked) -> Tracked:
    relative = ctx.xp.minimum(
        abs(extra.value) * ctx.accumulator.unit, thresholds.MAX_RELATIVE_SIGMA
    )
    unit = ctx.accumulator.unit
    return ctx.rounded(x.value, x.sigma, relative * abs(x.value), unit=unit, zero=x.zero)


@rule("stored", elementwise=True)
def _stored(ctx: StepContext, x: Tracked, offset: Tracked) -> Tracked:
    if not ctx.track_error:
        return replace(x)
    xp, output = ctx.xp, x.value + offset.value
    error = abs(output) * ctx.format.unit
    if is_possible(is_coarse := ctx.format.unit > ctx.accumulator.unit):
        # In half precision this one rounding can dominate, so compute it instead of estimating it.
        margin = thresholds.LIKELY_SIGMAS * total(x.sigma, 0.0)
        # A whole row shares it, so it counts as what elements may share.
        known = known_error(xp, output, margin, ctx.format.unit) / thresholds.SHARED_IN_ARRAY
        error = either(is_coarse, known, error)
    sigma = quadrature(xp, x.sigma, error, ctx.accumulator.unit * output)
    return ctx.settled(Tracked(x.value, sigma))


@rule("convert_element_type", elementwise=True)
def _convert(ctx: StepContext, x: Tracked) -> Tracked:
    """Values stay in float64. A cast in the definition only tells where a kernel rounds."""
    dtype, xp = np.dtype(ctx.step.params["new_dtype"]), ctx.xp
    if not has_format(dtype):
        if is_inexact(x.value) and dtype.kind != "b":
            x = jump(ctx, x, xp.trunc)
        return Tracked(x.value.astype(dtype))
    value = x.value if dtype.kind == "c" or x.value.dtype.kind != "c" else x.value.real
    value = value.astype(np.complex128 if dtype.kind == "c" else ctx.interpreter.dtype)
    if not is_inexact(x.value):
        if x.value.dtype.kind == "b":
            return Tracked(value, zero=~x.value if ctx.track_zeros else None, dyadic=True)
        return ctx.interpreter.converted(value)
    # Operands have their usual formats, so this is the format that later steps see.
    own, usual = format_of(dtype), coarsest([ctx.usual, format_of(dtype)])
    narrows = (own.unit > ctx.format.unit) | (own.unit == ctx.format.unit) & (
        own.floor > ctx.format.floor
    )
    if own is FLOAT64 or not is_possible(narrows):
        return replace(x, value=value, format=x.format if usual is ctx.usual else usual)
    ctx.format = either(narrows, own, replace(own, unit=0.0, floor=0.0))
    return replace(ctx.rounded(value, x.sigma, zero=x.zero), format=usual)
