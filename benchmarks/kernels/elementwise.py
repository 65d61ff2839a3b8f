"""Elementwise kernels."""

import math

import jax
import jax.numpy as jnp
import torch

from benchmarks.kernels.toolkit import (
    ALL,
    BF16,
    F16,
    F32,
    F64,
    Case,
    Family,
    fuse,
    loader,
    normal,
    widen,
)

# SwiGLU


def swiglu_reference(gate, up):
    return jax.nn.silu(gate) * up


def swiglu_kernel(variant):
    load = loader(variant)

    def forward(gate, up):
        sigmoid = torch.sigmoid(widen(gate))
        y = widen(gate) * sigmoid * widen(up)
        return y.to(gate.dtype), (gate, up, sigmoid)

    def backward(grad, gate, up, saved_sigmoid):
        grad, gate, up = load(grad), load(gate), load(up)
        # The saved sigmoid has no graph, so a second derivative sees a constant.
        sigmoid = saved_sigmoid if variant == "constant_sigmoid" else gate.sigmoid()
        silu = gate * sigmoid
        slope = sigmoid + silu * (1 - sigmoid)
        if variant == "product_term_dropped":
            slope = sigmoid
        return grad * up * slope, grad * silu

    return fuse(forward, backward)


# GELU, exact form


def gelu_reference(x):
    return jax.nn.gelu(x, approximate=False)


def gelu_kernel(variant):
    load = loader(variant)
    peak = 0.3979422804 if variant == "third_digit" else 1 / math.sqrt(2 * math.pi)

    def cdf(x):
        return 0.5 * (1 + torch.erf(x * math.sqrt(0.5)))

    def forward(x):
        return (widen(x) * cdf(widen(x))).to(x.dtype), (x,)

    def backward(grad, x):
        grad, x = load(grad), load(x)
        if variant == "tanh_derivative":
            tanh = torch.tanh(2 * peak * (x + 0.044715 * x**3))
            inner = 2 * peak * (1 + 3 * 0.044715 * x * x)
            return (grad * 0.5 * (1 + tanh + x * (1 - tanh * tanh) * inner),)
        exponent = -x * x if variant == "half_missing" else -0.5 * x * x
        return (grad * (cdf(x) + x * peak * torch.exp(exponent)),)

    return fuse(forward, backward)


# Softplus

BETA = 2.0


def softplus_reference(x):
    return jax.nn.softplus(BETA * x) / BETA


def softplus_inputs(rng):
    x = 2 * rng.normal(size=2048)
    x[:4] = [-60, -25, 25, 60]
    return [x]


def softplus_kernel(variant):
    def forward(x):
        z = BETA * widen(x)
        y = ((z.clamp(min=0) + torch.log1p(torch.exp(-z.abs()))) / BETA).to(x.dtype)
        return y, (x, y)

    def backward(grad, x, y):
        z = BETA * widen(x)
        if variant == "from_output":
            slope = -torch.expm1(-BETA * widen(y))
        elif variant == "exp_overflow":
            slope = z.exp() / (1 + z.exp())
        elif variant == "early_threshold":
            slope = torch.where(z > 5, 1, z.sigmoid())
        elif variant == "beta_dropped":
            slope = widen(x).sigmoid()
        else:
            slope = z.sigmoid()
        return (widen(grad) * slope,)

    return fuse(forward, backward)


# fmod


def fmod_reference(a, b):
    return jnp.fmod(a, b)


def fmod_inputs(rng):
    return [4 * rng.normal(size=2048), rng.uniform(0.5, 3, size=2048)]


def fmod_kernel(variant):
    def forward(a, b):
        y = torch.fmod(a, b)
        return y, (a, b, y)

    def backward(grad, a, b, y):
        grad, a, b, y = map(widen, (grad, a, b, y))
        if variant == "from_output":
            quotient = ((a - y) / b).round()
        elif variant == "floor_for_trunc":
            quotient = (a / b).floor()
        elif variant == "quotient_in_bfloat16":
            quotient = (a / b).bfloat16().trunc()
        elif variant == "divisor_gradient_dropped":
            quotient = 0
        else:
            quotient = (a / b).trunc()
        return grad, -grad * quotient

    return fuse(forward, backward)


# arcsin, with a hand-written double backward


def arcsin_reference(x):
    return jnp.arcsin(x)


def arcsin_inputs(rng):
    return [rng.uniform(-0.98, 0.98, size=2048)]


def arcsin_kernel(variant):
    load = loader(variant)

    def slope(x):
        return torch.rsqrt((1 - x) * (1 + x))

    def first_backward(grad, x):
        dx = (load(grad) * slope(load(x))).to(x.dtype)
        return dx, (grad, x, dx)

    def second_backward(outer, grad, x, dx):
        outer, grad, x, dx = map(load, (outer, grad, x, dx))
        # Recovering the slope as dx / grad gives 0 / 0 wherever grad is zero.
        first = dx / grad if variant == "nan_at_zero_cotangent" else slope(x)
        if variant == "eps_in_second_derivative":
            first = torch.rsqrt(1 - x * x + 1e-4)
        power = 2 if variant == "wrong_power" else 3
        return outer * first, outer * grad * x * first**power

    backward = fuse(first_backward, second_backward)
    return fuse(lambda x: (torch.asin(x), (x,)), lambda grad, x: (backward(grad, x),))


SWIGLU = Family("swiglu", swiglu_reference, swiglu_kernel, normal((16, 128), (16, 128), scale=2))
GELU = Family("gelu", gelu_reference, gelu_kernel, normal((4096,), scale=2))
SOFTPLUS = Family("softplus", softplus_reference, softplus_kernel, softplus_inputs)
FMOD = Family("fmod", fmod_reference, fmod_kernel, fmod_inputs)
ARCSIN = Family("arcsin", arcsin_reference, arcsin_kernel, arcsin_inputs)

CASES: list[Case] = [
    SWIGLU.sound("upcast", order=2),
    SWIGLU.sound("native", order=2),
    SWIGLU.faulty("product_term_dropped", ALL),
    SWIGLU.faulty("float32_cast", (F64,)),
    SWIGLU.faulty("constant_sigmoid", ALL, order=2),
    GELU.sound("upcast"),
    GELU.sound("native"),
    GELU.faulty("half_missing", ALL),
    GELU.faulty("tanh_derivative", (F32, F64)),
    GELU.faulty("third_digit", (F32, F64)),
    SOFTPLUS.sound("upcast"),
    SOFTPLUS.sound("from_output"),
    SOFTPLUS.faulty("beta_dropped", ALL),
    SOFTPLUS.faulty("exp_overflow", (BF16, F16, F32)),
    SOFTPLUS.faulty("early_threshold", (F32, F64)),
    FMOD.sound("upcast"),
    FMOD.sound("from_output"),
    FMOD.faulty("divisor_gradient_dropped", ALL),
    FMOD.faulty("floor_for_trunc", ALL),
    FMOD.faulty("quotient_in_bfloat16", (F16, F32, F64)),
    ARCSIN.sound("upcast", order=2),
    ARCSIN.sound("native", order=2),
    ARCSIN.faulty("wrong_power", ALL, order=2),
    ARCSIN.faulty("nan_at_zero_cotangent", ALL, order=2),
    ARCSIN.faulty("eps_in_second_derivative", (F32, F64), order=2),
]
