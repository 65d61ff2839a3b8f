"""Compare results with the oracle's answers, piece by piece."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from gradoracle._candidate.results import Result, Results
from gradoracle._core import arrays
from gradoracle._core.answers import Answers, Expected, Target
from gradoracle._core.arrays import Array
from gradoracle._core.case import Case, Part
from gradoracle._core.formats import FLOAT16
from gradoracle._judge import ties
from gradoracle._judge.summary import Summary


class Judgement(NamedTuple):
    """How some results compare with one set of answers."""

    summaries: dict[Result, Summary]
    device: str = "cpu"
    provisional: bool = False
    partial: bool = False
    """These three are as in `Answers`."""


@np.errstate(all="ignore")
def judge(
    results: Results,
    wanted: Sequence[Result],
    pieces: Iterable[Answers],
    *,
    until_all_fail: bool = False,
) -> Judgement:
    """Summarize the errors of some results. With `until_all_fail`, it may skip the last pieces."""
    judgement = Judgement({})
    for answers in pieces:
        summaries = judgement.summaries
        if not (answers.partial and judgement.partial):
            summaries = {result: new_summary(results, result) for result in wanted}
        judgement = Judgement(summaries, answers.device, answers.provisional, answers.partial)
        broken: dict[int, dict[Part, np.ndarray]] = {}
        for result, summary in summaries.items():
            expected = answers.broadcast if result.is_second_set else answers.main
            if not expected or not (target := expected.targets.get(result.part)):
                continue
            summary.add(result.got, target_for(results.case, result, target))
            if expected.ties and _may_be_tied(result) and summary.passes:
                if id(result.run) not in broken:
                    broken[id(result.run)] = _broken_ties(results, result, expected)
                if (tied := broken[id(result.run)].get(result.part)) is not None and len(tied):
                    summary.tied, summary.window = tied, target
        if until_all_fail and not any(summary.passes for summary in summaries.values()):
            break
    return judgement


def new_summary(results: Results, result: Result) -> Summary:
    """The summary of a result before any of it has been compared."""
    case, part = results.case, result.part
    return Summary(
        results.shape(part), case.format_of(part).largest, result.slack, case.input_of(part)
    )


def target_for(case: Case, result: Result, target: Target) -> Target:
    """What a result must be, given the oracle's target for its part."""
    format = case.format_of(result.part)
    if result.targets:
        return result.targets(target)
    if result.probe and result.probe.zeroes(result.part):
        fields = arrays.run(_zero, target.arrays(), format.floor, strict=case.strict)
        return Target(**fields, place=target.place)
    is_float16 = format is FLOAT16 and getattr(result.got, "dtype", None) == np.float16
    if is_float16 and not case.precision and not arrays.measure(_last_digits, result.got):
        return replace(target, sigma=arrays.run(_without_room_for_bfloat16, target.arrays()))
    return target


def _zero(xp: Any, target: dict[str, Array], floor: float, *, strict: bool) -> dict[str, Array]:
    """Expect 0, but allow NaN where a kernel multiplies that 0 by a singular derivative."""
    value, sigma = target["value"], target["sigma"]
    no_reference = target.get("no_reference", False)
    singular = ~xp.isfinite(value) | ~xp.isfinite(sigma) | no_reference
    if strict:
        singular &= ~(no_reference & ~xp.isfinite(value))
    nan_ok = singular | target.get("may_be_nonfinite", False)
    return {
        "value": xp.zeros_like(value),
        "sigma": xp.full_like(sigma, floor),
        "may_be_nonfinite": nan_ok,
    }


def _last_digits(xp: Any, got: Array) -> Array:
    """Whether a float16 array uses any of the three digits that bfloat16 lacks."""
    return xp.any(got.view(np.uint16) & 7)


def _without_room_for_bfloat16(xp: Any, target: dict[str, Array]) -> Array:
    """Halve σ where a float16 result with only bfloat16's digits should have few roundings.

    A cast through bfloat16 costs at most 8 roundings of float16, which the usual limit of 8σ would
    hide. Nine roundings or fewer cannot add up to 4σ, and cancellation cannot explain the digits.
    """
    few = target["sigma"] <= 3 * FLOAT16.unit * abs(target["value"])
    if "low" in target:
        few &= ~(target["low"] < target["high"])  # Ties are linked in units of the original σ.
    return xp.where(few, target["sigma"] / 2, target["sigma"])


def _may_be_tied(result: Result) -> bool:
    is_gradient = result.part[:3] == (1, "reverse", "input")
    is_zero = result.probe and result.probe.zeroed is not None
    return is_gradient and not (is_zero or result.targets)


def _broken_ties(results: Results, result: Result, expected: Expected) -> dict[Part, np.ndarray]:
    """For each gradient of a call, the tied elements whose shares are not valid."""
    parts, run = [Part(1, "reverse", "input", i) for i in results.case.wrt], result.run
    shapes = {part: y.shape for part, y in run.items() if y is not None}
    shaped = (p in run and shapes.get(p, results.shape(p)) == results.shape(p) for p in parts)
    if not expected.ties or not all(shaped):
        return {}
    targets = [expected.targets[part] for part in parts]
    index = ties.broken(expected.ties, [run[part] for part in parts], targets)
    found = {}
    for part, target in zip(parts, targets) if len(index) else ():
        own = new_summary(results, replace(result, part=part))
        own.add(run[part], target)
        if not own.passes:  # That gradient is wrong by itself, and is what breaks the ties.
            return {}
        found[part] = index[(index >= 0) & (index < target.value.size)]
        index = index - target.value.size
    return found
