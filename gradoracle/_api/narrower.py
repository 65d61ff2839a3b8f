"""After a failure, ask whether the kernel only computes in a narrower format than was assumed.

If its framework's settings ask for that, they are followed. Otherwise the failure stands, and the
report names the `precision` that would pass. Settings merely permit narrow arithmetic, so they are
consulted last: a kernel that does not use the permission is checked as tightly as any other.
"""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import lru_cache, partial

import numpy as np

from gradoracle._candidate.runs import Runs
from gradoracle._core.answers import Answers, Model, Oracle
from gradoracle._core.case import Case
from gradoracle._core.formats import finest, widen
from gradoracle._core.precision import Precision, parse_precision
from gradoracle._core.report import Cause, Report
from gradoracle._judge import limits
from gradoracle._judge.measure import Measurement

Check = Callable[[Case, Oracle], tuple[Report, Runs]]

PASSES = "it passes with precision="
"""The start of the note on a failure that narrower arithmetic explains."""
_LADDER = """
    matmul=float32 accumulate=float32 float32 matmul=tf32 matmul=bfloat16 accumulate=float16 tf32
    accumulate=bfloat16 float16 bfloat16 matmul=float8_e4m3fn matmul=float8_e5m2
"""
"""The declarations that are tried, from the one that costs a check the least power."""
_LIKE_ROUNDING = {Cause.PRECISION, Cause.FORWARD, Cause.INPUT_RANGE, Cause.UNKNOWN}


def checked(
    case: Case,
    oracle: Oracle,
    check: Check,
    narrowings: Callable[[], list[tuple[str, str]]] | None = None,
) -> Report:
    """Call `check`, and after a failure call it again in narrower arithmetic.

    `narrowings` stands in for the adapter's, for recorded results.
    """
    report, runs = check(case, oracle)
    if not report.findings:
        return report
    declared, notes = case.claimed, []
    candidate = runs.candidate
    narrowings = narrowings or partial(candidate.adapter.narrowings, candidate.job)
    for text, reason in [] if declared.compute else narrowings():
        asked = declared.over(parse_precision(text))
        if not oracle.under:
            notes = [f"{reason}, but these bounds were made without precision={asked.argument!r}"]
        elif asked != declared and (other := oracle.under(asked)):
            case, oracle = replace(case, precision=asked.name), other
            report, runs = check(case, oracle)
            notes = [f"{reason}, so it was judged with precision={asked.argument!r}"]
            if not report.findings:
                break
    causes = {found.cause for found in report.findings}
    noisy = causes & _LIKE_ROUNDING and not causes & {Cause.SCALE, Cause.SIGN}
    if noisy and (passing := _mildest(runs, oracle, check)):
        notes.append(
            f"{PASSES}{passing.argument!r}; declare that only if the kernel is meant to compute so"
        )
    return report._with_notes(*notes)


def _mildest(runs: Runs, oracle: Oracle, check: Check) -> Precision | None:
    """Find the first declaration under which the whole check passes."""
    if not oracle.under or not (usual := oracle.ask(Model.USUAL, False)):
        return None
    for precision in _plausible(runs.case, _relative_error(runs, usual)):
        if not (other := oracle.under(precision)):
            continue
        other = other._replace(ask=lru_cache(maxsize=1)(other.ask))
        if not _main_passes(runs, other.ask(Model.USUAL, False) or usual):
            continue
        if check(replace(runs.case, precision=precision.name), other)[0].ok:
            return precision
    return None


def _plausible(case: Case, error: float) -> Iterator[Precision]:
    """List the declarations that are narrower than the default, and could explain the error."""
    own, declared = finest(map(case.format_of, case.parts())), case.claimed
    if own.computed is not own and not declared.compute:
        yield Precision(compute=own).over(declared)  # Every step may be rounded to float8 too.
    # With 16-bit arrays, the usual departure is to sum in their own dtype.
    ladder = dict.fromkeys([f"accumulate={own.name}"] * own.is_half + _LADDER.split())
    for rung in map(parse_precision, ladder if error <= limits.MAX_ROUNDING_ERROR else ()):
        (format,) = filter(None, rung)
        most = limits.MOST_SUMMED_ROUNDINGS if rung.accumulate else limits.MOST_ROUNDINGS
        sized = format.unit / limits.MOST_ROUNDINGS <= error <= format.unit * most
        narrower = format.unit > own.unit or (format is own and own.is_half and not rung.matmul)
        if sized and narrower and rung.over(declared) != declared:
            yield rung.over(declared)


@np.errstate(all="ignore")
def _relative_error(runs: Runs, answers: Answers) -> float:
    """The largest error of any array in the plain call, relative to the reference in the norm."""
    errors = [0.0]
    for part, got in runs.main.items():
        value = answers.main.targets[part].value
        if got is None or got.shape != value.shape:
            return np.inf
        known = np.isfinite(value)
        if size := np.linalg.norm(value[known]):
            errors.append(float(np.linalg.norm((widen(got) - value)[known]) / size))
    return float(np.max(errors))


@np.errstate(all="ignore")
def _main_passes(runs: Runs, answers: Answers) -> bool:
    """Judge the results in hand, which spares running the kernel under a hopeless declaration."""
    return all(
        Measurement(answers.main.targets[part], got, runs.case.format_of(part).largest).passes
        for part, got in runs.main.items()
        if got is not None
    )
