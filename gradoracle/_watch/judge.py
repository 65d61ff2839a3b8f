"""Judge results that were recorded, with no probes and no second set of cotangents."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch

from gradoracle import _oracle
from gradoracle._api import narrower
from gradoracle._api.call import prepare
from gradoracle._api.inputs import read_array
from gradoracle._candidate.probes import Observed
from gradoracle._candidate.runs import Runs
from gradoracle._core.answers import ELEMENT_SIGMAS, Answers, Model, Oracle, Target
from gradoracle._core.blocks import sample
from gradoracle._core.case import Case, Part
from gradoracle._core.formats import widen
from gradoracle._core.op import Specialized, Untraceable
from gradoracle._core.report import FAILURES, Report, Verdict
from gradoracle._judge.models import verdict
from gradoracle._torch import from_torch
from gradoracle._watch.results import Result
from gradoracle.adapters._torch_settings import narrowings

_PICTURE = 48
"""The most rows and columns in the picture of a tensor's errors."""


@dataclass(frozen=True, eq=False)
class _Unprobed(Case):
    """A case for which the oracle skips the second set of cotangents, which was never run."""

    def broadcast_probe(self) -> Any:
        return None


class Recorded(NamedTuple):
    """A definition, and the tensors of a call that should match it. None stands for zeros."""

    function: Callable[..., Any]
    inputs: list[Any]
    names: list[str]
    outputs: list[Any]
    cotangents: list[Any]
    gradients: dict[int, Any]
    """By the position of each input that is differentiated."""


class Judged(NamedTuple):
    """A call's report, with the arrays behind it."""

    report: Report
    got: Observed
    targets: dict[Part, Target]
    stored: tuple[Case, Any]
    random: bool

    @np.errstate(all="ignore")
    def add_to(self, result: Result, notes: list[str]) -> None:
        """Keep what the page and a fixture need. Only a failure gets the `notes`."""
        report, pairs = self.report, {}
        for part, target in self.targets.items():
            y = np.zeros(target.value.shape) if (got := self.got[part]) is None else got
            if y.shape != target.value.shape:
                continue
            pairs[part], value = (y, target), widen(sample(target.value))
            size = np.linalg.norm(value)
            error = float(np.linalg.norm(widen(sample(y)) - value) / size)
            if part.order and size > np.linalg.norm(widen(sample(target.sigma))) and error < np.inf:
                result.error = max(result.error or 0.0, error)
        if report.verdict in FAILURES:
            report, first = report._with_notes(*notes), report.findings[0]
            part = Part(first.order, first.mode, first.kind, first.wrt, first.output)
            if not result.failed:
                result.stored = self.stored
                result.picture = _picture(*pairs[part]) if part in pairs else []
        elif not report.ok:
            result.reason = f"the check was {report.verdict}: {'; '.join(report.notes)}"
        result.add(report)


def _array(tensor: Any) -> np.ndarray:
    return read_array(tensor.detach().contiguous(), "a tensor")[0]


def judge(recorded: Recorded, name: str, precision: Any) -> Judged:
    """Judge a call. Raise `Untraceable` if its definition cannot be seen through."""
    function, inputs, names, outputs, given, gradients = recorded
    cotangents = tuple(
        _array(torch.zeros_like(y) if v is None else v) for y, v in zip(outputs, given)
    )
    found: list[Specialized] = []
    whole, definition, devices = prepare(
        replace(from_torch(function), name=name),
        inputs,
        wrt=list(gradients),
        cotangents=[cotangents],
        precision=precision,
        accept=found.append,
    )
    if found[0].problem:
        raise Untraceable(found[0].problem)
    # `prepare` has rounded the cotangents to the inputs' dtypes, which the real step did not.
    whole = replace(whole, cotangents=(cotangents,), conjugate=True)
    arrays = [*outputs, *(g if g is None else g.to(inputs[k]) for k, g in gradients.items())]
    got = {part: None if y is None else _array(y) for part, y in zip(whole.parts(), arrays)}
    case = _Unprobed(**{field: getattr(whole, field) for field in Case.__dataclass_fields__})
    oracle = _oracle.answer.oracle(definition, case, _oracle.devices.choose_device(None, devices))
    targets: dict[Part, Target] = {}

    def ask(model: Model, thorough: bool) -> Answers | None:
        if model is not Model.USUAL:
            return oracle.ask(model, thorough)
        targets.clear()  # The provisional ones are as large as those that replace them.
        answers = oracle.ask(model, thorough)
        targets.update(answers.main.targets if answers else {})
        return answers

    def check(case: Case, oracle: Oracle) -> tuple[Report, Runs]:
        runs = Runs.recorded(case, oracle.shapes, got)
        return verdict(runs, oracle, "torch"), runs

    settings = partial(narrowings, lambda: function(*(x.clone() for x in inputs)))
    report = narrower.checked(case, oracle._replace(ask=ask), check, settings)
    if any(note.startswith(narrower.PASSES) for note in report.notes):
        report = _imprecise(report)
    return Judged(report._with_names(names), got, targets, (whole, definition), found[0].random)


def _imprecise(report: Report) -> Report:
    """Change every failing verdict to `imprecise`, since narrower arithmetic explains it."""

    def milder(part: Any) -> Any:
        return replace(part, verdict=Verdict.IMPRECISE) if part.verdict in FAILURES else part

    return milder(report._with_parts(milder))


def _picture(got: np.ndarray, target: Target) -> list[list[float]]:
    ratio = abs(widen(got) - target.value) / (ELEMENT_SIGMAS * target.sigma)
    ratio = np.where(np.isfinite(widen(got)), np.nan_to_num(ratio), np.inf).clip(max=1e9)
    ratio = ratio.reshape(-1, ratio.shape[-1] if ratio.ndim else 1)
    for axis, length in enumerate(ratio.shape):
        ratio = np.maximum.reduceat(ratio, range(0, length, -(-length // _PICTURE)), axis)
    return ratio.astype(float).round(2).tolist()
