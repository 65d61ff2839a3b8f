"""Alpha compositing of colour and opacity along rays; first order only."""

import torch
from torch.autograd import Function
from torch.autograd.function import once_differentiable

from benchmarks.kernels.toolkit import F32
from benchmarks.second_order.toolkit import DTYPES, family


def make_inputs(rng):
    sigma = rng.gamma(0.7, 1.0, (64, 48)) * rng.uniform(0.5, 8.0, (64, 1))
    return [sigma, rng.uniform(0.02, 0.08, (64, 48)), rng.random((64, 48, 3))]


def torch_reference(sigma, delta, rgb):
    alpha = 1 - torch.exp(-sigma * delta)
    through = torch.cat([torch.ones_like(alpha[:, :1]), 1 - alpha[:, :-1]], 1).cumprod(1)
    w = (alpha * through)[..., None]
    return torch.cat([(w * rgb).sum(1), w.sum(1)], -1)


class Composite(Function):
    @staticmethod
    def forward(ctx, sigma, delta, rgb, variant):
        depth = torch.nn.functional.pad((sigma * delta).cumsum(1), (1, 0))
        through = torch.exp(-depth)
        w = -through[:, :-1] * torch.expm1(-sigma * delta)
        out = torch.cat([torch.einsum("rs,rsc->rc", w, rgb), -torch.expm1(-depth[:, -1:])], -1)
        ctx.save_for_backward(sigma, delta, rgb, through, w)
        ctx.variant = variant
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx, g):
        sigma, delta, rgb, through, w = ctx.saved_tensors
        shade = (rgb * g[:, None, :3]).sum(-1)
        if ctx.variant == "total_minus_prefix":
            prefix = (w * shade).cumsum(1)
            behind = prefix[:, -1:] - prefix
        else:
            behind = (w * shade).flip(1).cumsum(1).flip(1)
            if ctx.variant != "inclusive_suffix":
                behind = torch.nn.functional.pad(behind[:, 1:], (0, 1))
        d = through[:, 1:] * shade - behind + through[:, -1:] * g[:, 3:]
        if ctx.variant == "backward_stops_early":
            d, w = (t * (through[:, :-1] > 1e-2) for t in (d, w))
        return d * delta, d * sigma, w[..., None] * g[:, None, :3], None


FAMILY = family("alpha_composite", torch_reference, Composite, make_inputs)
CASES = [
    FAMILY.sound("suffix_sum"),
    FAMILY.sound("total_minus_prefix", dtypes=(F32,)),
    FAMILY.faulty("inclusive_suffix", DTYPES),
    FAMILY.faulty("backward_stops_early", DTYPES),
]
