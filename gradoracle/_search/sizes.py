"""Read `shapes` and `sizes`, and list the sizes at which kernels tend to break."""

import ast
import bisect
import operator
from collections.abc import Mapping, Sequence
from typing import Any

LONGEST = 2**16
_PRIMES = (11, 13, 37, 97, 197, 499, 1009, 3001, 5003, 10007, 50021)
_ROUND = (6, 10, 12, 24, 48, 96, 100, 192, 384, 768, 1000, 1536, 3072, 5120, 12288)
_LANDMARKS = sorted(
    {2**k + step for k in range(1, 17) for step in (-1, 0, 1)} | {*_PRIMES, *_ROUND}
)
_OPERATORS = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.FloorDiv: operator.floordiv,
    ast.Pow: operator.pow,
}


def names_in(formula: str) -> list[str]:
    """The names in a size such as "2*d+1". Raises `ValueError` if the text is no such size."""
    try:
        nodes = list(ast.walk(ast.parse(formula, mode="eval").body))
    except SyntaxError:
        nodes = [ast.Pass()]
    for node in nodes:
        whole = isinstance(node, ast.Constant) and type(node.value) is int
        if not whole and not isinstance(node, (ast.Name, ast.Load, ast.BinOp, *_OPERATORS)):
            raise ValueError(
                f"{formula!r} is not a size; write a name, a number, or a formula without spaces "
                "such as 2*d or d//2+1"
            )
    return [node.id for node in nodes if isinstance(node, ast.Name)]


def evaluate(formula: str, sizes: Mapping[str, int]) -> int:
    """The value of a formula that `names_in` accepts."""

    def value(node: Any) -> int:
        if isinstance(node, ast.BinOp):
            return _OPERATORS[type(node.op)](value(node.left), value(node.right))
        return sizes[node.id] if isinstance(node, ast.Name) else node.value

    return value(ast.parse(formula, mode="eval").body)


class Sizes:
    """The shapes of the arguments, as formulas of named sizes, and the values of each name."""

    def __init__(self, shapes: Any, given: Any) -> None:
        shapes = [shapes] if isinstance(shapes, str) else shapes
        if not (isinstance(shapes, list | tuple) and {type(shape) for shape in shapes} == {str}):
            raise TypeError(
                f"shapes needs one string per argument, such as ['n d', 'd'], not {shapes!r}"
            )
        if not isinstance(given := given or {}, Mapping):
            raise TypeError(f"sizes must be a dict, such as {{'d': range(8, 513, 8)}}: {given!r}")
        self.axes = [shape.replace(",", " ").split() for shape in shapes]
        self.derived: dict[str, str] = {}
        self.allowed: dict[str, Sequence[int]] = {}
        """For each free name, its values in rising order."""
        for axis in (axis for shape in self.axes for axis in shape):
            self._declare(axis, given, ())
        if unused := [name for name in given if name not in {*self.allowed, *self.derived}]:
            raise ValueError(f"sizes names {unused[0]!r}, which no shape uses")

    def _declare(self, formula: str, given: Mapping[str, Any], within: tuple[str, ...]) -> None:
        for name in names_in(formula):
            entry = given.get(name, range(1, LONGEST + 1))
            if name in within:
                raise ValueError(f"the size {name!r} is derived from itself")
            if isinstance(entry, str):
                self._declare(entry, given, (*within, name))
                self.derived[name] = entry
            else:
                self.allowed[name] = _rising(name, entry)

    def named(self, places: Sequence[int]) -> dict[str, int]:
        """Every name's size, from each free name's position among its allowed values."""
        sizes = {name: values[k] for (name, values), k in zip(self.allowed.items(), places)}
        for name, formula in self.derived.items():
            sizes[name] = evaluate(formula, sizes)
        return sizes

    def shapes(self, sizes: Mapping[str, int]) -> list[tuple[int, ...]]:
        return [tuple(evaluate(axis, sizes) for axis in shape) for shape in self.axes]

    def place(self, name: str, size: int) -> int:
        """The position of the first allowed value from `size` up, or else of the last."""
        return min(bisect.bisect_left(self.allowed[name], size), len(self.allowed[name]) - 1)

    def landmarks(self, name: str) -> list[int]:
        """The positions of the ends, and of the allowed values near sizes that break kernels."""
        around = {self.place(name, size) for size in _LANDMARKS}
        if self.allowed[name][:2] != range(1, 3):
            around |= {max(place - 1, 0) for place in around}
        return sorted({0, *around, len(self.allowed[name]) - 1})


def _rising(name: str, entry: Any) -> Sequence[int]:
    listed = [entry] if hasattr(entry, "__index__") and not getattr(entry, "ndim", 0) else entry
    if isinstance(entry, tuple) and len(entry) == 2:
        raise TypeError(
            f"sizes[{name!r}] is {entry!r}, which could be two sizes or two limits; "
            "write a list or a range"
        )
    try:
        rising = isinstance(entry, range) and entry.step > 0
        values = entry if rising else sorted(set(map(operator.index, listed)))
    except TypeError:
        values = []
    if not values or values[0] < 0:
        raise ValueError(
            f"sizes[{name!r}] must be a size, a range or list of sizes, or a formula such as "
            f"'2*d', not {entry!r}"
        )
    return values
