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
from gradoracle._torch.inputs import as_input
from gradoracle._torch.randomness import RandomState, seeded, set_random_state
from gradoracle._torch.record import Recorder
from gradoracle._torch.storages import axis_order
from gradoracle._torch.tape import Tape, Type, is_floating
from gradoracle.adapters._training import leaves
from gradoracle.adapters.torch import Torch

Function = Callable[..., Any]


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
    has_widened: bool
    """Whether a 16-bit product was computed in float32, so that its last bits are not PyTorch's."""


def _record(
    function: Function,
    point: Point,
    *,
    honour_detach: bool,
    distance: float = 0,
    may_widen: bool = True,
) -> _Recording:
    """Record a function at a point, or at a distance from it."""
    with ExitStack() as stack:
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.enable_grad())
        inputs = []
        for k, (x, device) in enumerate(zip(point.inputs, point.devices)):
            strides = point.strides[k] if point.strides else None
            tensor = Torch().array(to_data(x, device=device, bits=True, strides=strides))
            inputs.append(as_input(tensor, k, differentiable=k in point.wrt, distance=distance))
        stack.enter_context(seeded(point.seed))
        if "torch._dynamo" in sys.modules:
            stack.enter_context(torch.compiler.set_stance("force_eager"))
        # cuDNN's recurrent layers are one opaque operator. The public switch may be locked.
        stack.callback(torch._C._set_cudnn_enabled, torch._C._get_cudnn_enabled())
        torch._C._set_cudnn_enabled(False)
        recorder = Recorder(inputs, honour_detach=honour_detach, may_widen=may_widen)
        orders = list(map(axis_order, inputs))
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
        captured = [each.tensor for each in memory.captured.values()]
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
            recorder.has_widened,
        )


def _record_at_point(function: Function, point: Point, *, honour_detach: bool) -> _Recording:
    """Values that decide what is recorded, as in routing, must be PyTorch's to the last bit."""
    found = _record(function, point, honour_detach=honour_detach)
    if found.specific and found.has_widened:
        return _record(function, point, honour_detach=honour_detach, may_widen=False)
    return found


def _weights(recorder: Recorder, outputs: list[Any]) -> list[float] | None:
    """1 for each output that has a gradient, else 0. None if finite differences would mislead."""
    marked = any(y.requires_grad for y in outputs)
    narrow = any(node.narrow for node in recorder.memory.nodes)
    narrow |= any(y.dtype.to_real() != torch.float64 for y in outputs)
    if narrow or (marked and (recorder.stops or recorder.scalar_stop)):
        return None  # Finite differences are upset by a cast, and ignore a `detach`.
    return [float(y.requires_grad or not marked) for y in outputs]


def _hidden_dependence(
    first: _Recording, function: Function, point: Point, *, honour_detach: bool
) -> str | None:
    """Record again at a second point. What is really a constant is the same there."""
    if first.takes_scalars and not first.escape:
        return None  # Outside a custom Function, `item` is the user's way to stop a gradient.
    for distance in (2**-3, 2**-6):
        try:
            with warnings.catch_warnings(action="ignore"):
                second = _record(function, point, honour_detach=honour_detach, distance=distance)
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
    honour_detach = True
    found = _record_at_point(op.function, point, honour_detach=honour_detach)
    if op._forward_only and not any(y.active for y in found.tape.outputs):
        # Nobody checks a function without any gradient on purpose, so look past its `detach`.
        honour_detach = False
        found = _record_at_point(op.function, point, honour_detach=honour_detach)
    traced, problem = _traced(found.tape, op.name, op.formulas), found.problem
    if not problem and (found.escape or not traced.confirmed):
        problem = _hidden_dependence(found, op.function, point, honour_detach=honour_detach)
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
    found = _record_at_point(function, point, honour_detach=True)
    if found.specific and any(isinstance(x, jax.core.Tracer) for x in inputs):
        raise Untraceable(
            "this PyTorch function looks at the values of its inputs, so it cannot be called "
            "inside a jax.numpy definition; pass the whole definition to from_torch"
        )
    if problem := found.problem or _hidden_dependence(found, function, point, honour_detach=True):
        raise Untraceable(problem)
    with jax.enable_x64(True):
        wide = [jax.numpy.asarray(x, widen(a).dtype) for x, a in zip(inputs, arrays)]
        outputs = found.tape.replay(0, *wide)
    return outputs[0] if len(outputs) == 1 else tuple(outputs)
