"""Find the likely cause of a failure from the pattern of its errors."""

import math
from collections.abc import Iterator
from dataclasses import replace
from fractions import Fraction
from functools import reduce
from typing import Any

import numpy as np

from gradoracle._core.arrays import Shape
from gradoracle._core.blocks import sample
from gradoracle._core.case import Arrays, Case, Part
from gradoracle._core.formats import REAL_DTYPES, format_of
from gradoracle._core.report import Cause, Verdict
from gradoracle._core.thresholds import ELEMENT_SIGMAS, LIKELY_SIGMAS
from gradoracle._diagnosis import patterns
from gradoracle._diagnosis.experiments import Experiments
from gradoracle._diagnosis.locate import Diagnosis, Failing, locate
from gradoracle._diagnosis.window import Window

# These choose a cause and never a verdict. All are set by judgement.
_CAST_ROUNDINGS = 16  # The most that a narrower format explains.
_MIN_PATTERN = 3  # The fewest failing elements that show whether an error is rounding.
_MIN_BLOCK = 4  # The fewest that show one factor, where rounding or chance could give it too.
_MISSING_SUM_SHARE = 0.6  # Of a sum's square. A sum of two terms, less one of them, holds 0.5.
_MIN_FORMULA_SHARE = 0.02  # Fewer wrong elements than this are too scattered for a wrong formula.
_PARTIAL = "the result is only a part of the right sum, and lacks about {:.0%} of its terms"
_ROUNDING = Diagnosis(
    Cause.PRECISION, "the errors behave as rounding does; look for a cast or a narrow accumulator"
)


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
    if found.lacks_a_sum:
        return Diagnosis(Cause.MISSING_TERM, "each row lacks a term that is a sum over that row")
    got, imprecise = window.got.reshape(-1), verdict is Verdict.IMPRECISE
    narrow = _narrower_format(case, part, window, failing)
    off = np.union1d(failing, np.flatnonzero(window.ratio > LIKELY_SIGMAS))
    is_testable = len(off) >= _MIN_PATTERN
    if part.kind == "value" and not imprecise:
        if narrow or (again and is_testable and again.is_rounding(off)):
            return _ROUNDING
        return Diagnosis(Cause.FORWARD, "the forward pass is already wrong")
    if not np.all(np.isfinite(got[failing])):
        return Diagnosis(Cause.NON_FINITE, "NaN or infinity where the derivative is finite")
    if np.ndim(window.on_kink) and np.all(window.on_kink[failing]):
        return Diagnosis(Cause.INVALID_SUBGRADIENT, "the slope jumps here, and this fits no side")
    if not np.any(got[np.isfinite(got)]):
        return Diagnosis(Cause.MISSING, "the gradient is absent or zero throughout")
    if again and part.order and again.ignores_cotangents():
        return Diagnosis(Cause.IGNORED_COTANGENT, "the gradient does not depend on the cotangent")
    if replace(window, got=-window.got).passes:
        return Diagnosis(Cause.SIGN, "the negated gradient would pass", -1.0)
    is_evident = len(failing) >= (_MIN_BLOCK if imprecise else 2)
    if (factor := _common_factor(window, np.True_, is_evident=is_evident)) is not None:
        return Diagnosis(Cause.SCALE, _times(factor), factor)
    if detail := patterns.transposed(window):
        return Diagnosis(Cause.TRANSPOSED, detail)
    if not found.together and (detail := patterns.shifted(window)):
        return Diagnosis(Cause.SHIFTED, detail)
    if not imprecise and (detail := patterns.special_value(case, window, failing)):
        return Diagnosis(Cause.SPECIAL_VALUE, detail)
    for block in _blocks(window.got.shape, failing) if len(failing) >= _MIN_BLOCK else ():
        if (factor := _common_factor(window, block, is_evident=True)) is not None:
            return Diagnosis(Cause.SCALE, f"in one block {_times(factor)}", factor)
    if narrow:
        return Diagnosis(Cause.PRECISION, f"the results have only the digits of {narrow}")
    rounding = again.is_rounding(off) if again and is_testable else None
    if imprecise and rounding is not False:
        lower = "float32" if case.format_of(part).name == "float64" else "tf32"
        return Diagnosis(Cause.PRECISION, f"the result is no more accurate than {lower}")
    if again and part.order and not rounding and (dropped := _dropped(case, part, window, again)):
        return dropped
    if locate(case, window, failing)[1] and not rounding and _has_an_edge(window, failing, off):
        return Diagnosis(
            Cause.REGION, "only one block of elements is wrong; check bounds and tails"
        )
    if detail := patterns.input_range(case, window):
        return Diagnosis(Cause.INPUT_RANGE, detail)
    if rounding:
        return _ROUNDING
    if detail := patterns.reduced_term(case, window, values) or patterns.few_products(window):
        return Diagnosis(Cause.MISSING_TERM, detail)
    if not case.elementwise and (share := patterns.share_held(window)) is not None:
        return Diagnosis(Cause.MISSING_TERM, _PARTIAL.format(1 - share))
    if rounding is False and len(off) > _MIN_FORMULA_SHARE * np.count_nonzero(got):
        detail = "not rounding, but a smooth error; check the constants, factors and terms"
        return Diagnosis(Cause.FORMULA, detail)
    if len(off) < _MIN_PATTERN:
        return Diagnosis(Cause.UNKNOWN, "too few elements fail to show a pattern")
    return Diagnosis(Cause.UNKNOWN, "the errors follow no known pattern")


def _times(factor: float) -> str:
    if abs(factor - 1) < 1e-3:
        way = "large" if factor > 1 else "small"
        return f"the result is too {way} by a relative error of {abs(factor - 1):.1e}"
    return f"the result is {factor:.5g} times what it should be"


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


def _blocks(shape: Shape, failing: np.ndarray) -> Iterator[np.ndarray]:
    """Yield flat masks of the blocks that hold the failing elements: a grid, slices, or a run."""
    grids = np.indices(shape, sparse=True)
    slices = [np.isin(grid, k) for grid, k in zip(grids, np.unravel_index(failing, shape))]
    for mask in reduce(np.logical_and, slices), *slices:
        if not mask.all():
            yield np.broadcast_to(mask, shape).reshape(-1)
    yield np.isin(np.arange(math.prod(shape)), np.arange(failing.min(), failing.max() + 1))


def _common_factor(window: Window, block: Any, *, is_evident: bool) -> float | None:
    """Fit one factor to a block by weighted least squares, and return it if it explains all."""
    usable = block & window.checked & ~np.asarray(window.on_kink) & (window.nearest != 0)
    got = window.got.reshape(-1)
    weight = (abs(window.nearest) / window.sigma)[usable] ** 2
    factor = 1 + float(np.sum(weight * (got / window.nearest - 1)[usable].real) / np.sum(weight))

    def explains(factor: float) -> bool:
        mended = np.where(block, got / factor, got).reshape(window.got.shape)
        return bool(np.isfinite(factor) and factor and replace(window, got=mended).passes)

    # Among many blocks, chance gives one a factor that removes just enough of the errors.
    removed = (factor - 1) ** 2 * np.sum(weight) / np.sum(window.ratio[usable] ** 2)
    if (block.ndim and removed < 0.5) or not explains(factor):
        return None
    # Any single error fits some factor, so ask for several elements or a simple fraction.
    near = Fraction(factor).limit_denominator(4)
    return factor if is_evident or (near != 1 and explains(float(near))) else None


def _narrower_format(case: Case, part: Part, window: Window, failing: np.ndarray) -> str | None:
    got, expected = window.got.reshape(-1)[failing].real, window.nearest[failing].real
    for name in REAL_DTYPES:
        format = format_of(np.dtype(name))
        if format.unit > case.format_of(part).unit and np.array_equal(got.astype(name), got):
            close = np.median(abs(got - expected) / abs(expected)) < _CAST_ROUNDINGS * format.unit
            return name if close and len(np.unique(sample(np, got))) >= 4 else None
    return None
