"""Bessel radial basis with a polynomial cutoff, and segment-sum message passing."""

import math

import numpy as np
import torch
from torch.autograd import Function
from torch.autograd.function import once_differentiable

from benchmarks.second_order.toolkit import DTYPES, family, segment_sum

R_MAX = 5.0


def make_inputs(rng):
    freq = np.pi * np.arange(1, 9) + rng.normal(0, 0.1, 8)
    edges = rng.integers(0, 48, (2, 600))
    return [rng.uniform(0.8, 5.3, 600), freq, rng.standard_normal((48, 8)), *edges]


def torch_reference(r, freq, h, src, dst):
    x = r[:, None] / R_MAX
    envelope = (1 - 28 * x**6 + 48 * x**7 - 21 * x**8) * (x < 1)
    basis = math.sqrt(2 / R_MAX) * torch.sin(freq * x) / r[:, None] * envelope
    return torch.zeros_like(h).index_add(0, dst, h[src] * basis)


def _bessel_terms(r, freq, variant):
    """The basis, then its derivatives in r, f, rr, rf and ff."""
    r = r[:, None]
    x, a, c = r / R_MAX, freq / R_MAX, math.sqrt(2 / R_MAX) / r
    y = (1 - x).clamp_min(0)
    e0 = y**3 * (1 + x * (3 + x * (6 + x * (10 + x * (15 + 21 * x)))))
    e1 = -168 * x**5 * y**2 / R_MAX
    e2 = 0 if variant == "no_cutoff_curvature" else -168 * x**4 * y * (5 - 7 * x) / R_MAX**2
    u0, u1, u2 = c * e0, c * (e1 - e0 / r), c * (e2 - 2 * (e1 - e0 / r) / r)
    sin, cos = torch.sin(freq * x), torch.cos(freq * x)
    rr = sin * (u2 - a * a * u0) + 2 * a * cos * u1
    rf = cos * (u0 / R_MAX + x * u1) - a * x * sin * u0
    return sin * u0, a * cos * u0 + sin * u1, x * cos * u0, rr, rf, -x * x * sin * u0


class Bessel(Function):
    @staticmethod
    def forward(ctx, r, freq, h, src, dst, variant):
        ctx.save_for_backward(r, freq, h, src, dst)
        ctx.variant = variant
        return segment_sum(h[src] * _bessel_terms(r, freq, variant)[0], dst, len(h))

    @staticmethod
    def backward(ctx, g):
        return *BesselGrad.apply(g, *ctx.saved_tensors, ctx.variant), None, None, None


class BesselGrad(Function):
    @staticmethod
    def forward(ctx, g, r, freq, h, src, dst, variant):
        terms = _bessel_terms(r, freq, variant)
        ctx.save_for_backward(g, h, src, dst, *terms)
        ctx.variant = variant
        t = g[dst] * h[src]
        dh = segment_sum(g[dst] * terms[0], src, len(h))
        return (t * terms[1]).sum(1), (t * terms[2]).sum(0), dh

    @staticmethod
    @once_differentiable
    def backward(ctx, vr, vf, vh):
        g, h, src, dst, b, br, bf, brr, brf, bff = ctx.saved_tensors
        vr, t, m = vr[:, None], g[dst] * h[src], g[dst] * vh[src]
        db = br * vr + bf * vf
        gg = segment_sum(h[src] * db + vh[src] * b, dst, len(h))
        gg = None if ctx.variant == "no_grad_output_gradient" else gg
        gr = (t * (brr * vr + brf * vf) + m * br).sum(1)
        gf = (t * (brf * vr + bff * vf) + m * bf).sum(0)
        return gg, gr, gf, segment_sum(g[dst] * db, src, len(h)), None, None, None


FAMILY = family("bessel_message", torch_reference, Bessel, make_inputs)
CASES = [
    FAMILY.sound("fused", order=2),
    FAMILY.faulty("no_cutoff_curvature", DTYPES, order=2),
    FAMILY.faulty("no_grad_output_gradient", DTYPES, order=2),
]
