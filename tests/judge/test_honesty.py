"""A pass claims only what was checked, and its stated power is true."""

import jax
import jax.numpy as jnp
import pytest
import torch
import torch.nn.functional as F

from benchmarks import fused, kernels
from gradoracle import compare, define, from_torch
from gradoracle._catalogue import catalogue
from gradoracle._core.formats import parse_dtype
from gradoracle._core.samples import draw
from gradoracle.adapters import canonical_forms
from gradoracle.adapters.torch import Torch
from tests.kernels import kernel, randn, scaled
from tests.marks import one_in


@pytest.mark.parametrize(("factor", "passes"), [(1, True), (0, False), (-1, False), (2, False)])
def test_a_small_gradient_passes_only_if_it_is_there(factor, passes):
    def distillation(student, teacher):
        a, b = jax.nn.log_softmax(student), jax.nn.log_softmax(teacher)
        return (jnp.exp(b) * (b - a)).sum() / 16

    def sound(student, teacher):
        a, b = student.float().log_softmax(-1), teacher.float().log_softmax(-1)
        return F.kl_div(a, b, log_target=True, reduction="batchmean").to(student.dtype)

    teacher = 2 * randn(16, 1024)
    inputs = [(teacher + 0.03 * randn(16, 1024, seed=1)).bfloat16(), teacher.bfloat16()]
    assert compare(distillation, inputs, candidate=scaled(sound, factor), wrt=[0]).ok is passes


def test_rounded_levels_against_an_integer_limit_are_no_open_branch():
    def definition(x):
        q, fixed = jnp.round(4 * x), jax.lax.stop_gradient
        return fixed(jnp.clip(q, -8, 7) / 4) + jnp.where((q >= -8) & (q <= 7), x - fixed(x), 0)

    def sound(x):
        return torch.fake_quantize_per_tensor_affine(x, 0.25, 0, -8, 7)

    faulty = kernel(sound, lambda g, _, x: g * (((4 * x).round() > -8) & ((4 * x).round() < 7)))
    inputs = [torch.linspace(-2.49, 2.49, 200)]
    assert compare(definition, inputs, candidate=sound).ok
    assert compare(definition, inputs, candidate=faulty).verdict == "wrong"


def unseen_faults(op, inputs, sound, **options):
    """Plant 1.5 times the stated power in each gradient of a pass, and list those that pass too."""
    report = compare(op, inputs, candidate=sound, **options)
    gradients = [c for c in report.checks if c.order == 1 and c.power and c.power < 1]
    return [
        (report.op, check.wrt, check.power)
        for check in (gradients if report.ok else ())
        if not compare(
            op, inputs, candidate=scaled(sound, 1 + 1.5 * check.power, check.wrt), **options
        ).findings
    ], len(gradients) * report.ok


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:reduction")
@pytest.mark.parametrize("dtype", one_in(2, ["bfloat16", "float32"]))
def test_the_stated_power_is_true_over_the_catalogue(dtype):
    unseen, tried, table = [], 0, Torch.operators
    for name, op in catalogue().items():
        if name in table and name not in canonical_forms.WRAPPERS:
            _, inputs, params = next(draw(op, parse_dtype(dtype)))
            params = {**op._defaults, **params}
            found = unseen_faults(name, inputs, table[name], params=params, framework="torch")
            unseen, tried = unseen + found[0], tried + found[1]
    assert unseen == [] and tried > 250


def sound_kernels(corpus, *marks):
    one_each = {case.reference: case for case in corpus.CASES[::-1] if not case.faulty}
    return [pytest.param(case, id=case.name, marks=marks) for case in one_each.values()]


@pytest.mark.parametrize("case", sound_kernels(kernels) + sound_kernels(fused, pytest.mark.slow))
def test_the_stated_power_is_true_over_the_kernels(case):
    unseen, tried = unseen_faults(
        define(case.reference), case.inputs("bfloat16", 1), case.candidate
    )
    assert unseen == [] and tried


def test_a_loss_whose_gradient_underflows_does_not_pass_until_it_is_scaled():
    def loss(x):
        return (x.float().square().mean() / 1000).half()

    op, x = from_torch(loss), randn(512, 256).half()
    report = compare(op, [x], candidate=scaled(loss, 0.0, 0))
    assert report.verdict == "inconclusive" and "underflows in float16" in str(report)
    assert compare(op, [x], candidate=loss, cotangents=[30_000.0]).ok
    assert compare(op, [x], candidate=scaled(loss, 0.0, 0), cotangents=[30_000.0]).findings
