"""Judge each rank's `.grad`s against the gradient of one plain loss, and join the reports."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import replace
from numbers import Real
from typing import Any, NamedTuple

import torch
from tqdm import tqdm

from gradoracle._core.answers import Answers, Oracle, Question
from gradoracle._core.case import Part
from gradoracle._core.precision import parse_precision
from gradoracle._core.report import Cause, Check, Report, worst
from gradoracle._torch.modules import listed
from gradoracle._watch import models, ranks, story
from gradoracle._watch.gather import Whole, gathered
from gradoracle._watch.intercept import unobserved
from gradoracle._watch.judge import Judged, judge
from gradoracle._watch.loss import Loss
from gradoracle._watch.results import ModuleResult

_NOT_FROM_ROUTING = {Cause.MISSING, Cause.SCALE, Cause.SIGN}


class _Share(NamedTuple):
    """What one rank has found."""

    judged: Judged
    depths: dict[str, int]
    digests: dict[str, tuple[str, str]]
    """Those of each parameter's value and gradient, also under the names that are tied to it."""


def _digest(x: Any) -> str:
    wide = torch.promote_types(x.dtype, torch.float32)
    return repr((x.sum(dtype=wide).item(), torch.linalg.vector_norm(x, dtype=wide).item()))


def _judged(loss: Loss, got: dict[int, Any], scale: float, precision: Any) -> Judged:
    cotangent = torch.tensor(scale, dtype=torch.float64, device="cpu")
    cotangent = cotangent.bfloat16() if cotangent.bfloat16() == cotangent else cotangent
    has_halves = any(x.element_size() == 2 for x in loss.inputs)
    total, hidden = sum(g.numel() for g in got.values()) + 1, True if ranks.own() else None
    with tqdm(desc="gradoracle", total=total, unit_scale=True, leave=False, disable=hidden) as bar:

        def counted(pieces: Iterable[Answers]) -> Iterator[Answers]:
            bar.reset()
            for piece in pieces:
                bar.update(sum(target.value.size for target in piece.main.targets.values()))
                yield piece

        def asking(oracle: Oracle, question: Question) -> Iterator[Answers] | None:
            # Over a whole model, 16-bit sums would explain nearly any fault. Only one that has
            # 16-bit tensors may have them unknown to its author.
            is_wide = not any(format and format.is_half for format in question.precision[:2])
            sums = question.precision.accumulate
            if sums and sums.is_half and is_wide and not (precision or has_halves):
                return None
            return None if (pieces := oracle.ask(question)) is None else counted(pieces)

        defined = loss.define(list(got), precision)
        parts = {Part(1, "reverse", "input", k): g for k, g in got.items()}
        judged = judge(defined, loss.names, [[cotangent]], parts, asking)._replace(stored=None)
    if defined.is_random and judged.report.findings:
        note = "the loss draws random numbers, and the step must have drawn the very same"
        return judged._replace(report=judged.report._with_notes(note))
    return judged


def _share(loss: Loss, whole: Whole, scale: float, precision: Any) -> _Share | None:
    gradients = whole.gradients
    if not (got := {k: gradients[name] for k, name in enumerate(loss.names) if name in gradients}):
        return None
    judged = _judged(loss, got, scale, precision)
    causes = {found.cause for found in judged.report.findings}
    if causes:
        loss.require_repeatable()
    if causes - _NOT_FROM_ROUTING and loss.routing and loss.routing.was_needed:
        loss.routing = None  # The step may have rounded otherwise, and so chosen other experts.
        judged = _judged(loss, got, scale, precision)
    own = {id(loss.slots[n]): (_digest(whole.values[n]), _digest(g)) for n, g in gradients.items()}
    digests = {name: own[id(x)] for name, x in loss.slots.items() if id(x) in own}
    return _Share(judged, loss.depths, digests)


def _merged(by_rank: list[_Share | None], scale: float) -> tuple[Report, dict[Any, Judged]]:
    """One report with the worst rank's result for each parameter, and that rank's own for each."""
    if not (shares := [share for share in by_rank if share]):
        raise ValueError("the model has no parameter that requires grad")
    checks: dict[Any, Check] = {}
    sources: dict[Any, Judged] = {}
    for share in shares:
        for check in share.judged.report.checks:
            old = checks.get(check.name)
            if not old or worst([old.verdict, check.verdict]) is not old.verdict:
                checks[check.name], sources[check.name] = check, share.judged
    names = sorted(checks, key=lambda name: -shares[0].depths[name])
    findings = tuple(x for name in names for x in sources[name].report.findings if x.name == name)
    ordered = tuple(checks[name] for name in names)
    digests = {n: [share.digests[n] for share in shares if n in share.digests] for n in names}
    notes = story.tell(ordered, findings, digests, ranks=len(by_rank), scale=scale)
    failing = [str(k) for k, share in enumerate(by_rank) if share and not share.judged.report.ok]
    if 0 < len(failing) < len(by_rank):
        notes.append(f"of the {len(by_rank)} ranks, all pass but {listed(failing)}")
    notes += dict.fromkeys(note for share in shares for note in share.judged.report.notes)
    report = replace(shares[0].judged.report, verdict=worst(check.verdict for check in ordered))
    return replace(report, findings=findings, checks=ordered, notes=tuple(notes)), sources


def _by_module(plain: Any, report: Report, sources: dict[Any, Judged]) -> list[ModuleResult]:
    """The result of each module's own parameters, for the page."""
    results = models.empty_results(models.modules(plain))
    for k, check in enumerate(report.checks):
        result = results[str(check.name).rpartition(".")[0]]
        findings = tuple(found for found in report.findings if found.name == check.name)
        own = Report(verdict=check.verdict, op=result.kind, framework="torch", checks=(check,))
        sources[check.name]._replace(report=replace(own, findings=findings)).add_to(result)
        result.position = len(report.checks) - k
    return list(results.values())


def check(
    model: Any, loss: Any, reference: Any, gather: Any, scale: Any, precision: Any
) -> tuple[Report, list[ModuleResult]]:
    """Do the work of `check_step`. Every rank gets the same report, or an exception."""
    plain = model if reference is None else reference
    scale = scale.item() if torch.is_tensor(scale) and scale.numel() == 1 else scale

    def require_valid() -> None:
        models.layers(model), models.layers(plain), parse_precision(precision)
        if not callable(loss):
            raise TypeError(f"loss must be a function of the plain model, not {loss!r:.80}")
        if gather is not None and not callable(gather):
            raise TypeError(f"gather must be a function of a name and a tensor, not {gather!r:.80}")
        if not (isinstance(scale, Real) and math.isfinite(scale) and scale):
            raise ValueError(f"scale must be a finite number other than 0, not {scale!r:.80}")

    with unobserved():
        ranks.together(require_valid)
        plain, scale = models.unwrapped(plain), float(scale)
        whole = gathered(model, plain, gather)
        function = Loss(loss, model, plain, whole)
        shares = ranks.together(lambda: _share(function, whole, scale, precision))
    report, sources = _merged(shares, scale)
    return report, _by_module(plain, report, sources)
