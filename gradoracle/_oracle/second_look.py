"""Look at the runs themselves, where flipped branches or wide bounds call for more than σ.

A flipped ReLU is no small error, and rounding flips too few for a handful of runs to show them. So
the runs here take every open branch both ways, and what that changes counts as noise. Where σ is
then wide, the overall scale of a gradient is still sharp, because the noise averages out in it.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from gradoracle._core.answers import is_weak
from gradoracle._core.case import Part
from gradoracle._core.formats import FLOAT64
from gradoracle._oracle import constants, effort
from gradoracle._oracle.assembly import Recipe, assemble
from gradoracle._oracle.execute import Executor
from gradoracle._oracle.passes import Pass, Reading
from gradoracle._oracle.problem import Problem
from gradoracle._rounding import SampledInterpreter, Tracked
from gradoracle._rounding.boundary import smoothed


def refine(problems: Sequence[Problem], passes: Sequence[Pass]) -> None:
    """Widen σ for flips, and bound the scales, where that is needed. This changes `passes`."""
    problem, first = problems[0], passes[0]
    if problem.derivatives.elementwise:
        return
    # A few open branches are better served by a survey of their combinations, if it is cheap.
    flip = first.near_misses > (0 if effort.is_large(problem) else constants.MAX_SURVEYED_BRANCHES)
    doubtful = [part for part, found in first.readings.items() if flip or _can_gain(part, found)]
    for arithmetic in dict.fromkeys(map(problem.arithmetic, doubtful)):
        if not flip and (arithmetic.target is FLOAT64 or first.opened):
            continue
        interpreter, device, (start, _), smooth = effort.choose(
            problem, arithmetic, first.track_zeros
        )
        assert isinstance(interpreter, SampledInterpreter)
        formulas = start, (start or 0) + 1
        assembly = assemble(
            problems, Recipe(arithmetic, formulas, False, False, bool(first.rescued))
        )
        execute = Executor(replace(interpreter, flip=flip), device, False)
        outputs = execute(
            assembly.program, list(map(Tracked, assembly.arguments(problems)))
        ).outputs
        for found, results in zip(passes, assembly.results):
            found.opened = np.False_
            for part in results.keys() & doubtful:
                if (y := interpreter.sampled(outputs[results[part].start])).runs is not None:
                    _refine(found, part, y.runs - y.value, flip, smooth)


def _can_gain(part: Part, reading: Reading) -> bool:
    """Whether a gradient stands above its noise in enough elements, but far above it in none."""
    if not part.order or not is_weak(reading.value, reading.sigma):
        return False
    return int(np.sum(abs(reading.value) > reading.sigma)) >= constants.MIN_SCALE_ELEMENTS


def _refine(found: Pass, part: Part, changes: np.ndarray, flip: bool, smooth: bool) -> None:
    value, stable, rounding = found.readings[part]
    changes, size, sigma = np.where(np.isfinite(changes), changes, 0.0), abs(value), rounding
    if flip:
        often, once = constants.FLIP_SHARES
        spread = np.maximum(often * abs(changes).mean(0), once * abs(changes).max(0))
        sigma = np.maximum(rounding, spread)
        if smooth:
            sigma = np.maximum(sigma, smoothed(np, spread, size, np.isfinite(size)))
        found.readings[part] = Reading(value, stable, sigma)
    clear = size > sigma
    if part.order and value.dtype.kind == "f" and clear.sum() >= constants.MIN_SCALE_ELEMENTS:
        weights = np.sign(value[clear]) / size[clear].sum()
        measured = abs(changes[:, clear] @ weights).max()
        flips, noise, absorbed = constants.SCALE_SHARES
        coherent = 2 * rounding[clear] @ abs(weights)  # What the RMS test allows.
        found.scale_bounds[part] = float(
            flips * measured + min(coherent, noise * measured + absorbed)
        )
