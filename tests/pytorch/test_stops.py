"""Without a reference, nothing stops a gradient. In a reference, a stop is meant."""

import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from jax.lax import stop_gradient

from tests.kernels import kernel, randn
from tests.pytorch.checking import check, leaf


def under_no_grad(x):
    with torch.no_grad():
        norm = x.norm()
    return x / norm


def written_through_data(x):
    y = x * 1
    y.data.mul_(2)
    return y


def through_numpy(x):
    values = x.detach() if x.itemsize > 2 else x.detach().float()
    return x / float(np.linalg.norm(values.numpy()))


STOPS = {
    "detach": lambda x: x / x.var(-1, keepdim=True).detach().sqrt(),
    "data": lambda x: x * x.data,
    "item": lambda x: x / x.norm().item(),
    "mean": lambda x: x - x.mean().item(),
    "math": lambda x: x / math.sqrt(x.square().sum().item()),
    "list": lambda x: x * x.new_tensor(x.tolist()),
    "numpy": through_numpy,
    "no_grad": under_no_grad,
    "write": written_through_data,
    "straight through": lambda x: x + (x.round() - x).detach(),
    "unknown operator": lambda x: x * torch.special.airy_ai(x.double()).detach().to(x.dtype),
}
HARMLESS = {
    "shift": lambda x: (x - x.max().detach()).softmax(-1),
    "shift by item": lambda x: (x - x.max().item()).softmax(-1),
    "mask": lambda x: x * (x.detach() > 0),
    "count": lambda x: x / (x > 0).sum().item(),
    "outputs without grad": lambda x: (x.sin(), x.detach().cos()),
    "statistics": lambda x: torch.native_layer_norm(x, x.shape[-1:], None, None, 1e-5),
    "item in a custom forward": kernel(
        lambda x: x / x.norm().item(), lambda g, y, x: (g - y * (g * y).sum()) / x.norm()
    ),
}
DTYPES = [torch.float64, torch.float32, torch.bfloat16]


@pytest.mark.parametrize("name", STOPS)
def test_a_stop_is_wrong_unless_it_is_declared(name):
    function = STOPS[name]
    assert not torch.autograd.gradcheck(function, leaf(4, 6), raise_exception=False)
    for dtype in DTYPES:
        report = check(function, leaf(4, 6, dtype=dtype))
        assert report.verdict == "wrong", report
        assert f"stopped at {__file__}:" in report.notes[-1] and "reference=" in report.notes[-1]
        assert check(function, leaf(4, 6, dtype=dtype), reference=function).ok


@pytest.mark.parametrize("name", HARMLESS)
def test_a_stop_that_changes_nothing_passes(name):
    assert torch.autograd.gradcheck(HARMLESS[name], leaf(4, 6))
    for dtype in DTYPES:
        report = check(HARMLESS[name], leaf(4, 6, dtype=dtype))
        assert report.ok and not report.notes, report


def test_the_line_is_that_of_the_stop_and_not_of_its_use():
    def function(x):
        x.detach().abs().max()  # The outputs do not need this one.
        norm = x.norm().detach()
        return x / norm

    line = function.__code__.co_firstlineno + 2
    assert f"stopped at {__file__}:{line}," in check(function, leaf(4)).notes[-1]


@pytest.mark.parametrize("rows", [64, pytest.param(2**14, marks=pytest.mark.exhaustive)])
@pytest.mark.parametrize("name", ["item", "no_grad"])
def test_a_stopped_norm_shows_however_many_elements_share_it(name, rows):
    assert check(STOPS[name], leaf(rows, 64, dtype=torch.bfloat16)).verdict == "wrong"


def test_a_function_without_any_gradient():
    assert check(lambda x: x.detach().sin(), leaf(4)).verdict == "wrong"
    assert check(lambda x: x.detach().sign(), leaf(4)).ok


def test_other_orders_modes_and_complex_numbers():
    def flat(x):
        return (x[0] - x[0].item()) ** 2 + x.sin()

    assert check(flat, leaf(3)).ok
    assert {finding.order for finding in check(flat, leaf(3), order=2).findings} == {2}
    assert check(STOPS["item"], leaf(3), mode="forward").verdict == "wrong"
    assert check(HARMLESS["shift by item"], leaf(3), order=2, mode="both").ok
    z = torch.view_as_complex(leaf(4, 2).detach()).requires_grad_()
    assert check(lambda z: z * z.sum().item(), z).verdict == "wrong"


def test_a_verdict_does_not_depend_on_an_earlier_check():
    def function(x, fault):
        return x * torch.tensor([x[0], x[1]] if fault else [1.5, 1.5], dtype=x.dtype)

    x = torch.full((2,), 1.5, dtype=torch.float64, requires_grad=True)
    assert [check(function, x, fault).ok for fault in (True, False, True)] == [False, True, False]


def normalised(x):
    return x / stop_gradient(jnp.linalg.norm(x))


@pytest.mark.parametrize(
    "function",
    [
        normalised,
        jax.jit(jax.checkpoint(normalised)),
        lambda x: jax.lax.scan(lambda c, row: (c * stop_gradient(row) + row, c), 1.0, x[:4])[0],
    ],
)
def test_stop_gradient(function):
    x = jnp.asarray(randn(24).numpy())
    report = check(function, x)
    assert report.verdict == "wrong" and f"stopped at {__file__}:" in report.notes[-1]
    assert check(function, x, reference=function).ok


def test_jaxs_own_stops_are_no_fault():
    def function(x):
        return jax.nn.softmax(x - stop_gradient(x.max())) + jax.nn.logsumexp(x)

    assert check(function, jnp.linspace(-1, 2, 6)).ok


def test_declaring_a_stop_excuses_no_custom_rule():
    sine = jax.custom_vjp(lambda x: jnp.sin(x))
    sine.defvjp(lambda x: (jnp.sin(x), x), lambda x, g: (1.01 * g * jnp.cos(x),))
    assert check(sine, jnp.ones(3), reference=sine).verdict == "wrong"
    sine = kernel(torch.sin, lambda g, _, x: 1.01 * g * x.cos())
    assert check(sine, leaf(3), reference=sine).verdict == "wrong"


def test_a_draw_around_a_mean_moves_with_it():
    def sampled(mean):
        torch.manual_seed(0)
        return torch.normal(mean, 0.5).square() + mean

    assert not torch.autograd.gradcheck(sampled, leaf(4), raise_exception=False)
    assert check(sampled, leaf(4)).findings
    assert check(sampled, leaf(4), reference=sampled).ok
