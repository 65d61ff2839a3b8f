"""All the inputs that one search may try, and the array that each recipe stands for."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from gradoracle._catalogue import is_listed
from gradoracle._core.domains import Booleans, Integers, Reals, as_domains
from gradoracle._core.op import Op
from gradoracle._search import values
from gradoracle._search.sizes import Sizes, evaluate, names_in
from gradoracle._search.values import Span

Recipe = tuple[int, ...]
"""Each free size's position, then each argument's kind of values and level, and last a seed."""
Argument = Span | Integers | Booleans | str
SEEDS = 2**10


def read_domain(op: Op, given: Any, sizes: Sizes) -> list[Argument]:
    """Describe each argument's values: as `given` says, or else as the operator's domain does."""
    count = len(sizes.axes)
    if isinstance(given, list):
        given = dict(enumerate(given))
    elif not isinstance(given, Mapping):
        given = dict.fromkeys(range(count), given)
    if extra := [key for key in given if key not in range(count)]:
        raise ValueError(f"domain names argument {extra[0]!r}, but shapes has only {count}")
    found: list[Argument] = []
    for position in range(count):
        entry, own = given.get(position), op.domain or (Reals(),)
        domain = own[min(position, len(own) - 1)]
        if isinstance(entry, str):
            if unknown := set(names_in(entry)) - {*sizes.allowed, *sizes.derived}:
                raise ValueError(f"domain names the size {min(unknown)!r}, which no shape uses")
            found.append(entry)
        elif entry is None:
            found.append(_span(domain, op) if isinstance(domain, Reals) else domain)
        else:
            domain = as_domains([entry], 1)[0]
            if isinstance(domain, Integers) and domain.low >= domain.high:
                raise ValueError(f"domain {entry!r} is empty")
            found.append(Span(domain, *entry) if isinstance(domain, Reals) else domain)
    return found


def _span(domain: Reals, op: Op) -> Span:
    """A search may go beyond a catalogue operator's domain, but never beyond a user's."""
    listed = is_listed(op)
    if domain == Reals() or (listed and (domain.signed or domain.low <= -1 <= 1 <= domain.high)):
        return Span(domain)
    unbounded = listed and domain.low >= 0 and domain.high > 1
    return Span(domain, domain.low, np.inf if unbounded else domain.high)


class Space:
    """Turns recipes into inputs of one dtype, and knows which of them are within the budget."""

    def __init__(
        self,
        sizes: Sizes,
        arguments: list[Argument],
        dtype: np.dtype,
        params: Mapping[str, Any],
        prepare: Callable[..., Sequence[Any]] | None,
        max_elements: int,
    ) -> None:
        self.sizes, self.arguments, self.dtype, self.params = sizes, arguments, dtype, params
        self.prepare, self.max_elements = prepare, max_elements
        self.names = list(sizes.allowed)
        self.kinds = [self._kinds(argument) for argument in arguments]
        self.limits = [len(sizes.allowed[name]) for name in self.names]
        """How many values each entry of a recipe can take."""
        self.limits += [n for kinds in self.kinds for n in (len(kinds), len(values.EXPONENTS))]
        self.limits += [SEEDS]
        self._growth: list[tuple[float, tuple[float, ...]]] = []

    def _kinds(self, argument: Argument) -> tuple[str, ...]:
        if isinstance(argument, Span):
            masks = argument.maskable and argument.low == -np.inf
            return tuple(kind for kind in values.REAL_KINDS if masks or "masked" not in kind)
        if isinstance(argument, Booleans):
            return values.MASK_KINDS
        return values.WHOLE_KINDS[: None if "ignore_index" in self.params else -1]

    def recipe(self, sizes: Sequence[int], seed: int = 0) -> Recipe:
        """Ordinary values, at the allowed sizes nearest to these."""
        places = map(self.sizes.place, self.names, sizes)
        return (*places, *[0] * (2 * len(self.arguments)), seed)

    def free(self, recipe: Recipe) -> list[int]:
        """The free sizes of a recipe."""
        return [self.sizes.allowed[name][k] for name, k in zip(self.names, recipe)]

    def values_of(self, recipe: Recipe) -> list[tuple[str, int]]:
        """Each argument's kind of values, and its level if the kind has one."""
        pairs = recipe[len(self.names) :]
        kinds = [kinds[k] for kinds, k in zip(self.kinds, pairs[::2])]
        return [(kind, k if kind in values.GRADED else 0) for kind, k in zip(kinds, pairs[1::2])]

    def measure_growth(self, arrays_in: Callable[[list[Any]], list[int]]) -> None:
        """Learn how the definition's own arrays grow, as attention's do with the length squared.

        `arrays_in` lists their sizes for some inputs. Each is fitted as a product of powers.
        """
        base = self.recipe([4] * len(self.names))
        counts, sizes, powers = arrays_in(self.inputs(base)), self.free(base), []
        for axis, size in enumerate(sizes):
            other = self.recipe([*sizes[:axis], 2 * size, *sizes[axis + 1 :]])
            grown = arrays_in(self.inputs(other))
            if len(grown) != len(counts):
                grown = [count * max(grown) // max(counts) for count in counts]
            step = math.log(self.free(other)[axis] / size) or 1
            powers.append([math.log(b / a) / step for a, b in zip(counts, grown)])
        for count, own in set(zip(counts, zip(*powers))):
            self._growth.append((count / math.prod(map(pow, sizes, own)), own))

    def fits(self, recipe: Recipe, share: float = 1) -> bool:
        """Whether a recipe's shapes exist, and no array exceeds this share of the budget."""
        try:
            shapes, free = self.sizes.shapes(self.sizes.named(recipe)), self.free(recipe)
        except ZeroDivisionError:
            return False
        if min((size for shape in shapes for size in shape), default=1) < (0 if 0 in free else 1):
            return False
        inner = [factor * math.prod(map(pow, free, powers)) for factor, powers in self._growth]
        return round(max([*map(math.prod, shapes), *inner])) <= share * self.max_elements

    def inputs(self, recipe: Recipe) -> list[Any]:
        sizes = self.sizes.named(recipe)
        shapes, arrays = self.sizes.shapes(sizes), []
        for position, (kind, level) in enumerate(self.values_of(recipe)):
            argument, shape = self.arguments[position], shapes[position]
            seed = [position, recipe[-1]]
            if isinstance(argument, Span):
                arrays.append(values.reals(argument, kind, level, shape, self.dtype, seed))
            elif isinstance(argument, Booleans):
                arrays.append(values.mask(kind, shape, seed))
            else:
                if isinstance(argument, str):
                    argument = Integers(0, evaluate(argument, sizes))
                whole = argument.whole(shapes, self.params)
                ignored = self.params.get("ignore_index")
                arrays.append(values.integers(whole.low, whole.high, kind, ignored, shape, seed))
        return list(self.prepare(*arrays)) if self.prepare else arrays
