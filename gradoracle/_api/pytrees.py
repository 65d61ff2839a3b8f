"""Take the arrays out of a call's arguments, and put others back in their places."""

import copy
import dataclasses
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from gradoracle._candidate.frameworks import owner

Build = Callable[[Iterator[Any]], Any]
"""Makes an argument again, taking its arrays from an iterator."""


def is_array(item: Any) -> bool:
    """Whether an item is an array of numbers. A dtype and a random key of JAX's are not."""
    if isinstance(item, type | np.generic) or not (isinstance(item, np.ndarray) or owner(item)):
        return False
    return hasattr(item, "shape") and not str(getattr(item, "dtype", "key")).startswith("key")


def _children(item: Any) -> tuple[dict[str, Any], Callable[[list[Any]], Any]] | None:
    """A container's items by their paths, and the function that makes one like it of others."""
    if isinstance(item, tuple) and (fields := getattr(item, "_fields", None)):
        return {f".{k}": x for k, x in zip(fields, item)}, lambda xs: type(item)(*xs)
    if type(item) in (list, tuple):
        return {f"[{k}]": x for k, x in enumerate(item)}, type(item)
    if jax := sys.modules.get("jax"):
        found, tree = jax.tree_util.tree_flatten_with_path(item, lambda x: x is not item)
        if type(item) is not dict and not jax.tree_util.treedef_is_leaf(tree):
            return {jax.tree_util.keystr(path): x for path, x in found}, tree.unflatten
    if isinstance(item, Mapping):
        kind: Any = type(item)
        return {f"[{k!r}]": x for k, x in item.items()}, lambda xs: kind(dict(zip(item, xs)))
    if dataclasses.is_dataclass(item) and not isinstance(item, type):
        names = [field.name for field in dataclasses.fields(item)]

        def replaced(values: list[Any]) -> Any:
            twin = copy.copy(item)
            for name, value in zip(names, values):
                object.__setattr__(twin, name, value)
            return twin

        return {f".{name}": getattr(item, name) for name in names}, replaced
    return None


def stands_for_array(item: Any) -> bool:
    """Whether `compare` reads an argument as one array, as it does numbers and lists of them."""
    if isinstance(item, list | tuple):
        if hasattr(item, "_fields") and any(map(is_array, item)):
            return False
        try:
            return np.asarray(item).dtype.kind not in "OSU"
        except (ValueError, TypeError, RuntimeError):
            return _holds_numbers(item)
    if item is None or isinstance(item, str | type | np.dtype) or callable(item):
        return False
    return is_array(item) or not (owner(item) or _children(item))


def _holds_numbers(item: Any) -> bool:
    """Whether nested lists hold only numbers. Ragged ones are a mistake, and not a tree."""
    if isinstance(item, list | tuple):
        return all(map(_holds_numbers, item))
    return isinstance(item, int | float | complex)


class Arguments:
    """A call's arguments as a flat list of arrays. Everything else is passed on as it is.

    Args:
        args: The positional arguments.
        kwargs: The keyword arguments, whose arrays count as inputs too.
        leaf: Says what an array is.
        whole: Says which positional arguments are one array each, whatever their type.
    """

    def __init__(
        self,
        args: Sequence[Any],
        kwargs: Mapping[str, Any] | None = None,
        leaf: Callable[[Any], bool] = is_array,
        whole: Callable[[Any], bool] | None = None,
    ) -> None:
        self._leaf, wholes = leaf, list(map(whole or leaf, args))
        self.arrays: list[Any] = []
        self.names: list[str] = []
        """The path of each array, such as "input 0['w']"."""
        self.places: list[int | str] = []
        """The position or keyword of the argument that holds each array."""
        self.varied: list[int] | None = None
        """The arrays to differentiate, if not every floating one."""
        self.is_flat = not kwargs and all(wholes)
        self._args = [self._take(x, k, f"input {k}", wholes[k]) for k, x in enumerate(args)]
        self._kwargs = {k: self._take(x, k, k) for k, x in (kwargs or {}).items()}

    def _take(self, item: Any, place: int | str, path: str, whole: bool = False) -> Build:
        if whole or self._leaf(item):
            self.arrays.append(item)
            self.names.append(path)
            self.places.append(place)
            return next
        count, (children, make) = len(self.arrays), _children(item) or ({}, list)
        parts = [self._take(x, place, path + key) for key, x in children.items()]
        if len(self.arrays) == count:
            return lambda _: item
        return lambda arrays: make([part(arrays) for part in parts])

    def call(self, function: Callable[..., Any], arrays: Sequence[Any], params: Any) -> Any:
        """Call a function with these arguments, but with other arrays in them."""
        rest = iter(arrays)
        args = [build(rest) for build in self._args]
        return function(*args, **{k: build(rest) for k, build in self._kwargs.items()}, **params)
