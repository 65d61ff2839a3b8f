"""How error passes through a Fourier transform, which spreads it evenly over all terms."""

import math

from gradoracle._rounding.arithmetic import larger
from gradoracle._rounding.interpreter import StepContext, rule
from gradoracle._rounding.linalg.backward_error import all_zero, noise, norm, result, shared
from gradoracle._rounding.tracked import Tracked

_ROUNDINGS = 1.5
"""Roundings per butterfly stage, with room for the longer transforms used at a prime length."""


@rule("fft", normwise=True)
def _fft(ctx: StepContext, x: Tracked) -> Tracked:
    xp, kind = ctx.xp, ctx.step.params["fft_type"].name.lower()
    lengths = tuple(ctx.step.params["fft_lengths"])
    axes, count = tuple(range(-len(lengths), 0)), math.prod(lengths)
    y = getattr(xp.fft, f"{kind}n")(x.value, lengths, axes)
    zero = all_zero(xp, x, axes)
    if not ctx.track_error:
        return result(ctx, y, zero=zero)
    gain = {"ifft": 1 / count, "irfft": 2 / count}.get(kind, 1.0)
    own = math.sqrt(math.log2(2 * count)) * _ROUNDINGS * ctx.accumulator.unit
    own = larger(own, ctx.format.unit)
    spread = gain * norm(xp, noise(xp, x, own * abs(x.value)), axes)
    # Periodic errors, as in a pure tone or a constant input, concentrate in a few frequencies.
    common = own + shared(xp, x, axes)
    peak = xp.max(abs(y), axes, keepdims=True, initial=0.0)
    aliased = ctx.accumulator.unit * peak / 2
    return result(ctx, y, spread, common * abs(y), aliased, zero=zero)
