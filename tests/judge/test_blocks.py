"""An array of several blocks is judged as one."""

import numpy as np
import pytest
import torch

from gradoracle import compare
from gradoracle._core.blocks import BLOCK
from tests.kernels import causes, kernel, tampered

SHAPE = (7, BLOCK // 3)
SIZE = SHAPE[0] * SHAPE[1]
PLACES = [0, BLOCK - 1, BLOCK, SIZE - 1]


def points(dtype=torch.float32, seed=0):
    return torch.from_numpy(np.random.default_rng(seed).uniform(0.1, 0.9, SHAPE)).to(dtype)


def at(place):
    return torch.arange(SIZE).reshape(SHAPE) == place


@pytest.mark.parametrize("fault", [1.0001, np.nan])
@pytest.mark.parametrize("place", PLACES)
def test_one_wrong_element(place, fault):
    candidate = tampered(torch.asin, lambda grad: torch.where(at(place), grad * fault, grad))
    (found,) = compare("arcsin", [points()], candidate=candidate).findings
    assert (found.index, found.failed) == (divmod(place, SHAPE[1]), 1)


def test_a_bias_within_the_bound_of_each_element():
    candidate = tampered(torch.exp, lambda grad: (grad.float() * 1.025).bfloat16())
    assert compare("exp", [points(torch.bfloat16)]).ok
    assert causes(compare("exp", [points(torch.bfloat16)], candidate=candidate)) == {"scale"}


@pytest.mark.parametrize("place", PLACES)
def test_a_singular_point_in_one_block(place):
    report = compare("sqrt", [points().masked_fill(at(place), 0).t()], order=2)
    assert report.ok
    assert {check.size - check.checked for check in report.checks if check.order} == {1}


@pytest.mark.parametrize("place", PLACES)
def test_a_tie_in_one_block(place):
    a = points(torch.float64)
    b = torch.where(at(place), a, points(torch.float64, seed=1))

    def maximum(share):
        return kernel(
            torch.maximum,
            lambda grad, y, *xs: tuple(
                grad * torch.where(xs[0] == xs[1], share, (x == y).double()) for x in xs
            ),
        )

    assert compare("maximum", [a, b], candidate=maximum(0.5)).ok
    report = compare("maximum", [a, b], candidate=maximum(1.0))
    assert causes(report) == {"invalid-subgradient"}
    assert {found.index for found in report.findings} == {divmod(place, SHAPE[1])}
