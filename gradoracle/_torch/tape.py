"""A recorded PyTorch function, and its replay in jax.numpy."""

import hashlib
import math
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import torch

from gradoracle._core.op import Untraceable
from gradoracle._core.report import first_line
from gradoracle._torch import layouts
from gradoracle._torch.storages import axis_order


class Obstacle(NamedTuple):
    """Why a tensor cannot be computed from the inputs. It matters only if an output needs it."""

    text: str
    opaque: bool
    """Whether it came from outside PyTorch, so that not even `detach` makes it a constant."""


@dataclass(eq=False, repr=False)
class Value:
    """The contents of a tensor at one moment."""

    slot: int
    active: bool = False
    """Whether a gradient flows from it to an input."""
    derived: bool = False
    """Whether it depends on an input at all."""
    narrowed: bool = False
    """Whether it has been through a cast to a narrower dtype."""
    problem: Obstacle | None = None

    def __repr__(self) -> str:
        return f"%{self.slot}"


class Constant:
    """A tensor's elements, which a lowering receives as a NumPy array.

    They leave their device only if a tape needs them, and are widened only if it is replayed.
    Without `copy`, the tensor must cover its storage, and nothing may write to it.
    """

    def __init__(self, tensor: Any, *, copy: bool = True) -> None:
        dense = tensor.detach().to_dense()
        self._tensor, self.floating = dense.clone() if copy else dense, is_floating(tensor)

    @cached_property
    def array(self) -> np.ndarray:
        wide = torch.complex128 if self._tensor.is_complex() else torch.float64
        on_host = self._tensor.cpu()
        array = (on_host.to(wide) if self.floating else on_host).numpy(force=True)
        array.flags.writeable = False  # So that every program can share it.
        return array

    @cached_property
    def _text(self) -> str:
        x = self._tensor = self._tensor.cpu()  # A tape outlives its check, so free the device.
        digest = hashlib.sha256(x.as_strided([x.numel()], [1]).view(torch.uint8).numpy())
        return f"{x.dtype}{list(x.shape)}{axis_order(x)}:{digest.hexdigest()}"

    def __repr__(self) -> str:
        return self._text


class Type(NamedTuple):
    """A tensor's shape, and its dtype in the replay, where every float has 64 bits."""

    shape: tuple[int, ...]
    dtype: np.dtype

    def __repr__(self) -> str:
        return f"{self.dtype.str}{self.shape}"  # A tape's key has many, and a dtype's repr is slow.

    @classmethod
    def of(cls, tensor: Any) -> "Type":
        name = "float64" if tensor.is_floating_point() else dtype_name(tensor.dtype)
        return cls(tuple(tensor.shape), np.dtype("complex128" if tensor.is_complex() else name))


class TapeNode(NamedTuple):
    """One step: a jax.numpy function of values, constants and plain arguments."""

    functions: tuple[Callable[..., Any], ...]
    """The lowering, and then any other formulas for it."""
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    outputs: tuple[Value, ...]
    types: tuple[Type, ...]
    narrow: str | None = None
    """The dtype that the first output is cast to, if that narrows it."""
    origin: str = ""
    """The operator and the user's line, for messages."""

    def operands(self) -> Iterator[Any]:
        return leaves([self.args, list(self.kwargs.values())])


def is_floating(tensor: Any) -> bool:
    return bool(tensor.is_floating_point() or tensor.is_complex())


def dtype_name(dtype: Any) -> str:
    return str(dtype).removeprefix("torch.")


_NO_LISTS = {Value, torch.Tensor, bool, int, float}
"""The usual items, which are quickest to test for first."""


def _is_list(item: Any) -> bool:
    return isinstance(item, (list, tuple)) and not isinstance(item, (layouts.Layout, Type))


def leaves(nested: Any) -> Iterator[Any]:
    """The items of an ATen argument or result, however they are nested in lists."""
    for item in nested if _is_list(nested) else (nested,):
        if type(item) in _NO_LISTS or not _is_list(item):
            yield item
        else:
            yield from leaves(item)


def tensors_in(nested: Any) -> list[Any]:
    return [x for x in leaves(nested) if isinstance(x, torch.Tensor)]


def map_leaves(change: Callable[[Any], Any], nested: Any) -> Any:
    """An ATen argument with each item changed, and tuples for lists."""
    if isinstance(nested, dict):
        return {key: map_leaves(change, item) for key, item in nested.items()}
    return tuple(map_leaves(change, x) for x in nested) if _is_list(nested) else change(nested)


class Tape:
    """The steps that the outputs need. Equal tapes replay alike, so they can share one trace."""

    def __init__(self, nodes: Sequence[TapeNode], outputs: Sequence[Value]) -> None:
        needed, kept = set(outputs), []
        for node in reversed(nodes):
            if needed.intersection(node.outputs):
                needed.update(x for x in node.operands() if isinstance(x, Value))
                kept.append(node)
        self.nodes, self.outputs = kept[::-1], tuple(outputs)
        self._key = (repr(self.outputs), *((n.functions, repr(n[1:-1])) for n in self.nodes))

    def __hash__(self) -> int:
        return hash(self._key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Tape) and self._key == other._key

    @property
    def formulas(self) -> int:
        """How many ways there are to replay the tape."""
        return max((len(node.functions) for node in self.nodes), default=1)

    def has_steps_of(self, other: "Tape") -> bool:
        """Whether two tapes differ at most in their arguments."""
        return [n.functions for n in self.nodes] == [n.functions for n in other.nodes]

    @cached_property
    def numbers(self) -> list[str]:
        """The floating-point scalars and constants on the tape."""
        return [
            repr(x)
            for node in self.nodes
            if not node.outputs[0].derived or node.functions[0] is not jnp.asarray
            for x in leaves([node.args, [v for k, v in node.kwargs.items() if k != "recorded"]])
            if isinstance(x, float | complex) or (isinstance(x, Constant) and x.floating)
        ]

    def replay(self, formula: int, /, *inputs: Any, **_params: Any) -> list[Any]:
        """The outputs, floating ones first. Parameters were applied while the tape was recorded."""
        arrays = dict(enumerate(inputs))
        readers = Counter(n.args[0] for n in self.nodes if n.functions[0] is layouts.view)
        shared = {whole: {"readers": count} for whole, count in readers.items()}

        def load(x: Any) -> Any:
            if isinstance(x, Value):
                return arrays[x.slot]
            return x.array if isinstance(x, Constant) else x

        for node in self.nodes:
            function = node.functions[formula % len(node.functions)]
            args, kwargs = map_leaves(load, node.args), map_leaves(load, node.kwargs)
            if function is layouts.view:
                kwargs["shared"] = shared[node.args[0]]
            try:
                results = list(map(_conformed, leaves(function(*args, **kwargs)), node.types))
            except (TypeError, ValueError, IndexError, ZeroDivisionError, RuntimeError) as error:
                reason = first_line(error)
                raise Untraceable(
                    f"{node.origin} has arguments that gradoracle cannot differentiate ({reason})"
                ) from error
            if node.narrow:
                results[0] = results[0].astype(node.narrow).astype(results[0].dtype)
            arrays.update(zip((y.slot for y in node.outputs), results, strict=True))
        return [arrays[y.slot] for y in self.outputs]


def _conformed(result: Any, wanted: Type) -> jax.Array:
    """A result in PyTorch's shape and kind of dtype. Lowerings may leave out axes of length 1."""
    y = jnp.asarray(0.0 if 0 in wanted.shape else result)
    if y.dtype.kind == "c" and wanted.dtype.kind not in "cb":
        y = y.real
    y = y if y.dtype == wanted.dtype else y.astype(wanted.dtype)
    if y.size == math.prod(wanted.shape):
        return y.reshape(wanted.shape)
    return jnp.broadcast_to(y, wanted.shape)
