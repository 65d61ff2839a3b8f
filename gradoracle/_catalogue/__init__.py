"""The built-in operators, written in jax.numpy. The way in is `resolve`, or `catalogue` for all.

Every `Op` at the top level of a module in this package belongs to the catalogue.
"""

import difflib
import pkgutil
from functools import cache
from importlib import import_module
from typing import Any

from gradoracle._core.op import Op


@cache
def catalogue() -> dict[str, Op]:
    """The operators by name, in the order of their modules."""
    modules = [import_module(f"{__name__}.{m.name}") for m in pkgutil.iter_modules(__path__)]
    found = [op for module in modules for op in vars(module).values() if isinstance(op, Op)]
    return {op.name: op for op in found}


@cache
def _spellings() -> dict[str, Op]:
    return {name.lower(): op for op in catalogue().values() for name in (*op.aliases, op.name)}


def lookup(name: str) -> Op:
    """The operator with this name or alias, in any letter case."""
    key = name.strip().lower()
    if key in _spellings():
        return _spellings()[key]
    nearest = difflib.get_close_matches(key, _spellings(), 3, 0.5)
    hint = f"did you mean {', '.join(map(repr, nearest))}? " if nearest else ""
    raise ValueError(f"unknown operator {name!r}; {hint}`gradoracle ops` lists them all")


def is_listed(op: Op) -> bool:
    """Whether this is the catalogue's own operator, with any formulas, and not a user's."""
    return op.name in catalogue() and catalogue()[op.name].function is op.function


def resolve(op: Any) -> Op:
    """The operator that a name, an `Op` or a bare function stands for."""
    if isinstance(op, Op):
        return op
    if isinstance(op, str):
        return lookup(op)
    if callable(op):
        return Op(str(getattr(op, "__name__", type(op).__name__)), op, _pure=False)
    raise TypeError(f"op must be a catalogue name, an Op or a jax.numpy function, not {op!r}")
