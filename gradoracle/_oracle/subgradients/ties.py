"""Link the gradients of tied elements. Ranges alone would accept [1, 1] for the max of [7, 7].

`deviations` holds each sampled gradient minus the reference, one sample per row.
"""

from dataclasses import replace
from typing import Any

import numpy as np

from gradoracle._core import arrays
from gradoracle._core.answers import Target, Ties
from gradoracle._core.arrays import Array, Index
from gradoracle._core.case import Part
from gradoracle._core.thresholds import FLOAT64_ROOM
from gradoracle._oracle.problem import Problem
from gradoracle._oracle.subgradients.sampling import Survey

_NO_INDEX = np.zeros(0, np.int64)


def no_ties() -> Ties:
    """Return `Ties` that constrain nothing."""
    return Ties(np.zeros((0, 0), np.int64), np.zeros((0, 0, 0)), _NO_INDEX, _NO_INDEX, np.zeros(0))


def _basis(deviations: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return an orthonormal basis of the rows of each (samples, members) matrix, and its rank."""
    _, singular, directions = np.linalg.svd(deviations, full_matrices=False)
    # Samples that vary by less than σ in some direction do not make it valid.
    real = singular > np.maximum(1.0, FLOAT64_ROOM * singular[..., :1])
    return np.swapaxes(directions * real[..., None], -1, -2), real.sum(-1)


def _in_sigmas(deviations: np.ndarray, sigma: np.ndarray) -> np.ndarray:
    return np.nan_to_num(deviations / sigma, nan=0.0, posinf=0.0, neginf=0.0)


def per_element(
    problem: Problem, targets: dict[Part, Target], index: Index, survey: Survey
) -> Ties | None:
    """Link the gradients of an elementwise function's inputs, at each element where they tie."""
    gradients = [targets[Part(1, "reverse", "input", i)] for i in problem.case.wrt]
    if len(gradients) < 2:
        return None
    own = [(target if index is ... else target.at(index)).arrays() for target in gradients]
    fields = ([target[name] for target in own] for name in ("value", "sigma", "no_reference"))
    members, basis, linked = arrays.run(_directions, *fields, survey.gradients)
    if not arrays.is_jax(basis):
        size, elements = gradients[0].value.size, np.flatnonzero(linked)
        members = elements if index is ... else np.asarray(index)[elements]
        members, basis = members[:, None] + size * np.arange(len(gradients)), basis[linked]
    return replace(no_ties(), span_index=members, span_basis=basis)


def _directions(
    xp: Any,
    values: list[Array],
    sigmas: list[Array],
    no_reference: list[Array],
    samples: list[list[Array]],
) -> tuple[Array, Array, Array]:
    """For each element, an orthonormal basis of its samples' deviations, by Gram and Schmidt."""

    def table(arrays: list[Array]) -> Array:
        return xp.stack([array.reshape(-1) for array in arrays], -1)

    rest = (xp.stack(list(map(table, samples))) - table(values)) / table(sigmas)
    rest = xp.where(xp.isfinite(rest) & ~table(no_reference), rest, 0.0)
    linked = xp.sum(xp.any(rest != 0, 0), -1) > 1
    # Dividing first keeps the squares finite.
    scale = xp.maximum(xp.max(abs(rest), (0, 2), keepdims=True), 1.0)
    rest, least, basis = rest / scale, xp.maximum(1.0 / scale, FLOAT64_ROOM), []
    for _ in values:
        lengths = xp.sqrt(xp.sum(rest * rest, -1, keepdims=True))
        longest = xp.argmax(lengths, 0)[None]
        vector, length = (xp.take_along_axis(x, longest, 0) for x in (rest, lengths))
        basis.append(direction := xp.where(length > least, vector / length, 0.0)[0])
        for _ in range(2):  # The second time removes what rounding has left.
            rest = rest - xp.sum(rest * direction, -1, keepdims=True) * direction
    free = xp.where(linked[:, None, None], xp.stack(basis, -1), xp.eye(len(values)))
    return xp.arange(free.size // len(values)).reshape(len(values), -1).T, free, linked


def coupled(
    survey: Survey,
    deviations: np.ndarray,
    sigma: np.ndarray,
    even: np.ndarray,
    labels: np.ndarray,
    varies: np.ndarray,
) -> tuple[Ties, np.ndarray]:
    """Link any other function's gradients, by the samples' span and by sums over equal inputs.

    `even` is σ at the reference. Returns the ties, and a mask of the elements that they constrain.
    """
    index, ties = np.flatnonzero(varies), no_ties()
    held = np.zeros(len(varies), bool)
    if not len(index):
        return ties, held
    span_index, span_basis = ties.span_index, ties.span_basis
    if not survey.has_large_tie:
        basis, rank = _basis(_in_sigmas(deviations[:, index], sigma[index]))
        if rank <= len(deviations) // 2:  # With more, the samples may not span all directions.
            span_index, span_basis = index[None], basis[None, :, :rank]
            held[index] = True
    # A group of equal inputs has a fixed sum of gradients if no sample changes that sum.
    label = np.unique(labels[index], return_inverse=True)[1]
    change = np.max([abs(np.bincount(label, row[index])) for row in deviations], 0)
    closed = change <= FLOAT64_ROOM * np.bincount(label, np.max(abs(deviations[:, index]), 0))
    closed &= (np.bincount(label) > 1) & survey.has_tie | (np.bincount(label) > 2)
    members = closed[label]
    held[index[members]] = True
    return Ties(span_index, span_basis, index[members], label[members], even[index[members]]), held
