"""`Call`: one call of a module, with copies of what went in and what came out."""

import copy
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from types import FunctionType, MethodType, ModuleType
from typing import Any

import torch

from gradoracle._torch.randomness import RandomState

Edge = Hashable
"""Where autograd sends a tensor's gradient: a step and the number of its output, or a leaf's id."""
Place = tuple[Any, ...]
"""The indices, keys and attribute names that lead to a tensor in a nest of containers."""

_ATOMS = (type, FunctionType, MethodType, ModuleType, torch.nn.Module, str, int)
_MAX_NESTING = 8


def edge_of(tensor: Any) -> Edge | None:
    if not tensor.requires_grad:
        return None
    return id(tensor) if tensor.grad_fn is None else (tensor.grad_fn, tensor.output_nr)


@dataclass(eq=False)
class Saved:
    """A tensor at one moment. A parameter is not copied, so `version` tells whether it changed."""

    value: Any
    edge: Edge | None
    version: int


def mapped(change: Callable[[Place, Any], Any], item: Any, place: Place = ()) -> Any:
    """Copy containers and plain objects, such as a cache of keys, and change each tensor."""
    if isinstance(item, torch.Tensor | Saved):
        return change(place, item)
    if len(place) > _MAX_NESTING or isinstance(item, _ATOMS):
        return item
    if isinstance(item, list | tuple):
        members = [mapped(change, x, (*place, k)) for k, x in enumerate(item)]
        return getattr(item, "_make", type(item))(members)
    if not isinstance(item, dict) and not getattr(item, "__dict__", None):
        return item
    try:
        twin = copy.copy(item)
    except Exception:  # A lock, a file or a process group holds no tensor that matters.
        return item
    if twin is item:
        return item
    entries = item if isinstance(item, dict) else {}
    for key, x in entries.items():
        twin[key] = mapped(change, x, (*place, key))
    for key, x in list(getattr(item, "__dict__", {}).items()):
        vars(twin)[key] = twin[key] if key in entries else mapped(change, x, (*place, key))
    return twin


def tensors(item: Any) -> dict[Place, Any]:
    """Every tensor or `Saved` in a nest."""
    found: dict[Place, Any] = {}
    mapped(found.setdefault, item)
    return found


def attributes(module: Any) -> dict[str, Any]:
    """The tensors that are plain attributes, as a weight is that a hook has just computed."""
    return {key: x for key, x in vars(module).items() if isinstance(x, torch.Tensor)}


@dataclass(eq=False)
class Boundary:
    """What a call looks like to its caller. Nests hold a `Saved` in place of each tensor."""

    path: str
    given: Any
    """The arguments, the keyword arguments and the module's `attributes`."""
    start: int
    """Autograd numbers its steps. Those from `start` up to `stop` were made during the call."""
    stop: int = 0
    result: Any = None
    returned: dict[Place, Place] = field(default_factory=dict)
    """For each result that is an argument itself, changed in place or not, the argument's place."""
    random: RandomState = field(default_factory=list)
    """The states of the random generators after the call."""


@dataclass(eq=False)
class Call:
    """Everything that is needed to run a call again."""

    module: Any
    own: Boundary
    state: dict[str, Saved]
    """The parameters, buffers and tensor attributes of the module and of those below it."""
    random: RandomState
    autocast: dict[str, Any]
    """The dtype of each kind of device on which autocast is on."""
    training: bool
    children: list[Boundary] = field(default_factory=list)
    pending: list[tuple[Saved, Any]] = field(default_factory=list)
    """Results of children that a reentrant checkpoint will give an edge once it returns."""

    def inputs(self) -> dict[Saved, str]:
        """What the call's own steps may read, with a name for each."""
        named: dict[Saved, str] = {}
        for (kind, *rest), x in tensors(self.own.given).items():
            named.setdefault(x, "input " * (kind == 0) + ".".join(map(str, rest)))
        for name, x in self.state.items():
            named.setdefault(x, name)
        for child in self.children:
            for place, x in tensors(child.result).items():
                named.setdefault(x, f"the result{list(place) or ''} of {child.path}")
        return named

    def outputs(self) -> dict[Place, Saved]:
        """What the call hands on: its result, and then the arguments of each child."""
        nests = [self.own.result, *(child.given for child in self.children)]
        return {
            (k, *place): x for k, nest in enumerate(nests) for place, x in tensors(nest).items()
        }
