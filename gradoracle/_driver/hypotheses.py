"""What to assume about a kernel's arithmetic, in the order in which it is tried."""

from collections.abc import Iterator
from typing import NamedTuple

from gradoracle._candidate.results import Results
from gradoracle._core.answers import next_lower
from gradoracle._core.case import Case
from gradoracle._core.formats import finest
from gradoracle._core.precision import Precision, parse_precision
from gradoracle._core.report import Verdict

_LADDER = """
    matmul=float32 accumulate=float32 float32 matmul=tf32 matmul=bfloat16 accumulate=float16 tf32
    accumulate=bfloat16 float16 bfloat16 matmul=float8_e4m3fn matmul=float8_e5m2
"""
"""The declarations that a report may suggest, from the one that costs a check the least power."""
# One is tried only if the relative error is within this factor of one rounding (or the second,
# for a running sum), and below the third. They only save time.
_MOST_ROUNDINGS, _MOST_SUMMED_ROUNDINGS, _MAX_ROUNDING_ERROR = 256, 1024, 0.25


class Hypothesis(NamedTuple):
    """An arithmetic that a kernel may have."""

    precision: Precision
    thorough: bool = False
    """Whether it asks again, and with more runs, what was just answered provisionally."""
    verdict: Verdict = Verdict.PASS
    """What a result earns if this is the first hypothesis to explain it."""


def allowed(results: Results) -> tuple[Precision, list[str]]:
    """The declared precision with all that the framework's settings permit, and those settings."""
    precision = results.case.claimed
    reasons: list[str] = []
    if not precision.compute:
        for text, reason in reversed(results.narrowings()):
            if (wider := precision.over(parse_precision(text))) != precision:
                precision, reasons = wider, [reason, *reasons]
    return precision, list(dict.fromkeys(reasons))


def hypotheses(case: Case, precision: Precision) -> Iterator[Hypothesis]:
    """Yield a precision with few runs and with many, and then the next lower precision."""
    yield Hypothesis(precision)
    yield Hypothesis(precision, thorough=True)
    if lower := next_lower(case, precision):
        yield Hypothesis(lower, verdict=Verdict.IMPRECISE)


def narrower(case: Case, declared: Precision, error: float) -> Iterator[Precision]:
    """Yield the declarations narrower than the default that could explain a relative error."""
    own = finest(map(case.format_of, case.parts()))
    if own.computed is not own and not declared.compute:
        yield Precision(compute=own).over(declared)  # Every step may be rounded to float8 too.
    # With 16-bit arrays, the usual departure is to sum in their own dtype.
    ladder = dict.fromkeys([*([f"accumulate={own.name}"] if own.is_half else []), *_LADDER.split()])
    for rung in map(parse_precision, ladder if error <= _MAX_ROUNDING_ERROR else ()):
        (format,) = filter(None, rung)
        most = _MOST_SUMMED_ROUNDINGS if rung.accumulate else _MOST_ROUNDINGS
        sized = format.unit / _MOST_ROUNDINGS <= error <= format.unit * most
        coarser = format.unit > own.unit or (format is own and own.is_half and not rung.matmul)
        if sized and coarser and rung.over(declared) != declared:
            yield rung.over(declared)
