"""Mixture of experts: top-k routing, renormalised gates, gather and scatter-add."""

import jax
import jax.numpy as jnp
import numpy as np
import torch
import torch.nn.functional as F

from benchmarks.fused.hardware import ALL, matmul_unit, shuffled, silu_slope
from benchmarks.kernels.toolkit import Family, blocks, fuse, widen

TOP_K = 2


def reference(x, router_logits, w_in, w_out):
    top, chosen = jax.lax.top_k(router_logits, TOP_K)
    hot = jax.nn.one_hot(chosen, len(w_in), dtype=x.dtype)
    gates = jnp.einsum("tk,tke->te", jax.nn.softmax(top), hot)
    return jnp.einsum("te,eth->th", gates, jax.nn.silu(x @ w_in) @ w_out)


def torch_reference(x, router_logits, w_in, w_out):
    top, chosen = router_logits.topk(TOP_K)
    gates = torch.zeros_like(router_logits).scatter(1, chosen, top.softmax(-1))
    return torch.einsum("te,eth->th", gates, F.silu(x @ w_in) @ w_out)


def make_inputs(rng):
    logits = rng.normal(size=(72, 6)) + np.linspace(1, -1, 6)
    # A margin keeps the routing the same in every dtype.
    logits += 0.1 * (logits >= np.sort(logits)[:, -TOP_K, None])
    w_in, w_out = rng.normal(size=(6, 24, 32)), rng.normal(size=(6, 32, 24))
    return [rng.normal(size=(72, 24)), logits, w_in / 5, w_out / 5]


def kernel(variant):
    def assignments(chosen, experts):
        """Blocks of up to 16 (token, slot) pairs that share an expert."""
        work = []
        for expert in range(experts):
            tokens, slots = torch.nonzero(chosen == expert, as_tuple=True)
            work += [(expert, tokens[b], slots[b]) for b in blocks(len(tokens), 16)]
        return shuffled(work) if variant == "atomic" else work

    def forward(x, logits, w_in, w_out):
        dot, out = matmul_unit(variant, x.dtype), torch.zeros_like(widen(x))
        top, chosen = widen(logits).topk(TOP_K)
        gates = top.softmax(-1)
        for expert, tokens, slots in assignments(chosen, len(w_in)):
            y = dot(F.silu(dot(x[tokens], w_in[expert])), w_out[expert])
            out.index_add_(0, tokens, gates[tokens, slots, None] * y)
        return out.to(x.dtype), (x, logits, w_in, w_out, chosen, gates)

    def backward(grad, x, logits, w_in, w_out, chosen, gates):
        dot, dgates = matmul_unit(variant, x.dtype), torch.zeros_like(gates)
        dw_in, dw_out = torch.zeros_like(widen(w_in)), torch.zeros_like(widen(w_out))
        staged_x = widen(x).new_zeros(16, x.shape[1])
        staged_dz = widen(x).new_zeros(16, w_in.shape[2])
        all_tokens, all_dx = [], []
        for expert, tokens, slots in assignments(chosen, len(w_in)):
            z, gate = dot(x[tokens], w_in[expert]), gates[tokens, slots, None]
            hidden, dhidden = F.silu(z), dot(grad[tokens], w_out[expert].T)
            dgates[tokens, slots] = (hidden * dhidden).sum(-1)
            dz = gate * dhidden * silu_slope(z, z.sigmoid())
            dw_out[expert] += dot((gate * hidden).T, grad[tokens])
            if variant != "stale_padding_rows":
                staged_dz.zero_()
            staged_x[: len(z)], staged_dz[: len(z)] = x[tokens], dz
            dw_in[expert] += dot(staged_x.T, staged_dz)
            all_tokens.append(tokens)
            all_dx.append(dot(dz, w_in[expert].T))
        # Only TOP_K terms meet in each row, so half-precision atomics are harmless.
        dx = torch.zeros_like(x if variant == "atomic" else widen(x))
        for tokens, rows in zip(all_tokens, all_dx):
            previous = 0 if variant == "scatter_overwrites" else dx[tokens]
            dx[tokens] = previous + rows.to(dx.dtype)
        if variant == "gates_not_renormalised":
            gates = widen(logits).softmax(-1).gather(1, chosen)
        dtop = gates * (dgates - (gates * dgates).sum(-1, keepdim=True))
        dlogits = torch.zeros_like(widen(logits)).scatter(1, chosen, dtop)
        return dx, dlogits, dw_in, dw_out

    return fuse(forward, backward)


FAMILY = Family("moe", reference, kernel, make_inputs, torch_reference, ALL)
CASES = [
    FAMILY.sound("upcast"),
    FAMILY.sound("atomic"),
    FAMILY.faulty("scatter_overwrites", ALL),
    FAMILY.faulty("stale_padding_rows", ALL),
    FAMILY.faulty("gates_not_renormalised", ALL),
]
