"""Try recipes, each once, and tell a failure from a refusal."""

import traceback
from collections.abc import Callable
from typing import Any, NamedTuple

from gradoracle._core.report import FAILURES, Report, Verdict
from gradoracle._search.space import Recipe, Space
from gradoracle.adapters._refusals import FORWARD, stage_of

REFUSED, UNDEFINED = "refused by the kernel", "beyond the definition or the dtype"
_REFUSALS = (ValueError, AssertionError, RuntimeError)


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
    """Calls `check` on the inputs of recipes. `check` returns None for an excused failure.

    `stop` is called before each, and raises if the search is to end.
    """

    def __init__(
        self, space: Space, check: Callable[[list[Any]], Report | None], stop: Callable[[], None]
    ) -> None:
        self.space, self._check, self._stop = space, check, stop
        self.done: dict[Recipe, Trial] = {}
        self._same: dict[Any, Trial] = {}

    def __call__(self, recipe: Recipe) -> Trial:
        if not self.space.fits(recipe):
            return Trial(UNDEFINED)
        if (key := self._key(recipe)) not in self._same:
            self.done[recipe] = self._same[key] = self._run(recipe)
        return self._same[key]

    def lasting_damage(self) -> Recipe | None:
        """Find a refusal after which nothing works, as after an illegal access on a GPU."""
        passed = [recipe for recipe, trial in self.done.items() if trial.outcome == Verdict.PASS]
        later = list(self.done)[list(self.done).index(passed[-1]) :] if passed else []
        suspect = next((recipe for recipe in later if self.done[recipe].outcome == REFUSED), None)
        if suspect is None or self._run(passed[-1]).error is None:
            return None
        crash = self.done[suspect]._replace(outcome=Verdict.ERROR)
        self.done[suspect] = self._same[self._key(suspect)] = crash
        return suspect

    def _key(self, recipe: Recipe) -> Any:
        return (*self.space.free(recipe), *self.space.values_of(recipe), recipe[-1])

    def _run(self, recipe: Recipe) -> Trial:
        self._stop()
        try:
            report = self._check(self.space.inputs(recipe))
        except Exception as error:
            outcome = _blame(error)
            traceback.clear_frames(error.__traceback__)  # They hold every array of the call.
            return Trial(outcome, error=error)
        return Trial(UNDEFINED) if report is None else Trial(report.verdict, report)


def _blame(error: Exception) -> str:
    """A kernel may refuse an input in its first forward pass. Any later exception is a crash."""
    if not (stage := stage_of(error)):
        return UNDEFINED
    return REFUSED if stage == FORWARD and isinstance(error, _REFUSALS) else Verdict.ERROR
