"""σ follows real errors through deep and through random programs."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.calibration.errors import errors
from tests.judge.compositions import BINARY, SIDE, UNARY, build


def network(rsqrt, silu):
    def layers(x, weights):
        for weight in weights:
            x = x + silu(x * rsqrt((x * x).mean(-1)[:, None] + 1e-6) @ weight)
        return x

    return layers


IN_JAX, IN_TORCH = network(jax.lax.rsqrt, jax.nn.silu), network(torch.rsqrt, F.silu)


@pytest.mark.parametrize("depth", [1, 4, 16])
@pytest.mark.parametrize(
    ("framework", "dtype"),
    [("torch", "bfloat16"), ("torch", "float16"), ("torch", "float32"), ("jax", "bfloat16")],
)
@pytest.mark.slow
def test_by_depth(framework, dtype, depth):
    random = np.random.default_rng(depth)
    arrays = [random.normal(size=(32, 32)), random.normal(size=(depth, 32, 32)) / 6]
    inputs = [x.astype(jnp.dtype(dtype)) for x in arrays]
    found = errors(IN_JAX, inputs, framework, IN_JAX if framework == "jax" else IN_TORCH)
    assert len(found) == 3
    # float32 also gets one rounding for each step in the chain, which a chunked recurrence needs.
    least = 0.3 / (depth + 2) if dtype == "float32" else 0.05
    for part, each in found.items():
        assert least < each.rms < 0.8 and each.in_sigmas.max() < 5, part


@st.composite
def programs(draw):
    """Steps as `build` takes them. Each reads the last result, and perhaps an earlier one."""
    steps = [(draw(st.sampled_from(sorted(BINARY))), (0, 1))]
    for count in range(3, draw(st.integers(4, 12))):
        name = draw(st.sampled_from(sorted(UNARY | BINARY)))
        other = (draw(st.integers(0, count - 1)),) if name in BINARY else ()
        steps.append((name, (count - 1, *other)))
    return steps


@pytest.mark.slow
@settings(max_examples=40, derandomize=True, deadline=None, database=None)
@given(programs(), st.sampled_from([torch.float16, torch.float32]), st.integers(0, 99))
def test_random_programs(steps, dtype, seed):
    inputs = torch.tensor(np.random.default_rng(seed).normal(size=(2, SIDE, SIDE))).to(dtype)
    found = errors(build(steps, 0), list(inputs), "torch", build(steps, 1))
    for part, each in found.items():
        assert each.in_sigmas.max() < 5, part
        assert each.in_sigmas.size < 32 or (each.rms < 1.25 and each.slack < 50), part
