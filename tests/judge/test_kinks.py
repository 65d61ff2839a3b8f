"""Sets of valid answers, inside compositions and with many ties."""

import jax
import jax.numpy as jnp
import pytest
import torch
import torch.nn.functional as F

from gradoracle import compare
from tests.kernels import DTYPES, causes, kernel, tampered


def randn(seed, dtype, *shapes):
    generator = torch.Generator().manual_seed(seed)
    return [torch.randn(shape, generator=generator).to(dtype) for shape in shapes]


def network(relu):
    return lambda x, w1, w2, w3: relu(relu(x @ w1 / 4) @ w2 / 4) @ w3


@pytest.mark.parametrize("seed", range(4))
def test_a_relu_network_in_bfloat16(seed):
    inputs = randn(seed, torch.bfloat16, (16, 24), (24, 32), (32, 32), (32, 4))
    report = compare(network(jax.nn.relu), inputs, candidate=network(torch.relu), seed=seed)
    assert report.ok, report
    leaky = kernel(torch.relu, lambda grad, y, x: grad * torch.where(x > 0, 1, 0.2).to(x.dtype))
    assert compare(network(jax.nn.relu), inputs, candidate=network(leaky)).verdict == "wrong"


def row_max_with(share):
    def backward(grad, y, x):
        return grad[:, None] * share((x == y[:, None]).to(x.dtype))

    return kernel(lambda x: x.amax(1), backward)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize("shape", [(1, 3), (2, 700), (300, 4), (100, 60)])
def test_many_ties(shape, dtype):
    x = randn(0, dtype, shape)[0].sign()
    x[:, :2] = 1

    def check(candidate):
        return compare(lambda x: x.max(1), [x], candidate=candidate)

    def lottery(tied):
        draws = tied * (1 + torch.rand(shape, generator=torch.Generator().manual_seed(1)))
        return F.one_hot(draws.argmax(1), shape[1]).to(dtype)

    for sound in (lambda x: x.amax(1), lambda x: x.max(1).values, row_max_with(lottery)):
        assert check(sound), check(sound)
    for share in (lambda tied: tied, lambda tied: tied * (tied.sum(1, keepdim=True) == 1)):
        assert causes(check(row_max_with(share))) == {"invalid-subgradient"}


def test_a_tie_between_computed_values():
    x = torch.tensor([-2.0, 2.0, 1.0])
    both = kernel(lambda x: x.abs().amax(), lambda g, y, x: g * x.sign() * (x.abs() == y))
    assert compare(lambda x: abs(x).max(), [x], candidate=lambda x: x.abs().amax())
    assert causes(compare(lambda x: abs(x).max(), [x], candidate=both)) == {"invalid-subgradient"}


@pytest.mark.parametrize("size", [1, 40_000])
def test_a_tie_between_two_inputs(size):
    a, b = torch.arange(size).float(), torch.full((size,), size - 1.0)

    def splitting(first, second):
        return kernel(
            torch.maximum,
            lambda g, y, a, b: (
                g * ((a > b) + first * (a == b)),
                g * ((a < b) + second * (a == b)),
            ),
        )

    for shares in ((1, 0), (0, 1), (0.5, 0.5)):
        assert compare("maximum", [a, b], candidate=splitting(*shares))
    for shares in ((1, 1), (0, 0)):
        report = compare("maximum", [a, b], candidate=splitting(*shares))
        assert causes(report) == {"invalid-subgradient"}
        assert report.findings[0].index == (size - 1,)


@pytest.mark.slow
@pytest.mark.parametrize("size", [3, 12, 200])
@pytest.mark.parametrize(
    ("op", "function"),
    [
        (jnp.sort, lambda x: x.sort().values),
        (jnp.sort, lambda x: x.flip(0).sort(stable=True).values),
        (lambda x: jax.lax.top_k(x, 2)[0], lambda x: x.topk(2).values),
        (lambda x: jnp.sort(x)[(len(x) - 1) // 2], lambda x: x.median(0).values),
        (lambda x: x[x.argmax()], lambda x: x.amax()),
        (jax.lax.cummax, lambda x: x.cummax(0).values),
    ],
)
def test_ties_in_orderings(op, function, size):
    x = (torch.arange(size) % 3 != 1).float()
    report = compare(op, [x], candidate=function, order=2)
    assert not report.findings, report
    assert not compare(op, [x], candidate=tampered(function, lambda grad: 2 * grad))


@pytest.mark.parametrize("dtype", DTYPES)
def test_overlapping_pools_with_ties(dtype):
    def pool(x):
        return jax.lax.reduce_window(x, -jnp.inf, jax.lax.max, (1, 3, 3), (1, 2, 2), "VALID")

    x = randn(0, dtype, (2, 11, 11))[0].round()
    assert compare(pool, [x], candidate=lambda x: F.max_pool2d(x, 3, 2))
    everyone = kernel(torch.amax, lambda g, y, x: g * (x == y))

    def faulty(x):
        windows = x.unfold(1, 3, 2).unfold(2, 3, 2).reshape(-1, 9)
        return torch.stack([everyone(window) for window in windows]).reshape(2, 5, 5)

    assert compare(pool, [x], candidate=faulty).verdict == "wrong"


def test_higher_orders_are_not_judged_on_a_kink():
    step = kernel(lambda x: (x > 0).to(x.dtype), lambda grad, y, x: 1e3 * grad * (x == 0))
    spiked = kernel(torch.relu, lambda grad, y, x: grad * step(x))
    report = compare("relu", [torch.tensor([-1.0, 0.0, 1.0])], candidate=spiked, order=2)
    assert report.ok and report.unchecked and not report.notes


def test_higher_orders_are_not_judged_on_a_kink_under_broadcasting():
    inputs = [torch.tensor([[0.0], [0.5], [-2.0]]), torch.tensor([1.0, -1.0])]
    assert compare("copysign", inputs, order=2)  # PyTorch's second derivative is NaN at 0.


def test_a_branch_in_the_definition_does_not_blame_the_true_derivative():
    def sinc(x):
        return jnp.where(x == 0, 1.0, jnp.sin(x) / x)

    def series(x):
        return sum(
            (-x * x) ** k / torch.tensor(2.0 * k + 2).double().lgamma().exp() for k in range(9)
        )

    x = torch.tensor([0.0, 0.3, -0.5], dtype=torch.float64)
    assert compare(sinc, [x], candidate=series, order=2)
    assert compare(sinc, [x], candidate=tampered(series, torch.neg)).verdict == "wrong"


def test_a_smooth_switch_is_checked_like_any_point():
    def huber(x):
        return jnp.where(abs(x) < 1, x * x / 2, abs(x) - 0.5)

    def own(x):
        return F.huber_loss(x, torch.zeros_like(x), reduction="none")

    assert compare(huber, [torch.ones(1)], candidate=own)
    assert not compare(huber, [torch.ones(1)], candidate=tampered(own, lambda grad: grad / 2))


def test_a_mask_of_zeros_is_no_kink():
    x, mask = torch.tensor([1.0, 2.0]), torch.tensor([0.0, 1.0])
    ignores_mask = kernel(lambda x, m: x * m, lambda grad, y, x, m: (grad, None))
    report = compare(
        lambda x, m: jnp.where(m > 0, x, 0.0), [x, mask], candidate=ignores_mask, wrt=[0]
    )
    assert report.verdict == "wrong"
