"""The recipes that every search tries first. They cover by design what chance would often miss."""

import itertools
from collections.abc import Iterator

import numpy as np

from gradoracle._search.space import SEEDS, Recipe, Space
from gradoracle._search.values import EXPONENTS, GRADED

_SMALL = (3, 5, 2, 6, 7)
"""The sizes of the axes that are not under test. They differ, so that a mix-up of two shows."""
_LEVELS = (5, 7, 12, 2, 9)
"""Factors of 128 and 1024 come first: exp overflows there, and float16 still has digits left."""


def plan(space: Space, seed: int) -> Iterator[Recipe]:
    """Yield recipes without end. The families take turns, so a short search has some of each."""
    random = np.random.default_rng(seed)
    families = [_one_axis(space, random), _values(space, random), _several_axes(space, random)]
    turns = itertools.zip_longest(families[0], families[1], families[0], families[1], families[2])
    yield from (recipe for turn in turns for recipe in turn if recipe)


def _small(space: Space, last: int | None = None) -> list[int]:
    sizes = list(itertools.islice(itertools.cycle(_SMALL), len(space.names)))
    return [*sizes[:-1], last] if last and sizes else sizes


def _squeezed(space: Space, recipe: Recipe, keep: int = -1, share: float = 1) -> Recipe:
    """Halve the longest axis, other than `keep`, until the recipe is within the budget."""
    places = list(recipe)
    while not space.fits(tuple(places), share):
        sizes = space.free(tuple(places))
        movable = [k for k in range(len(sizes)) if k != keep and places[k]]
        if not movable:
            break
        places[max(movable, key=sizes.__getitem__)] //= 2
    return tuple(places)


def _one_axis(space: Space, random: np.random.Generator) -> Iterator[Recipe]:
    """Each axis at each landmark. First come 1, the largest size, and one above a power of two."""
    ladders = []
    for axis, name in enumerate(space.names):
        recipes = []
        for place in random.permutation(space.sizes.landmarks(name)).tolist():
            recipe = list(space.recipe(_small(space), int(random.integers(SEEDS))))
            recipe[axis] = place
            if space.fits(squeezed := _squeezed(space, tuple(recipe), axis)):
                recipes.append(squeezed)
        ends = sorted(recipe[axis] for recipe in recipes)
        sizes = {r: (r[axis] in (ends[0], *ends[-2:]), space.free(r)[axis]) for r in recipes}
        ladders.append(sorted(recipes, key=lambda r: (not sizes[r][0], _rank(sizes[r][1]))))
    yield from (recipe for rung in itertools.zip_longest(*ladders) for recipe in rung if recipe)


def _rank(size: int) -> int:
    return 0 if (size - 1).bit_count() == 1 else 1 if size.bit_count() == 1 else 2


def _values(space: Space, random: np.random.Generator) -> Iterator[Recipe]:
    """Each kind of values in each argument, and then in all that have it at once."""
    base, first = _squeezed(space, space.recipe(_small(space, 131))), len(space.names)
    groups = [[k] for k in range(len(space.kinds))]
    alike = [k for k, kinds in enumerate(space.kinds) if kinds == space.kinds[0]]
    if len(alike) > 1:
        groups.append(alike)
    for level in _LEVELS:
        for group in groups:
            for number, kind in list(enumerate(space.kinds[group[0]]))[1:]:
                if level == _LEVELS[0] or kind in GRADED:
                    recipe = [*base[:-1], int(random.integers(SEEDS))]
                    for k in group:
                        recipe[first + 2 * k : first + 2 * k + 2] = number, level
                    yield tuple(recipe)


def _several_axes(space: Space, random: np.random.Generator) -> Iterator[Recipe]:
    """Equal sizes, and then every size and every argument's values at random."""
    count = len(space.names)
    for size in (1, 4, 33, 257):
        yield _squeezed(space, space.recipe([size] * count))
    for turn in itertools.count():
        recipe = [int(random.choice(space.sizes.landmarks(name))) for name in space.names]
        for kinds in space.kinds:
            unusual = turn % 2 and random.random() < 0.6
            recipe += [int(random.integers(len(kinds))) if unusual else 0]
            recipe += [int(random.integers(len(EXPONENTS)))]
        share = 1 if turn % 4 == 0 else 1 / 16
        yield _squeezed(space, (*recipe, int(random.integers(SEEDS))), share=share)
