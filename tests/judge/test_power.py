"""Small errors that many elements share are seen in 16 bits, and a report's power holds."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from gradoracle import compare, from_torch
from tests.kernels import causes, kernel, randn, scaled, tampered
from tests.marks import one_in
from tests.routes.routes import forced

LABELS = torch.arange(100) * 7 % 128


def attention(q, k, v):
    return F.scaled_dot_product_attention(q, k, v, is_causal=True)


def rms_norm(x, weight):
    return F.rms_norm(x, weight.shape, weight, 1e-6)


def mlp(x, up, down):
    return F.silu(x @ up / 8) @ down


def loss(x):
    return F.cross_entropy(x, LABELS)


SHAPES = {
    attention: [(1, 4, 64, 32)] * 3,
    rms_norm: [(32, 256), (256,)],
    mlp: [(32, 64), (64, 48), (48, 32)],
    loss: [(100, 128)],
    F.gelu: [(4096,)],
}


def fused(function, change=None):
    """A kernel that works in float64, edits its first gradient, and rounds its results once."""
    inner = tampered(function, change) if change else function
    return lambda *inputs: inner(*(x.double() for x in inputs)).to(inputs[0].dtype)


def check(function, candidate, dtype=torch.bfloat16, shapes=None):
    inputs = [randn(*s, seed=k).to(dtype) for k, s in enumerate(shapes or SHAPES[function])]
    return compare(from_torch(function), inputs, candidate=candidate)


@pytest.mark.parametrize("function", [attention, rms_norm, mlp, F.gelu])
@pytest.mark.parametrize("factor", [0.994, 1.006])
def test_a_scale_error_of_under_one_percent_is_seen_in_bfloat16(function, factor):
    assert check(function, function).ok
    (finding,) = check(function, fused(function, lambda g: g * factor)).findings
    assert finding.cause == "scale" and finding.factor == pytest.approx(factor, abs=1e-3)


def test_a_mean_over_one_token_too_many():
    assert check(loss, loss).ok
    assert causes(check(loss, scaled(loss, 100 / 101))) == {"scale"}


def test_one_percent_in_one_head_is_located():
    heads = torch.tensor([1, 1, 1.01, 1])[:, None, None]
    (finding,) = check(attention, fused(attention, lambda g: g * heads)).findings
    assert finding.cause == "scale" and "[:, 2]" in finding.where


@pytest.mark.parametrize("function", SHAPES)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_an_error_of_the_reported_power_is_seen(function, dtype):
    first = check(function, function, dtype).checks[1]
    for sign in (-1, 1):
        assert check(function, scaled(function, 1 + sign * first.power), dtype).findings

    def in_one_element(gradient, place):
        edited = gradient.double().contiguous()
        edited.view(-1)[place] += first.element_power * edited.abs().max()
        return edited.to(dtype)

    for place in (0, 1234):
        faulty = tampered(function, lambda g, place=place: in_one_element(g, place))
        assert check(function, faulty, dtype).findings


@pytest.mark.slow
@pytest.mark.parametrize("function", one_in(3, [rms_norm, attention, loss]))
def test_the_power_of_a_large_problem_holds_too(function):
    with forced("tiled"):
        power = check(function, function).checks[1].power
        assert check(function, scaled(function, 1 + power)).findings


def test_the_power_holds_under_a_flag_that_allows_narrow_products():
    torch.set_float32_matmul_precision("medium")
    try:
        shapes = [(32, 64), (16, 64)]
        power = check(F.linear, fused(F.linear), torch.float32, shapes).power
        assert power < 0.01
        assert check(
            F.linear, fused(F.linear, lambda g: g * (1 + power)), torch.float32, shapes
        ).findings
    finally:
        torch.set_float32_matmul_precision("highest")


def truncated(x):
    return (x.float().view(torch.int32) & -(2**16)).view(torch.float32).bfloat16()


def test_a_kernel_may_cut_its_result_and_not_round_it():
    assert check(rms_norm, fused(rms_norm, lambda g: truncated(g).double())).ok


@pytest.mark.parametrize("count", [255, 253, 127])
def test_a_kernel_may_round_each_of_its_constants(count):
    def definition(x):
        return (x / count / count / count).square().sum()

    def rounding(x):
        factors = torch.tensor([1 / count] * 3).to(x.dtype)
        return (x * factors[0] * factors[1] * factors[2]).square().sum()

    for seed in range(4):
        x = randn(count, 16, seed=seed).bfloat16()
        assert compare(from_torch(definition), [x], candidate=rounding, seed=seed).ok


def layer_norm(x):
    return F.layer_norm(x, x.shape[-1:])


@pytest.mark.parametrize(("mean", "projection"), [(1, 1), (0.55, 1), (1, 0.7)])
def test_a_wrong_row_sum_is_seen_in_a_wide_norm(mean, projection):
    def backward(grad, _, x):
        grad, x = grad.float(), x.float()
        unit, scale = layer_norm(x), torch.rsqrt(x.var(-1, correction=0, keepdim=True) + 1e-5)
        terms = mean * grad.mean(-1, True) + projection * unit * (grad * unit).mean(-1, True)
        return (scale * (grad - terms)).bfloat16()

    x, cotangent = randn(16, 4096).bfloat16(), randn(16, 4096, seed=1).bfloat16()
    report = compare(
        from_torch(layer_norm), [x], candidate=kernel(layer_norm, backward), cotangents=[cotangent]
    )
    if mean == projection:
        assert report.ok, report
    else:
        assert [(found.cause, found.probe) for found in report.findings] == [("missing-term", None)]


def test_a_small_row_that_is_lost_is_seen_beside_large_ones():
    kept, shapes = torch.arange(32) < 31, [(32, 64), (32, 16), (32, 16)]

    def values_first(v, q, k):
        return (q @ k.T / 4 - 9 * ~kept).softmax(-1) @ v

    assert check(values_first, fused(values_first), shapes=shapes).ok
    faulty = fused(values_first, lambda g: g * kept[:, None])
    (finding,) = check(values_first, faulty, shapes=shapes).findings
    assert finding.index[0] == 31


def test_noise_that_no_single_element_shows_is_seen_in_its_row():
    def noisy(gradient):
        signs = torch.tensor(np.random.default_rng(0).choice([-1.0, 1.0], gradient.shape[-1]))
        gradient = gradient.clone()
        gradient[3, 5] *= 1 + 2.0**-8 * 6 * signs
        return gradient

    def double(x):
        return (2 * x).flip(0)

    assert check(double, fused(double, noisy), shapes=[(64, 64, 64)]).findings


def test_a_cast_through_bfloat16_is_seen_in_float16():
    x = (1 + randn(8).abs() / 100).half()
    assert compare("sin", [x]).ok
    assert compare(
        "sin", [x], candidate=tampered(torch.sin, lambda g: g.bfloat16().half())
    ).findings
