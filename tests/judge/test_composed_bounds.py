"""Programs whose errors are shared, cancel, or flip branches: sound ones pass and faults show."""

from functools import reduce

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
import torch.nn.functional as F

from gradoracle import compare, define, from_torch
from tests.kernels import DTYPES, kernel, randn, scaled


def assert_tells_apart(definition, inputs, sound, position, factor):
    op = define(definition)
    report = compare(op, inputs, candidate=sound)
    assert report.ok, report
    assert compare(op, inputs, candidate=scaled(sound, factor, position)).findings
    return report


def test_an_exact_zero_may_be_a_total_less_a_prefix():
    def definition(v, g):
        return jax.lax.scan(lambda y, x: (y * jnp.exp(x[1]) + x[0],) * 2, 0 * v[0], (v, g))[1]

    def forward(v, g):
        return g.cumsum(0).exp() * (v / g.cumsum(0).exp()).cumsum(0)

    def backward(dy, y, v, g):
        decay = g.cumsum(0).exp()
        dv = (dy * decay).flip(0).cumsum(0).flip(0) / decay
        return dv, (dy * y - dv * v).flip(0).cumsum(0).flip(0)

    inputs = [randn(16, 8), -randn(16, 8, seed=1).abs() / 4]
    assert_tells_apart(definition, inputs, kernel(forward, backward), 1, 1.001)


@pytest.mark.parametrize(
    ("step", "count"), [(lambda y: y + 0.125 * y, 400), (lambda y: 2 * y - y, 16)]
)
def test_errors_that_two_terms_share_add_up_or_cancel(step, count):
    def repeated(y):
        return reduce(lambda y, _: step(y), range(count), y)

    assert_tells_apart(repeated, [randn(256)], repeated, 0, 1.001)


def transformer(softmax, rsqrt, silu, where, past):
    def norm(x):
        return x * rsqrt((x * x).mean(-1)[:, None] + 1e-6)

    def model(x, *weights):
        for k in range(0, len(weights), 6):
            wq, wk, wv, wo, up, down = weights[k : k + 6]
            h = norm(x)
            x = x + softmax(where(past, (h @ wq) @ (h @ wk).T / 8, -np.inf), -1) @ (h @ wv) @ wo
            x = x + silu(norm(x) @ up) @ down
        return x

    return model


@pytest.mark.slow
def test_eight_transformer_layers_in_bfloat16():
    past = np.tri(48, dtype=bool)
    definition = transformer(jax.nn.softmax, jax.lax.rsqrt, jax.nn.silu, jnp.where, past)
    sound = transformer(torch.softmax, torch.rsqrt, F.silu, torch.where, torch.tensor(past))
    inputs = [randn(48, 64), *(randn(64, 64, seed=k + 1) / 8 for k in range(48))]
    assert_tells_apart(definition, [x.bfloat16() for x in inputs], sound, 1, 1.15)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_relu_network_passes_though_rounding_flips_some_units(dtype):
    def network(relu):
        return lambda x, *weights: reduce(lambda h, w: relu(h @ w), weights, x)

    inputs = [randn(64, 64), *(randn(64, 64, seed=k + 1) / 6 for k in range(4))]
    inputs, sound = [x.to(dtype) for x in inputs], network(torch.relu)
    report = assert_tells_apart(network(jax.nn.relu), inputs, sound, 1, 1.5)
    for position in (0, 4):
        faulty = scaled(sound, 1 + 1.5 * report.power, position)
        assert compare(network(jax.nn.relu), inputs, candidate=faulty).findings


def test_an_index_from_floor_is_no_kink_away_from_the_integers():
    def definition(table, x):
        return table[jnp.floor(x * 10).astype(int)] * x

    inputs = [randn(12), (torch.arange(64) % 10 + torch.linspace(0.1, 0.9, 64)) / 10]
    assert_tells_apart(definition, inputs, lambda t, x: t[(x * 10).long()] * x, 1, 1.001)


def rms_norm(x, weight):
    return x * jax.lax.rsqrt((x * x).mean(-1, keepdims=True) + 1e-6) * weight


def norm_kernel(forward_dtype, backward_dtype):
    def forward(x, weight):
        return F.rms_norm(x.to(forward_dtype), (64,), weight.to(forward_dtype), 1e-6).to(x.dtype)

    def backward(grad, _, x, weight):
        grad, x, weight = (t.to(backward_dtype) for t in (grad, x, weight))
        scale = torch.rsqrt((x * x).mean(-1, keepdim=True) + 1e-6)
        unit, inner = x * scale, grad * weight
        return scale * (inner - unit * (inner * unit).mean(-1, True)), (grad * unit).sum(0)

    return kernel(forward, backward)


def test_the_same_call_gives_the_same_report():
    inputs = [randn(32, 64).bfloat16(), randn(64, seed=1).bfloat16()]
    faulty = scaled(norm_kernel(torch.float32, torch.float32), 1.2)
    first, second = (compare(rms_norm, inputs, candidate=faulty).to_dict() for _ in range(2))
    assert first == second and first["verdict"] == "wrong"


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    "norm", [F.instance_norm, lambda x: F.batch_norm(x, None, None, None, None, True)]
)
def test_a_bias_before_a_norm_has_a_gradient_of_exactly_zero(norm, dtype):
    def model(x, bias):
        return norm(x + bias[:, None])

    def uncancelled(x, bias):
        return model(x, bias) + (bias - bias.detach())[:, None]

    op, inputs = from_torch(model), [randn(4, 4, 200).to(dtype), randn(4, seed=1).to(dtype)]
    report = compare(op, inputs, candidate=model)
    assert report.ok and report.power < 0.2, report
    assert [found.wrt for found in compare(op, inputs, candidate=uncancelled).findings] == [1]


def test_a_layer_norm_over_one_element():
    assert not compare("layer_norm", [randn(5, 1), randn(1, seed=1), randn(1, seed=2)]).findings


def test_probabilities_may_be_recomputed_from_a_large_log_sum_exp():
    def sound(x):
        return (x - x.logsumexp(-1, keepdim=True)).exp()

    assert_tells_apart(jax.nn.softmax, [randn(8, 32) + 300], sound, 0, 1.001)


def test_a_long_product_in_which_a_few_terms_dominate_each_element():
    a, b = (randn(384, 384, seed=k) * (4 * randn(384, 384, seed=k + 2)).exp() for k in (0, 1))
    report = compare("matmul", [a, b])
    assert report.ok, report


@pytest.mark.parametrize("seed", range(3))
def test_long_runs_of_equal_terms_that_cancel_in_a_sum(seed):
    def pooled(x):
        return F.group_norm(x, 4, torch.ones(8), torch.zeros(8)).mean((2, 3))

    x = randn(4, 8, 40, 40, seed=seed).contiguous(memory_format=torch.channels_last)
    assert_tells_apart(from_torch(pooled), [x], pooled, 0, 1.001)


def test_a_gradient_that_cancels_under_a_constant_cotangent_may_use_other_algebra():
    def sinkhorn(x):
        m = x.exp()
        for _ in range(10):
            m = m / m.sum(-1, keepdim=True)
            m = m / m.sum(-2, keepdim=True)
        return m

    def in_logs(x):
        v = torch.zeros_like(x[:, :1])
        for _ in range(10):
            u = -(x + v).logsumexp(-1, keepdim=True)
            v = -(x + u).logsumexp(-2, keepdim=True)
        return (x + u + v).exp()

    assert_tells_apart(from_torch(sinkhorn), [randn(512, 4, 4)], in_logs, 0, 1.001)


def test_a_softmax_over_a_large_vocabulary_loses_its_smallest_terms():
    """Every row's sum is too small, so the mean over the rows does not average that out."""
    torch.manual_seed(0)
    logits, labels = torch.randn(8, 2**16) - 18, torch.ones(8, dtype=torch.long)
    logits[:, 0] = 0
    lost = logits.log_softmax(1)[:, 0] - logits.double().log_softmax(1)[:, 0]
    assert lost.min() > 200 * 2**-24
    loss = lambda x: F.cross_entropy(x, labels)  # noqa: E731
    report = compare(from_torch(loss), [logits])
    assert report.ok and report.power < 1e-3, str(report)


@pytest.mark.slow
@pytest.mark.parametrize("gap", [18, 20])
def test_an_output_layer_may_magnify_what_a_softmax_loses(gap):
    """Its rows share a large part, as GPT-2's do, which cancels only if the softmax sums to 1."""
    torch.manual_seed(0)
    bias, weight = torch.randn(2**16) - gap, 1 + torch.randn(2**16) / 1000
    bias[0], weight[1], labels = 0, 1.005, torch.ones(32, dtype=torch.long)

    def loss(x):  # It has no matrix product, whose own allowance would cover the softmax's loss.
        return F.cross_entropy(x[:, None] * weight + bias, labels)

    def in_four_partial_sums(g, y, x):  # As a CPU with 128-bit vectors adds them.
        logits = (x[:, None] * weight + bias).detach()
        terms = (logits - logits.amax(1, keepdim=True)).exp()
        totals = terms.numpy().reshape(32, -1, 4).cumsum(1)[:, -1].sum(1, keepdims=True)
        mean = (terms / torch.from_numpy(totals)).double() @ weight.double()
        return g / 32 * (mean - weight[labels]).float()

    x = torch.randn(32)
    for sound in loss, kernel(loss, in_four_partial_sums):
        assert_tells_apart(from_torch(loss), [x], sound, 0, 1.3)


@pytest.mark.parametrize("side", ["left", "right"])
def test_a_long_product_may_drop_the_tail_of_a_softmax(side):
    torch.manual_seed(0)
    scores, values = torch.randn(2**14) / 10, 1 + torch.randn(2**14, 4) / 10
    scores[0] = 18

    def definition(p):
        return p @ values if side == "left" else values.T @ p

    def in_turn(p):  # One running sum, as in a matrix product's inner loop.
        return torch.from_numpy((p[:, None] * values).numpy().cumsum(0)[-1])

    p = scores.softmax(0)
    assert (in_turn(p) / (p.double() @ values.double()) < 1 - 1e-4).all()
    sound = kernel(in_turn, lambda g, y, p: values @ g)
    assert_tells_apart(from_torch(definition), [p], sound, 0, 1.0001)


def test_a_large_element_whose_partner_is_zero_widens_no_product():
    torch.manual_seed(0)
    x, weight = torch.rand(2, 8192), torch.rand(8192, 2)
    x[:, 0], weight[0] = 1e9, 0

    def definition(x):
        return (x @ weight) ** 2

    assert_tells_apart(from_torch(definition), [x], definition, 0, 1.001)


def test_a_long_complex_sum_may_drop_small_terms():
    x = torch.full((20_000, 2), 2e-8, dtype=torch.complex64)
    x[0] = 1
    in_turn = kernel(
        lambda x: torch.from_numpy(x.numpy(force=True).sum(0)), lambda g, y, x: g.expand_as(x)
    )
    assert compare(from_torch(lambda x: x.sum(0)), [x], candidate=in_turn).ok


@pytest.mark.slow
@pytest.mark.parametrize("rolled", [True, False])
def test_the_bound_of_a_crf_does_not_double_at_every_step(rolled):
    moves = 4 * randn(3, 3, seed=1)

    def definition(scores):
        def advance(alpha, row):
            return jax.nn.logsumexp(alpha[:, None] + moves.numpy(), 0) + row, None

        if rolled:
            return jax.lax.scan(advance, scores[0], scores[1:])[0]
        return reduce(lambda alpha, row: advance(alpha, row)[0], scores)

    def sound(scores):
        return reduce(lambda alpha, row: (alpha[:, None] + moves).logsumexp(0) + row, scores)

    assert_tells_apart(definition, [20 * randn(70, 3)], sound, 0, 1.01)


@pytest.mark.slow
def test_a_ctc_loss_may_use_the_forward_backward_algorithm():
    """With confident predictions one path dominates, and autodiff would be far more accurate."""
    torch.manual_seed(0)
    logits, labels = 18 * torch.rand(120, 4, 8) - 9, torch.randint(1, 8, (4, 30))

    def loss(x):
        return F.ctc_loss(x.log_softmax(-1), labels, [120] * 4, [30] * 4, reduction="sum")

    assert_tells_apart(from_torch(loss), [logits], loss, 0, 1.01)


@pytest.mark.parametrize("seed", range(3))
def test_a_sum_of_equal_terms_with_zeros_between(seed):
    """The bias gradient of a convolution before a ReLU and an average pool is such a sum."""
    torch.manual_seed(seed)
    x, weight, bias = torch.randn(4, 3, 32, 32), torch.randn(8, 3, 3, 3), torch.zeros(8)
    cotangent = torch.randn(4, 8, 1, 1) * (torch.rand(4, 8, 30, 30) < 0.5)
    report = compare("conv2d", [x, weight, bias], wrt=2, cotangents=[cotangent])
    assert report.ok and report.power < 1e-3, str(report)
