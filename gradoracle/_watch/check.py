"""Turn a recorded call into a function, its inputs and its results, and have those judged."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch

from gradoracle._core.op import Untraceable
from gradoracle._watch.calls import Place, Saved
from gradoracle._watch.graph import Segment
from gradoracle._watch.judge import Recorded, judge
from gradoracle._watch.replay import Reads, replay
from gradoracle._watch.results import Result, Unchecked

_LARGE_TABLE = 2**20
"""An embedding with this many elements is cut down to the rows that were looked up."""


class _Plan(NamedTuple):
    inputs: list[Saved]
    outputs: list[Place]
    half: str | None
    repeats: bool
    """Whether the definition gave the very values that the call did."""


def _plan(segment: Segment, modules: Mapping[str, Any]) -> _Plan:
    """Run the definition once, to see which inputs it reads and which outputs it computes."""
    # A forward may change its inputs in place, so it gets copies of all but its parameters.
    values = {
        x: x.value.detach().requires_grad_()
        if x.edge and isinstance(x.value, torch.nn.Parameter)
        else x.value.detach().requires_grad_(bool(x.edge)).clone()
        for x in segment.inputs
    }
    with Reads() as reads:
        found = replay(segment.call, modules, values)
    outputs: dict[Saved, Place] = {}
    severed = not any(saved.edge for saved in segment.outputs.values())
    for place, saved in segment.outputs.items():
        y, own = found.get(place), segment.owns(saved)
        if y is None:
            if own and saved.edge in segment.cotangents:
                raise Unchecked("it returns, or gives a child, a tensor that its definition lacks")
        elif severed and y.requires_grad and not place[0]:
            # The module has cut this result off from the graph, so no cotangent reaches it.
            # Any made-up cotangent will show the missing gradient.
            outputs.setdefault(saved, place)
            segment.cotangents[saved] = torch.linspace(0.5, 1.5, y.numel()).to(y).view(y.shape)
        elif not own and y.requires_grad != bool(saved.edge):
            raise Unchecked("it and its definition differ in whether a tensor is detached")
        elif own or (saved.edge and not torch.equal(y, saved.value)):
            outputs.setdefault(saved, place)
    read = reads.seen.keys() | {id(found[place]) for place in outputs.values()}
    inputs = [x for x, value in values.items() if id(value) in read or x.edge in segment.touched]
    repeats = all(torch.equal(found[place], saved.value) for saved, place in outputs.items())
    return _Plan(inputs, list(outputs.values()), reads.half, repeats)


def _require_evidence(segment: Segment) -> None:
    if segment.problem:
        raise Unchecked(segment.problem)
    if not all(v.isfinite().all() for v in segment.cotangents.values()):
        raise Unchecked("its cotangent is not finite, so look at the modules that follow it")
    if segment.steps and not any(v.any() for v in segment.cotangents.values()):
        raise Unchecked("its cotangent is zero, which would hide any fault")
    for x, name in segment.inputs.items():
        if isinstance(x.value, torch.nn.Parameter) and x.value._version != x.version:
            raise Unchecked(f"{name} was changed in place after the call began")


@torch.enable_grad()
def check(segment: Segment, modules: Mapping[str, Any], precision: Any, result: Result) -> None:
    """Add a call's report to `result`, or raise `Unchecked`. `modules` are the definitions."""
    empty = segment.cotangents and not any(v.numel() for v in segment.cotangents.values())
    if empty and not any(g.any() for g in segment.gradients.values()):
        return  # As for an expert that was sent no token.
    _require_evidence(segment)
    if (module := modules.get(result.path)) is None:
        raise Unchecked("the reference has no module at this path")
    plan, is_own = _plan(segment, modules), module is segment.call.module
    if not plan.outputs:
        return

    def function(*given: Any) -> list[Any]:
        others = {x: x.value.detach() for x in segment.inputs}
        found = replay(segment.call, modules, others | dict(zip(plan.inputs, given)))
        return [found[place] for place in plan.outputs]

    outputs = [segment.outputs[place] for place in plan.outputs]
    wanted = {k: x for k, x in enumerate(plan.inputs) if x.edge and x.edge not in segment.unwanted}
    if precision is None and any(x.value.element_size() > 2 for x in wanted.values()):
        precision = plan.half  # Under autocast, a float32 weight has a 16-bit gradient.
    recorded = Recorded(
        function,
        [x.value.detach() for x in plan.inputs],
        [segment.inputs[x] for x in plan.inputs],
        [y.value for y in outputs],
        [segment.cotangents.get(y.edge or y) for y in outputs],
        {k: segment.gradients.get(x.edge) for k, x in wanted.items()},
    )
    try:
        smaller = _looked_up(recorded, module)
        judged = smaller and judge(smaller, result.kind, precision)
        if not judged or not judged.report.ok:
            judged = judge(recorded, result.kind, precision)
    except Untraceable as error:
        hint = (
            "pass a plain model as reference=" if is_own else "the reference must be plain PyTorch"
        )
        raise Unchecked(f"{error.problem or error}; {hint}") from None
    if not plan.repeats and any(not found.order for found in judged.report.findings):
        if is_own:
            raise Unchecked("its forward gives other values when it is run again")
        if judged.random:
            raise Unchecked("it may draw other random numbers than its reference; turn dropout off")
    notes = [f"the inputs are, in order: {', '.join(recorded.names)}"]
    if custom := sorted({step.name() for step in segment.steps if hasattr(step, "_forward_cls")}):
        notes.append(f"its custom backward passes are {', '.join(custom)}")
    judged.add_to(result, notes)


def _looked_up(recorded: Recorded, module: Any) -> Recorded | None:
    """A large embedding without the rows that were not read, if their gradient is rightly 0."""
    plain = getattr(module.forward, "__func__", None) is torch.nn.Embedding.forward
    if not plain or module.max_norm is not None or recorded.names[1:] != ["weight"]:
        return None
    (tokens, table), gradient = recorded.inputs, recorded.gradients.get(1)
    rows, numbers = tokens.unique(return_inverse=True)
    if table.numel() < _LARGE_TABLE or gradient is None:
        return None
    if gradient.count_nonzero() != gradient[rows].count_nonzero():
        return None
    padding = next((k for k, row in enumerate(rows.tolist()) if row == module.padding_idx), None)

    def function(numbers: Any, table: Any) -> Any:
        by_count = module.scale_grad_by_freq
        return torch.nn.functional.embedding(numbers, table, padding, scale_grad_by_freq=by_count)

    inputs = [numbers, table[rows]]
    return recorded._replace(function=function, inputs=inputs, gradients={1: gradient[rows]})
