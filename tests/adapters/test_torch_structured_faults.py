"""Faults of PyTorch 2.13's tensor operators, each beside a sound form that must pass."""

import numpy as np
import pytest

import gradoracle

torch = pytest.importorskip("torch")


def double(values):
    return torch.tensor(values, dtype=torch.float64)


def failing(report):
    assert report.verdict == "wrong", str(report)
    return {(finding.order, finding.mode) for finding in report.findings}


def test_layer_norm_is_wrong_at_order_3():
    def composite(x):
        return (x - x.mean()) / (x.var(correction=0) + 1e-5).sqrt()

    x = double([0.3, -1.1, 2, 0.7])
    assert failing(gradoracle.compare("layer_norm", [x], order=3)) == {(3, "reverse")}
    gradoracle.assert_gradients("layer_norm", [x], order=3, mode="both", candidate=composite)


def test_logcumsumexp_loses_a_small_prefix_in_forward_mode():
    x = double([0, 50])
    assert failing(gradoracle.compare("logcumsumexp", [x], mode="both")) == {(1, "forward")}
    first = gradoracle.reference("logcumsumexp", [x], cotangents=[[1.0, 0.0]])
    np.testing.assert_array_equal(first.grad(), [1, 0])


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_logcumsumexp_may_take_its_backward_from_the_rounded_output(dtype):
    x = double([-31.3, 12.1, 40.7, 39.9, -5.2]).to(getattr(torch, dtype))
    gradoracle.assert_gradients("logcumsumexp", [x])


def test_cumprod_is_wrong_past_a_zero_in_nested_forward_mode():
    def composite(x):
        return torch.stack([x[0], x[0] * x[1], x[0] * x[1] * x[2]])

    x, options = double([2, 0, 5]), {"order": 2, "mode": "both"}
    assert failing(gradoracle.compare("cumprod", [x], **options)) == {(2, "forward")}
    gradoracle.assert_gradients("cumprod", [x], candidate=composite, **options)


def test_embedding_moves_its_padding_row_in_forward_mode_only():
    inputs = [torch.tensor([0, 1]), double([[1, 2], [3, 4]])]
    report = gradoracle.compare("embedding", inputs, mode="both", params={"padding_idx": 1})
    assert failing(report) == {(1, "forward")}


@pytest.mark.parametrize("name", ["mse_loss", "huber_loss"])
def test_a_double_backward_may_scale_two_cotangents_before_it_subtracts_them(name):
    inputs = [double([0.3, -1.1, 0.2]), double([0.5, -0.9, 0.4])]
    close = (double([0.7, -0.61, 0.83]), double([0.7001, -0.6101, 0.8301]))
    gradoracle.assert_gradients(name, inputs, order=2, cotangents=[double(0.9), close])


@pytest.mark.parametrize(
    ("op", "function", "x", "scale"),
    [
        ("expm", torch.matrix_exp, torch.tensor([[0.5, -0.25], [0.75, 0.125]]), 2.0**20),
        ("logcumsumexp", lambda x: x.logcumsumexp(0), torch.linspace(-1, 1, 8).bfloat16(), 2**-30),
    ],
)
def test_a_backward_that_is_not_proportional_to_its_cotangent(op, function, x, scale):
    def gradient(x, scale):
        y = function(x := x.clone().requires_grad_())
        return torch.autograd.grad(y, x, torch.full_like(y, scale))[0].double() / scale

    right = gradient(x.double(), 1)
    plain, scaled = ((gradient(x, s) / right - 1).abs().max() for s in (1, scale))
    assert scaled > max(0.02, 4 * plain)
    assert [found.cause for found in gradoracle.compare(op, [x]).findings] == ["cotangent-scale"]
