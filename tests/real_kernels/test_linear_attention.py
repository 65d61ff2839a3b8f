"""flash-linear-attention's chunked kernels against the recurrences that they stand for."""

import pytest
import torch
import torch.nn.functional as F

import gradoracle

ops = pytest.importorskip("fla.ops")

LENGTH, WIDTH = 72, 16  # One whole chunk of 64, and part of a second.


def recurrence(q, k, v, g=None, beta=None):
    """Linear attention over [batch, time, head, width], with log decays and the delta rule."""
    state, outputs = q.new_zeros(*q[:, 0].shape, v.shape[-1]), []
    for t in range(q.shape[1]):
        key, value = k[:, t, :, :, None], v[:, t, :, None, :]
        if g is not None:
            state = state * g[:, t].exp().reshape(*state.shape[:2], -1, 1)
        if beta is not None:
            value = beta[:, t, :, None, None] * (value - key.mT @ state)
        state = state + key * value
        outputs.append(q[:, t, :, None, :] @ state)
    return torch.stack(outputs, 1).squeeze(-2) * q.shape[-1] ** -0.5


def decays(x):
    return F.logsigmoid(x + 2)


KERNELS = {
    "chunk_gla": {"g": ((WIDTH,), decays)},
    "chunk_simple_gla": {"g": ((), decays)},
    "chunk_delta_rule": {"beta": ((), torch.sigmoid)},
    "chunk_gated_delta_rule": {"g": ((), decays), "beta": ((), torch.sigmoid)},
}


# The plain delta rule refuses float32.
CASES = [(name, dtype) for name in KERNELS for dtype in ("float32", "float16", "bfloat16")]
CASES.remove(("chunk_delta_rule", "float32"))


@pytest.mark.parametrize(("name", "dtype"), CASES)
def test_a_correct_kernel_passes(name, draw):
    def kernel(q, k, v, **gates):
        return getattr(ops, name)(q, k, v, *gates.values())[0]

    shape = (1, LENGTH, 1)
    q, v = draw(*shape, WIDTH), draw(*shape, WIDTH)
    k = draw(*shape, WIDTH, then=lambda x: F.normalize(x, dim=-1))
    gates = {key: draw(*shape, *last, then=then) for key, (last, then) in KERNELS[name].items()}
    assert gradoracle.gradcheck(kernel, (q, k, v), kwargs=gates, reference=recurrence).ok
