"""autograd. Its arrays are NumPy's, so it is never inferred: pass `framework="autograd"`."""

import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from importlib import import_module
from typing import Any

import autograd.numpy as anp
import numpy as np
from autograd import builtins, make_jvp, make_vjp
from autograd.extend import defvjp, primitive

from .base import Adapter, Data, Function, Job, Unsupported, storage


def _same(module: Any, names: str) -> dict[str, Callable[..., Any]]:
    return {name: getattr(module, name) for name in names.split()}


def _scipy(module: str, name: str) -> Callable[..., Any]:
    """A function of `autograd.scipy`, which needs SciPy, as the rest of autograd does not."""

    def call(*inputs: Any, **params: Any) -> Any:
        try:
            found = import_module(f"autograd.scipy.{module}")
        except ModuleNotFoundError as error:
            raise Unsupported(f"autograd's {name} needs SciPy") from error
        return getattr(found, name)(*inputs, **params)

    return call


def _special(names: str) -> dict[str, Callable[..., Any]]:
    return {name: _scipy("special", name) for name in names.split()}


OPERATORS: dict[str, Callable[..., Any]] = {
    # Elementwise maths
    **_same(anp, "sin cos tan sinh cosh tanh arcsin arccos arctan arcsinh arccosh arctanh"),
    **_same(anp, "exp exp2 expm1 log log2 log10 log1p sqrt square reciprocal abs negative"),
    **_same(anp, "add subtract multiply divide power mod maximum minimum fmax fmin"),
    **_same(anp, "arctan2 hypot logaddexp logaddexp2 sinc radians degrees"),
    **_same(anp, "floor ceil trunc round sign"),
    "clip": lambda x, min, max: anp.clip(x, min, max),
    # Special functions
    **_special("erf erfc erfinv gamma gammaln digamma beta betaln gammainc gammaincc i0 i1"),
    "log_ndtr": _scipy("stats.norm", "logcdf"),
    "logit": lambda x, eps: _scipy("special", "logit")(
        x if eps is None else anp.clip(x, eps, 1 - eps)
    ),
    "multigammaln": lambda x, d: _scipy("special", "multigammaln")(x, d),
    "ndtr": _scipy("stats.norm", "cdf"),
    "polygamma": lambda x, n: _scipy("special", "polygamma")(n, x),
    "sigmoid": _scipy("special", "expit"),
}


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
    declines = r"(VJP|JVP) of .* not defined"

    def array(self, data: Data) -> Any:
        if not data.strides:
            return np.array(data.values, order="C")
        steps = [stride * data.values.itemsize for stride in data.strides]
        return np.lib.stride_tricks.as_strided(storage(data), data.values.shape, steps)

    def data(self, array: Any) -> Data:
        values = np.array(array)
        return Data(values, values.dtype.name)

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
