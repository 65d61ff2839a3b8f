"""Elementwise operators."""

import inspect
from functools import partial
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from gradoracle._catalogue import lookup
from gradoracle._torch.table import Function, lower_all, lowers


def _promoted(function: Function) -> Function:
    """A function whose integer operands become floats first, if its result is one."""

    def lowering(*args: Any, out: Any, **kwargs: Any) -> Any:
        def promote(x: Any) -> Any:
            whole = isinstance(x, Array) and x.dtype.kind in "biu"
            return x.astype(float) if whole and out.dtype.kind in "fc" else x

        return function(*map(promote, args), **kwargs)

    own = list(inspect.signature(function).parameters.values())
    extra = inspect.Parameter("out", inspect.Parameter.KEYWORD_ONLY)
    lowering.__signature__ = inspect.Signature([*own, extra])  # type: ignore[attr-defined]
    return lowering


def _times(factor: Any, x: Any) -> Any:
    return x if isinstance(factor, int | float) and factor == 1 else factor * x


def _divide(a: Any, b: Any, rounding_mode: str | None = None) -> Any:
    if rounding_mode is None:
        return jnp.true_divide(a, b)
    return jnp.floor_divide(a, b) if rounding_mode == "floor" else jnp.trunc(jnp.divide(a, b))


def _power(x: Any, exponent: Any) -> Any:
    if isinstance(exponent, int | float) and float(exponent).is_integer() and abs(exponent) <= 64:
        return lax.integer_pow(x, int(exponent))
    return jnp.power(x, exponent)


def _elu(x: Array, alpha: float = 1, scale: float = 1, input_scale: float = 1) -> Array:
    if input_scale == 1:
        return _times(scale, lookup("elu")(x, alpha=alpha))
    negative = alpha * jnp.expm1(input_scale * jnp.where(x > 0, 0.0, x))
    return _times(scale, jnp.where(x > 0, x, negative))


def _softplus(x: Array, beta: float = 1, threshold: float = 20) -> Array:
    return jnp.where(_times(beta, x) > threshold, x, lookup("softplus")(x, beta=beta))


def _round(x: Array, decimals: int = 0) -> Array:
    return jnp.round(x * 10.0**decimals) / 10.0**decimals if decimals else jnp.round(x)


_CATALOGUE = """abs acos acosh add angle asin asinh atan atan2 atanh ceil celu complex copysign cos
    cosh deg2rad digamma erf erfc erfinv exp exp2 expm1 floor fmax fmin fmod frac gelu hardshrink
    hardsigmoid hardswish hardtanh hypot i0 igamma igammac leaky_relu lgamma log log10 log1p log2
    logaddexp logaddexp2 logit maximum minimum mish mul neg rad2deg reciprocal relu remainder rsqrt
    sigmoid sign silu sin sinc sinh softshrink sqrt sub tan tanh trunc xlogy addcmul addcdiv
    special_entr special_erfcx special_i0e special_i1 special_i1e special_log_ndtr special_ndtri
    special_xlog1py special_zeta"""
_OTHERS: dict[str, Function] = {
    "add": lambda a, b, alpha: a + alpha * b,
    "sub": lambda a, b, alpha: a - alpha * b,
    "rsub": lambda a, b, alpha=1: b - _times(alpha, a),
    "div": _divide,
    "floor_divide": lambda a, b: jnp.floor_divide(a, b),
    "pow": _power,
    "ldexp": lambda a, b: a * jnp.exp2(b),
    "sgn": lambda x: jnp.sign(x),
    "round": _round,
    "clamp": lambda x, min=None, max=None: jnp.clip(x, min, max),
    "clamp_min": lambda x, low: jnp.maximum(x, low),
    "clamp_max": lambda x, high: jnp.minimum(x, high),
    "_conj_physical conj_physical": lambda x: jnp.conj(x),
    "polygamma": lambda n, x: lookup("polygamma")(x, n=n),
    "mvlgamma": lambda x, p: lookup("multigammaln")(x, d=p),
    "nextafter": lambda x, y: jnp.where(x == y, lax.stop_gradient(x), x),  # To one rounding.
    "elu": _elu,
    "softplus": _softplus,
    "threshold": lambda x, threshold, value: jnp.where(x <= threshold, value, x),
    "_prelu_kernel": lambda x, weight: jnp.where(x > 0, x, weight * x),
    "glu": lambda x, dim=-1: lookup("glu")(x, axis=dim),
}
_LOGIC = """eq:equal ne:not_equal lt:less le:less_equal gt:greater ge:greater_equal isnan isinf
    isneginf isposinf signbit logical_and logical_or logical_xor logical_not bitwise_and bitwise_or
    bitwise_xor bitwise_not"""

for _name in _CATALOGUE.split():
    lowers(_name)(_promoted(lookup(_name.removeprefix("special_")).function))
for _op in map(lookup, ("lerp", "polar")):
    lowers(_op.name, formulas=_op.formulas)(_op)
lower_all({names: _promoted(function) for names, function in _OTHERS.items()})
for _names in (pair.split(":") for pair in _LOGIC.split()):
    lowers(_names[0])(partial(lambda name, *args: getattr(jnp, name)(*args), _names[-1]))
lowers("log_sigmoid_forward", outputs=1)(lookup("log_sigmoid"))


@lowers("frexp", outputs=1)
def _mantissa(x: Array, *, recorded: Any) -> Array:
    return x * 0.5 ** recorded[1]


@lowers("native_dropout", outputs=1)
def _dropout(x: Array, p: float, train: bool | None, *, recorded: Any) -> Array:
    return x if train is False else jnp.where(recorded[1], x / (1 - p) if p < 1 else 0.0, 0.0)


@lowers("rrelu_with_noise")
def _rrelu(
    x: Array,
    _noise: Any,
    lower: float = 1 / 8,
    upper: float = 1 / 3,
    training: bool = False,
    *,
    recorded: Any,
) -> Array:
    return jnp.where(x > 0, x, x * (recorded[1] if training else (lower + upper) / 2))
