"""The five kinds of flaky gradient test that the project exists to end, each for 100 seeds."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from gradoracle import compare, reference
from tests.kernels import DTYPES, causes, kernel
from tests.marks import one_in


@pytest.fixture(params=one_in(4, range(0, 100, 25)))
def seeds(request):
    return range(request.param, request.param + 25)


def arcsin_with(recover_slope):
    first = kernel(
        lambda grad, x: grad * torch.rsqrt(1 - x * x),
        lambda outer, dx, grad, x: (
            outer * recover_slope(dx, grad, x),
            outer * grad * x * recover_slope(dx, grad, x) ** 3,
        ),
    )
    return kernel(torch.asin, lambda grad, y, x: first(grad, x))


def test_reference_is_zero_under_a_zero_head_gradient():
    found = reference("arcsin", [[0.5, 0.5]], order=2, cotangents=[[1.0, 0.0]])
    np.testing.assert_allclose(found.grad(2), [0.769800358919501, 0], rtol=1e-14)


@pytest.mark.parametrize("cotangents", [None, [[1.0, 0.0]]])
def test_dividing_by_the_head_gradient_is_caught(cotangents, seeds):
    x = torch.full((2 if cotangents else 1,), 0.5, dtype=torch.float64)
    sound = arcsin_with(lambda dx, grad, x: torch.rsqrt(1 - x * x))
    faulty = arcsin_with(lambda dx, grad, x: dx / grad)
    for seed in seeds:
        options = {"order": 2, "cotangents": cotangents, "seed": seed}
        report = compare("arcsin", [x], candidate=sound, **options)
        assert report.ok and report.unchecked == 0, report
        report = compare("arcsin", [x], candidate=faulty, **options)
        assert report.verdict == "wrong" and causes(report) == {"nan-at-zero-cotangent"}, report


BESIDE_A_JUMP = [torch.tensor([0.8396868]), torch.tensor([0.0020733008])]


def mod_with(quotient, forward=torch.remainder):
    return kernel(forward, lambda grad, y, a, b: (grad, -quotient * grad))


def test_mod_may_take_either_side_of_a_jump(seeds):
    near_zero = mod_with(405, lambda a, b: a - 405 * b)
    for seed in seeds:
        for candidate in (mod_with(404), mod_with(405), near_zero, torch.remainder, torch.fmod):
            assert compare("mod", BESIDE_A_JUMP, candidate=candidate, seed=seed)
        for quotient in (403, 404.5, 406):
            report = compare("mod", BESIDE_A_JUMP, candidate=mod_with(quotient), seed=seed)
            assert report.verdict == "wrong", report


def test_mod_has_no_value_between_the_sides_of_a_jump():
    report = compare("mod", BESIDE_A_JUMP, candidate=mod_with(404, lambda a, b: b / 2))
    assert causes(report) == {"forward"}


def test_mod_off_by_one_is_wrong_away_from_a_jump(seeds):
    inputs = [torch.tensor([0.8386]), BESIDE_A_JUMP[1]]  # The quotient is 404.48.
    for seed in seeds:
        assert compare("mod", inputs, candidate=mod_with(404), seed=seed)
        for quotient in (403, 405):
            assert (
                compare("mod", inputs, candidate=mod_with(quotient), seed=seed).verdict == "wrong"
            )


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.slow
def test_activations_beside_a_kink(dtype, seeds):
    x = torch.tensor([-1e-7, 0, 1e-7], dtype=dtype)
    leaks = kernel(torch.relu, lambda grad, y, x: grad * (x > -1e-3))
    from_output = kernel(F.softplus, lambda grad, y, x: -grad * torch.expm1(-y))
    from_input = kernel(F.softplus, lambda grad, y, x: -grad * torch.expm1(-x))
    for seed in seeds:
        assert compare("relu", [x], seed=seed)
        assert compare("relu", [x], candidate=leaks, seed=seed).verdict == "wrong"
        assert compare("softplus", [x], seed=seed)
        assert compare("softplus", [x], candidate=from_output, seed=seed)
        assert compare("softplus", [x], candidate=from_input, seed=seed).verdict == "wrong"


def test_half_precision(seeds):
    x = torch.tensor([sign * k / 10 for k in range(1, 10) for sign in (-1, 1)]).half()
    slope, params = torch.tensor([0.25]).half(), {"negative_slope": 0.25}
    leaky = kernel(lambda x: F.leaky_relu(x, 0.25), lambda g, y, x: torch.where(x > 0, g, 0.26 * g))
    prelu = kernel(
        F.prelu,
        lambda g, y, x, w: (torch.where(x > 0, g, 0.26 * g), (g * x.clamp(max=0)).sum()[None]),
    )
    for seed in seeds:
        assert compare("leaky_relu", [x], params=params, seed=seed)
        assert compare("prelu", [x, slope], seed=seed)
        report = compare(
            "leaky_relu", [x], params=params, candidate=lambda x, **_: leaky(x), seed=seed
        )
        assert report.verdict == "wrong"
        report = compare("prelu", [x, slope], candidate=prelu, seed=seed)
        assert report.verdict == "wrong" and [f.wrt for f in report.findings] == [0]


def test_division_over_twelve_orders_of_magnitude(seeds):
    guarded = kernel(torch.div, lambda g, y, a, b: (g / b, -g * a / (b * b + 1e-12)))
    for seed in seeds:
        random = np.random.default_rng(seed)
        numbers = random.choice([-1, 1], (2, 64)) * 10 ** random.uniform(-6, 6, (2, 64))
        numbers[1, 0] = 1e-6
        inputs = list(torch.tensor(numbers, dtype=torch.float32))
        report = compare("divide", inputs, seed=seed)
        assert report.ok and report.unchecked == 0, report
        assert compare("divide", inputs, candidate=guarded, seed=seed).verdict == "wrong"
