"""Give the targets on kinks, ties and jumps a range of valid answers, in place of one value."""

from dataclasses import replace

import numpy as np

from gradoracle._core.answers import ELEMENT_SIGMAS, Target, Ties
from gradoracle._core.arrays import Index, Mask, Shape
from gradoracle._core.case import Part
from gradoracle._core.formats import widen
from gradoracle._oracle.constants import MIN_RANGE
from gradoracle._oracle.problem import Problem
from gradoracle._oracle.subgradients import sampling, ties

_RANKING = {"argmax", "argmin", "sort", "top_k"}


def _scatter(index: Index, values: np.ndarray, rest: np.ndarray | bool, shape: Shape) -> np.ndarray:
    whole = np.array(np.broadcast_to(rest, shape), values.dtype)
    whole[index] = values
    return whole


def open_kinks(
    problem: Problem, targets: dict[Part, Target], index: Index, survey: sampling.Survey
) -> tuple[dict[Part, Target], Ties | None]:
    """Return the targets with ranges, and their ties. `survey` covers the elements at `index`."""
    elementwise, opened = problem.derivatives.elementwise, {}
    first_order: dict[int | None, Mask] = {}
    jumps = on_kink = np.False_
    for part, target in targets.items():
        spread, value, shape = survey.spreads[part], target.value[index], target.value.shape
        low, high = np.minimum(spread.low, value.real), np.maximum(spread.high, value.real)
        size = np.maximum(abs(low), abs(high))
        varies = high - low > MIN_RANGE * size
        sigma = np.maximum(target.sigma[index], spread.sigma)
        unit = problem.case.format_of(part).unit
        sigma = np.where(varies, np.maximum(sigma, 2 * unit * size), sigma)
        inside = (value.real > low) & (value.real < high)
        two_valued = varies & ~spread.several & ~inside
        if part.order == 0:
            endpoints_only = two_valued & (high - low > 2 * ELEMENT_SIGMAS * sigma)
            jumps = jumps | endpoints_only if elementwise else jumps
        else:
            endpoints_only = two_valued & jumps
        if not survey.exhaustive:
            margin = np.where(spread.several, survey.margin * (high - low), 0.0)
            low, high = low - margin, high + margin
        # A wide range proves little, unless it is the whole set of subgradients.
        wide = varies & (high - low + ELEMENT_SIGMAS * sigma > abs(value))
        complete = survey.exhaustive | (~spread.several & (not survey.has_tie))
        if part.mode == "forward" and len(problem.case.wrt) > 1:
            complete = complete & False  # Each input runs alone, so the shares' sum is untested.
        unchecked = wide & ~(endpoints_only if part.order == 0 else complete & (part.order == 1))
        no_reference = spread.broken & (part.order > 0)
        if part.order == 1 and elementwise:
            on_kink = on_kink | (high - low > ELEMENT_SIGMAS * sigma)
        if part.order > 1:
            on_kink = on_kink | varies if elementwise else on_kink
            no_reference = no_reference | (on_kink if elementwise else False)
        if part.order == 1 and part.mode == "reverse":
            first_order[part.wrt] = varies
        # On a kink, a derivative of order 2 or more does not exist, so a kernel may return NaN.
        nan_ok = np.zeros(varies.shape, bool)
        if part.order > 1:
            nan_ok = varies | first_order.get(part.wrt if part.mode == "reverse" else None, False)
        opened[part] = replace(
            target,
            may_be_nonfinite=_scatter(index, nan_ok, False, shape),
            sigma=_scatter(index, sigma, target.sigma, shape),
            low=_scatter(index, np.where(varies, low, value.real), target.value.real, shape),
            high=_scatter(index, np.where(varies, high, value.real), target.value.real, shape),
            endpoints_only=_scatter(index, endpoints_only, False, shape),
            unchecked=_scatter(index, unchecked, False, shape),
            no_reference=_scatter(index, no_reference, False, shape),
        )
        if value.dtype.kind == "c":
            opened[part] = replace(opened[part], low=None, high=None, endpoints_only=None)
    if survey.gradients is None:
        return opened, None
    return opened, _tie(problem, targets, opened, index, survey)


def _tie(
    problem: Problem,
    original: dict[Part, Target],
    targets: dict[Part, Target],
    index: Index,
    survey: sampling.Survey,
) -> Ties:
    """Find the ties among the first-order gradients, and update their targets in place."""
    case = problem.case
    parts = [Part(1, "reverse", "input", i) for i in case.wrt]

    def joined(name: str, targets: dict[Part, Target] = targets) -> np.ndarray:
        return np.concatenate([getattr(targets[p], name)[index].ravel() for p in parts])

    deviations = np.where(joined("no_reference"), 0.0, survey.gradients - joined("value"))
    deviations = np.where(np.isfinite(deviations), deviations, 0.0)
    if problem.derivatives.elementwise:
        found, members = ties.per_element(deviations, joined("sigma"), len(parts))
        assert isinstance(index, np.ndarray)
        place, element = np.divmod(members, len(index))
        return replace(found, span_index=place * case.inputs[0].size + index[element])

    labels = np.concatenate([widen(case.inputs[i]).ravel() for i in case.wrt])
    low, high, unchecked = joined("low"), joined("high"), joined("unchecked")
    varies = high > low
    if survey.has_large_tie and problem.derivatives.program.names() & _RANKING:
        # Sampling can miss members of a large tie, so equal inputs share one range.
        label = np.unique(labels, return_inverse=True)[1]
        least, most = np.full(len(labels), np.inf), np.full(len(labels), -np.inf)
        np.minimum.at(least, label[varies], low[varies])
        np.maximum.at(most, label[varies], high[varies])
        low, high = np.minimum(low, least[label]), np.maximum(high, most[label])
        unchecked, varies = unchecked | (~varies & (high > low)), high > low
    found, constrained = ties.coupled(
        survey,
        deviations,
        joined("sigma"),
        joined("sigma", original),
        labels,
        varies & ~joined("no_reference"),
    )
    cuts = np.cumsum([targets[p].value.size for p in parts])[:-1]
    unchecked = unchecked & ~constrained
    for part, *pieces in zip(parts, *(np.split(a, cuts) for a in (low, high, unchecked))):
        low, high, unchecked = (piece.reshape(targets[part].value.shape) for piece in pieces)
        targets[part] = replace(targets[part], low=low, high=high, unchecked=unchecked)
    return found
