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


def _matching(recorded: Recording, seed: int, function: Function) -> Function:
    """Wrap a function to draw the recording's random numbers, and copy inputs that it changes."""

    @wraps(function, updated=())
    def call(*inputs: Any, **params: Any) -> Any:
        given = [x.clone() if k in recorded.overwritten else x for k, x in enumerate(inputs)]
        with ExitStack() as stack:
            if recorded.seen.marks_inputs:
                stack.enter_context(LikeLeaves())
            if recorded.seen.random:
                stack.enter_context(seeded(seed))
                stack.callback(set_random_state, recorded.seen.generators)
                # Dropout fills its mask in memory order, so the layouts must match too.
                given = list(map(in_order, given, recorded.orders))
            return function(*given, **params)

    return (
        call
        if recorded.seen.random or recorded.seen.marks_inputs or recorded.overwritten
        else function
    )


def _run_wide(
    recorded: Recording, function: Function, point: Point, arrays: Any
) -> list[np.ndarray]:
    """Run the function itself on arrays of 64 bits."""
    point = point._replace(inputs=tuple(arrays), strides=())
    with running(point) as inputs, ExitStack() as stack:
        if recorded.has_higher_order or recorded.reads:
            stack.enter_context(Impatient(recorded.reads))
        if recorded.needs_widening:
            stack.enter_context(Widening())
        result = _matching(recorded, point.seed, function)(*inputs, **point.params)
    outputs = floating_outputs(result)
    return [widen(np.array(y.detach().to_dense().numpy(force=True))) for y in outputs]


def _record_at_point(function: Function, point: Point, *, keeps_stops: bool) -> Recording:
    """Values that decide what is recorded, as in routing, must be PyTorch's to the last bit."""
    recorded = record(function, point, keeps_stops=keeps_stops)
    if recorded.specific and recorded.seen.has_widened:
        return record(function, point, keeps_stops=keeps_stops, may_widen=False)
    return recorded


def _with_second_look(
    first: Recording, function: Function, point: Point, *, keeps_stops: bool
) -> Recording:
    """Record again at a second point. What is really a constant is the same there."""
    if first.problem or first.hidden:
        return first
    stop, escape = first.seen.number_stop, first.seen.escape
    if keeps_stops and stop and not escape and any(first.marked):
        return first  # Outside a custom Function, `item` is the user's way to stop a gradient.
    sign = escape or (stop and f"a value becomes a Python number{stop}")
    # With no value seen to leave, only native code could have read one. That it does not is shown
    # once for these very lines, steps and numbers.
    cleared = _cleared(first.tape, tuple(node.origin for node in first.tape.nodes))
    if not sign and (cleared.is_set() or not first.tape.numbers):
        return first
    for distance in (2**-3, 2**-6):
        try:
            with warnings.catch_warnings(action="ignore"):
                second = record(function, point, keeps_stops=keeps_stops, distance=distance)
        except Exception:  # The second point may be outside the function's domain.
            continue
        first = first._replace(loops=first.loops or first.reads != second.reads)
        if second.problem:
            if escape or second.is_opaque:
                return first._replace(problem=second.problem, is_opaque=second.is_opaque)
        elif first.tape.has_steps_of(second.tape):
            if first.tape.numbers == second.tape.numbers:
                cleared.set()
                return first
            unseen = "it uses numbers that change from call to call, and that no operator made"
            if sign:
                return first._replace(hidden=sign)
            return first._replace(problem=unseen, is_opaque=True)
    return first._replace(hidden=sign)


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
    recorded = _record_at_point(op.function, point, keeps_stops=op._keeps_stops)
    is_wide = all(widen(np.zeros((), x.dtype)).dtype == x.dtype for x in point.inputs)
    is_wide &= not recorded.narrows
    suits_differences = is_wide and not recorded.problem and _is_small(point)
    if suits_differences and len(recorded.tape.nodes) > op._most_steps:
        recorded = recorded._replace(problem=TOO_LONG)
    recorded = _with_second_look(recorded, op.function, point, keeps_stops=op._keeps_stops)
    seen, without_values = recorded.seen, recorded._replace(values=[])
    can_run = is_wide or not (recorded.is_opaque or seen.has_pointers)
    # Code that got an address may have computed anything, and so may a reference that leaves
    # PyTorch for good. The tape then gives not even a bound.
    is_foreign = seen.has_pointers or (op._keeps_stops and not any(recorded.marked))
    problem = recorded.problem or (recorded.hidden if is_foreign else None) or None
    stops = recorded.stops + ([seen.number_stop] if seen.number_stop and recorded.hidden else [])
    is_declared = op._keeps_stops and (recorded.stops or seen.number_stop) and any(recorded.marked)
    differentiated = [marked or not any(recorded.marked) for marked in recorded.marked]
    return Specialized(
        _traced(recorded.tape, op.name, op.formulas),
        recorded.outputs,
        problem,
        differentiated=None if is_declared else differentiated,
        run=partial(_run_wide, without_values, op.function, point) if can_run else None,
        narrows=recorded.narrows,
        hidden=recorded.hidden,
        branches=recorded.reads,
        loops=recorded.loops,
        is_wide=is_wide,
        suits_differences=suits_differences,
        differentiates=seen.differentiates,
        stops=[] if op._keeps_stops else list(dict.fromkeys(stops)),
        values=recorded.values if stops else [],
        captured=recorded.captured,
        random=seen.random,
        matching=partial(_matching, without_values, point.seed),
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
    recorded = _record_at_point(function, point, keeps_stops=True)
    if recorded.specific and any(isinstance(x, jax.core.Tracer) for x in inputs):
        raise Untraceable(
            "this PyTorch function looks at the values of its inputs, so it cannot be called "
            "inside a jax.numpy definition; pass the whole definition to from_torch"
        )
    recorded = _with_second_look(recorded, function, point, keeps_stops=True)
    if problem := recorded.problem or recorded.hidden:
        raise Untraceable(problem)
    with jax.enable_x64(True):
        wide = [jax.numpy.asarray(x, widen(a).dtype) for x, a in zip(inputs, arrays)]
        outputs = recorded.tape.replay(0, *wide)
    return outputs[0] if len(outputs) == 1 else tuple(outputs)
