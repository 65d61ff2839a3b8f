"""Record a PyTorch function on the inputs of one call, and check that the tape matches it."""

import sys
import warnings
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from functools import lru_cache, partial, wraps
from typing import Any, NamedTuple

import jax
import numpy as np
import torch

from gradoracle._core.arrays import to_data
from gradoracle._core.formats import is_floating as is_floating_dtype
from gradoracle._core.formats import widen
from gradoracle._core.op import Op, Point, Specialized, Untraceable
from gradoracle._torch.randomness import RandomState, seeded, set_random_state
from gradoracle._torch.record import Recorder
from gradoracle._torch.tape import Tape, Type, is_floating
from gradoracle.adapters._training import leaves
from gradoracle.adapters.torch import Torch

Function = Callable[..., Any]


def axis_order(x: Any) -> list[int]:
    """A tensor's axes, from the outermost in memory."""
    return sorted(range(x.ndim), key=lambda k: -x.stride(k))


def in_order(x: Any, order: Sequence[int]) -> Any:
    """A tensor that is dense in memory, with its axes in this order from the outermost."""
    if (permuted := x.permute(order)).is_contiguous():
        return x
    return permuted.contiguous().permute(np.argsort(order).tolist())


def _matching(found: "_Recording", seed: int, function: Function) -> Function:
    """Wrap a function to draw the recording's random numbers, and copy inputs that it changes."""

    @wraps(function, updated=())
    def call(*inputs: Any, **params: Any) -> Any:
        given = [x.clone() if k in found.overwritten else x for k, x in enumerate(inputs)]
        if not found.random:
            return function(*given, **params)
        with seeded(seed), ExitStack() as stack:
            stack.callback(set_random_state, found.generators)
            # Dropout fills its mask in memory order, so the layouts must match too.
            return function(*map(in_order, given, found.orders), **params)

    return call if found.random or found.overwritten else function


class _Recording(NamedTuple):
    tape: Tape
    outputs: list[Type]
    problem: str | None
    stops: list[str]
    """The lines that use a tensor whose gradient is stopped."""
    weights: list[float] | None
    escape: str
    takes_scalars: bool
    random: bool
    specific: bool
    orders: list[Any]
    """The order in memory of each input's axes."""
    generators: RandomState
    overwritten: list[int]
    parameters: list[Any]
    """The tensors that require a gradient, and are read without being inputs."""


def _record(function: Function, point: Point, honour_detach: bool) -> _Recording:
    with ExitStack() as stack:
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.enable_grad())
        inputs = [
            Torch()
            .array(to_data(x, device=device, strides=(point.strides and point.strides[k]) or None))
            .requires_grad_(k in point.wrt)
            .clone()
            for k, (x, device) in enumerate(zip(point.inputs, point.devices))
        ]
        stack.enter_context(seeded(point.seed))
        if "torch._dynamo" in sys.modules:
            stack.enter_context(torch.compiler.set_stance("force_eager"))
        if any(x.is_cuda for x in inputs):  # cuDNN's recurrent layers are one opaque operator.
            stack.callback(setattr, torch.backends.cudnn, "enabled", torch.backends.cudnn.enabled)
            torch.backends.cudnn.enabled = False
        recorder, orders = Recorder(inputs, honour_detach), list(map(axis_order, inputs))
        stack.callback(recorder.memory.restore)
        stack.callback(set_random_state, recorder.generators)
        with recorder.recording():
            result = function(*inputs, **point.params)
        if not (tensors := leaves(result)) or not all(map(torch.is_tensor, tensors)):
            raise TypeError(f"the PyTorch function must return tensors, not {result!r:.80}")
        outputs = [y for y in tensors if is_floating(y)]
        weights, values = _weights(recorder, outputs), list(map(recorder.read, outputs))
        # Indices that PyTorch's own run has fixed would hold a kernel to its way of breaking ties.
        memory, exact = recorder.memory, [recorder.read(y) for y in tensors if not is_floating(y)]
        traced = not memory.specific and not any(value.problem for value in exact)
        tape = Tape(memory.nodes, values + exact * traced)
        captured = [x for x, _ in memory.captured.values()]
        stops = [recorder.stops.get(node.outputs[0]) for node in tape.nodes]
        return _Recording(
            tape,
            list(map(Type.of, outputs)),
            next((value.problem.text for value in values if value.problem), None),
            list(dict.fromkeys(filter(None, [*stops, recorder.scalar_stop]))),
            weights,
            recorder.escape,
            bool(recorder.scalar_stop),
            recorder.random,
            memory.specific,
            orders,
            recorder.generators,
            recorder.overwritten(),
            [x if x._base is None else x._base for x in captured if x.requires_grad],
        )


def _weights(recorder: Recorder, outputs: list[Any]) -> list[float] | None:
    """1 for each output that has a gradient, else 0. None if finite differences would mislead."""
    marked = any(y.requires_grad for y in outputs)
    narrow = any(node.narrow for node in recorder.memory.nodes)
    narrow |= any(y.dtype.to_real() != torch.float64 for y in outputs)
    if narrow or (marked and (recorder.stops or recorder.scalar_stop)):
        return None  # Finite differences are upset by a cast, and ignore a `detach`.
    return [float(y.requires_grad or not marked) for y in outputs]


def _moved(point: Point, distance: float) -> Point:
    """A point nearby. Values move towards 0, unless they are near it, to stay in most domains."""
    random, inputs = np.random.default_rng(0), list(point.inputs)
    for k in point.wrt:
        x = inputs[k] if inputs[k].itemsize >= 4 else inputs[k].astype(np.float32)
        # Drawing a step for each element of a large weight would take longer than recording does.
        steps = distance * random.uniform(0.5, 1, min(x.size, 4099)).astype(np.float32)
        moved = np.where(abs(x) < distance, 1, -x) * np.resize(steps, x.shape) + x
        inputs[k] = np.asarray(moved, inputs[k].dtype)
    return point._replace(inputs=tuple(inputs))


def _hidden_dependence(first: _Recording, record: Function, point: Point) -> str | None:
    """Record again at a second point. What is really a constant is the same there."""
    if first.takes_scalars and not first.escape:
        return None  # Outside a custom Function, `item` is the user's way to stop a gradient.
    for distance in (2**-3, 2**-6):
        try:
            with warnings.catch_warnings(action="ignore"):
                second = record(_moved(point, distance))
        except Exception:  # The second point may be outside the function's domain.
            continue
        if second.problem:
            if first.escape or "outside PyTorch" in second.problem:
                return second.problem
        elif [n.functions for n in first.tape.nodes] == [n.functions for n in second.tape.nodes]:
            if first.tape.numbers() == second.tape.numbers():
                return None
            return first.escape or (
                "it uses numbers that change from call to call, and that no PyTorch operator made"
            )
    return first.escape or None


class _Traced:
    """The operator for a tape. All equal tapes get the same one, and so share their traces."""

    def __init__(self, tape: Tape, name: str, formulas: tuple[Function, ...]) -> None:
        first, *others = (partial(tape.replay, k) for k in range(tape.formulas))
        self.op = Op(name, first, formulas=(*others, *formulas))
        self.confirmed = False


_traced = lru_cache(maxsize=32)(_Traced)


def specialize(op: Op, point: Point) -> Specialized:
    """The jax.numpy operator that computes what a PyTorch one does near a point."""
    record = partial(_record, op.function, honour_detach=True)
    found = record(point)
    if op._forward_only and not any(y.active for y in found.tape.outputs):
        # Nobody checks a function without any gradient on purpose, so look past its `detach`.
        record = partial(_record, op.function, honour_detach=False)
        found = record(point)
    traced, problem = _traced(found.tape, op.name, op.formulas), found.problem
    if not problem and (found.escape or not traced.confirmed):
        problem = _hidden_dependence(found, record, point)
        traced.confirmed = not problem
    notes = ["it draws random numbers, so every run got the same seed and input layouts"]
    notes *= found.random
    if found.stops and op._forward_only and not problem:
        notes.append(
            "detach, no_grad or item stops a gradient, which was taken to be meant; the stopped "
            f"value is used{' and'.join(found.stops[:3])}"
        )
    return Specialized(
        traced.op,
        found.outputs,
        problem,
        found.weights,
        notes,
        found.parameters,
        found.random,
        partial(_matching, found, point.seed),
        "torch",
    )


def on_any_arrays(function: Function) -> Function:
    """`function`, which now also takes NumPy and JAX arrays, as the function of an `Op` must."""

    @wraps(getattr(function, "forward", function), updated=())
    def call(*inputs: Any, **params: Any) -> Any:
        if inputs and all(isinstance(x, jax.Array | np.ndarray) for x in inputs):
            return _call_in_jax(function, inputs, params)
        return function(*inputs, **params)

    return call


def _call_in_jax(function: Function, inputs: Sequence[Any], params: Mapping[str, Any]) -> Any:
    def stand_in(x: Any) -> np.ndarray:
        if not isinstance(x, jax.core.Tracer):
            return np.asarray(x)
        return np.random.default_rng(0).uniform(0.25, 0.75, x.shape).astype(x.dtype)

    arrays = tuple(map(stand_in, inputs))
    wrt = tuple(k for k, x in enumerate(arrays) if is_floating_dtype(x.dtype))
    point = Point(arrays, params, wrt, (None,) * len(arrays), 0)
    record = partial(_record, function, honour_detach=True)
    found = record(point)
    if found.specific and any(isinstance(x, jax.core.Tracer) for x in inputs):
        raise Untraceable(
            "this PyTorch function looks at the values of its inputs, so it cannot be called "
            "inside a jax.numpy definition; pass the whole definition to from_torch"
        )
    if problem := found.problem or _hidden_dependence(found, record, point):
        raise Untraceable(problem)
    with jax.enable_x64(True):
        wide = [jax.numpy.asarray(x, widen(a).dtype) for x, a in zip(inputs, arrays)]
        outputs = found.tape.replay(0, *wide)
    return outputs[0] if len(outputs) == 1 else tuple(outputs)
