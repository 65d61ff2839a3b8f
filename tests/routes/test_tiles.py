"""Programs without a batch axis are tiled too, and give the same gradients."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from gradoracle import define
from gradoracle._api.call import prepare
from gradoracle._oracle import constants, execute
from gradoracle._oracle.answer import oracle
from tests.routes.routes import forced

TOKENS = np.arange(24) * 7 % 96


def distances(x):
    return ((x[:, None] - x[None]) ** 2).sum(-1)


def causal(q, k, v):
    return jax.nn.softmax(jnp.where(jnp.tri(len(q), dtype=bool), q @ k.T, -jnp.inf)) @ v


PROGRAMS = {
    "pairwise distances": (lambda x: jnp.exp(-distances(x) / 8).sum(-1), [(32, 8)]),
    "a total that every pair needs": (lambda x: jnp.log(jnp.exp(-distances(x)).sum()), [(32, 8)]),
    "a softmax along both axes": (
        lambda a, b: (jax.nn.softmax(a @ b.T, 0) * jax.nn.softmax(a @ b.T, 1)).sum(0),
        [(64, 3), (64, 3)],
    ),
    "one head of causal attention": (causal, [(64, 2)] * 3),
    "a wide output layer": (lambda x, w: jax.nn.log_softmax(x @ w.T)[:, 0], [(2, 32), (128, 32)]),
    "an embedding": (lambda w: jnp.sin(w[TOKENS]), [(96, 48)]),
    "a batch merged with its sequence": (
        lambda x, w: jnp.tanh(x.reshape(-1, 8) @ w).reshape(32, 16, 8).cumsum(1),
        [(32, 16, 8), (8, 8)],
    ),
}


@pytest.mark.parametrize("name", PROGRAMS)
@pytest.mark.slow
def test_no_array_of_the_full_size_is_computed(name, monkeypatch):
    function, shapes = PROGRAMS[name]
    inputs = [np.random.default_rng(k).normal(size=shape) for k, shape in enumerate(shapes)]
    case, definition, _ = prepare(define(function), inputs)
    sizes, whole = [], execute.Executor._whole

    def noting_sizes(self, program, inputs):
        sizes.extend(np.prod(t.shape) for step in program.steps for t in step.types)
        return whole(self, program, inputs)

    monkeypatch.setattr(execute.Executor, "_whole", noting_sizes)
    plain = oracle(definition, case).whole(case.claimed).main.targets
    largest, sizes[:] = max(sizes), []
    monkeypatch.setattr(constants, "LARGEST_STORED", 0)
    with forced("tiled", COMPILED_BLOCK=600):
        tiled = oracle(definition, case).whole(case.claimed).main.targets
    assert max(sizes) <= largest / 4

    with jax.enable_x64(True):
        value, pull = jax.vjp(function, *inputs)
        expected = [value, *pull(case.cotangents[0][0])]
    for part, right in zip(case.parts(), expected, strict=True):
        np.testing.assert_allclose(tiled[part].value, right, rtol=1e-9, atol=1e-12)
        assert 0.5 < np.median(tiled[part].sigma / plain[part].sigma) < 3
