"""See the ways in which values leave PyTorch, most of which are no ATen operator."""

from collections import defaultdict
from dataclasses import dataclass, field
from types import BuiltinFunctionType
from typing import Any

import torch

from gradoracle._torch import table
from gradoracle._torch.flow import Flow, Origin, in_custom_forward
from gradoracle._torch.higher_order import Inlining
from gradoracle._torch.inputs import marks_again
from gradoracle._torch.lines import where
from gradoracle._torch.memory import Memory
from gradoracle._torch.randomness import RandomState
from gradoracle._torch.storages import is_plain
from gradoracle._torch.tape import Obstacle, Type, Value, is_floating, tensors_in

_ARRAYS = {"numpy", "__array__", "__dlpack__"}
_POINTERS = {"data_ptr", "untyped_storage", "storage"}
_CONSTRUCTORS = {"tensor", "as_tensor", "asarray", "new_tensor"}
"""These read the tensors in a list as Python numbers."""


@dataclass
class Conduct:
    """What a function was seen to do, besides the steps on its tape."""

    number_stop: str = ""
    """Where a value became a Python number outside a custom forward, and lost its gradient."""
    escape: str = ""
    """How a value first left in any other way."""
    has_pointers: bool = False
    """Whether other code may have been given a tensor's address."""
    differentiates: bool = False
    """Whether the function itself asks autograd for a gradient."""
    marks_inputs: bool = False
    """Whether it sets `requires_grad` on what it takes to be a leaf."""
    random: bool = False
    generators: RandomState = field(default_factory=list)
    """The user's own generators, each with its state before a draw."""
    has_widened: bool = False
    """Whether a 16-bit product was computed in float32, so that its last bits are not PyTorch's."""


class Exits(Inlining):
    """Notes what leaves PyTorch while a function is recorded, and from which line."""

    def __init__(self, memory: Memory, flow: Flow, stops: dict[Value, str] | None) -> None:
        super().__init__()
        self.memory, self.flow, self.seen = memory, flow, Conduct()
        self._stops = stops
        """Where the recorder notes stopped gradients, or None if the definition ignores them."""
        self.reads: dict[str, list[Any]] = defaultdict(list)
        """The numbers that each line has read, and that depend on the inputs."""
        self.passed: dict[float, Value] = {}
        """The arguments of the running call that are the very objects which `item` returned."""
        self._items: dict[int, tuple[float, Value]] = {}
        self._last: Value | None = None
        self._in_library = False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "")
        if marks_again(func, args):
            self.seen.marks_inputs = True
            return None
        if name == "detach_":
            self.flow.note(args[0], Origin.FORWARD, where())
        elif name in _ARRAYS or name in _POINTERS or name in ("tolist", "__repr__"):
            self._leave(args[0], name)
        elif name == "__set__" and func.__self__ is torch.Tensor.data:
            args = args[0], self._as_data_of(*args)
        elif func is torch.autograd.grad:
            self.seen.differentiates |= not in_custom_forward()
        elif name in _CONSTRUCTORS:
            for x in tensors_in([given for given in args if isinstance(given, list | tuple)]):
                self._leave(x, "item")
        is_plain_call = isinstance(func, BuiltinFunctionType) or (
            getattr(func, "__module__", "") == "torch.nn.functional"
        )
        before = self._in_library, self.passed
        self._in_library, self._last = is_plain_call, None
        if self._items:
            given = (*args, *(kwargs or {}).values())
            self.passed = dict(self._items[id(x)] for x in given if id(x) in self._items)
        try:
            result = super().__torch_function__(func, types, args, kwargs)
            if self._last and type(result) is float:
                self._items[id(result)] = result, self._last
            return result
        finally:
            self._in_library, self.passed = before
            if self.memory.literals:
                self.memory.literals.clear()

    def note_allocation(self, tensor: Any) -> None:
        """PyTorch itself makes a tensor of a list in this way, as for the lengths of a CTC loss."""
        if self._in_library and is_plain(tensor):
            self.memory.literals.add(tensor.untyped_storage())

    def note_scalar(self, result: Any, known: Value, traced: Value | None) -> None:
        """Note an operator that returns a Python number. `traced` is that number on the tape."""
        self._last = traced
        if known.derived:
            self.memory.specific = True
            self.reads[where()].append(result)
            if isinstance(result, float | complex):
                self._note_number(known, "item")

    def leak(self, escape: str) -> None:
        """Note that any new constant may now hold an input's values."""
        self.seen.escape = self.seen.escape or escape
        self.memory.leak = Obstacle(self.seen.escape, opaque=True)

    def ends_a_loop(self) -> bool:
        """Whether some line tested the same several times, until the answer changed."""
        return any(
            len(tests) > 2 and isinstance(tests[0], bool) and tests.count(tests[-1]) == 1
            for tests in self.reads.values()
        )

    def _as_data_of(self, target: Any, source: Any) -> Any:
        """What to assign to a tensor's `.data`. Autograd misses that, and keeps the old slope."""
        if self._stops is None or Type.of(source) != Type.of(target):
            return source
        source = source.detach().clone()
        with torch._C._DisableTorchDispatch():
            if (old := self.memory.read(target)).active:
                new = self.memory.read(source)
                value = self.memory.apply(table.straight_through, target, old, new)
                self._stops[value] = where()
                self.memory.create(source, value)
        return source

    def _note_number(self, value: Value, method: str) -> None:
        if in_custom_forward() or value.problem:
            escape = f"a value leaves PyTorch through .{method}(){where()}"
            self.seen.escape = self.seen.escape or escape
        else:
            self.seen.number_stop = self.seen.number_stop or where()

    def _leave(self, tensor: Any, method: str) -> None:
        with torch._C._DisableTorchDispatch(), torch._C.DisableTorchFunction():
            while torch._C._functorch.is_functorch_wrapped_tensor(tensor):
                tensor = torch._C._functorch.get_unwrapped(tensor)
            with torch._C._DisableFuncTorch():
                value, floating = self.memory.read(tensor), is_floating(tensor)
        self.memory.specific |= value.derived
        escape = f"values leave PyTorch through .{method}(){where()}"
        if method in _POINTERS:
            self.seen.escape, self.seen.has_pointers = self.seen.escape or escape, True
        elif not (value.derived and floating):
            return
        elif method in _ARRAYS and in_custom_forward():
            self.seen.escape, self.seen.has_pointers = self.seen.escape or escape, True
            if value.active:
                self.leak(escape)
        else:
            self._note_number(value, method)
