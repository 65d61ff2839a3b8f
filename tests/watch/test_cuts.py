"""Ways in which a step loses a gradient without any backward pass being wrong."""

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import gradoracle
from tests.watch.models import Apply

X = torch.linspace(-1, 2, 32).sin().reshape(8, 4)


def linear():
    return nn.Linear(4, 4)


def squares(model):
    return model(X).square().mean()


def both(model, loss=squares, **options):
    with gradoracle.watch(model, **options) as run:
        loss(model).backward()
    return run, gradoracle.check_step(model, loss, raise_exception=False, **options)


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


@pytest.mark.filterwarnings("ignore:None of the inputs have requires_grad")
@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoint_after_a_frozen_layer(reentrant):
    model = Apply(
        lambda m, x: m.head(checkpoint(m.block, m.frozen(x), use_reentrant=reentrant)),
        frozen=linear().requires_grad_(False),
        block=linear(),
        head=linear(),
    )
    run, report = both(model)
    assert run.ok == report.ok == (model.block.weight.grad is not None) == (not reentrant)
    assert not reentrant or "reentrant checkpoint" in run.unchecked["head"]


@pytest.mark.parametrize("is_in_loss", [False, True])
def test_a_loss_that_is_stored_inside_a_reentrant_checkpoint(is_in_loss):
    def routed(m, x):
        m.balance = x.softmax(-1).mean(0).square().sum()
        return m.expert(x)

    model = Apply(
        lambda m, x: checkpoint(m.block, m.first(x), use_reentrant=True),
        first=linear(),
        block=Apply(routed, expert=linear()),
    )

    def loss(m):
        main, logged = squares(m), 2 * m.block.balance
        return main + (logged if is_in_loss else 0 * logged.detach())

    run, report = both(model, loss)
    assert run.ok == report.ok == (not is_in_loss), (run, report)


def test_a_child_under_no_grad_differs_from_its_reference():
    def build(mode):
        return Apply(lambda m, x: (h := m.a(x)) + mode()(m.b)(h), a=linear(), b=linear())

    run, report = both(build(torch.no_grad), reference=build(torch.enable_grad))
    assert "calls b without gradients" in run.unchecked[""] and not report.ok
    run, report = both(build(torch.no_grad), reference=build(torch.no_grad))
    assert run.ok and report.ok


def test_a_custom_function_gets_its_weight_in_a_list():
    class Product(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, weights):
            ctx.weight = weights[0]
            return x @ weights[0]

        @staticmethod
        def backward(ctx, grad):
            return grad @ ctx.weight.T, None

    fused = Apply(lambda m, x: Product.apply(x, [m.weight]), weight=nn.Parameter(torch.randn(4, 4)))
    run, report = both(nn.Sequential(linear(), fused))
    assert fused.weight.grad is None and run.failures == ["1"] and not report.ok


def test_an_assignment_to_data_is_a_straight_through_estimator():
    def binary(m, x):
        y = m.a(x)
        y.data = y.data.sign()
        return m.b(y)

    run, report = both(Apply(binary, a=linear(), b=linear()))
    assert run.ok and report.ok, (run, report)


@pytest.mark.parametrize("kept", ["view", "base"])
def test_watching_changes_no_gradient_through_a_view_that_is_held_elsewhere(kept):
    held = {}

    def product(m, x):
        base = x @ m.weight
        view = base.view(8, 2, 2)
        held["tensor"] = view if kept == "view" else base
        return view

    first = Apply(product, weight=nn.Parameter(torch.randn(4, 4)))
    model = nn.Sequential(first, nn.SiLU(inplace=True))
    (expected,) = torch.autograd.grad(model(X).sum() + held["tensor"].square().sum(), first.weight)
    with gradoracle.watch(model) as run:
        (model(X).sum() + held["tensor"].square().sum()).backward()
    assert torch.equal(first.weight.grad, expected) and not run.failures
