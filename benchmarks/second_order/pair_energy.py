"""Per-atom Lennard-Jones and Coulomb energy with a quintic switch, on a half neighbour list."""

import numpy as np
import torch
from torch.autograd import Function
from torch.autograd.function import once_differentiable

from benchmarks.second_order.toolkit import DTYPES, dot, family, segment_sum

R_ON, R_OFF = 1.8, 2.6


def make_inputs(rng):
    pos = 1.2 * np.indices((4, 4, 4)).reshape(3, -1).T + rng.uniform(-0.12, 0.12, (64, 3))
    i, j = np.triu_indices(64, 1)
    near = np.linalg.norm(pos[i] - pos[j], axis=1) < R_OFF + 0.3
    return [pos, rng.normal(0, 0.4, 64), i[near], j[near]]


def torch_reference(pos, q, i, j):
    r = (pos[i] - pos[j]).norm(dim=-1)
    t = ((r - R_ON) / (R_OFF - R_ON)).clamp(0, 1)
    e = (4 * (r**-12 - r**-6) + q[i] * q[j] / r) * (1 - 10 * t**3 + 15 * t**4 - 6 * t**5)
    return torch.zeros_like(q).index_add(0, i, e / 2).index_add(0, j, e / 2)


def _pair_terms(pos, q, i, j, variant):
    """Direction, 1/r, the energy with two r-derivatives, and switch/r with one."""
    d, width = pos[i] - pos[j], R_OFF - R_ON
    r = dot(d, d)[:, 0].sqrt()
    inv, t = 1 / r, ((r - R_ON) / width).clamp(0, 1)
    s0, s1 = (1 - t) ** 3 * (1 + t * (3 + 6 * t)), -30 * (t * (1 - t)) ** 2 / width
    s2 = -60 * t * (1 - t) * (1 - 2 * t) / width**2
    i6, c = inv**6, q[i] * q[j] * inv
    v0, v1 = 4 * i6 * (i6 - 1) + c, (24 * i6 * (1 - 2 * i6) - c) * inv
    v2 = (24 * i6 * (26 * i6 - 7) + 2 * c) * inv * inv
    e2 = v2 * s0 + (1 if variant == "switch_cross_term_once" else 2) * v1 * s1 + v0 * s2
    return d / r[:, None], inv, v0 * s0, v1 * s0 + v0 * s1, e2, s0 * inv, (s1 - s0 * inv) * inv


def _to_atoms(at_i, at_j, i, j, size):
    return segment_sum(torch.cat([at_i, at_j]), torch.cat([i, j]), size)


class Pair(Function):
    @staticmethod
    def forward(ctx, pos, q, i, j, variant):
        ctx.save_for_backward(pos, q, i, j)
        ctx.variant = variant
        e = _pair_terms(pos, q, i, j, variant)[2]
        return _to_atoms(e, e, i, j, len(q)) / 2

    @staticmethod
    def backward(ctx, g):
        return *PairGrad.apply(g, *ctx.saved_tensors, ctx.variant), None, None, None


class PairGrad(Function):
    @staticmethod
    def forward(ctx, g, pos, q, i, j, variant):
        n, inv, _, e1, e2, b0, b1 = _pair_terms(pos, q, i, j, variant)
        w = (g[i] + g[j]) / 2
        ctx.divide = variant == "divides_by_grad_output"
        ctx.save_for_backward(q, i, j, w, n, inv, w * e1 if ctx.divide else e1, e2, b0, b1)
        f = (w * e1)[:, None] * n
        return _to_atoms(f, -f, i, j, len(q)), _to_atoms(w * b0 * q[j], w * b0 * q[i], i, j, len(q))

    @staticmethod
    @once_differentiable
    def backward(ctx, vp, vq):
        q, i, j, w, n, inv, e1, e2, b0, b1 = ctx.saved_tensors
        e1 = torch.where(w != 0, e1 / w, 0) if ctx.divide else e1
        u, vqq = vp[i] - vp[j], vq[i] * q[j] + vq[j] * q[i]
        un = dot(u, n)[:, 0]
        de = (e1 * un + b0 * vqq) / 2
        f = (w * ((e2 - e1 * inv) * un + b1 * vqq))[:, None] * n + (w * e1 * inv)[:, None] * u
        qi, qj = w * (b1 * un * q[j] + b0 * vq[j]), w * (b1 * un * q[i] + b0 * vq[i])
        grads = [_to_atoms(a, b, i, j, len(q)) for a, b in ((de, de), (f, -f), (qi, qj))]
        return *grads, None, None, None


FAMILY = family("pair_energy", torch_reference, Pair, make_inputs)
CASES = [
    FAMILY.sound("fused", order=2),
    FAMILY.faulty("switch_cross_term_once", DTYPES, order=2),
    FAMILY.faulty("divides_by_grad_output", DTYPES, order=2),
]
