"""Turn the segment of a call into a function, with the inputs and outputs that are to be judged."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple

import torch

from gradoracle._torch.higher_order import uncompiled
from gradoracle._watch import ranks, replay
from gradoracle._watch.backward import Segment
from gradoracle._watch.calls import ModuleCall, Saved, tensors
from gradoracle._watch.judge import define
from gradoracle._watch.results import Unchecked

Values = Mapping[Saved, Any]


class Plan(NamedTuple):
    """What to compare. Both functions take a value for each input, and give the outputs."""

    definition: Callable[[Values], list[Any]]
    real: Callable[[Values], list[Any]]
    inputs: dict[Saved, str]
    values: dict[Saved, Any]
    outputs: list[Saved]
    """Each with the value that the call gave, if that is known."""


def drawn(like: Any, seed: int) -> Any:
    """A cotangent with random signs, and sizes from 0.5 to 0.9."""
    v = torch.rand(like.shape, generator=torch.Generator().manual_seed(seed), device="cpu") - 0.5
    return (0.8 * v + 0.5 * v.sign()).to(like)


def fresh(values: Values) -> tuple[list[Any], dict[Saved, Any]]:
    """New leaves with these values, and copies of them, which a forward may change in place."""
    leaves = [value.detach().requires_grad_(bool(x.edge)) for x, value in values.items()]
    return leaves, {x: leaf.clone() for x, leaf in zip(values, leaves)}


def _own_tensors(call: ModuleCall) -> dict[Any, Saved]:
    results = (y for operation in reversed(call.operations) for y in operation.results.values())
    return {y.edge: y for y in results}


def _by_operations(segment: Segment, values: Values, results: dict[Any, Any]) -> Plan:
    call, own = segment.call, _own_tensors(segment.call)
    wanted = [own[edge] for edge in sorted(segment.exits.keys() & own.keys())]
    read = {x for each in replay.needed(call, wanted) for x in tensors(each.given).values()}
    inputs = {x: name for x, name in (call.names | call.reads).items() if x in read}
    function = partial(replay.repeat, call, wanted)
    outputs = [Saved(results.get(y.edge), y.edge) for y in wanted]
    return Plan(function, function, inputs, {x: values[x] for x in inputs}, outputs)


def _by_forward(segment: Segment, values: Values, modules: Mapping[str, Any]) -> Plan:
    """Run the definition once, to see which inputs it reads and which outputs it computes."""
    call, given = segment.call, fresh(values)[1]
    with uncompiled(), replay.Reads() as reads:
        found = replay.forward(call, modules, given)
    handed, entries = call.outputs(), {x.edge for x in call.names}
    is_cut, outputs = not any(saved.edge for saved in handed.values()), dict[Any, Any]()
    for place, saved in handed.items():
        if (y := found.get(place)) is None or saved.edge in outputs:
            continue
        edge = saved.edge
        if is_cut and y.requires_grad and not place[0]:
            # No cotangent reaches this result, and any will show the missing gradient.
            segment.cotangents[edge := (-1, len(outputs))] = drawn(y, 0)
        elif y.requires_grad != bool(edge) and edge not in segment.exits:
            raise Unchecked("it and its definition differ in whether a tensor is detached")
        if edge and not (edge in entries and torch.equal(y, values[saved])):
            outputs[edge] = place, Saved(values.get(saved), edge)
    places, results = [place for place, _ in outputs.values()], [y for _, y in outputs.values()]
    read = reads.seen.keys() | {id(found[place]) for place in places}
    inputs = {
        x: call.names[x] for x in call.names if id(given[x]) in read or x.edge in segment.entries
    }

    def run(modules: Mapping[str, Any], given: Values) -> list[Any]:
        found = replay.forward(call, modules, {**values, **given})
        return [found[place] for place in places]

    def repeat(given: Values) -> list[Any]:
        wanted = [_own_tensors(call)[y.edge] for y in results if y.edge in segment.exits]
        made = iter(replay.repeat(call, wanted, {**values, **given}))
        return [next(made) if y.edge in segment.exits else y.value for y in results]

    real = repeat if call.is_complete else partial(run, segment.modules)
    return Plan(partial(run, modules), real, inputs, {x: values[x] for x in inputs}, results)


def _require_no_cut(segment: Segment, values: Values) -> None:
    """Raise `Untraceable` if something that a module hands on was computed outside PyTorch."""
    call = segment.call

    def function(*given: Any) -> list[Any]:
        made = replay.forward(call, segment.modules, {**values, **dict(zip(call.names, given))})
        return [given[wrt[0]], *(made[place] for place in call.outputs() if place in made)]

    if wrt := [k for k, x in enumerate(call.names) if x.edge]:
        # Where stops are kept, values that leave for NumPy count as one.
        define(function, "a module", [values[x] for x in call.names], keeps_stops=False, wrt=wrt)


def _is_whole(tensor: Any) -> bool:
    """A result that is yet to be summed over the ranks may need a mask that only serves once."""
    return tensor is not None and not any(x.is_partial() for x in getattr(tensor, "placements", ()))


def plan_for(segment: Segment, references: Mapping[str, Any] | None) -> Plan:
    """Choose how a call is replayed, or raise `Unchecked`. `references` are modules by path."""
    call, modules = segment.call, references or segment.modules
    by_forward = bool(call.own and references) or not call.is_complete
    may_be_cut = call.has_ended and call.may_be_cut and not references
    # Every rank gathers the same DTensors, before anything can go wrong on one of them alone.
    saved = [*call.reads]
    if by_forward or may_be_cut:
        saved += [*call.names, *(y for y in call.outputs().values() if _is_whole(y.value))]
    values = {x: ranks.whole(x.value) for x in dict.fromkeys(saved)}
    results = {edge: segment.values.get(edge) for edge in segment.exits}
    results = {edge: ranks.whole(y) for edge, y in results.items() if _is_whole(y)}
    if segment.problem:
        raise Unchecked(segment.problem)
    if may_be_cut:
        _require_no_cut(segment, values)
    if not by_forward:
        return _by_operations(segment, values, results)
    if not call.own:
        raise Unchecked(f"the code that begins{call.line} changes a tensor through a view")
    if not call.has_ended:
        raise Unchecked("it runs a backward pass before it returns, so its forward cannot be rerun")
    if call.path not in modules:
        raise Unchecked("the reference has no module at this path")
    return _by_forward(segment, values, modules)
