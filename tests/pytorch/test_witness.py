"""Functions whose slope the chain rule misses: guards, bisections and unfinished iterations."""

import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from scipy.special import gamma

import gradoracle
from gradoracle._torch import table
from tests.kernels import kernel
from tests.pytorch.checking import assert_right, check, leaf

GUARDS = {
    "equal": lambda x: x == 0,
    "tiny": lambda x: x.abs() < 1e-8,
    "not above": lambda x: ~(x.abs() > 0),
}


def with_zero(dtype=torch.float64):
    return torch.tensor([0.0, 0.5, -1.2], dtype=dtype, requires_grad=True)


def positive(*shape, dtype=torch.float64):
    return (leaf(*shape).detach().abs() + 0.5).to(dtype).requires_grad_()


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32])
@pytest.mark.parametrize("name", GUARDS)
def test_a_guard_at_one_value_is_no_kink(name, dtype):
    def guarded(x):
        """(eˣ − 1) / x, whose slope at 0 is 1/2."""
        return torch.where(GUARDS[name](x), 1.0, x.expm1() / torch.where(GUARDS[name](x), 1.0, x))

    def backward(g, _, x):
        x = x.double()
        return g * torch.where(x == 0, 0.5, (x * x.exp() - x.expm1()) / x**2).to(g.dtype)

    (finding,) = check(guarded, with_zero(dtype)).findings
    assert finding.index == (0,) and finding.got == 0
    assert_right(kernel(guarded, backward), with_zero(dtype))


def test_a_guard_in_a_jax_definition():
    def definition(w):
        return jnp.where(w == 0, 0.0, 0.5 * w + w**2).sum() + w[0]

    def verdict(last):
        def candidate(w):
            return 1.5 * w[0] + w[0] ** 2 + 0.5 * last(w[1])

        return gradoracle.compare(definition, [np.array([2.0, 0.0])], candidate=candidate).verdict

    assert [verdict(jnp.asarray), verdict(jax.lax.stop_gradient)] == ["pass", "wrong"]


@pytest.mark.parametrize(
    ("function", "order"),
    [
        (lambda x: x.relu() - (-x).relu(), 1),
        (lambda x: torch.where(x == 0, 1.0, x.sin() / x), 1),
        (lambda x: torch.where(x == 0, 1.0, x.sin() / torch.where(x == 0, 1.0, x)), 2),
    ],
)
def test_autograd_is_wrong_at_a_point_where_the_function_is_smooth(function, order):
    theirs = torch.autograd.gradcheck if order == 1 else torch.autograd.gradgradcheck
    assert not theirs(function, with_zero(), raise_exception=False)
    assert check(function, with_zero(), order=order).verdict == "wrong"


@pytest.mark.parametrize(
    "function",
    [
        lambda x: (x - 1).relu(),
        lambda x: x.median(0).values,
        lambda x: (x[0].minimum(x[1]) - 1).clamp(min=0) + x[2],
    ],
)
def test_a_real_kink_keeps_every_subgradient(function):
    assert check(function, torch.ones(3, dtype=torch.float64, requires_grad=True)).ok


def test_differences_excuse_nothing_that_is_meant_otherwise():
    tokens = torch.tensor([0, 1])
    padded = {"reference": lambda w: F.embedding(tokens, w, padding_idx=0)}
    assert check(lambda w: F.embedding(tokens, w), leaf(3, 2), **padded).verdict == "wrong"
    rounding = kernel(lambda x: (x * 127).round() / 127, lambda g, *_: g)
    assert check(rounding, leaf(8)).verdict == "wrong"


def cube_root(steps, *, in_python=False):
    def bisect(a):
        low, high = torch.zeros_like(a), a + 1
        for _ in range(steps):
            middle = (low + high) / 2
            if in_python:
                low, high = (middle, high) if middle**3 < a else (low, middle)
            else:
                is_low = middle**3 < a
                low, high = torch.where(is_low, middle, low), torch.where(is_low, high, middle)
        return (low + high) / 2

    return bisect


@pytest.mark.parametrize(
    ("steps", "size", "dtype"),
    [
        (22, 1, torch.float64),
        pytest.param(60, 1, torch.float64, marks=pytest.mark.slow),
        pytest.param(30, 1, torch.float32, marks=pytest.mark.slow),
        pytest.param(22, 4, torch.float64, marks=pytest.mark.slow),
        pytest.param(30, 200, torch.float32, marks=pytest.mark.exhaustive),
    ],
)
def test_a_bisection_has_the_slope_of_its_root(steps, size, dtype):
    bisect, a = cube_root(steps, in_python=size == 1), positive(size, dtype=dtype)
    assert_right(kernel(bisect, lambda g, y, _: g / (3 * y * y)), a)
    assert check(bisect, a).verdict == "wrong"


@pytest.mark.slow
def test_sparsemax_by_bisection():
    def forward(x):
        low, step = x.amax(-1, keepdim=True) - 1, 1.0
        for _ in range(50):
            step /= 2
            enough = (x - low - step).clamp(min=0).sum(-1, keepdim=True) >= 1
            low = torch.where(enough, low + step, low)
        p = (x - low).clamp(min=0)
        return p / p.sum(-1, keepdim=True)

    def backward(g, p, _):
        on = (p > 0).to(p.dtype)
        return on * (g - (on * g).sum(-1, keepdim=True) / on.sum(-1, keepdim=True))

    assert_right(kernel(forward, backward), leaf(4, 6))


@pytest.mark.slow
def test_what_a_bisection_leaves_of_a_constant_is_no_missing_gradient():
    def forward(x):  # Shares of at most 1 that sum to their count, so each is 1.
        low, step = x.amin(-1, keepdim=True) - 1, (x.amax(-1) - x.amin(-1))[:, None]
        for _ in range(48):
            step = step / 2
            shares = (x - (low + step)).clamp(0, 1)
            low = torch.where(shares.sum(-1, keepdim=True) >= 2, low + step, low)
        return shares

    x = torch.tensor([[0.3, 1.4]], dtype=torch.float64, requires_grad=True)
    assert not check(kernel(forward, lambda g, y, x: 0 * g), x).findings
    assert check(kernel(forward, lambda g, y, x: g / 1000), x).verdict == "wrong"


def test_a_bfloat16_gradient_is_not_taken_for_what_an_iteration_leaves():
    def forward(x):
        return fixed_count(x, 1e-3)

    negated = kernel(forward, lambda g, y, x: -g / (1 / (1 - y * y) - 0.6))
    assert check(negated, leaf(8, dtype=torch.bfloat16)).verdict == "wrong"


def until_small(x, tolerance, tanh=torch.tanh):
    y = 0 * x
    while abs(tanh(0.6 * y + x) - y).max() > tolerance:
        y = tanh(0.6 * y + x)
    return y


def fixed_count(x, tolerance):
    y = 0 * x
    for _ in range(int(math.log(tolerance, 0.6))):
        y = (0.6 * y + x).tanh()
    return y


def in_numpy(x, tolerance):
    return torch.from_numpy(until_small(x.numpy(force=True), tolerance, np.tanh))


def implicit(g, y, _):
    return g * (1 - y * y) / (1 - 0.6 * (1 - y * y))


@pytest.mark.parametrize("solve", [until_small, fixed_count, in_numpy])
def test_an_iteration_excuses_only_what_it_leaves_undone(solve):
    early = kernel(lambda x: solve(x, 1e-7), implicit)
    assert torch.autograd.gradcheck(early, leaf(5))
    power = assert_right(early, leaf(5)).power
    assert power < 1e-3
    assert_right(early, leaf(5), factor=1 + 2 * power)
    narrow = kernel(lambda x: solve(x, 1e-15), lambda *a: implicit(*a).float().double())
    assert check(narrow, leaf(5)).findings


def test_a_solver_that_diverges_nearby_does_not_hang():
    def forward(x):
        y = torch.ones_like(x)
        while (x * y).abs().max() > 1e-9:  # Beyond |x| = 1 it never ends.
            y = (x * y).clamp(-2, 2)
        return x.sin() + y * x.item()

    x = torch.tensor(0.9, dtype=torch.float64, requires_grad=True)
    noisy = kernel(lambda x: (forward(x) * 1e7).round() / 1e7, lambda g, _, x: g * x.cos())
    assert check(noisy, x).ok


def test_branches_in_a_loop_are_no_iteration():
    function = kernel(
        lambda x: torch.stack([v.sin() if v > 0 else v.cos() for v in x]),
        lambda g, _, x: (g * torch.where(x > 0, x.cos(), -x.sin())).float().double(),
    )
    assert check(function, leaf(12)).verdict == "imprecise"


def test_a_loop_that_ends_on_a_value_hides_no_cast():
    def halved(x):
        while x.abs().max() > 0.2:
            x = x / 2
        return x

    narrow = kernel(torch.sin, lambda g, _, x: (g * x.cos()).float().double())
    assert check(lambda x: narrow(halved(x)), leaf(12)).verdict == "imprecise"


def test_adaptive_steps_whose_sizes_are_python_numbers():
    def integrate(rates):
        t, y, h = 0.0, torch.ones_like(rates), 0.01
        while t < 1 - 1e-12:
            h = min(h, 1 - t)
            error = ((h * rates) ** 2 * y).abs().max().item()
            t, y, h = t + h, y * (1 - h * rates + (h * rates) ** 2 / 2), h * (1e-3 / error) ** 0.5
        return y

    assert_right(integrate, positive(3))


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_a_while_loop_in_jax(dtype):
    def verdict(factor):
        @jax.custom_vjp
        def solve(x):
            def step(y):
                return jnp.tanh(0.6 * y + x)

            return jax.lax.while_loop(lambda y: jnp.abs(step(y) - y).max() > 1e-6, step, 0 * x)

        solve.defvjp(lambda x: (solve(x),) * 2, lambda y, g: (factor * implicit(g, y, None),))
        return check(solve, np.array([0.1, -0.4, 1.0], dtype)).verdict

    assert [verdict(1), verdict(1.1)] == ["pass", "wrong"]
    assert verdict(1.01) in ("wrong", "imprecise")


def test_a_faulty_replay_never_blames_the_kernel(monkeypatch):
    faulty = table.Lowering(lambda x: jnp.sinh(x) * 1.5)
    monkeypatch.setitem(table.lowerings(), "sinh", [faulty])
    for dtype in (torch.float64, torch.float32):
        assert_right(torch.sinh, leaf(5, dtype=dtype))


def test_a_real_kink_excuses_no_other_element():
    def elu(x):
        """Its slope at 0 is 1, where autograd gives 2."""
        return x.clamp(min=0) + x.clamp(max=0).expm1()

    (finding,) = check(lambda x: elu(x) + (x - 0.5).abs(), with_zero()).findings
    assert finding.index == (0,) and finding.expected == pytest.approx(0, abs=1e-6)  # It is 1 − 1.


@pytest.mark.parametrize("is_sound", [True, False])
def test_a_huge_element_hides_no_small_one(is_sound):
    def backward(g, y, x):
        return g * y * (x.digamma() if is_sound else x.digamma().abs())

    opaque = kernel(lambda x: torch.from_numpy(gamma(x.detach().numpy())), backward)
    report = check(opaque, torch.tensor([0.5, 1, 5, 20], dtype=torch.float64, requires_grad=True))
    assert report.verdict == ("pass" if is_sound else "wrong")


def test_a_solver_of_few_elements_gets_no_more_room_than_in_pytorch():
    def solve(x):
        y = torch.zeros_like(x)
        while ((0.6 * y + x).tanh() - y).abs().max() > 1e-5:
            y = (0.6 * y + x).tanh()
        return y.clone()

    implicit = kernel(solve, lambda g, y, _: g * (1 - y * y) / (1 - 0.6 * (1 - y * y)))
    x = torch.tensor([0.01, 0.3, -0.5, 1.5], dtype=torch.float64, requires_grad=True)
    assert_right(implicit, x, factor=1.002)
