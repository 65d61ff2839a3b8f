"""`ModuleCall`: what one call of a module computed, with copies of the tensors that it read.

A *node* is a step of the autograd graph. Nothing here refers to one, so a call is freed along with
its part of the graph.
"""

import copy
import itertools
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from types import FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

import torch
from torch.utils.weak import WeakIdKeyDictionary

from gradoracle._torch.randomness import RandomState, random_state, set_random_state

Edge = tuple[int, int] | int
"""Where a tensor's gradient goes: a node's number and one of its outputs, or a leaf's id."""
Place = tuple[Any, ...]
"""The indices, keys and attribute names that lead to a tensor in a nest of containers."""

EXPORTS = {"__array__", "__dlpack__", "data_ptr", "numpy", "tolist", "untyped_storage"}
"""The methods by which a tensor's values can leave PyTorch."""

_ATOMS = (type, FunctionType, MethodType, ModuleType, torch.nn.Module, str, int)
_MAX_NESTING = 8
_numbers = itertools.count()


def is_leaf(node: Any) -> bool:
    """Whether a node adds to a `.grad`."""
    return bool(node.name().endswith("AccumulateGrad"))


def is_custom(node: Any) -> bool:
    """Whether a node is the backward of an `autograd.Function`."""
    return isinstance(node, torch.autograd.function.BackwardCFunction)


def cast_leaf(node: Any) -> Any:
    """The leaf that a node casts, if any. Autocast casts a parameter once for all its calls."""
    source = node.next_functions[0][0] if node.name() == "ToCopyBackward0" else None
    return source.variable if source is not None and is_leaf(source) else None


def edge_to(node: Any, output: int) -> Edge:
    if is_leaf(node):
        return id(node.variable)
    return node.metadata.setdefault("gradoracle", next(_numbers)), output


def edge_of(tensor: Any) -> Edge | None:
    if not tensor.requires_grad:
        return None
    return id(tensor) if tensor.grad_fn is None else edge_to(tensor.grad_fn, tensor.output_nr)


@dataclass(eq=False)
class Saved:
    """A tensor at one moment. A parameter is not copied, so `version` tells whether it changed."""

    value: Any
    """None for a result of the call's own operations, which a replay computes again."""
    edge: Edge | None
    version: int = 0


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
    if type(item).__module__.startswith("torch."):  # A mesh or a placement is known by identity.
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


def touched(result: Any, args: Any, kwargs: Any) -> dict[Place, Any]:
    """An operation's results and arguments, and the tensors of which the arguments are views."""
    given = tensors((args, kwargs)).values()
    return tensors((result, list(given), [x._base for x in given]))


class Surroundings(NamedTuple):
    """What decides the result of some code, besides its arguments."""

    random: RandomState
    autocast: dict[str, Any]
    """The dtype of each kind of device on which autocast is on."""
    grad: bool

    @classmethod
    def now(cls, generator: Any = None) -> "Surroundings":
        kinds = filter(torch.is_autocast_enabled, ("cpu", "cuda", "xpu", "mps"))
        autocast = {kind: torch.get_autocast_dtype(kind) for kind in kinds}
        own = [] if generator is None else [(generator, generator.get_state())]
        return cls(random_state() + own, autocast, torch.is_grad_enabled())

    @contextmanager
    def restored(self) -> Iterator[None]:
        with ExitStack() as stack:
            stack.callback(set_random_state, [(g, g.get_state()) for g, _ in self.random])
            set_random_state(self.random)
            stack.enter_context(torch.set_grad_enabled(self.grad))
            for kind in {"cpu", *self.autocast}:
                dtype = self.autocast.get(kind)
                stack.enter_context(torch.autocast(kind, dtype, bool(dtype), cache_enabled=False))
            yield


class Operation(NamedTuple):
    """One call of a PyTorch function, or of the `apply` of an `autograd.Function`."""

    function: Any
    given: Any
    """The arguments and the keyword arguments, with a `Saved` in place of each tensor."""
    settings: Surroundings
    results: dict[Place, Saved]
    """What it returned or wrote to, by the places that `touched` gives."""
    writes: bool


@dataclass(eq=False)
class Boundary:
    """What a module's call looks like from outside. Nests hold a `Saved` for each tensor."""

    path: str
    given: Any
    settings: Surroundings
    """For a child, as they were after its call."""
    result: Any = None
    returned: dict[Place, Place] = field(default_factory=dict)
    """For each result that is an argument itself, changed in place or not, the argument's place."""
    stored: dict[str, Saved] = field(default_factory=dict)
    """The tensors that it has left as attributes, such as an auxiliary loss, by their names."""


@dataclass(eq=False)
class ModuleCall:
    """The code of one module outside its children, or a stretch of code between modules."""

    path: str
    module: Any = None
    own: Boundary | None = None
    """None for a stretch, as in a loss or a hook."""
    state: dict[str, Saved] = field(default_factory=dict)
    """The parameters, buffers and tensor attributes of the module and of those below it."""
    training: bool = True
    children: list[Boundary] = field(default_factory=list)
    operations: list[Operation] = field(default_factory=list)
    known: Any = field(default_factory=WeakIdKeyDictionary)
    """The `Saved` of each living tensor that an operation has read or made."""
    names: dict[Saved, str] = field(default_factory=dict)
    """What a module's forward may read: its arguments, its state and its children's results."""
    reads: dict[Saved, str] = field(default_factory=dict)
    """What the operations did read. A closure or a global may hold more than `names`."""
    start: int = field(default_factory=torch.autograd._get_sequence_nr)
    """Autograd counts its nodes. Those from this one on are younger than the call."""
    is_complete: bool = True
    """Whether the operations made all of its nodes. Otherwise only its forward can repeat it."""
    has_ended: bool = False
    may_be_cut: bool = False
    """Whether values may have left the graph through code that autograd does not see."""
    line: str = ""
    """Where a stretch begins."""

    def outputs(self) -> dict[Place, Saved]:
        """What a module's call hands on: its result, and then the arguments of each child."""
        own = self.own and (self.own.result, self.own.stored)
        nests = [own, *(child.given for child in self.children)]
        return {
            (k, *place): x for k, nest in enumerate(nests) for place, x in tensors(nest).items()
        }


@dataclass(eq=False)
class Link:
    """Nodes that no call is replayed for. `backward` checks each kind in a way of its own."""

    path: str
    kind: str
    """One of the names below."""
    results: list[Saved] = field(default_factory=list)
    placements: Any = None
    """Those of the DTensor that a conversion takes or gives for a plain tensor."""


CHECKPOINT, CONVERSION, SECOND_ORDER, UNSEEN = "checkpoint", "conversion", "second order", "unseen"
