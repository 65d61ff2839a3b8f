"""Measure some elements of a derivative by differences, and make a `Target` of them.

The elements are dealt into groups, and each group is measured along one direction with random
signs. The errors of a group then add up as independent ones would, even if they are not, and a
fault of any shape shows once its norm exceeds theirs. Unless the elements are too many, those that
their group does not confirm are then measured one by one.
"""

import math
from typing import NamedTuple

import numpy as np

from gradoracle._core.answers import Target
from gradoracle._core.case import Part
from gradoracle._core.formats import FLOAT64, Format
from gradoracle._core.op import TOO_LONG
from gradoracle._core.thresholds import ELEMENT_SIGMAS
from gradoracle._witness.lines import Lines, wide
from gradoracle._witness.slopes import ENOUGH, slope

GROUPS = 16
"""A fault passes only if it cancels by chance in every group."""
DISAGREEMENT = 1e-5
"""Two slopes differ if they are this far apart, relative to the norm of their terms."""
TORCH_RTOL, TORCH_ATOL = 1e-3, 1e-5
"""What PyTorch's gradcheck allows in each element."""
_USELESS = 5e-4
"""An element whose differences have this relative σ is unchecked, so that 1% never passes."""
_CONFIRMED = 64
"""A group may leave this many times the error that would be enough for one element alone."""
_ROUNDINGS = 64
"""The least σ of a kernel of 32 bits or more, in roundings of the largest element."""


def reals(array: np.ndarray) -> np.ndarray:
    """An array as a flat one of real numbers, two for each complex element."""
    return np.ascontiguousarray(array).reshape(-1).view(np.float64)


def _like(flat: np.ndarray, array: np.ndarray) -> np.ndarray:
    return flat.view(array.dtype).reshape(array.shape)


def _for_reals(array: np.ndarray, like: np.ndarray) -> np.ndarray:
    """Repeat a mask or a σ for both halves of complex elements."""
    return np.repeat(np.broadcast_to(array, like.shape), like.itemsize // 8)


def _for_elements(flat: np.ndarray, like: np.ndarray) -> np.ndarray:
    return flat.reshape(*like.shape, like.itemsize // 8).max(-1)


def typical(array: np.ndarray) -> float:
    """The mean size of the elements that are finite and not 0."""
    size = abs(array)[np.isfinite(array) & (array != 0)]
    return float(size.mean()) if size.size else 0.0


def draw_direction(lines: Lines, part: Part, like: np.ndarray, chosen: np.ndarray) -> np.ndarray:
    """Draw steps for the chosen elements, which are about as large as what they move."""
    random = np.random.default_rng([lines.case.seed, 3, part.wrt or 0, part.output or 0])
    steps = random.uniform(-0.5, 0.5, reals(like).size)
    steps = _like(steps + np.copysign(0.5, steps), like)
    if (origin := lines.origin(part)) is not None:
        size, usual = np.nan_to_num(abs(origin), posinf=0.0), typical(origin) or 1.0
        # A solver may never end outside its domain, so only what is all but 0 changes its sign.
        steps = steps * np.where(size > 1e-6 * usual, size, usual)
    return np.where(chosen, steps, 0)


def own_rounding(value: np.ndarray, format: Format, known: np.ndarray) -> np.ndarray:
    """The σ of a kernel. The oracle's, which is `known`, may be that of other steps or none."""
    size = np.where(np.isfinite(value), abs(value), 0.0)
    least = _ROUNDINGS * size.max(initial=0.0) if format.unit < 2**-20 else size + typical(size)
    least = least * format.unit
    if format is FLOAT64:  # A huge element, as of gamma(20), must not hide the others.
        least = np.minimum(least, (TORCH_RTOL * size + TORCH_ATOL) / ELEMENT_SIGMAS)
    return np.maximum(np.where(np.isfinite(known), known, 0.0), least) + format.floor


class Measured(NamedTuple):
    """The slopes of a part along the direction of each group. Its arrays are as `reals` gives."""

    places: np.ndarray
    """The chosen numbers."""
    group: np.ndarray
    steps: np.ndarray
    """For each of those, its group and its entry in that group's direction."""
    slopes: np.ndarray
    errors: np.ndarray


def measure(
    lines: Lines, part: Part, usual: np.ndarray, claimed: np.ndarray, chosen: np.ndarray, most: int
) -> Measured:
    """Measure the chosen elements, and give each its own slope if there are at most `most`.

    `claimed` is the candidate's answer. `usual` is a result of the usual size, which says how small
    an error is good enough.
    """
    index, origin = np.flatnonzero(_for_reals(chosen, usual)), lines.origin(part)
    drawn, size = reals(draw_direction(lines, part, usual, chosen))[index], typical(usual)
    is_single, random = len(index) <= most, np.random.default_rng([lines.case.seed, 4])
    # A solver's result jumps by its tolerance, so that smaller steps only do worse.
    is_solver = lines.box.is_solver and lines.box.problem == TOO_LONG
    enough = DISAGREEMENT if is_solver else ENOUGH

    def along(members: np.ndarray, entries: np.ndarray, x: float = 1.0) -> tuple[float, float]:
        flat = np.zeros(reals(usual).size)
        flat[index[members]] = entries
        line = lines.line({part: _like(flat, usual)}, x)
        return slope(line, float(size * np.linalg.norm(entries)), enough)

    def in_groups(count: int) -> Measured:
        group = random.permutation(len(index)) % count
        slopes, errors = np.transpose([along(group == k, drawn[group == k]) for k in range(count)])
        return Measured(index, group, drawn, slopes, errors)

    if is_single:
        slopes, errors = reals(claimed)[index], np.full(len(index), np.inf)
        if len(index) > 2:
            errors = _confirmed(in_groups(math.ceil(len(index) / GROUPS)), slopes)
        sharp = _CONFIRMED * enough * np.maximum(abs(slopes), size or 1.0)
        sharp = np.minimum(sharp, (TORCH_RTOL * abs(slopes) + TORCH_ATOL) / ELEMENT_SIGMAS)
        for k in np.flatnonzero(~(np.isfinite(errors) & (errors <= sharp))):
            x = 1.0 if origin is None else float(reals(origin)[index[k]])
            slopes[k], errors[k] = along(np.array([k]), np.ones(1), x)
        found = Measured(index, np.arange(len(index)), np.ones(len(index)), slopes, errors)
    else:
        found = in_groups(GROUPS)
    _, group, steps, slopes, errors = found
    # Slopes that are not linear in the direction, as at a tie in a median, are no gradient.
    if (usable := np.isfinite(slopes + errors)).sum() > 1:
        factors = random.uniform(-1, 1, len(slopes)) * (drawn if is_single else 1)
        total, error = along(usable[group], (steps * factors[group])[usable[group]])
        terms = (factors * slopes)[usable]
        allowed = 2 * (error + abs(factors * errors)[usable].sum())
        if abs(total - terms.sum()) > allowed + DISAGREEMENT * np.linalg.norm(terms):
            return found._replace(errors=np.full(len(slopes), np.inf))
    return found


def _confirmed(groups: Measured, claimed: np.ndarray) -> np.ndarray:
    """How far each claimed element can be off, if its group's slope agrees with the claim."""
    _, group, steps, slopes, errors = groups
    apart = abs(np.bincount(group, claimed * steps) - slopes)
    return np.where(apart <= errors, apart + errors, np.inf)[group] / abs(steps)


def target(measured: Measured, got: np.ndarray, known: Target, format: Format) -> Target:
    """What the measured elements of a result should be. The others come out unchecked."""
    index, group, steps, slopes, errors = measured
    value, error = np.zeros(reals(got).size), np.full(reals(got).size, np.inf)
    if len(slopes) == len(index):
        value[index], error[index] = slopes, errors / 2
        sigma = _for_reals(own_rounding(_like(value, got), format, wide(known.sigma)), got)
    else:
        sigma = _for_reals(own_rounding(got, format, wide(known.sigma)), got)
        own = np.nan_to_num(reals(got)[index], nan=0.0, posinf=0.0, neginf=0.0)
        value[index], weights = _nearest(measured, own)
        rounding = np.sqrt(np.bincount(group, (sigma[index] * steps) ** 2))
        sigma[index], error[index] = rounding[group] * weights, errors[group] * weights / 2
    is_unknown = _for_elements(~np.isfinite(value + error), got)
    value = np.where(is_unknown, 0, _like(value, got))
    error, sigma = _for_elements(error, got), _for_elements(sigma, got)
    size = np.maximum(abs(value), typical(np.where(abs(value) > error, value, 0)) or 1.0)
    is_wide = (error > _USELESS * size) | (ELEMENT_SIGMAS * sigma > size)
    # A failed estimate does not show that there is no derivative, so it only goes unchecked.
    sigma = np.where(is_unknown, np.inf, sigma + error)
    return Target(value, sigma, np.asarray(is_unknown | is_wide), may_be_nonfinite=is_unknown)


def _nearest(measured: Measured, got: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Scale a result to fit the slopes, and share out what each group then still lacks.

    Also return each element's share, by which its group's σ becomes its own.
    """
    _, group, steps, slopes, errors = measured
    own, usable = np.bincount(group, got * steps), np.isfinite(slopes + errors)
    energy = own[usable] @ own[usable]
    factor = own[usable] @ slopes[usable] / energy if energy else 1.0
    rms = np.sqrt(np.mean(got**2)) or 1.0
    weights = np.maximum(abs(got) / rms, 1) / np.sqrt(np.bincount(group, steps**2))[group]
    return factor * got + (slopes - factor * own)[group] * weights * np.sign(steps), weights
