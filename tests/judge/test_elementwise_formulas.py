"""The formulas that kernel authors use pass, and a small fault in each does not."""

import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax, nn

from gradoracle import compare, define

torch = pytest.importorskip("torch")
F = torch.nn.functional

DTYPES = [torch.bfloat16, torch.float16, torch.float32, torch.float64]
POINTS = np.concatenate([np.linspace(-9, 9, 240), [-1e-4, 1e-4, 1e-2, 4.6]])
ROOT_HALF, GELU = 0.5**0.5, (2 / np.pi) ** 0.5


def kernel(forward, slope):
    """A kernel whose backward is `slope(x, y)`, all in the input's dtype."""

    class Kernel(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x, y := forward(x))
            return y

        @staticmethod
        def backward(ctx, grad):
            return grad * slope(*ctx.saved_tensors)

    return lambda x, **_: Kernel.apply(x)


def mish_slope(x, _):
    t = F.softplus(x).tanh()
    return t + x * x.sigmoid() * (1 - t * t)


def rational_mish(x):
    n = x.double().exp() * (x.double().exp() + 2)
    return (x * n / (n + 2)).to(x.dtype)


def tanh_by_sigmoid(x):
    wide = x.to(torch.promote_types(x.dtype, torch.float32))
    return (2 * (2 * wide).sigmoid() - 1).to(x.dtype)


def own_gelu(x):
    return 0.5 * x * (1 + lax.erf(x * ROOT_HALF))


def erf_gelu(x, **_):
    return 0.5 * x * (1 + torch.erf(x * ROOT_HALF))


SOUND = {
    "softplus": ("softplus", F.softplus),
    "softplus from output": ("softplus", kernel(F.softplus, lambda _, y: -torch.expm1(-y))),
    "softplus by sigmoid": (nn.softplus, kernel(F.softplus, lambda x, _: x.sigmoid())),
    "softplus as logaddexp": (lambda x: jnp.logaddexp(x, 0), F.softplus),
    "log_sigmoid": ("log_sigmoid", kernel(F.logsigmoid, lambda x, _: 1 - x.sigmoid())),
    "log_sigmoid from output": (nn.log_sigmoid, kernel(F.logsigmoid, lambda _, y: 1 - y.exp())),
    "silu from output": ("silu", kernel(F.silu, lambda x, y: y + x.sigmoid() * (1 - y))),
    "silu by division": (nn.silu, lambda x: (x / (1 + torch.exp(-x.double()))).to(x.dtype)),
    "own sigmoid": (lambda x: 1 / (1 + jnp.exp(-x)), torch.sigmoid),
    "own sigmoid, mirrored": (lambda x: 1 / (1 + jnp.exp(-x)), lambda x: 1 / (1 + (-x).exp())),
    "own silu": (lambda x: x * jnp.reciprocal(jnp.exp(-x) + 1), F.silu),
    "own softplus": (lambda x: jnp.log1p(jnp.exp(x)), F.softplus),
    "mish": ("mish", kernel(F.mish, mish_slope)),
    "rational mish": (nn.mish, rational_mish),
    "gelu by erf": ("gelu", erf_gelu),
    "own gelu": (own_gelu, erf_gelu),
    "gelu by tanh": (nn.gelu, lambda x: 0.5 * x * (1 + (GELU * (x + 0.044715 * x**3)).tanh())),
    "tanh by sigmoid": ("tanh", tanh_by_sigmoid),
    "elu from output": ("elu", kernel(F.elu, lambda x, y: torch.where(x > 0, 1, y + 1))),
    "power from output": (
        lambda x: jnp.abs(x) ** 1.5,
        kernel(lambda x: x.abs() ** 1.5, lambda x, y: 1.5 * y / x),
    ),
}


@pytest.mark.parametrize("name", SOUND)
def test_sound_formulas_pass_and_faults_in_them_do_not(name):
    op, candidate = SOUND[name]
    op = op if isinstance(op, str) else define(lambda x, function=op: function(x))
    for dtype in DTYPES:
        report = compare(op, [torch.tensor(POINTS).to(dtype)], candidate=candidate, order=2)
        assert report.ok, str(report)

    def faulty(x, **params):
        y = candidate(x, **params)
        return y + 1e-4 * (y - y.detach())

    assert not compare(op, [torch.tensor(POINTS).float()], candidate=faulty, order=2).ok


@pytest.mark.parametrize(
    ("name", "x"),
    [("gelu by erf", -9.0), ("own gelu", -9.0), ("tanh by sigmoid", 1e-6), ("log_sigmoid", 30.0)],
)
def test_strict_refuses_a_formula_that_cancels(name, x):
    op, candidate = SOUND[name]
    assert compare(op, [torch.tensor([x, 0.5])], candidate=candidate).ok
    assert compare(op, [torch.tensor([x, 0.5])], candidate=candidate, strict=True).findings
