"""How error passes through the elementwise primitives."""

import math
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from gradoracle._core.formats import FLOAT32, FLOAT64, coarsest, format_of, has_format
from gradoracle._graph.types import Array, Namespace
from gradoracle._rounding import constants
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

_PERIODIC = ("cos", "sin")
_POLES: dict[str, Callable[..., Array]] = {
    # The distance from the argument to the nearest pole, given the argument and the result.
    "atanh": lambda x, y: abs(1 - abs(x)),
    "log": lambda x, y: abs(x),
    "log1p": lambda x, y: abs(1 + x),
    "tan": lambda x, y: 1 / abs(y),
}


def _either(a: Array | None, b: Array | None) -> Array | None:
    return b if a is None else a if b is None else a | b


def _near_pole(xp: Namespace, ratio: Array) -> Array | float:
    """Return the factor on a first-order error, when σ is `ratio` times the distance to a pole."""
    if xp is np and ratio.max(initial=0.0) < 1e-3:
        return 1.0
    return xp.where(ratio >= 1, np.inf, 1 / xp.maximum(1 - 2 * ratio, 1 / 32))


def _hypot(a: float, b: float) -> float:
    return (a * a + b * b) ** 0.5


def _unit(ctx: StepContext, value: Array) -> float:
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
        unit=_unit(ctx, y),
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
        errors.append(size * ratio * _near_pole(ctx.xp, ratio))
    return ctx.rounded(
        y,
        *errors,
        unit=_unit(ctx, y),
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
        error = -p * magnitude(y) * ratio * _near_pole(xp, ratio) ** max(1, -p)
    # An integer power takes several multiplications, and a root may come from a fast approximation.
    unit = _unit(ctx, y) * max(1, abs(p) - 1) ** 0.5
    unit = _hypot(unit, ctx.accumulator.unit) if p == -0.5 else unit
    return ctx.rounded(y, error, unit=unit)


@rule(*constants.LIBRARY, "atom", elementwise=True)
def _library(ctx: StepContext, *operands: Tracked) -> Tracked:
    xp, name = ctx.xp, ctx.step.name
    if name == "atom":
        atom = ctx.step.params["atom"]
        evaluate = atom.host if xp is np else atom.on_device
        roundings, absolute = atom.roundings, atom.absolute
    else:
        evaluate, (roundings, absolute) = ctx.apply, constants.LIBRARY[name]
    values = [x.value for x in operands]
    y = evaluate(*values)
    errors = []
    for k, x in enumerate(operands):
        if x.sigma is None:
            continue
        # Differences over ±2σ include curvature, so they also work where the slope is 0.
        step = xp.maximum(2 * x.sigma, 2.0**-50 * abs(x.value))
        step = xp.minimum(step, 1.0) if name in _PERIODIC else step
        up = evaluate(*values[:k], x.value + step, *values[k + 1 :]) - y
        down = y - evaluate(*values[:k], x.value - step, *values[k + 1 :])
        error = xp.fmax(abs(up), abs(down)) * (x.sigma / step)
        if name in _PERIODIC:  # Beyond 2⁵³ a step of 1 is lost, and the differences are 0.
            error = xp.where(x.sigma > 1, xp.fmax(error, 1.0), error)
        if name in _POLES:
            error = error * _near_pole(xp, x.sigma / _POLES[name](x.value, y))
        errors.append(xp.where(x.sigma == 0, 0.0, error))
    inside = roundings * ctx.accumulator.unit
    if xp is not np:
        inside = _hypot(inside, constants.XLA_ROUNDINGS * FLOAT64.unit)
    if absolute and ctx.track_error:
        errors.append(inside * absolute)
    if name == "logistic" and ctx.track_error and not ctx.strict:
        # 1 / (1 + exp(-x)) is 0 once the exponential overflows, which in float16 is early.
        errors.append(xp.where(abs(y) < 1 / ctx.format.largest, abs(y), 0.0))
    if ctx.track_error and not ctx.interpreter.arithmetic.is_float64 and y.dtype.kind != "c":
        errors.append(scaled(1 / constants.VENDOR_SIGMAS, _fast_error(ctx, y, *values)))
    if (
        ctx.track_error
        and y.dtype.kind == "c"
        and (power := _exponent(xp, name, values)) is not None
    ):
        errors.append(ctx.accumulator.unit * abs(power * y))
    return ctx.rounded(y, *errors, unit=_hypot(_unit(ctx, y), inside))


def _exponent(xp: Namespace, name: str, values: list[Array]) -> Array | None:
    """A complex power is exp(p log z) in every library. Return that exponent, which is rounded."""
    if name not in ("pow", "exp2"):
        return None
    base, p = values if name == "pow" else (2.0, *values)
    exponent = p * xp.log(base)
    return xp.where(xp.isfinite(exponent), exponent, 0.0)


def _fast_error(ctx: StepContext, y: Array, x: Array, *others: Array) -> Array | None:
    """Return the largest error that a GPU's fast version of a function adds, if it has one."""
    xp, name, ulp = ctx.xp, ctx.step.name, 2 * FLOAT32.unit
    if name == "atom":
        name = getattr(ctx.step.params["atom"].host, "__name__", "")
    if name in ("exp", "expm1", "sinh", "cosh", "logistic", "pow"):
        # The exponent is rounded before exp2 is taken, so the error grows with the exponent.
        if name == "pow":
            relative = (constants.FAST_LOG2_ULPS + 0.5) * ulp * abs(xp.log(abs(y)))
            relative = relative + constants.FAST_LOG2_ERROR * math.log(2) * magnitude(others[0])
        else:
            share = 1 - y if name == "logistic" else 1
            relative = constants.FAST_EXP_ULPS * ulp * magnitude(x) * share
        error = relative * abs(y)
        return xp.where(xp.isfinite(error), error, 0.0)
    if ctx.strict:
        return None
    if name == "tanh" and ctx.interpreter.arithmetic.target.is_half:
        return constants.FAST_TANH_ERROR * magnitude(y)
    if name == "tan":  # __tanf is __sinf(x) * (1 / __cosf(x)).
        sine, cosine = constants.FAST_ABSOLUTE["sin"], constants.FAST_ABSOLUTE["cos"]
        return xp.where(y == 0, 0.0, (sine + cosine * magnitude(y)) * xp.hypot(1.0, y))
    if name in constants.FAST_ABSOLUTE:
        return xp.where(y == 0, 0.0, constants.FAST_ABSOLUTE[name]).astype(y.dtype)
    return None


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
            margin = constants.BRANCH_SIGMAS * quadrature(xp, a.sigma, b.sigma)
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
    relative = ctx.xp.minimum(abs(extra.value) * ctx.accumulator.unit, constants.MAX_RELATIVE_SIGMA)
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
        margin = constants.BRANCH_SIGMAS * total(x.sigma, 0.0)
        known = known_error(xp, output, margin, ctx.format.unit) / constants.KNOWN_ROUNDING_SIGMAS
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
