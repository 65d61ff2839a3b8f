"""JAX, with its own derivative rules and none of the oracle's."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax, nn
from jax.scipy import special

from .base import Adapter, Data, Function, Job


def _same(module: Any, names: str) -> dict[str, Callable[..., Any]]:
    return {name: getattr(module, name) for name in names.split()}


OPERATORS: dict[str, Callable[..., Any]] = {
    # Elementwise maths
    **_same(jnp, "sin cos tan sinh cosh tanh arcsin arccos arctan arcsinh arccosh arctanh"),
    **_same(jnp, "exp exp2 expm1 log log2 log10 log1p sqrt cbrt square reciprocal abs negative"),
    **_same(jnp, "add subtract multiply divide power mod fmod maximum minimum fmax fmin copysign"),
    **_same(jnp, "arctan2 hypot logaddexp logaddexp2 ldexp sinc radians degrees clip"),
    **_same(jnp, "floor ceil trunc round sign"),
    "rcbrt": lambda x: 1 / jnp.cbrt(x),
    "rsqrt": lax.rsqrt,
    # Activations
    **_same(nn, "relu relu6 leaky_relu elu selu celu silu mish sigmoid log_sigmoid"),
    **_same(nn, "squareplus sparse_plus sparse_sigmoid"),
    "gelu": lambda x, approximate: nn.gelu(x, approximate == "tanh"),
    "hardsigmoid": nn.hard_sigmoid,
    "hardswish": nn.hard_swish,
    "hardtanh": lambda x, min_val, max_val: (
        nn.hard_tanh(x) if (min_val, max_val) == (-1, 1) else jnp.clip(x, min_val, max_val)
    ),
    "prelu": lambda x, weight: nn.leaky_relu(
        x, weight.reshape(() if weight.size == 1 else (-1, *[1] * (x.ndim - 2)))
    ),
    "softplus": lambda x, beta: nn.softplus(x) if beta == 1 else nn.softplus(beta * x) / beta,
    "softsign": nn.soft_sign,
    # Special functions
    **_same(special, "erf erfc erfinv gammaln digamma entr logit ndtr ndtri log_ndtr"),
    **_same(special, "i0 i0e i1 i1e xlogy xlog1py gammainc gammaincc zeta betaln spence"),
    **_same(special, "gamma beta rel_entr"),
    **({"erfcx": special.erfcx} if hasattr(special, "erfcx") else {}),
    "multigammaln": lambda x, d: special.multigammaln(x, d),
    "polygamma": lambda x, n: special.polygamma(n, x),
    # Reductions
    **_same(jnp, "mean sum"),
    # Layers
    "linear": lambda x, weight, bias=None: x @ weight.T if bias is None else x @ weight.T + bias,
    "matmul": jnp.matmul,
    "softmax": nn.softmax,
}


def _find(device: str) -> Any:
    platform, _, number = device.partition(":")
    try:
        return jax.devices(platform)[int(number or 0)]
    except (IndexError, RuntimeError, ValueError) as error:
        raise ValueError(f"JAX cannot use the device {device!r}: {error}") from None


class Jax(Adapter):
    name = "jax"
    operators = OPERATORS
    dtypes = (*Adapter.dtypes, "complex64", "complex128")
    declines = (
        r"Differentiation rule for .* not implemented|Unsupported dtype|does not accept dtype"
        r"|can't apply forward-mode autodiff|Reverse-mode differentiation does not work"
        r"|is not supported, see docstring|gradient with respect to .* not supported"
    )

    def __init__(self, device: str | None = None) -> None:
        self.device = device
        _find(device or "cpu")

    def array(self, data: Data) -> Any:
        values = np.array(data.values, jnp.bfloat16 if data.dtype == "bfloat16" else data.dtype)
        return jax.device_put(values, _find(data.device or self.device or "cpu"))

    def data(self, array: Any) -> Data:
        values, device = np.asarray(array), None
        if isinstance(array, jax.Array):
            found = min(array.devices(), key=lambda device: device.id)
            platform = "cuda" if found.platform == "gpu" else found.platform
            device = f"{platform}:{jax.devices(found.platform).index(found)}"
        dtype = values.dtype.name
        return Data(
            values.astype(np.float32) if dtype == "bfloat16" else values, dtype, None, device
        )

    @contextmanager
    def context(self, job: Job) -> Iterator[None]:
        wide = any(x.dtype in ("float64", "complex128") for x in job.inputs)
        with jax.enable_x64(wide or jax.enable_x64.value):
            yield

    def vjp(
        self, function: Function, primals: list[Any], cotangents: list[Any], nested: bool
    ) -> Sequence[Any]:
        outputs, pull = jax.vjp(function, primals)
        return pull([v.astype(y.dtype) for y, v in zip(outputs, cotangents)])[0]

    def jvp(
        self, function: Function, primals: list[Any], tangents: list[Any], nested: bool
    ) -> Sequence[Any]:
        return jax.jvp(function, (primals,), (tangents,))[1]
