"""A masked loss sends cotangents that are 0 in places."""

import pytest
import torch

from tests.kernels import kernel
from tests.pytorch.checking import check, leaf


def recurrence(x):
    states = [x[0]]
    for row in x[1:]:
        states.append(0.875 * states[-1] + row)
    return torch.stack(states)


def backward(skips):
    def run(grad, *_):
        result, carry = torch.zeros_like(grad), 0
        for t in reversed(range(len(grad))):
            if grad[t].any() or not skips:
                result[t] = carry = 0.875 * carry + grad[t]
        return result

    return run


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16])
@pytest.mark.parametrize("steps", [2, 3, 12])
def test_a_recurrence_must_carry_through_a_step_without_a_cotangent(steps, dtype):
    x = leaf(steps, 16, dtype=dtype)
    assert check(kernel(recurrence, backward(skips=False)), x).ok
    (finding,) = check(kernel(recurrence, backward(skips=True)), x).findings
    assert finding.cause == "masked-cotangent"


def test_a_row_of_zeros_must_not_be_divided_by_its_size():
    def normalized(grad, _, x):
        size = grad.abs().amax(-1, keepdim=True)
        return grad / size * x.cos() * size if grad.any() else grad

    (finding,) = check(kernel(torch.sin, normalized), leaf(4, 2)).findings
    assert finding.cause == "masked-cotangent"


def test_two_large_parts_of_a_gradient_may_cancel():
    x = torch.tensor([256.0, 1.0, -256.0, 1.0]).bfloat16()
    cotangent = torch.tensor([1.0, 1.0, 1.0, -255 / 256]).bfloat16()
    for row in x, x.roll(1):
        scale = torch.ones((), dtype=torch.bfloat16, requires_grad=True)
        product = kernel(torch.mul, lambda g, _, s, x: ((g.float() * x).sum().to(s), None))
        report = check(product, scale, row, cotangents=[cotangent], precision="float32")
        assert not report.findings, report
