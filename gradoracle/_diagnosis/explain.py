"""Write the finding for a result that failed. Only here does the candidate run again."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from gradoracle._candidate.candidate import Candidate
from gradoracle._candidate.observe import OVERWRITES, apart
from gradoracle._candidate.probes import BROADCAST, Probe, dense
from gradoracle._candidate.results import Result, Results
from gradoracle._candidate.slack import slack
from gradoracle._candidate.uses import Use, Way
from gradoracle._core import arrays, bits
from gradoracle._core.arrays import Array
from gradoracle._core.report import Cause, Finding, Verdict
from gradoracle._diagnosis.diagnose import Diagnosis, diagnose
from gradoracle._diagnosis.experiments import Experiments
from gradoracle._diagnosis.locate import failing_elements, finding
from gradoracle._diagnosis.window import Window
from gradoracle._judge.summary import Summary

_ZERO_COTANGENT = Diagnosis(
    Cause.NAN_AT_ZERO_COTANGENT,
    "not finite where a cotangent is 0; does the backward divide by it?",
)
_LAYOUT = Diagnosis(Cause.LAYOUT, "right only if the cotangent is contiguous in memory")
_INPUT_LAYOUT = Diagnosis(Cause.LAYOUT, "right only if the inputs are contiguous in memory")
_TOGETHER = Diagnosis(Cause.UNKNOWN, "each of these probes passes alone; is there a race?")
_TIES = Diagnosis(Cause.INVALID_SUBGRADIENT, "the shares of tied elements do not add up")
_SAVED = Diagnosis(
    Cause.IN_PLACE, f"{OVERWRITES.format('what it saved')}; pass in_place=True if that is meant"
)
_CERTAIN = (Way.DIFFERENTIATED, Way.REPEATED)
"""Uses that are plain calls, so that there is nothing to run apart."""


@np.errstate(all="ignore")
def explain(
    results: Results,
    failures: Mapping[Result, tuple[Summary, Verdict]],
    candidate: Candidate | None,
) -> list[Finding]:
    """Describe each failure. Without a `candidate`, only the errors themselves tell the cause."""
    findings = []
    for result, (summary, verdict) in failures.items():
        window, known = Window.of(result.got, summary), None
        try:
            if candidate and result.probe and result.probe.uses:
                result, window, known = _blame_one_use(results, result, summary, window, candidate)
            known = known or _cause(results, result, summary, window, verdict, candidate)
        except Exception as error:  # The verdict stands, whatever goes wrong in explaining it.
            known = Diagnosis(Cause.UNKNOWN, f"looking for the cause raised {type(error).__name__}")
        findings.append(finding(results.case, result, summary, window, verdict, known))
    return findings


def _blame_one_use(
    results: Results, result: Result, summary: Summary, window: Window, candidate: Candidate
) -> tuple[Result, Window, Diagnosis | None]:
    """Run the uses of a failing probe one at a time, and return the first that fails alone."""
    probe, part = result.probe, result.part
    assert probe
    if result.targets or (len(probe.uses) == 1 and probe.uses[0].way in _CERTAIN):
        return result, window, _of_use(probe.uses[0])
    for single, observed in apart(candidate, probe, results.notes):
        got = observed.get(part)
        if part not in observed or (got is not None and got.shape != summary.shape):
            continue
        alone = Window.of(got, replace(summary, slack=slack(results, single, part)))
        is_same_tie = summary.tied is not None and np.array_equal(alone.got, window.got)
        if is_same_tie or not alone.passes:
            use = next(iter(single.uses), None if single.name else Use(Way.REPEATED))
            return replace(result, got=got, probe=single), alone, use and _of_use(use)
    return result, window, _TOGETHER


def _of_use(use: Use) -> Diagnosis:
    return _SAVED if use.way is Way.SHARED else Diagnosis(*use.way.value[1:])


def _cause(
    results: Results,
    result: Result,
    summary: Summary,
    window: Window,
    verdict: Verdict,
    candidate: Candidate | None,
) -> Diagnosis:
    case, part, probe, again = results.case, result.part, result.probe, None
    if summary.tied is not None:
        return _TIES
    if candidate:
        if known := _cotangent_cause(candidate, result, window) or _input_cause(
            candidate, result, window
        ):
            return known
        if part.order and part.mode == "reverse" and not (probe and probe.zeroes(part)):
            again = Experiments(candidate, (probe or case).cotangents, part, window)
    values = tuple(y for p, y in results.main.items() if not p.order and y is not None)
    return diagnose(case, part, window, verdict, failing_elements(summary, window), again, values)


def _input_cause(candidate: Candidate, result: Result, window: Window) -> Diagnosis | None:
    """Blame the strides of the caller's inputs, if the failure goes away without them."""
    case, part = candidate.case, result.part
    strided = tuple(i for i in range(len(case.inputs)) if case.strides_of(i))
    if not strided or part.mode == "forward" or not candidate.adapter.strided:
        return None
    uses = [Use(Way.INPUTS, "contiguous", strided)]
    if part.order:
        got = candidate.reverse((result.probe or case).cotangents[: part.order], uses)[part]
    else:
        got = candidate.values(uses)[part.output or 0]
    return _INPUT_LAYOUT if window.on(got).passes else None


def _cotangent_cause(candidate: Candidate, result: Result, window: Window) -> Diagnosis | None:
    """Blame zeros or strides in the cotangents, if the failure goes away without them."""
    case, part, probe = candidate.case, result.part, result.probe
    if part.mode == "forward" or not part.order:
        return None
    cotangents = (probe or case).cotangents[: part.order]
    given = [v for entry in cotangents for v in entry]
    nonfinite = np.isinf(window.error)
    if nonfinite.any() and any(bits.extent(v).has_zero for v in given):
        filled = [tuple(arrays.run(_without_zeros, v) for v in entry) for entry in cotangents]
        again = window.on(candidate.reverse(filled)[part]).got.reshape(-1)
        # Where the derivative is singular, only `strict` fails a NaN under a zero cotangent.
        if case.strict or np.all(np.isfinite(again[nonfinite])):
            return _ZERO_COTANGENT
    if _is_plain_or_broadcast(probe) and any(map(arrays.strides_of, given)):
        got = candidate.reverse(dense(cotangents, case.device))[part]
        return _LAYOUT if window.on(got).passes else None
    return None


def _is_plain_or_broadcast(probe: Probe | None) -> bool:
    return not probe or probe.name == BROADCAST


def _without_zeros(xp: Any, v: Array) -> Array:
    return xp.where(v == 0, v.dtype.type(0.5), v)
