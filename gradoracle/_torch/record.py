"""Run a PyTorch function, and note every ATen operator that it calls."""

import os
import sys
import weakref
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from enum import Enum, auto
from typing import Any

import torch
from jax import lax
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from gradoracle._torch import half_products, operators, table
from gradoracle._torch.memory import Memory
from gradoracle._torch.storages import is_plain
from gradoracle._torch.tape import (
    Constant,
    Node,
    Problem,
    Type,
    Value,
    dtype_name,
    is_floating,
    leaves,
)

_LIBRARIES = (
    os.path.dirname(torch.__file__) + os.sep,
    os.path.dirname(os.path.dirname(__file__)) + os.sep,
)
_EXPORTS = {"numpy", "tolist", "__array__", "__dlpack__"}
_POINTERS = {"data_ptr", "untyped_storage", "storage"}


def where() -> str:
    """The innermost line that is the user's own, as the end of a sentence."""
    frame: Any = sys._getframe()
    while frame and frame.f_code.co_filename.startswith(_LIBRARIES):
        frame = frame.f_back
    return f" at {frame.f_code.co_filename}:{frame.f_lineno}" if frame else ""


def _in_checkpoint() -> bool:
    """Whether the innermost `autograd.Function` only reruns the user's code in its backward."""
    frame: Any = sys._getframe()
    while frame.f_back and frame.f_back.f_code.co_qualname != "Function.apply":
        frame = frame.f_back
    return bool(frame.f_code.co_qualname == "CheckpointFunction.forward")


def _tensors(nested: Any) -> list[Any]:
    return [x for x in leaves(nested) if isinstance(x, torch.Tensor)]


class _Origin(Enum):
    """How a tensor was made, which decides whether a gradient flows through it."""

    COMPUTED = auto()
    """Made by an ordinary operator. A gradient always flows, even if it left no `grad_fn`."""
    FORWARD = auto()
    """Made in `Function.forward`. A gradient flows within it, and later if autograd says so."""
    DETACHED = auto()
    """Made by `detach`, or a view of such a tensor. A gradient flows only if autograd says so."""


class _Exits(TorchFunctionMode):
    """Sees the methods by which values leave PyTorch, none of which is an ATen operator."""

    def __init__(self, recorder: "Recorder") -> None:
        super().__init__()
        self.recorder = recorder

    def __torch_function__(self, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "")
        if name == "detach_":
            self.recorder.note_origin(args[0], _Origin.FORWARD)
        if name in _EXPORTS or name in _POINTERS:
            with torch._C._DisableTorchDispatch(), torch._C.DisableTorchFunction():
                self.recorder.leave(args[0], name)
        return func(*args, **(kwargs or {}))


class Recorder(TorchDispatchMode):
    """Turns the operators that run under it into nodes of `memory`."""

    def __init__(self, inputs: list[Any], *, honour_detach: bool, may_widen: bool) -> None:
        super().__init__()
        self.memory, self.honour_detach = Memory(where), honour_detach
        self.dtypes = [x.dtype for x in inputs if is_floating(x)]
        self.opened: list[Any] = []
        """The operators whose insides are being recorded, outermost first."""
        self.origins: dict[int, tuple[Any, _Origin]] = {}
        """By a tensor's id, a weak reference that drops the entry with it, and how it was made."""
        self.may_widen, self.has_widened = may_widen, False
        """Whether slow 16-bit products may be computed in float32, and whether one was."""
        self.stops: dict[Value, str] = {}
        """The values whose gradient is stopped, with the line that used each."""
        self.scalar_stop = self.escape = ""
        """Where `item` took a value as a constant, and where one left in any other way."""
        self.generators: list[tuple[Any, Any]] = []
        """The user's own generators, each with its state before a draw."""
        self.random, self.grad_enabled = False, True
        self.inputs = [(x, self.memory.value()) for x in inputs]
        for x, value in self.inputs:
            value.active, value.derived = x.requires_grad, True
            self.memory.create(x, value)

    def overwritten(self) -> list[int]:
        """The positions of the inputs that have no gradient and were changed, as statistics are."""
        return [
            k
            for k, (x, first) in enumerate(self.inputs)
            if not first.active and x.numel() and self.memory.read(x) is not first
        ]

    def note_origin(self, tensor: Any, origin: _Origin) -> None:
        origins, key = self.origins, id(tensor)
        origins[key] = weakref.ref(tensor, lambda _: origins.pop(key, None)), origin

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # The default imports the compiler, which takes seconds.

    @contextmanager
    def recording(self, *inside: Any) -> Iterator[Any]:
        """Record the user's function, or the inside of an operator."""
        self.grad_enabled = self.grad_enabled if self.opened else torch.is_grad_enabled()
        self.opened += inside
        try:
            with ExitStack() as stack:
                if all(op.namespace != "aten" for op in inside):
                    stack.enter_context(torch._C._EnableTorchFunction())
                    stack.enter_context(_Exits(self))
                yield stack.enter_context(self)
        finally:
            del self.opened[len(self.opened) - len(inside) :]

    def _in_forward(self) -> bool:
        """Whether autograd is off because of `Function.forward`, and not by the user's wish."""
        off = not torch._C._is_fwd_grad_enabled() and not torch.is_inference_mode_enabled()
        return off or not self.honour_detach

    def _flows(self, tensor: Any) -> bool:
        """Whether a gradient flows back through a tensor from the operator that now reads it."""
        # PyTorch's decompositions switch the mode for reasons of their own.
        enabled = self.grad_enabled if self.opened else torch.is_grad_enabled()
        if not enabled and not self._in_forward():
            return False
        origin = self.origins.get(id(tensor), (tensor, _Origin.FORWARD))[1]
        if origin is _Origin.COMPUTED or (origin is _Origin.FORWARD and self._in_forward()):
            return True
        base = tensor._base
        new_leaf = base is not None and base.is_leaf and base.requires_grad
        return tensor.grad_fn is not None and not new_leaf

    def read(self, tensor: Any) -> Value:
        """A tensor's value, with its gradient stopped wherever the user has stopped it."""
        value = self.memory.read(tensor)
        if not value.active or self._flows(tensor) or (value.problem and value.problem.opaque):
            return value
        if value.problem:
            return self.memory.freeze(tensor, True)
        stopped = self.memory.apply(lax.stop_gradient, tensor, value)
        stopped.active, self.stops[stopped] = False, where()
        return stopped

    def leave(self, tensor: Any, method: str) -> None:
        """Note that a tensor's values, or its address, are handed to other code."""
        value = self.memory.read(tensor)
        self.memory.specific |= value.derived
        if method in _POINTERS or (value.derived and is_floating(tensor)):
            self.escape = self.escape or f"values leave PyTorch through .{method}(){where()}"
        if method in _EXPORTS and value.active:
            self.memory.leak = Problem(self.escape, opaque=True)

    def __torch_dispatch__(self, op: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        with torch._C.DisableTorchFunction():
            call = operators.Call(op, args, kwargs or {})
            result = self._dispatch(call)
            origin = _Origin.FORWARD if self._in_forward() else _Origin.COMPUTED
            if call.is_view and (not self._flows(args[0]) or self._detaches(call)):
                origin = _Origin.DETACHED
            for k, y in enumerate(() if call.written else _tensors(result)):
                further = k and not call.is_view and not self.opened  # These may have no gradient.
                self.note_origin(y, _Origin.FORWARD if further else origin)
            return result

    def _detaches(self, call: operators.Call) -> bool:
        """Inside a custom forward, `detach` only gets at the numbers, and means nothing more."""
        if call.name != "detach" or not self.honour_detach:
            return False
        return _in_checkpoint() if self._in_forward() else not self.opened

    def _dispatch(self, call: operators.Call) -> Any:
        if inside := call.composite():
            with self.recording(call.op):
                return inside()
        if call.is_view:
            return call.run()
        if call.allocates:
            self.memory.allocate(result := call.run())
            return result
        if call.name == "copy" and call.written:
            return self._write(call.args[0], call.args[1])
        if twin := call.functional():
            # An in-place operator is its functional twin and a copy.
            with self.recording(call.op):
                results = _tensors(twin())
            written = [self._write(*pair, True) for pair in zip(call.written, results)]
            return call.returned(written)
        return self._compute(call)

    def _write(self, target: Any, source: Any, computed: bool = False) -> Any:
        if computed and target.shape != source.shape:  # Only `out=` may be resized.
            self.memory.allocate(target.resize_(source.shape))
        source = torch.as_tensor(source)
        value = self.memory.read(source) if computed else self.read(source)
        if (source.shape, source.dtype) != (target.shape, target.dtype):
            value = self._lower(table.COPY, "copy_", (value,), {}, [source], [target])[0]
        self.memory.prepare_write(target)
        if not value.active and not self._flows(target):
            # Autograd misses a write under `no_grad` or through `.data`, and keeps the old slope.
            old = self.memory.read(target)
            if old.active:
                value = self.memory.apply(table.straight_through, target, old, value)
        target.copy_(source)
        self.memory.store(target, value)
        return target

    def _compute(self, call: operators.Call) -> Any:
        lowering, operands = table.find(call), call.operands()
        values = {id(x): self.read(x) for x in operands}
        known = self.memory.value(*values.values())

        def load(name: str, x: Any) -> Any:
            if not isinstance(x, torch.Tensor):
                return x
            if lowering and lowering.concrete(name, x):
                self.memory.specific |= values[id(x)].derived
                return Constant(x)
            return values.get(id(x))

        args, kwargs = call.arguments(lowering.positions, load) if lowering else ((), {})
        for x in call.written:
            self.memory.prepare_write(x)
        if (generator := call.named.get("generator")) is not None:
            self.generators.append((generator, generator.get_state()))
        result = self._run(call)
        outputs = _tensors(result)
        changed = list({id(y): y for y in (*outputs, *call.written)}.values())
        self.random |= call.draws and not (lowering and "recorded" not in lowering.keywords)
        found: list[Value | None] = []
        if not outputs and not call.written:
            self._note_scalar(result, known)
        elif not all(map(is_plain, outputs)) and known.active:
            self.escape = f"{self._origin(call.op)} makes a sparse or nested tensor"
            self.memory.leak = Problem(self.escape, opaque=True)
        elif lowering:
            if "recorded" in lowering.keywords:
                self.memory.specific = True
                own = lowering.outputs or 0
                kwargs["recorded"] = (None,) * own + tuple(map(Constant, changed[own:]))
            if "op" in lowering.keywords:
                kwargs["op"] = call.op
            lowered = outputs[: lowering.outputs]
            found += self._lower(lowering, call.op, args, kwargs, operands, lowered)
        elif any(map(is_floating, outputs)) and not call.draws and not call.written:
            found += self._decompose(call, outputs)
        for k, y in enumerate(changed):
            fresh = is_plain(y) and not any(
                is_plain(x) and x.untyped_storage() is y.untyped_storage() for x in operands
            )
            if fresh or any(y is x for x in call.written):
                value = found[k] if k < len(found) else None
                self.memory.create(y, self._settled(call, y, value, known))
        return result

    def _run(self, call: operators.Call) -> Any:
        if self.may_widen and not self.memory.specific and half_products.is_slow(call):
            self.has_widened = True
            return half_products.in_float32(call)
        return call.run()

    def _settled(self, call: operators.Call, y: Any, value: Value | None, known: Value) -> Value:
        """The value of a result. One that has no gradient can do without a lowering."""
        if value is None:
            value = replace(self.memory.value(known), active=known.active and is_floating(y))
            # A custom forward may draw around a mean, with a backward that passes the gradient on.
            value.active &= not call.samples or (self._in_forward() and call.name == "normal")
            text = f"gradoracle has no derivative for {self._origin(call.op)}"
            value.problem = known.problem or Problem(text, opaque=False)
        if value.problem and not value.problem.opaque and not value.active:
            return self.memory.freeze(y, known.derived or call.draws)
        return value

    def _note_scalar(self, result: Any, known: Value) -> None:
        self.memory.specific |= known.derived
        if isinstance(result, float | complex) and known.derived:
            if self._in_forward() or known.problem:
                self.escape = self.escape or f"a value leaves PyTorch through .item(){where()}"
            else:
                self.scalar_stop = where()

    def _decompose(self, call: operators.Call, outputs: list[Any]) -> list[Value | None]:
        """Record PyTorch's own expression of an operator in simpler ones, if it has one."""
        if call.op in self.opened or not (inside := call.decomposition()):
            return []
        try:
            with self.recording(call.op):
                twins = _tensors(inside())
        except (AssertionError, RuntimeError, TypeError, ValueError, IndexError):
            return []  # Decompositions refuse some arguments that their operators take.
        pairs = zip(outputs, twins)
        return [self.memory.read(t) if Type.of(t) == Type.of(y) else None for y, t in pairs]

    def _origin(self, op: Any) -> str:
        ours = [each for each in self.opened if each.namespace == "aten"]
        return f"the operator {(*ours, op)[0]}{where()}"

    def _lower(
        self,
        lowering: table.Lowering,
        op: Any,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        operands: list[Any],
        outputs: list[Any],
    ) -> list[Value]:
        sources = [x for x in leaves([args, list(kwargs.values())]) if isinstance(x, Value)]
        values = [self.memory.value(*sources, floating=is_floating(y)) for y in outputs]
        types, dtype, narrow = tuple(map(Type.of, outputs)), outputs[0].dtype, None
        if "out" in lowering.keywords:
            kwargs["out"] = types[0]
        floats = [x.dtype for x in operands if is_floating(x)]
        # Constants that are computed in float32 beside float64 inputs narrow without any cast.
        unmarked = not lowering.exact and not values[0].narrowed
        if _narrows(floats, dtype) or (unmarked and _narrows(self.dtypes, dtype)):
            values[0].narrowed, narrow = True, dtype_name(dtype)
            if dtype == torch.complex32:
                text = f"gradoracle cannot bound the cast to {dtype}{where()}"
                values[0].problem = values[0].problem or Problem(text, opaque=False)
        step = lowering.functions, args, kwargs, tuple(values), types, narrow, self._origin(op)
        self.memory.nodes.append(Node(*step))
        return values


def _narrows(sources: list[Any], dtype: Any) -> bool:
    """Whether a dtype has less precision or less range than each of some others."""
    if not sources or not (dtype.is_floating_point or dtype.is_complex):
        return False
    new = torch.finfo(dtype)
    return all(new.eps > old.eps or new.max < old.max for old in map(torch.finfo, sources))
