"""The caller's inputs reach the function as they were given, and are left as they were."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import gradoracle
from tests.kernels import kernel
from tests.pytorch.checking import assert_right, check, leaf

X = leaf(3, 4).detach()


@pytest.fixture
def layer():
    with torch.random.fork_rng():
        torch.manual_seed(0)
        return nn.Linear(4, 2).double()


def test_an_input_that_requires_grad_always_does():
    def slopes(*inputs):
        (varied,) = (x for x in inputs if x.requires_grad)
        return torch.autograd.grad(varied.sin().sum(), varied, create_graph=True)[0]

    assert check(slopes, leaf(4), X).ok
    assert check(lambda x: x.sin() * x.requires_grad, leaf(4)).ok


@pytest.mark.parametrize("convert", [torch.Tensor.to_sparse, torch.Tensor.to_sparse_csr])
def test_a_sparse_constant_stays_sparse(convert):
    def product(x, matrix):
        assert matrix is sparse
        return torch.sparse.mm(matrix, x)

    sparse = convert(torch.eye(3).double().flip(0))
    assert_right(product, leaf(3, 2), sparse)
    assert gradoracle.compare(gradoracle.from_torch(product), [leaf(3, 2), sparse]).ok


def test_a_modules_parameters_as_inputs(layer):
    weight, values, earlier = layer.weight, layer.weight.detach().clone(), layer(X.sin()).square()
    weight.grad = gradient = torch.ones_like(weight)
    report = gradoracle.gradcheck(
        lambda *_: layer(X).sin(), layer.parameters(), order=2, mode="both"
    )
    assert {check.wrt for check in report.checks} >= {0, 1} and report.power < 1e-9
    assert layer.weight is weight and weight.is_leaf and torch.equal(weight, values)
    assert weight.grad is gradient and bool((gradient == 1).all()) and layer.bias.grad is None
    earlier.sum().backward()  # A graph from before the check still reaches the parameter.
    assert layer.bias.grad is not None


@pytest.mark.parametrize("factor", [1, 1.01])
def test_a_custom_function_of_a_parameter(layer, factor):
    linear = kernel(F.linear, lambda g, _, x, w: (None, factor * g.T @ x))
    assert check(lambda _: linear(X, layer.weight), layer.weight).ok == (factor == 1)
    plain = {"reference": lambda w: F.linear(X, w)}
    assert check(lambda _: linear(X, layer.weight), layer.weight, **plain).ok == (factor == 1)


def test_parameters_that_a_backward_pass_reads_again(layer):
    def block(x, *_):
        return checkpoint(lambda x: layer(x).sin(), x, use_reentrant=False)

    assert check(block, leaf(3, 4), *layer.parameters()).ok


def test_a_parameter_is_given_back_after_an_error(layer):
    values = layer.weight.detach().clone()
    with pytest.raises(RuntimeError, match="cannot be multiplied"):
        check(lambda _: layer(X.T), layer.weight)
    assert layer.weight.is_leaf and torch.equal(layer.weight, values)


def test_an_input_that_is_also_read_from_a_closure():
    x = leaf(4)
    assert check(lambda given: given * x.sin(), x).ok
    assert check(lambda given: given * x.data, x).verdict == "wrong"
    target = x.detach()
    assert check(lambda given: given * target, x).ok


def test_an_earlier_view_of_an_input_is_refused(layer):
    transposed = layer.weight.t()
    with pytest.raises(ValueError, match="view of it inside"):
        check(lambda _: X @ transposed, layer.weight)


def test_a_tensor_that_is_no_input_is_a_constant(layer):
    report = check(lambda x: layer(x) * layer.bias.data, leaf(3, 4))
    assert report.ok and not report.notes and layer.weight.grad is None


def test_a_hook_on_a_plain_input_is_part_of_its_gradient():
    x = leaf(4)
    x.register_hook(lambda grad: None if grad is None else 2 * grad)
    assert check(torch.sin, x).findings[0].factor == pytest.approx(2)


def test_a_subclass_keeps_its_methods():
    class Angle(torch.Tensor):
        def height(self):
            return self.sin()

    assert check(lambda x: x.height(), X.as_subclass(Angle).requires_grad_()).ok


def test_a_function_may_mark_its_input_as_a_force_field_does():
    def force(x):
        x.requires_grad = True
        return torch.autograd.grad(x.sin().sum(), x, create_graph=True)[0]

    assert torch.autograd.gradcheck(force, leaf(4))
    assert check(force, leaf(4)).ok


def test_grad_outputs_leave_out_an_output_without_a_gradient():
    arguments = lambda x: (x.detach(), x.sin()), leaf(4), (leaf(4, seed=1),)
    assert torch.autograd.gradgradcheck(*arguments)
    assert gradoracle.gradgradcheck(*arguments).ok


def test_a_double_backward_reads_the_parameter_of_its_own_forward():
    """A solver may keep the module, and not its tensors. Each forward here has its own module."""

    class Sine(torch.autograd.Function):
        @staticmethod
        def forward(ctx, module, weight, phase):
            ctx.module, ctx.phase = module, phase
            return (weight + phase).sin()

        @staticmethod
        def backward(ctx, g):
            slope = Sine.apply(ctx.module, ctx.module.weight, ctx.phase + torch.pi / 2)
            return None, g * slope, None

    def function(weight):
        module = torch.nn.Module()
        module.weight = weight
        return Sine.apply(module, weight, 0.0)

    weight = torch.nn.Parameter(torch.tensor([0.3, 1.2], dtype=torch.float64))
    assert torch.autograd.gradgradcheck(function, (weight,))
    report = check(function, weight, order=2)
    assert report.ok, report
