"""A fused RMS norm with a hand-written backward, checked under pytest.

Run it with: pytest examples/test_fused_rms_norm.py
"""

import torch

from gradoracle.testing import sweep


class FusedRMSNorm(torch.autograd.Function):
    """Computes in float32 or better, and rounds once."""

    @staticmethod
    def forward(ctx, x, weight):
        ctx.save_for_backward(x, weight)
        wide = x.to(torch.promote_types(x.dtype, torch.float32))
        return (wide * inverse_rms(wide) * weight).to(x.dtype)

    @staticmethod
    def backward(ctx, grad):
        x, weight = ctx.saved_tensors
        wide = x.to(torch.promote_types(x.dtype, torch.float32))
        scale, grad = inverse_rms(wide), grad.to(wide.dtype)
        normed, scaled = wide * scale, grad * weight
        grad_x = scale * (scaled - normed * (scaled * normed).mean(-1, keepdim=True))
        return grad_x.to(x.dtype), (grad * normed).sum_to_size(weight.shape).to(weight.dtype)


def inverse_rms(x):
    return torch.rsqrt(x.square().mean(-1, keepdim=True) + 1e-5)


@sweep(
    "rms_norm",
    dtypes=["bfloat16", "float32"],
    shapes=[[(4, 64), (64,)], [(2, 3, 67), (67,)]],
    orders=[1, 2],
)
def test_fused_rms_norm(case):
    case.check(FusedRMSNorm.apply, framework="torch")
