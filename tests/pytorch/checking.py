"""Short ways to make an input and to run `gradcheck` without raising."""

import torch

import gradoracle
from tests.kernels import randn, scaled


def leaf(*shape, dtype=torch.float64, seed=0):
    return randn(*shape, seed=seed + sum(shape)).to(dtype).requires_grad_()


def check(function, *inputs, **options):
    return gradoracle.gradcheck(function, inputs, raise_exception=False, **options)


def assert_right(function, *inputs, factor=1.01, position=0, **options):
    """It passes, and is flagged once the gradient of one input is multiplied by `factor`."""
    sound = check(function, *inputs, **options)
    assert sound.ok, sound
    faulty = check(scaled(function, factor, position), *inputs, **options)
    assert faulty.findings, faulty
    return sound
