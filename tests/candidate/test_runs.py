"""No run of a candidate affects another, whatever the kernel does with memory."""

import numpy as np
import pytest
import torch

from gradoracle import compare
from gradoracle._core.blocks import BLOCK
from tests.kernels import causes, kernel, tampered

SIZES = [6, BLOCK + 6]


def points(size):
    return torch.from_numpy(np.random.default_rng(0).uniform(-1, 1, size))


@pytest.mark.parametrize("order", [1, 2])
@pytest.mark.parametrize("constant", [1.0, 0.5, -0.25, 1 / 6, 3.0])
@pytest.mark.parametrize("size", SIZES)
def test_a_constant_cotangent_of_any_size(size, constant, order):
    options = {"cotangents": [constant], "order": order}
    assert compare("sin", [points(size)], **options).ok
    blind = tampered(torch.sin, lambda grad: grad * 0 + constant * torch.cos(points(size)))
    assert compare("sin", [points(size)], candidate=blind, **options).verdict == "wrong"


def test_a_numpy_kernel_that_reuses_its_buffers():
    y, gradient = np.empty(6), np.empty(6)

    def check(read):
        pair = (
            lambda x: np.sin(x, out=y),
            lambda g, x: np.multiply(read(g), np.cos(x), out=gradient),
        )
        return compare("sin", [points(6).numpy()], candidate=pair)

    assert check(lambda grad: grad).ok
    assert causes(check(lambda grad: grad if grad.strides != (16,) else grad[::-1])) == {"layout"}


@pytest.mark.parametrize("strided", [False, True])
@pytest.mark.parametrize("size", SIZES)
def test_a_kernel_that_writes_into_its_input_and_cotangent(size, strided):
    class Doubles(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.mark_dirty(x)
            return x.mul_(2)

        @staticmethod
        def backward(ctx, grad):
            return grad.mul_(2) if all(grad.stride()) else grad * 2

    x = points(2 * size)[::2] if strided else points(size)
    before = x.clone()
    report = compare(
        lambda x: 4 * x**3,
        [x],
        candidate=lambda x: Doubles.apply(Doubles.apply(x) ** 3 / 4),
        order=3,
        in_place=True,
    )
    assert report.ok, report
    assert not any("raised" in note for note in report.notes)
    assert torch.equal(x, before)


def test_a_kernel_that_writes_into_the_callers_own_arrays():
    layer, x = torch.nn.Linear(4, 3, bias=False).double(), points((5, 4))
    layer.weight.data = points((3, 4))

    def clobbers(x, _):
        layer.weight.data.clamp_(min=0)
        return layer(x)

    report = compare(lambda x, w: x @ w.T, [x, layer.weight], wrt=0, candidate=clobbers)
    assert report.verdict == "wrong"

    scale = np.array([1.0, -2.0, 3.0])
    pair = (lambda x: x * np.abs(scale, out=scale), lambda grad, x: grad * scale)
    assert compare(lambda x: x * scale, [np.ones(3)], candidate=pair).verdict == "wrong"

    head = points(6)
    scribbles = kernel(torch.sin, lambda grad, _, x: (head.mul_(2), grad * x.cos())[1])
    assert compare("sin", [points(6)], candidate=scribbles, cotangents=[head]).ok


@pytest.mark.parametrize("size", SIZES)
def test_a_kernel_gets_memory_that_is_aligned_and_that_it_may_free(size):
    def backward(grad, _, x):
        assert x.data_ptr() % 64 == grad.data_ptr() % 64 == 0
        gradient = grad * x.cos()
        x.untyped_storage().resize_(0)
        return gradient

    options = {"inputs": [points(size)], "candidate": kernel(torch.sin, backward)}
    assert "overwrites input 0" in str(compare("sin", **options))
    assert (report := compare("sin", **options, in_place=True)) and not report.notes


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
def test_the_callers_grad_mode_is_restored(mode):
    def switches_off(x):
        y = x.sin()
        torch.set_grad_enabled(False)
        return y

    with mode():
        before = torch.is_grad_enabled(), torch.is_inference_mode_enabled()
        assert compare("sin", [points(6)], candidate=switches_off).ok
        assert (torch.is_grad_enabled(), torch.is_inference_mode_enabled()) == before
