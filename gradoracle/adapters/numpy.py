"""A hand-written forward and backward on NumPy arrays, such as the wrappers of a C kernel.

`forward(*inputs, **params)` returns an array or a tuple of arrays.
`backward(cotangent, *inputs, **params)` returns one gradient an input, with None for zero.
The cotangent is a tuple if there are several floating outputs.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from ._load import load_candidate
from .base import Adapter, Data, Job, Unsupported, as_data, as_numpy

_PAIR = "candidate=(forward, backward)"


class Numpy(Adapter):
    name = "numpy"
    dtypes = (*Adapter.dtypes, "complex64", "complex128")
    conjugate = True
    strided = True

    def array(self, data: Data) -> Any:
        try:
            dtype = np.dtype(data.dtype)
        except TypeError:
            raise Unsupported(f"NumPy has no {data.dtype} until ml_dtypes is imported") from None
        return as_numpy(data, dtype)

    def data(self, array: Any) -> Data:
        return as_data(np.array(array, order="C"))  # A copy: a kernel may reuse its buffer.

    def evaluate(self, job: Job) -> list[Data | None]:
        pair = load_candidate(job.function)
        if isinstance(pair, str):
            raise Unsupported(f"NumPy has no gradients of its own; pass {_PAIR}")
        if not (isinstance(pair, tuple) and len(pair) == 2 and all(map(callable, pair))):
            raise TypeError(f"the numpy adapter needs two functions, {_PAIR}, not {pair!r}")
        if job.vectors and job.forward is not None:
            raise Unsupported("a forward and backward pair has no forward mode")
        if len(job.vectors) > 1:
            raise Unsupported("a forward and backward pair gives the first order only")
        inputs = [self.array(x) for x in job.inputs]
        if job.vectors:
            return self._backward(pair[1], inputs, job)
        outputs = [self._read(y, "forward") for y in _as_list(pair[0](*inputs, **job.params))]
        return [y for y in outputs if y.floating]

    def _backward(self, backward: Any, inputs: list[Any], job: Job) -> list[Data | None]:
        def convert(data: Data) -> Data:
            same = job.conjugate == self.conjugate or "complex" not in data.dtype
            return data if same else data._replace(values=np.asarray(data.values.conj()))

        heads = tuple(self.array(convert(v)) for v in job.vectors[0])
        result = backward(heads[0] if len(heads) == 1 else heads, *inputs, **job.params)
        gradients = _as_list(result)
        if len(gradients) != len(inputs):
            raise ValueError(
                "backward must return one gradient an input, with None where there is none, "
                f"but it returned {len(gradients)} for {len(inputs)}"
            )
        wanted = [gradients[i] for i in job.wrt]
        return [None if g is None else convert(self._read(g, "backward")) for g in wanted]

    def _read(self, result: Any, source: str) -> Data:
        data = self.data(result)
        if data.values.dtype.kind not in "biufc":
            raise TypeError(f"{source} must return NumPy arrays, not {type(result).__name__}")
        return data


def _as_list(result: Any) -> list[Any]:
    return list(result) if isinstance(result, (list, tuple)) else [result]
