"""Operators that only a GPU reaches. Each gets a body that the CPU can run.

The recorder sees the operator and never its body. The witness is autograd on plain PyTorch.
"""

import warnings
from contextlib import contextmanager
from functools import partial
from itertools import pairwise

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import gradoracle
from gradoracle import from_torch

aten = torch.ops.aten


def randn(*shapes, dtype=torch.float64):
    generator = torch.Generator().manual_seed(0)
    return [torch.randn(shape, generator=generator).to(dtype) for shape in shapes]


def int32(*values):
    return torch.tensor(values, dtype=torch.int32)


def operator(name):
    packet, _, overload = name.partition(".")
    found = getattr(getattr(aten, packet, None), overload or "default", None)
    return found or pytest.skip(f"this PyTorch has no {name}")


@contextmanager
def cpu_body(op, expected):
    """Let an operator return some tensors, and placeholders for its other results."""

    def body(*args, **kwargs):
        results = [y.detach().clone() for y in expected]
        others = op._schema.returns[len(results) :]
        results += [torch.zeros(0) if str(r.type) == "Tensor" else 0 for r in others]
        return tuple(results) if len(results) > 1 else results[0]

    with torch.library._scoped_library("aten", "IMPL") as library:
        # PyTorch warns if the CPU has a kernel already, though that takes only some arguments.
        with warnings.catch_warnings(action="ignore"):
            library.impl(op, body, "CPU")
        yield


def as_tuple(result):
    return result if isinstance(result, tuple) else (result,)


def assert_means(name, call, plain, inputs):
    """`call(op, *inputs)` is recorded as `plain(*inputs)`, in its values and in its gradients."""
    op, wide = operator(name), [x.double().requires_grad_() for x in inputs]
    expected = as_tuple(plain(*wide))
    gradients = torch.autograd.grad(sum(y.sin().sum() for y in expected), wide)

    def definition(*inputs):
        return tuple(y.double().sin() for y in as_tuple(call(op, *inputs))[: len(expected)])

    with cpu_body(op, expected):
        found = gradoracle.reference(from_torch(definition), inputs)
    for value, y in zip(as_tuple(found.value), expected, strict=True):
        np.testing.assert_allclose(value, y.detach().sin(), atol=1e-11)
    for k, gradient in enumerate(gradients):
        np.testing.assert_allclose(found.grad(wrt=k), gradient, atol=1e-10)


def attention(q, k, v, bias=0, *, sees=lambda i, j, extra: True, scale=None):
    """Heads come before tokens. `sees` gets a query, a key, and how many more keys there are."""
    k, v = (x.repeat_interleave(q.shape[-3] // k.shape[-3], -3) for x in (k, v))
    queries, keys = q.shape[-2], k.shape[-2]
    rows = [[sees(i, j, keys - queries) for j in range(keys)] for i in range(queries)]
    weights = (q @ k.mT * (scale or q.shape[-1] ** -0.5) + bias).exp() * torch.tensor(rows)
    return weights / weights.sum(-1, keepdim=True).clamp_min(1e-100) @ v


def tokens_first(q, k, v, *bias, **options):
    turned = (x.transpose(-3, -2) for x in (q, k, v))
    return attention(*turned, *bias, **options).transpose(-3, -2)


def upper_left(i, j, extra):
    return j <= i


def lower_right(i, j, extra):
    return j <= i + extra


LENGTHS = [(3, 5), (4, 4), (5, 3)]


@pytest.mark.parametrize(("queries", "keys"), LENGTHS)
def test_flash_attention_is_causal_from_the_lower_right(queries, keys):
    assert_means(
        "_scaled_dot_product_flash_attention",
        lambda op, q, k, v: op(q, k, v, 0.0, True, scale=0.3),
        partial(attention, sees=lower_right, scale=0.3),
        randn((2, 4, queries, 2), (2, 2, keys, 2), (2, 2, keys, 2)),
    )


@pytest.mark.parametrize("kernel", ["efficient", "cudnn"])
def test_other_attention_is_causal_from_the_upper_left(kernel):
    *inputs, bias = randn((2, 2, 3, 4), (2, 2, 5, 4), (2, 2, 5, 3), (2, 2, 3, 5))
    assert_means(
        f"_scaled_dot_product_{kernel}_attention",
        lambda op, q, k, v: op(q, k, v, bias, True, 0.0, True),
        partial(attention, bias=bias, sees=upper_left),
        inputs,
    )


def descaled(q, k, v, of_q, of_k, of_v):
    of_q = of_q.repeat_interleave(2, 1)
    return attention(*(x * f[..., None, None] for x, f in [(q, of_q), (k, of_k), (v, of_v)]))


def test_quantized_attention_applies_its_factors():
    inputs = randn((2, 4, 3, 2), (2, 2, 5, 2), (2, 2, 5, 2), (2, 2), (2, 2), (2, 2))
    name = "_scaled_dot_product_flash_attention.quantized"
    assert_means(name, lambda op, *inputs: op(*inputs), descaled, inputs)

    def call(op, *inputs):
        turned = [x.transpose(1, 2) for x in inputs[:3]]
        return op(*turned, None, None, 3, 5, 0.0, False, False, *inputs[3:])

    name = "_flash_attention_forward.quantized"
    assert_means(name, call, lambda *inputs: descaled(*inputs).transpose(1, 2), inputs)


@pytest.mark.parametrize(
    ("causal", "left", "right", "sees"),
    [
        (False, -1, -1, lambda i, j, extra: True),
        (True, None, None, lower_right),
        (True, 1, 2, lambda i, j, extra: i + extra - 1 <= j <= i + extra),
        (False, 0, 1, lambda i, j, extra: i + extra <= j <= i + extra + 1),
        (False, 1, -1, lambda i, j, extra: i + extra - 1 <= j),
    ],
)
def test_flash_attention_has_windows(causal, left, right, sees):
    window = {"window_size_left": left, "window_size_right": right}
    assert_means(
        "_flash_attention_forward",
        lambda op, q, k, v: op(q, k, v, None, None, 4, 6, 0.0, causal, False, **window),
        partial(tokens_first, sees=sees),
        randn((2, 4, 2, 3), (2, 6, 1, 3), (2, 6, 1, 3)),
    )


@pytest.mark.parametrize(
    ("kind", "window", "sees"),
    [
        (0, None, lambda i, j, extra: True),
        (1, None, upper_left),
        (2, None, lower_right),
        (1, 2, lambda i, j, extra: i - 2 < j <= i),
        (2, 2, lambda i, j, extra: i + extra - 2 < j <= i + extra),
    ],
)
def test_efficient_attention_has_masks_and_a_bias(kind, window, sees):
    assert_means(
        "_efficient_attention_forward",
        lambda op, *inputs: op(*inputs, None, None, None, None, 0.0, kind, window_size=window),
        partial(tokens_first, sees=sees),
        randn((2, 4, 2, 3), (2, 6, 2, 3), (2, 6, 2, 2), (2, 2, 4, 6)),
    )


QUERIES, KEYS, USED = int32(0, 2, 2, 5), int32(0, 4, 5, 9), int32(3, 1, 2)
PACKED = {
    "flash": (
        "_flash_attention_forward",
        lambda op, *x: op(*x, QUERIES, KEYS, 3, 4, 0.0, True, False),
        lower_right,
        KEYS.diff(),
    ),
    "flash with lengths": (
        "_flash_attention_forward",
        lambda op, *x: op(*x, QUERIES, KEYS, 3, 4, 0.0, True, False, seqused_k=USED),
        lower_right,
        USED,
    ),
    "efficient": (
        "_efficient_attention_forward",
        lambda op, *x: op(*(y[None] for y in x), None, QUERIES, KEYS, 3, 4, 0.0, 2, seqlen_k=USED),
        lower_right,
        USED,
    ),
    "cudnn": (
        "_cudnn_attention_forward",
        lambda op, *x: op(*x, None, QUERIES, KEYS, 3, 4, True, 0.0, True),
        upper_left,
        KEYS.diff(),
    ),
}


@pytest.mark.parametrize("kernel", PACKED)
def test_packed_sequences_attend_to_themselves(kernel):
    name, call, sees, counts = PACKED[kernel]

    def plain(q, k, v):
        parts = [
            tokens_first(q[first:last], k[start:][:count], v[start:][:count], sees=sees)
            for (first, last), start, count in zip(pairwise(QUERIES), KEYS, counts)
            if last > first
        ]
        return torch.cat(parts)[None] if kernel == "efficient" else torch.cat(parts)

    assert_means(name, call, plain, randn((5, 2, 3), (9, 2, 3), (9, 2, 3)))


def test_cudnn_attention_on_dense_tensors_has_heads_first():
    *inputs, bias = randn((2, 2, 3, 4), (2, 2, 5, 4), (2, 2, 5, 4), (2, 1, 3, 5))
    assert_means(
        "_cudnn_attention_forward",
        lambda op, q, k, v: op(q, k, v, bias, None, None, 3, 5, True, 0.0, True),
        partial(attention, bias=bias, sees=upper_left),
        inputs,
    )


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("_scaled_dot_product_flash_attention", [0.5]),
        ("_flash_attention_forward", [None, None, 2, 2, 0.5, False, False]),
        ("_efficient_attention_forward", [None, None, None, None, None, 0.5, 0]),
    ],
)
def test_fused_dropout_is_refused(name, options):
    op, inputs = operator(name), randn(*[(2, 2, 2, 2)] * 3, dtype=torch.bfloat16)
    with cpu_body(op, inputs[:1]), pytest.raises(ValueError, match=f"no derivative for .*{name}"):
        gradoracle.compare(from_torch(lambda *x: op(*x, *options)[0]), inputs)


@pytest.mark.parametrize(
    ("name", "batch"), [("mm", ()), ("bmm", (2,)), ("addmm", ()), ("baddbmm", (2,))]
)
def test_a_product_with_a_result_dtype(name, batch):
    a, b, c = randn((*batch, 3, 4), (*batch, 4, 5), (5,), dtype=torch.bfloat16)
    name = f"{name}.dtype"
    if "add" not in name:
        assert_means(name, lambda op, a, b: op(a, b, torch.float32), torch.matmul, [a, b])
        return
    assert_means(name, lambda op, *x: op(*x, torch.float32), lambda c, a, b: c + a @ b, [c, a, b])
    assert_means(
        name,
        lambda op, *x: op(*x, torch.float32, beta=2, alpha=3),
        lambda c, a, b: 2 * c + 3 * a @ b,
        [c, a, b],
    )


def spread(scale, matrix):
    """A scale for each element of a matrix, from one for each of its equal blocks."""
    counts = [length // blocks for length, blocks in zip(matrix.shape, scale.shape)]
    return torch.kron(scale.contiguous(), torch.ones(counts, dtype=scale.dtype))


def scaled_product(a, b, scale_a, scale_b, bias):
    return (a * spread(scale_a, a)) @ (b * spread(scale_b, b)) + bias


SCALES = {
    (0, 0): [(1, 1), (1, 1)],
    (1, 1): [(128, 1), (1, 256)],
    (4, 4): [(128, 2), (2, 256)],
    (4, 5): [(128, 2), (2, 2)],
    (5, 4): [(1, 2), (2, 256)],
}
"""The shapes of the scales for some pairs of `ScalingType`, which are tensors, rows and blocks."""


@pytest.mark.parametrize("recipes", SCALES)
def test_a_float8_product_applies_its_scales(recipes):
    matrices = randn((128, 256), (256, 256), dtype=torch.float8_e4m3fn)
    inputs = [*matrices, *(x / 8 for x in randn(*SCALES[recipes], (256,), dtype=torch.float32))]
    assert_means("_scaled_mm", lambda op, *x: op(*x, use_fast_accum=True), scaled_product, inputs)

    def call(op, a, b, of_a, of_b, bias):
        of_a = F.pad(of_a.T, (0, 0, 0, 2)) if recipes[0] == 5 else of_a
        of_b = {4: of_b.T, 5: F.pad(of_b, (0, 0, 0, 2))}.get(recipes[1], of_b)
        return op(a, b, [of_a], recipes[:1], [], [of_b], recipes[1:], [], bias, torch.float32)

    assert_means("_scaled_mm_v2", call, scaled_product, inputs)


def test_scales_in_the_order_of_the_hardware_are_refused():
    def call(op, a, b):
        scales = torch.ones(128, 4).to(torch.float8_e4m3fn)
        return op(a, b, scales, scales)

    with pytest.raises(ValueError, match=r"no derivative for the operator aten\._scaled_mm"):
        assert_means("_scaled_mm", call, torch.matmul, randn((128, 64), (64, 128)))


ENDS = int32(3, 3, 8)
GROUPS = [slice(0, 3), slice(3, 3), slice(3, 8)]
GROUPED = {
    "rows": (
        [(8, 4), (3, 4, 5), (8,), (3, 5)],
        lambda a, b, s, t: torch.cat(
            [a[g] @ b[k] * s[g, None] * t[k] for k, g in enumerate(GROUPS)]
        ),
    ),
    "columns": (
        [(3, 5, 4), (4, 8), (3, 5), (8,)],
        lambda a, b, s, t: torch.cat(
            [a[k] @ b[:, g] * s[k, :, None] * t[g] for k, g in enumerate(GROUPS)], 1
        ),
    ),
    "terms": (
        [(4, 8), (8, 5), (12,), (15,)],
        lambda a, b, s, t: torch.stack(
            [a[:, g] @ b[g] * s.chunk(3)[k].outer(t.chunk(3)[k]) for k, g in enumerate(GROUPS)]
        ),
    ),
    "batch": (
        [(3, 2, 4), (3, 4, 5), (3, 2), (3, 5)],
        lambda a, b, s, t: torch.einsum("gik,gkj,gi,gj->gij", a, b, s, t),
    ),
}


@pytest.mark.parametrize("cut", GROUPED)
def test_grouped_products(cut):
    shapes, plain = GROUPED[cut]
    inputs, ends = randn(*shapes, dtype=torch.float32), None if cut == "batch" else ENDS
    ones = [torch.ones(shape) for shape in shapes[2:]]
    unscaled = lambda a, b: plain(a, b, *(x.double() for x in ones))  # noqa: E731
    assert_means("_grouped_mm", lambda op, a, b: op(a, b, ends), unscaled, inputs[:2])
    assert_means("_scaled_grouped_mm", lambda op, *x: op(*x, ends), plain, inputs)
    assert_means(
        "_scaled_grouped_mm_v2",
        lambda op, a, b, s, t: op(a, b, [s], [1], [], [t], [1], [], ends),
        plain,
        inputs,
    )


@pytest.mark.parametrize("biases", [0, 2])
@pytest.mark.parametrize(("cell", "gates"), [("lstm", 4), ("gru", 3)])
def test_fused_cells_agree_with_the_cpus_cells(cell, gates, biases):
    size = 3 * gates
    inputs = randn((2, 5), (2, 3), (size, 5), (size, 3), *[(size,)] * biases)

    def call(op, x, h, weight_ih, weight_hh, *biases):
        return op(x @ weight_ih.T, h @ weight_hh.T, h.cos() if cell == "lstm" else h, *biases)

    def plain(x, h, *weights):
        if cell == "lstm":
            return torch.lstm_cell(x, (h, h.cos()), *weights)
        return torch.gru_cell(x, h, *weights)

    assert_means(f"_thnn_fused_{cell}_cell", call, plain, inputs)


@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize("name", ["cudnn_batch_norm", "miopen_batch_norm"])
def test_vendors_batch_norm(name, training):
    mean, variance = torch.arange(3.0).double(), torch.arange(1.0, 4).double()
    assert_means(
        name,
        lambda op, *x: op(*x, mean.clone(), variance.clone(), training, 0.1, 0.25),
        lambda x, *affine: F.batch_norm(x, mean + 0, variance + 0, *affine, training, eps=0.25),
        randn((4, 3, 2), (3,), (3,)),
    )


def test_fused_rms_norm():
    assert_means(
        "_fused_rms_norm",
        lambda op, x, weight: op(x, [4], weight, 0.25),
        lambda x, weight: x / (x.square().mean(-1, keepdim=True) + 0.25).sqrt() * weight,
        randn((3, 4), (4,)),
    )


def test_the_dropout_of_cuda_keeps_its_mask():
    def dropped(x):
        return torch.native_dropout(x, 0.25, True)[0]

    (x,) = randn((8, 8))
    assert gradoracle.compare(from_torch(dropped), [x]).ok
    unscaled = gradoracle.compare(from_torch(dropped), [x], candidate=lambda x: 0.75 * dropped(x))
    assert unscaled.verdict == "wrong"
