"""The error of functions that a kernel takes from a library, such as exp and erf."""

import math
from collections.abc import Callable

import numpy as np

from gradoracle._core import thresholds
from gradoracle._core.formats import FLOAT32, FLOAT64
from gradoracle._graph.types import Array, Namespace
from gradoracle._rounding.elementwise import hypot, near_pole, rounding
from gradoracle._rounding.interpreter import StepContext, rule
from gradoracle._rounding.tracked import Tracked, magnitude, scaled

LIBRARY: dict[str, tuple[float, float]] = {
    **dict.fromkeys(("acos", "acosh", "asin", "asinh", "atan", "atan2", "atanh"), (2.0, 0.0)),
    **dict.fromkeys(("cos", "cosh", "erf", "exp", "exp2", "expm1", "logistic"), (2.0, 0.0)),
    **dict.fromkeys(("log", "log1p", "pow", "sin", "sinh", "tan", "tanh", "cbrt"), (2.0, 0.0)),
    **dict.fromkeys(("bessel_i0e", "bessel_i1e", "erf_inv", "erfc"), (4.0, 0.0)),
    **dict.fromkeys(("digamma", "lgamma", "polygamma", "zeta"), (8.0, 1.0)),
    **dict.fromkeys(("igamma", "igammac", "igamma_grad_a"), (64.0, 0.0)),
    "regularized_incomplete_beta": (64.0, 0.0),
}
"""A function's own σ in roundings, and the size below which that is absolute."""

# The largest errors of a GPU's fast float32 functions, from the table of single-precision intrinsic
# functions in NVIDIA's CUDA C++ Programming Guide. One ulp is at most two roundings.
FAST_EXP_ULPS = 1.173  # __expf errs by 2 + floor(abs(1.173 x)) ulps. LIBRARY covers the 2.
FAST_LOG2_ULPS, FAST_LOG2_ERROR = 2, 2**-22  # __powf is exp2f(y * __log2f(x)).
FAST_ABSOLUTE = {"log": 2**-21.41, "sin": 2**-21.41, "cos": 2**-21.19}
FAST_TANH_ERROR = 2**-11  # Relative. That is a 16-bit result, so only 16-bit kernels may have it.

_PERIODIC = ("cos", "sin")
_POLES: dict[str, Callable[..., Array]] = {
    # The distance from the argument to the nearest pole, given the argument and the result.
    "atanh": lambda x, y: abs(1 - abs(x)),
    "log": lambda x, y: abs(x),
    "log1p": lambda x, y: abs(1 + x),
    "tan": lambda x, y: 1 / abs(y),
}


@rule(*LIBRARY, "atom", elementwise=True)
def _library(ctx: StepContext, *operands: Tracked) -> Tracked:
    xp, name = ctx.xp, ctx.step.name
    if name == "atom":
        atom = ctx.step.params["atom"]
        evaluate = atom.host if xp is np else atom.on_device
        roundings, absolute = atom.roundings, atom.absolute
    else:
        evaluate, (roundings, absolute) = ctx.apply, LIBRARY[name]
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
            error = error * near_pole(xp, x.sigma / _POLES[name](x.value, y))
        errors.append(xp.where(x.sigma == 0, 0.0, error))
    inside = roundings * ctx.accumulator.unit
    if xp is not np:
        inside = hypot(inside, thresholds.XLA_ROUNDINGS * FLOAT64.unit)
    if absolute and ctx.track_error:
        errors.append(inside * absolute)
    if name == "erfc" and ctx.track_error:  # PyTorch takes it from exp(−x²), and rounds the square.
        errors.append(xp.where(y < 1, ctx.accumulator.unit * values[0] * (values[0] * y), 0.0))
    is_long = ctx.interpreter.depth > thresholds.MIN_RECURRENCE
    is_factor = name == "exp" and is_long and ctx.step.outputs[0] not in ctx.program.summed
    if is_factor and operands[0].is_exact:  # The exponential in a softplus is none.
        # An input is the logarithm of a decay. Chunked linear attention gets its gradient as a
        # difference of terms that have not decayed, so a strong decay has an absolute error.
        errors.append(ctx.interpreter.depth * ctx.accumulator.unit * xp.maximum(1 - abs(y), 0.0))
    if name == "logistic" and ctx.track_error and not ctx.strict:
        # 1 / (1 + exp(-x)) is 0 once the exponential overflows, which in float16 is early.
        errors.append(xp.where(abs(y) < 1 / ctx.format.largest, abs(y), 0.0))
    if ctx.track_error and not ctx.interpreter.arithmetic.is_float64 and y.dtype.kind != "c":
        # A vendor's largest error counts as half of an element's bound.
        errors.append(scaled(2 / thresholds.ELEMENT_SIGMAS, _fast_error(ctx, y, *values)))
    if (
        ctx.track_error
        and y.dtype.kind == "c"
        and (power := _exponent(xp, name, values)) is not None
    ):
        errors.append(ctx.accumulator.unit * abs(power * y))
    return ctx.rounded(y, *errors, unit=hypot(rounding(ctx, y), inside))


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
            relative = (FAST_LOG2_ULPS + 0.5) * ulp * abs(xp.log(abs(y)))
            relative = relative + FAST_LOG2_ERROR * math.log(2) * magnitude(others[0])
        else:
            share = 1 - y if name == "logistic" else 1
            relative = FAST_EXP_ULPS * ulp * magnitude(x) * share
        error = relative * abs(y)
        return xp.where(xp.isfinite(error), error, 0.0)
    if ctx.strict:
        return None
    if name == "tanh" and ctx.interpreter.arithmetic.target.is_half:
        return FAST_TANH_ERROR * magnitude(y)
    if name == "tan":  # __tanf is __sinf(x) * (1 / __cosf(x)).
        sine, cosine = FAST_ABSOLUTE["sin"], FAST_ABSOLUTE["cos"]
        return xp.where(y == 0, 0.0, (sine + cosine * magnitude(y)) * xp.hypot(1.0, y))
    if name in FAST_ABSOLUTE:
        return xp.where(y == 0, 0.0, FAST_ABSOLUTE[name]).astype(y.dtype)
    return None
