"""Try recipes, each once, and tell a failure from a refusal."""

import dis
import traceback
from collections.abc import Callable
from typing import Any, NamedTuple

from gradoracle._core.report import Report, Verdict
from gradoracle._search.space import Recipe, Space

FAILURES = (Verdict.IMPRECISE, Verdict.WRONG, Verdict.ERROR)
REFUSED, UNDEFINED = "refused by the kernel", "beyond the definition or the dtype"
_REFUSALS = (ValueError, AssertionError, RuntimeError)
_CANDIDATE = ("gradoracle._candidate", "gradoracle._remote")
_BACKWARD = ("backward", "bwd")


class Trial(NamedTuple):
    """What became of one input. `outcome` is a verdict, `REFUSED` or `UNDEFINED`."""

    outcome: str
    report: Report | None = None
    error: Exception | None = None

    @property
    def fails(self) -> bool:
        return self.outcome in FAILURES

    @property
    def margin(self) -> float:
        """The largest error / σ of an input that passed."""
        checks = self.report.checks if self.report and self.report.ok else ()
        return min(max((check._peak for check in checks), default=0.0), 1e3)


class Trials:
    """Calls `check` on the inputs of recipes. `check` returns None for an excused failure."""

    def __init__(self, space: Space, check: Callable[[list[Any]], Report | None]) -> None:
        self.space, self._check = space, check
        self.done: dict[Recipe, Trial] = {}
        self._same: dict[Any, Trial] = {}

    def __call__(self, recipe: Recipe) -> Trial:
        if not self.space.fits(recipe):
            return Trial(UNDEFINED)
        key = (*self.space.free(recipe), *self.space.values_of(recipe), recipe[-1])
        if key not in self._same:
            self.done[recipe] = self._same[key] = self._run(recipe)
        return self._same[key]

    def _run(self, recipe: Recipe) -> Trial:
        try:
            report = self._check(self.space.inputs(recipe))
        except Exception as error:
            outcome = _blame(error)
            traceback.clear_frames(error.__traceback__)  # They hold every array of the call.
            return Trial(outcome, error=error)
        return Trial(UNDEFINED) if report is None else Trial(report.verdict, report)


def _blame(error: Exception) -> str:
    """A kernel refuses by `raise` or `assert`, or by an operator's check in its forward pass."""
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    homes = [frame.f_globals.get("__name__", "") for frame in frames]
    if not any(home.startswith(_CANDIDATE) for home in homes) or homes[-1].startswith(
        "gradoracle._oracle"
    ):
        return UNDEFINED
    last = error.__traceback__
    while last and last.tb_next:
        last = last.tb_next
    assert last
    meant = dis.opname[last.tb_frame.f_code.co_code[last.tb_lasti]] == "RAISE_VARARGS"
    backward = any(word in frame.f_code.co_name for frame in frames for word in _BACKWARD)
    return REFUSED if isinstance(error, _REFUSALS) and (meant or not backward) else Verdict.ERROR
