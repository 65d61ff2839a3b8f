"""Choose where the oracle runs, and compile its first pass for a device such as a GPU."""

from collections.abc import Iterable
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np

from gradoracle._core.formats import FLOAT64, is_floating, widen
from gradoracle._graph.settings import own_settings
from gradoracle._graph.types import Array
from gradoracle._oracle import passes
from gradoracle._oracle.problem import Problem, Reading
from gradoracle.adapters.jax import find_device

_DEVICE_BLOCKS = (2**12, 2**16, 2**20)
"""An elementwise problem is padded to one of these sizes, so that a new shape compiles nothing."""


def choose_device(asked: str | None, inputs: Iterable[str | None] = ()) -> str:
    """Return the device asked for, or else the inputs' if JAX can use it, or else the CPU."""
    if asked is not None:
        find_device(str(asked), "the oracle")
        return str(asked).lower().replace("cpu:0", "cpu")
    for name in inputs:
        if name not in (None, "cpu", "cpu:0"):
            try:
                return choose_device(name)
            except ValueError:
                break
    return "cpu"


def block_size(device: str) -> int | None:
    """The block size for an elementwise problem. None stands for the host's usual size."""
    return None if device == "cpu" else _DEVICE_BLOCKS[-1]


class CompiledPass:
    """A problem's first pass as a jitted function of its arrays, in float64."""

    def __init__(self, problem: Problem) -> None:
        # Only dtypes and ranks matter from here on, and the caller's arrays must not be kept.
        case = problem.case.map_arrays(lambda array: np.zeros((1,) * array.ndim, array.dtype))
        self.problem, self.estimated = replace(problem, case=case), False
        self.function = jax.jit(self._run)

    def _run(self, *values: Array) -> tuple[list[Reading], Array]:
        with np.errstate(all="ignore"):
            found = passes.run(self.problem, jnp, values)
        self.estimated = found.estimated
        return list(found.readings.values()), found.opened


def first_pass(problem: Problem, device: str) -> passes.Pass | None:
    """Compute the values and σ on a device, or return None if NumPy must do the work.

    The passes for structural zeros and for kinks are rarely needed, and always run in NumPy.
    """
    if device == "cpu":
        return None
    arrays, elementwise = problem.arrays(), problem.derivatives.elementwise
    values, size = list(map(widen, arrays)), arrays[0].size
    # XLA may flush float64 subnormals to 0. Subnormals of narrower dtypes are normal in float64.
    if not size or any(is_floating(v.dtype) and v[abs(v) < FLOAT64.floor].any() for v in values):
        return None
    if elementwise:
        padded = next(block for block in _DEVICE_BLOCKS if block >= size)
        values = [np.pad(value, (0, padded - size), "edge") for value in values]
    key = (problem.claimed, *(array.dtype for array in arrays))
    if key not in problem.derivatives.compiled:
        problem.derivatives.compiled[key] = CompiledPass(problem)
    compiled = problem.derivatives.compiled[key]
    with own_settings():
        results = compiled.function(*jax.device_put(values, find_device(device)))
    readings, opened = jax.tree.map(
        lambda array: np.asarray(array)[:size] if elementwise and array.ndim else np.asarray(array),
        results,
    )
    return passes.Pass(dict(zip(problem.derivatives.parts, readings)), opened, compiled.estimated)
