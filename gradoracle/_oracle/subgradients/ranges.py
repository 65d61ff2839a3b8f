"""Give the targets on kinks, ties and jumps a range of valid answers, in place of one value."""

from dataclasses import replace
from typing import Any

import numpy as np

from gradoracle._core import arrays
from gradoracle._core.answers import Target, Ties
from gradoracle._core.arrays import Array, Index
from gradoracle._core.case import Part
from gradoracle._core.formats import widen
from gradoracle._core.thresholds import ELEMENT_SIGMAS, FLOAT64_ROOM
from gradoracle._oracle.problem import Problem
from gradoracle._oracle.rankings import RANKINGS
from gradoracle._oracle.subgradients import sampling, ties


def open_kinks(
    problem: Problem, targets: dict[Part, Target], index: Index, survey: sampling.Survey
) -> tuple[dict[Part, Target], Ties | None]:
    """Return the targets with ranges, and their ties. `survey` covers the elements at `index`."""
    opened: dict[Part, Target] = {}
    first_order: dict[int | None, Array] = {}
    known: dict[str, Array] = {"jumps": np.False_, "on_kink": np.False_}
    for part, target in targets.items():
        own = target if index is ... else target.at(index)
        ranged, known, varies = arrays.run(
            _range,
            vars(survey.spreads[part]),
            own.arrays(),
            known,
            first_order.get(part.wrt, False) if part.mode == "reverse" else False,
            problem.case.format_of(part).unit,
            order=part.order,
            elementwise=problem.derivatives.elementwise,
            exhaustive=survey.exhaustive,
            has_tie=survey.has_tie,
            # Each input runs alone in forward mode, so the sum of the shares is untested.
            untested=part.mode == "forward" and len(problem.case.wrt) > 1,
        )
        if part[:2] == (1, "reverse"):
            first_order[part.wrt] = varies
        if index is not ...:
            rest = {"sigma": target.sigma, "low": target.value.real, "high": target.value.real}
            for name, values in ranged.items():
                ranged[name] = np.array(np.broadcast_to(rest.get(name, False), target.value.shape))
                ranged[name][index] = values
        opened[part] = replace(target, **ranged)
    if not survey.gradients:
        return opened, None
    if problem.derivatives.elementwise:
        return opened, ties.per_element(problem, opened, index, survey)
    return opened, _tie(problem, targets, opened, survey)


def _range(
    xp: Any,
    spread: dict[str, Array],
    target: dict[str, Array],
    known: dict[str, Array],
    first_order: Array,
    unit: float,
    *,
    order: int,
    elementwise: bool,
    exhaustive: bool,
    has_tie: bool,
    untested: bool,
) -> Any:
    """Return a target's fields with its range, what is now `known`, and where it varies."""
    value, several = target["value"], spread["several"]
    jumps, on_kink = known["jumps"], known["on_kink"]
    low, high = xp.minimum(spread["low"], value.real), xp.maximum(spread["high"], value.real)
    size = xp.maximum(abs(low), abs(high))
    varies = high - low > FLOAT64_ROOM * size
    sigma = xp.maximum(target["sigma"], spread["sigma"])
    sigma = xp.where(varies, xp.maximum(sigma, 2 * unit * size), sigma)
    two_valued = varies & ~several & ~((value.real > low) & (value.real < high))
    if order == 0:
        endpoints_only = two_valued & (high - low > 2 * ELEMENT_SIGMAS * sigma)
        jumps = jumps | endpoints_only if elementwise else jumps
    else:
        endpoints_only = two_valued & jumps
    if not exhaustive:  # The samples may have missed the extremes.
        extra = xp.where(several, high - low, 0.0)
        low, high = low - extra, high + extra
    # A wide range proves little, unless it is the whole set of subgradients.
    wide = varies & (high - low + ELEMENT_SIGMAS * sigma > abs(value))
    complete = ((~several & (not has_tie)) | exhaustive) & (order == 1 and not untested)
    no_reference = spread["broken"] & (order > 0)
    if order == 1 and elementwise:
        on_kink = on_kink | (high - low > ELEMENT_SIGMAS * sigma)
    if order > 1 and elementwise:
        on_kink = on_kink | varies
        no_reference = no_reference | on_kink
    fields = {
        "sigma": sigma,
        "unchecked": wide & ~(complete if order else endpoints_only),
        "no_reference": no_reference,
        # On a kink, a derivative of order 2 or more does not exist, so a kernel may return NaN.
        "may_be_nonfinite": (varies | first_order) & (order > 1),
    }
    if value.dtype.kind != "c":
        fields["low"], fields["high"] = (xp.where(varies, end, value) for end in (low, high))
        fields["endpoints_only"] = endpoints_only
    return fields, {"jumps": jumps, "on_kink": on_kink}, varies


def _tie(
    problem: Problem,
    original: dict[Part, Target],
    targets: dict[Part, Target],
    survey: sampling.Survey,
) -> Ties:
    """Find the ties among the first-order gradients, and update their targets in place."""
    case = problem.case
    parts = [Part(1, "reverse", "input", i) for i in case.wrt]

    def joined(name: str, targets: dict[Part, Target] = targets) -> np.ndarray:
        return np.concatenate([getattr(targets[p], name).ravel() for p in parts])

    samples = np.stack([np.concatenate(list(map(np.ravel, own))) for own in survey.gradients])
    deviations = np.where(joined("no_reference"), 0.0, samples - joined("value"))
    deviations = np.where(np.isfinite(deviations), deviations, 0.0)
    labels = np.concatenate([widen(case.inputs[i]).ravel() for i in case.wrt])
    low, high, unchecked = joined("low"), joined("high"), joined("unchecked")
    varies = high > low
    if survey.has_large_tie and problem.derivatives.program.names() & RANKINGS:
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
