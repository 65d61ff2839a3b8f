"""Truths for reductions, scans, order statistics, indexing and shapes."""

import itertools
import math

import mpmath as mp
import numpy as np

from tests.catalogue.tensors import certify_operator


def reduction(of_row):
    """An operator with `axis` and `keepdims`, from a function of one list of numbers."""

    def truth(x, axis, keepdims, **params):
        axes = range(x.ndim) if axis is None else [k % x.ndim for k in np.ravel(axis)]
        y = np.empty([1 if k in axes else n for k, n in enumerate(x.shape)], object)
        for place in np.ndindex(y.shape):
            row = x[(*(slice(None) if k in axes else i for k, i in enumerate(place)), ...)]
            y[place] = of_row(list(row.flat), **params)
        return y if keepdims else y.squeeze(tuple(axes))

    return truth


def rowwise(of_row):
    """An operator with `axis`, from a function that maps one list of numbers to another."""

    def truth(x, axis, **params):
        x, axis = (x.ravel(), 0) if axis is None else (x, axis)
        if not x.size:
            return x
        return np.apply_along_axis(lambda r: np.array(of_row(list(r), **params), object), axis, x)

    return truth


def _running(of_row):
    return rowwise(lambda row: [of_row(row[: i + 1]) for i in range(len(row))])


def mean(row):
    return mp.fsum(row) / len(row)


def variance(row, correction):
    centre = mean(row)
    return mp.fsum((x - centre) ** 2 for x in row) / (len(row) - correction)


def norm(row, ord):
    if ord == math.inf:
        return max(map(abs, row))
    return mp.fsum(abs(x) ** ord for x in row) ** (1 / mp.mpf(ord))


def logsumexp(row):
    return mp.log(mp.fsum(map(mp.exp, row)))


def _quantile(row, q):
    rank, ranked = mp.mpf(q) * (len(row) - 1), sorted(row)
    return mp.fsum(max(0, 1 - abs(rank - i)) * x for i, x in enumerate(ranked))


def _cumsum(row, exclusive, reverse):
    if reverse:
        return _cumsum(row[::-1], exclusive, False)[::-1]
    return [mp.fsum(row[: i + (not exclusive)]) for i in range(len(row))]


def _trapezoid(y, x, axis):
    y, x = np.moveaxis(y, axis, 0), np.moveaxis(x, axis, 0)
    return sum((x[i + 1] - x[i]) * (y[i + 1] + y[i]) / 2 for i in range(len(y) - 1))


def _source(indices, axis):
    """Each place in `indices`, and the place that it points to."""
    for place in np.ndindex(indices.shape):
        target = list(place)
        target[axis] = indices[place]
        yield place, tuple(target)


def _gather(x, indices, axis):
    return np.reshape([x[target] for _, target in _source(indices, axis)], indices.shape)


def _scatter(combine):
    def truth(x, indices, source, axis):
        y = x.copy()
        for place, target in _source(indices, axis):
            y[target] = combine(y[target], source[place])
        return y

    return truth


def _index_add(x, indices, source, axis=0, alpha=1):
    y = x.copy()
    for i, row in zip(indices, np.moveaxis(source, axis, 0)):
        np.moveaxis(y, axis, 0)[i] += alpha * row
    return y


def _embedding(indices, weight, padding_idx):
    weight = weight.copy()
    if padding_idx is not None:  # Rounding to float64 holds the row still under every step.
        weight[padding_idx] = [mp.mpf(float(mp.chop(w, 1e-20))) for w in weight[padding_idx]]
    return weight[indices]


def _pixel_shuffle(x, upscale_factor):
    r, (batch, channels, height, width) = upscale_factor, x.shape
    y = np.empty((batch, channels // r**2, height * r, width * r), object)
    for n, c, i, j in np.ndindex(y.shape):
        y[n, c, i, j] = x[n, c * r * r + i % r * r + j % r, i // r, j // r]
    return y


def _resample(row, size, mode, align_corners):
    old, half = len(row), mp.mpf(0.5)
    if mode == "nearest":
        return [row[i * old // size] for i in range(size)]
    if align_corners:
        positions = [mp.mpf(i) * (old - 1) / (size - 1) for i in range(size)]
    else:
        positions = [min(max((i + half) * old / size - half, 0), old - 1) for i in range(size)]
    return [mp.fsum(max(0, 1 - abs(p - j)) * x for j, x in enumerate(row)) for p in positions]


def resized(of_row, x, sizes, rank, **params):
    """x with each of its last `rank` axes brought to a new size."""
    for axis, size in zip(itertools.count(-rank), np.broadcast_to(sizes, rank).tolist()):
        x = rowwise(of_row)(x, axis, size=size, **params)
    return x


# NumPy rearranges object arrays as it does any others.
_NUMPY = "transpose squeeze expand_dims broadcast_to flip roll tile repeat split pad tril triu"
_NUMPY += " diagonal diff where take take_along_axis"

TRUTHS = {
    **{name: getattr(np, name) for name in _NUMPY.split()},
    "sum": reduction(mp.fsum),
    "mean": reduction(mean),
    "prod": reduction(mp.fprod),
    "max": reduction(max),
    "min": reduction(min),
    "ptp": reduction(lambda row: max(row) - min(row)),
    "var": reduction(variance),
    "std": reduction(lambda row, correction: mp.sqrt(variance(row, correction))),
    "norm": reduction(norm),
    "logsumexp": reduction(logsumexp),
    "trapezoid": _trapezoid,
    "sort": rowwise(lambda row, descending: sorted(row, reverse=descending)),
    "top_k": rowwise(lambda row, k, largest: sorted(row, reverse=largest)[:k]),
    "kthvalue": reduction(lambda row, k: sorted(row)[k - 1]),
    "quantile": reduction(_quantile),
    "median": reduction(lambda row: _quantile(row, 0.5)),
    "cumsum": rowwise(_cumsum),
    "cumprod": _running(mp.fprod),
    "cummax": _running(max),
    "cummin": _running(min),
    "logcumsumexp": _running(logsumexp),
    "masked_fill": lambda x, mask, value: np.where(mask, value, x),
    "dropout": lambda x, mask, p: np.where(mask, x / (1 - mp.mpf(p)), 0),
    "gather": _gather,
    "embedding": _embedding,
    "embedding_bag": lambda indices, weight, mode: TRUTHS[mode](weight[indices], 1, False),
    "scatter": _scatter(lambda _, new: new),
    "scatter_add": _scatter(lambda old, new: old + new),
    "index_add": _index_add,
    "segment_sum": lambda x, ids, num_segments: _index_add(
        np.zeros((num_segments, *x.shape[1:]), object), ids, x
    ),
    "astype": lambda x, dtype: x,
    "full_like": lambda x, fill_value: np.full(x.shape, fill_value.item()),
    "reshape": lambda x, shape: x.reshape(shape),
    "concatenate": lambda *arrays, axis: np.concatenate(arrays, axis),
    "stack": lambda *arrays, axis: np.stack(arrays, axis),
    "slice": rowwise(lambda row, start, stop, step: row[start:stop:step]),
    "pixel_shuffle": _pixel_shuffle,
    "interpolate": lambda x, size, **params: resized(_resample, x, size, x.ndim - 2, **params),
}
NAMES = set(TRUTHS)


def certify(name: str, full: bool) -> float:
    return certify_operator(name, TRUTHS[name], full)
