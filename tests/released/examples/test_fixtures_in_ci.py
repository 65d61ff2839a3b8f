"""A project's own kernels against stored fixtures. ci.sh writes those, and runs this."""

from pathlib import Path

import numpy as np

from gradoracle.testing import sweep_fixtures


def softmax(x, axis=-1):
    exp = np.exp(x - x.max(axis, keepdims=True))
    return exp / exp.sum(axis, keepdims=True)


def softmax_backward(grad, x, axis=-1):
    y = softmax(x, axis)
    return y * (grad - (grad * y).sum(axis, keepdims=True))


def tanh_backward(grad, x):
    return grad * (1 - np.tanh(x) ** 2)


KERNELS = {"softmax": (softmax, softmax_backward), "tanh": (np.tanh, tanh_backward)}


@sweep_fixtures(Path(__file__).parent / "golden")
def test_kernel(case):
    case.check(KERNELS[case.op], framework="numpy")
