"""What the oracle is asked, and what it answers: reference values with their error bounds.

σ (sigma) is the scale of the rounding error that a correct kernel may have in one element. A large
array is answered in pieces, each of which is judged and then forgotten.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from gradoracle._core.arrays import Array, Index, Place, Shape, cut
from gradoracle._core.case import Case, Part
from gradoracle._core.formats import FLOAT32, FLOAT64, TF32, finest
from gradoracle._core.precision import Precision
from gradoracle._core.thresholds import SHARED_IN_ARRAY

TYPICAL_ERROR = 0.42
"""The RMS error of rounding to nearest, as a share of the unit roundoff, which σ counts in full."""

_NEXT_LOWER = {FLOAT64: replace(FLOAT32, floor=FLOAT64.floor), FLOAT32: TF32}
"""The next lower precision of each format. The range stays the same."""


def run_groups(count: int) -> int:
    """Into how many equal groups some runs fall, by the sign that a constant's error has in them.

    With one sign only, σ would be small just where an element's own rounding opposes that error,
    and a slope would weigh those elements most. PyTorch's mse_loss would then be blamed.
    """
    return 2 if count >= 8 and count % 2 == 0 else 1


class Drifts(NamedTuple):
    """How far rounding has moved the oracle's runs in a few directions, in units of σ."""

    along: tuple[np.ndarray, ...]
    """Σ error · value / σ, with the axes (formula and sign, run, group). In the first array the
    only group is the whole, and in any others the groups are the slices along one axis."""
    rows: np.ndarray | None = None
    """For each of the `row_sums`, the sum over the rows of its mean square. None if a part has
    no terms of that form."""
    are_slopes: bool = False
    """Whether `along` is divided by Σ (value / σ)², and so holds for an array of any size."""

    def added_to(self, total: "Drifts | None", place: Place, shape: Shape) -> "Drifts":
        """Add the drifts of a piece to those of the whole array."""
        if self.are_slopes:
            return self
        along = add_slice_sums(total.along if total else (), self.along, place, shape)
        rows = self.rows if not total or total.rows is None else self.rows + total.rows
        return Drifts(along, rows)


@dataclass(frozen=True, eq=False)
class Target:
    """The expected value of one `Part`, or of a piece of it. A mask of None is all false."""

    value: Array
    """The reference. Not finite where there is none."""
    sigma: Array
    unchecked: Array | None = None
    """Where a pass proves nothing, as under too wide a bound. A larger error still fails."""
    no_reference: Array | None = None
    """Where no right answer exists, so nothing fails. A subset of `unchecked`."""
    may_be_nonfinite: Array | None = None
    """Where a correct kernel may return NaN or infinity."""
    low: Array | None = None
    high: Array | None = None
    """The range of valid answers, if any element is on a kink. Equal to `value` off the kinks."""
    endpoints_only: Array | None = None
    """Where the function jumps, so that `low` and `high` are valid but nothing between them is."""
    nonzero: Array | None = None
    """Where rounding cannot give exactly 0, though other algebra may give an error as large."""
    drifts: Drifts | None = None
    place: Place = ()
    """Where the piece lies in the whole array."""

    def arrays(self) -> dict[str, Array]:
        """Return the arrays that have an entry for each element, by field name."""
        others = "drifts", "place"
        return {name: x for name, x in vars(self).items() if x is not None and name not in others}

    def map_arrays(self, change: Callable[[Array], Array]) -> "Target":
        """The same target with `change` applied to each of those arrays."""
        return replace(self, **{name: change(array) for name, array in self.arrays().items()})

    def at(self, index: Index) -> "Target":
        """The target of some elements of a NumPy array."""
        return replace(self.map_arrays(lambda array: array[index]), drifts=None)

    def block(self, place: Place) -> "Target":
        """The target of a block of this piece."""
        if not place:
            return self
        own = self.map_arrays(lambda array: cut(array, place))
        shifted = [*place, *(slice(0, n) for n in self.value.shape[len(place) :])]
        for axis, (outer, inner) in enumerate(zip(self.place, shifted)):
            shifted[axis] = slice(outer.start + inner.start, outer.start + inner.stop)
        return replace(own, drifts=None, place=tuple(shifted))


@dataclass(frozen=True, eq=False)
class Ties:
    """Constraints that link the gradients of tied elements, as in the maximum of [7, 7].

    Indices point into the first-order gradients, flattened and concatenated in `wrt` order.
    """

    span_index: Array
    """(groups, members): elements whose errors are judged together."""
    span_basis: Array
    """(groups, members, rank): orthonormal directions along which error / σ may have any size."""
    sum_index: np.ndarray
    sum_label: np.ndarray
    """The gradients at `sum_index` that have the same label must add up to the reference's sum."""
    sum_sigma: np.ndarray
    """Their σ under an even split. A larger share has a larger error, up to the target's σ."""


@dataclass(frozen=True, eq=False)
class Expected:
    """The targets of some parts under one set of cotangents."""

    targets: dict[Part, Target] = field(default_factory=dict)
    ties: Ties | None = None


@dataclass(frozen=True, eq=False)
class Answers:
    """The targets under a case's own cotangents (`main`), and under a second set."""

    main: Expected
    broadcast: Expected | None
    """For `Case.broadcast_probe()`; None without reverse mode."""
    device: str = "cpu"
    """Where they were computed."""
    provisional: bool = False
    """Whether they come from few runs. Such answers may pass a kernel, but not blame one."""
    partial: bool = False
    """Whether they are one of several pieces. Otherwise they replace any that came before."""


class Question(NamedTuple):
    """What the oracle is asked about a case."""

    precision: Precision
    """The arithmetic that the kernel is taken to have."""
    thorough: bool = True
    """Whether provisional answers are ruled out."""
    doubts: Mapping[Part, Place] | None = None
    """If only some parts matter, those, each with the place to answer first."""
    whole: bool = False
    """Whether pieces are ruled out."""


class BlackBox(NamedTuple):
    """A definition as a function that can be run elsewhere, for finite differences."""

    run: Callable[[Sequence[np.ndarray]], list[np.ndarray]]
    """Takes every input and gives the floating outputs, all with 64 bits."""
    differentiated: Sequence[bool] | None
    """Which outputs have a gradient. None if the gradient is not meant to be the function's slope,
    as with a declared stop, so that only values can be compared."""
    problem: str = ""
    """Why the oracle's derivatives may miss part of the function, if they may."""
    is_opaque: bool = False
    """Whether the oracle knows nothing at all."""
    comparisons: int = 0
    """How often it compares numbers that depend on the inputs."""
    decisions: int = 0
    """How many of those numbers it uses for nothing else, so that the chain rule loses them."""
    tolerance: Callable[[], tuple[float, bool]] = lambda: (0.0, False)
    """Estimates the relative error that an unfinished iteration leaves in a gradient, which is 0 if
    none shows. It also says whether there may be more error than it can see."""
    most_tolerance: float = 0.0
    """The most of that error which is excused, if more than usual."""
    is_solver: bool = False
    """Whether it has such an iteration, which `run` ends by its own test."""


class Oracle(NamedTuple):
    """The source of the answers to one case, which are computed or loaded on demand."""

    shapes: list[Shape]
    """The shapes of the operator's floating-point outputs."""
    ask: Callable[[Question], Iterable[Answers] | None]
    """Gives None if it has nothing to say about a precision, as when that changes no bound.
    The answers are not computed until they are read."""
    is_stored: bool = False
    """Whether it knows only the case's own precision and the next lower one."""
    black_box: BlackBox | None = None

    @classmethod
    def stored(cls, case: Case, usual: Answers, lower: Answers | None) -> "Oracle":
        """Wrap the answers in a case's own precision and in the next lower one."""
        known = {next_lower(case, case.claimed): lower, case.claimed: usual}
        shapes = [t.value.shape for part, t in usual.main.targets.items() if not part.order]

        def ask(question: Question) -> list[Answers] | None:
            return [found] if (found := known.get(question.precision)) else None

        return cls(shapes, ask, is_stored=True)

    def whole(self, precision: Precision | None) -> Answers | None:
        """The final answers in one piece, in NumPy."""
        if precision is None or (found := self.ask(Question(precision, whole=True))) is None:
            return None
        (answers,) = found
        main, second = answers.main, answers.broadcast
        return replace(answers, main=_on_host(main), broadcast=second and _on_host(second))


def _on_host(expected: Expected) -> Expected:
    targets = {part: t.map_arrays(np.asarray) for part, t in expected.targets.items()}
    return replace(expected, targets=targets)


def next_lower(case: Case, precision: Precision) -> Precision | None:
    """The precision below the given one. An error that only this explains is `imprecise`."""
    format = precision.compute or finest(map(case.format_of, case.parts()))
    return precision._replace(compute=_NEXT_LOWER[format]) if format in _NEXT_LOWER else None


def signal(xp: Any, value: Array, sigma: Array) -> Array:
    """A reference in units of σ, as the weight of its element in a slope.

    It is 0 where rounding may lose the whole element, as 1 − y² does when tanh saturates.
    """
    ratio = value / sigma
    return xp.where(abs(ratio) > SHARED_IN_ARRAY, ratio, 0.0)


def slice_sums(xp: Any, terms: Array, rank: int) -> list[Array]:
    """Add up the last `rank` axes: all of them, and then all but each one if there are several."""
    if rank < 2:
        return [xp.sum(terms, tuple(range(-rank, 0)))[..., None]]
    rows, leading = xp.sum(terms, -1), tuple(range(1 - rank, 0))
    sums = [xp.sum(rows, tuple(k for k in leading if k != axis)) for axis in leading]
    columns = xp.sum(terms, tuple(range(-rank, -1)))
    return [xp.sum(sums[0], -1, keepdims=True), *sums, columns]


def add_slice_sums(
    totals: tuple[np.ndarray, ...], sums: Sequence[np.ndarray], place: Place, shape: Shape
) -> tuple[np.ndarray, ...]:
    """Add the `slice_sums` of a piece to those of a whole array. Empty totals start at 0."""
    if not place or not sums:
        return tuple(sums) or totals
    totals = totals or tuple(np.zeros((*own.shape[:-1], n)) for own, n in zip(sums, (1, *shape)))
    for total, own, start in zip(totals, sums, [0, *(s.start for s in place), *[0] * len(shape)]):
        total[..., start : start + own.shape[-1]] += own
    return totals


def row_sums(xp: Any, errors: Array, beside: Array) -> Array:
    """Sum errors along the last axis: as they are, and with the signs of the input `beside` them.

    The backward of a softmax or a norm has terms of these two forms, each with a row's sum as its
    factor. In a wide row such a term is too small for any one element to show that it is lost.
    """
    signed = xp.where(beside.real < 0, -errors, errors)
    return xp.stack([xp.sum(errors, -1), xp.sum(signed, -1)]) / errors.shape[-1] ** 0.5
