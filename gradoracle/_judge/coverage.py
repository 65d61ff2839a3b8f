"""Decide whether enough was checked for a pass, and write notes on what was not."""

from collections.abc import Mapping
from dataclasses import replace

from gradoracle._candidate.probes import VARIED
from gradoracle._candidate.results import Result, Results
from gradoracle._core import bits
from gradoracle._core.case import Case, Part
from gradoracle._core.formats import FLOAT64
from gradoracle._core.report import Check, Verdict
from gradoracle._core.thresholds import MIN_CHECKED_SHARE
from gradoracle._judge.summary import Summary


def conclude(
    results: Results, summaries: Mapping[Result, Summary], failed: Mapping[Part, Verdict]
) -> tuple[list[Check], list[str]]:
    """Return a check for each part, and notes. `failed` has the verdicts of the parts that fail."""
    case, notes = results.case, []
    main = {r.part: summary for r, summary in summaries.items() if r.probe is None}
    checks = {part: _check(part, summary) for part, summary in main.items()}
    for result, summary in summaries.items():
        if result.is_second_set and result.part in main:
            checks[result.part], main[result.part] = _with_second_set(
                result, checks[result.part], main[result.part], summary
            )
        if summary.counts["nan_for_zero"] and _has_zero_cotangent(case, result):
            notes.append(
                "the gradient is NaN or infinite where a cotangent of 0 meets an infinite or "
                "overflowing slope; if it must be 0 at an infinite slope, pass strict=True"
            )
    concluded = []
    for part in case.parts():
        found, bare = checks.get(part), Check(**part._asdict(), verdict=Verdict.UNSUPPORTED)
        if part in failed:
            concluded.append(replace(found or bare, verdict=failed[part]))
        elif part in results.declined:
            concluded.append(bare)
        elif found and (reason := _shortfall(case, part, found, main[part], checks)):
            concluded.append(replace(found, verdict=Verdict.INCONCLUSIVE))
            if found.checked < found.size:
                reason = f"{found.checked:,} of {found.size:,} checked; {reason}"
            notes.append(f"{part.describe()}: {reason}")
        elif found:
            concluded.append(found)
    return concluded, notes


def _check(part: Part, summary: Summary) -> Check:
    return Check(
        **part._asdict(),
        verdict=Verdict.PASS,
        size=summary.size,
        checked=summary.checked,
        power=summary.power,
        element_power=summary.element_power,
        _peak=summary.peaks.get("peak", 0.0),
    )


def _with_second_set(
    result: Result, check: Check, main: Summary, second: Summary
) -> tuple[Check, Summary]:
    """Choose the set of cotangents by which a gradient counts as checked."""
    if result.probe and result.probe.name == VARIED:
        # All-equal cotangents can hide a fault, so only what random ones checked counts.
        checked = min(check.checked, second.checked + second.counts["no_reference"])
        power = second.power or check.power
        return replace(check, checked=checked, power=power), second if second.power else main
    if _is_blind(check.power) and not _is_blind(second.power):
        # By chance, the terms of a small gradient have cancelled under the first set.
        return _check(result.part, second), second
    return check, main


def _has_zero_cotangent(case: Case, result: Result) -> bool:
    """Whether a result is for the caller's own cotangents, and those hold a zero."""
    if not result.part.order or result.probe:
        return False
    return any(bits.extent(v).has_zero for entry in case.vectors_of(result.part) for v in entry)


def _is_blind(power: float | None) -> bool:
    """Whether the absence, the negation or the double of a gradient could pass."""
    return power is None or power >= 1


def _shortfall(
    case: Case, part: Part, found: Check, summary: Summary, checks: dict[Part, Check]
) -> str | None:
    """Say why too little of a part was checked and what to change, or return None if enough was."""
    counts = summary.counts
    if part.order == 0:
        no_value = 0 < found.size == counts["undefined"]
        return "the function has no value here: choose inputs in its domain" if no_value else None
    kinks = counts["unchecked_kink"] if part.order > 1 else 0
    unanswerable, blind = max(counts["no_reference"], kinks), _is_blind(found.power)
    # Without power, a gradient passes only if it is 0, or on kinks, and all of it was checked.
    share = 1.0 if blind and not summary.has_ranges else MIN_CHECKED_SHARE
    enough = found.checked and found.checked >= share * (found.size - unanswerable)
    if enough and not (blind and summary.sums[0][0, 0]):
        return None
    if kinks == found.size and any(c.checked for p, c in checks.items() if p[:2] == part[:2]):
        return None
    if not found.size:
        return "the arrays are empty: choose inputs with elements"
    # Name the cause that accounts for at least half of the elements.
    if not enough and 2 * counts["nonfinite"] >= found.size - found.checked:
        return (
            "the steps of the definition give no derivative here, though the function may still "
            "have one: choose inputs inside the domain and off singular points and ties, write "
            "the definition another way, or leave this input out of wrt="
        )
    format = case.format_of(part)
    wider = "" if format is FLOAT64 else ", or use a wider dtype"
    if summary.has_ranges and 2 * (counts["on_kink"] + unanswerable) >= found.size:
        return f"the inputs are on or near kinks, where the slope jumps: move them away{wider}"
    largest = bits.extent(summary.window.value).largest if summary.window else 0
    if 0 < largest < format.floor / format.unit:
        return (
            f"it underflows in {format.name}: scale the loss, as training does, by passing larger "
            "cotangents="
        )
    if wider:
        wider += ", or pass precision= if the kernel computes in a wider format"
    return (
        "rounding or overflow could hide a fault: choose inputs at which the gradient is not tiny "
        f"and large terms do not cancel{wider}"
    )
