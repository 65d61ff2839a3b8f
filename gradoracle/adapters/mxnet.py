"""MXNet 1.6 to 1.9."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

import mxnet as mx
import numpy as np
from mxnet import autograd, nd

from ._mxnet_operators import OPERATORS
from .base import Adapter, Data, Function, Job, as_data


def _is_recorded(y: Any) -> bool:
    try:
        autograd.get_symbol(y)
    except mx.MXNetError:
        return False
    return True


def _gradients(outputs: list, heads: list, primals: list, nested: bool) -> list[Any]:
    """None for a primal that the outputs do not depend on, which MXNet takes for an error."""
    used = list(range(len(primals)))
    while used:
        try:
            if not nested:
                autograd.backward(outputs, heads)
                return [x.grad for x in primals]
            found = autograd.grad(outputs, [primals[k] for k in used], heads, create_graph=True)
            return list(map(dict(zip(used, found)).get, range(len(primals))))
        except mx.MXNetError as error:
            if "no inputs in computation graph that require gradients" in str(error):
                break
            unused = re.search(r"(\d+)-th variable because it is unreachable", str(error))
            if not (unused and nested):
                raise
            del used[int(unused[1]) - 1]
    return [None] * len(primals)


class Mxnet(Adapter):
    name = "mxnet"
    operators = OPERATORS
    dtypes = ("float16", "float32", "float64")
    eager = True
    _array_types = (nd.NDArray,)
    declines = (
        r"is non-differentiable because|FP16 gemm on cpu not implemented|Unsupported data type"
        r"|only supports (float32/float64|32-bit and 64-bit)|only supported by CuDNN"
        r"|Incompatible attr in node.* expected float|[Oo]nly 1D or 2D Deconvolution"
        r"|float16 is unsupported in linalg"
    )

    def __init__(self, device: str | None = None) -> None:
        self.device = device
        kind, _, number = (device or "cpu").partition(":")
        try:
            self._context = mx.Context({"cuda": "gpu"}.get(kind, kind), int(number or 0))
            nd.zeros(1, self._context).wait_to_read()
        except (KeyError, ValueError, mx.MXNetError) as error:
            raise ValueError(f"MXNet cannot use the device {device!r}: {error}") from None

    def array(self, data: Data) -> Any:
        # Without `dtype`, everything would become float32.
        with mx.np_shape():
            return nd.array(np.array(data.values, order="C"), self._context, data.dtype)

    def data(self, array: Any) -> Data:
        with mx.np_shape():
            return as_data(array.asnumpy())

    @contextmanager
    def context(self, job: Job) -> Iterator[None]:
        try:
            with mx.np_shape(), self._context, autograd.train_mode():
                yield
        finally:
            # Errors arrive late. One that nothing has read would be blamed on the next job.
            with suppress(mx.MXNetError):
                nd.waitall()

    def vjp(
        self, function: Function, primals: list[Any], cotangents: list[Any], nested: bool
    ) -> Sequence[Any]:
        if not nested:
            for x in primals:
                x.attach_grad()
        with autograd.record():
            pairs = [(y, v) for y, v in zip(function(primals), cotangents) if _is_recorded(y)]
            if not pairs:
                return [None] * len(primals)
            outputs, heads = map(list, zip(*self._heads(pairs)))
            return _gradients(outputs, heads, primals, nested)

    def _heads(self, pairs: list[tuple[Any, Any]]) -> list[tuple[Any, Any]]:
        """The outputs to differentiate, each with its head gradient."""
        return pairs

    def _derive(self, job: Job) -> Sequence[Any]:
        results, count = super()._derive(job), len(job.wrt)
        if len(job.vectors) < 2:
            return results
        return [*results[:count], *Adapter._derive(_CotangentGradient(self.device), job)[count:]]


class _CotangentGradient(Mxnet):
    """Takes the gradient for a cotangent v, which `autograd.grad` holds constant.

    The product y · v has no second order in MXNet. So −cos(y − y₀ + v − v₀) is added to what is
    differentiated: it sends 0 into the operator's backward, with a slope of 1 for v. That is exact
    up to order 3, after which MXNet declines the cosine.
    """

    def _heads(self, pairs: list[tuple[Any, Any]]) -> list[tuple[Any, Any]]:
        def step(x: Any) -> Any:
            return nd.elemwise_add(x, -x.detach())

        return pairs + [
            (nd.cos(nd.elemwise_add(step(y), step(v))), -nd.ones_like(v.detach()))
            for y, v in pairs
            if v.grad is not None
        ]
