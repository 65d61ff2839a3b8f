"""The causes that come from patterns and experiments, and reproducers that keep what matters."""

import jax.numpy as jnp
import pytest
import torch

from benchmarks.causes import cause_of
from benchmarks.kernels import CASES
from gradoracle import compare
from tests.candidate.test_probes import FAULTS, W, X, function, linear, randn, sine
from tests.kernels import causes, kernel, tampered

SQUARE, BIAS = randn(8, 8), randn(16, seed=2)
ZEROS = X * (randn(6, 16, seed=3) > -1)
TWO = function(
    lambda ctx, x: (x.sin(), 2 * x), lambda ctx, g, h, x: None if g is None else g * x.cos()
)


def add(reduce):
    return kernel(torch.add, lambda g, *_: (g, reduce(g)))


def transposed_store(ctx, g, x, w):
    return g @ w, (x.T @ g).reshape(w.shape)


KINDS = [
    ("missing-term", "softmax", [X], kernel(lambda x: x.softmax(-1), lambda g, y, x: g * y)),
    ("missing-term", "add", [X, BIAS], add(lambda g: g[:-1].sum(0))),
    ("missing-sum", "add", [X, BIAS], add(lambda g: g[0])),
    ("ignored-cotangent", "sin", [X], sine(lambda g, x: x.cos())),
    ("ignored-cotangent", jnp.sum, [X], kernel(torch.sum, lambda g, y, x: torch.ones_like(x))),
    ("ignored-cotangent", lambda x: (jnp.sin(x), 2 * x), [X], TWO),
    ("transposed", "sin", [SQUARE], tampered(torch.sin, lambda g: g.T)),
    ("transposed", "linear", [X, W], linear(transposed_store)),
    ("shifted", "sin", [X], tampered(torch.sin, lambda g: g.roll(1, 0))),
    ("shifted", "sin", [BIAS], tampered(torch.sin, lambda g: torch.cat([g[1:], 0 * g[:1]]))),
    ("special-value", "sin", [ZEROS], sine(lambda g, x: g * x.cos() * (x != 0))),
    ("input-range", "sin", [X], sine(lambda g, x: g * x.clamp(max=0.5).cos() * (1 + (x > 0.5)))),
    ("formula", "sin", [X], sine(lambda g, x: g * (1.3 * x).cos())),
]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize(("cause", "op", "inputs", "faulty"), KINDS, ids=[k[0] for k in KINDS])
def test_each_kind_of_fault_gets_its_cause(cause, op, inputs, faulty, dtype):
    report = compare(op, [x.to(dtype) for x in inputs], candidate=faulty)
    assert causes(report) == {cause}, report


@pytest.mark.slow
def test_most_faulty_kernels_get_a_true_cause():
    results = [cause_of(case, case.dtypes[-1])[1] for case in CASES if case.faulty]
    assert sum(results) >= 0.8 * len(results) > 0


def rerun(report, **names):
    reports = []
    exec(report.reproducer, {**names, "print": reports.append})
    return reports[0]


@pytest.mark.parametrize(
    "x", [randn(3, 2).T, randn(3, 4).bfloat16()[:, ::2], randn(3).expand(2, 3)]
)
def test_a_reproducer_keeps_the_strides(x):
    def my_kernel(x):
        return sine(lambda g, x: g * x.cos() * (2 if x.stride() == strides else 1))(x)

    strides = x.stride()
    report = compare("sin", [x], candidate=my_kernel)
    for each in report, rerun(report, my_kernel=my_kernel):
        assert [(found.cause, found.probe) for found in each.findings] == [("layout", None)]


@pytest.mark.parametrize("make", [m for m in FAULTS if m.__name__.startswith(("one_", "state"))])
def test_a_reproducer_keeps_aliases_and_the_probe(make):
    op, inputs, faulty = make(True)
    small = {id(x): x[0, :4].clone() for x in inputs}
    report = compare(op, [small[id(x)] for x in inputs], candidate=faulty)
    assert ("inputs[1] = inputs[0]" in report.reproducer) == (len(small) < len(inputs))
    assert causes(rerun(report, Kernel=faulty.__self__)) == {FAULTS[make]}


def test_a_reproducer_is_not_shrunk_to_an_input_that_passes():
    faulty = sine(lambda g, x: g * x.cos() * (2 if x.numel() > 4 else 1))
    assert not rerun(compare("sin", [BIAS], candidate=faulty), Kernel=faulty.__self__).ok


BLOCKS = {
    "rows": (..., slice(13, None), slice(None)),
    "a head": (slice(None), 2),
    "a corner": (1, 1, slice(8, None), slice(4, None)),
    "two rows apart": (..., [3, 11], slice(None)),
}


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize("factor", [-1, 0.5, 1.1])
@pytest.mark.parametrize("name", [*BLOCKS, "a flat tail"])
def test_a_block_that_is_off_by_one_factor_is_given_it(name, factor, dtype):
    x = randn(2, 4, 16, 8)
    factors = torch.ones(x.shape)
    (factors if name in BLOCKS else factors.view(-1))[BLOCKS.get(name, slice(-21, None))] = factor
    faulty = tampered(torch.tanh, lambda g: (g * factors).to(dtype))
    (found,) = compare("tanh", [(x / 2).to(dtype)], candidate=faulty).findings
    assert found.factor == pytest.approx(factor, rel=0.01) and "in one block" in found.detail


SLIGHTLY_WRONG = {
    "another function": ("gelu", lambda x: torch.nn.functional.gelu(x, approximate="tanh")),
    "a branch": ("sin", sine(lambda g, x: g * x.cos() * (1 + 1e-3 * x.abs() * (x > 1)))),
    "scattered elements": ("sin", sine(lambda g, x: g * x.cos() + 1e-4 * g * (x.sum() * x > 70))),
}


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("name", SLIGHTLY_WRONG)
def test_a_small_mistake_gets_no_advice_under_which_it_would_pass(name, dtype):
    op, faulty = SLIGHTLY_WRONG[name]
    report = compare(op, [randn(24, 32).to(dtype) + 0.05], candidate=faulty)
    assert report.findings and "precision=" not in str(report), report


def test_float64_code_is_told_of_no_16_bit_precision_and_of_no_wider_dtype():
    report = compare("sin", [X.double()], candidate=lambda x: x.half().sin().double())
    assert report.verdict == "wrong" and "precision=" not in str(report)
    for op, x in ("tanh", 30 + BIAS), ("abs", 0 * BIAS):
        for dtype in torch.float32, torch.float64:
            report = compare(op, [x.to(dtype)], candidate=lambda x: x.tanh() * 1, order=2)
            assert dtype == torch.float32 or "wider" not in str(report)


@pytest.mark.parametrize(
    "step",
    [
        "_diagnosis.explain.diagnose",
        "_diagnosis.explain.finding",
        "_diagnosis.reproduce._literal",
        "_driver.check.narrower",
    ],
)
def test_a_failure_in_explaining_leaves_the_verdict_standing(step, monkeypatch):
    monkeypatch.setattr(f"gradoracle.{step}", lambda *_: 1 / 0)
    report = compare("sin", [BIAS], candidate=tampered(torch.sin, lambda g: g.half().float()))
    assert report.verdict == "imprecise" and "gradient for input 0: imprecise" in str(report)
