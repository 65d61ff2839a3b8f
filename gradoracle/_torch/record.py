"""Run a PyTorch function, and note every ATen operator that it calls."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from jax import lax

from gradoracle._core.report import first_line
from gradoracle._torch import half_products, table, ties
from gradoracle._torch.exits import Exits
from gradoracle._torch.flow import Flow, Origin, in_custom_forward
from gradoracle._torch.lines import where
from gradoracle._torch.memory import Memory
from gradoracle._torch.operators import AtenCall, OperatorMode
from gradoracle._torch.storages import is_plain
from gradoracle._torch.tape import (
    Constant,
    Obstacle,
    TapeNode,
    Type,
    Value,
    dtype_name,
    is_floating,
    leaves,
    map_leaves,
    tensors_in,
)
from gradoracle._torch.widening import may_be_conventional

_ARITHMETIC = {"add", "div", "full", "full_like", "mul", "new_full", "rsub", "sub"}


def cannot_record(what: str, error: Exception) -> str:
    """Say that the recorder has failed at something which PyTorch can run."""
    return f"gradoracle cannot record {what} ({type(error).__name__}: {first_line(error)[:200]})"


def _ignored_stop(x: Any) -> Any:
    """The step that marks where a gradient is stopped, if stops are not part of the definition."""
    return x


class AtenRecorder(OperatorMode):
    """Turns the operators that run under it into nodes of `memory`."""

    def __init__(self, inputs: list[Any], *, keeps_stops: bool, may_widen: bool) -> None:
        super().__init__()
        self.memory, self.keeps_stops = Memory(), keeps_stops
        self.dtypes = [x.dtype for x in inputs if is_floating(x)]
        self.opened: list[Any] = []
        """The operators whose insides are being recorded, outermost first."""
        self.flow = Flow(self.opened)
        self.may_widen = may_widen
        """Whether slow 16-bit products may be computed in float32."""
        self.stops: dict[Value, str] = {}
        """The values whose gradient is stopped, each with the line that stopped it."""
        self.frozen: dict[Value, str] = {}
        """Those of them that became constants, because the steps before them are unknown."""
        self.exits = Exits(self.memory, self.flow, self.stops if keeps_stops else None)
        self.seen = self.exits.seen
        self.has_conventions = False
        """Whether some operator's gradient may not be its slope."""
        self.failure = ""
        """What could not be recorded. From there on, operators are only run."""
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

    @contextmanager
    def recording(self, *inside: Any) -> Iterator[Any]:
        """Record the user's function, or the inside of an operator."""
        self.flow.note_grad_mode()
        self.opened += inside
        try:
            with ExitStack() as stack:
                if all(op.namespace != "aten" for op in inside):
                    stack.enter_context(torch._C._EnableTorchFunction())
                    stack.enter_context(self.exits)
                yield stack.enter_context(self)
        finally:
            del self.opened[len(self.opened) - len(inside) :]

    def read(self, tensor: Any) -> Value:
        """A tensor's value, with a stop wherever the user has stopped its gradient."""
        value = self.memory.read(tensor)
        if not value.active or self.flow.passes(tensor):
            return value
        return self._stopped(tensor, value)

    def _stopped(self, tensor: Any, value: Value) -> Value:
        if value.problem and value.problem.opaque:
            stopped = value
        elif value.problem:
            stopped = self.memory.freeze(tensor, derived=True)
            if not self.keeps_stops:
                self.frozen[stopped] = value.problem.text
        elif self.keeps_stops:
            stopped = self.without_gradient(tensor, value)
        else:
            stopped = self.memory.apply(_ignored_stop, tensor, value)
        self.stops[stopped] = self.flow.stopped_at(tensor)
        return stopped

    def without_gradient(self, tensor: Any, value: Value) -> Value:
        """The same numbers, from which no gradient flows."""
        if value.problem and not value.problem.opaque:
            return self.memory.freeze(tensor, derived=True)
        stopped = self.memory.apply(lax.stop_gradient, tensor, value)
        stopped.active = False
        return stopped

    def is_narrow(self, dtype: Any) -> bool:
        """Whether a dtype is floating, and narrower than that of every input."""
        return _narrows(self.dtypes, dtype)

    def __torch_dispatch__(self, op: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        with torch._C.DisableTorchFunction():
            call = AtenCall(op, args, kwargs or {})
            if call.is_meta or self.failure:
                return call.run()
            try:
                result = self._dispatch(call)
                self.flow.note_results(call, tensors_in(result))
            except Exception as error:
                # Only the operator's own errors may pass: some callers in C++ abort on any other.
                result, self.failure = call.run(), cannot_record(f"{op}{where()}", error)
            return result

    def _dispatch(self, call: AtenCall) -> Any:
        if inside := call.composite():
            with self.recording(call.op):
                return inside()
        if call.is_view:
            return call.run()
        if call.allocates:
            self.memory.allocate(result := call.run())
            self.exits.note_allocation(result)
            return result
        if call.name == "copy" and call.written:
            return self._write(call.args[0], call.args[1])
        if twin := call.functional():
            # An in-place operator is its functional twin and a copy.
            with self.recording(call.op):
                results = tensors_in(twin())
            written = [self._write(*pair, computed=True) for pair in zip(call.written, results)]
            return call.returned(written)
        return self._compute(call)

    def _write(self, target: Any, source: Any, *, computed: bool = False) -> Any:
        if computed and target.shape != source.shape:  # Only `out=` may be resized.
            self.memory.allocate(target.resize_(source.shape))
        source = torch.as_tensor(source)
        value = self.memory.read(source) if computed else self.read(source)
        if (source.shape, source.dtype) != (target.shape, target.dtype):
            value = self._lower(table.COPY, "copy_", (value,), {}, [source], [target])[0]
        self.memory.prepare_write(target)
        if self.keeps_stops and not value.active and not self.flow.passes(target):
            # Autograd misses a write under `no_grad` or through `.data`, and keeps the old slope.
            old = self.memory.read(target)
            if old.active:
                value = self.memory.apply(table.straight_through, target, old, value)
                self.stops[value] = where()
        target.copy_(source)
        self.memory.store(target, value)
        return target

    def _compute(self, call: AtenCall) -> Any:
        lowering, operands = table.find(call), call.operands()
        values = {id(x): self.read(x) for x in operands}
        known = self.memory.value(*values.values())
        self.has_conventions |= may_be_conventional(call)

        def load(name: str, x: Any) -> Any:
            if not isinstance(x, torch.Tensor):
                takes_arrays = call.name in _ARITHMETIC and name in ("other", "fill_value")
                return self.exits.passed.get(x, x) if takes_arrays else x
            if lowering and lowering.concrete(name, x):
                self.memory.specific |= values[id(x)].derived
                return Constant(x)
            return values.get(id(x))

        args, kwargs = call.arguments(lowering.positions, load) if lowering else ((), {})
        for x in call.written:
            self.memory.prepare_write(x)
        if (generator := call.named.get("generator")) is not None:
            self.seen.generators.append((generator, generator.get_state()))
        result = self._run(call)
        outputs = tensors_in(result)
        changed = list({id(y): y for y in (*outputs, *call.written)}.values())
        self.seen.random |= call.draws and not (lowering and "recorded" not in lowering.keywords)
        made: list[Value | None] = []
        if not outputs and not call.written:
            self.exits.note_scalar(result, known, self._item(call, result, values))
        elif not all(map(is_plain, outputs)) and known.active:
            self.exits.leak(f"{self._origin(call.op)} makes a sparse or nested tensor")
        elif lowering:
            if "recorded" in lowering.keywords:
                self.memory.specific = True
                own = lowering.outputs or 0
                kwargs["recorded"] = (None,) * own + tuple(map(Constant, changed[own:]))
            if "op" in lowering.keywords:
                kwargs["op"] = call.op
            if "order" in lowering.keywords:
                kwargs["order"] = ties.order(call, outputs)
            lowered = outputs[: lowering.outputs]
            made += self._lower(lowering, call.op, args, kwargs, operands, lowered)
        elif any(map(is_floating, outputs)) and not call.draws and not call.written:
            made += self._decompose(call, outputs)
        for k, y in enumerate(changed):
            fresh = is_plain(y) and not any(
                is_plain(x) and x.untyped_storage() is y.untyped_storage() for x in operands
            )
            if fresh or any(y is x for x in call.written):
                value = made[k] if k < len(made) else None
                self.memory.create(y, self._settled(call, y, value, known))
        return result

    def _item(self, call: AtenCall, result: Any, values: dict[int, Value]) -> Value | None:
        """The value that `item` has read, for any arithmetic that later takes the number as is."""
        if call.name != "_local_scalar_dense" or type(result) is not float:
            return None
        (value,) = values.values()
        if value.problem or not value.derived:
            return None
        if in_custom_forward() or not value.active:
            return value
        return self._stopped(call.args[0], value)

    def _run(self, call: AtenCall) -> Any:
        if self.may_widen and not self.memory.specific and half_products.is_slow(call):
            self.seen.has_widened = True
            return half_products.in_float32(call)
        return call.run()

    def _settled(self, call: AtenCall, y: Any, value: Value | None, known: Value) -> Value:
        """The value of a result. One that has no gradient can do without a lowering."""
        if value is None:
            value = replace(self.memory.value(known), active=known.active and is_floating(y))
            # A draw around a mean moves with it, though autograd stops the gradient there.
            is_moved = call.name == "normal" and (in_custom_forward() or not self.keeps_stops)
            value.active &= is_moved or not call.samples
            text = f"gradoracle has no derivative for {self._origin(call.op)}"
            value.problem = known.problem or Obstacle(text, opaque=False)
        is_unknown = value.problem and not value.problem.opaque and not value.active
        # A narrow constant is taken as the kernel has it.
        if is_unknown or (not (self.keeps_stops or value.derived) and self.is_narrow(y.dtype)):
            return self.memory.freeze(y, derived=known.derived or call.draws)
        return value

    def _decompose(self, call: AtenCall, outputs: list[Any]) -> list[Value | None]:
        """Record PyTorch's own expression of an operator in simpler ones, if it has one."""
        if call.op in self.opened or not (inside := call.decomposition()):
            return []
        statistics = call.saved_statistics()
        if not all(self.memory.read(x).active for x in statistics):
            return []
        for x in statistics:  # Autograd takes them for the functions of the input that they are.
            self.flow.note(x, Origin.COMPUTED)
        try:
            with self.recording(call.op):
                twins = tensors_in(inside())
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
        # PyTorch computes with 16-bit tensors in float32, and does not round a number any further.
        if (lowering.exact or dtype.itemsize >= 4) and self.is_narrow(dtype):
            args, kwargs = (map_leaves(partial(_as_stored, dtype), x) for x in (args, kwargs))
        # Constants that are computed in float32 beside float64 inputs narrow without any cast.
        unmarked = not lowering.exact and not values[0].narrowed
        if _narrows(floats, dtype) or (unmarked and self.is_narrow(dtype)):
            values[0].narrowed, narrow = True, dtype_name(dtype)
            if dtype == torch.complex32:
                text = f"gradoracle cannot bound the cast to {dtype}{where()}"
                values[0].problem = values[0].problem or Obstacle(text, opaque=False)
        step = lowering.functions, args, kwargs, tuple(values), types, narrow, self._origin(op)
        self.memory.nodes.append(TapeNode(*step))
        return values


def _as_stored(dtype: Any, number: Any) -> Any:
    """A Python number as a tensor of this dtype holds it."""
    if not isinstance(number, float | complex) or number in (0, 1):
        return number
    return torch.tensor(number, dtype=dtype, device="cpu").item()


def _narrows(sources: list[Any], dtype: Any) -> bool:
    """Whether a dtype has less precision or less range than each of some others."""
    if not sources or not (dtype.is_floating_point or dtype.is_complex):
        return False
    new = torch.finfo(dtype)
    return all(new.eps > old.eps or new.max < old.max for old in map(torch.finfo, sources))
