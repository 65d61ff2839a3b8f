"""Widen the targets of elements on kinks, ties and jumps into their sets of valid answers."""

from dataclasses import replace
from typing import Any

import numpy as np

from gradoracle._core.answers import ELEMENT_SIGMAS, Target, Ties
from gradoracle._core.case import Part
from gradoracle._core.formats import widen
from gradoracle._oracle.problem import Problem
from gradoracle._oracle.subgradients import sampling, ties


def _spread_out(index: Any, values: np.ndarray, rest: Any, shape: tuple[int, ...]) -> np.ndarray:
    whole = np.array(np.broadcast_to(rest, shape), values.dtype)
    whole[index] = values
    return whole


def open_kinks(
    problem: Problem, targets: dict[Part, Target], index: Any, survey: sampling.Survey
) -> tuple[dict[Part, Target], Ties | None]:
    """The targets with their ranges, and the ties among them. `survey` is for `index` alone."""
    elementwise, opened = problem.derivatives.elementwise, {}
    first_order: dict[int | None, Any] = {}
    jumps = kinked = np.False_
    for part, target in targets.items():
        spread, value, shape = survey.spreads[part], target.value[index], target.value.shape
        low, high = np.minimum(spread.low, value.real), np.maximum(spread.high, value.real)
        size = np.maximum(abs(low), abs(high))
        varies = high - low > 1e-14 * size
        sigma = np.maximum(target.sigma[index], spread.sigma)
        sigma = np.where(
            varies, np.maximum(sigma, 2 * problem.case.format_of(part).unit * size), sigma
        )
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
        complete = survey.exhaustive | (~spread.several & (not survey.contested))
        if part.mode == "forward" and len(problem.case.wrt) > 1:
            complete = complete & False  # Each input's share of a tie is in a part of its own.
        unchecked = wide & ~(endpoints_only if part.order == 0 else complete & (part.order == 1))
        no_reference = spread.broken & (part.order > 0)
        if part.order == 1 and elementwise:
            kinked = kinked | (high - low > ELEMENT_SIGMAS * sigma)
        if part.order > 1:
            kinked = kinked | varies if elementwise else kinked
            no_reference = no_reference | (kinked if elementwise else False)
        if part.order == 1 and part.mode == "reverse":
            first_order[part.wrt] = varies
        # In a coupled function a range stands for a higher order on a kink, but a NaN has none.
        may_be_nonfinite: Any = np.False_
        if part.order > 1:
            may_be_nonfinite = varies | first_order.get(
                part.wrt if part.mode == "reverse" else None, False
            )
        opened[part] = replace(
            target,
            may_be_nonfinite=_spread_out(
                index, np.broadcast_to(may_be_nonfinite, varies.shape), False, shape
            ),
            sigma=_spread_out(index, sigma, target.sigma, shape),
            low=_spread_out(index, np.where(varies, low, value.real), target.value.real, shape),
            high=_spread_out(index, np.where(varies, high, value.real), target.value.real, shape),
            endpoints_only=_spread_out(index, endpoints_only, False, shape),
            unchecked=_spread_out(index, unchecked, False, shape),
            no_reference=_spread_out(index, no_reference, False, shape),
        )
        if value.dtype.kind == "c":
            opened[part] = replace(opened[part], low=None, high=None, endpoints_only=None)
    if survey.gradients is None:
        return opened, None
    return opened, _tie(problem, targets, opened, index, survey)


def _tie(
    problem: Problem,
    plain: dict[Part, Target],
    targets: dict[Part, Target],
    index: Any,
    survey: sampling.Survey,
) -> Ties:
    """The ties among the first-order gradients. Their targets are updated in place."""
    case = problem.case
    parts = [Part(1, "reverse", "input", i) for i in case.wrt]

    def joined(name: str, targets: dict[Part, Target] = targets) -> np.ndarray:
        return np.concatenate([getattr(targets[p], name)[index].ravel() for p in parts])

    deviations = np.where(joined("no_reference"), 0.0, survey.gradients - joined("value"))
    deviations = np.where(np.isfinite(deviations), deviations, 0.0)
    if problem.derivatives.elementwise:
        found, members = ties.per_element(deviations, joined("sigma"), len(parts))
        place, element = np.divmod(members, len(index))
        return replace(found, span_index=place * case.inputs[0].size + index[element])

    labels = np.concatenate([widen(case.inputs[i]).ravel() for i in case.wrt])
    low, high, unchecked = joined("low"), joined("high"), joined("unchecked")
    varies = high > low
    if survey.crowded and problem.derivatives.program.names() & {
        "argmax",
        "argmin",
        "sort",
        "top_k",
    }:
        # A member of a crowd may have won in no sample. It may have what its equals may.
        label = np.unique(labels, return_inverse=True)[1]
        least, most = np.full(len(labels), np.inf), np.full(len(labels), -np.inf)
        np.minimum.at(least, label[varies], low[varies])
        np.maximum.at(most, label[varies], high[varies])
        low, high = np.minimum(low, least[label]), np.maximum(high, most[label])
        unchecked, varies = unchecked | (~varies & (high > low)), high > low
    found, held = ties.coupled(
        survey,
        deviations,
        joined("sigma"),
        joined("sigma", plain),
        labels,
        varies & ~joined("no_reference"),
    )
    cuts = np.cumsum([targets[p].value.size for p in parts])[:-1]
    for part, *pieces in zip(parts, *(np.split(a, cuts) for a in (low, high, unchecked & ~held))):
        low, high, unchecked = (piece.reshape(targets[part].value.shape) for piece in pieces)
        targets[part] = replace(targets[part], low=low, high=high, unchecked=unchecked)
    return found
