"""`Witness`: decide when finite differences are asked, and what they may change.

The oracle's targets stand unless differences contradict them or know more. So an ordinary fault, or
a loss of precision, is still judged by the rounding bound alone.
"""

import warnings
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from functools import cache, cached_property, partial
from typing import Any

import numpy as np

from gradoracle._candidate.candidate import Candidate
from gradoracle._candidate.results import Result, Results
from gradoracle._core.answers import BlackBox, Oracle, Target
from gradoracle._core.case import Part
from gradoracle._core.formats import FLOAT32, FLOAT64, Format, coarsest, format_of, is_floating
from gradoracle._core.op import TOO_LONG
from gradoracle._core.precision import Precision
from gradoracle._core.report import Verdict
from gradoracle._core.thresholds import ELEMENT_SIGMAS, GROUP_MARGIN, SHARED_IN_ARRAY
from gradoracle._judge.summary import Summary
from gradoracle._witness import targets
from gradoracle._witness.lines import Direction, Lines, product, remembering, wide
from gradoracle._witness.slopes import slope
from gradoracle._witness.targets import DISAGREEMENT, typical

MAX_TOLERANCE = targets.TORCH_RTOL
"""The most that an unfinished iteration excuses."""
_MANY_DECISIONS = 8
"""A bisection makes at least this many. A large problem with fewer is not brought to the host."""
_SINGLY, _SINGLY_IF_OPAQUE = 64, 1024
"""Up to this many elements may be measured one by one, at 10 to 100 calls each."""
_RESIDUE = 128
"""In σ. Fifty steps of bisection leave this much where the solution has no gradient."""
_STEP = 3e-5
"""The relative step of a first look. It leaves the usual guards around 0, of up to 1e-6."""
_OTHER_VALUE = 1e-4
"""A replay is off if it misses the real forward by this share of the largest output."""


@contextmanager
def _quietly() -> Iterator[None]:
    with np.errstate(all="ignore"), warnings.catch_warnings(action="ignore"):
        yield  # Steps leave the function's domain on purpose.


def unknown(like: np.ndarray) -> Target:
    """The target of an array about which nothing is known."""
    every = np.ones(like.shape, bool)
    value = np.zeros(like.shape, np.result_type(wide(like), float))
    return Target(value, np.full(like.shape, np.inf), every, may_be_nonfinite=every)


def _is_open(target: Target) -> np.ndarray:
    """Where the oracle has a range of answers, or none."""
    found = np.asarray(~np.isfinite(target.value))
    found = found if target.no_reference is None else found | target.no_reference
    return found if target.low is None else found | (target.low < target.high)


def _width(target: Target) -> np.ndarray:
    """That of each element's range of answers. It is infinite where there is no answer."""
    width = 0.0 if target.low is None else target.high - target.low
    return np.where(_is_open(replace(target, low=None)), np.inf, width)


class Known:
    """What the oracle has answered. Called with a result, it gives the whole target on the host."""

    def __init__(
        self,
        oracle: Oracle,
        precision: Precision,
        summaries: Mapping[Result, Summary],
        is_small: bool,
    ) -> None:
        self.whole = cache(partial(oracle.whole, precision))
        self.windows: dict[tuple[Part, bool], Target] = {}
        """The piece of each target that the judge has kept."""
        for result, summary in summaries.items():
            if summary.window and not result.targets:
                self.windows.setdefault((result.part, result.is_second_set), summary.window)
        self.is_small = is_small
        self.is_forgotten = False
        """Whether its derivatives have been set aside."""

    def __call__(self, result: Result) -> Target:
        found = self._target(result)
        return unknown(found.value) if self.is_forgotten and result.part.order else found

    def _target(self, result: Result) -> Target:
        if self.is_small and (found := self.windows.get((result.part, result.is_second_set))):
            return found
        answers = self.whole()
        expected = answers and (answers.broadcast if result.is_second_set else answers.main)
        assert expected
        return expected.targets[result.part]


class Witness:
    """Gives new targets for some of a candidate's results."""

    def __init__(
        self, results: Results, box: BlackBox, candidate: Candidate | None, known: Known
    ) -> None:
        self.case, self.candidate, self.known = results.case, candidate, known
        self.box = box._replace(run=remembering(box.run))
        self.results = [
            r for r in results.arrays if not r.targets and 0 not in results.shape(r.part)
        ]
        self.shapes = list(results.shapes)
        self.plain = {r.part: r for r in self.results if not r.probe}
        self.revised: dict[Result, Target] = {}
        self.notes: list[str] = []
        """Where the new targets come from, for a report that does not pass."""
        self._lines: dict[bool, Lines] = {}
        self._measured: dict[tuple[Part, bool], targets.Measured | None] = {}
        floating = [x for x in self.case.inputs if is_floating(x.dtype)]
        self.is_wide = all(format_of(x.dtype) is FLOAT64 for x in floating)

    @_quietly()
    def differences(self, doubts: Collection[Result]) -> dict[Result, Target]:
        """Measure every part that the oracle has wrong, or else the elements that it left open."""
        if self.box.is_solver and not self.box.is_opaque and self._is_vague() and self._can_differ:
            problem = "rounding decides the solver's last steps"
            self.box, self.known.is_forgotten = self.box._replace(problem=problem), True
        if (order := self._first_wrong_order(doubts)) is not None:
            reason = self.box.problem or "the chain rule does not give the slope of this function"
            if self._values and self.box.differentiated:
                self.notes.append(f"the reference comes from finite differences, because {reason}")
            else:
                self.notes.append(
                    f"there is no reference, because {reason} and finite differences cannot stand "
                    "in; write the definition with the framework's ordinary operators"
                )
            self.revised = {r: self._replaced(r) for r in self.results if r.part.order >= order}
        elif self.known.is_small and self.box.differentiated and not self.case.claimed.compute:
            narrowed = ((r, self._narrowed(r)) for r in self.results)
            self.revised = {result: target for result, target in narrowed if target}
        return self.revised

    @_quietly()
    def tolerance(self, doubts: Mapping[Result, Verdict], error: float) -> dict[Result, Target]:
        """Widen the failing results' targets by the error of an iteration that stops early."""
        failing = [r for r in self.results if r in doubts]
        most = max(MAX_TOLERANCE, self.box.most_tolerance)
        if not error < 8 * most:
            return self._without_residue(failing)
        if not failing:
            return {}
        estimate, may_be_more = self.box.tolerance()
        widened = {}
        for result in failing:
            # What a narrower dtype explains is excused only by an error that was seen.
            is_assumed = may_be_more and doubts[result] is Verdict.WRONG
            if estimate or is_assumed:
                target = self.revised.get(result) or self.known(result)
                size = np.nan_to_num(abs(target.value), posinf=0.0)
                # All elements may be off in the same way, which the judge limits to this many σ.
                limit = most / (SHARED_IN_ARRAY + GROUP_MARGIN / size.size**0.5)
                extra = np.maximum(size, typical(size)) * min(estimate / SHARED_IN_ARRAY, limit)
                if is_assumed:
                    floor = typical(size) * targets.TORCH_ATOL / targets.TORCH_RTOL
                    extra = np.maximum(extra, (size + floor) * limit)
                widened[result] = replace(target, sigma=target.sigma + extra, drifts=None)
        return widened

    def _without_residue(self, failing: list[Result]) -> dict[Result, Target]:
        """Let 0 stand for a gradient that is only what an iteration has left of it."""
        # In 16 bits any gradient is within a hundred σ of 0.
        fine = all(r.part.order and self._format(r.part).unit <= FLOAT32.unit for r in failing)
        if not (self.known.is_small and failing and fine):
            return {}
        known = {result: self.revised.get(result) or self.known(result) for result in failing}
        is_noise = all(np.all(abs(t.value) <= _RESIDUE * t.sigma) for t in known.values())
        if not (is_noise and self.box.tolerance()[0]):
            return {}
        return {r: replace(t, sigma=t.sigma + abs(t.value), drifts=None) for r, t in known.items()}

    @cached_property
    def _values(self) -> list[np.ndarray] | None:
        """The outputs of the function itself, if it can be run with 64 bits."""
        try:
            values = self.box.run(list(map(wide, self.case.inputs)))
        except Exception:
            return None
        return values if [y.shape for y in values] == self.shapes else None

    @cached_property
    def _replay_is_right(self) -> bool:
        for part in (part for part in self.plain if not part.order):
            target = self.known.windows[part, False].map_arrays(np.asarray)
            real = (self._values or [])[part.output or 0][target.place]
            sigma = targets.own_rounding(real, self._format(part), target.sigma)
            allowed = ELEMENT_SIGMAS * sigma + _OTHER_VALUE * typical(real)
            if np.any((abs(real - target.value) > allowed) & ~_is_open(target)):
                return False
        return True

    @cached_property
    def _can_differ(self) -> bool:
        return bool(self._values and self.box.differentiated and self._replay_is_right)

    @cached_property
    def _has_higher_orders(self) -> bool:
        """Whether differences of the candidate's own gradient can stand for the next order."""
        parts = [part for part in self.plain if part.order == 1 and part.mode == "reverse"]
        if not (self.is_wide and parts):
            return self.is_wide
        lines = self._lines_for(self.plain[parts[0]])
        like = {part: self.known(self.plain[part]).value for part in parts}
        return lines.is_right_nearby(
            {p: targets.draw_direction(lines, p, x, np.array(True)) for p, x in like.items()}
        )

    def _is_vague(self) -> bool:
        """Whether the oracle's gradients allow more than any solver's tolerance does."""
        parts = (p for p in self.plain if p.order == 1 and self._format(p).unit <= FLOAT32.unit)
        for target in (self.known.windows[part, False].map_arrays(np.asarray) for part in parts):
            width = target.sigma + (0 if target.low is None else target.high - target.low)
            if (
                not np.linalg.norm(width)
                <= MAX_TOLERANCE / 2 * np.linalg.norm(target.value) + 1e-30
            ):
                return True
        return False

    def _first_wrong_order(self, doubts: Collection[Result]) -> int | None:
        """The lowest order at which the oracle's targets are not those of the function."""
        box, is_small = self.box, self.known.is_small
        if box.is_opaque or self.known.is_forgotten:
            return 0 if box.is_opaque else 1
        failing = {r.part.order for r in doubts if not r.probe}
        if 0 in failing and self._values and not self._replay_is_right:
            self.box = box._replace(problem="the recorded steps do not give the function's value")
            return 0
        is_suspect = box.decisions >= (1 if is_small else _MANY_DECISIONS)
        if not (box.problem or is_suspect or (is_small and 1 in failing)):
            return None
        if not self._can_differ:
            self._values = None
            return 1 if box.problem else None
        highest = self.case.order if self.is_wide and (box.problem or is_suspect) else 1
        order = next((k for k in range(1, highest + 1) if self._contradicts(k)), None)
        # A number that passed through Python has a rounding error which the oracle has not seen.
        return 0 if order == 1 and box.problem else order

    def _contradicts(self, order: int) -> bool:
        """Compare the oracle's derivatives of one order with differences, along one direction."""
        parts = [part for part in self.plain if part.order == order]
        reverse = [part for part in parts if part.mode == "reverse"]
        forward = [[part for part in parts if part.wrt == i] for i in self.case.wrt]
        for group in filter(None, [reverse] if reverse else forward):
            lines, known = self._lines_for(self.plain[group[0]]), self._known_of(group)
            direction, open_by = {}, 0.0
            for part, target in known.items():
                # A bisection ends in near ties, which leave every element a little open.
                width = _width(target)
                chosen = width <= typical(target.value) / 10
                direction[part] = targets.draw_direction(lines, part, target.value, chosen)
                open_by += np.sum(width[chosen] * abs(direction[part][chosen]))
            expected, margin = self._expected(lines, known, direction)
            central, _, noise = _first_look(lines, direction)
            if abs(central - expected) <= margin + noise + open_by:
                continue
            found, error = slope(lines.line(direction), margin / DISAGREEMENT)
            is_vague = not error <= 100 * margin + noise + open_by
            if abs(found - expected) > 4 * error + margin + open_by or (
                is_vague and self.box.problem
            ):
                return True
        return False

    def _known_of(self, parts: list[Part]) -> dict[Part, Target]:
        return {part: self.known(self.plain[part]) for part in parts}

    def _expected(
        self, lines: Lines, known: dict[Part, Target], direction: Direction
    ) -> tuple[float, float]:
        """The oracle's slope along a direction, and how far another may be from it."""
        values = {p: np.where(d != 0, wide(known[p].value), 0) for p, d in direction.items()}
        terms = np.concatenate(
            [product(lines.converted(p, values[p]), d) for p, d in direction.items()]
        )
        return terms.sum(), DISAGREEMENT * float(np.linalg.norm(terms))

    def _lines_for(self, result: Result) -> Lines:
        if (second := result.is_second_set) not in self._lines:
            case = self.case.broadcast_probe() if second else self.case
            self._lines[second] = Lines(case, self.box, self.candidate, self._values or [])
        return self._lines[second]

    def _format(self, part: Part) -> Format:
        return coarsest(filter(None, [self.case.format_of(part), *self.case.claimed]))

    def _replaced(self, result: Result) -> Target:
        """A result's target from the function itself."""
        part, known = result.part, self.known(result)
        if not part.order and self._values:
            value = self._values[part.output or 0]
            sigma = targets.own_rounding(value, self._format(part), known.sigma)
            return Target(value, sigma, ~np.isfinite(value), ~np.isfinite(value))
        if not (
            self._values
            and self.box.differentiated
            and (part.order == 1 or self._has_higher_orders)
        ):
            return unknown(known.value)
        if known.low is not None and not self.is_wide:  # Rounding may take the kernel over a kink.
            known = replace(known, sigma=known.sigma + (known.high - known.low) / 2)
        key = part, result.is_second_set
        if key not in self._measured:
            self._measured[key] = self._measure(result, np.ones(known.value.shape, bool))
        return self._target(result, known)

    def _narrowed(self, result: Result) -> Target | None:
        """A target with one answer where the oracle has many or none, if the function is smooth."""
        part, known = result.part, self.known(result)
        if known.low is None and known.no_reference is None:
            return None
        if not part.order or part.mode == "forward" or (part.order > 1 and not self.is_wide):
            return None
        key, chosen = (part, result.is_second_set), _is_open(known)
        if key not in self._measured:
            smooth = self._smooth_among(result, known, chosen)
            self._measured[key] = self._measure(result, smooth) if smooth.any() else None
        if not self._measured[key]:
            return None
        found = self._target(result, known)
        chosen &= ~np.asarray(found.unchecked)
        if not self.is_wide:  # Where the oracle agrees, its range comes from a kink nearby.
            chosen &= ~(abs(found.value - known.value) <= ELEMENT_SIGMAS * found.sigma)
        new = {"value": found.value, "sigma": found.sigma}
        new |= dict.fromkeys(("low", "high"), found.value.real)
        merged: dict[str, Any] = {
            k: np.where(chosen, new.get(k, False), old) for k, old in known.arrays().items()
        }
        return replace(known, **merged, drifts=None) if chosen.any() else None

    def _smooth_among(self, result: Result, known: Target, chosen: np.ndarray) -> np.ndarray:
        """Those of the chosen elements at which the function has one slope."""
        nowhere = np.zeros_like(chosen)
        is_worth_it = self.is_wide or self.box.comparisons or known.no_reference is not None
        if not (is_worth_it and chosen.any() and self._can_differ):
            return nowhere
        if result.part.order > 1 and not self._has_higher_orders:
            return nowhere
        if self._is_smooth(result, known, chosen):
            return chosen
        if not (self.is_wide and 1 < chosen.sum() <= targets.GROUPS):
            return nowhere
        # One real kink must not excuse the others.
        numbers = np.arange(chosen.size).reshape(chosen.shape)
        smooth = [k for k in numbers[chosen] if self._is_smooth(result, known, numbers == k)]
        chosen = np.isin(numbers, smooth)
        return chosen if smooth and self._is_smooth(result, known, chosen) else nowhere

    def _is_smooth(self, result: Result, known: Target, chosen: np.ndarray) -> bool:
        """Whether the function has one slope at these elements, which may be news."""
        part, lines = result.part, self._lines_for(result)
        direction = {part: targets.draw_direction(lines, part, known.value, chosen)}
        central, gap, noise = _first_look(lines, direction)
        expected, margin = self._expected(lines, {part: known}, direction)
        if not self.is_wide and abs(central - expected) <= margin + noise:
            return False
        # The two sides of a smooth function draw together as the step shrinks.
        return bool(gap <= noise or _first_look(lines, direction, _STEP / 8)[1] <= gap / 4)

    def _got(self, result: Result) -> np.ndarray:
        like = wide(self.known(result).value)
        got = np.zeros_like(like) if result.got is None else wide(result.got)
        got = got if like.dtype.kind == "c" else got.real
        return self._lines_for(result).converted(result.part, np.array(got, like.dtype))

    def _measure(self, result: Result, chosen: np.ndarray) -> targets.Measured:
        most = _SINGLY_IF_OPAQUE if self.box.is_opaque else _SINGLY
        most = targets.GROUPS if self.box.problem == TOO_LONG else most
        usual, lines = self._got(self.plain.get(result.part, result)), self._lines_for(result)
        return targets.measure(lines, result.part, usual, self._got(result), chosen, most)

    def _target(self, result: Result, known: Target) -> Target:
        part, measured = result.part, self._measured[result.part, result.is_second_set]
        assert measured
        found = targets.target(measured, self._got(result), known, self._format(part))
        return replace(found, value=self._lines_for(result).converted(part, found.value))


def _first_look(lines: Lines, direction: Direction, step: float = _STEP) -> tuple[float, ...]:
    """One central difference, how far its two sides are apart, and its rounding error."""
    terms = lines.along(direction)
    base, up, down = terms(0.0), terms(step), terms(-step)
    if not base.shape == up.shape == down.shape or not (finite := np.isfinite(base)).any():
        return np.nan, np.nan, 0.0
    base, up, down = base[finite], up[finite], down[finite]
    noise = 16 * FLOAT64.unit * abs(base[up != down]).sum() / step
    return (up - down).sum() / (2 * step), abs(up + down - 2 * base).sum() / step, noise
