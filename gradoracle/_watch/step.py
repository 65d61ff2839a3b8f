"""Judge the `.grad` of every parameter against the gradient of one plain loss."""

import math
from collections.abc import Callable
from dataclasses import replace
from numbers import Real
from typing import Any, NamedTuple

import torch
from tqdm import tqdm

from gradoracle._api.call import ReadFromOutside
from gradoracle._core.answers import Answers
from gradoracle._core.case import Part
from gradoracle._core.op import Untraceable
from gradoracle._core.precision import parse_precision
from gradoracle._core.report import Check, Report, Verdict, worst
from gradoracle._torch.definition import in_order
from gradoracle._torch.higher_order import uncompiled
from gradoracle._torch.randomness import seeded
from gradoracle._torch.storages import axis_order
from gradoracle._watch import models, ranks, story
from gradoracle._watch.gather import Whole, gathered
from gradoracle._watch.intercept import unobserved
from gradoracle._watch.judge import Defined, Judged, define, judge
from gradoracle._watch.replay import Reads
from gradoracle._watch.results import Result

_NOT_GIVEN = "loss must compute its result from the model that it is given, with grad enabled"
_REPEAT = (
    "check_step cannot repeat the step: {}. Switch that off in both models, as eval() does, or let "
    "the step and the loss each begin with the same torch.manual_seed and run the same batch."
)


class _Loss:
    """The plain loss as a function of the parameters, with each distinct tensor as one input."""

    def __init__(self, loss: Callable[[Any], Any], plain: Any, whole: Whole) -> None:
        self.loss, self.plain, self.values = loss, plain, whole.values
        self.places = [place for place in models.places(plain) if place[0] in whole.values]
        self.slots = {name: table[key] for name, table, key in self.places}
        parameters = [name for name, x in self.slots.items() if isinstance(x, torch.nn.Parameter)]
        firsts = {
            id(whole.values[name]): name for name in reversed([*whole.gradients, *parameters])
        }
        self.names = [name for name in parameters if firsts[id(whole.values[name])] == name]
        self.inputs = [whole.values[name] for name in self.names]
        self.depths: dict[str, float] = {}
        """For each parameter, how much the loss has computed before it first reads it."""

    def _install(self, given: tuple[Any, ...]) -> dict[str, Any]:
        inputs, made = {id(x): y for x, y in zip(self.inputs, given)}, dict[int, Any]()
        first = {}
        for name, x in self.slots.items():
            value, device = self.values[name], None if x.is_meta else x.device
            y = inputs[id(value)] if id(value) in inputs else value.clone()
            y = y.to(device=device, dtype=x.dtype)
            y = in_order(y, axis_order(x))  # A module may rely on the layout of its parameters.
            if id(x) not in made:
                made[id(x)], first[id(x)] = y, value
            elif name in self.names and value is not first[id(x)]:
                # The model holds two copies of a tied parameter. Each needs the whole gradient.
                made[id(x)] = made[id(x)] + (y - y.detach())
        for name, table, key in self.places:
            table[key] = made[id(self.slots[name])]
        return {name: made[id(x)] for name, x in self.slots.items()}

    def __call__(self, *given: Any) -> Any:
        with models.alone(self.plain):
            installed = self._install(given)
            with Reads() as reads:
                result = self.loss(self.plain)
        if not (torch.is_tensor(result) and result.is_floating_point() and result.numel() == 1):
            shown = (
                f"one of shape {list(result.shape)}" if torch.is_tensor(result) else repr(result)
            )
            raise TypeError(f"loss must return a real tensor with one element, not {shown:.80}")
        self.depths = {name: reads.seen.get(id(x), [-1])[0] for name, x in installed.items()}
        if not result.requires_grad:
            raise ValueError(_NOT_GIVEN)
        return result.reshape(())

    def changes_itself(self) -> bool:
        """Whether a second call gives another loss, because the first has changed a buffer."""
        with uncompiled(), torch.enable_grad(), models.alone(self.plain):
            losses = []
            for is_fresh in True, True, False:
                if is_fresh:
                    self._install(
                        tuple(x.clone().requires_grad_(x.is_floating_point()) for x in self.inputs)
                    )
                with seeded(0):
                    losses.append(self.loss(self.plain).item())
        return losses[0] == losses[1] != losses[2]


class _Share(NamedTuple):
    """What one rank has found."""

    judged: Judged
    depths: dict[str, float]
    values: dict[str, str]
    gradients: dict[str, str]
    """Both as digests, by the first name of each parameter and of those tied to it."""


def _digest(x: Any) -> str:
    wide = torch.promote_types(x.dtype, torch.float32)
    return repr((x.sum(dtype=wide).item(), torch.linalg.vector_norm(x, dtype=wide).item()))


def _active_dropout(model: Any) -> set[str]:
    found = ((path, models.layers(module)[-1]) for path, module in models.modules(model))
    kind = torch.nn.modules.dropout._DropoutNd
    return {path for path, x in found if isinstance(x, kind) and x.training and x.p > 0}


def _define(model: Any, loss: _Loss, wrt: list[int], precision: Any) -> Defined:
    # FSDP computes with copies of the parameters, in the dtypes of its policy.
    policies = [record.mp_policy for _, record in models.sharded_parameters(model)]
    dtypes = [dtype for each in policies for dtype in (each.param_dtype, each.reduce_dtype)]
    hint = "pass a model of plain PyTorch, for one device, as reference="
    try:
        defined = define(loss, "step", loss.inputs, dtypes, wrt=wrt, precision=precision, seed=0)
    except Untraceable as error:
        raise ValueError(f"the loss cannot be traced: {error.problem or error}; {hint}") from None
    except ranks.Communicates as error:
        raise ValueError(f"the loss must run on one rank alone, but {error}; {hint}") from None
    except ReadFromOutside:
        raise ValueError(_NOT_GIVEN) from None
    if defined.is_random:
        again = define(loss, "step", loss.inputs, wrt=wrt, seed=1)
        if again.call.definition.op is not defined.call.definition.op:
            raise ValueError(_REPEAT.format("the loss depends on random numbers, as in dropout"))
    return defined


def _judge_own(model: Any, loss: _Loss, whole: Whole, scale: float, precision: Any) -> _Share:
    got = {k: whole.gradients[name] for k, name in enumerate(loss.names) if name in whole.gradients}
    if not got:
        return _Share(
            Judged(Report(verdict=Verdict.PASS, op="step", framework="torch"), {}, {}), {}, {}, {}
        )
    total, hidden = sum(g.numel() for g in got.values()) + 1, True if ranks.own() else None
    with tqdm(desc="gradoracle", total=total, unit_scale=True, leave=False, disable=hidden) as bar:

        def advance(piece: Answers | None) -> None:
            if piece is None:
                bar.reset()
            else:
                bar.update(sum(target.value.size for target in piece.main.targets.values()))

        defined = _define(model, loss, list(got), precision)
        is_short = torch.tensor(scale).bfloat16().item() == scale
        cotangent = torch.tensor(
            scale, dtype=torch.bfloat16 if is_short else torch.float64, device="cpu"
        )
        parts = {Part(1, "reverse", "input", k): g for k, g in got.items()}
        judged = judge(defined, loss.names, [[cotangent]], parts, advance)
    if judged.report.findings:
        if dropout := sorted(_active_dropout(model) - _active_dropout(loss.plain)):
            raise ValueError(_REPEAT.format(f"dropout was on in {story.listed(dropout)}"))
        if loss.changes_itself():
            raise ValueError(_REPEAT.format("each call changes a buffer that the loss depends on"))
        if defined.is_random:
            note = "the loss draws random numbers, and the step must have drawn the very same"
            judged = judged._replace(report=judged.report._with_notes(note))
    firsts = {id(x): name for name, x in reversed(loss.slots.items())}
    tied = {name: firsts[id(loss.slots[name])] for name in whole.gradients}
    values = {tied[name]: _digest(whole.values[name]) for name in tied}
    gradients = {tied[name]: _digest(g) for name, g in whole.gradients.items()}
    unequal = {name: gradients[tied[name]] for name in tied}
    return _Share(judged._replace(stored=None), loss.depths, values, unequal | gradients)


def _unequal(digests: list[dict[str, str]]) -> list[str]:
    names = dict.fromkeys(name for own in digests for name in own)
    return [name for name in names if len({own[name] for own in digests if name in own}) > 1]


def _merged(shares: list[_Share], scale: float) -> tuple[Report, dict[str | None, Judged]]:
    """One report with the worst rank's result for each parameter, and that rank's own for each."""
    checks: dict[str | None, Check] = {}
    sources: dict[str | None, Judged] = {}
    for share in shares:
        for check in share.judged.report.checks:
            old = checks.get(check.name)
            if not old or worst([old.verdict, check.verdict]) is not old.verdict:
                checks[check.name], sources[check.name] = check, share.judged
    if not checks:
        raise ValueError("the model has no parameter that requires grad")
    depths = {name: depth for share in shares for name, depth in share.depths.items()}
    names = sorted(checks, key=lambda name: -depths[str(name)])
    findings = [x for name in names for x in sources[name].report.findings if x.name == name]
    ordered, verdict = [checks[name] for name in names], worst(x.verdict for x in checks.values())
    reports = [share.judged.report for share in shares if share.judged.report.checks]
    notes = [note for report in reports for note in report.notes]
    if findings:
        notes[:0] = story.tell(
            ordered,
            findings,
            ranks=len(shares),
            scale=scale,
            unequal_gradients=_unequal([share.gradients for share in shares]),
            unequal_values=_unequal([share.values for share in shares]),
        )
    if (
        0
        < len(failing := [str(k) for k, x in enumerate(shares) if not x.judged.report.ok])
        < len(shares)
    ):
        notes.append(f"of the {len(shares)} ranks, all pass but {story.listed(failing)}")
    parts: Any = {"findings": tuple(findings), "checks": tuple(ordered)}
    return replace(reports[0], verdict=verdict, notes=tuple(dict.fromkeys(notes)), **parts), sources


def _by_module(plain: Any, report: Report, sources: dict[str | None, Judged]) -> list[Result]:
    """The result of each module's own parameters, for the page."""
    results = {p: Result(p, type(models.layers(x)[-1]).__name__) for p, x in models.modules(plain)}
    for position, check in enumerate(reversed(report.checks)):
        result = results[str(check.name).rpartition(".")[0]]
        findings = tuple(found for found in report.findings if found.name == check.name)
        own = Report(
            verdict=check.verdict,
            op=result.kind,
            framework="torch",
            findings=findings,
            checks=(check,),
        )
        sources[check.name]._replace(report=own).add_to(result)
        result.position = position
    return list(results.values())


def _require_valid(
    model: Any, loss: Any, reference: Any, gather: Any, scale: Any, precision: Any
) -> None:
    models.layers(model if reference is None else reference), models.layers(model)
    parse_precision(precision)
    if not callable(loss):
        raise TypeError(f"loss must be a function that takes the plain model, not {loss!r:.80}")
    if gather is not None and not callable(gather):
        raise TypeError(f"gather must be a function of a name and a tensor, not {gather!r:.80}")
    scale = scale.item() if torch.is_tensor(scale) and scale.numel() == 1 else scale
    if not (isinstance(scale, Real) and math.isfinite(scale) and scale):
        raise ValueError(f"scale must be a finite number other than 0, not {scale!r:.80}")


def check(
    model: Any, loss: Any, reference: Any, gather: Any, scale: Any, precision: Any
) -> tuple[Report, list[Result]]:
    """Do the work of `check_step`. Every rank gets the same report, or an exception."""
    with unobserved():
        ranks.together(lambda: _require_valid(model, loss, reference, gather, scale, precision))
        plain = models.layers(model if reference is None else reference)[-1]
        whole, scale = gathered(model, plain, gather), float(scale)
        shares = ranks.together(
            lambda: _judge_own(model, _Loss(loss, plain, whole), whole, scale, precision)
        )
    report, sources = _merged(shares, scale)
    return report, _by_module(plain, report, sources)
