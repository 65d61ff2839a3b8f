"""Write the finding for a result that failed. Only here does the candidate run again."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np

from gradoracle._candidate.candidate import Candidate
from gradoracle._candidate.probes import Probe
from gradoracle._candidate.results import Result, Results
from gradoracle._candidate.slack import slack
from gradoracle._candidate.uses import Use, Way
from gradoracle._core import arrays, bits
from gradoracle._core.arrays import Array
from gradoracle._core.report import Cause, Finding, Verdict
from gradoracle._diagnosis.diagnose import diagnose
from gradoracle._diagnosis.experiments import Experiments
from gradoracle._diagnosis.locate import Diagnosis, failing_elements, finding
from gradoracle._diagnosis.window import Window
from gradoracle._judge.summary import Summary

_ZERO_COTANGENT = "not finite where a cotangent is 0; does the backward divide by it?"
_RACE = Diagnosis(Cause.UNKNOWN, "each probe passes alone; is there a race?")
_RANDOM = "the candidate is random or keeps state: two identical calls gave different values"


@np.errstate(all="ignore")
def explain(
    results: Results,
    result: Result,
    summaries: Mapping[Result, Summary],
    verdict: Verdict,
    candidate: Candidate | None,
) -> Finding:
    """Describe a failure. Without a `candidate`, only the errors themselves tell the cause."""
    summary, probe, known = summaries[result], result.probe, None
    found = Finding(**result.part._asdict(), verdict=verdict, cause=Cause.UNKNOWN, detail="")
    try:
        window = Window.of(result.got, summary)
        found = finding(results.case, summary, window, found)
        if candidate and probe:
            result, summary, window, known = _blame_one_use(results, result, summaries, candidate)
            found = finding(results.case, summary, window, found)
        known = known or _cause(results, result, summary, window, verdict, candidate)
    except Exception as error:  # The verdict stands, whatever goes wrong in explaining it.
        known = Diagnosis(Cause.UNKNOWN, f"looking for the cause raised {type(error).__name__}")
    return replace(found, probe=result.probe.title if result.probe else None, **known._asdict())


def _blame_one_use(
    results: Results, result: Result, summaries: Mapping[Result, Summary], candidate: Candidate
) -> tuple[Result, Summary, Window, Diagnosis | None]:
    """Repeat the plain call, run a probe's uses one at a time, and return the first to fail."""
    probe, part, summary = result.probe, result.part, summaries[result]
    assert probe
    window, trials = Window.of(result.got, summary), [(each, summary) for each in probe.apart()]
    is_one_use = probe.has(Way.DIFFERENTIATED) or probe.has(Way.MASKED)
    if is_one_use or (result.targets and not probe.name):
        return result, summary, window, _of_use(probe.uses[0])
    if part.order and probe.mode == "reverse":
        plain = next(s for r, s in summaries.items() if r.part == part and not r.probe)
        repeated = Probe(results.case.cotangents[: part.order]).using(Use(Way.REPEATED))
        trials = [(repeated, plain), *trials] if plain.passes else trials
    for single, own in trials:
        with suppress(Exception):  # The kernel refuses this use, or gives no such array under it.
            got = candidate.run(single)[part]
            alone = Window.of(got, replace(own, slack=slack(results, single, part)))
            is_same_tie = own.tied is not None and np.array_equal(alone.got, window.got)
            if is_same_tie or not alone.passes:
                known = _of_use(single.uses[0]) if single.uses else None
                return replace(result, got=got, probe=single), own, alone, known
    return result, summary, window, _RACE


def _of_use(use: Use) -> Diagnosis:
    return Diagnosis(use.way.cause, use.way.advice)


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
        return Diagnosis(Cause.INVALID_SUBGRADIENT, "the shares of tied elements do not add up")
    if candidate and part.mode == "reverse":
        again = Experiments(candidate, (probe or case).cotangents, part, window)
        if known := _circumstance(again, result):
            return known
        again = None if probe and probe.zeroes(part) else again
    values = tuple(y for p, y in results.main.items() if not p.order and y is not None)
    return diagnose(case, part, window, verdict, failing_elements(summary, window), again, values)


def _circumstance(again: Experiments, result: Result) -> Diagnosis | None:
    """Blame chance, zeros in the cotangents or strides, if the failure goes away without them."""
    case, window, cotangents = again.candidate.case, again.window, again.cotangents
    if not result.part.order and not np.array_equal(again.run().got, window.got, equal_nan=True):
        return Diagnosis(Cause.NOT_REPEATABLE, _RANDOM)
    given, nonfinite = [v for entry in cotangents for v in entry], np.isinf(window.error)
    if nonfinite.any() and any(bits.extent(v).has_zero for v in given):
        filled = [tuple(arrays.run(_without_zeros, v) for v in entry) for entry in cotangents]
        # Where the derivative is singular, only `strict` fails a NaN under a zero cotangent.
        if case.strict or np.all(np.isfinite(again.run(filled).got.reshape(-1)[nonfinite])):
            return Diagnosis(Cause.NAN_AT_ZERO_COTANGENT, _ZERO_COTANGENT)
    strided = tuple(i for i in range(len(case.inputs)) if case.strides_of(i))
    has_strided_cotangents = any(map(arrays.strides_of, given))
    for way, suspects in (Way.COTANGENTS, has_strided_cotangents), (Way.INPUTS, strided):
        if suspects and again.run(uses=[Use(way, "contiguous", strided)]).passes:
            return Diagnosis(Cause.LAYOUT, f"right only if the {way.name.lower()} are contiguous")
    return None


def _without_zeros(xp: Any, v: Array) -> Array:
    return xp.where(v == 0, v.dtype.type(0.5), v)
