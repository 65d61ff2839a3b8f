import numpy as np
import pytest
import torch

from gradoracle import compare
from tests.judge.other_formulas import FORMULAS
from tests.kernels import DTYPES, kernel, tampered


def in_float32_or_better(function):
    """Wrap `function` as a kernel that computes in a wider dtype and rounds its results once."""

    def fused(*tensors):
        dtype = tensors[-1].dtype
        results = function(*(t.to(torch.promote_types(dtype, torch.float32)) for t in tensors))
        return (
            tuple(r.to(dtype) for r in results) if isinstance(results, tuple) else results.to(dtype)
        )

    return fused


def build(formula, dtype, seed):
    random = np.random.default_rng(seed)
    arrays = [random.normal(formula.mean, formula.spread, shape) for shape in formula.shapes]
    candidate = kernel(*map(in_float32_or_better, (formula.forward, formula.backward)))
    return [torch.tensor(x).to(dtype) for x in arrays], candidate


@pytest.mark.parametrize("name", FORMULAS)
@pytest.mark.slow
def test_another_sound_formula_passes(name):
    formula = FORMULAS[name]
    for dtype in DTYPES:
        inputs, candidate = build(formula, dtype, seed=0)
        report = compare(formula.definition, inputs, candidate=candidate, order=formula.order)
        assert report.ok, report
    faulty = tampered(candidate, lambda grad: grad * (1 + 1e-11))
    assert compare(formula.definition, inputs, candidate=faulty).verdict == "imprecise"
