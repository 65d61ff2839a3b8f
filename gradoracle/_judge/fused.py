"""Tell a backward pass that has lost the float32 arithmetic of its forward pass.

A 16-bit kernel may round at every step, as eager code does. In a long recurrence that costs some
percent, so a fused kernel keeps its state in float32, and its output shows whether it has.
"""

import math
from collections.abc import Mapping

from gradoracle._candidate.results import Result
from gradoracle._core.case import Case, Part
from gradoracle._core.thresholds import EAGER_ERROR, EAGER_ROUNDINGS
from gradoracle._judge.summary import Summary

_EVIDENCE = 256
"""With fewer elements, an eager kernel could be accurate by chance."""


def narrowed_gradients(case: Case, summaries: Mapping[Result, Summary]) -> list[Part]:
    """The gradients, if all err as eager code does, while the outputs are far more accurate."""
    errors: dict[Part, float] = {}
    for result, summary in summaries.items():
        part, format = result.part, case.format_of(result.part)
        if result.probe or part.order > 1 or part.mode != "reverse" or summary.size < _EVIDENCE:
            continue
        if case.claimed.compute or not (format.is_half and summary.sums):
            return []
        count, squares, _, energy, _ = summary.sums[0][:, 0].tolist()
        # Where eager code loses little, a fused kernel that stores 16 bits may lose as much.
        if count < _EVIDENCE or energy * (EAGER_ROUNDINGS * format.unit) ** 2 > count:
            return []
        errors[part] = math.sqrt(squares / count)
    values = [error for part, error in errors.items() if not part.order]
    gradients = {part: error for part, error in errors.items() if part.order}
    is_fused = bool(values) and max(values) < EAGER_ERROR / 3
    return list(gradients) if is_fused and min(gradients.values(), default=0) > EAGER_ERROR else []
