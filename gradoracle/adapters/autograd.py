"""autograd. Its arrays are NumPy's, so it is never inferred: pass `framework="autograd"`."""

from __future__ import annotations

import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import autograd.numpy as anp
import numpy as np
from autograd import builtins, make_jvp, make_vjp
from autograd.extend import defvjp, primitive
from autograd.tracer import getval

from ._autograd_operators import OPERATORS
from .base import Adapter, Data, Function, Job, as_data, as_numpy


@primitive
def _tap(root: Any, x: Any, gradients: list[Any], position: int) -> Any:
    """`x`, whose gradient is put in `gradients` just as it arrives.

    The gradient for a list of arrays is added to zeros, which would hide a wrong shape.
    """
    return x


def _record(ans: Any, root: Any, x: Any, gradients: list[Any], position: int) -> Any:
    def record(gradient: Any) -> float:
        gradients[position] = gradient
        return 0.0

    return record


defvjp(_tap, _record, lambda *_: lambda gradient: gradient)


class Autograd(Adapter):
    name = "autograd"
    operators = OPERATORS
    dtypes = ("float16", "float32", "float64", "complex64", "complex128")
    strided = True
    eager = True
    usages = Adapter.usages - {"mixed"}
    declines = (
        r"(VJP|JVP) of .* not defined|(Gradient of|FFT gradient for) .* not implemented"
        r"|is unsupported in linalg|ufunc '\w+' not supported for the input types"
    )

    def array(self, data: Data) -> Any:
        return as_numpy(data, data.values.dtype)

    def data(self, array: Any) -> Data:
        return as_data(np.array(getval(array)))

    def conj(self, array: Any) -> Any:
        return anp.conj(array)

    @contextmanager
    def context(self, job: Job) -> Iterator[None]:
        with warnings.catch_warnings(), np.errstate(all="ignore"):
            warnings.filterwarnings("ignore", "Output seems independent of input")
            yield

    def vjp(
        self, function: Function, primals: list[Any], cotangents: list[Any], nested: bool
    ) -> Sequence[Any]:
        gradients = [None] * len(primals)

        def tapped(root: Any) -> Any:
            inputs = [_tap(root, x, gradients, k) for k, x in enumerate(primals)]
            return builtins.list(function(inputs))

        make_vjp(tapped)(0.0)[0](cotangents)
        return gradients

    def jvp(
        self, function: Function, primals: list[Any], tangents: list[Any], nested: bool
    ) -> Sequence[Any]:
        push = make_jvp(lambda primals: builtins.list(function(list(primals))))
        return list(push(builtins.list(primals))(tangents)[1])
