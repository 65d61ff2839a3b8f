"""Judge results that were recorded, with no probes and no second set of cotangents."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch

from gradoracle import _oracle
from gradoracle._api.call import prepare
from gradoracle._api.inputs import copy_of
from gradoracle._candidate import results
from gradoracle._core.arrays import Array
from gradoracle._core.blocks import BLOCK, blocks
from gradoracle._core.case import Case
from gradoracle._core.op import Specialized, Untraceable
from gradoracle._core.report import FAILURES, Report, Verdict
from gradoracle._core.thresholds import ELEMENT_SIGMAS
from gradoracle._diagnosis.window import Window
from gradoracle._driver.check import report_on
from gradoracle._judge.summary import Summary
from gradoracle._torch import from_torch
from gradoracle._watch.results import Result
from gradoracle.adapters._torch_settings import narrowings

_PICTURE = 48
"""The most rows and columns in the picture of a tensor's errors."""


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
    summaries: dict[results.Result, Summary]
    stored: tuple[Case, Any]
    random: bool

    @np.errstate(all="ignore")
    def add_to(self, result: Result, notes: list[str]) -> None:
        """Keep what the page and a fixture need. Only a failure gets the `notes`."""
        report = self.report
        for own, summary in self.summaries.items():
            if own.part.order and (piece := summary.window):
                first = piece.block(blocks(piece.value.shape, BLOCK)[0])
                window = Window.of(own.got, replace(summary, window=first))
                resolved = np.linalg.norm(window.nearest) > np.linalg.norm(window.sigma)
                if resolved and window.relative_error < np.inf:
                    result.error = max(result.error or 0.0, window.relative_error)
        if report.verdict in FAILURES:
            report, part = report._with_notes(*notes), report.findings[0]._part
            if not result.failed:
                result.stored = self.stored
                windows = [Window.of(r.got, s) for r, s in self.summaries.items() if r.part == part]
                result.picture = _picture(windows[0]) if windows else []
        elif not report.ok:
            result.reason = f"the check was {report.verdict}: {'; '.join(report.notes)}"
        result.add(report)


def judge(recorded: Recorded, name: str, precision: Any) -> Judged:
    """Judge a call. Raise `Untraceable` if its definition cannot be seen through."""
    function, inputs, names, outputs, given, gradients = recorded
    found: list[Specialized] = []
    case, definition, devices = prepare(
        replace(from_torch(function), name=name),
        inputs,
        wrt=list(gradients),
        precision=precision,
        accept=found.append,
        on_device=True,
    )
    if problem := found[0].problem or found[0].hidden:
        raise Untraceable(problem)

    def array(tensor: Any) -> Array:
        return copy_of(tensor.detach().contiguous(), "a tensor", None, case.device).array

    cotangents = tuple(
        array(torch.zeros_like(y) if v is None else v) for y, v in zip(outputs, given)
    )
    case = replace(case, cotangents=(cotangents,), conjugate=True)
    device = _oracle.devices.choose_device(None, devices)
    oracle = _oracle.answer.oracle(definition, case, device, second_set=False)
    settings = partial(narrowings, lambda: function(*(x.clone() for x in inputs)))
    observed = results.Results(case, oracle.shapes, "torch", settings)
    tensors = [*outputs, *(g if g is None else g.to(inputs[k]) for k, g in gradients.items())]
    got = {part: None if y is None else array(y) for part, y in zip(case.parts(), tensors)}
    for part, y in got.items():
        observed.add(results.Result(part, y, run=got))
    report, summaries, passing = report_on(observed, oracle)
    report = _imprecise(report) if passing else report
    return Judged(report._with_names(names), summaries, (case, definition), found[0].random)


def _imprecise(report: Report) -> Report:
    """Change every failing verdict to `imprecise`, since narrower arithmetic explains it."""

    def milder(part: Any) -> Any:
        return replace(part, verdict=Verdict.IMPRECISE) if part.verdict in FAILURES else part

    return milder(report._with_parts(milder))


def _picture(window: Window) -> list[list[float]]:
    ratio = (window.ratio / ELEMENT_SIGMAS).clip(max=1e9).reshape(window.got.shape)
    ratio = ratio.reshape(-1, ratio.shape[-1] if ratio.ndim else 1)
    for axis, length in enumerate(ratio.shape):
        ratio = np.maximum.reduceat(ratio, range(0, length, -(-length // _PICTURE)), axis)
    return ratio.astype(float).round(2).tolist()
