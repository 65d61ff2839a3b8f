"""Choose the witness for a float64 PyTorch function that is its own definition.

The trace decides, unless finite differences pass a function that is slow to trace or whose bound
is too wide. Only the trace can blame it.
"""

import math
from collections.abc import Callable
from dataclasses import replace

from gradoracle._core.op import TOO_LONG, Op, Specialized
from gradoracle._core.report import Report, Verdict

_SHARP = 1e-6
"""Differences spare a trace only if they would have seen this relative error."""
_SHARP_FOR_SOLVERS = 1e-2
"""A loop that ends on a value may be allowed this much for its tolerance, with a trace too."""


def settle(op: Op, attempt: Callable[[Op], tuple[Report, Specialized]]) -> Report:
    """Check `op` with `attempt`, which also says what the definition turned out to be."""
    report, found = attempt(op)
    differenced = None
    if found.problem == TOO_LONG:
        if _is_sharp(differenced := report, _SHARP_FOR_SOLVERS if found.loops else _SHARP):
            return report
        report, found = attempt(replace(op, _most_steps=math.inf))
    if op._most_steps == math.inf:
        return report
    if report.verdict is Verdict.INCONCLUSIVE and found.suits_differences:
        if differenced is None:
            differenced, _ = attempt(replace(op, _most_steps=0))
        return differenced if differenced.ok else report
    if report.verdict is Verdict.IMPRECISE and found.stops and found.is_wide:
        # A stop that changes the gradient by less than float32's rounding is taken as meant. A
        # softmax that detaches its maximum, and adds an epsilon to its sum, has one.
        stopped, _ = attempt(replace(op, _keeps_stops=True, _most_steps=math.inf))
        return stopped if stopped.ok else report
    return report


def _is_sharp(report: Report, power: float) -> bool:
    return report.ok and not report.unchecked and (report.power or 0.0) <= power
