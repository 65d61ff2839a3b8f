"""The exponential map of SO(3), with angles from exactly zero up to three radians."""

import math

import numpy as np
import torch
from torch.autograd import Function
from torch.autograd.function import once_differentiable

from benchmarks.second_order.toolkit import DTYPES, dot, family


def make_inputs(rng):
    axis = rng.standard_normal((200, 3))
    angle = np.concatenate([np.zeros(4), 10 ** rng.uniform(-7, -1, 36), rng.uniform(0.1, 3, 160)])
    return [axis / np.linalg.norm(axis, axis=1, keepdims=True) * rng.permutation(angle)[:, None]]


def _hat(w):
    x, y, z = w.unbind(-1)
    zero = torch.zeros_like(x)
    return torch.stack([zero, -z, y, z, zero, -x, -y, x, zero], -1).unflatten(-1, (3, 3))


def torch_reference(w):
    return torch.linalg.matrix_exp(_hat(w))


def _rodrigues_terms(w):
    """A = sin(t)/t and B = (1 - cos(t))/t^2 with two derivatives in t^2, by Stumpff functions."""
    s = dot(w, w)
    safe = s.clamp_min(4)
    far, c = [torch.cos(safe.sqrt()), torch.sin(safe.sqrt()) / safe.sqrt()], {}
    for k in range(1, 7):
        far.append((1 / math.factorial(k - 1) - far[k - 1]) / safe)
        series = torch.ones_like(s)
        for n in range(12, 0, -1):
            series = 1 - series * s / ((2 * n + k) * (2 * n + k - 1))
        c[k] = torch.where(s < 4, series / math.factorial(k), far[k])
    d = {k: (k * c[k + 2] - c[k + 1]) / 2 for k in range(1, 5)}
    return c[1], c[2], d[1], d[2], (d[3] - d[2]) / 2, d[4] - d[3] / 2


class Rodrigues(Function):
    @staticmethod
    def forward(ctx, w, variant):
        ctx.save_for_backward(w)
        ctx.variant = variant
        (a, b, *_), k = _rodrigues_terms(w), _hat(w)
        eye = torch.eye(3, dtype=w.dtype, device=w.device)
        return eye + a[..., None] * k + b[..., None] * (k @ k)

    @staticmethod
    def backward(ctx, g):
        return RodriguesGrad.apply(g, *ctx.saved_tensors, ctx.variant), None


class RodriguesGrad(Function):
    @staticmethod
    def forward(ctx, g, w, variant):
        a, b, a1, b1, _, _ = terms = _rodrigues_terms(w)
        eye = torch.eye(3, dtype=w.dtype, device=w.device)
        axial = (g - g.mT)[:, [2, 0, 1], [1, 2, 0]]
        m = g + g.mT - 2 * (g * eye).sum((1, 2), keepdim=True) * eye
        mw = (m * w[:, None]).sum(-1)
        ctx.save_for_backward(w, axial, m, mw, *terms)
        ctx.variant = variant
        return a * axial + b * mw + w * dot(w, 2 * a1 * axial + b1 * mw)

    @staticmethod
    @once_differentiable
    def backward(ctx, u):
        w, axial, m, mw, a, b, a1, b1, a2, b2 = ctx.saved_tensors
        if ctx.variant == "series_curvature_dropped":
            a2, b2 = (t * (dot(w, w) >= 0.5) for t in (a2, b2))
        ds, p, k, dk = 2 * dot(w, u), a1 * axial + b1 * mw, _hat(w), _hat(u)
        gw = ds * p + b * (m * u[:, None]).sum(-1) + u * dot(w, 2 * a1 * axial + b1 * mw)
        gw = gw + w * (ds * dot(w, 2 * a2 * axial + b2 * mw) + 2 * dot(u, p))
        if ctx.variant == "linear_near_zero":
            gw = gw * (dot(w, w) >= 1e-10)
        gg = (ds * b1)[..., None] * (k @ k) + b[..., None] * (dk @ k + k @ dk)
        return gg + _hat(ds * a1 * w + a * u), gw, None


FAMILY = family("rodrigues", torch_reference, Rodrigues, make_inputs)
CASES = [
    FAMILY.sound("stumpff_series", order=2),
    FAMILY.faulty("linear_near_zero", DTYPES, order=2),
    FAMILY.faulty("series_curvature_dropped", DTYPES, order=2),
]
