"""Describe a definition to finite differences, and stand in for the oracle if it is untraceable."""

from collections.abc import Sequence
from functools import cache, partial
from itertools import count

import numpy as np

from gradoracle import _oracle
from gradoracle._core.answers import Answers, BlackBox, Expected, Oracle
from gradoracle._core.case import Case
from gradoracle._core.formats import FLOAT32, FLOAT64, coarsest, format_of, is_floating
from gradoracle._core.op import TOO_LONG, Op, Point, Specialized, Untraceable
from gradoracle._witness import jumps
from gradoracle._witness.lines import wide
from gradoracle._witness.witness import MAX_TOLERANCE, unknown

_MOST_CALLS = 1000
"""About as many calls of a function take as long as checking it from its trace."""
_MOST_ELEMENTS = 2**26
"""A definition that holds more at once is not run whole with 64 bits, unless nothing else can."""


def admit(op: Op, found: Specialized, point: Point, *, allowed: bool) -> None:
    """Raise unless differences can stand in for a definition that cannot be traced."""
    format = coarsest(format_of(x.dtype) for x in point.inputs if is_floating(x.dtype))
    # There is no rounding bound then. Only a gradcheck that would otherwise be refused does
    # without one in float32.
    is_wide_enough = format is FLOAT64 or (format is FLOAT32 and op._forward_only)
    if allowed and is_wide_enough and found.run and found.differentiated and not found.narrows:
        return
    advice = " In float64 it can be checked without one." if allowed and not is_wide_enough else ""
    error = Untraceable(
        f"{op.name} cannot serve as the definition: {found.problem}. Write one with the "
        f"framework's ordinary operators; in gradcheck, pass it as reference=.{advice}"
    )
    error.problem = found.problem
    raise error


def oracle(
    definition: "_oracle.definition.Definition",
    case: Case,
    found: Specialized,
    device: "_oracle.devices.Device",
    *,
    second_set: bool = True,
    is_own: bool = True,
) -> Oracle:
    """The oracle of a user's definition, with its black box.

    `is_own` says that the definition is the candidate's own forward.
    """
    if found.problem:
        own = _opaque_oracle(case, found)
    else:
        own = _oracle.answer.oracle(definition, case, device, second_set=second_set)
        own = own._replace(black_box=_traced(definition, case, found, is_own=is_own))
    if not ((estimate := found.tolerance) and own.black_box):
        return own
    box = own.black_box._replace(
        tolerance=lambda: (estimate(), False),
        most_tolerance=found.most_tolerance,
        is_solver=found.loops,
    )
    return own._replace(black_box=box)


def _opaque_oracle(case: Case, found: Specialized) -> Oracle:
    """An oracle that knows only the shapes, and leaves the rest to finite differences."""
    assert found.run
    own, outputs, calls = found.run, [np.zeros(y.shape, y.dtype) for y in found.outputs], count()

    def run(inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
        if found.problem == TOO_LONG and next(calls) > _MOST_CALLS:
            raise TimeoutError  # The rest goes unchecked, so it is traced after all.
        return own(inputs)

    @cache
    def answers() -> list[Answers]:
        like = {
            part: case.inputs[part.wrt or 0] if part.output is None else outputs[part.output]
            for part in case.parts()
        }
        expected = Expected({part: unknown(x) for part, x in like.items()})
        return [Answers(expected, expected)]

    def tolerance() -> tuple[float, bool]:
        inputs = list(map(wide, case.inputs))
        if any(own.dtype != x.dtype for own, x in zip(case.inputs, inputs)):
            return 0.0, True
        if found.loops:
            return _of_iteration(_oracle.definition.Forward(found.op, case), found)
        return jumps.gradient_error(run, inputs, case.wrt), False

    box = BlackBox(
        run,
        found.differentiated,
        found.problem or "",
        is_opaque=True,
        tolerance=tolerance,
        is_solver=found.loops,
    )
    return Oracle(
        [y.shape for y in outputs],
        lambda asked: answers() if asked.precision == case.claimed else None,
        black_box=box,
    )


def _traced(
    definition: "_oracle.definition.Definition", case: Case, found: Specialized, *, is_own: bool
) -> BlackBox | None:
    """The black box of a definition that was traced."""
    if definition.most_elements > _MOST_ELEMENTS and not found.hidden:
        return None
    forward = _oracle.definition.Forward(definition.op, case, definition)
    run, differentiated = found.run, found.differentiated
    if found.framework == "jax":
        run = run or forward.run
        differentiated = [True] * case.outputs if definition.is_its_slope else None
    if run is None:
        run = partial(_refuse, found.hidden)
    comparisons, decisions = definition.comparisons
    return BlackBox(
        run,
        differentiated,
        found.hidden,
        comparisons=comparisons + found.branches,
        decisions=decisions + found.branches,
        tolerance=partial(_of_iteration, forward, found, is_own=is_own),
    )


def _refuse(reason: str, _: Sequence[np.ndarray]) -> list[np.ndarray]:
    raise Untraceable(reason)


def _of_iteration(
    forward: "_oracle.definition.Forward", found: Specialized, *, is_own: bool = True
) -> tuple[float, bool]:
    """The error that the last steps show. A loop that ends on a value may have an unknown one."""
    try:
        error, is_general = forward.convergence()
    except Exception:  # The steps may be of a kind that only a framework can run.
        error, is_general = 0.0, False
    if error > MAX_TOLERANCE and not (found.loops or is_own):
        error = 0.0  # A reference that takes ten steps, and is far from converged, means those ten.
    return error, found.loops and not is_general
