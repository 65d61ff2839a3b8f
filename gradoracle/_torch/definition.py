"""Make a definition of a PyTorch function at the inputs of one call."""

import threading
import warnings
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from functools import lru_cache, partial, wraps
from typing import Any

import jax
import numpy as np

from gradoracle._core.formats import is_floating as is_floating_dtype
from gradoracle._core.formats import widen
from gradoracle._core.op import TOO_LONG, Op, Point, Specialized, Untraceable
from gradoracle._torch.inputs import LikeLeaves
from gradoracle._torch.randomness import seeded, set_random_state
from gradoracle._torch.recording import Recording, floating_outputs, record, running
from gradoracle._torch.tape import Tape
from gradoracle._torch.widening import Impatient, Widening

Function = Callable[..., Any]


def in_order(x: Any, order: Sequence[int]) -> Any:
    """A tensor that is dense in memory, with its axes in this order from the outermost."""
    if (permuted := x.permute(order)).is_contiguous():
        return x
    return permuted.contiguous().permute(np.argsort(order).tolist())


def _matching(found: Recording, seed: int, function: Function) -> Function:
    """Wrap a function to draw the recording's random numbers, and copy inputs that it changes."""

    @wraps(function, updated=())
    def call(*inputs: Any, **params: Any) -> Any:
        given = [x.clone() if k in found.overwritten else x for k, x in enumerate(inputs)]
        with ExitStack() as stack:
            if found.marks_inputs:
                stack.enter_context(LikeLeaves())
            if found.random:
                stack.enter_context(seeded(seed))
                stack.callback(set_random_state, found.generators)
                # Dropout fills its mask in memory order, so the layouts must match too.
                given = list(map(in_order, given, found.orders))
            return function(*given, **params)

    return call if found.random or found.overwritten or found.marks_inputs else function


def _run_wide(found: Recording, function: Function, point: Point, arrays: Any) -> list[np.ndarray]:
    """Run the function itself on arrays of 64 bits."""
    point = point._replace(inputs=tuple(arrays), strides=())
    with running(point) as inputs, ExitStack() as stack:
        if found.has_higher_order or found.reads:
            stack.enter_context(Impatient(found.reads))
        if found.needs_widening:
            stack.enter_context(Widening())
        result = _matching(found, point.seed, function)(*inputs, **point.params)
    outputs = floating_outputs(result)
    return [widen(np.array(y.detach().to_dense().numpy(force=True))) for y in outputs]


def _record_at_point(function: Function, point: Point, *, keeps_stops: bool) -> Recording:
    """Values that decide what is recorded, as in routing, must be PyTorch's to the last bit."""
    found = record(function, point, keeps_stops=keeps_stops)
    if found.specific and found.has_widened:
        return record(function, point, keeps_stops=keeps_stops, may_widen=False)
    return found


def _with_second_look(
    first: Recording, function: Function, point: Point, *, keeps_stops: bool
) -> Recording:
    """Record again at a second point. What is really a constant is the same there."""
    if first.problem or first.hidden:
        return first
    if keeps_stops and first.number_stop and not first.escape and any(first.marked):
        return first  # Outside a custom Function, `item` is the user's way to stop a gradient.
    seen = first.number_stop and f"a value becomes a Python number{first.number_stop}"
    seen = first.escape or seen
    # With no value seen to leave, only native code could have read one. That it does not is shown
    # once for these very lines, steps and numbers.
    cleared = _cleared(first.tape, tuple(node.origin for node in first.tape.nodes))
    if not seen and (cleared.is_set() or not first.tape.numbers):
        return first
    for distance in (2**-3, 2**-6):
        try:
            with warnings.catch_warnings(action="ignore"):
                second = record(function, point, keeps_stops=keeps_stops, distance=distance)
        except Exception:  # The second point may be outside the function's domain.
            continue
        first = first._replace(loops=first.loops or first.reads != second.reads)
        if second.problem:
            if first.escape or second.is_opaque:
                return first._replace(problem=second.problem, is_opaque=second.is_opaque)
        elif first.tape.has_steps_of(second.tape):
            if first.tape.numbers == second.tape.numbers:
                cleared.set()
                return first
            unseen = "it uses numbers that change from call to call, and that no operator made"
            if seen:
                return first._replace(hidden=seen)
            return first._replace(problem=unseen, is_opaque=True)
    return first._replace(hidden=seen)


@lru_cache(maxsize=32)
def _cleared(tape: Tape, lines: tuple[str, ...]) -> threading.Event:
    return threading.Event()


@lru_cache(maxsize=32)
def _traced(tape: Tape, name: str, formulas: tuple[Function, ...]) -> Op:
    """The operator for a tape. All equal tapes get the same one, and so share their traces."""
    first, *others = (partial(tape.replay, k) for k in range(tape.formulas))
    return Op(name, first, formulas=(*others, *formulas))


def _is_small(point: Point) -> bool:
    """Whether differences take few calls.

    Each input is measured in at most 16 groups, and a large group crosses many kinks.
    """
    sizes = [point.inputs[k].size for k in point.wrt]
    return sum(sizes) <= 512 and sum(min(size, 16) for size in sizes) <= 80


def specialize(op: Op, point: Point) -> Specialized:
    """The jax.numpy operator that computes what a PyTorch one does near a point."""
    found = _record_at_point(op.function, point, keeps_stops=op._keeps_stops)
    is_wide = all(widen(np.zeros((), x.dtype)).dtype == x.dtype for x in point.inputs)
    is_wide &= not found.narrows
    suits_differences = is_wide and not found.problem and _is_small(point)
    if suits_differences and len(found.tape.nodes) > op._most_steps:
        found = found._replace(problem=TOO_LONG)
    found = _with_second_look(found, op.function, point, keeps_stops=op._keeps_stops)
    can_run = is_wide or not (found.is_opaque or found.has_pointers)
    # Code that got an address may have computed anything, and so may a reference that leaves
    # PyTorch for good. The tape then gives not even a bound.
    is_foreign = found.has_pointers or (op._keeps_stops and not any(found.marked))
    problem = found.problem or (found.hidden if is_foreign else None) or None
    stops = found.stops + ([found.number_stop] if found.number_stop and found.hidden else [])
    is_declared = op._keeps_stops and (found.stops or found.number_stop) and any(found.marked)
    differentiated = [marked or not any(found.marked) for marked in found.marked]
    return Specialized(
        _traced(found.tape, op.name, op.formulas),
        found.outputs,
        problem,
        differentiated=None if is_declared else differentiated,
        run=partial(_run_wide, found._replace(values=[]), op.function, point) if can_run else None,
        narrows=found.narrows,
        hidden=found.hidden,
        branches=found.reads,
        loops=found.loops,
        is_wide=is_wide,
        suits_differences=suits_differences,
        differentiates=found.differentiates,
        stops=[] if op._keeps_stops else list(dict.fromkeys(stops)),
        values=found.values if stops else [],
        captured=found.captured,
        random=found.random,
        matching=partial(_matching, found._replace(values=[]), point.seed),
        framework="torch",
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
    found = _record_at_point(function, point, keeps_stops=True)
    if found.specific and any(isinstance(x, jax.core.Tracer) for x in inputs):
        raise Untraceable(
            "this PyTorch function looks at the values of its inputs, so it cannot be called "
            "inside a jax.numpy definition; pass the whole definition to from_torch"
        )
    found = _with_second_look(found, function, point, keeps_stops=True)
    if problem := found.problem or found.hidden:
        raise Untraceable(problem)
    with jax.enable_x64(True):
        wide = [jax.numpy.asarray(x, widen(a).dtype) for x, a in zip(inputs, arrays)]
        outputs = found.tape.replay(0, *wide)
    return outputs[0] if len(outputs) == 1 else tuple(outputs)
