"""A hand-written forward and backward on NumPy arrays, such as the wrappers of a C kernel.

`forward(*inputs, **params)` returns an array or a tuple of arrays.
`backward(cotangent, *inputs, **params)` returns one gradient per input, with None for zero.
The cotangent is a tuple if there are several floating outputs.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from ._load import load_candidate
from ._refusals import FORWARD, describe_type, stage
from ._training import StepOutcome, TrainingStep, Usage, same_bits, scaled
from .base import FLOAT8, Adapter, Data, Job, Unsupported, as_data, as_numpy

_PAIR = "candidate=(forward, backward)"


class Numpy(Adapter):
    name = "numpy"
    dtypes = (*Adapter.dtypes, *FLOAT8, "complex64", "complex128")
    conjugate = True
    strided = True
    usages = frozenset({"native"})

    def array(self, data: Data) -> Any:
        try:
            dtype = np.dtype(data.dtype)
        except TypeError:
            raise Unsupported(f"NumPy has no {data.dtype} until ml_dtypes is imported") from None
        return as_numpy(data, dtype)

    def data(self, array: Any) -> Data:
        return as_data(np.array(array, order="C"))  # A copy: a kernel may reuse its buffer.

    def evaluate(self, job: Job) -> list[Data | None]:
        forward, backward = _pair(job)
        if job.vectors and job.forward is not None:
            raise Unsupported("a forward and backward pair has no forward mode")
        if len(job.vectors) > 1:
            raise Unsupported("a forward and backward pair gives the first order only")
        if job.vectors:
            return self._backward(backward, job, [])
        return [y for y in self._values(forward, job, []) if y.floating]

    def train(self, job: Job, usage: Usage) -> list[StepOutcome]:
        if "native" not in self.served or job.vectors:
            return [self._evaluated(job, usage, step) for step in usage.steps or [TrainingStep(())]]
        if not usage.steps:
            return [StepOutcome(self._values(_pair(job)[0], job, []))]
        return [self._step(job, step, watched=usage.watched) for step in usage.steps]

    def _step(self, job: Job, step: TrainingStep, *, watched: bool) -> StepOutcome:
        forward, backward = _pair(job)
        given: list[tuple[str, int, Data, Any]] = []
        values = self._values(forward, job, given)
        job = job._replace(vectors=[[scaled(v, step.scale) for v in step.cotangents]])
        gradients = [scaled(g, 1 / step.scale) for g in self._backward(backward, job, given)]
        written = [
            (kind, k)
            for kind, k, data, array in given
            if watched and not same_bits(as_data(array).values, as_data(self.array(data)).values)
        ]
        return StepOutcome([y for y in values if y.floating and step.values], gradients, written)

    def _arguments(self, kind: str, arrays: Sequence[Data], given: list[Any]) -> list[Any]:
        """Make a kernel's arguments, and list them in `given` to be checked for writes."""
        made = list(map(self.array, arrays))
        given += [(kind, k, *pair) for k, pair in enumerate(zip(arrays, made))]
        return made

    def _values(self, forward: Any, job: Job, given: list[Any]) -> list[Data]:
        with stage(FORWARD):
            result = forward(*self._arguments("input", job.inputs, given), **job.params)
        return [self._read(y, "forward") for y in _as_list(result)]

    def _backward(self, backward: Any, job: Job, given: list[Any]) -> list[Data | None]:
        convert = partial(self._converted, job)
        inputs = self._arguments("input", job.inputs, given)
        heads = tuple(self._arguments("cotangent", list(map(convert, job.vectors[0])), given))
        result = backward(heads[0] if len(heads) == 1 else heads, *inputs, **job.params)
        gradients = _as_list(result)
        if len(gradients) != len(inputs):
            raise ValueError(
                "backward must return one NumPy array per input, with None where there is no "
                f"gradient, but it returned {len(gradients)} for {len(inputs)} "
                f"({describe_type(result)})"
            )
        wanted = [gradients[i] for i in job.wrt]
        return [None if g is None else convert(self._read(g, "backward")) for g in wanted]

    def _read(self, result: Any, source: str) -> Data:
        data = self.data(result)
        if data.values.dtype.kind not in "biufc":
            raise TypeError(f"{source} must return NumPy arrays, not {describe_type(result)}")
        return data


def _pair(job: Job) -> tuple[Any, Any]:
    pair = load_candidate(job.function)
    if isinstance(pair, str):
        raise Unsupported(f"NumPy has no gradients of its own; pass {_PAIR}")
    if not (isinstance(pair, tuple) and len(pair) == 2 and all(map(callable, pair))):
        raise TypeError(f"the numpy adapter needs two functions, {_PAIR}, not {pair!r}")
    return pair


def _as_list(result: Any) -> list[Any]:
    return list(result) if isinstance(result, (list, tuple)) else [result]
