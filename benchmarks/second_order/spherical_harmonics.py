"""Real spherical harmonics of degrees 1 and 2, of normalised vectors."""

import math

import numpy as np
import torch
from torch.autograd import Function
from torch.autograd.function import once_differentiable

from benchmarks.second_order.toolkit import DTYPES, dot, family

S3, S5, S15 = math.sqrt(3), math.sqrt(5), math.sqrt(15)


def make_inputs(rng):
    v = rng.standard_normal((1025, 3))
    return [v / np.linalg.norm(v, axis=1, keepdims=True) * rng.uniform(1.5, 3.0, (1025, 1))]


def torch_reference(v):
    x, y, z = (v / v.norm(dim=-1, keepdim=True)).unbind(-1)
    two = [S15 * x * y, S15 * y * z, S5 / 2 * (3 * z * z - 1), S15 * x * z]
    return torch.stack([S3 * x, S3 * y, S3 * z, *two, S15 / 2 * (x * x - y * y)], -1)


def _quadrics(like):
    """Traceless symmetric matrices Q with Y_2m(n) = n' Q_m n."""
    q = np.zeros((5, 3, 3))
    q[0, 0, 1] = q[0, 1, 0] = q[1, 1, 2] = q[1, 2, 1] = q[3, 0, 2] = q[3, 2, 0] = S15 / 2
    q[2], q[4] = np.diag([-S5 / 2, -S5 / 2, S5]), np.diag([S15 / 2, -S15 / 2, 0])
    return like.new_tensor(q)


def _quadric_form(a, b):
    return torch.einsum("mij,ei,ej->em", _quadrics(a), a, b)


def _quadric_pull(g, a):
    return 2 * torch.einsum("em,mij,ej->ei", g[:, 3:], _quadrics(a), a)


def _harmonics_grad(g, n, inv):
    p = S3 * g[:, :3] + _quadric_pull(g, n)
    return (p - n * dot(n, p)) * inv, dot(n, p)


class Harmonics(Function):
    @staticmethod
    def forward(ctx, v, variant):
        inv = dot(v, v).rsqrt()
        ctx.save_for_backward(v, inv)
        ctx.variant = variant
        return torch.cat([S3 * inv * v, _quadric_form(v, v) * inv * inv], -1)

    @staticmethod
    def backward(ctx, g):
        v, inv = ctx.saved_tensors
        if ctx.variant in ("fused", "last_block_skipped"):
            return HarmonicsGrad.apply(g, v, inv, ctx.variant), None
        inv = inv if ctx.variant == "saved_norm_constant" else dot(v, v).rsqrt()
        return _harmonics_grad(g, v * inv, inv)[0], None


class HarmonicsGrad(Function):
    @staticmethod
    def forward(ctx, g, v, inv, variant):
        dv, radial = _harmonics_grad(g, v * inv, inv)
        ctx.save_for_backward(g, v * inv, inv, dv, radial)
        ctx.variant = variant
        return dv

    @staticmethod
    @once_differentiable
    def backward(ctx, u):
        g, n, inv, dv, radial = ctx.saved_tensors
        t = (u - n * dot(n, u)) * inv
        p = _quadric_pull(g, t)
        gv = (p - n * (dot(n, p) + dot(u, dv)) - t * radial - dv * dot(n, u)) * inv
        if ctx.variant == "last_block_skipped":
            gv[len(gv) // 128 * 128 :] = 0
        return torch.cat([S3 * t, 2 * _quadric_form(n, t)], -1), gv, None, None


FAMILY = family("spherical_harmonics", torch_reference, Harmonics, make_inputs)
CASES = [
    FAMILY.sound("fused", order=2),
    FAMILY.sound("differentiable_backward", order=2),
    FAMILY.faulty("saved_norm_constant", DTYPES, order=2),
    FAMILY.faulty("last_block_skipped", DTYPES, order=2),
]
