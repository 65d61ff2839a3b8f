"""Kinds of function that libraries give to `gradcheck`."""

import pytest
import torch

from gradoracle import gradcheck, gradgradcheck


def leaf(*shape, seed=0):
    random = torch.Generator().manual_seed(seed)
    return torch.randn(shape, dtype=torch.float64, generator=random).requires_grad_()


class Scaled(torch.autograd.Function):
    """The identity, with a factor in its backward pass."""

    @staticmethod
    def forward(ctx, x, factor):
        ctx.factor = factor
        return x.clone()

    @staticmethod
    def backward(ctx, grad):
        return grad * ctx.factor, None


def integrate(y):
    for _ in range(40):
        y = torch.nextafter(y - 0.01 * y.sin() * y.sum(), y + 1)
    return y


def test_a_long_function_passes_without_a_trace(monkeypatch):
    monkeypatch.setattr("gradoracle._torch.tape.Tape.replay", lambda *_: pytest.fail("traced"))
    for check in gradcheck, gradgradcheck:
        report = check(integrate, leaf(3))
        assert report.power < 1e-7 and not report.unchecked


@pytest.mark.parametrize("error", [1e-2, 1e-7])
def test_a_fault_in_a_long_function_is_found_and_then_traced(error):
    factor = torch.ones(100, dtype=torch.float64)
    factor[17] += error
    report = gradcheck(
        lambda y: integrate(Scaled.apply(y, factor)), leaf(100), raise_exception=False
    )
    assert report.findings[0].index == (17,)


@pytest.mark.parametrize("factor", [1.0, 1.001])
def test_differences_decide_where_eigenvalues_coincide(factor):
    def projector(x):
        vectors = torch.linalg.qr(x).Q
        matrix = vectors * torch.tensor([1.0, 1.0, 3.0]).double() @ vectors.T
        top = torch.linalg.eigh((matrix + matrix.T) / 2).eigenvectors[:, 2]
        return Scaled.apply(top.outer(top), factor)

    assert gradcheck(projector, leaf(3, 3), raise_exception=False).ok == (factor == 1)


def test_a_function_that_differentiates_keeps_its_inputs_apart():
    def first_slope(*inputs):
        a, b = inputs
        live = [x for x in inputs if x.requires_grad]
        return torch.autograd.grad((a.sin() * b**2).sum(), live, create_graph=True)[0]

    assert gradgradcheck(first_slope, (leaf(3), leaf(3, seed=1)))


def test_a_function_may_build_a_module_from_a_parameter():
    def layer(weight, x, factor):
        module = torch.nn.Linear(3, 2, bias=False)
        module.weight = weight
        return module(x) * Scaled.apply(weight, factor).sum()

    weight = torch.nn.Parameter(leaf(2, 3).detach())
    assert gradcheck(layer, (weight, leaf(3), 1.0))
    assert not gradcheck(layer, (weight, leaf(3), 1.1), raise_exception=False)


def test_a_mask_may_write_into_a_float32_constant():
    def weighted(x):
        weights = torch.arange(1.0, 7.0, dtype=torch.float32)
        weights[x > 0.99] = 0
        return x * weights

    x = torch.tensor([1.0, 0.3, 2.0, -0.6, 0.7, 1.4]).double().requires_grad_()
    assert gradcheck(weighted, x)


@pytest.mark.filterwarnings("ignore:The .grad attribute")
def test_a_module_may_convert_itself_to_the_dtype_of_its_input():
    class Converting(torch.nn.Linear):
        def forward(self, x):
            self.to(x.dtype)
            return super().forward(x)

    torch.manual_seed(0)
    assert gradcheck(Converting(3, 2), leaf(4, 3))


@pytest.mark.parametrize(("epsilon", "passes"), [(1e-8, True), (1e-3, False)])
def test_a_detached_maximum_beside_an_epsilon(epsilon, passes):
    def softmax(x):
        terms = (x - x.max().detach()).exp()
        return terms / (terms.sum() + epsilon)

    assert gradcheck(softmax, leaf(7), raise_exception=False).ok == passes
