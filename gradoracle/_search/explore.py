"""The stages of a search: follow the plan, steer toward large errors, and shrink a failure."""

import itertools
from collections.abc import Callable, Sequence
from random import Random

import hypothesis
from hypothesis import Phase, strategies
from hypothesis.errors import NoSuchExample, Unsatisfiable

from gradoracle._search.plan import plan
from gradoracle._search.space import Recipe, Space
from gradoracle._search.trials import REFUSED, UNDEFINED, Trials

_STEERED = 0.15
"""The share of the inputs that is steered."""
_ATTEMPTS = 4
"""Refused inputs are replaced, up to this many times the number asked for."""
_SHRINKS = 250
"""The most inputs that shrinking may try."""


def find_failure(trials: Trials, examples: int, seed: int) -> Recipe | None:
    """Return the first recipe that fails, out of about `examples`."""
    steered = int(_STEERED * examples)
    for recipe in itertools.islice(plan(trials.space, seed), _ATTEMPTS * examples):
        if trials(recipe).fails:
            return recipe
        judged = sum(t.outcome not in (REFUSED, UNDEFINED) for t in trials.done.values())
        if judged >= examples - steered:
            break
    return _steer(trials, steered, seed) if steered and trials.done else None


def _steer(trials: Trials, count: int, seed: int) -> Recipe | None:
    """Let Hypothesis climb from the input with the largest error / σ so far."""
    best, limit = max(trials.done, key=lambda r: trials.done[r].margin), len(trials.done) + count

    def moved(steps: Sequence[int]) -> Recipe:
        ladders = _ladders(trials.space, best)
        places = [ladder.index(own) + step for ladder, own, step in zip(ladders, best, steps)]
        return tuple(each[min(max(k, 0), len(each) - 1)] for each, k in zip(ladders, places))

    def fails(recipe: Recipe) -> bool:
        if len(trials.done) >= limit:
            return recipe in trials.done and trials.done[recipe].fails
        hypothesis.target(trials(recipe).margin)
        return trials(recipe).fails

    step = strategies.just(0) | strategies.integers(-3, 3)
    steps = strategies.tuples(*[step] * len(best))
    return _find(steps.map(moved), fails, seed, 2 * count, Phase.target)


def shrink(trials: Trials, recipe: Recipe) -> Recipe:
    """Let Hypothesis lower a failing recipe: first through the landmark sizes, then through all."""
    limit, outcome = len(trials.done) + _SHRINKS, trials(recipe).outcome

    def fails(other: Recipe) -> bool:
        # A crash and a wrong gradient are different faults, so one never shrinks into the other.
        if len(trials.done) >= limit and other not in trials.done:
            return False
        return trials(other).fails and (trials(other).outcome == "error") == (outcome == "error")

    for coarse in (True, False):
        ladders = _ladders(trials.space, recipe) if coarse else map(range, trials.space.limits)
        below = [_up_to(ladder[: ladder.index(own) + 1]) for ladder, own in zip(ladders, recipe)]
        recipe = _find(strategies.tuples(*below), fails, 0, 1000, Phase.shrink) or recipe
    return recipe


def _up_to(ladder: Sequence[int]) -> strategies.SearchStrategy[int]:
    """Nearly always the top, so that the known failure comes up at once. It shrinks downward."""
    top = len(ladder) - 1
    return strategies.integers(0, 2**20 if top else 0).map(lambda k: ladder[min(k, top)])


def _ladders(space: Space, recipe: Recipe) -> list[Sequence[int]]:
    """For each entry of a recipe, the values worth trying, which include its own."""
    sizes = [sorted({*space.sizes.landmarks(name), k}) for name, k in zip(space.names, recipe)]
    return [*sizes, *map(range, space.limits[len(sizes) :])]


def _find(
    recipes: strategies.SearchStrategy[Recipe],
    fails: Callable[[Recipe], bool],
    seed: int,
    count: int,
    phase: Phase,
) -> Recipe | None:
    settings = hypothesis.settings(
        max_examples=count,
        phases=(Phase.generate, phase),
        database=None,
        deadline=None,
        derandomize=False,
        verbosity=hypothesis.Verbosity.quiet,
        suppress_health_check=list(hypothesis.HealthCheck),
    )
    try:
        return hypothesis.find(recipes, fails, settings=settings, random=Random(seed))
    except (NoSuchExample, Unsatisfiable):
        return None
