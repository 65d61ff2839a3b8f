"""`numerical_gradient`: central differences of a black box, with an estimate of their error."""

import math
import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from gradoracle._api.inputs import as_list, read_array
from gradoracle._core.formats import format_of, is_floating, widen
from gradoracle._witness import slopes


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
    function = _Function(fn, arrays)
    with np.errstate(all="ignore"), warnings.catch_warnings():
        warnings.simplefilter("ignore")  # Steps leave the domain on purpose.
        found = {i: function.gradient(i) for i in wrt}
    values = tuple(map(widen, function.outputs))
    return NumericalGradient(values[0] if len(values) == 1 else values, found)


def _reals(array: np.ndarray) -> np.ndarray:
    """View a contiguous array as a flat array of real numbers, two per complex element."""
    return array.reshape(-1).view(np.float64)


class _Function:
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

    def gradient(self, position: int) -> tuple[np.ndarray, np.ndarray]:
        """The gradient for one input, and its error."""
        x = self.inputs[position]
        lines = (
            slopes.Line(partial(self.change, position, k), value, self.unit, self.scale)
            for k, value in enumerate(_reals(x.copy()).tolist())
        )
        slope, error = np.reshape(list(map(slopes.slope, lines)), (-1, 2)).T.copy()
        if x.dtype.kind == "c":  # JAX's convention, which gives f′ for a holomorphic function.
            slope, error = slope.view(complex).conj(), np.hypot(error[::2], error[1::2])
        return slope.reshape(x.shape), error.reshape(x.shape)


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
