"""On random programs, `gradcheck` agrees with PyTorch's and with plain finite differences."""

import pytest
import torch

import gradoracle
from tests.marks import one_in
from tests.pytorch.random_programs import FAULTY, draw, error_of_autograd


def disagreement(seed, dtype):
    """Say what is wrong with the verdict on one program, or return None."""
    program = draw(seed)
    report = gradoracle.gradcheck(program, program.inputs(dtype), raise_exception=False)
    error, is_blamed = error_of_autograd(program), bool(report.findings)
    if error is None:
        is_plain = not any(name in FAULTY for name, *_ in program.steps)
        return f"blamed on a kink: {program}\n{report}" if is_plain and is_blamed else None
    inputs = program.inputs(torch.float64)
    if not torch.autograd.gradcheck(program, inputs, raise_exception=False) and error > 1e-4:
        return f"passed, though PyTorch rightly fails it: {program}" if report.ok else None
    return f"blamed: {program}\n{report}" if error < 1e-9 and is_blamed else None


def disagreements(seeds):
    dtypes = torch.float64, torch.float32
    return "\n".join(filter(None, (disagreement(seed, dtypes[seed // 2 % 2]) for seed in seeds)))


@pytest.mark.parametrize("first", one_in(2, range(0, 24, 4)))
def test_a_few_programs(first):
    assert not disagreements(range(first, first + 4))


@pytest.mark.slow
@pytest.mark.parametrize("first", one_in(8, range(100, 500, 50)))
def test_many_programs(first):
    assert not disagreements(range(first, first + 50))
