"""`numerical_gradient`: central differences of a black box, with an estimate of their error.

No single step size suits log at 1e-200, sin at 1e9 and arcsin near 1. So each element is tried with
a geometric series of steps. Each window of neighbouring steps gives one estimate, and the best
estimate that no smaller step contradicts is returned.
"""

import math
import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from scipy.differentiate import derivative

from gradoracle._api.inputs import as_list, read_array
from gradoracle._core.formats import FLOAT64, format_of, is_floating, widen

_RATIO = math.sqrt(5)
"""The ratio of neighbouring steps. It is irrational, so no period divides several of them."""
_WINDOW = 4
"""The steps per estimate: three for a formula of order 6, and one more to check it."""
_SAFETY = 4.0
_GOOD = 1e-9
"""If the first eleven steps reach this relative error, no others are tried."""
_CONVERGED = 1e-2
"""An estimate counts as converged below this relative error."""
_TINY_STEP = 1e-12
"""A smaller step may be lost when a function adds it to a number of ordinary size."""


@dataclass(frozen=True, eq=False, repr=False)
class NumericalGradient:
    """A function's value and its gradient by differences. NaN means undetermined."""

    value: Any
    """The output, or a tuple of them if there are several."""
    _found: Mapping[int, tuple[np.ndarray, np.ndarray]]

    def grad(self, order: int = 1, wrt: int = 0) -> np.ndarray:
        """The gradient of the sum of the outputs, for the input at position `wrt`."""
        return self._pair(order, wrt)[0]

    def error(self, order: int = 1, wrt: int = 0) -> np.ndarray:
        """How far each element of `grad` may be off. Infinite where that is NaN."""
        return self._pair(order, wrt)[1]

    def _pair(self, order: int, wrt: int) -> tuple[np.ndarray, np.ndarray]:
        if order != 1:
            raise ValueError(f"differences give order 1 only, not {order!r}; wrt= picks an input")
        if wrt not in self._found:
            known = list(self._found)
            raise ValueError(f"input {wrt!r} was not differentiated; wrt can be one of {known}")
        return self._found[wrt]

    def __repr__(self) -> str:
        listed = (f"wrt={i}: {g} ± {e.max(initial=0):.1e}" for i, (g, e) in self._found.items())
        return f"<gradoracle.NumericalGradient {', '.join(listed)}>"


def numerical_gradient(fn: Callable[..., Any], inputs: Any) -> NumericalGradient:
    """Differentiate a NumPy function by finite differences in float64, and estimate the error.

    Use it for a function that has no definition, or for a second opinion on one. Each element is
    moved both ways, by steps from its own size down to its last digits. `scipy.differentiate`
    extrapolates each run of four steps, and the best estimate that no finer one contradicts is
    taken. Some points need care:

    - On the edge of the domain, on a jump, or where an output is not finite, the result is NaN.
    - On a kink it is the mean of the two slopes, with an error that covers both.
    - A slope too small to change the output, as of tanh at 25, is 0.
    - Stairs narrower than 1e-5 of the argument, as of floor at 1e7, are taken for rounding, so the
      result is the slope of the staircase.

    Args:
        fn: Called as `fn(*inputs)` on float64 copies: 20 to 200 times for most elements, and up to
            1,850 times for one near 1e-308. Outside its domain it may return NaN, or raise
            `ValueError`, `ArithmeticError` or `AssertionError`.
        inputs: One array or number for each argument, or one bare array. Integer and boolean
            arrays are passed on, not differentiated.

    Returns:
        An object with `.value`, with `.grad(wrt=0)` for the sum of the outputs, and with
        `.error(wrt=0)`, which estimates each element's absolute error and is no proof.

    Example:
        >>> import gradoracle, numpy as np
        >>> found = gradoracle.numerical_gradient(np.sin, [[0.0, 1.0]])
        >>> abs(found.grad() - np.cos([0.0, 1.0])) <= found.error()
        array([ True,  True])
    """
    if not callable(fn):
        raise TypeError(f"fn must be a function of NumPy arrays, not {fn!r}")
    arrays = [widen(read_array(x, f"input {i}")[0]) for i, x in enumerate(as_list(inputs))]
    wrt = [i for i, x in enumerate(arrays) if is_floating(x.dtype)]
    if not wrt:
        raise ValueError("nothing to differentiate: no input is floating point")
    box = _BlackBox(fn, arrays)
    with np.errstate(all="ignore"), warnings.catch_warnings():
        warnings.simplefilter("ignore")  # Steps leave the domain on purpose.
        found = {i: _gradient(box, i) for i in wrt}
    values = tuple(map(widen, box.outputs))
    return NumericalGradient(values[0] if len(values) == 1 else values, found)


def _reals(array: np.ndarray) -> np.ndarray:
    """View a contiguous array as a flat array of real numbers, two per complex element."""
    return array.reshape(-1).view(np.float64)


class _BlackBox:
    """A function, and how its outputs change when one real number of its inputs does."""

    def __init__(self, fn: Callable[..., Any], inputs: list[np.ndarray]) -> None:
        self.fn, self.inputs = fn, inputs
        self.outputs = _floating(fn(*(x.copy() for x in inputs)))
        if not self.outputs:
            raise ValueError("nothing to differentiate: fn returns no floating-point array")
        self.types = [(y.shape, y.dtype.kind == "c") for y in self.outputs]
        self.base = _joined(self.outputs)
        self.unit = 2 * max(format_of(y.dtype).unit for y in self.outputs)
        self.scale = float(np.max(abs(self.base), initial=0.0))

    def change(self, position: int, element: int, value: float) -> tuple[float, float]:
        """Set one element. Return the change in the outputs' sum, and Σ|y| of those that moved."""
        inputs = [x.copy() for x in self.inputs]
        _reals(inputs[position])[element] = value
        try:
            outputs = _floating(self.fn(*inputs))
        except (ArithmeticError, AssertionError, ValueError):
            return math.nan, math.nan
        if [(y.shape, y.dtype.kind == "c") for y in outputs] != self.types:
            return math.nan, math.nan
        # Subtracting before summing keeps a large output from drowning a small one.
        moved = _joined(outputs)
        return (moved - self.base).sum(), abs(moved[moved != self.base]).sum()


def _floating(result: Any) -> list[np.ndarray]:
    """Copies of the floating-point arrays in a result. A Python int is taken for a float."""
    if isinstance(result, Mapping):
        result = [result[key] for key in sorted(result)]
    if isinstance(result, list | tuple):
        return [y for item in result for y in _floating(item)]
    array = np.array(float(result) if type(result) is int else result)
    return [array] if is_floating(array.dtype) else []


def _joined(outputs: list[np.ndarray]) -> np.ndarray:
    return np.concatenate([widen(y).real.ravel() for y in outputs])


def _gradient(box: _BlackBox, position: int) -> tuple[np.ndarray, np.ndarray]:
    x = box.inputs[position]
    found = [_partial(box, position, k, float(value)) for k, value in enumerate(_reals(x.copy()))]
    slope, error = np.reshape(found, (-1, 2)).T.copy()
    if x.dtype.kind == "c":  # JAX's convention, which gives f′ for a holomorphic function.
        slope, error = slope.view(complex).conj(), np.hypot(error[::2], error[1::2])
    return slope.reshape(x.shape), error.reshape(x.shape)


def _partial(box: _BlackBox, position: int, element: int, x: float) -> tuple[float, float]:
    """One partial derivative and its error."""
    if not (math.isfinite(x) and math.isfinite(box.scale)):
        return math.nan, math.inf
    top = 0.7 * max(abs(x), 1.0)
    samples: dict[int, tuple[float, ...]] = {}

    def step_number(step: float) -> int:
        return int((math.log(top) - math.log(max(step, 5e-324))) / math.log(_RATIO))

    def estimate(first: int, last: int) -> _Estimates:
        for k in range(first, last + 1):
            if k not in samples:
                step = top * _RATIO ** -(k // 2) * _RATIO ** -(k - k // 2)
                (up, up_size), (down, down_size) = (
                    box.change(position, element, x + h) for h in (step, -step)
                )
                # x ± step is rounded, so each change is divided by the step really taken.
                slopes = np.divide([up, down], [(x + step) - x, (x - step) - x])
                samples[k] = (step, *slopes, np.maximum(up_size, down_size))
        return _estimates(box, *np.array([samples[k] for k in range(first, last + 1)]).T)

    last = step_number(4 * math.ulp(x) if x else 1e-30)
    if not 0 < abs(x) < 1e5 * _TINY_STEP:
        first = step_number((abs(x) or 1.0) / 16)
        slope, error = _choose(estimate(first, first + 10), x)
        if error < _GOOD * abs(slope):
            return slope, error
    return _choose(estimate(0, last), x)


class _Estimates(NamedTuple):
    """One estimate for each window of neighbouring steps, from large steps to small."""

    step: np.ndarray
    slope: np.ndarray
    scatter: np.ndarray
    """The error estimated from how much the differences in the window disagree."""
    rounding: np.ndarray
    """The error that rounding the outputs must cause."""
    still: np.ndarray
    """Whether the smallest step of the window changed no output."""


def _estimates(
    box: _BlackBox, step: np.ndarray, right: np.ndarray, left: np.ndarray, size: np.ndarray
) -> _Estimates:
    """Extrapolate the difference quotients on both sides to a step of zero."""
    # The two sides' mean tends to the derivative. Their gap tends to zero, except on a kink.
    mean, gap = (sliding_window_view(q, _WINDOW) for q in (right / 2 + left / 2, right - left))
    table = np.concatenate([mean, gap * _RATIO ** np.arange(_WINDOW)])
    scale = np.max(abs(table), 1) + FLOAT64.floor  # SciPy's sums must stay in range.
    table = table / scale[:, None]

    def sampled(h: np.ndarray, row: np.ndarray) -> np.ndarray:
        k = np.rint(-np.log(np.where(h == 0, 1.0, abs(h))) / math.log(_RATIO)).astype(int)
        return h * table[row.astype(int), k]

    found = derivative(
        sampled,
        np.zeros(len(table)),
        args=(np.arange(len(table)),),
        tolerances={"atol": 0, "rtol": 0},
        maxiter=2,
        order=2 * (_WINDOW - 1),
        initial_step=1.0,
        step_factor=_RATIO,
    )
    spread, kink = np.split(found.error * scale, 2)
    scatter = spread + kink / _RATIO**_WINDOW
    slope, step = (found.df * scale)[: len(mean)], step[_WINDOW - 1 :]
    size = np.max(sliding_window_view(size, _WINDOW), 1)
    still = (mean[:, -1] == 0) & (gap[:, -1] == 0)
    # Outputs that do not move may still depend on the input, below their last digit.
    size = np.where(size > 0, size, np.min(size[size > 0], initial=box.scale))
    rounding = (box.unit * size + 5e-324) / step + box.unit * abs(slope)
    return _Estimates(step, slope, scatter, rounding, still)


def _choose(found: _Estimates, x: float) -> tuple[float, float]:
    """Return the best estimate, with an error that also covers every other converged one."""
    usable = np.isfinite(found.slope + found.scatter + found.rounding)
    if not usable.any():
        return math.nan, math.inf
    step, slope, scatter, rounding, still = (array[usable] for array in found)
    # Noise seen at small steps is present at larger ones too, even if it cancels there by chance.
    noise = np.maximum.accumulate((scatter * step)[::-1])[::-1]
    error = _SAFETY * (np.maximum(scatter, noise / step) + rounding)
    converged = error < _CONVERGED * abs(slope)
    if converged.any():
        # If tiny steps contradict a converged slope, blame rounding inside the function.
        suspect = (step < _TINY_STEP) | (still & (step < 1e-5 * max(abs(x), 1.0)))
        clear = np.argmin(np.where(converged, np.where(suspect, 1e308, error), np.inf))
        keep = ~suspect | (abs(slope - slope[clear]) <= error + error[clear])
        keep |= suspect[clear] & ~still
        slope, error, converged = slope[keep], error[keep], converged[keep]
    elif noise[-1] > max(1e-11 * noise[0], 1e3 * rounding[-1] * step[-1], 1e-12):
        return math.nan, math.inf  # Not smooth even at the smallest step: a jump or a pole.
    elif not still.all():
        error = np.where(still, np.maximum(error, _SAFETY * rounding[~still][0]), error)
    apart = abs(slope - slope[:, None]) - error
    best = int(np.argmin(np.maximum(error, np.triu(apart).max(1))))
    rivals = converged & (apart[best] > error[best])
    return slope[best], max([error[best], *(apart[best] + 2 * error)[rivals]])
