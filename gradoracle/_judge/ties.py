"""Find tied elements whose gradients are each in range, but are not valid together."""

from typing import Any

import numpy as np

from gradoracle._core import arrays, thresholds
from gradoracle._core.answers import Target, Ties
from gradoracle._core.arrays import Array


def broken(ties: Ties, gradients: list[Array | None], targets: list[Target]) -> np.ndarray:
    """Return the indices of such elements, among the gradients flattened and concatenated."""
    got = [
        np.zeros(()) if y is None else arrays.cut(y, t.place) for y, t in zip(gradients, targets)
    ]
    values, sigmas = [t.value for t in targets], [t.sigma for t in targets]
    got = got if arrays.is_jax(values[0]) else list(map(np.asarray, got))
    outside, is_any = arrays.run(
        _outside_span, got, values, sigmas, ties.span_index, ties.span_basis
    )
    found = np.asarray(ties.span_index)[np.asarray(outside)] if is_any else np.zeros(0, int)
    index, label = ties.sum_index, ties.sum_label
    if not len(index):
        return np.unique(found)
    error, sigma = _errors(np, got, values)[index], _joined(np, sigmas)[index]
    width = _joined(np, [np.subtract(t.high, t.low) for t in targets])[index]  # type: ignore[arg-type]
    # A larger share of the gradient has a larger error, and equal shares round alike.
    own = ties.sum_sigma + sigma * np.minimum(thresholds.LIKELY_SIGMAS * abs(error) / width, 1)
    independent = thresholds.ELEMENT_SIGMAS * np.sqrt(np.bincount(label, own**2))
    allowed = np.maximum(independent, thresholds.SHARED_IN_ARRAY * np.bincount(label, own))
    return np.union1d(found, index[(abs(np.bincount(label, error)) > allowed)[label]])


def _joined(xp: Any, pieces: list[Array]) -> Array:
    return xp.concatenate([xp.ravel(piece) for piece in pieces])


def _errors(xp: Any, got: list[Array], values: list[Array]) -> Array:
    error = _joined(xp, [y.astype(float) - value for y, value in zip(got, values)])
    return xp.where(xp.isfinite(error), error, 0.0)


def _outside_span(
    xp: Any, got: list[Array], values: list[Array], sigmas: list[Array], index: Array, basis: Array
) -> tuple[Array, Array]:
    scaled = xp.nan_to_num(_errors(xp, got, values)[index] / _joined(xp, sigmas)[index])
    free = xp.sum(basis * scaled[..., None], 1)
    rest = abs(scaled - xp.sum(basis * free[:, None], -1))
    slack = thresholds.FLOAT64_ROOM * xp.linalg.norm(scaled, axis=-1, keepdims=True)
    outside = rest > thresholds.ELEMENT_SIGMAS + slack
    return outside, xp.any(outside)
