"""Put into words what a failure needs, and what a search covered."""

from collections import Counter
from collections.abc import Callable, Container

from gradoracle._core.report import Verdict
from gradoracle._search.space import SEEDS, Recipe
from gradoracle._search.trials import Trial, Trials
from gradoracle._search.values import EXPONENTS, GRADED, REAL_KINDS

_BLOCKS = [2**k for k in range(1, 13)]


def needs(trials: Trials, recipe: Recipe) -> str:
    """Vary one size at a time around the smallest failure, and name the rule that fits them all."""
    found = [_size_rule(trials, recipe, axis) for axis in range(len(trials.space.names))]
    for position, (kind, level) in enumerate(trials.space.values_of(recipe)):
        scale = 2.0 ** (EXPONENTS[level] * (-1 if "small" in kind else 1))
        strength = f" (on the scale of {scale:.3g})" if kind in GRADED else ""
        found.append(f"{kind}{strength} in input {position}" if kind != REAL_KINDS[0] else "")
    if not any(found):
        return "the failure needs no special size, and no rare kind of values"
    return f"the failure needs {'; '.join(dict.fromkeys(filter(None, found)))}"


def _size_rule(trials: Trials, recipe: Recipe, axis: int) -> str:
    space, sizes = trials.space, trials.space.free(recipe)
    name, own = space.names[axis], sizes[axis]
    others = {other: size for other, size in zip(space.names, sizes) if other != name}
    nearby = {own - 1, own + 1, own + 2, 2 * own - 2, 2 * own - 1, 2 * own, 3 * own - 3, 3 * own}
    nearby |= {-(-own // block) * block for block in _BLOCKS if block <= 8 * own}
    nearby |= {own + block for block in _BLOCKS if own % (2 * block) == 0}
    seen = {own: True}
    for size in sorted({1, 4 * own + 33, *nearby, *others.values()}):
        varied = (*recipe[:axis], space.sizes.place(name, size), *recipe[axis + 1 :])
        # A size is safe only under several seeds, since a failure may need luck with the values.
        if any(trials((*varied[:-1], (varied[-1] + k) % SEEDS)).fails for k in range(3)):
            seen[space.free(varied)[axis]] = True
        elif trials(varied).outcome == Verdict.PASS:
            seen.setdefault(space.free(varied)[axis], False)
    if all(seen.values()):
        return ""
    edge = own - 1
    rules: dict[str, Callable[[int], bool]] = {f"{name} above {edge}": edge.__lt__}
    for other, size in others.items():
        rules[" equal to ".join(sorted([name, other]))] = size.__eq__
        rules[" unequal to ".join(sorted([name, other]))] = size.__ne__
    if own == 1 and len(space.sizes.allowed[name]) > 1 and not _moves_along(trials, recipe):
        rules = {f"{name} = 1": own.__eq__, **rules}
    for block in _BLOCKS:
        above = f"{name} above {edge} and" if edge else f"{name} that is"
        ragged = "odd" if block == 2 else f"not a multiple of {'it' if block == edge else block}"
        one_more = f"{name} above {edge} and 1 more than a multiple of {block}"
        rules[f"{name} that is a multiple of {block}"] = _leaving([0], block, above=0)
        rules[f"{above} {ragged}"] = _leaving(range(1, block), block, above=edge)
        rules[f"{above} a multiple of {block}"] = _leaving([0], block, above=edge)
        rules[one_more] = _leaving([1], block, above=edge)
    rules[f"{name} = {own}"] = own.__eq__
    for text, holds in rules.items():
        if all(holds(size) == failed for size, failed in seen.items()):
            return text
    bad, good = ([str(n) for n in sorted(seen) if seen[n] is failed] for failed in (True, False))
    return f"{name} such as {', '.join(bad[:4])} but not {', '.join(good[:4])}"


def _leaving(remainders: Container[int], block: int, *, above: int) -> Callable[[int], bool]:
    return lambda size: size > above and size % block in remainders


def _moves_along(trials: Trials, recipe: Recipe) -> bool:
    """Whether the failure stays when all the sizes of 1 grow together."""
    sizes = [3 if size == 1 else size for size in trials.space.free(recipe)]
    return trials((*trials.space.recipe(sizes)[: len(sizes)], *recipe[len(sizes) :])).fails


def coverage(trials: Trials) -> list[str]:
    """Count the outcomes, and list the sizes and values of the inputs that passed."""
    space, counts = trials.space, Counter(str(trial.outcome) for trial in trials.done.values())
    outcomes = ", ".join(f"{count} {outcome}" for outcome, count in counts.most_common())
    notes = [f"searched {len(trials.done)} inputs in {space.dtype.name}: {outcomes}"]
    if passed := [recipe for recipe, trial in trials.done.items() if trial.outcome == Verdict.PASS]:
        columns = zip(space.names, map(set, zip(*map(space.free, passed))))
        covered = [f"{len(c)} sizes of {name} from {min(c)} to {max(c)}" for name, c in columns]
        kinds = dict.fromkeys(kind for recipe in passed for kind, _ in space.values_of(recipe))
        notes.append(f"covered: {'; '.join([*covered, ', '.join(kinds)])}")
    return notes


def refusals(trials: Trials) -> list[str]:
    """Give one example for each way in which inputs were turned down."""
    space, notes = trials.space, []
    firsts = {t.outcome: (r, t) for r, t in reversed(trials.done.items()) if reason(t)}
    for outcome, (recipe, trial) in firsts.items():
        shapes = ", ".join(str(list(s)) for s in space.sizes.shapes(space.sizes.named(recipe)))
        notes.append(f"{outcome}, such as {shapes}: {reason(trial)}")
    return notes


def reason(trial: Trial) -> str:
    """The first line of what was raised or declined, if anything was."""
    if trial.error:
        return f"{type(trial.error).__name__}: {trial.error}".strip().splitlines()[0][:300]
    declined = trial.report.notes if trial.report is not None else ()
    return declined[0] if declined and trial.outcome == Verdict.UNSUPPORTED else ""
