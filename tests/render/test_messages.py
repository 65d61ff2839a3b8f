"""What a report prints: a pass takes two lines, and its figures and terms can be read."""

import jax
import jax.numpy as jnp
import pytest
import torch

import gradoracle
from gradoracle._core.report import amount

X = torch.linspace(-2, 2, 33)


class Doubled(torch.autograd.Function):
    """The identity, whose backward pass doubles its cotangent in place."""

    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, grad):
        return grad.mul_(2)


def on_a_kink():
    return gradoracle.gradgradcheck(torch.relu, X.clone().requires_grad_(), atol=1e-3)


def under_autocast():
    with torch.autocast("cpu"):
        return gradoracle.gradcheck(torch.nn.Linear(33, 8), X.repeat(4, 1))


def searched():
    options = {"examples": 10, "max_elements": 64, "remember": False}
    return gradoracle.search("sin", torch.sin, shapes=["n"], framework="torch", **options)


def watched():
    model = torch.nn.Sequential(torch.nn.Linear(33, 8), torch.nn.Tanh())
    with gradoracle.watch(model) as run:
        model(X).square().sum().backward()
    return run


def stepped():
    model = torch.nn.Linear(33, 8)
    model(X).square().sum().backward()
    return gradoracle.check_step(model, lambda plain: plain(X).square().sum())


def with_a_rule():
    sine = jax.custom_vjp(lambda x: jnp.sin(x))
    sine.defvjp(lambda x: (jnp.sin(x), x), lambda x, g: (g * jnp.cos(x),))
    return gradoracle.check_rules(lambda x: sine(x).sum(), (jnp.asarray(X),))


@pytest.mark.parametrize(
    "check", [on_a_kink, under_autocast, searched, watched, stepped, with_a_rule]
)
def test_a_pass_takes_two_lines(check):
    torch.manual_seed(0)
    verdict, power = str(check()).splitlines()
    assert "pass" in verdict and "a relative error of" in power


@pytest.mark.parametrize(
    ("share", "text"), [(9.75e-12, "9.8e-12"), (5.41e-7, "5.5e-7"), (0.00471, "0.48%")]
)
def test_a_tiny_error_is_no_percentage(share, text):
    assert amount(share) == text


def test_a_pytorch_user_is_told_what_a_cotangent_is():
    report = gradoracle.compare(lambda x: x, [X.clone().requires_grad_()], candidate=Doubled.apply)
    assert "a cotangent is what PyTorch calls grad_output" in str(report)
    assert "candidate=Doubled.apply" in report.reproducer
