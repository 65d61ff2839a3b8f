"""Sound kernels that a search once blamed, each beside a faulty one that must still fail."""

import math

import pytest
import torch

import gradoracle

MASKED = torch.tensor([[-math.inf, -math.inf, -math.inf, 1.0], [1.0, 2.0, 3.0, 4.0]])


@pytest.mark.parametrize(
    ("op", "params"),
    [("top_k", {"k": 3}), ("kthvalue", {"k": 1}), ("cummax", {}), ("cummin", {}), ("min", {})],
)
def test_equal_infinities_tie(op, params):
    assert gradoracle.compare(op, [MASKED], params=params).ok


def test_a_tie_of_infinities_gets_one_gradient_in_all():
    class Least(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return x.min()

        @staticmethod
        def backward(ctx, grad):
            return grad * (ctx.saved_tensors[0] == -math.inf)

    assert gradoracle.compare("min", [MASKED], candidate=Least.apply).verdict == "wrong"


def test_a_float16_tie_may_go_to_either_input():
    inputs = [torch.tensor([2.0, 1.0]).half(), torch.tensor([2.0, 3.0]).half()]
    assert gradoracle.compare("fmax", inputs).ok


def test_a_float16_sigmoid_may_vanish_only_where_its_exponential_overflows():
    def sigmoid(cut):
        class Sigmoid(torch.autograd.Function):
            @staticmethod
            def forward(ctx, x):
                ctx.save_for_backward(y := (x > cut) / (1 + (-x).exp()))
                return y

            @staticmethod
            def backward(ctx, grad):
                return grad * ctx.saved_tensors[0] * (1 - ctx.saved_tensors[0])

        return Sigmoid.apply

    x = torch.linspace(-18, 3, 300).half()
    assert gradoracle.compare("sigmoid", [x], candidate=sigmoid(-20)).ok
    assert gradoracle.compare("sigmoid", [x], candidate=sigmoid(-10)).findings
    assert gradoracle.compare("sigmoid", [x], candidate=sigmoid(-20), strict=True).findings


@pytest.mark.parametrize("op", ["hardswish", "quick_gelu"])
def test_overflow_at_the_very_top_is_not_blamed(op):
    options = {"shapes": ["200"], "framework": "torch", "remember": False}
    assert gradoracle.search(op, examples=40, **options).ok


def test_a_sine_of_a_huge_rounded_argument_may_be_anything():
    x = torch.tensor([2.0**66])
    assert not gradoracle.compare("sinc", [x.numpy()], framework="jax").findings
    assert gradoracle.compare("sin", [x], candidate=lambda x: (x * 1.001).sin()).findings
