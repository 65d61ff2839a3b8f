"""Real-gated linear recurrent unit over (token, channel)."""

import jax
import jax.numpy as jnp
import numpy as np
import torch
import torch.nn.functional as F

from benchmarks.fused.hardware import ALL
from benchmarks.kernels.toolkit import BF16, F16, F32, Family, blocks, fuse, widen

SHARPNESS = 8.0


def reference(x, input_gate, decay_gate, rate):
    def step(state, token):
        state = token[0] * state + token[1]
        return state, state

    log_a = -SHARPNESS * jax.nn.softplus(rate) * jax.nn.sigmoid(decay_gate)
    drive = jnp.sqrt(-jnp.expm1(2 * log_a)) * jax.nn.sigmoid(input_gate) * x
    return jax.lax.scan(step, jnp.zeros_like(x[0]), (jnp.exp(log_a), drive))[1]


def torch_reference(x, input_gate, decay_gate, rate):
    log_a = -SHARPNESS * F.softplus(rate) * decay_gate.sigmoid()
    drive = torch.sqrt(-torch.expm1(2 * log_a)) * input_gate.sigmoid() * x
    states = [torch.zeros_like(x[0])]
    for a, b in zip(log_a.exp(), drive):
        states.append(a * states[-1] + b)
    return torch.stack(states[1:])


def make_inputs(rng):
    decay = 1 - np.geomspace(1e-3, 0.1, 24)
    rate = np.log(np.expm1(-np.log(decay) / SHARPNESS))
    return [*rng.normal(size=(3, 256, 24)), rate]


def kernel(variant):
    def doubling_scan(a, b):
        """Solve h[t] = a[t] h[t-1] + b[t] in log2(length) parallel steps."""
        shift = 1
        while shift < len(a):
            b = torch.cat([b[:shift], b[shift:] + a[shift:] * b[:-shift]])
            a = torch.cat([a[:shift], a[shift:] * a[:-shift]])
            shift *= 2
        return a, b

    def scan(a, b):
        pieces, carry = [], 0
        for rows in blocks(len(a), len(a) if variant == "parallel_scan" else 64):
            product, local = doubling_scan(a[rows], b[rows])
            pieces.append(local + product * carry)
            carry = pieces[-1][-1]
        return torch.cat(pieces)

    def gates(input_gate, decay_gate, rate):
        opened, held = input_gate.sigmoid(), decay_gate.sigmoid()
        log_a = -SHARPNESS * F.softplus(rate) * held
        return opened, held, log_a, torch.sqrt(-torch.expm1(2 * log_a))

    def forward(*inputs):
        x, *parameters = map(widen, inputs)
        opened, _, log_a, norm = gates(*parameters)
        states = scan(log_a.exp(), norm * opened * x)
        y = states.to(inputs[0].dtype, copy=True)
        return y, (states if variant == "parallel_scan" else y, *inputs)

    def backward(grad, *saved):
        states, x, input_gate, decay_gate, rate = map(widen, saved)
        opened, held, log_a, norm = gates(input_gate, decay_gate, rate)
        a = log_a.exp()
        following = a if variant == "decay_not_shifted" else a.roll(-1, 0)
        if variant == "half_precision_carry":
            carried = [torch.zeros_like(grad[0])]
            for decay, term in zip(following.flip(0).to(grad.dtype), grad.flip(0)):
                carried.append(decay * carried[-1] + term)
            dstates = widen(torch.stack(carried[:0:-1]))
        else:
            dstates = scan(following.flip(0), widen(grad).flip(0)).flip(0)
        dlog_a = dstates * a * F.pad(states[:-1], (0, 0, 1, 0))
        slope = 0.5 / norm
        if variant == "eps_under_root":
            slope = 0.5 / torch.sqrt(norm**2 + 1e-6)
        dlog_a -= dstates * opened * x * 2 * a * a * slope
        dx = dstates * norm * opened
        drate = -SHARPNESS * rate.sigmoid() * (dlog_a * held).sum(0)
        return dx, dx * x * (1 - opened), dlog_a * log_a * (1 - held), drate

    return fuse(forward, backward)


FAMILY = Family("rg_lru", reference, kernel, make_inputs, torch_reference, ALL)
CASES = [
    FAMILY.sound("parallel_scan"),
    FAMILY.sound("chunked_from_output"),
    FAMILY.faulty("decay_not_shifted", (F16, F32)),
    FAMILY.faulty("half_precision_carry", (BF16,)),
    FAMILY.faulty("eps_under_root", (F32,)),
]
