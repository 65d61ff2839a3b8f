"""Patterns in a wrong result that point to a cause. Each test returns its evidence in words."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import combinations

import numpy as np

from gradoracle._core.case import Arrays, Case
from gradoracle._core.formats import is_floating
from gradoracle._core.thresholds import ELEMENT_SIGMAS, LIKELY_SIGMAS
from gradoracle._diagnosis.window import Window

# These choose a cause and never a verdict. All are set by judgement.
_FEW = 4  # The fewest elements that count as a pattern.
_SAMPLE = 512  # The most elements, rows or columns to look at where that is enough.
_EXPLAINED = 0.95  # The share of the squared error that a fitted term must account for.
_MAX_RANK = 4


def signed_error(window: Window) -> np.ndarray:
    """Return got − expected in the result's shape, with 0 where nothing can be judged."""
    error = window.got.reshape(-1) - window.nearest
    return np.where(np.isfinite(error) & (window.error > 0), error, 0).reshape(window.got.shape)


def _matches(window: Window, moved: np.ndarray) -> bool:
    index = np.unravel_index(np.linspace(0, moved.size - 1, _SAMPLE).astype(int), moved.shape)
    sample = replace(window, target=window.target.at(index), got=moved[index])  # type: ignore[arg-type]
    return sample.ratio.max() <= ELEMENT_SIGMAS and replace(window, got=moved).passes


def transposed(window: Window) -> str | None:
    """Whether the result holds the right numbers with two axes exchanged."""
    got = window.got
    for a, b in combinations([k for k, n in enumerate(got.shape) if n > 1], 2):
        swapped = got.swapaxes(a, b)
        for moved in swapped.reshape(got.shape), got.reshape(swapped.shape).swapaxes(a, b):
            if _matches(window, moved):
                return f"the right numbers, with axes {a} and {b} exchanged"
    return None


def shifted(window: Window) -> str | None:
    """Whether the result holds the right numbers, moved along an axis or reversed."""
    got, nearest = window.got, window.nearest.reshape(window.got.shape)
    for axis in (k for k, n in enumerate(got.shape) if n > 2):
        if _matches(window, np.flip(got, axis)):
            return f"the right numbers, reversed along axis {axis}"
        for step in (1, -1, 2, -2)[: 2 * (got.shape[axis] // 3)]:
            moved = np.roll(got, -step, axis)
            edge = slice(-step, None) if step > 0 else slice(-step)
            edges = (slice(None),) * axis + (edge,)
            moved[edges] = nearest[edges]  # What moved out of the array may be lost.
            if len(np.unique(moved.flat[:_SAMPLE])) > 2 and _matches(window, moved):
                return f"the right numbers, moved by {step:+} along axis {axis}"
    return None


def _aligned(case: Case, window: Window) -> Iterator[tuple[str, np.ndarray]]:
    """Yield the real inputs that have an element for each of the result's, and a difference."""
    alike = {
        f"input {i}": window.take(x).reshape(-1)
        for i, x in enumerate(case.inputs)
        if x.shape == window.whole and is_floating(x.dtype) and x.dtype.kind != "c"
    }
    yield from alike.items()
    if len(alike) > 1:
        (a, x), (b, y), *_ = alike.items()
        yield f"{a} − {b}", x - y


def special_value(case: Case, window: Window, failing: np.ndarray) -> str | None:
    """Whether just those elements fail at which an input has one value, such as 0 or a bound."""
    for name, x in _aligned(case, window):
        value = x[failing[0]]
        there = (x == value) | ((x == -value) & (window.ratio > LIKELY_SIGMAS))
        simple = not np.isfinite(value) or (4 * value).is_integer() or len(failing) > 1
        if simple and there[failing].all() and there.sum() <= 2 * len(failing) and not there.all():
            return f"wrong only where {name} is {'±' if len({*x[there]}) > 1 else ''}{value:.6g}"
    return None


def input_range(case: Case, window: Window) -> str | None:
    """Whether the errors begin abruptly where an input crosses some value."""
    for label, signed in _aligned(case, window):
        for name, x in (label, signed), (f"|{label}|", abs(signed)):
            order = np.argsort(x)
            for side, index in ("above", order), ("below", order[::-1]):
                ratio = window.ratio[index]
                k = int(np.argmax(ratio > LIKELY_SIGMAS))
                clean = k >= max(_FEW, len(x) // 20) and k + _FEW <= len(x)
                if clean and np.median(ratio[k : k + 2 * _FEW]) > 4 * ELEMENT_SIGMAS:
                    edge = x[index[k - 1]]
                    return f"wrong only where {name} is {side} {edge:.4g}; check branches"
    return None


def share_held(window: Window) -> float | None:
    """If the result is the reference less some independent terms, return its share of the square.

    The terms that were left out are then orthogonal to the result, and not to the reference.
    """
    error, got = signed_error(window).reshape(-1), window.got.reshape(-1)
    wrong = window.ratio > LIKELY_SIGMAS
    error, got = error[wrong], got[wrong]
    lost, held = np.vdot(error, error).real, np.vdot(got, got).real
    chance = 2 * np.linalg.norm(error * got)
    if len(error) < _FEW or chance > lost or abs(np.vdot(error, got).real) > max(chance, lost / 8):
        return None
    return float(held / (held + lost))


def reduced_term(case: Case, window: Window, values: Arrays) -> str | None:
    """Whether the error is one number for each row, times a constant, an input or an output.

    That is the form of the term with a row sum in the backward of a softmax or a normalisation.
    """
    error = signed_error(window)
    if case.elementwise or error.dtype.kind == "c":
        return None
    names = [*(f"input {i}" for i in range(len(case.inputs))), *["the output"] * len(values)]
    arrays = {
        n: window.take(x) for n, x in zip(names, (*case.inputs, *values)) if x.shape == window.whole
    }
    if "the output" in arrays:  # As for log_softmax.
        arrays["exp(output)"] = np.exp(arrays["the output"])
    options = {"a constant": np.ones(error.shape), **arrays}
    noise = np.sum(np.minimum(window.sigma, window.error) ** 2) / 4
    for axis in (k for k in reversed(range(error.ndim)) if error.shape[k] >= _FEW):
        for name, x in options.items():
            x = np.nan_to_num(x.real, posinf=0, neginf=0).astype(float)
            fitted = np.nansum(np.sum(error * x, axis) ** 2 / np.sum(x * x, axis))
            if fitted > max(_EXPLAINED * np.sum(error**2) - noise, np.sum(error**2) / 2):
                return (
                    f"the error is {name} times one number along axis {axis}, so a term with a "
                    "sum over that axis is missing or has the wrong weight"
                )
    return None


def few_products(window: Window) -> str | None:
    """Whether the error is a matrix of low rank, as when a product's sum misses its last terms."""
    error = signed_error(window)
    if error.ndim < 2:
        return None
    rows = error.reshape(-1, error.shape[-1])
    rows = rows[(window.ratio > LIKELY_SIGMAS).reshape(rows.shape).mean(1) > 0.5]
    rows = rows[:_SAMPLE, :_SAMPLE]
    if not (most := min(_MAX_RANK, min(rows.shape) // _FEW)):
        return None
    # Equal scales for rows and columns, or a few large ones would pass for a low rank.
    for axis in 1, 0:
        rows = np.nan_to_num(rows / np.linalg.norm(rows, axis=axis, keepdims=True))
    squares = np.linalg.svd(rows, compute_uv=False) ** 2
    if squares[:most].sum() < _EXPLAINED * squares.sum():
        return None
    return "the error has low rank, so a few terms of a matrix product are missing or wrong"
