"""Inputs on which other checkers raise a false alarm, or pass a wrong gradient."""

import jax
import jax.numpy as jnp
import pytest
import torch
import torch.nn.functional as F

from gradoracle import compare, define
from tests.kernels import DTYPES, causes, kernel, tampered

BF16, F16, F32, F64 = DTYPES


def t(values, dtype=F32):
    return torch.tensor(values, dtype=dtype)


def amax_with(shares):
    return kernel(torch.amax, lambda grad, y, x: grad * t(shares, x.dtype))


def with_slope_at(forward, kink, slope):
    """`forward`, with its own gradient everywhere but on the kink."""

    def backward(grad, y, x):
        with torch.enable_grad():
            leaf = x.detach().requires_grad_()
            (own,) = torch.autograd.grad(forward(leaf).sum(), leaf)
        return grad * torch.where(x == kink, slope, own)

    return kernel(forward, backward)


def erf_gelu(x):
    return x * 0.5 * (1 + torch.erf(x * 0.5**0.5))


def exact_gelu(x):
    return jax.nn.gelu(x, approximate=False)


SOUND = {
    "3x": (lambda x: 3 * x, [t([1.7])], lambda x: 3 * x),
    "exp": ("exp", [t([1.5], BF16)], None),
    "near tie": (jnp.max, [t([1, 1.0000001])], torch.amax),
    "tie to the first": (jnp.max, [t([7.0, 7, 1])], amax_with([1, 0, 0])),
    "tie split": (jnp.max, [t([7.0, 7, 1])], amax_with([0.5, 0.5, 0])),
    "tie split unevenly": (jnp.max, [t([7.0, 7, 1])], amax_with([0.25, 0.75, 0])),
    "tie made by rounding": (
        lambda x: jnp.max(x + 100),
        [t([1.0, 1.125, -9], BF16)],
        lambda x: (x + 100).max(0).values,
    ),
    "saturated tanh": ("tanh", [t([25.0, 0.5], F64)], None),
    "gelu tail": (exact_gelu, [t([-10.0, -6.0, 0.5])], erf_gelu),
    "logsumexp": (jax.nn.logsumexp, [t([20.0, 20], BF16)], lambda x: x.logsumexp(0)),
    "stationary point": (
        lambda x: (jnp.sqrt(x) * jnp.sqrt(x) - x) ** 2,
        [t([2.0])],
        lambda x: (x.sqrt() * x.sqrt() - x) ** 2,
    ),
    "long dot": (jnp.dot, [torch.full((10**6,), 0.1), torch.ones(10**6)], torch.dot),
    "subnormal exp": ("exp", [t([-720.0], F64)], None),
    "in-place forward": ("exp", [t([0.3, 1.2])], torch.exp_),
    "mixed dtypes": ("multiply", [t([0.3, 1.7]), t([1.1, -2.3], BF16)], None),
}


def test_a_saturated_tail_alone_proves_nothing():
    for candidate in torch.tanh, lambda x: -x.tanh() + 2 * x.tanh().detach():
        assert compare("tanh", [t([25.0], F64)], candidate=candidate).verdict == "inconclusive"


@pytest.mark.parametrize("name", SOUND)
def test_a_sound_kernel_passes(name):
    op, inputs, candidate = SOUND[name]
    for seed in range(1 if name == "long dot" else 5):
        report = compare(op, inputs, candidate=candidate, seed=seed)
        assert report.ok, report


@pytest.mark.parametrize("size", [99, 99 * 32])
def test_a_rounded_reciprocal_is_not_blamed_beside_a_rounded_difference(size):
    op = define(lambda a, b: ((a - b) ** 2).mean())
    for seed in range(8):
        torch.manual_seed(seed)
        inputs = [torch.randn(size).bfloat16() for _ in "ab"]
        assert compare(op, inputs, candidate=F.mse_loss, seed=seed)


def test_an_epsilon_that_underflows_does_not_excuse_a_nan():
    assert compare("normalize", [t([[0.0, 0], [1, 2]], F16)]).verdict == "wrong"


def test_a_saved_logsumexp_that_has_lost_its_fraction_is_not_blamed_and_proves_nothing():
    x = t([100.0, 100], BF16)  # The output is stored as 100.5, so the gradient 0.5 becomes 0.61.
    report = compare(jax.nn.logsumexp, [x], candidate=lambda x: x.logsumexp(0))
    assert report.verdict == "inconclusive"


def test_a_sequential_float32_sum_of_like_terms_passes():
    def one_by_one(x):
        return torch.from_numpy(x.detach().numpy().cumsum(dtype="float32")[-1:])[0]

    x = torch.full((10**6,), 0.1)
    assert abs(one_by_one(x) / 1e5 - 1) > 0.005
    assert compare("sum", [x], candidate=kernel(one_by_one, lambda g, y, x: g.expand_as(x)))


@pytest.mark.parametrize("dtype", DTYPES)
def test_cotangents_that_cancel_may_each_be_scaled_first(dtype):
    inputs = [torch.linspace(-1, 2, 99).to(dtype), torch.linspace(3, 1, 99).to(dtype)]
    assert compare(lambda a, b: ((a - b) ** 2).mean(), inputs, candidate=F.mse_loss, order=2)


@pytest.mark.parametrize("dtype", DTYPES)
def test_cumprod_by_division_passes_at_order_two(dtype):
    report = compare(
        jnp.cumprod, [t([1.3, 1e-3, 0.7], dtype)], candidate=lambda x: x.cumprod(0), order=2
    )
    assert not report.findings and (report.ok or dtype in (BF16, F16)), report


@pytest.mark.parametrize(
    ("op", "forward", "kink", "valid", "invalid"),
    [
        ("relu", torch.relu, 0, (0, 0.5, 1), (-1, 2)),
        ("abs", torch.abs, 0, (-1, 0, 1), (-2, 1.5)),
        ("clip", lambda x: x.clamp(-1, 1), 1, (0, 0.5, 1), (-1, 2)),
        ("leaky_relu", F.leaky_relu, 0, (0.01, 0.5, 1), (0, 1.2)),
    ],
)
@pytest.mark.parametrize("dtype", DTYPES)
def test_every_subgradient_passes_and_nothing_else_does(op, forward, kink, valid, invalid, dtype):
    x = t([kink], dtype)
    for slope in valid:
        assert compare(op, [x], candidate=with_slope_at(forward, kink, slope))
    for slope in invalid:
        report = compare(op, [x], candidate=with_slope_at(forward, kink, slope))
        if slope == 0 and dtype in (BF16, F16):  # 0.01 is within the rounding of a slope of 1.
            continue
        assert report.verdict == "wrong" and causes(report) == {"invalid-subgradient"}, report


@pytest.mark.parametrize("name", ["saturated tanh", "gelu tail"])
def test_strict_demands_accurate_tails(name):
    op, inputs, candidate = SOUND[name]
    assert compare(op, inputs, candidate=candidate, strict=True).verdict == "wrong"


def test_strict_passes_an_accurate_tail():
    stable = kernel(torch.tanh, lambda grad, y, x: grad / x.cosh() ** 2)
    assert compare("tanh", [t([25.0, 0.3], F64)], candidate=stable, strict=True)


@pytest.mark.parametrize("factor", [0, -1, 2])
@pytest.mark.parametrize(
    ("op", "function", "x", "cotangents"),
    [
        ("exp", torch.exp, t([70.0], BF16), None),
        ("sin", torch.sin, t([300.0], BF16), None),
        ("softmax", lambda x: x.softmax(0), t([100.0, 101], BF16), [[1, 0]]),
        ("sigmoid", torch.sigmoid, t([-4.0], BF16), None),
        ("arcsin", torch.asin, t([0.99609375], BF16), None),
        ("exp", torch.exp, t([11.0], F16), None),
        ("exp", torch.exp, t([500.0], F64), None),
    ],
)
def test_a_zero_flipped_or_doubled_gradient_never_passes(op, function, x, cotangents, factor):
    faulty = tampered(function, lambda grad: factor * grad)
    for seed in range(10):
        assert not compare(op, [x], candidate=faulty, cotangents=cotangents, seed=seed)
        assert not compare(op, [x], candidate=function, cotangents=cotangents, seed=seed).findings


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("shares", [[1, 1, 0], [0, 0, 0], [1.5, -0.5, 0], [0.5, 0, 0.5]])
def test_invalid_shares_of_a_tie(shares, dtype):
    assert compare(jnp.max, [t([7.0, 7, 1], dtype)], candidate=amax_with(shares)).verdict == "wrong"


def test_a_backward_that_zeroes_its_cotangent_first():
    faulty = kernel(torch.sin, lambda grad, y, x: grad.zero_() * x.cos())
    assert causes(compare("sin", [t([0.3, 1.2])], candidate=faulty)) == {"missing"}


def test_a_backward_that_assumes_a_contiguous_cotangent():
    faulty = kernel(torch.sin, lambda g, y, x: g.as_strided(x.shape, x.stride()) * x.cos())
    report = compare("sin", [torch.linspace(-1, 1, 12).reshape(3, 4)], candidate=faulty)
    assert report.verdict == "wrong" and causes(report) == {"layout"}


@pytest.mark.parametrize("shape", [(8,), (16, 8)])
@pytest.mark.parametrize("output", [F32, BF16])
def test_a_float32_weight_beside_a_bfloat16_activation(shape, output):
    generator = torch.Generator().manual_seed(0)
    inputs = [
        torch.randn(shape, generator=generator).bfloat16(),
        torch.randn(8, generator=generator),
    ]

    def scale(x, weight):
        return (x * weight).to(output)

    assert compare("multiply", inputs, candidate=scale)
    report = compare("multiply", inputs, candidate=tampered(scale, lambda g: 1.01 * g, position=1))
    assert [(f.wrt, f.cause) for f in report.findings] == [(1, "scale")]


def test_a_float64_constant_off_by_five_billionths():
    faulty = tampered(torch.sin, lambda grad: grad * (1 + 5e-9))
    assert compare("sin", [t([0.3], F64)], candidate=faulty).verdict == "imprecise"


@pytest.mark.parametrize(
    ("op", "x"),
    [("log", -1.0), ("sqrt", -1.0), ("arcsin", 2.0), ("arctanh", 2.0), ("sin", torch.nan)],
)
def test_nothing_passes_where_the_whole_reference_is_nan(op, x):
    for candidate in (None, lambda x: 3 * x):
        assert compare(op, [t([x, x])], candidate=candidate).verdict == "inconclusive"


@pytest.mark.parametrize("factor", [0, -1])
@pytest.mark.parametrize("size", [3, 16])
def test_elements_lost_in_noise_set_no_scale_for_the_others(size, factor):
    a = torch.eye(size)
    a[:2, :2] = t([[1, 1], [1, 1 + 1e-6]])
    candidate = tampered(torch.linalg.inv, lambda grad: factor * grad)
    assert compare("inv", [a], candidate=candidate).verdict in ("inconclusive", "wrong")


def test_a_nan_in_one_row_does_not_spoil_the_normwise_bound_of_the_others():
    x = torch.randn(8, 16, generator=torch.Generator().manual_seed(0))
    x[0, 0] = torch.nan
    report = compare(
        lambda x: jnp.fft.fft(x).real ** 2, [x], candidate=lambda x: torch.fft.fft(x).real ** 2
    )
    assert report.ok and report.checks[1].checked == 7 * 16
