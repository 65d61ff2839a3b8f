"""Set aside the failures on extreme inputs that a sound kernel shows too."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from gradoracle._core.formats import FLOAT16, format_of, is_floating, widen
from gradoracle._core.op import Op
from gradoracle._core.report import Finding, Report
from gradoracle._search.space import Space
from gradoracle._search.values import HEADROOM, Span

_ORDINARY = 16
"""Up to this magnitude, the usual bound has room for any sound algorithm."""
_HUGE = 2.0**32
"""From here on, the fourth power of an input overflows float32."""


def fair(
    check: Callable[[Any, list[Any]], Report], op: Any, stable: Op | None, inputs: list[Any]
) -> Report | None:
    """Return `check(op, inputs)`, or None if it fails as a sound kernel may.

    `stable` comes from `with_rounded_inputs`.
    """
    report = check(op, inputs)
    if not report.findings:
        return report
    arrays = [x for x in inputs if isinstance(x, np.ndarray) and is_floating(x.dtype)]
    sizes = [abs(widen(x)) for x in arrays]
    masks = all(c.checked == c.size if c.order else c.checked for c in report.checks)
    if not masks and not all(np.isfinite(x).all() for x in sizes):
        return None  # The definition does not take these infinities as masks.
    largest = max((np.max(x, initial=0, where=np.isfinite(x)) for x in sizes), default=0)
    top = min((format_of(x.dtype).largest for x in arrays), default=np.inf) / HEADROOM
    extreme = largest > (_ORDINARY if stable else _HUGE)

    def may_overflow(found: Finding) -> bool:
        # The definition's own steps have all but overflowed if its bound dwarfs its value.
        noise = extreme and (found.allowed or 0) > max(1, abs(found.expected))
        # Training reaches the top of float16, so there only a probe's cotangent may overflow.
        is_rare = top > FLOAT16.largest or found.probe is not None
        return noise or (is_rare and max(largest, abs(found.expected)) > top)

    if any(found.index is None for found in report.findings):
        return report
    broken = [found for found in report.findings if not np.isfinite(found.got)]
    if not all(map(may_overflow, broken)):
        return report
    if len(broken) == len(report.findings):
        return None
    return None if stable and extreme and not check(stable, inputs).findings else report


def with_rounded_inputs(op: Op, space: Space) -> Op | None:
    """The same operator, with bounds that also allow two roundings of each input.

    That is backward stability. It admits exp(x − logsumexp(x)), whose error grows with x, as in
    FlashAttention. It does not admit a one-pass variance, whose error grows with x².
    """
    spans = [span for span in space.arguments if isinstance(span, Span)]
    # Rounding a 16-bit input would excuse nearly anything, and only an exponential calls for it.
    needless = format_of(space.dtype).is_half and not any(span.maskable for span in spans)
    if needless or op._module is not None or any(span.elementwise for span in spans):
        return None

    def rounded(*inputs: Any, **params: Any) -> Any:
        floating = ["float" in str(getattr(x, "dtype", "")) for x in inputs]
        return op.function(*(x * 0.9 / 0.9 if f else x for x, f in zip(inputs, floating)), **params)

    return replace(op, formulas=(*op.formulas, rounded))
