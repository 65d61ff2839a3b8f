"""Turn a call into a `Case`: check its arguments, trace its definition, and draw cotangents."""

import math
import re
from collections.abc import Callable, Collection
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from gradoracle import _oracle
from gradoracle._api import black_box, vectors
from gradoracle._api.arguments import (
    MAX_ORDER,
    MODES,
    check_signature,
    read_params,
    read_seed,
    read_whole,
    read_wrt,
)
from gradoracle._api.inputs import as_list, copy_of, device_of, shardings_of, size_of
from gradoracle._candidate.frameworks import owner
from gradoracle._catalogue import is_listed
from gradoracle._core import arrays as kinds
from gradoracle._core import memory
from gradoracle._core.case import Arrays, Case
from gradoracle._core.formats import is_floating
from gradoracle._core.op import Op, Point, Specialized, Untraceable
from gradoracle._core.precision import parse_precision
from gradoracle._core.report import first_line
from gradoracle._torch import place_of
from gradoracle.adapters.base import Adapter

Accept = Callable[[Specialized], None]

_COPIES = 10
"""How many copies of its inputs and outputs a check may hold: its own, the kernel's in each layout,
and the gradients under each probe."""


class ReadFromOutside(ValueError):
    """A definition reads some of its inputs from a closure or a module."""

    def __init__(self, name: str, positions: list[int]) -> None:
        super().__init__(
            f"{name} reads input {positions[0]} from outside its arguments in a way that cannot be "
            "varied; use the argument, and make any view of it inside the function"
        )
        self.positions = positions


class Call(NamedTuple):
    """A call whose arguments are valid. `definition` is its traced jax.numpy function."""

    case: Case
    definition: "_oracle.definition.Definition"
    devices: tuple[str | None, ...]
    """The device that each input came from."""


def prepare(
    op: Op,
    inputs: Any,
    *,
    order: Any = 1,
    mode: Any = "reverse",
    params: Any = None,
    wrt: Any = None,
    cotangents: Any = None,
    precision: Any = None,
    strict: bool = False,
    seed: Any = None,
    in_place: bool = False,
    asked: frozenset[str] = frozenset(),
    adapter: Adapter | None = None,
    ones: bool = False,
    max_order: int = MAX_ORDER,
    device: Any = None,
    on_device: bool = False,
    accept: Accept | None = None,
    lendable: Collection[int] = (),
) -> Call:
    """Build a call's `Case`. Missing cotangents are drawn from the seed, or are 1 with `ones`.

    `accept` is told what a definition that must see the inputs has turned out to be. Without it,
    one that is random or cannot be traced is an error. With it, the latter is traced as a stand-in
    that has only the right shapes. With `on_device`, a large case keeps its arrays in JAX, on
    the device that the oracle will use. `ReadFromOutside` is raised for any input that is
    `lendable`, and that the definition reads other than as its argument.
    """
    order = read_whole("order", order, 0 if ones else 1, max_order)
    if mode not in MODES:
        raise ValueError(f"mode must be 'reverse', 'forward' or 'both', not {mode!r}")
    if mode == "forward" and cotangents is not None:
        raise ValueError("cotangents apply to reverse mode; forward mode draws its tangents")
    precision = parse_precision(precision).name
    seed, given, params = 0 if ones else read_seed(seed), as_list(inputs), read_params(params)
    check_signature(op, given, params)

    def home_for(elements: int, size: int, what: str) -> str | None:
        home = None
        if on_device and elements >= kinds.LARGE:
            shared = adapter.device if adapter else None
            home = _oracle.devices.choose_device(device, map(device_of, given), shared).name
        memory.require(
            _COPIES * size, home, f"checking {op.name} on {what} of {elements:,} elements"
        )
        return home

    sizes = list(map(size_of, given))
    home = home_for(sum(count for count, _ in sizes), sum(size for _, size in sizes), "inputs")
    read = [
        copy_of(x, f"input {i}", adapter, home, integers=op._takes_integers(i))
        for i, x in enumerate(given)
    ]
    arrays = tuple(copy.array for copy in read)
    positions, strides = read_wrt(wrt, arrays), tuple(copy.strides for copy in read if home)
    devices = tuple(copy.device for copy in read)
    point = Point(arrays, params, positions, devices, seed, strides, shardings_of(given), order)
    in_torch = bool(adapter and adapter.name == "torch") and not is_listed(op)
    definition, found = _define(op, point, given, accept, lendable, in_torch=in_torch)

    def slot(x: Any) -> vectors.Slot:
        return (arrays[0].shape if definition.elementwise else x.shape), x.dtype.kind == "c"

    dtypes = [x.dtype for x in arrays if is_floating(x.dtype)]
    wrt_slots = [slot(arrays[i]) for i in positions]
    output_slots = list(map(slot, definition.outputs))
    slots = [] if mode == "forward" else [wrt_slots if k else output_slots for k in range(order)]
    elements = sum(math.prod(shape) for shape, _ in output_slots)
    home = home_for(elements, elements * min(dtype.itemsize for dtype in dtypes), "outputs") or home
    source = vectors.ones if ones else vectors.drawn(seed, 0, dtypes, home)
    cotangents = vectors.for_all_outputs(cotangents, found.differentiated)
    reverse = vectors.complete(cotangents, slots, source, dtypes, home)
    if found.values and reverse and cotangents is None:
        outputs = (copy_of(y, "an output", None, home).array for y in found.values)
        reverse = (tuple(map(vectors.leaning_towards, outputs, reverse[0])), *reverse[1:])
    forward = [] if mode == "reverse" else [wrt_slots] * order
    case = Case(
        op=op.name,
        inputs=arrays,
        params=params,
        defaults=op._defaults,
        wrt=positions,
        order=order,
        cotangents=reverse,
        tangents=vectors.complete(None, forward, vectors.drawn(seed, 1, dtypes, home), dtypes),
        outputs=len(definition.outputs),
        elementwise=definition.elementwise,
        conjugate=bool(adapter and adapter.conjugate),
        precision=precision,
        strict=bool(strict),
        seed=seed,
        in_place=bool(in_place),
        asked=asked,
        integers=definition.integers,
        narrows=definition.narrows,
        aliases=_aliases(given),
        device=home,
        strides=strides,
    )
    return Call(case, definition, devices)


def _aliases(given: list[Any]) -> tuple[tuple[int, ...], ...]:
    places: dict[int, list[int]] = {}
    for i, x in enumerate(given):
        if hasattr(x, "dtype"):
            places.setdefault(id(x), []).append(i)
    return tuple(tuple(group) for group in places.values() if len(group) > 1)


def _define(
    op: Op,
    point: Point,
    given: list[Any],
    accept: Accept | None,
    lendable: Collection[int],
    *,
    in_torch: bool,
) -> tuple["_oracle.definition.Definition", Specialized]:
    """Trace an operator. A JAX function that cannot be taken as it is gets replayed."""
    replay, failure = _oracle.replay.specialize, None
    try:
        if op._specialize:
            return _specialize(op, point, given, accept, lendable)
        definition = _trace(op, point.inputs, dict(point.params), in_torch=in_torch)
        if is_listed(op) or not _oracle.replay.needs_replay(definition.jaxpr):
            return definition, Specialized(op)
    except (TypeError, ValueError) as error:
        is_final = is_listed(op) or op.elementwise or isinstance(error, Untraceable)
        if is_final or op._specialize not in (None, replay):
            raise
        failure = error
    try:
        op = replace(op, _specialize=partial(replay, replays=True))
        return _specialize(op, point, given, accept, lendable)
    except Exception as error:
        raise (error if failure is None or isinstance(error, Untraceable) else failure) from None


def _specialize(
    op: Op, point: Point, given: list[Any], accept: Accept | None, lendable: Collection[int]
) -> tuple["_oracle.definition.Definition", Specialized]:
    """Trace an operator that must first see the inputs."""
    assert op._specialize
    tensors = {i: given[i] for i in point.wrt if owner(given[i]) == "torch"}
    places = {i: place_of(x) for i, x in tensors.items() if x.requires_grad}
    found = op._specialize(op, point)
    # What is read without its gradient, as through `.data`, may also be a constant made earlier.
    read = [i for i, place in places.items() if place in found.captured]
    if read := [i for i in read if found.captured[places[i]] or i in lendable]:
        raise ReadFromOutside(op.name, read)
    if found.random and not accept and not found.problem:
        raise ValueError(f"{op.name} draws random numbers; make them an input, as a mask can be")
    if found.hidden and not accept:
        found = found._replace(problem=found.hidden)
    if not found.problem:
        try:
            params = point.params if op.formulas or found.framework == "jax" else {}
            definition = _trace(found.op, point.inputs, dict(params))
        except Untraceable as error:
            found = found._replace(problem=str(error))
    if found.problem:
        black_box.admit(op, found, point, allowed=bool(accept))
        stand_in = Op(op.name, lambda *xs: [_filled(xs[point.wrt[0]], y) for y in found.outputs])
        definition = _trace(stand_in, point.inputs, {})
    if accept:
        accept(found._replace(values=()))
    return definition, found


def _filled(x: Any, like: Any) -> Any:
    return x.real.sum() * np.ones(like.shape, like.dtype)


def _trace(
    op: Op, arrays: Arrays, params: dict[str, Any], *, in_torch: bool = False
) -> "_oracle.definition.Definition":
    try:
        definition = _oracle.definition.trace(op, arrays, params)
    except Untraceable:
        raise
    except (TypeError, ValueError, IndexError, AttributeError, RuntimeError) as error:
        hint = ". If it is written in PyTorch, wrap it in gradoracle.from_torch."
        hint = hint if in_torch else ""
        reason = first_line(error) + hint
        if re.search("Tracer|traced array|ShapedArray", f"{type(error).__name__} {reason}"):
            raise TypeError(
                f"{op.name} must be written in jax.numpy, with jnp.where for branches on values (a "
                f"framework's function goes in candidate=): {reason}"
            ) from error
        if isinstance(error, AttributeError | RuntimeError):
            if hint:
                raise TypeError(f"{op.name} failed as a jax.numpy function: {reason}") from error
            raise
        shapes = ", ".join(str(x.shape) for x in arrays)
        options = f" and params {params}" if params else ""
        raise ValueError(
            f"{op.name} does not fit inputs of shapes {shapes}{options}: {reason}"
        ) from error
    if not definition.outputs:
        raise ValueError(f"nothing to differentiate: {op.name} returns no floating-point array")
    return definition
