"""`from_torch` gives a PyTorch function's own derivatives. Autograd in float64 is the witness."""

import dataclasses
import subprocess
import sys

import jax.numpy as jnp
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

import gradoracle
from gradoracle import from_torch, testing
from tests.kernels import kernel, tampered


def randn(*shape, dtype=torch.float64):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(len(shape)), dtype=dtype)


def writes_through_views(x):
    y = x * 2
    row, column = y[1], y.t()[2]
    row.mul_(x[0])
    y[::2, 1::4] += x[1, :2].sin()
    y.diagonal().exp_()
    return y.sum(0) * row, column


def fills_a_buffer(x):
    out = torch.empty(6, 4, dtype=x.dtype).t()
    for t in range(4):
        out[t] = x[t].cumsum(0) * (out[t - 1].clone() if t else 1)
    return out


def straight_through(x):
    y = x * 3
    with torch.no_grad():
        y.round_()
    z = x.sin()
    z.data.clamp_(-0.5, 0.5)
    return y * x + z * z


def stops(x):
    with torch.no_grad():
        scale, row = x.abs().max(), x[0]
    cut = x.cos()
    cut.detach_()
    leaf = x.detach().requires_grad_()
    return x * scale + x.detach() * x.data * x + x / x.sum().item() + row * cut * leaf.t().t()


def complex_views(x):
    z = torch.view_as_complex((x * 1).reshape(4, 3, 2))
    z.imag.mul_(z.real.detach().clone())
    return torch.view_as_real(z.conj().resolve_conj() * z.mH.sum()), torch.fft.hfft(x)


def penalty(x):
    (slope,) = torch.autograd.grad(
        F.gelu(x @ x.t()).softmax(-1).square().sum(), x, create_graph=True
    )
    return slope.square()


def routed(x):
    top, chosen = x.topk(2, sorted=False)
    rows, slots = torch.where(chosen == 1)
    return torch.zeros_like(x).index_add(0, rows, x[rows] * top[rows, slots, None]), x[x > 0]


def checkpointed(x):
    return checkpoint(lambda y: y * y.detach().sin(), x, use_reentrant=True)


FUNCTIONS = [
    writes_through_views,
    fills_a_buffer,
    straight_through,
    stops,
    complex_views,
    penalty,
    routed,
    checkpointed,
    lambda x: x.unfold(1, 3, 2).sum(-1) * x.expand(2, 4, 6).flip(1)[..., 1:3],
    lambda x: x.sin() if x.sum() > 0 else x.cos(),
    lambda x: x + (torch.special.bessel_j0(x) - x).detach() * x,
    lambda x: kernel(lambda a, b: a * b, lambda g, _, a, b: (g * b, g * a))(x.detach(), x),
    lambda x: torch.vmap(torch.dot)(x, x.exp()),
    lambda x: F.interpolate(x[None, None], scale_factor=0.7, mode="bicubic", antialias=True),
    lambda x: torch.sparse.mm(torch.eye(4, dtype=x.dtype).flip(0).to_sparse(), x),
]


@pytest.mark.parametrize("function", FUNCTIONS, ids=lambda function: function.__name__)
def test_reference_agrees_with_autograd(function):
    x = randn(4, 6).requires_grad_()
    result = function(x.clone())
    outputs = result if isinstance(result, tuple) else (result,)
    sum(y.sum() for y in outputs).backward()
    found = gradoracle.reference(from_torch(function), [x])
    values = found.value if isinstance(result, tuple) else [found.value]
    for value, y in zip(values, outputs, strict=True):
        np.testing.assert_allclose(value, y.detach(), atol=1e-12)
    np.testing.assert_allclose(found.grad(), x.grad, atol=1e-11)


@torch.library.custom_op("gradoracle_tests::cube", mutates_args=())
def cube(x: torch.Tensor) -> torch.Tensor:
    return torch.mul(x.detach().square(), x, out=torch.empty_like(x))


cube.register_autograd(lambda ctx, grad: grad)


@pytest.mark.parametrize(
    "function", [cube, kernel(lambda x: x.data.clone().pow_(3).view(-1), lambda g, *_: g)]
)
def test_a_custom_backward_is_ignored(function):
    x = randn(5)
    found = gradoracle.reference(from_torch(function), [x], order=2)
    np.testing.assert_allclose([found.grad(1), found.grad(2)], [3 * x**2, 6 * x])


def test_each_call_follows_its_own_branch_and_closure():
    factor = [2.0]
    op = from_torch(lambda x: factor[0] * (x.sin() if x.sum() > 0 else x.exp()))
    assert gradoracle.reference(op, [[0.5]]).grad() == pytest.approx(2 * np.cos(0.5))
    assert gradoracle.reference(op, [[-0.5]]).grad() == pytest.approx(2 * np.exp(-0.5))
    factor[0] = 3.0
    assert gradoracle.reference(op, [[-0.5]]).grad() == pytest.approx(3 * np.exp(-0.5))


def test_it_has_pytorchs_meaning():
    def plain(x):
        return (x - x.mean()) / x.std()

    x, op = randn(9, dtype=torch.float32), from_torch(plain)
    assert gradoracle.compare(op, [x], order=2, mode="both").ok
    assert not gradoracle.compare(op, [x], candidate=tampered(plain, lambda g: 1.001 * g))
    in_jax = gradoracle.compare(op, [x.numpy()], candidate=lambda x: (x - x.mean()) / x.std())
    assert in_jax.framework == "jax" and in_jax.verdict == "wrong"


def test_only_a_narrowing_cast_loosens_the_bound():
    def rotated(x):
        return x * (torch.arange(16) / 3).sin()

    x = randn(16)
    widening = gradoracle.compare(
        from_torch(lambda x: x.double().exp() * (x > 9).logical_not().float()), [x]
    )
    assert widening.ok and widening.power < 1e-12
    for narrowing in (lambda x: x.float().exp().double(), rotated):
        report = gradoracle.compare(from_torch(narrowing), [x])
        assert report.ok and 1e-8 < report.power < 1e-4, report


def test_a_cast_inside_a_decomposition_keeps_its_gradient():
    x = randn(4, 6).bfloat16()
    wide = x.double().requires_grad_()
    wide.renorm(2, 0, 0.5).sum().backward()
    found = gradoracle.reference(from_torch(lambda x: x.renorm(2, 0, 0.5)), [x])
    np.testing.assert_allclose(found.grad(), wide.grad, atol=1e-9)


def test_stable_rules_apply():
    found = gradoracle.reference(from_torch(lambda x: 1 / (1 + torch.exp(-x))), [[-800.0, 50.0]])
    np.testing.assert_allclose(found.grad(), [0.0, np.exp(-50)], rtol=1e-12)


@pytest.mark.parametrize("transposed", [False, True])
def test_dropout_draws_one_mask_and_leaves_the_random_state(transposed):
    def dropped(x):
        return F.dropout(x.sin(), 0.3)

    x, state = randn(16, 8, dtype=torch.float32), torch.get_rng_state()
    x = x.t() if transposed else x
    assert gradoracle.compare(from_torch(dropped), [x]).ok
    faulty = tampered(dropped, lambda g: 0.7 * g)
    assert gradoracle.compare(from_torch(dropped), [x], candidate=faulty).verdict == "wrong"
    assert torch.equal(state, torch.get_rng_state())


def test_a_generator_of_ones_own_is_rewound():
    generator = torch.Generator().manual_seed(1)
    op = from_torch(lambda x: x * torch.rand(len(x), generator=generator))
    assert gradoracle.compare(op, [randn(8).float()]).ok
    assert torch.equal(generator.get_state(), torch.Generator().manual_seed(1).get_state())


def test_a_draw_that_has_a_gradient_is_no_constant():
    op = from_torch(lambda x: torch.distributions.Gamma(x.exp(), 1.0).rsample())
    with pytest.raises(ValueError, match="_standard_gamma"):
        gradoracle.compare(op, [randn(8).float()])


def test_axes_and_tuples_of_tensors_arrive_as_they_are():
    op, x = from_torch(lambda x, state, dim: (x * state[0] + state[1]).softmax(dim)), randn(3, 4)
    assert gradoracle.compare(op, [x, (x.sin(), x.cos()), 0]).shapes == ((3, 4),) * 3


def test_outputs_may_be_a_dataclass_or_a_dict():
    @dataclasses.dataclass
    class Output:
        hidden: torch.Tensor
        loss: torch.Tensor
        note: str = "unused"

    op = from_torch(lambda x: Output(x.tanh(), x.square().sum()))
    report = gradoracle.compare(
        op, [randn(5)], candidate=lambda x: {"loss": x @ x, "hidden": x.tanh()}
    )
    assert report.ok and report.checked == 11


def test_integer_outputs_are_compared():
    op, x = from_torch(lambda x: x.max(1)), randn(4, 6)
    assert gradoracle.compare(op, [x]).ok
    report = gradoracle.compare(op, [x], candidate=lambda x: (x.amax(1), x.argmin(1)))
    assert report.verdict == "wrong"


def test_a_loop_over_time():
    def recurrence(decay, x):
        states = [torch.zeros_like(x[0])]
        for t in range(len(x)):
            states.append(decay[t] * states[-1] + x[t])
        return torch.stack(states[1:])

    inputs = [randn(60, 4).sigmoid().float(), randn(60, 4).float()]
    report = gradoracle.compare(from_torch(recurrence), inputs)
    assert report.ok and report.power < 1e-4


def test_fixtures(tmp_path):
    op, x = from_torch(lambda x, *, eps: x * (x.var() + eps).rsqrt()), randn(8).bfloat16()
    path = gradoracle.fixtures.write(tmp_path / "a.safetensors", op, [x], params={"eps": 0.5})
    assert gradoracle.fixtures.verify(path, candidate=op, framework="torch").ok
    faulty = tampered(op, lambda g: 1.3 * g)
    assert gradoracle.fixtures.verify(path, candidate=faulty, framework="torch").verdict == "wrong"
    with pytest.raises(ValueError, match="draws random numbers"):
        gradoracle.fixtures.write(tmp_path / "b.safetensors", from_torch(F.dropout), [x])


@testing.sweep(gradoracle.define(domain=(0.5, 2))(from_torch(lambda x: x.log() * x)), shapes=[(7,)])
def test_a_pytest_sweep(case):
    assert case.check(lambda x: torch.xlogy(x, x), framework="torch").checked == 14


def test_inside_a_jax_definition():
    inner, x = from_torch(lambda x: x.std()), randn(6)
    assert gradoracle.compare(lambda x: jnp.sin(inner(x)), [x], candidate=lambda x: x.std().sin())
    branching = from_torch(lambda x: x if x.sum() > 0 else -x)
    with pytest.raises(ValueError, match="looks at the values"):
        gradoracle.reference(lambda x: 2 * branching(x), [x])


@pytest.mark.parametrize("bare", [torch.sin, lambda x: x.softmax(-1), lambda x: x.sum(dim=0)])
def test_a_bare_pytorch_function_points_to_from_torch(bare):
    with pytest.raises((TypeError, ValueError), match="from_torch"):
        gradoracle.compare(bare, [randn(3)], candidate=bare)


def test_the_names_import_no_pytorch():
    code = "from gradoracle import *; import sys; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
