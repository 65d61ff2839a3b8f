"""Sound kernels, each of which needs one kind of room in the bound. `thresholds.py` names them."""

import operator
from functools import reduce
from unittest.mock import patch

import mpmath as mp
import numpy as np
import pytest
import torch
import torch.nn.functional as F

from benchmarks.fused import linear_attention, recurrence
from gradoracle import compare, from_torch, reference
from gradoracle._oracle import constants
from tests.kernels import kernel, randn, scaled
from tests.routes.routes import forced


def assert_tells_apart(op, inputs, sound, factor, position=0, **options):
    report = compare(op, inputs, candidate=sound, **options)
    assert report.ok, report
    assert compare(op, inputs, candidate=scaled(sound, factor, position)).findings


def stick_breaking(later):
    def attention(q, k, v):
        scores, past = q @ k.mT / 4, torch.ones(len(q), len(k)).tril(-1)
        return (F.logsigmoid(scores) + later(F.logsigmoid(-scores) * past)).exp() * past @ v

    return attention


def test_a_forward_may_take_a_total_less_a_prefix():
    definition = stick_breaking(lambda x: x.flip(-1).cumsum(-1).flip(-1) - x)
    sound = stick_breaking(lambda x: x.sum(-1, keepdim=True) - x.cumsum(-1))
    assert_tells_apart(from_torch(definition), list(randn(3, 64, 16)), sound, 1.001)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("decay", "dtype", "variant"),
    [
        (0.05, torch.float32, "upcast"),
        (5, torch.float32, "upcast"),
        (2, torch.bfloat16, "tensor_core"),
    ],
)
def test_chunked_linear_attention_at_any_decay(decay, dtype, variant):
    random = np.random.default_rng(0)
    *inputs, logs = linear_attention.make_inputs(random)
    inputs = [
        torch.tensor(x).to(dtype) for x in (*inputs, -decay * random.uniform(0.8, 1.2, logs.shape))
    ]
    sound, factor = linear_attention.kernel(variant), 1.02 if dtype is torch.float32 else 1.2
    assert_tells_apart(linear_attention.reference, inputs, sound, factor, position=3)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.slow
def test_the_steps_of_an_ode_may_all_round_the_same_way(dtype):
    def euler(x, rate):
        for _ in range(100):
            x = x + 0.01 * torch.tanh(x * rate)
        return x

    assert_tells_apart(
        from_torch(euler), [randn(8, 64).to(dtype), randn(64, seed=1).to(dtype)], euler, 1.3
    )


def test_a_recurrence_must_carry_its_backward_as_widely_as_its_forward():
    drawn = recurrence.make_inputs(np.random.default_rng(0))
    inputs = [torch.tensor(x).bfloat16() for x in drawn]

    def verdict(kernel, **options):
        return compare(recurrence.reference, inputs, candidate=kernel, **options).verdict

    assert verdict(recurrence.torch_reference) == "pass"
    assert verdict(recurrence.kernel("half_precision_carry")) == "imprecise"
    assert verdict(recurrence.kernel("half_precision_carry"), precision="bfloat16") == "pass"


@pytest.mark.parametrize("width", [1975, 1990])
def test_the_rows_of_a_wide_log_sum_exp_may_all_round_the_same_way(width):
    def function(x):
        return x.logsumexp(-1)

    x = (randn(256, width) / 20 + 4).bfloat16()
    assert_tells_apart(from_torch(function), [x], function, 1.2)


@pytest.mark.parametrize(
    ("function", "x"),
    [
        (lambda x: F.group_norm(x, 2), randn(4, 8, 8, 8).double() + 10),
        (lambda x: x.std(-1), randn(4, 256).double() / 100 + 100),
    ],
)
def test_twelve_digits_are_enough_in_float64(function, x):
    assert_tells_apart(from_torch(function), [x], function, 1 + 1e-9)


def test_the_tail_of_erfc_may_come_from_a_rounded_square():
    x = np.linspace(8, 9, 200)
    exact = np.array([float(mp.erfc(mp.mpf(each))) for each in x])
    np.testing.assert_allclose(reference("erfc", [x]).value, exact, rtol=1e-14)
    assert_tells_apart("erfc", [torch.tensor(x)], torch.erfc, 1 + 1e-12)


def test_the_gradient_of_det_may_be_det_times_the_inverse():
    u, _, v = torch.linalg.svd(randn(6, 6).double())
    a = (u * torch.tensor([3, 2, 2, 1, 1, 1e-3]) @ v).float()
    sound = kernel(torch.linalg.det, lambda g, y, a: g * y * torch.linalg.inv(a.mT))
    assert_tells_apart("det", [a], sound, 1.1)


def test_the_errors_of_a_pure_tone_gather_at_a_few_frequencies():
    tone = torch.cos(torch.arange(2**16, dtype=torch.float64) * (torch.pi / 8)).float()
    assert_tells_apart("fft", [tone], torch.fft.fft, 1.001)


def test_two_cotangents_may_be_scaled_before_they_cancel():
    def definition(x):
        return (y := x * 0.3), y

    assert_tells_apart(definition, [randn(4096)], lambda x: (x * 0.3, x * 0.3), 1.001)


def test_partial_sums_may_be_stored_in_the_working_format():
    def in_parts(x):
        return x.unflatten(0, (8, -1)).sum(1).float().sum(0).to(x.dtype)

    # A batch axis keeps the σ of each sum apart from that of the others.
    x = randn(64, 4096).bfloat16()
    assert_tells_apart(lambda x: x.sum(0), [x], in_parts, 1.05)


def test_a_long_product_may_be_taken_through_logarithms():
    def in_turn(factors):
        return reduce(operator.mul, factors)

    factors = 0.55 + torch.rand(120, 512, generator=torch.Generator().manual_seed(0)) / 20
    assert_tells_apart(from_torch(in_turn), [factors], lambda x: x.log().sum(0).exp(), 1.001)


def test_the_sum_in_the_backward_of_attention_may_come_from_the_rounded_output():
    def backward(grad, output, scores, values):
        weights, grad = scores.float().softmax(-1), grad.float()
        delta = (grad * output).sum(-1, keepdim=True)
        return weights * (grad @ values.float().T - delta), weights.T @ grad

    def attention(scores, values):
        return scores.softmax(-1) @ values

    # One key has nearly all of the weight, so that autodiff's own errors cancel.
    inputs = [randn(64, 4) + torch.tensor([8, 0, 0, 0]), randn(4, 2048, seed=1)]
    assert_tells_apart(from_torch(attention), inputs, kernel(attention, backward), 1.05)


@pytest.mark.parametrize("size", [0.768, 0.973])
def test_the_rows_of_a_wide_norm_may_all_round_the_same_way(size):
    def function(x):
        return x.square().mean(-1).sqrt().reciprocal()

    x = (size * (1 + randn(64, 1024) / 50)).bfloat16()
    assert_tells_apart(from_torch(function), [x], function, 1.1)


def test_a_sigmoid_may_be_zero_once_its_exponential_overflows():
    x = torch.linspace(-13, -11.2, 64).half()
    sound = kernel(lambda x: 1 / (1 + (-x).exp()), lambda grad, y, _: grad * y * (1 - y))
    assert not compare("sigmoid", [x], candidate=sound).findings


def with_three_runs(function, *inputs):
    with forced("quick"), patch.object(constants, "THOROUGH_RUNS", (3, 0)):
        return compare(from_torch(function), list(inputs), candidate=function, strict=True)


def test_few_runs_may_agree_by_chance():
    assert with_three_runs(lambda x, w: (x @ w).sin() @ w, randn(8192, 8), randn(8, 8, seed=1)).ok


def test_few_runs_may_hide_that_a_branch_is_open():
    x, weight = randn(8192, 8), randn(8, 8, seed=1)
    rare = randn(8192, 8, seed=2) > 2
    cancelling = -(x.double().sin() @ weight.double()).float() * rare
    report = with_three_runs(lambda x, w, b: (x.sin() @ w + b).relu(), x, weight, cancelling)
    assert not [found for found in report.findings if found.order], report
