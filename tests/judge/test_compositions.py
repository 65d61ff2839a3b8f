"""Seeded properties: no false alarm, and no pass where a report claims the power to see a fault."""

import pytest
import torch

from gradoracle import compare
from tests.judge.compositions import compose
from tests.kernels import DTYPES, scaled
from tests.marks import one_in


@pytest.mark.parametrize("seed", one_in(3, range(40)))
@pytest.mark.slow
def test_random_compositions(seed):
    definition, sound, arrays, steps = compose(seed)
    for dtype in DTYPES:
        inputs = list(torch.tensor(arrays).to(dtype))
        report = compare(definition, inputs, candidate=sound, order=1 + seed % 2, seed=seed)
        assert not report.findings, (steps, report)
        assert report.ok or dtype != torch.float64, (steps, report)

        check = next(c for c in report.checks if (c.order, c.wrt) == (1, seed // 2 % 2))
        if check.power is not None and check.power < 1:
            factor = 1 + (-1) ** (seed // 4) * check.power
            faulty = scaled(sound, factor, check.wrt)
            assert compare(definition, inputs, candidate=faulty, seed=seed).findings, (
                steps,
                report,
            )
