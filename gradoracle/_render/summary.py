"""Summarise results for the terminal and the web page, which show them as a grid of cells."""

from collections.abc import Callable, Hashable, Iterable
from typing import NamedTuple, TypeVar

from gradoracle._core.formats import COMPLEX_DTYPES, REAL_DTYPES
from gradoracle._sweep.results import Sweep, TaskResult

Key = TypeVar("Key", bound=Hashable)

PROMINENCE = ("error", "wrong", "imprecise", "known", "pass", "inconclusive", "unsupported")
"""A cell shows the first of these that any of its cases has."""


class Cell(NamedTuple):
    """The cases of one operator, dtype, order and mode."""

    outcome: str
    share: int
    """How many of the cases have that outcome."""
    cases: int

    @property
    def partial(self) -> bool:
        """Whether it is a pass, though some cases were inconclusive or unsupported."""
        return self.outcome == "pass" and self.share < self.cases


def grouped(
    results: Iterable[TaskResult], key: Callable[[TaskResult], Key]
) -> dict[Key, list[TaskResult]]:
    """Results by key, in the order in which they came."""
    groups: dict[Key, list[TaskResult]] = {}
    for result in results:
        groups.setdefault(key(result), []).append(result)
    return groups


def cell(results: list[TaskResult]) -> Cell:
    """Summarise the cases of one cell by their most prominent outcome."""
    outcomes = [result.outcome for result in results]
    shown = min(outcomes, key=PROMINENCE.index)
    return Cell(shown, outcomes.count(shown), len(outcomes))


def dtypes(sweep: Sweep) -> list[str]:
    """The dtypes of a sweep, narrowest first."""
    present = dict.fromkeys(result.dtype for result in sweep.results)
    usual = [dtype for dtype in REAL_DTYPES + COMPLEX_DTYPES if dtype in present]
    return usual + [dtype for dtype in present if dtype not in usual]


def clearest(failures: list[TaskResult]) -> TaskResult:
    """The failure to show for a group: the worst, and of those one with code that reproduces it."""
    return min(failures[::-1], key=lambda r: (PROMINENCE.index(r.outcome), not r.reproducer))


def count(number: int, noun: str) -> str:
    """A number with its noun, as in "1 case" or "2,000 cases"."""
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def headline(sweep: Sweep) -> str:
    """The size of a sweep, as in "12 cases of 3 operators"."""
    operators = count(len({result.op for result in sweep.results}), "operator")
    return f"{count(len(sweep.results), 'case')} of {operators}"


def warnings(sweep: Sweep) -> list[str]:
    """What a reader must know besides the verdicts."""
    lines = [f"Known failure that no longer fails: {entry}" for entry in sweep.stale]
    if sweep.stopped:
        lines.append(f"The sweep is incomplete: {sweep.stopped}.")
    elif sweep.checked_nothing:
        lines.append("No case was checked.")
    return lines
