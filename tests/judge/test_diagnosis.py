"""Each cause, what a finding says, and that its reproducer runs."""

import json
import math

import jax.numpy as jnp
import pytest
import torch

from gradoracle import GradientError, assert_gradients, compare
from tests.kernels import DTYPES, causes, kernel, tampered

X = torch.linspace(-1.4, 1.5, 160).reshape(20, 8)


def last_rows_dropped(grad):
    return torch.cat([grad[:-3], torch.zeros_like(grad[-3:])])


FAULTS = {
    "forward": lambda x: torch.sin(x) + 0.1,
    "sign": tampered(torch.sin, torch.neg),
    "scale": tampered(torch.sin, lambda grad: 1.7 * grad),
    "missing": lambda x: torch.sin(x).detach(),
    "shape": lambda x: torch.sin(x).reshape(-1),
    "non-finite": tampered(torch.sin, lambda grad: grad / (X < 1)),
    "precision": tampered(torch.sin, lambda grad: grad.bfloat16().float()),
    "region": tampered(torch.sin, last_rows_dropped),
    "formula": kernel(torch.sin, lambda grad, y, x: grad * (1 - x * x / 2)),
}


@pytest.mark.parametrize("cause", FAULTS)
def test_each_cause_is_recognised(cause):
    report = compare("sin", [X], candidate=FAULTS[cause])
    assert not report and causes(report) == {cause}, report


def test_a_finding_names_the_worst_element():
    def one_bad_element(grad):
        return grad.index_put((torch.tensor(4), torch.tensor(5)), torch.tensor(9.0))

    candidate = tampered(torch.mul, one_bad_element, position=1)
    report = compare("multiply", [X, X + 3], candidate=candidate, cotangents=[torch.ones(20, 8)])
    (found,) = report.findings
    assert (found.order, found.mode, found.kind, found.wrt) == (1, "reverse", "input", 1)
    assert (found.index, found.got, found.expected) == ((4, 5), 9.0, X[4, 5].item())
    assert (found.failed, found.size) == (1, 160) and 0 < found.allowed < 1e-6
    assert json.loads(json.dumps(report.to_dict(), allow_nan=False))["findings"][0]["index"] == [
        4,
        5,
    ]


def test_the_factor_and_the_region_are_given():
    assert compare("sin", [X], candidate=FAULTS["scale"]).findings[0].factor == pytest.approx(1.7)
    assert "all in [17:20, :]" in str(compare("sin", [X], candidate=FAULTS["region"]))


def test_one_element_is_too_little_evidence_for_an_arbitrary_factor():
    assert causes(compare("sin", [X[0, :1]], candidate=FAULTS["scale"])) == {"unknown"}


def test_a_bias_within_each_bound_fails_in_the_aggregate():
    x = torch.linspace(-3, 3, 2000).bfloat16()
    report = compare(
        "exp", [x], candidate=tampered(torch.exp, lambda g: (g.float() * 1.02).bfloat16())
    )
    assert causes(report) == {"scale"} and "each by little" in str(report)


def test_a_bias_that_a_sample_would_skip_is_seen():
    x = torch.linspace(-3, 3, 200_000).float()
    one_bad = tampered(torch.exp, lambda g: g * (1 + 1e-5 * (torch.arange(len(g)) == 123_457)))
    assert compare("exp", [x], candidate=one_bad).findings[0].index == (123_457,)


def test_a_wrong_cotangent_gradient_is_found():
    inner = kernel(lambda g, x: g * x.cos(), lambda v, dx, g, x: (v * x.sin(), -v * g * x.sin()))
    report = compare("sin", [X], candidate=kernel(torch.sin, lambda g, y, x: inner(g, x)), order=2)
    assert [(f.order, f.kind) for f in report.findings] == [(2, "cotangent")]


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("cause", ["sign", "non-finite", "region"])
def test_the_reproducer_fails_again(cause, dtype, capsys):
    def my_kernel(x):
        faults = {"non-finite": kernel(torch.sin, lambda g, y, x: g * x.cos() / (x < 1))}
        return (FAULTS | faults)[cause](x)

    x = X[::2, :4].to(dtype)
    report = compare("sin", [x], candidate=my_kernel)
    exec(report.reproducer, {"my_kernel": my_kernel})
    name = str(dtype).removeprefix("torch.")
    assert capsys.readouterr().out.startswith(
        f"wrong: sin({name}{[10, 4] if cause == 'region' else [1]})"
    )


def test_precision_tightens_and_loosens():
    x = torch.linspace(-3, 3, 500)

    def definition(x):
        return jnp.exp(-x * x)

    def native(x):
        return torch.exp(-x * x)

    def fused(x):
        return native(x.float()).to(x.dtype)

    assert compare(definition, [x.bfloat16()], candidate=native)
    assert not compare(definition, [x.bfloat16()], candidate=native, precision="float32")
    assert compare(definition, [x.bfloat16()], candidate=fused, precision="float32")
    assert compare(definition, [x.double()], candidate=fused).verdict == "imprecise"
    assert compare(definition, [x.double()], candidate=fused, precision="fp32")


def test_tf32_is_imprecise_unless_claimed():
    def tf32(x):
        return x + ((x.detach().view(torch.int32) & ~0x1FFF).view(torch.float32) - x).detach()

    def product(a, b):
        return tf32(a) @ tf32(b)

    inputs = [X, X.T.contiguous().cos()]
    assert compare("matmul", inputs, candidate=product).verdict == "imprecise"
    assert compare("matmul", inputs, candidate=product, precision="tf32")


def test_a_zero_cotangent_at_a_singular_point_is_a_note_unless_strict():
    options = {"inputs": [torch.tensor([0.5, 1.0])], "cotangents": [[1, 0]]}
    report = compare("arcsin", **options)
    assert report.ok and "strict=True" in str(report)
    assert causes(compare("arcsin", **options, strict=True)) == {"nan-at-zero-cotangent"}
    guarded = kernel(torch.asin, lambda g, y, x: torch.where(g == 0, 0, g * torch.rsqrt(1 - x * x)))
    assert compare("arcsin", **options, candidate=guarded, strict=True)


def test_zero_cotangents_from_the_caller_hide_no_fault():
    assert not compare("sin", [X], candidate=FAULTS["scale"], cotangents=[torch.zeros(20, 8)])


@pytest.mark.parametrize("factor", [0, -1, 2])
def test_cotangents_of_ones_hide_no_fault_though_the_gradient_vanishes(factor):
    options = {"inputs": [X], "cotangents": [torch.ones(20, 8)]}
    assert compare("softmax", **options).power < 1e-4
    faulty = tampered(lambda x: x.softmax(-1), lambda grad: factor * grad)
    assert compare("softmax", **options, candidate=faulty).verdict == "wrong"


def test_ones_are_also_tried_broadcast():
    def backward(grad, y, x):
        return (grad.as_strided(x.shape, x.stride()) if 0 in grad.stride() else grad) * x.cos()

    report = compare("sin", [X], candidate=kernel(torch.sin, backward), cotangents=[1.0])
    assert causes(report) == {"layout"}


def test_a_zero_cotangent_makes_no_case_conclusive():
    x = torch.full((4,), 0.99609375).bfloat16()
    assert compare("arcsin", [x], cotangents=[0.0]).verdict == "inconclusive"


def test_a_gradient_with_no_correct_digit_never_passes():
    x = torch.linspace(2.2, 3, 16).bfloat16()
    assert not compare("tanh", [x]).findings
    assert not compare("tanh", [x], candidate=lambda x: x.tanh().detach())


def test_forward_mode_does_not_claim_to_have_checked_a_tie():
    x = torch.tensor([1.0, 2.0])
    assert not compare("maximum", [x, x], candidate=lambda a, b: a.detach(), mode="forward")


def test_a_scalar_weight_is_held_to_a_claimed_precision():
    def scale(weight, x):
        return weight * x.float()

    options = {"inputs": [torch.tensor(1.3), X.bfloat16() + 2], "precision": "float32"}
    assert compare("multiply", **options, candidate=scale)
    assert not compare("multiply", **options, candidate=tampered(scale, lambda grad: 1.01 * grad))


def test_a_candidate_that_is_falsy_or_returns_no_array():
    assert causes(compare("sin", [X], candidate=torch.nn.Sequential())) >= {"forward"}
    with pytest.raises(TypeError, match="returned None"):
        compare("sin", [X], candidate=lambda x: None)


def test_a_nan_from_the_unselected_branch_of_where_is_a_fault():
    report = compare(
        lambda x: jnp.where(x > 5, 3 * x, jnp.exp(x)),
        [torch.tensor([900.0], dtype=torch.float64)],
        candidate=lambda x: torch.where(x > 5, 3 * x, x.exp()),
    )
    assert causes(report) == {"non-finite"} and report.findings[0].expected != 0


def test_a_singularity_is_counted_and_leaves_the_rest_checked():
    report = compare("sqrt", [torch.tensor([0.0, 0.0, 0.0, 0.0, 0.0, 4.0])])
    assert report.ok and report.unchecked == 5
    assert compare("sqrt", [torch.zeros(3)]).verdict == "inconclusive"


def test_a_kernel_may_refuse_strides():
    def backward(grad, y, x):
        if not grad.is_contiguous():
            raise RuntimeError("contiguous only")
        return grad * x.cos()

    report = compare("sin", [X], candidate=kernel(torch.sin, backward))
    assert report.ok and "contiguous only" in str(report)


def test_a_once_differentiable_backward_is_unsupported_at_order_two():
    class Once(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return x.sin()

        @staticmethod
        @torch.autograd.function.once_differentiable
        def backward(ctx, grad):
            return grad * ctx.saved_tensors[0].cos()

    report = compare("sin", [X], candidate=Once.apply, order=2)
    assert report.verdict == "unsupported"
    assert [c.verdict for c in report.checks if c.order < 2] == ["pass", "pass"]


def test_a_fault_of_the_stated_power_is_caught():
    report = assert_gradients("sin", [X.bfloat16()])
    assert 2**-8 < report.power < 0.05 and "would have been seen" in str(report)
    faulty = tampered(torch.sin, lambda grad: (grad.float() * (1 + report.power)).bfloat16())
    with pytest.raises(GradientError, match="scale") as raised:
        assert_gradients("sin", [X.bfloat16()], candidate=faulty)
    assert isinstance(raised.value, AssertionError)
    assert math.isclose(raised.value.report.findings[0].factor, 1 + report.power, rel_tol=2e-3)
