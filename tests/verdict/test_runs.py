"""Each run of a candidate stands alone, whatever the kernel does with memory."""

import numpy as np
import pytest
import torch

from gradoracle import compare
from gradoracle._blocks import BLOCK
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


def test_a_kernel_that_reuses_its_buffers():
    y, gradient = torch.empty(6).double(), torch.empty(6).double()

    def buffered(read):
        return kernel(
            lambda x: torch.sin(x, out=y).detach(),
            lambda grad, _, x: torch.mul(read(grad), x.cos(), out=gradient),
        )

    def first_only_if_broadcast(grad):
        return grad if grad.stride() == (0,) else grad.as_strided((6,), (1,))

    assert compare("sin", [points(6)], candidate=buffered(lambda grad: grad)).ok
    report = compare("sin", [points(6)], candidate=buffered(first_only_if_broadcast))
    assert causes(report) == {"layout"}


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
    )
    assert report.ok, report
    assert not any("raised" in note for note in report.notes)
    assert torch.equal(x, before)
