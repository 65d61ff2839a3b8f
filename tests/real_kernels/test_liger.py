"""Liger's kernels against plain PyTorch: the correct ones pass, and its known faults are found."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F

import gradoracle

liger = pytest.importorskip("liger_kernel.transformers.functional")

ROWS, WIDTH, CLASSES, EPS = 12, 48, 40, 1e-6


def normalised(x):
    return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + EPS)


def rope(q, k, cos, sin):
    def rotated(x):
        low, high = x.chunk(2, -1)
        return x * cos[:, None] + torch.cat([-high, low], -1) * sin[:, None]

    return rotated(q), rotated(k)


def jensen_shannon(log_q, log_p):
    log_m = ((log_p.exp() + log_q.exp()) / 2).log()
    return (log_p.exp() * (log_p - log_m) + log_q.exp() * (log_q - log_m)).sum() / (2 * len(log_q))


def sparsemax(x):
    ranks = torch.arange(1, x.shape[-1] + 1, device=x.device)
    thresholds = (x.sort(-1, descending=True).values.cumsum(-1) - 1) / ranks
    return (x - thresholds.amax(-1, keepdim=True)).relu()


def poly_norm(x, w, b):
    return w[0] * normalised(x**3) + w[1] * normalised(x**2) + w[2] * normalised(x) + b


def attention_residual(v, query, w):
    weights = (normalised(v) * w * query).sum(-1).softmax(0)
    return (weights[..., None] * v).sum(0)


def labels(like):
    found = torch.arange(ROWS, device=like.device) * 7 % CLASSES
    return found.index_fill(0, found.new_tensor([3]), -100)


def rows(draw, count=1):
    return [draw(ROWS, WIDTH) for _ in range(count)]


def weight(draw):
    return draw(WIDTH, then=lambda x: 1 + x / 4)


def distribution(draw, log, grad=True):
    return draw(ROWS, WIDTH, then=lambda x: x.log_softmax(-1) if log else x.softmax(-1), grad=grad)


def rope_inputs(draw):
    angles = torch.arange(8.0)[:, None] / 100 ** torch.linspace(0, 1, 8).repeat(2)
    q, k = draw(1, 4, 8, 16), draw(1, 2, 8, 16)
    return q, k, angles.cos()[None].to(q), angles.sin()[None].to(q)


KERNELS = {
    "rms_norm": (
        partial(liger.liger_rms_norm, eps=EPS),
        lambda x, w: normalised(x) * w,
        lambda draw: (*rows(draw), weight(draw)),
    ),
    "rms_norm_gemma": (
        partial(liger.liger_rms_norm, eps=EPS, offset=1.0, casting_mode="gemma"),
        lambda x, w: normalised(x) * (1 + w),
        lambda draw: (*rows(draw), weight(draw)),
    ),
    "fused_add_rms_norm": (
        partial(liger.liger_fused_add_rms_norm, eps=EPS),
        lambda x, r, w: (normalised(x + r) * w, x + r),
        lambda draw: (*rows(draw, 2), weight(draw)),
    ),
    "modulated_rms_norm": (
        liger.liger_modulated_rms_norm,
        lambda x, w, scale, shift: normalised(x) * w * (1 + scale) + shift,
        lambda draw: (*rows(draw), weight(draw), draw(WIDTH), draw(WIDTH)),
    ),
    "layer_norm": (
        partial(liger.liger_layer_norm, eps=EPS),
        lambda x, w, b: F.layer_norm(x, [WIDTH], w, b, EPS),
        lambda draw: (*rows(draw), weight(draw), draw(WIDTH)),
    ),
    "group_norm": (
        partial(liger.liger_group_norm, num_channels=6, num_groups=3, eps=EPS),
        lambda x, w, b: F.group_norm(x, 3, w, b, EPS),
        lambda draw: (draw(2, 6, 32), draw(6), draw(6)),
    ),
    "poly_norm": (liger.liger_poly_norm, poly_norm, lambda draw: (*rows(draw), draw(3), draw())),
    "swiglu": (liger.liger_swiglu, lambda a, b: F.silu(a) * b, partial(rows, count=2)),
    "geglu": (
        liger.liger_geglu,
        lambda a, b: F.gelu(a, approximate="tanh") * b,
        partial(rows, count=2),
    ),
    "relu_squared": (liger.liger_relu_squared, lambda x: x.relu().square(), rows),
    "softmax": (liger.liger_softmax, lambda x: x.softmax(-1), rows),
    "sparsemax": (liger.liger_sparsemax, sparsemax, rows),
    "rope": (liger.liger_rope, rope, rope_inputs),
    "attention_residual": (
        liger.liger_attn_res,
        attention_residual,
        lambda draw: (draw(3, 1, 6, WIDTH), draw(WIDTH, then=lambda x: x / 7), weight(draw)),
    ),
    "kl_div": (
        partial(liger.liger_kl_div, reduction="batchmean"),
        partial(F.kl_div, reduction="batchmean"),
        lambda draw: (distribution(draw, log=True), distribution(draw, log=False, grad=False)),
    ),
    "jsd": (
        liger.liger_jsd,
        jensen_shannon,
        lambda draw: (distribution(draw, log=True), distribution(draw, log=True, grad=False)),
    ),
    "tvd": (
        partial(liger.liger_tvd, reduction="batchmean"),
        lambda p, q: (p - q).abs().sum() / (2 * len(p)),
        lambda draw: (distribution(draw, log=False), distribution(draw, log=False, grad=False)),
    ),
}


@pytest.mark.parametrize("name", KERNELS)
def test_a_correct_kernel_passes(name, draw):
    kernel, reference, inputs = KERNELS[name]
    assert gradoracle.gradcheck(kernel, inputs(draw), reference=reference, in_place=True).ok


def failure(kernel, reference, inputs, **options):
    options |= {"reference": reference, "in_place": True, "raise_exception": False}
    return gradoracle.gradcheck(kernel, inputs, **options)


def test_strided_cross_entropy_is_found_from_contiguous_logits(draw):
    logits = draw(ROWS, CLASSES)
    report = failure(liger.liger_cross_entropy, F.cross_entropy, (logits, labels(logits)))
    assert report.verdict == "wrong"
    assert {found.cause for found in report.findings} == {"layout"}


def test_cross_entropy_passes_once_its_logits_are_made_contiguous(draw):
    def mended(logits, target):
        return liger.liger_cross_entropy(logits.contiguous(), target)

    logits = draw(ROWS, CLASSES)
    assert failure(mended, F.cross_entropy, (logits, labels(logits))).ok


def test_fused_linear_cross_entropy_is_right_unless_its_input_is_frozen(draw):
    def plain(x, w, target):
        return F.cross_entropy(x @ w.T, target)

    kernel, x = liger.liger_fused_linear_cross_entropy, draw(ROWS, WIDTH)
    w = draw(CLASSES, WIDTH, then=lambda w: w / 7)
    report = failure(kernel, plain, (x, w, labels(x)))
    assert [(found.wrt, found.cause) for found in report.findings] == [(1, "frozen-input")]
    kernel(x.detach(), w, labels(x)).backward()
    assert w.grad is None


def group_norm_report(x, **options):
    kernel = partial(liger.liger_group_norm, num_channels=1, num_groups=1, eps=EPS)
    w, b = x.new_ones(1).requires_grad_(), x.new_zeros(1).requires_grad_()
    inputs = (x.requires_grad_(), w, b)
    return failure(kernel, lambda x, w, b: F.group_norm(x, 1, w, b, EPS), inputs, **options)


def test_float16_group_norm_rounds_its_bias_gradient_to_bfloat16(device):
    x = torch.tensor([[[0.5, -1.0]]], dtype=torch.float16, device=device)
    report = group_norm_report(x, cotangents=[x.new_tensor([[[1.0029296875, 0]]])])
    assert [(f.got, f.expected) for f in report.findings if f.wrt == 2] == [(1.0, 1.0029296875)]


def test_group_norm_loses_its_variance_under_a_large_mean(device):
    x = 300 + 0.1 * torch.randn(2, 1, 64, generator=torch.Generator().manual_seed(0))
    assert group_norm_report(x.to(device)).verdict == "wrong"
