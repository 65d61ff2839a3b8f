"""`search`."""

import contextlib
import inspect
import math
import re
import statistics
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from gradoracle._api.arguments import read_params, read_seed, read_whole
from gradoracle._api.binding import as_op, bind
from gradoracle._api.call import prepare as trace
from gradoracle._api.candidate import adapter_for
from gradoracle._api.compare import compare
from gradoracle._core.case import Part
from gradoracle._core.formats import parse_dtype
from gradoracle._core.op import Op, define
from gradoracle._core.report import Check, Report, Verdict, printable, worst
from gradoracle._search import describe
from gradoracle._search.explore import find_failure, shrink
from gradoracle._search.fairness import fair, with_rounded_inputs
from gradoracle._search.interrupts import remembering_interrupts
from gradoracle._search.memory import LastFailure
from gradoracle._search.sizes import Sizes
from gradoracle._search.space import Recipe, Space, read_domain
from gradoracle._search.trials import UNDEFINED, Trials
from gradoracle._search.values import Span
from gradoracle.adapters.base import Adapter

_HIDE_MASKED = ("exp", "reduce_max", "cummax", "cumlogsumexp", "top_k")
_LEAST_PASSING = 0.25
"""A search passes only if this share of the inputs that were judged passed."""


@dataclass(frozen=True, kw_only=True, repr=False)
class Found(Report):
    """The report of a search."""

    _inputs: tuple[Any, ...] = field(default=(), compare=False)
    _passed: str = field(default="", compare=False)
    """How many of the inputs passed, in words."""
    _refusals: tuple[str, ...] = field(default=(), compare=False)
    """The only notes that a pass prints, since the caller may want those inputs checked."""

    def __str__(self) -> str:
        if not self.ok:
            return super().__str__()
        typical = " at a typical input" if self.power else ""
        lines = [f"{self._headline()}, {self._passed}", self._coverage() + typical]
        return printable("\n".join([*lines, *(f"note: {note}" for note in self._refusals)]))

    @property
    def inputs(self) -> list[Any]:
        """The smallest failing input, as one NumPy array per argument. Empty without a failure."""
        return list(self._inputs)


def search(
    op: str | Op | Callable[..., Any],
    candidate: Any = None,
    *,
    shapes: Sequence[str],
    framework: str | Adapter,
    dtypes: Any = "float32",
    seed: int | None = None,
    sizes: Mapping[str, Any] | None = None,
    domain: Any = None,
    prepare: Callable[..., Sequence[Any]] | None = None,
    examples: int = 200,
    max_elements: int = 2**18,
    remember: bool = True,
    **options: Any,
) -> Found:
    """Look for the sizes and values at which a kernel's gradients are wrong.

    Args:
        op: The definition, as in `compare`.
        candidate: The function under test, as in `compare`. Default: the framework's own.
        shapes: One string per argument, such as `["n d", "d"]`. Equal names are equal sizes. An
            axis may also be a number or a formula such as `2*d`, and "" is a scalar.
        framework: A name or an `Adapter`.
        dtypes: One dtype or several, each of which gets its own search.
        seed: Default: the environment's GRADORACLE_SEED, else 0.
        sizes: For any name a size, a list or a `range` of sizes, or a formula of other names.
            Default: 1 to 65,536.
        domain: The arguments' values, as a list or by position in a dict: `(low, high)`, a `range`
            of integers, a size such as "d" for indices below it, `bool`, or None for the
            operator's own domain. An entry on its own applies to all arguments.
        prepare: Takes the drawn NumPy arrays and returns the list of inputs, where those must be
            sorted, normalised, of mixed dtypes or the like.
        examples: About how many inputs to judge in each dtype. Shrinking takes more.
        max_elements: The most elements in any one input, or array that the definition computes.
        remember: Keep a failure in the user's cache folder, and try it first the next time.
        **options: Further arguments of `compare`, such as `order`, `mode` and `params`.

    Returns:
        The `Report` of the smallest failing input, whose notes say what the failure needs and
        whose `inputs` are the arrays. Without a failure, the notes say what was covered, and the
        power is the median over the inputs that passed.

    Example:
        >>> import gradoracle, torch
        >>> gradoracle.search("sin", torch.sin, shapes=["n"], framework="torch", examples=20).ok
        True
    """
    inspect.signature(compare).bind(op, [], **options)
    if "cotangents" in options:
        raise TypeError("search draws the cotangents, since their shapes change with the inputs")
    seed, examples = read_seed(seed), read_whole("examples", examples, 1, None)
    max_elements = read_whole("max_elements", max_elements, 1, None)
    if inspect.isfunction(op):  # An `Op` is traced only once for each shape.
        op = replace(define(op), domain=())
    operator, named = as_op(op), Sizes(shapes, sizes)
    op = operator if isinstance(op, str) else op
    arguments = read_domain(operator, domain, named)
    params = {**operator._defaults, **read_params(options.get("params"))}
    adapter = adapter_for(candidate, framework, [], options.get("device"))
    chosen = list(map(parse_dtype, dtypes if isinstance(dtypes, list | tuple) else [dtypes]))
    if not chosen:
        raise ValueError("dtypes is empty, so nothing would be checked")
    check = partial(compare, candidate=candidate, framework=adapter, **options)
    blank = Found(verdict=Verdict.ERROR, op=operator.name, framework=adapter.name, seed=seed)
    blank = replace(blank, order=options.get("order", 1), params=options.get("params") or {})
    searched = []
    with remembering_interrupts() as stop:
        for dtype in chosen:
            make = partial(
                Space, named, dtype=dtype, params=params, prepare=prepare, max_elements=max_elements
            )
            space = _fitted(make, arguments, partial(_trace, op, options.get("params")))
            memory = (
                LastFailure(space, op, candidate, adapter.name, blank.order) if remember else None
            )
            stable = with_rounded_inputs(operator, space)
            earlier = memory.recall() if memory else None
            for recipe, own in [earlier, (None, seed)] if earlier else [(None, seed)]:
                trials = Trials(space, partial(fair, partial(check, seed=own), op, stable), stop)
                recipe = recipe or find_failure(trials, examples, seed) or trials.lasting_damage()
                if recipe and trials(recipe).fails:
                    recipe = shrink(trials, recipe)
                    if memory:
                        memory.keep(recipe, own)
                    return _failure(trials, recipe, blank)
            searched.append(trials)
    return _summary(searched, blank)


def _trace(op: Any, params: Any, inputs: list[Any]) -> Any:
    with bind(op, inputs, None) as bound:
        return trace(bound.op, bound.inputs, params=params, accept=lambda _: None).definition


def _fitted(make: Callable[..., Space], arguments: list[Any], traced: Callable[..., Any]) -> Space:
    """Build the space, with what tracing the definition on a few small inputs can tell."""

    def arrays_in(inputs: list[Any]) -> list[int]:
        steps = traced(inputs)._program.steps
        return [max(math.prod(type.shape), 1) for step in steps for type in step.types]

    space = make(arguments)
    # If those do not fit the definition, only the inputs count toward the budget.
    with contextlib.suppress(Exception):
        definition = traced(space.inputs(space.recipe([4] * len(space.names))))
        hides = any(step.name in _HIDE_MASKED for step in definition._program.steps)
        traits = {"elementwise": definition.elementwise}
        traits["maskable"] = hides and not definition.elementwise
        space = make([a._replace(**traits) if isinstance(a, Span) else a for a in arguments])
        space.measure_growth(arrays_in)
    return space


def _failure(trials: Trials, recipe: Recipe, blank: Found) -> Found:
    trial, inputs = trials(recipe), tuple(trials.space.inputs(recipe))
    notes = [describe.needs(trials, recipe)]
    if trial.report is None:
        arrays = [x for x in inputs if hasattr(x, "shape")]
        found = replace(blank, dtypes=tuple(str(x.dtype) for x in arrays), _inputs=inputs)
        notes.append(f"the kernel crashed with {describe.reason(trial)}")
        return replace(found, shapes=tuple(tuple(x.shape) for x in arrays), notes=tuple(notes))
    code = re.sub(
        "(?m)^# inputs, and any cotangents.*$",
        "inputs = found.inputs  # `found` is what search returned.",
        trial.report.reproducer,
    )
    changed = {"notes": (*notes, *trial.report.notes), "reproducer": code}
    return Found(**{**vars(trial.report), **changed}, _inputs=inputs)


def _summary(searched: list[Trials], blank: Found) -> Found:
    """One report for searches without a failure. Each of its checks adds up those that passed."""
    verdicts, notes, refusals = [], [], []
    parts: dict[Part, list[Check]] = {}
    for trials in searched:
        done = list(trials.done.values())
        if not done:
            limit = f"max_elements={trials.space.max_elements}"
            raise ValueError(f"no shapes that are allowed have sizes from 1 and fit in {limit}")
        if all(t.outcome == UNDEFINED for t in done) and done[0].error:
            raise done[0].error
        passed = [t.report for t in done if t.report is not None and t.report.ok]
        unsure = sum(t.outcome == Verdict.INCONCLUSIVE for t in done)
        enough = passed and len(passed) >= _LEAST_PASSING * (len(passed) + unsure)
        short = Verdict.INCONCLUSIVE if unsure else Verdict.UNSUPPORTED
        verdicts.append(Verdict.PASS if enough else short)
        notes += describe.coverage(trials)
        refusals += describe.refusals(trials)
        for check in (check for report in passed for check in report.checks):
            parts.setdefault(check._part, []).append(check)
    checks = []
    for group in parts.values():
        size, checked = sum(c.size for c in group), sum(c.checked for c in group)
        power, single = _median(c.power for c in group), _median(c.element_power for c in group)
        checks.append(
            replace(group[0], size=size, checked=checked, power=power, element_power=single)
        )
    dtypes = tuple(trials.space.dtype.name for trials in searched)
    found = replace(blank, verdict=worst(verdicts), checks=tuple(checks), notes=(*notes, *refusals))
    outcomes = [trial.outcome for trials in searched for trial in trials.done.values()]
    count = f"for {outcomes.count(Verdict.PASS):,} of {len(outcomes):,} inputs"
    count += f" in {', '.join(dtypes)}"
    return replace(found, dtypes=dtypes, _passed=count, _refusals=tuple(refusals))


def _median(powers: Iterable[float | None]) -> float | None:
    known = [power for power in powers if power is not None]
    return statistics.median_high(known) if known else None
