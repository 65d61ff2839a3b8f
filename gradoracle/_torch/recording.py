"""Record a PyTorch function once, at a point or near it, and sum up what was seen."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import torch

from gradoracle._core.arrays import to_data
from gradoracle._core.op import Point
from gradoracle._torch import place_of
from gradoracle._torch.exits import Conduct
from gradoracle._torch.higher_order import Inlining, uncompiled
from gradoracle._torch.inputs import LikeLeaves, as_input
from gradoracle._torch.lines import where_raised
from gradoracle._torch.randomness import seeded, set_random_state
from gradoracle._torch.record import AtenRecorder, cannot_record
from gradoracle._torch.storages import axis_order
from gradoracle._torch.tape import Obstacle, Tape, Type, Value, is_floating
from gradoracle.adapters._training import leaves
from gradoracle.adapters.torch import Torch


class Recording(NamedTuple):
    """A tape, and what else one run has shown about a function."""

    tape: Tape
    outputs: list[Type]
    marked: list[bool]
    """Which of the floating outputs require grad."""
    values: list[Any]
    """Those outputs, if a stop was ignored."""
    problem: str | None
    """Why the tape does not give the outputs."""
    is_opaque: bool
    """Whether that is because of code outside PyTorch."""
    hidden: str
    """Says which of the tape's constants depend on the inputs, if any are known to."""
    stops: list[str]
    """The lines that stop the gradient of a tensor on the tape."""
    seen: Conduct
    reads: int
    """How many numbers Python has read, to branch on them or to compute with them."""
    loops: bool
    specific: bool
    narrows: bool
    """Whether a step or an output has a narrower dtype than the inputs."""
    needs_widening: bool
    has_higher_order: bool
    orders: list[Any]
    """The order in memory of each input's axes."""
    overwritten: list[int]
    captured: dict[Any, bool]
    """As in `Specialized`."""


@contextmanager
def running(point: Point, distance: float = 0) -> Iterator[list[Any]]:
    """Yield the tensors of a point, or of one at a distance, with PyTorch set up to run on them."""
    with ExitStack() as stack:
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.enable_grad())
        inputs = []
        for k, (x, device) in enumerate(zip(point.inputs, point.devices)):
            strides = point.strides[k] if point.strides else None
            tensor = Torch().array(to_data(x, device=device, bits=True, strides=strides))
            inputs.append(as_input(tensor, k, differentiable=k in point.wrt, distance=distance))
        stack.enter_context(uncompiled())
        # cuDNN's recurrent layers are one opaque operator. The public switch may be locked.
        stack.callback(torch._C._set_cudnn_enabled, torch._C._get_cudnn_enabled())
        torch._C._set_cudnn_enabled(False)
        yield inputs


def _all_outputs(result: Any) -> list[Any]:
    if not (tensors := leaves(result)) or not all(map(torch.is_tensor, tensors)):
        raise TypeError(f"the PyTorch function must return tensors, not {result!r:.80}")
    return tensors


def floating_outputs(result: Any) -> list[Any]:
    """The floating-point tensors in what a function returns."""
    return list(filter(is_floating, _all_outputs(result)))


def record(
    function: Callable[..., Any],
    point: Point,
    *,
    keeps_stops: bool,
    distance: float = 0,
    may_widen: bool = True,
) -> Recording:
    """Record a function. An exception reaches the caller only if a plain call raises it too."""
    with running(point, distance) as inputs, seeded(point.seed), ExitStack() as stack:
        recorder = AtenRecorder(inputs, keeps_stops=keeps_stops, may_widen=may_widen)
        orders = list(map(axis_order, inputs))
        stack.callback(recorder.memory.restore)
        stack.callback(set_random_state, recorder.seen.generators)
        try:
            with recorder.recording():
                result = function(*inputs, **point.params)
            if not (text := recorder.failure):
                return _summed_up(recorder, _all_outputs(result), orders)
        except Exception as error:
            if distance:
                raise
            text = recorder.failure or cannot_record(f"what runs{where_raised(error)}", error)
    with running(point) as inputs, seeded(point.seed), Inlining(), LikeLeaves():
        tensors = _all_outputs(function(*inputs, **point.params))
    recorder.seen.random = True  # Nothing is known of the rest of the function.
    return _summed_up(recorder, tensors, orders, Obstacle(text, opaque=True))


def _output_values(recorder: AtenRecorder, outputs: list[Any]) -> list[Value]:
    """As in PyTorch's gradcheck, an output that does not require grad has none, if another does."""
    if recorder.keeps_stops or not any(y.requires_grad for y in outputs):
        return list(map(recorder.read, outputs))
    return [
        recorder.read(y)
        if y.requires_grad
        else recorder.without_gradient(y, recorder.memory.read(y))
        for y in outputs
    ]


def _summed_up(
    recorder: AtenRecorder, tensors: list[Any], orders: list[Any], failure: Obstacle | None = None
) -> Recording:
    memory, exits = recorder.memory, recorder.exits
    outputs = list(filter(is_floating, tensors))
    values = [memory.unknown(failure)] if failure else _output_values(recorder, outputs)
    # Indices that PyTorch's own run has fixed would hold a kernel to its way of breaking ties.
    exact = [recorder.read(y) for y in tensors if not failure and not is_floating(y)]
    traced = not memory.specific and not any(value.problem for value in exact)
    tape = Tape(memory.nodes, values + exact if traced else values)
    problem = memory.value(*values).problem
    made = [node.outputs[0] for node in tape.nodes]
    # What comes before an unknown step is not on the tape, though the outputs may need it.
    lines = recorder.stops.values() if problem else map(recorder.stops.get, made)
    stops = list(dict.fromkeys(filter(None, lines)))
    captured = [each.tensor for each in memory.captured.values()]
    captured += [x._base for x in captured if x._base is not None]
    casts = [node.outputs[0] for node in memory.nodes if node.narrow]
    narrows = any(y.active or recorder.keeps_stops for y in casts)  # The others are constants.
    narrows |= any(recorder.is_narrow(y.dtype) for y in outputs)
    is_wide = all(dtype.to_real() == torch.float64 for dtype in recorder.dtypes)
    ignores_stop = not recorder.keeps_stops and (stops or recorder.seen.number_stop)
    return Recording(
        tape=tape,
        outputs=list(map(Type.of, outputs)),
        marked=[y.requires_grad for y in outputs],
        values=[y.detach() for y in outputs] if ignores_stop else [],
        problem=problem and problem.text,
        is_opaque=bool(problem and problem.opaque),
        hidden=next(filter(None, map(recorder.frozen.get, made)), ""),
        stops=stops,
        seen=recorder.seen,
        reads=sum(map(len, exits.reads.values())),
        loops=exits.ends_a_loop(),
        specific=memory.specific,
        narrows=narrows,
        needs_widening=narrows or not is_wide or recorder.has_conventions,
        has_higher_order=exits.has_inlined,
        orders=orders,
        overwritten=[] if failure else recorder.overwritten(),
        captured={place_of(x): x.requires_grad for x in captured},
    )
