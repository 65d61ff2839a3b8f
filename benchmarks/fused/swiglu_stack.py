"""Three pre-norm SwiGLU layers; only each layer's input is saved."""

import jax
import jax.numpy as jnp
import torch
import torch.nn.functional as F

from benchmarks.fused.hardware import (
    ALL,
    NORM_EPS,
    fast_exp,
    inverse_rms,
    matmul_unit,
    shuffled,
    silu_slope,
    stored,
)
from benchmarks.kernels.toolkit import F16, F32, Family, blocks, fuse, widen


def reference(x, w_gate, w_up, w_down):
    for gate, up, down in zip(w_gate, w_up, w_down):
        unit = x * jax.lax.rsqrt(jnp.mean(x * x, -1, keepdims=True) + NORM_EPS)
        x = x + (jax.nn.silu(unit @ gate) * (unit @ up)) @ down
    return x


def torch_reference(x, w_gate, w_up, w_down):
    for gate, up, down in zip(w_gate, w_up, w_down):
        unit = F.rms_norm(x, x.shape[-1:], eps=NORM_EPS)
        x = x + (F.silu(unit @ gate) * (unit @ up)) @ down
    return x


def make_inputs(rng):
    w_gate, w_up = rng.normal(size=(2, 3, 48, 64)) / 7
    return [rng.normal(size=(65, 48)), w_gate, w_up, rng.normal(size=(3, 64, 48)) / 16]


def kernel(variant):
    def forward(x, *weights):
        dot, layer_inputs = matmul_unit(variant, x.dtype), []
        dtype, x = x.dtype, widen(x)
        for w_gate, w_up, w_down in zip(*weights):
            layer_inputs.append(x)
            unit = x * inverse_rms(x)
            x = x + dot(F.silu(dot(unit, w_gate)) * dot(unit, w_up), w_down)
            x = x if variant == "upcast" else stored(x, dtype)
        return x.to(dtype), (torch.stack(layer_inputs), *weights)

    def backward(grad, layer_inputs, *weights):
        dtype, grad = grad.dtype, widen(grad)
        dot = matmul_unit(variant, dtype)
        dw_gate, dw_up, dw_down = (torch.zeros_like(widen(w)) for w in weights)
        for layer in reversed(range(len(layer_inputs))):
            x, w_gate, w_up, w_down = (t[layer] for t in (layer_inputs, *weights))
            if variant != "stale_rstd" or layer != 1:
                rstd = inverse_rms(x)
            unit = x * rstd
            gate, up, dhidden = dot(unit, w_gate), dot(unit, w_up), dot(grad, w_down.T)
            sigmoid = 1 / (1 + fast_exp(-gate))
            dgate = dhidden * up * silu_slope(gate, sigmoid)
            dup, hidden = dhidden * gate * sigmoid, gate * sigmoid * up
            splits = blocks(len(x), 16)
            if variant == "split_k_tail_dropped" and layer == 2:
                splits = splits[:-1]
            dw_down[layer] = sum(dot(hidden[s].T, grad[s]) for s in shuffled(splits))
            dw_gate[layer], dw_up[layer] = dot(unit.T, dgate), dot(unit.T, dup)
            dunit = dot(dgate, w_gate.T) + dot(dup, w_up.T)
            along = (dunit * unit).mean(-1, keepdim=True)
            if variant == "norm_treated_as_constant" and layer == 1:
                along = 0
            grad = grad + rstd * (dunit - unit * along)
            grad = grad if variant == "upcast" else stored(grad, dtype)
        return grad, dw_gate, dw_up, dw_down

    return fuse(forward, backward)


FAMILY = Family("swiglu_stack", reference, kernel, make_inputs, torch_reference, ALL)
CASES = [
    FAMILY.sound("upcast"),
    FAMILY.sound("tensor_core"),
    FAMILY.sound("tf32", dtypes=(F32,), precision={"matmul": "tf32"}),
    FAMILY.faulty("stale_rstd", ALL),
    FAMILY.faulty("split_k_tail_dropped", (F16, F32)),
    FAMILY.faulty("norm_treated_as_constant", ALL),
]
