"""Explain a failure: find its worst element, where the failing ones lie, and the likely cause."""

from dataclasses import replace
from fractions import Fraction
from typing import Any, NamedTuple

import numpy as np

from gradoracle._core.answers import ELEMENT_SIGMAS, NOISE_SIGMAS, RMS_SIGMAS
from gradoracle._core.blocks import sample
from gradoracle._core.case import Arrays, Case, Part
from gradoracle._core.formats import REAL_DTYPES, format_of, widen
from gradoracle._core.report import Cause, Finding, Verdict
from gradoracle._judge import limits, patterns
from gradoracle._judge.experiments import Experiments
from gradoracle._judge.measure import Measurement

_PLOTTED = 200
_PARTIAL = "the result is a part of the right sum, without terms that hold {:.0%} of its square"


class Diagnosis(NamedTuple):
    """A cause with its explanation for the report, and the factor of a sign or scale error."""

    cause: Cause
    detail: str
    factor: float | None = None


def shape_finding(part: Part, got: Any, expected: Any, what: str = "shape") -> Finding:
    """The finding for an array of the wrong shape."""
    return Finding(
        **part._asdict(),
        verdict=Verdict.WRONG,
        cause=Cause.SHAPE,
        detail=f"got {what} {got}, expected {expected}",
        got=got,
        expected=expected,
    )


def finding(
    case: Case,
    part: Part,
    measured: Measurement,
    verdict: Verdict,
    *,
    probe: str | None = None,
    known: Diagnosis | None = None,
    tied: np.ndarray | None = None,
    again: Experiments | None = None,
    values: Arrays = (),
) -> Finding:
    """Describe a failure. `tied` are the failing elements if only their combination is invalid.

    `again` can rerun the candidate, and `values` are its outputs. Both help to find the cause.
    """
    shape, ratio, nearest = measured.got.shape, measured.ratio, measured.nearest
    failing = np.flatnonzero(ratio > ELEMENT_SIGMAS)
    allowed, together = ELEMENT_SIGMAS, tied is None and not len(failing)
    if tied is not None:
        nearest = measured.target.value.reshape(-1)
        failing, ratio = tied, np.zeros(ratio.shape)
        ratio[tied] = abs(measured.got.reshape(-1) - nearest)[tied] / measured.sigma[tied]
    elif together:
        allowed, failing = RMS_SIGMAS, np.flatnonzero(ratio > RMS_SIGMAS)
    worst = failing[np.argmax(ratio[failing])]
    where, confined = _locate(case, shape, failing)
    if together:
        where = "each by little, but too many for rounding" + (where and "; ") + where
    cause, detail, factor = known or _diagnose(
        case, part, measured, verdict, failing, confined, again, values
    )
    plotted = np.union1d(_spaced(np.arange(ratio.size)), [*_spaced(failing), worst])
    return Finding(
        **part._asdict(),
        verdict=verdict,
        cause=cause,
        detail=detail,
        factor=factor,
        index=tuple(map(int, np.unravel_index(worst, shape))),
        got=measured.got.flat[worst].item(),
        expected=nearest[worst].item(),
        allowed=float(allowed * measured.sigma[worst]),
        failed=len(failing),
        size=ratio.size,
        where=where,
        probe=probe,
        errors=tuple(
            (int(k), float(ratio[k] * measured.sigma[k]), float(ELEMENT_SIGMAS * measured.sigma[k]))
            for k in plotted
            if np.isfinite(measured.sigma[k])
        ),
    )


def _spaced(index: np.ndarray) -> np.ndarray:
    return index[:: -(-2 * len(index) // _PLOTTED)]


def _locate(case: Case, shape: tuple[int, ...], failing: np.ndarray) -> tuple[str, bool]:
    """Describe where the failing elements are, and say whether they fill one small block."""
    size = int(np.prod(shape))
    if len(failing) == size:
        return "", False
    spans = [(int(k.min()), int(k.max()) + 1) for k in np.unravel_index(failing, shape)]
    box = int(np.prod([stop - start for start, stop in spans]))
    if 2 * box <= size and 2 * len(failing) >= box:
        slices = (":" if b - a == n else f"{a}:{b}" for (a, b), n in zip(spans, shape))
        at_end = size >= 16 and failing[0] == size - 1
        return f"all in [{', '.join(slices)}]", len(failing) > 1 or at_end
    if case.elementwise and case.inputs[0].dtype.kind != "c":
        x = widen(case.inputs[0].flat[failing])
        return f"where input 0 is between {x.min():.4g} and {x.max():.4g}", False
    return f"the first at {[int(k) for k in np.unravel_index(failing[0], shape)]}", False


def _diagnose(
    case: Case,
    part: Part,
    measured: Measurement,
    verdict: Verdict,
    failing: np.ndarray,
    confined: bool,
    again: Experiments | None,
    values: Arrays,
) -> Diagnosis:
    got, imprecise = measured.got.reshape(-1), verdict is Verdict.IMPRECISE
    narrow = _narrower_format(case, part, measured, failing)
    if part.kind == "value" and not imprecise:
        return Diagnosis(Cause.FORWARD, "the function's value already differs")
    if not np.all(np.isfinite(got[failing])):
        return Diagnosis(Cause.NON_FINITE, "NaN or infinity where the derivative is finite")
    if np.ndim(measured.on_kink) and np.all(measured.on_kink[failing]):
        return Diagnosis(Cause.INVALID_SUBGRADIENT, "on a kink or jump, and valid for neither side")
    if not np.any(got[np.isfinite(got)]):
        return Diagnosis(Cause.MISSING, "the gradient is absent or zero throughout")
    if again and again.ignores_cotangents():
        return Diagnosis(Cause.IGNORED_COTANGENT, "the gradient does not depend on the cotangent")
    if replace(measured, result=-measured.got).passes:
        return Diagnosis(Cause.SIGN, "the negated gradient would pass", -1.0)
    if (factor := _common_factor(measured, failing, imprecise)) is not None:
        shown = f"1 {factor - 1:+.3g}" if abs(factor - 1) < 1e-3 else f"{factor:.5g}"
        hint = ", as for a mean in place of a sum" * _is_mean_for_sum(case, part, factor)
        return Diagnosis(Cause.SCALE, f"the result is {shown} times the reference{hint}", factor)
    if detail := patterns.transposed(measured):
        return Diagnosis(Cause.TRANSPOSED, detail)
    if detail := patterns.shifted(measured):
        return Diagnosis(Cause.SHIFTED, detail)
    if not imprecise and (detail := patterns.special_value(case, measured, failing)):
        return Diagnosis(Cause.SPECIAL_VALUE, detail)
    if narrow:
        return Diagnosis(Cause.PRECISION, f"the results have only the digits of {narrow}")
    off = np.union1d(failing, np.flatnonzero(measured.ratio > NOISE_SIGMAS))
    rounding = again.is_rounding(off) if again and len(off) >= limits.MIN_PATTERN else None
    if imprecise and rounding is not False:
        lower = "float32" if case.format_of(part).name == "float64" else "tf32"
        return Diagnosis(
            Cause.PRECISION, f"the errors are those of {lower} or less; see precision="
        )
    if again and not rounding and (found := _dropped(case, part, measured, again)):
        return found
    if confined and not rounding and _has_an_edge(measured, failing, off):
        return Diagnosis(
            Cause.REGION, "only one block of elements is wrong; check bounds and tails"
        )
    if detail := patterns.input_range(case, measured):
        return Diagnosis(Cause.INPUT_RANGE, detail)
    if rounding or (rounding is None and _looks_like_noise(case, part, measured)):
        detail = "the errors behave as rounding does; look for a cast or a narrow accumulator"
        return Diagnosis(Cause.PRECISION, detail)
    if detail := patterns.reduced_term(case, measured, values) or patterns.few_products(measured):
        return Diagnosis(Cause.MISSING_TERM, detail)
    if not case.elementwise and (share := patterns.share_held(measured)) is not None:
        return Diagnosis(Cause.MISSING_TERM, _PARTIAL.format(1 - share))
    if rounding is False and len(off) > limits.MIN_FORMULA_SHARE * np.count_nonzero(got):
        detail = "not rounding, but a smooth error; check the constants, factors and terms"
        return Diagnosis(Cause.FORMULA, detail)
    return Diagnosis(Cause.UNKNOWN, "the errors follow no known pattern")


def _dropped(case: Case, part: Part, measured: Measurement, again: Experiments) -> Diagnosis | None:
    """Look for a part of the cotangent that the gradient should depend on, and does not."""
    share = patterns.share_held(measured)
    if share is not None and (k := again.ignored_output()) is not None:
        detail = (
            f"the gradient does not depend on the cotangent of output {k}; if that output is meant "
            "to have no gradient, detach it in the definition"
        )
        return Diagnosis(Cause.IGNORED_COTANGENT, detail)
    if part.order > 1 or measured.got.size >= again.last[0].size:
        return None
    if (axis := again.single_slice()) is not None:
        detail = (
            f"only one slice along axis {axis} of the cotangent counts, where all should add up"
        )
        return Diagnosis(Cause.MISSING_SUM, detail)
    if (
        share is not None
        and share < limits.MISSING_SUM_SHARE
        and not _is_zero_where_wrong(measured)
    ):
        return Diagnosis(
            Cause.MISSING_SUM, "this input is used many times, and " + _PARTIAL.format(1 - share)
        )
    if (axis := again.ignored_tail()) is not None and not _is_zero_where_wrong(measured):
        detail = f"the sum leaves out the last slice along axis {axis} of the cotangent"
        return Diagnosis(Cause.MISSING_TERM, detail)
    return None


def _has_an_edge(measured: Measurement, failing: np.ndarray, off: np.ndarray) -> bool:
    """Whether the errors stop at the block's edge, rather than fade out beyond it."""
    inner, outer = (np.array(np.unravel_index(k, measured.got.shape)).T for k in (failing, off))
    inside = np.all((inner.min(0) <= outer) & (outer <= inner.max(0)), axis=1)
    return bool(np.mean(inside) > 0.9)


def _is_zero_where_wrong(measured: Measurement) -> bool:
    return not np.any(measured.got.reshape(-1)[measured.ratio > ELEMENT_SIGMAS])


def _is_mean_for_sum(case: Case, part: Part, factor: float) -> bool:
    copies = max(x.size for x in case.inputs) / max(case.inputs[part.wrt or 0].size, 1)
    return part.kind == "input" and copies > 1 and abs(factor * copies - 1) < 0.01


def _common_factor(measured: Measurement, failing: np.ndarray, imprecise: bool) -> float | None:
    """Fit one factor by weighted least squares, and return it if it explains every error."""
    usable = measured.checked & ~np.asarray(measured.on_kink) & (measured.nearest != 0)
    expected, got = measured.nearest[usable], measured.got.reshape(-1)[usable]
    if not len(expected):
        return None
    weight = (abs(expected) / measured.sigma[usable]) ** 2
    factor = 1 + float(np.sum(weight * (got / expected - 1).real) / np.sum(weight))
    if not np.isfinite(factor) or factor == 0:
        return None
    if not replace(measured, result=measured.got / factor).passes:
        return None
    # Any single error fits some factor, so ask for several elements or a simple fraction.
    near = Fraction(factor).limit_denominator(4)
    is_simple = near not in (0, 1) and replace(measured, result=measured.got / float(near)).passes
    return factor if is_simple or len(failing) >= (4 if imprecise else 2) else None


def _narrower_format(
    case: Case, part: Part, measured: Measurement, failing: np.ndarray
) -> str | None:
    got, expected = measured.got.reshape(-1)[failing].real, measured.nearest[failing].real
    for name in REAL_DTYPES:
        format = format_of(np.dtype(name))
        if format.unit > case.format_of(part).unit and np.array_equal(got.astype(name), got):
            close = (
                np.median(abs(got - expected) / abs(expected)) < limits.CAST_ROUNDINGS * format.unit
            )
            return name if close and len(np.unique(sample(got))) >= 4 else None
    return None


def _looks_like_noise(case: Case, part: Part, measured: Measurement) -> bool:
    if case.elementwise or measured.got.size < 8 or np.mean(measured.ratio > 1) < 0.5:
        return False
    size = np.linalg.norm(np.where(measured.checked, measured.nearest, 0.0))
    limit = limits.ACCUMULATOR_ROUNDINGS * case.format_of(part).unit * size
    return bool(np.linalg.norm(measured.error) < limit)
