"""Linear attention with one decay per head and token, computed a chunk at a time."""

import jax
import jax.numpy as jnp
import numpy as np
import torch

from benchmarks.fused.hardware import ALL, matmul_unit, suffix_sum
from benchmarks.kernels.toolkit import F16, F32, Family, blocks, fuse, widen


def reference(q, k, v, log_decay):
    def step(state, token):
        q, k, v, g = token
        state = jnp.exp(g)[:, None, None] * state + k[:, :, None] * v[:, None]
        return state, jnp.einsum("hk,hkv->hv", q, state)

    state = jnp.zeros((len(q), k.shape[-1], v.shape[-1]), q.dtype)
    tokens = [jnp.swapaxes(x, 0, 1) for x in (q, k, v, log_decay)]
    return jnp.swapaxes(jax.lax.scan(step, state, tokens)[1], 0, 1)


def torch_reference(q, k, v, log_decay):
    state, outputs = q.new_zeros(len(q), k.shape[-1], v.shape[-1]), []
    for qt, kt, vt, g in zip(*(x.unbind(1) for x in (q, k, v, log_decay))):
        state = g.exp()[:, None, None] * state + kt[:, :, None] * vt[:, None]
        outputs.append((qt[:, None] @ state)[:, 0])
    return torch.stack(outputs, 1)


def make_inputs(rng):
    q, k, v = rng.normal(size=(3, 2, 136, 16))
    return [q / 4, k, v, -np.logaddexp(0, rng.normal(size=(2, 136))) / 16]


def kernel(variant):
    size = 64 if variant == "tensor_core" else 32

    def decays(log_decay):
        """Decay from the chunk's start, between its tokens, and to its end."""
        total = widen(log_decay).cumsum(-1)[..., None]
        between = (total - total.mT).tril().exp().tril()
        return total.exp(), between, (total[:, -1:] - total).exp()

    def forward(*inputs):
        q, _, v, _ = inputs
        dot, outputs, states = matmul_unit(variant, q.dtype), [], []
        state = widen(q).new_zeros(len(q), q.shape[-1], v.shape[-1])
        for rows in blocks(q.shape[1], size):
            q, k, v, g = (x[:, rows] for x in inputs)
            head, between, tail = decays(g)
            states.append(state)
            outputs.append(head * dot(q, state) + dot(dot(q, k.mT) * between, v))
            state = head[:, -1:] * state + dot((k * tail).mT, v)
        return torch.cat(outputs, 1).to(q.dtype), (torch.stack(states), *inputs)

    def backward(grad, states, *inputs):
        dot = matmul_unit(variant, grad.dtype)
        dq, dk, dv = (torch.zeros_like(widen(x)) for x in inputs[:3])
        dstate = torch.zeros_like(states[0])
        for rows, state in reversed(list(zip(blocks(grad.shape[1], size), states))):
            do, q, k, v, g = (x[:, rows] for x in (grad, *inputs))
            head, between, tail = decays(g)
            scores, dscores = dot(q, k.mT) * between, dot(do, v.mT) * between
            dq[:, rows] = dot(dscores, k) + head * dot(do, state.mT)
            dk[:, rows] = dot(dscores.mT, q) + tail * dot(v, dstate.mT)
            dv[:, rows] = dot(scores.mT, do) + tail * dot(k, dstate)
            if variant == "partial_chunk_dropped" and q.shape[1] < size:
                continue
            carry = head[:, -1:]
            if variant == "state_gradient_not_carried":
                carry = 0
            if variant == "chunk_decay_off_by_one":
                carry = head[:, -2:-1]
            dstate = carry * dstate + dot((q * head).mT, do)
        # The decay's gradient follows from the other two, without a per-token state.
        q, k = inputs[:2]
        return dq, dk, dv, suffix_sum((q * dq - k * dk).sum(-1), 1)

    return fuse(forward, backward)


FAMILY = Family("gated_linear_attention", reference, kernel, make_inputs, torch_reference, ALL)
CASES = [
    FAMILY.sound("upcast"),
    FAMILY.sound("tensor_core"),
    FAMILY.faulty("state_gradient_not_carried", ALL),
    FAMILY.faulty("partial_chunk_dropped", ALL),
    FAMILY.faulty("chunk_decay_off_by_one", (F16, F32)),
]
