"""Sound kernels that a search once blamed, each beside a faulty one that must still fail."""

import math

import jax.numpy as jnp
import numpy as np
import pytest
import torch
import torch.nn.functional as F

import gradoracle

MASKED = torch.tensor([[-math.inf, -math.inf, -math.inf, 1.0], [1.0, 2.0, 3.0, 4.0]])


@pytest.mark.parametrize(
    ("op", "params"),
    [("top_k", {"k": 3}), ("kthvalue", {"k": 1}), ("cummax", {}), ("cummin", {}), ("min", {})],
)
def test_equal_infinities_tie(op, params):
    assert gradoracle.compare(op, [MASKED], params=params).ok


def test_a_tie_of_infinities_gets_one_gradient_in_all():
    class Least(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return x.min()

        @staticmethod
        def backward(ctx, grad):
            return grad * (ctx.saved_tensors[0] == -math.inf)

    assert gradoracle.compare("min", [MASKED], candidate=Least.apply).verdict == "wrong"


def test_a_float16_tie_may_go_to_either_input():
    inputs = [torch.tensor([2.0, 1.0]).half(), torch.tensor([2.0, 3.0]).half()]
    assert gradoracle.compare("fmax", inputs).ok


def test_a_float16_sigmoid_may_vanish_only_where_its_exponential_overflows():
    def sigmoid(cut):
        class Sigmoid(torch.autograd.Function):
            @staticmethod
            def forward(ctx, x):
                ctx.save_for_backward(y := (x > cut) / (1 + (-x).exp()))
                return y

            @staticmethod
            def backward(ctx, grad):
                return grad * ctx.saved_tensors[0] * (1 - ctx.saved_tensors[0])

        return Sigmoid.apply

    x = torch.linspace(-18, 3, 300).half()
    assert gradoracle.compare("sigmoid", [x], candidate=sigmoid(-20)).ok
    assert gradoracle.compare("sigmoid", [x], candidate=sigmoid(-10)).findings
    assert gradoracle.compare("sigmoid", [x], candidate=sigmoid(-20), strict=True).findings


@pytest.mark.parametrize("op", ["hardswish", "quick_gelu"])
def test_overflow_at_the_very_top_is_not_blamed(op):
    options = {"shapes": ["200"], "framework": "torch", "remember": False}
    assert gradoracle.search(op, examples=40, **options).ok


def test_a_sine_of_a_huge_rounded_argument_may_be_anything():
    x = torch.tensor([2.0**66])
    assert not gradoracle.compare("sinc", [x.numpy()], framework="jax").findings
    assert gradoracle.compare("sin", [x], candidate=lambda x: (x * 1.001).sin()).findings


@pytest.mark.parametrize("op", ["softmax", gradoracle.from_torch(lambda x: x.softmax(-1))])
def test_a_backward_stable_kernel_is_not_blamed_at_a_large_mean(op):
    options = {"shapes": ["2 9"], "framework": "torch", "remember": False, "examples": 30}
    assert gradoracle.search(op, lambda x: (x - x.logsumexp(-1, True)).exp(), **options).ok
    assert gradoracle.search(op, lambda x: x.exp() / x.exp().sum(-1, True), **options).findings


def test_a_one_pass_variance_is_blamed_at_a_large_mean():
    def norm(x):
        mean = x.mean(-1, True)
        return (x - mean) / ((x * x).mean(-1, True) - mean * mean + 1e-5).abs().sqrt()

    options = {"shapes": ["2 64"], "framework": "torch", "remember": False, "examples": 1}
    assert gradoracle.search("layer_norm", norm, domain=(299, 301), **options).findings
    assert gradoracle.search("layer_norm", domain=(299, 301), **options).ok


def test_an_overflow_far_below_the_top_is_blamed():
    def gelu(x):  # The square overflows float16 from 256 on, and the gradient is then NaN.
        inner = math.sqrt(2 / math.pi) * x.float() * (1 + 0.044715 * x.half().square().float())
        return (x.float() * (1 + inner.tanh()) / 2).to(x.dtype)

    options = {"shapes": ["8"], "framework": "torch", "remember": False, "dtypes": "bfloat16"}
    definition = gradoracle.from_torch(lambda x: F.gelu(x, approximate="tanh"))
    assert gradoracle.search(definition, gelu, domain=(300, 400), examples=1, **options).findings


def doubled(function):
    """The same value, with twice the gradient."""
    return lambda x: 2 * function(x) - function(x).detach()


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_a_pseudo_inverse_may_drop_a_singular_value(dtype):
    a = torch.outer(torch.tensor([1, 2, 3, 4.0]), torch.tensor([1, 0.5, -1])).to(dtype)
    for op in ("pinv", lambda a: jnp.linalg.pinv(a)):
        assert not gradoracle.compare(op, [a], candidate=torch.linalg.pinv).findings
    definition = gradoracle.from_torch(torch.linalg.pinv)  # It knows the rank that PyTorch chose.
    assert gradoracle.compare(definition, [a]).ok
    assert gradoracle.compare(definition, [a], candidate=doubled(torch.linalg.pinv)).findings


def test_complex_singular_values():
    options = {"shapes": ["n m"], "framework": "torch", "remember": False, "examples": 30}
    options |= {"dtypes": ["complex64", "complex128"], "sizes": dict.fromkeys("nm", (1, 7, 64))}
    assert gradoracle.search("svdvals", **options).ok
    assert gradoracle.search("svdvals", doubled(torch.linalg.svdvals), **options).findings


@pytest.mark.parametrize("op", ["inv", "slogdet", "cholesky", "qr", "eigh", "svd", "pinv"])
def test_linear_algebra_at_size_64(op):
    a = torch.randn(64, 64, generator=torch.Generator().manual_seed(0))
    if op in ("cholesky", "eigh", "pinv"):
        a = a @ a.T / 64 + torch.eye(64)
    for x in (a, a.double()):
        assert gradoracle.compare(op, [x], mode="both").ok


@pytest.mark.parametrize(
    ("old", "new"), [(100, 333), (300, 77), pytest.param(1000, 3000, marks=pytest.mark.slow)]
)
def test_interpolation_weights_may_be_constants(old, new):
    position = np.clip((np.arange(new) + 0.5) * old / new - 0.5, 0, old - 1)
    matrix = np.maximum(1 - abs(position - np.arange(old)[:, None]), 0)
    low, weight = position.astype(int), position % 1
    x = torch.randn(1, 2, old, generator=torch.Generator().manual_seed(0))

    def kernel(x):
        return F.interpolate(x.float(), new, mode="linear").to(x.dtype)

    def gathered(x):
        return x[..., low] * (1 - weight) + x[..., np.minimum(low + 1, old - 1)] * weight

    for op in (lambda x: x @ matrix, gathered):
        for y, factor in ((x, 1.001), (x.bfloat16(), 1.1)):
            assert gradoracle.compare(op, [y], candidate=kernel).ok
            assert gradoracle.compare(op, [y], candidate=lambda x, s=factor: s * kernel(x)).findings


def test_other_constants_are_exact():
    blur = sum(np.eye(1000, k=k) * w for k, w in enumerate([0.3, 0.5, 0.2]))[:-2]
    x, matrix = torch.ones(1000), torch.tensor(blur).float()
    assert gradoracle.compare(lambda x: blur @ x, [x], candidate=lambda x: matrix @ x).ok
    assert gradoracle.compare(
        lambda x: blur @ x, [x], candidate=lambda x: matrix @ x * 1.00001
    ).findings


@pytest.mark.parametrize(("op", "sign"), [("sinh", -1), ("cosh", 1)])
def test_a_hyperbolic_function_may_round_its_exponent(op, sign):
    def kernel(x):
        return (x * math.log2(math.e) - 1).exp2() + sign * (-x).exp() / 2

    x = torch.linspace(40, 80, 200)
    assert gradoracle.compare(op, [x], candidate=kernel).ok
    assert gradoracle.compare(op, [x], candidate=lambda x: kernel(x) * 1.0001).findings


def test_the_curvature_of_logaddexp_may_come_from_a_rounded_slope():
    def kernel(a, b):  # The slope for b is 1 less the sigmoid that is the slope for a.
        return b + Softplus.apply(a - b)

    class Softplus(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return F.softplus(x)

        @staticmethod
        def backward(ctx, grad):
            return grad * ctx.saved_tensors[0].sigmoid()

    inputs, options = [torch.linspace(1, 50, 99), torch.zeros(99)], {"order": 2, "wrt": 1}
    assert gradoracle.compare("logaddexp", inputs, candidate=kernel, **options).ok
    report = gradoracle.compare("logaddexp", inputs, candidate=kernel, strict=True, **options)
    assert 2 in [found.order for found in report.findings]


@pytest.mark.parametrize("op", ["var", "std"])
@pytest.mark.parametrize("seed", [0, 15, 53])
def test_the_tangent_of_a_variance_need_not_be_centred(op, seed):
    x = torch.tensor(np.random.default_rng(seed).normal(size=(4, 3)), dtype=torch.float32)
    options = {"params": {"axis": 0}, "order": 2, "mode": "forward", "seed": seed}
    assert gradoracle.compare(op, [x], **options).ok
    off = doubled(lambda x: getattr(x, op)(0))
    assert gradoracle.compare(op, [x], candidate=lambda x, **_: off(x), **options).findings


@pytest.mark.parametrize(
    ("op", "inputs"),
    [("power", [[0.25 + 0.25j, 64 + 38j], [20 + 20j, -18 - 140j]]), ("exp2", [[80 + 372j, 1j]])],
)
def test_a_complex_power_may_round_its_exponent(op, inputs):
    tensors, kernel = list(map(torch.tensor, inputs)), torch.pow if op == "power" else torch.exp2
    assert gradoracle.compare(op, tensors).ok
    assert gradoracle.compare(op, tensors, candidate=lambda *z: kernel(*z) * 1.001).findings
