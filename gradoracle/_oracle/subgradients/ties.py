"""What all valid subgradients share. Ranges alone would let every tied maximum have it all."""

from dataclasses import replace

import numpy as np

from gradoracle._core.answers import Ties
from gradoracle._oracle.subgradients.sampling import Survey

_NO_INDEX = np.zeros(0, np.int64)


def no_ties() -> Ties:
    """Ties that constrain nothing."""
    return Ties(np.zeros((0, 0), np.int64), np.zeros((0, 0, 0)), _NO_INDEX, _NO_INDEX, np.zeros(0))


def _basis(deviations: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Orthonormal columns that span the rows of each (samples, members) matrix, and their count."""
    _, strengths, directions = np.linalg.svd(deviations, full_matrices=False)
    real = strengths > np.maximum(0.5, 1e-14 * strengths[..., :1])
    return np.swapaxes(directions * real[..., None], -1, -2), real.sum(-1)


def _whitened(deviations: np.ndarray, sigma: np.ndarray) -> np.ndarray:
    return np.nan_to_num(deviations / sigma, nan=0.0, posinf=0.0, neginf=0.0)


def per_element(deviations: np.ndarray, sigma: np.ndarray, inputs: int) -> tuple[Ties, np.ndarray]:
    """For an elementwise function: the span of each element's gradients, across its inputs.

    Returns the ties, whose indices point into `deviations`, and which elements they hold.
    """
    index = np.arange(deviations.shape[1]).reshape(inputs, -1).T
    index = index[np.sum(np.any(deviations != 0, 0)[index], 1) > 1]
    basis, _ = _basis(np.moveaxis(_whitened(deviations, sigma)[:, index], 0, 1))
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
    """For any other function: one span while the samples suffice, and sums over equal inputs.

    `even` is σ at the reference itself. Returns the ties, and a mask of the elements they hold.
    """
    index, ties = np.flatnonzero(varies), no_ties()
    held = np.zeros(len(varies), bool)
    if not len(index):
        return ties, held
    span_index, span_basis = ties.span_index, ties.span_basis
    if not survey.crowded:
        basis, rank = _basis(_whitened(deviations[:, index], sigma[index]))
        if rank <= len(deviations) // 2:  # With more, the samples may not span all directions.
            span_index, span_basis = index[None], basis[None, :, :rank]
            held[index] = True
    # Equal inputs that tie pass a gradient among themselves. The samples tell which groups do.
    label = np.unique(labels[index], return_inverse=True)[1]
    leak = np.max([abs(np.bincount(label, row[index])) for row in deviations], 0)
    closed = leak <= 1e-12 * np.bincount(label, np.max(abs(deviations[:, index]), 0))
    closed &= (np.bincount(label) > 1) & survey.contested | (np.bincount(label) > 2)
    members = closed[label]
    held[index[members]] = True
    return Ties(span_index, span_basis, index[members], label[members], even[index[members]]), held
