"""Tiles and quick passes, tried on small arrays by lowering the sizes at which they begin."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch

from gradoracle import compare, define
from gradoracle._api.call import prepare
from gradoracle._core import blocks
from gradoracle._core.answers import Question
from gradoracle._oracle import constants, execute
from gradoracle._oracle.answer import oracle
from tests.kernels import randn, scaled


def recurrence(x, decay):
    return jax.lax.scan(lambda h, row: (h * decay + row,) * 2, x[0], x)[1]


def torch_recurrence(x, decay):
    states = [x[0]]
    for row in x:
        states.append(states[-1] * decay + row)
    return torch.stack(states[1:])


PROGRAMS = {
    "a weight's gradient sums over tiles": (
        lambda x, w: x * jax.lax.rsqrt((x * x).mean(-1, keepdims=True)) * w,
        lambda x, w: x * torch.rsqrt((x * x).mean(-1, keepdim=True)) * w,
        [(67, 16), (16,)],
    ),
    "heads": (
        lambda q, k: jax.nn.softmax(q @ k.mT) @ k,
        lambda q, k: (q @ k.mT).softmax(-1) @ k,
        [(6, 16, 4), (6, 16, 4)],
    ),
    "a loss that averages over tiles": (
        lambda x, w: jax.nn.logsumexp(x @ w, -1).mean(),
        lambda x, w: (x @ w).logsumexp(-1).mean(),
        [(70, 4), (4, 24)],
    ),
    "a loop": (recurrence, torch_recurrence, [(6, 130), (130,)]),
    "rows that meet": (
        lambda x, w: jnp.tanh(x - x.mean(0)) * w,
        lambda x, w: torch.tanh(x - x.mean(0)) * w,
        [(64, 24), (24,)],
    ),
}


@pytest.fixture
def tilings(monkeypatch):
    """Make tiles tiny, and collect the tilings that are used."""
    used, run = [], execute.Executor._tiles
    monkeypatch.setattr(execute.Executor, "_tiles", lambda *a: used.append(a[1]) or run(*a))
    monkeypatch.setattr(constants, "MIN_TILED_STEP", 1)
    return used


@pytest.mark.parametrize("name", PROGRAMS)
def test_tiles_give_the_gradient_and_about_the_same_bound(name, tilings, monkeypatch):
    definition, plain, shapes = PROGRAMS[name]
    inputs = [randn(*shape, seed=k) for k, shape in enumerate(shapes)]

    def targets():
        case, traced, _ = prepare(define(definition), inputs)
        answers = oracle(traced, case).whole(case.claimed)
        return case, [t for part, t in answers.main.targets.items() if part.order]

    _, whole = targets()
    assert not tilings
    monkeypatch.setattr(blocks, "COMPILED_BLOCK", 17 * 50)
    case, tiled = targets()
    assert tilings

    leaves = [x.double().requires_grad_() for x in inputs]
    cotangent = torch.tensor(case.cotangents[0][0]).double()
    for found, before, right in zip(
        tiled, whole, torch.autograd.grad(plain(*leaves), leaves, cotangent), strict=True
    ):
        np.testing.assert_allclose(found.value, right, rtol=1e-9, atol=1e-12)
        assert 0.7 < np.median(found.sigma / before.sigma) < 1.4


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize("name", list(PROGRAMS)[:3])
def test_few_runs_pass_a_sound_kernel_and_more_blame_a_faulty_one(name, dtype, monkeypatch):
    monkeypatch.setattr(constants, "QUICK_BUDGET", 0)
    monkeypatch.setattr(constants, "QUICK_RUNS", (2, 0))
    definition, sound, shapes = PROGRAMS[name]
    op, inputs = define(definition), [randn(*s, seed=k).to(dtype) for k, s in enumerate(shapes)]
    case, traced, _ = prepare(op, inputs)
    provisional = [
        next(oracle(traced, case).ask(Question(case.claimed, t))).provisional for t in (False, True)
    ]
    assert provisional == [True, False]
    report = compare(op, inputs, candidate=sound)
    assert report.ok, report
    faulty = compare(op, inputs, candidate=scaled(sound, 1 + 1.5 * report.power, 1))
    assert [found.wrt for found in faulty.findings] == [1]
