"""Find the likely cause of a failure from the pattern of its errors."""

import math
from dataclasses import replace
from fractions import Fraction
from typing import NamedTuple

import numpy as np

from gradoracle._core.answers import ELEMENT_SIGMAS
from gradoracle._core.blocks import sample
from gradoracle._core.case import Arrays, Case, Part
from gradoracle._core.formats import REAL_DTYPES, format_of
from gradoracle._core.report import Cause, Verdict
from gradoracle._diagnosis import patterns
from gradoracle._diagnosis.experiments import Experiments
from gradoracle._diagnosis.locate import Failing, locate
from gradoracle._diagnosis.window import Window
from gradoracle._judge.limits import NOISE_SIGMAS

# These choose a cause and never a verdict. All are set by judgement.
_CAST_ROUNDINGS, _ACCUMULATOR_ROUNDINGS = 16, 32  # The most that a narrower format explains.
_MIN_PATTERN = 3  # The fewest failing elements that show whether an error is rounding.
_MISSING_SUM_SHARE = 0.6  # Of a sum's square. A sum of two terms, less one of them, holds 0.5.
_MIN_FORMULA_SHARE = 0.02  # Fewer wrong elements than this are too scattered for a wrong formula.
_PARTIAL = "the result is a part of the right sum, without terms that hold {:.0%} of its square"


class Diagnosis(NamedTuple):
    """A cause with its explanation for the report, and the factor of a sign or scale error."""

    cause: Cause
    detail: str
    factor: float | None = None


def diagnose(
    case: Case,
    part: Part,
    window: Window,
    verdict: Verdict,
    found: Failing,
    again: Experiments | None,
    values: Arrays,
) -> Diagnosis:
    """Return the first cause that fits. `again` reruns the candidate, which gave `values`."""
    failing = found.elements
    if found.slope and part.order:
        shown = f"{_times(1 + found.slope.slope)}, where rounding explains {found.slope.limit:.2%}"
        return Diagnosis(Cause.SCALE, shown, 1 + float(found.slope.slope))
    got, imprecise = window.got.reshape(-1), verdict is Verdict.IMPRECISE
    narrow = _narrower_format(case, part, window, failing)
    if part.kind == "value" and not imprecise:
        return Diagnosis(Cause.FORWARD, "the function's value already differs")
    if not np.all(np.isfinite(got[failing])):
        return Diagnosis(Cause.NON_FINITE, "NaN or infinity where the derivative is finite")
    if np.ndim(window.on_kink) and np.all(window.on_kink[failing]):
        return Diagnosis(Cause.INVALID_SUBGRADIENT, "on a kink or jump, and valid for neither side")
    if not np.any(got[np.isfinite(got)]):
        return Diagnosis(Cause.MISSING, "the gradient is absent or zero throughout")
    if again and again.ignores_cotangents():
        return Diagnosis(Cause.IGNORED_COTANGENT, "the gradient does not depend on the cotangent")
    if replace(window, got=-window.got).passes:
        return Diagnosis(Cause.SIGN, "the negated gradient would pass", -1.0)
    if (factor := _common_factor(window, failing, imprecise)) is not None:
        hint = ", as for a mean in place of a sum" if _is_mean_for_sum(case, part, factor) else ""
        return Diagnosis(Cause.SCALE, _times(factor) + hint, factor)
    if detail := patterns.transposed(window):
        return Diagnosis(Cause.TRANSPOSED, detail)
    if detail := patterns.shifted(window):
        return Diagnosis(Cause.SHIFTED, detail)
    if not imprecise and (detail := patterns.special_value(case, window, failing)):
        return Diagnosis(Cause.SPECIAL_VALUE, detail)
    if narrow:
        return Diagnosis(Cause.PRECISION, f"the results have only the digits of {narrow}")
    off = np.union1d(failing, np.flatnonzero(window.ratio > NOISE_SIGMAS))
    rounding = again.is_rounding(off) if again and len(off) >= _MIN_PATTERN else None
    if imprecise and rounding is not False:
        lower = "float32" if case.format_of(part).name == "float64" else "tf32"
        return Diagnosis(
            Cause.PRECISION, f"the errors are those of {lower} or less; see precision="
        )
    if again and not rounding and (dropped := _dropped(case, part, window, again)):
        return dropped
    if locate(case, window, failing)[1] and not rounding and _has_an_edge(window, failing, off):
        return Diagnosis(
            Cause.REGION, "only one block of elements is wrong; check bounds and tails"
        )
    if detail := patterns.input_range(case, window):
        return Diagnosis(Cause.INPUT_RANGE, detail)
    if rounding or (rounding is None and _looks_like_noise(case, part, window)):
        detail = "the errors behave as rounding does; look for a cast or a narrow accumulator"
        return Diagnosis(Cause.PRECISION, detail)
    if detail := patterns.reduced_term(case, window, values) or patterns.few_products(window):
        return Diagnosis(Cause.MISSING_TERM, detail)
    if not case.elementwise and (share := patterns.share_held(window)) is not None:
        return Diagnosis(Cause.MISSING_TERM, _PARTIAL.format(1 - share))
    if rounding is False and len(off) > _MIN_FORMULA_SHARE * np.count_nonzero(got):
        detail = "not rounding, but a smooth error; check the constants, factors and terms"
        return Diagnosis(Cause.FORMULA, detail)
    return Diagnosis(Cause.UNKNOWN, "the errors follow no known pattern")


def _times(factor: float) -> str:
    shown = f"1 {factor - 1:+.3g}" if abs(factor - 1) < 1e-3 else f"{factor:.5g}"
    return f"the result is {shown} times the reference"


def _dropped(case: Case, part: Part, window: Window, again: Experiments) -> Diagnosis | None:
    """Look for a part of the cotangent that the gradient should depend on, and does not."""
    share = patterns.share_held(window)
    if share is not None and (k := again.ignored_output()) is not None:
        detail = (
            f"the gradient does not depend on the cotangent of output {k}; if that output is meant "
            "to have no gradient, detach it in the definition"
        )
        return Diagnosis(Cause.IGNORED_COTANGENT, detail)
    if part.order > 1 or math.prod(window.whole) >= again.last[0].size:
        return None
    if (axis := again.single_slice()) is not None:
        detail = (
            f"only one slice along axis {axis} of the cotangent counts, where all should add up"
        )
        return Diagnosis(Cause.MISSING_SUM, detail)
    if share is not None and share < _MISSING_SUM_SHARE and not _is_zero_where_wrong(window):
        return Diagnosis(
            Cause.MISSING_SUM, "this input is used many times, and " + _PARTIAL.format(1 - share)
        )
    if (axis := again.ignored_tail()) is not None and not _is_zero_where_wrong(window):
        detail = f"the sum leaves out the last slice along axis {axis} of the cotangent"
        return Diagnosis(Cause.MISSING_TERM, detail)
    return None


def _has_an_edge(window: Window, failing: np.ndarray, off: np.ndarray) -> bool:
    """Whether the errors stop at the block's edge, rather than fade out beyond it."""
    inner, outer = (np.array(np.unravel_index(k, window.got.shape)).T for k in (failing, off))
    inside = np.all((inner.min(0) <= outer) & (outer <= inner.max(0)), axis=1)
    return bool(np.mean(inside) > 0.9)


def _is_zero_where_wrong(window: Window) -> bool:
    return not np.any(window.got.reshape(-1)[window.ratio > ELEMENT_SIGMAS])


def _is_mean_for_sum(case: Case, part: Part, factor: float) -> bool:
    copies = max(x.size for x in case.inputs) / max(case.inputs[part.wrt or 0].size, 1)
    return part.kind == "input" and copies > 1 and abs(factor * copies - 1) < 0.01


def _common_factor(window: Window, failing: np.ndarray, imprecise: bool) -> float | None:
    """Fit one factor by weighted least squares, and return it if it explains every error."""
    usable = window.checked & ~np.asarray(window.on_kink) & (window.nearest != 0)
    expected, got = window.nearest[usable], window.got.reshape(-1)[usable]
    if not len(expected):
        return None
    weight = (abs(expected) / window.sigma[usable]) ** 2
    factor = 1 + float(np.sum(weight * (got / expected - 1).real) / np.sum(weight))
    if not np.isfinite(factor) or factor == 0:
        return None
    if not replace(window, got=window.got / factor).passes:
        return None
    # Any single error fits some factor, so ask for several elements or a simple fraction.
    near = Fraction(factor).limit_denominator(4)
    is_simple = near not in (0, 1) and replace(window, got=window.got / float(near)).passes
    return factor if is_simple or len(failing) >= (4 if imprecise else 2) else None


def _narrower_format(case: Case, part: Part, window: Window, failing: np.ndarray) -> str | None:
    got, expected = window.got.reshape(-1)[failing].real, window.nearest[failing].real
    for name in REAL_DTYPES:
        format = format_of(np.dtype(name))
        if format.unit > case.format_of(part).unit and np.array_equal(got.astype(name), got):
            close = np.median(abs(got - expected) / abs(expected)) < _CAST_ROUNDINGS * format.unit
            return name if close and len(np.unique(sample(np, got))) >= 4 else None
    return None


def _looks_like_noise(case: Case, part: Part, window: Window) -> bool:
    if case.elementwise or window.got.size < 8 or np.mean(window.ratio > 1) < 0.5:
        return False
    size = np.linalg.norm(np.where(window.checked, window.nearest, 0.0))
    limit = _ACCUMULATOR_ROUNDINGS * case.format_of(part).unit * size
    return bool(np.linalg.norm(window.error) < limit)
