"""The oracle's entry points: `oracle` for `compare`, and `values` for `reference`."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial

import numpy as np

from gradoracle._core import arrays
from gradoracle._core.answers import Answers, Drifts, Expected, Oracle, Question, signal
from gradoracle._core.arrays import Place
from gradoracle._core.blocks import block_size, blocks, sample
from gradoracle._core.case import Case, Part
from gradoracle._core.formats import TF32, widen
from gradoracle._core.thresholds import ELEMENT_SIGMAS
from gradoracle._derivatives.definition import Definition, Derivatives
from gradoracle._graph.settings import own_settings
from gradoracle._oracle import effort, passes, targets
from gradoracle._oracle.blocks import Joined, flattened, map_blocks
from gradoracle._oracle.devices import CPU, Device
from gradoracle._oracle.problem import Care, Problem
from gradoracle._oracle.subgradients import sampling
from gradoracle._rounding.sums import PRODUCTS, SUMS

_JUMPS = {"ceil", "division", "floor", "round"}
_MAX_RELATIVE_ERROR, _MAX_ABSOLUTE_ERROR = 1e-4, 1e-9
"""`reference` gives NaN where it has fewer than four sure digits, unless, as at a root, the bound
is below the second share of the cotangents or of the other elements."""


@contextmanager
def _oracle_settings() -> Iterator[None]:
    with own_settings(), np.errstate(all="ignore"):
        yield


def oracle(
    definition: Definition, case: Case, device: Device = CPU, *, second_set: bool = True
) -> Oracle:
    """Return an `Oracle` that answers on demand.

    Raise now if the definition has no derivative, or needs more memory than the budget. Without
    `second_set`, as for the recorded calls of a model, it gives no `Answers.broadcast`.
    """
    derivatives = definition.derivatives(case)
    problem = Problem(derivatives, case, case.claimed, *device, is_one_of_many=not second_set)
    probe = case.broadcast_probe() if case.cotangents and second_set else None
    if effort.is_large(problem):
        with _oracle_settings():
            problems = _problems(replace(problem, care=Care.QUICK), probe)
            passes.require_memory(problems, passes.Options(flip=True), whole=False)
    shapes = list(map(problem.shape, case.parts()[: case.outputs]))
    return Oracle(shapes, partial(_ask, problem, probe))


def _ask(problem: Problem, probe: Case | None, question: Question) -> Iterable[Answers] | None:
    if question.precision != problem.precision and not _changes_bounds(problem, question):
        return None
    care = Care.THOROUGH if question.thorough else Care.QUICK
    problem = replace(problem, precision=question.precision, care=care)
    if problem.derivatives.elementwise and problem.case.device and not question.whole:
        return _in_blocks(problem, probe, question)
    if effort.is_large(problem) and not question.whole:
        return _in_pieces(problem, probe, question)
    return map(whole, [problem], [probe])


def _changes_bounds(problem: Problem, question: Question) -> bool:
    """Whether another precision is worth a try."""
    names, asked = problem.derivatives.program.names(), question.precision
    # In tf32 a quotient of 400 may be off by one. That is a wrong answer, not an imprecise one.
    if asked.compute is TF32 and names & _JUMPS:
        return False
    matters = (names, names & PRODUCTS, names & SUMS, names & PRODUCTS)
    return any(
        steps and new is not old for steps, new, old in zip(matters, asked, problem.precision)
    )


def whole(problem: Problem, probe: Case | None = None) -> Answers:
    """Answer for all of every part at once. `probe` has the second set of cotangents."""
    if not problem.derivatives.elementwise:
        return _answer(problem, probe)
    if problem.case.device:
        problem = replace(problem, case=problem.case.on_host())
        probe = probe and probe.on_host()
    shape = problem.case.inputs[0].shape
    main, broadcast = Joined(shape), Joined(shape)
    raveled = flattened(replace(problem, case=probe)) if probe else None

    def work(place: slice, block: Problem) -> str:
        is_all = block.case.inputs[0].size == problem.case.inputs[0].size
        own = raveled.subset(place) if raveled and not is_all else raveled
        found = _answer(block, own.case if own else None)
        main.add(place, found.main)
        if found.broadcast:
            gradients = {p: target for p, target in found.broadcast.targets.items() if p.order}
            broadcast.add(place, replace(found.broadcast, targets=gradients))
        return found.device

    device, *_ = map_blocks(problem, work, passes.block_size(problem))
    first = _with_drifts(main.expected(), _slopes(problem))
    return Answers(first, _with_values(broadcast.expected(), first) if probe else None, device)


@_oracle_settings()
def _slopes(problem: Problem) -> dict[Part, Drifts]:
    """The drifts of an elementwise problem, whose σ needs no runs, from runs of some elements.

    Higher orders get none, since their formulas, and so the errors that they share, vary too much.
    """
    parts = [part for part in problem.parts() if part.order == 1 and problem.is_coarse(part)]
    if not parts or not problem.case.inputs[0].size:
        return {}
    case = problem.case.map_arrays(lambda array: arrays.measure(sample, array))
    derivatives = replace(problem.derivatives, entangled=True)
    some = Problem(derivatives, replace(case, device=None), problem.precision)
    (found,) = passes.run([some], passes.Options(with_runs=True))
    slopes = {}
    for part in parts:
        own = found.readings[part]
        if own.drifts and (energy := np.sum(abs(signal(np, own.value, own.sigma)) ** 2)):
            slopes[part] = Drifts((own.drifts.along[0] / energy,), are_slopes=True)
    return slopes


def _with_drifts(expected: Expected, drifts: dict[Part, Drifts]) -> Expected:
    targets = {p: replace(t, drifts=drifts.get(p)) for p, t in expected.targets.items()}
    return replace(expected, targets=targets)


def _with_values(second: Expected, main: Expected) -> Expected:
    """The second set's targets, with the outputs, which no cotangent changes."""
    values = {part: target for part, target in main.targets.items() if not part.order}
    return replace(second, targets=values | second.targets)


def _problems(problem: Problem, probe: Case | None) -> list[Problem]:
    """The problems to run: the main one, and the second set's unless rescaling can serve."""
    if probe is None:
        return [problem]
    is_loss = effort.is_large(problem) and problem.case.cotangents[0][0].size == 1
    if (is_loss or problem.derivatives.elementwise) and targets.can_rescale(problem.case, probe):
        return [problem]
    return [problem, replace(problem, case=probe)]


def _both_sets(
    problems: Sequence[Problem], found: list[passes.Pass], probe: Case | None
) -> tuple[Expected, Expected | None]:
    """The targets of both sets. The second is None if it was not run and cannot be rescaled."""
    main, *second = targets.expected(problems, found)
    if second:
        return main, second[0]
    return main, targets.rescaled(problems[0], main, found[0], probe) if probe else None


@_oracle_settings()
def _answer(problem: Problem, probe: Case | None) -> Answers:
    problems, found = passes.settle(_problems(problem, probe), flips=True)
    main, second = _both_sets(problems, found, probe)
    if probe and not second:
        (alone,) = targets.expected(*passes.settle([replace(problem, case=probe)], flips=True))
        second = _with_drifts(alone, {})
    provisional = problem.care is not Care.THOROUGH and effort.is_large(problem)
    return Answers(main, second and _with_values(second, main), found[0].device, provisional)


def _in_blocks(problem: Problem, probe: Case | None, question: Question) -> Iterator[Answers]:
    """Answer a large elementwise problem block by block, each of which is a problem of its own."""
    copies = 8 if problem.is_sampled else 1
    places = blocks(problem.case.inputs[0].shape, block_size(problem.device) // copies)
    doubtful, slopes = list((question.doubts or {}).values()), _slopes(problem)
    for place in sorted(
        places, key=lambda place: not any(own[: len(place)] == place for own in doubtful)
    ):
        block = problem.block(place)
        found = _answer(block, probe and replace(problem, case=probe).block(place).case)
        second = found.broadcast and _at(place, found.broadcast)
        yield replace(
            found, main=_at(place, _with_drifts(found.main, slopes)), broadcast=second, partial=True
        )


def _at(place: Place, expected: Expected) -> Expected:
    placed = {part: replace(target, place=place) for part, target in expected.targets.items()}
    return replace(expected, targets=placed)


def _in_pieces(problem: Problem, probe: Case | None, question: Question) -> Iterator[Answers]:
    """Answer a large problem tile by tile, unless some tile cannot be judged without the others."""
    options, problems = passes.Options(flip=True, doubts=question.doubts), _problems(problem, probe)
    with _oracle_settings():
        passes.require_memory(problems, options, whole=False)
    running = passes.pieces(problems, options)
    while True:
        with _oracle_settings():  # These must not last while the caller has a piece.
            if not (found := next(running, None)):
                return
            if not all(map(targets.stands_alone, problems, found)):
                break
            main, second = _both_sets(problems, found, probe)
            if probe and not second:
                break
        yield Answers(main, second, found[0].device, not question.thorough, partial=True)
    running.close()
    yield _answer(problem, probe)


def values(derivatives: Derivatives, case: Case, device: Device = CPU) -> dict[Part, np.ndarray]:
    """Compute every part's reference value, without its bound. NaN means undetermined."""

    @_oracle_settings()
    def determine(problem: Problem) -> dict[Part, np.ndarray]:
        return _determined(problem, passes.settle([problem], flips=False)[1][0])

    wide = case.map_arrays(widen)
    problem = Problem(derivatives.unrounded, wide, wide.claimed, *device, care=Care.PRECISE)
    if not problem.derivatives.elementwise:
        return determine(problem)
    pieces = map_blocks(problem, lambda _, block: determine(block), passes.block_size(problem))
    shape = case.inputs[0].shape
    return {part: np.concatenate([p[part] for p in pieces]).reshape(shape) for part in pieces[0]}


def _determined(problem: Problem, found: passes.Pass) -> dict[Part, np.ndarray]:
    """Put NaN wherever cancellation, a kink or the function's domain leaves no certain value."""
    surveyed = sampling.survey(problem, found)
    results, outside = {}, np.False_
    for part, (value, _, sigma, *_) in found.readings.items():
        if part.order == 0 and problem.derivatives.elementwise:
            outside = outside | np.isnan(value)
        # Cancellation in the definition itself can leave few correct digits.
        bound, size = ELEMENT_SIGMAS * sigma, abs(value)
        lost = np.isfinite(value) & ~(bound <= _MAX_RELATIVE_ERROR * size)
        if lost.any():
            scale = targets.scale(problem, part)
            if not problem.derivatives.elementwise:
                scale = max(scale, size.max(initial=0.0, where=np.isfinite(value) & ~lost))
            lost &= ~(bound <= max(_MAX_ABSOLUTE_ERROR * scale, 1e-300))
        undefined = outside
        for entry in problem.case.vectors_of(part) if outside.any() else ():
            undefined = undefined & np.any(entry, 0)  # A zero cotangent gives 0 even there.
        value = np.where(lost | undefined, np.nan, value)
        if surveyed and part.order > 0:
            index, spread = surveyed[0], surveyed[1].spreads[part]
            own, slack = value[index].real, ELEMENT_SIGMAS * spread.sigma
            if part.order == 1:  # Any subgradient will do.
                invalid = (own < spread.low - slack) | (own > spread.high + slack)
            else:
                invalid = np.maximum(spread.high - own, own - spread.low) > slack
            invalid = invalid | (spread.broken & np.isfinite(own))
            value[index] = np.where(invalid, np.nan, value[index])
        results[part] = value
    return results
