"""Link the gradients of tied elements. Ranges alone would accept [1, 1] for the max of [7, 7].

`deviations` holds each sampled gradient minus the reference, one sample per row.
"""

from dataclasses import replace

import numpy as np

from gradoracle._core.answers import Ties
from gradoracle._oracle.constants import MIN_DIRECTION_SIGMAS, MIN_RANGE, SAME_SAMPLE
from gradoracle._oracle.subgradients.sampling import Survey

_NO_INDEX = np.zeros(0, np.int64)


def no_ties() -> Ties:
    """Return `Ties` that constrain nothing."""
    return Ties(np.zeros((0, 0), np.int64), np.zeros((0, 0, 0)), _NO_INDEX, _NO_INDEX, np.zeros(0))


def _basis(deviations: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return an orthonormal basis of the rows of each (samples, members) matrix, and its rank."""
    _, singular, directions = np.linalg.svd(deviations, full_matrices=False)
    real = singular > np.maximum(MIN_DIRECTION_SIGMAS, MIN_RANGE * singular[..., :1])
    return np.swapaxes(directions * real[..., None], -1, -2), real.sum(-1)


def _in_sigmas(deviations: np.ndarray, sigma: np.ndarray) -> np.ndarray:
    return np.nan_to_num(deviations / sigma, nan=0.0, posinf=0.0, neginf=0.0)


def per_element(deviations: np.ndarray, sigma: np.ndarray, inputs: int) -> tuple[Ties, np.ndarray]:
    """Link the gradients of an elementwise function's inputs, at each element where they tie.

    Returns the ties, whose indices point into `deviations`, and those indices.
    """
    index = np.arange(deviations.shape[1]).reshape(inputs, -1).T
    index = index[np.sum(np.any(deviations != 0, 0)[index], 1) > 1]
    basis, _ = _basis(np.moveaxis(_in_sigmas(deviations, sigma)[:, index], 0, 1))
    padded = np.zeros((len(index), inputs, inputs))
    padded[..., : basis.shape[-1]] = basis
    return replace(no_ties(), span_index=index, span_basis=padded), index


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
    closed = change <= SAME_SAMPLE * np.bincount(label, np.max(abs(deviations[:, index]), 0))
    closed &= (np.bincount(label) > 1) & survey.has_tie | (np.bincount(label) > 2)
    members = closed[label]
    held[index[members]] = True
    return Ties(span_index, span_basis, index[members], label[members], even[index[members]]), held
