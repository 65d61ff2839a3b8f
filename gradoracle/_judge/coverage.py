"""Decide whether enough elements were checked for a pass, and write notes on the others."""

from dataclasses import replace

import numpy as np

from gradoracle._core.answers import Expected, Target
from gradoracle._core.case import Case, Part
from gradoracle._core.report import Check, Finding, Verdict, worst
from gradoracle._judge.limits import MIN_CHECKED_SHARE
from gradoracle._judge.measure import Measurement


def check(part: Part, measured: Measurement) -> Check:
    """Record how much of one array the main run checked. `conclude` adds any failure later."""
    return Check(
        **part._asdict(),
        verdict=Verdict.INCONCLUSIVE if part.order and measured.unconvincing else Verdict.PASS,
        size=measured.result.size,
        checked=measured.count,
        power=measured.power(),
        _peak=measured.peak,
    )


def weakest(main: Check, part: Part, measured: Measurement) -> Check:
    """Limit a record made under all-equal cotangents to what random ones were able to check."""
    varied, singular = check(part, measured), _count(measured.target.no_reference)
    return replace(
        main,
        verdict=worst([main.verdict, varied.verdict]),
        checked=min(main.checked, varied.checked + singular),
        power=varied.power or main.power,
    )


def luckier(main: Check, part: Part, measured: Measurement) -> Check:
    """Take a second set of cotangents' record, if the first set cancelled in a small gradient."""
    if main.verdict is Verdict.PASS and main.checked < main.size and _is_blind(main):
        second = check(part, measured)
        return main if _is_blind(second) else second
    return main


def _is_blind(found: Check) -> bool:
    """Whether the absence, the negation or the double of a gradient could pass."""
    return found.power is None or found.power >= 1


def _count(mask: np.ndarray | None) -> int:
    return 0 if mask is None else int(np.count_nonzero(mask))


def _on_kinks(part: Part, target: Target) -> np.ndarray | None:
    """Find where a derivative of order 2 or more is on a kink, and so has no right answer."""
    if part.order < 2 or target.unchecked is None or target.low is None:
        return None
    on_kink = target.unchecked & (target.low < target.high)
    if target.no_reference is None:
        return on_kink
    return on_kink | (target.no_reference & np.isfinite(target.value))


def conclude(
    case: Case, checks: dict[Part, Check], expected: Expected, findings: dict[Part, Finding]
) -> tuple[list[Check], list[str]]:
    """Return the checks with their final verdicts, and notes on what went unchecked."""
    concluded, notes = [], []
    for part in case.parts():
        found = checks.get(part)
        if part in findings:
            found = found or Check(**part._asdict(), verdict=Verdict.WRONG)
            concluded.append(replace(found, verdict=findings[part].verdict))
        elif found and found.verdict is Verdict.PASS and (part.order or found.size):
            target = expected.targets[part]
            if reason := _shortfall(case, part, found, target, checks):
                found = replace(found, verdict=Verdict.INCONCLUSIVE)
                notes.append(
                    f"{part.describe()}: {found.checked:,} of {found.size:,} checked; {reason}"
                )
            elif (
                part.order
                and _is_blind(found)
                and not _count(target.no_reference)
                and target.low is None
            ):
                notes.append(
                    f"{part.describe()}: it is 0 or next to it, as in a saturated tail, so only "
                    "an absolute error would have shown"
                )
            elif part.order and (count := _count(target.no_reference)):
                notes.append(
                    f"{part.describe()}: {count:,} of {found.size:,} elements are on a "
                    "singularity, a kink or a branch of the definition, and have no reference"
                )
            concluded.append(found)
        elif found:
            if found.verdict is Verdict.INCONCLUSIVE:
                notes.append(
                    f"{part.describe()}: off by about its own size, which rounding in this dtype "
                    "could just explain; use a wider dtype, or pass precision= or strict=True"
                )
            concluded.append(found)
    if any(target.estimated for target in expected.targets.values()):
        notes.append(
            "the bounds are estimates: the rounding error of a step, such as a factorisation, was "
            "estimated from the size of the whole array"
        )
    return concluded, notes


def _shortfall(
    case: Case, part: Part, found: Check, target: Target, checks: dict[Part, Check]
) -> str | None:
    """Say why too little of a part was checked and what to change, or return None if enough was."""
    if found.checked == found.size > 0:
        return None
    if part.order == 0:
        no_value = np.all(np.isnan(target.value))
        return "the function has no value here: choose inputs in its domain" if no_value else None
    kinks = _on_kinks(part, target)
    unanswerable = max(_count(target.no_reference), _count(kinks))
    # Without power, a gradient passes only if all of it vanishes, and so could be checked.
    share = 1.0 if _is_blind(found) and target.low is None else MIN_CHECKED_SHARE
    if found.checked and found.checked >= share * (found.size - unanswerable):
        return None
    same_order = sum(c.checked for p, c in checks.items() if p[:2] == part[:2])
    if same_order and _count(kinks) == found.size:
        return None
    if not found.size:
        return "the arrays are empty: choose inputs with elements"
    # Name the cause that accounts for at least half of the elements.
    if 2 * _count(~np.isfinite(target.value)) >= found.size - found.checked:
        return (
            "the steps of the definition give no derivative here, though the function may still "
            "have one: choose inputs inside the domain and off singular points and ties, write "
            "the definition another way, or leave this input out of wrt="
        )
    ranged = 0 if target.low is None else _count(target.low < target.high)
    if target.low is not None and 2 * (ranged + unanswerable) >= found.size:
        return "the inputs are on or too near kinks: move them away, or use a wider dtype"
    if 0 < np.max(abs(target.value)) < (format := case.format_of(part)).floor / format.unit:
        return (
            f"it underflows in {format.name}: scale the loss, as training does, by passing larger "
            "cotangents="
        )
    return (
        "rounding or overflow could hide a fault: use a wider dtype or better-conditioned inputs, "
        "or pass precision= if the kernel computes in a wider format"
    )
