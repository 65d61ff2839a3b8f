"""Say what the findings of `check_step` mean for the step as a whole."""

import statistics
from collections.abc import Mapping, Sequence

from gradoracle._core.report import Cause, Check, Finding, Verdict
from gradoracle._torch.modules import listed

_SAME_FACTOR = 0.03
"""Factors within this share of their median count as one. bfloat16 gives them two digits."""
_LOSS_SCALE = 100
"""A larger factor is more likely a loss scale than a count of ranks or micro-batches."""


def _is_near(factor: float, other: float) -> bool:
    return abs(factor / other - 1) <= _SAME_FACTOR


def _times(factor: float, ranks: int, scale: float) -> str:
    """How a common factor is off, and what is known to have that value."""
    if factor < 0:
        return f"{factor:.3g} times what it should be"
    size, way = (factor, "large") if factor > 1 else (1 / factor, "small")
    if size < 1.0001:
        return f"too {way} by a relative error of {abs(factor - 1):.1e}"
    if size < 1.1:
        return f"{100 * abs(factor - 1):.3g}% too {way}"
    whole = round(size) if _is_near(size, round(size)) else None
    text = f"{whole:,} times too {way}" if whole else f"{size:.3g} times too {way}"
    if whole == ranks:
        return f"{text}, which is the number of ranks"
    if scale != 1 and _is_near(1 / factor, scale):
        return f"{text}, which is the scale; after unscale_, leave scale= out"
    if factor >= _LOSS_SCALE:
        return f"{text}; if the step scales its loss, pass scale="
    if whole and factor > 1:
        return f"{text}, as after a sum in place of a mean, or a missing zero_grad"
    return text if factor > 1 else f"{text}, as after clipping or one division too many"


def _extent(checks: Sequence[Check], wrong: Sequence[Finding]) -> str:
    """Where on the way back from the loss the gradients start to be wrong."""
    names = [check.name for check in checks if check.power or check.verdict is not Verdict.PASS]
    failing = [x.name for x in wrong]
    first, verdict = names.index(failing[0]), wrong[0].verdict
    if len(failing) == len(names):
        if all(x.verdict is Verdict.IMPRECISE for x in wrong):
            return "every gradient is imprecise; if the step ran under autocast, so must the loss"
        return "every gradient is wrong, so look at the loss, and at how the batches are weighted"
    if not first or names[-1] not in failing or 2 * len(failing) <= max(len(names) - first, 2):
        return f"only these gradients are {verdict}: {listed(failing)}"
    module = str(failing[0]).rpartition(".")[0] or failing[0]
    return (
        f"the gradients are right from the loss to {names[first - 1]}, and {verdict} from {module} "
        f"back, in {len(failing)} of {len(names) - first} parameters"
    )


def tell(
    checks: Sequence[Check],
    findings: Sequence[Finding],
    digests: Mapping[str | None, Sequence[tuple[str, str]]],
    *,
    ranks: int,
    scale: float,
) -> list[str]:
    """Describe a failing step. Its checks and findings start from the parameter nearest the loss.

    For each parameter, `digests` stand for its value and its gradient on each rank that has it.
    """
    lines = []
    drifted = [name for name, own in digests.items() if len({value for value, _ in own}) > 1]
    if drifted and findings:
        # Then no one model is being trained, and any gradient may be off.
        return [f"the value of this replica differs between ranks: {listed(drifted)}"]
    if unequal := [x.name for x in findings if len({grad for _, grad in digests[x.name]}) > 1]:
        lines.append(f"the gradient of this replica differs between ranks: {listed(unequal)}")
    if missing := [x.name for x in findings if x.cause is Cause.MISSING]:
        lines.append(f"these parameters have no gradient, and should: {listed(missing)}")
    if lost := [x.name for x in findings if x.cause is Cause.NON_FINITE]:
        lines.append(f"these gradients are not finite, as after an overflow: {listed(lost)}")
    wrong = [x for x in findings if x.cause not in (Cause.MISSING, Cause.NON_FINITE)]
    if not wrong:
        return lines
    # A gradient that is 0 in theory shows no factor, though its noise may fail.
    telling = {check.name for check in checks if check.power}
    scaled = [x for x in wrong if x.name in telling]
    factors = [x.factor for x in scaled if x.factor]
    factor = statistics.median(factors) if factors else 0.0
    if not factor or len(factors) < len(scaled) or not all(_is_near(x, factor) for x in factors):
        return [*lines, _extent(checks, wrong)]
    if len(scaled) == len(telling):
        return [*lines, f"every gradient is {_times(factor, ranks, scale)}"]
    return [*lines, f"{_extent(checks, wrong)}; each that fails is {_times(factor, ranks, scale)}"]
