"""Say which elements of a result fail, where they lie, and which is the worst."""

import math
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from gradoracle._candidate.results import Result
from gradoracle._core.answers import ELEMENT_SIGMAS
from gradoracle._core.case import Case
from gradoracle._core.report import Finding, Verdict
from gradoracle._diagnosis.window import Window
from gradoracle._judge import limits
from gradoracle._judge.summary import Slope, Summary

if TYPE_CHECKING:
    from gradoracle._diagnosis.diagnose import Diagnosis

_PLOTTED = 200


class Failing(NamedTuple):
    """The failing elements of a window."""

    elements: np.ndarray
    allowed: np.ndarray
    """For every element, the error that rounding could explain."""
    together: bool = False
    """Whether each is within its own bound, so that they fail only as a group."""
    slope: Slope | None = None
    """Set if nothing but this shows the failure."""


def failing_elements(summary: Summary, window: Window) -> Failing:
    """Find the elements that make a result fail, by the first test that it fails."""
    limit = limits.element_limit(summary.size)
    if summary.tied is not None:
        return Failing(summary.tied, limit * window.sigma)
    if len(index := np.flatnonzero(window.ratio > limit)):
        return Failing(index, limit * window.sigma)
    if summary.counts["lost_rows"] and (nonzero := window.target.nonzero) is not None:
        lost = nonzero & np.all(window.got == 0, -1, keepdims=True)
        if lost.any():
            return Failing(np.flatnonzero(lost), abs(window.nearest) / limit)
    index = np.flatnonzero(window.ratio > limits.SHARED_IN_ARRAY)
    if len(index) and (summary.is_biased or not (summary.slope or summary.lacks_a_sum)):
        return Failing(index, limits.SHARED_IN_ARRAY * window.sigma, together=True)
    slope, members = summary.slope, np.ones(window.got.shape, bool)
    if slope and slope.axis is not None:
        along = np.arange(members.shape[slope.axis]) + window.start[slope.axis]
        if slope.position in along:
            np.moveaxis(members, slope.axis, -1)[...] = along == slope.position
    return Failing(np.flatnonzero(members), limit * window.sigma, together=True, slope=slope)


def finding(
    case: Case,
    result: Result,
    summary: Summary,
    window: Window,
    verdict: Verdict,
    diagnosis: "Diagnosis",
) -> Finding:
    """Describe a failure, with its worst element."""
    failing, shape = failing_elements(summary, window), window.got.shape
    got, nearest, error = window.got.reshape(-1), window.nearest, window.error
    if summary.tied is not None:
        nearest = np.ravel(window.target.value)
        error = np.zeros(error.shape)
        error[failing.elements] = abs(got - nearest)[failing.elements]
    worst = failing.elements[np.argmax(np.nan_to_num(error / window.sigma)[failing.elements])]
    failed, (where, _) = len(failing.elements), locate(case, window, failing.elements)
    if summary.counts["failing"] > failed and shape != window.whole:
        failed, where = summary.counts["failing"], f"the worst in {_box(window, np.array([worst]))}"
    elif failing.slope:
        axis, k = failing.slope.axis, failing.slope.position
        failed = summary.size // (1 if axis is None else summary.shape[axis])
        where = "" if axis is None else f"all in [{', '.join([':'] * axis + [str(k)])}]"
    if failing.together:
        where = "each by little, but too many for rounding" + (where and "; ") + where
    plotted = np.union1d(_spaced(np.arange(got.size)), [*_spaced(failing.elements), worst])
    flat = np.ravel_multi_index(_in_whole(window, plotted), window.whole) if shape else plotted
    return Finding(
        **result.part._asdict(),
        verdict=verdict,
        cause=diagnosis.cause,
        detail=diagnosis.detail,
        factor=diagnosis.factor,
        index=tuple(map(int, _in_whole(window, worst))),
        got=got[worst].item(),
        expected=nearest[worst].item(),
        allowed=float(failing.allowed[worst]),
        failed=failed,
        size=summary.size,
        where=where,
        probe=result.probe.title if result.probe else None,
        errors=tuple(
            (int(place), float(error[k]), float(ELEMENT_SIGMAS * window.sigma[k]))
            for place, k in zip(flat, plotted)
            if np.isfinite(window.sigma[k])
        ),
    )


def _spaced(index: np.ndarray) -> np.ndarray:
    return index[:: -(-2 * len(index) // _PLOTTED)]


def _in_whole(window: Window, index: np.ndarray) -> tuple[np.ndarray, ...]:
    """The indices in the whole array of some of the window's elements."""
    own = np.unravel_index(index, window.got.shape) if window.got.ndim else ()
    return tuple(k + start for k, start in zip(own, window.start))


def _box(window: Window, index: np.ndarray) -> str:
    spans = zip(_in_whole(window, index), window.whole)
    slices = (":" if np.ptp(k) + 1 == n else f"{k.min()}:{k.max() + 1}" for k, n in spans)
    return f"[{', '.join(slices)}]"


def locate(case: Case, window: Window, failing: np.ndarray) -> tuple[str, bool]:
    """Describe where the failing elements are, and say whether they fill one small block."""
    size = math.prod(window.whole)
    if len(failing) == window.got.size:
        return "", False
    places = _in_whole(window, failing)
    box = math.prod(int(np.ptp(k)) + 1 for k in places)
    if 2 * box <= window.got.size and 2 * len(failing) >= box:
        at_end = size >= 16 and all(k[0] == n - 1 for k, n in zip(places, window.whole))
        return f"all in {_box(window, failing)}", len(failing) > 1 or at_end
    if case.elementwise and case.inputs[0].dtype.kind != "c":
        x = window.take(case.inputs[0]).flat[failing]
        return f"where input 0 is between {x.min():.4g} and {x.max():.4g}", False
    return f"the first at {[int(k[0]) for k in places]}", False
