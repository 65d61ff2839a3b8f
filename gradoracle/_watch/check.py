"""Judge the gradients that one call produced, against its own forward or its reference's."""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import torch

from gradoracle import _oracle
from gradoracle._api.call import prepare
from gradoracle._api.inputs import read_array
from gradoracle._candidate.runs import Runs
from gradoracle._core.answers import ELEMENT_SIGMAS, Answers, Model, Target
from gradoracle._core.blocks import sample
from gradoracle._core.case import Case, Part
from gradoracle._core.formats import widen
from gradoracle._core.op import Specialized, Untraceable
from gradoracle._core.report import Report
from gradoracle._judge.models import verdict
from gradoracle._torch import from_torch
from gradoracle._watch.calls import Place, Saved
from gradoracle._watch.graph import Segment
from gradoracle._watch.replay import Reads, replay
from gradoracle._watch.results import FAILING, Result, Unchecked

_PICTURE = 48
"""The most rows and columns in the picture of a tensor's errors."""


@dataclass(frozen=True, eq=False)
class _Unprobed(Case):
    """A case for which the oracle skips the second set of cotangents, which was never run."""

    def broadcast_probe(self) -> Any:
        return None


class _Plan(NamedTuple):
    inputs: list[Saved]
    outputs: list[Place]
    half: str | None
    repeats: bool
    """Whether the definition gave the very values that the call did."""


def _plan(segment: Segment, module: Any) -> _Plan:
    """Run the definition once, to see which inputs it reads and which outputs it computes."""
    # A forward may change its inputs in place, so it gets copies of all but its parameters.
    values = {
        x: x.value.detach().requires_grad_()
        if x.edge and isinstance(x.value, torch.nn.Parameter)
        else x.value.detach().requires_grad_(bool(x.edge)).clone()
        for x in segment.inputs
    }
    with Reads() as reads:
        found = replay(segment.call, module, values)
    outputs: dict[Saved, Place] = {}
    for place, saved in segment.outputs.items():
        y, own = found.get(place), segment.owns(saved)
        if y is None:
            if own and saved.edge in segment.cotangents:
                raise Unchecked("it hands on a tensor that its definition does not")
        elif y.requires_grad and not saved.edge:
            raise Unchecked("it hands on a tensor without a gradient where its definition has one")
        elif own or (saved.edge and not torch.equal(y, saved.value)):
            outputs.setdefault(saved, place)
    read = reads.seen.keys() | {id(found[place]) for place in outputs.values()}
    inputs = [x for x, value in values.items() if id(value) in read or x.edge in segment.touched]
    repeats = all(torch.equal(found[place], saved.value) for saved, place in outputs.items())
    return _Plan(inputs, list(outputs.values()), reads.half, repeats)


def _array(tensor: Any) -> np.ndarray:
    return read_array(tensor.detach().contiguous(), "a tensor")[0]


@torch.enable_grad()
def check(segment: Segment, reference: Any, precision: Any, result: Result) -> None:
    """Add a call's report to `result`, or raise `Unchecked`."""
    if segment.problem:
        raise Unchecked(segment.problem)
    if not all(v.isfinite().all() for v in segment.cotangents.values()):
        raise Unchecked("its cotangent is not finite, so look at the modules that follow it")
    if segment.steps and not any(v.any() for v in segment.cotangents.values()):
        raise Unchecked("its cotangent is zero, which would hide any fault")
    for x, name in segment.inputs.items():
        if isinstance(x.value, torch.nn.Parameter) and x.value._version != x.version:
            raise Unchecked(f"{name} was changed in place after the call began")
    module = segment.call.module if reference is None else reference
    plan = _plan(segment, module)
    if not plan.outputs:
        return

    def function(*given: Any) -> list[Any]:
        others = {x: x.value.detach() for x in segment.inputs}
        found = replay(segment.call, module, others | dict(zip(plan.inputs, given)))
        return [found[place] for place in plan.outputs]

    specialized: list[Specialized] = []
    function.__name__ = result.kind
    outputs = [segment.outputs[place] for place in plan.outputs]
    cotangents = tuple(
        _array(segment.cotangents.get(y.edge) if y.edge in segment.cotangents else _zeros(y))
        for y in outputs
    )
    wrt = [k for k, x in enumerate(plan.inputs) if x.edge and x.edge not in segment.unwanted]
    if precision is None and any(plan.inputs[k].value.element_size() > 2 for k in wrt):
        precision = plan.half  # Under autocast, a float32 weight has a 16-bit gradient.
    try:
        case, definition, devices = prepare(
            from_torch(function),
            [x.value.detach() for x in plan.inputs],
            wrt=wrt,
            cotangents=[cotangents],
            precision=precision,
            accept=specialized.append,
        )
    except Untraceable as error:
        problem = str(error).partition("definition: ")[2].partition(". Write one")[0]
        raise Unchecked(_opaque(problem or str(error), reference)) from None
    if specialized[0].problem:
        raise Unchecked(_opaque(specialized[0].problem, reference))
    case = replace(case, cotangents=(cotangents,), conjugate=True)
    gradients = [segment.gradients.get(plan.inputs[k].edge) for k in wrt]
    arrays = [y.value for y in outputs]
    arrays += [g if g is None else g.to(plan.inputs[k].value) for k, g in zip(wrt, gradients)]
    observed = {p: None if y is None else _array(y) for p, y in zip(case.parts(), arrays)}
    report, targets = _judged(case, definition, devices, observed)
    if not plan.repeats and any(not found.order for found in report.findings):
        if reference is None:
            raise Unchecked("its forward gives other values when it is run again")
        if specialized[0].random:
            raise Unchecked("it may draw other random numbers than its reference; turn dropout off")
    names = [segment.inputs[x] for x in plan.inputs]
    _add(result, _named(report, names), targets, observed, (case, definition))


def _zeros(saved: Saved) -> Any:
    return torch.zeros_like(saved.value)


def _opaque(problem: str, reference: Any) -> str:
    if reference is None:
        return f"{problem}; pass a plain model as reference="
    return f"its reference cannot be seen through: {problem}"


def _judged(
    case: Case, definition: Any, devices: Any, observed: dict[Part, Any]
) -> tuple[Report, dict[Part, Target]]:
    """Judge recorded results, and also return the targets that they were held to."""
    case = _Unprobed(**{name: getattr(case, name) for name in Case.__dataclass_fields__})
    oracle = _oracle.answer.oracle(definition, case, _oracle.devices.choose_device(None, devices))
    targets: dict[Part, Target] = {}

    def ask(model: Model, thorough: bool) -> Answers | None:
        answers = oracle.ask(model, thorough)
        if answers and model is Model.USUAL:
            targets.update(answers.main.targets)
        return answers

    runs = Runs.recorded(case, oracle.shapes, observed)
    return verdict(runs, oracle._replace(ask=ask), "torch"), targets


def _named(report: Report, names: list[str]) -> Report:
    def named(parts: tuple[Any, ...]) -> tuple[Any, ...]:
        return tuple(p if p.wrt is None else replace(p, name=names[p.wrt]) for p in parts)

    notes = (*report.notes, *[f"the inputs are, in order: {', '.join(names)}"] * (not report.ok))
    return replace(
        report, findings=named(report.findings), checks=named(report.checks), notes=notes
    )


@np.errstate(all="ignore")
def _add(
    result: Result, report: Report, targets: dict[Part, Target], got: dict[Part, Any], stored: Any
) -> None:
    """Keep what the page and a fixture need of a call, so that its arrays can be freed."""
    pairs = {
        part: (np.zeros(target.value.shape) if got[part] is None else got[part], target)
        for part, target in targets.items()
        if got[part] is None or got[part].shape == target.value.shape
    }
    for part, (y, target) in pairs.items():
        value = widen(sample(target.value))
        error = np.linalg.norm(widen(sample(y)) - value) / np.linalg.norm(value)
        resolved = np.linalg.norm(value) > np.linalg.norm(widen(sample(target.sigma)))
        if part.order and resolved and np.isfinite(error):
            result.error = max(result.error or 0.0, float(error))
    if report.verdict in FAILING and not result.failed:
        result.stored, first = stored, report.findings[0]
        part = Part(first.order, first.mode, first.kind, first.wrt, first.output)
        result.picture = _picture(*pairs[part]) if part in pairs else []
    elif not report.ok and report.verdict not in FAILING:
        result.reason = f"the check was {report.verdict}: {report.notes[0]}"
    result.add(report)


def _picture(got: np.ndarray, target: Target) -> list[list[float]]:
    ratio = abs(widen(got) - target.value) / (ELEMENT_SIGMAS * target.sigma)
    ratio = np.where(np.isfinite(widen(got)), np.nan_to_num(ratio), np.inf).clip(max=1e9)
    ratio = ratio.reshape(-1, ratio.shape[-1] if ratio.ndim else 1)
    for axis, length in enumerate(ratio.shape):
        ratio = np.maximum.reduceat(ratio, range(0, length, -(-length // _PICTURE)), axis)
    return ratio.astype(float).round(2).tolist()
