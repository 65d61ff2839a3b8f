"""The Pallas kernels that ship with JAX, against plain PyTorch."""

from functools import partial

import jax.numpy as jnp
import numpy as np
import pytest
import torch.nn.functional as F
from jax.experimental.pallas.ops.gpu import attention, layer_norm, rms_norm

import gradoracle

WIDTH = 64


def check(kernel, reference, shapes, dtype, device):
    random = np.random.default_rng(0)
    inputs = [random.normal(size=shape).astype(jnp.dtype(dtype)) for shape in shapes]
    candidate = partial(kernel, interpret=device == "cpu")
    options = {"candidate": candidate, "framework": "jax", "device": device}
    return gradoracle.assert_gradients(gradoracle.from_torch(reference), inputs, **options)


@pytest.mark.parametrize("causal", [False, True], ids=["full", "causal"])
def test_attention(causal, dtype, device):
    def reference(*inputs):
        q, k, v = (x.transpose(1, 2) for x in inputs)
        return F.scaled_dot_product_attention(q, k, v, is_causal=causal).transpose(1, 2)

    blocks = attention.BlockSizes(*[32] * 6)
    kernel = partial(
        attention.mha, segment_ids=None, sm_scale=0.25, causal=causal, block_sizes=blocks
    )
    assert check(kernel, reference, [(1, 64, 2, 16)] * 3, dtype, device).ok


@pytest.mark.parametrize(
    ("kernel", "reference"),
    [
        (layer_norm.layer_norm, lambda x, w, b: F.layer_norm(x, [WIDTH], w, b, 1e-5)),
        (rms_norm.rms_norm, lambda x, w, b: F.rms_norm(x, [WIDTH], w, 1e-5) + b),
    ],
    ids=["layer_norm", "rms_norm"],
)
def test_norm(kernel, reference, dtype, device):
    assert check(kernel, reference, [(2, 8, WIDTH), (WIDTH,), (WIDTH,)], dtype, device).ok
