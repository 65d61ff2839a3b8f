"""`gradcheck` as a replacement for PyTorch's, and for JAX functions and pytrees."""

import collections
import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
import torch.nn.functional as F

import gradoracle
from gradoracle import gradcheck, gradgradcheck
from tests.kernels import DTYPES, kernel, tampered


def leaf(*shape, dtype=torch.float32):
    generator = torch.Generator().manual_seed(sum(shape))
    return torch.randn(*shape, generator=generator).to(dtype).requires_grad_()


def sine(factor):
    return kernel(torch.sin, lambda g, _, x: factor * g * x.cos())


@pytest.mark.parametrize("dtype", DTYPES)
def test_the_forward_is_the_definition(dtype):
    x = leaf(256, dtype=dtype)
    assert len(str(gradcheck(sine(1), (x,))).splitlines()) == 2
    with pytest.raises(gradoracle.GradientError, match="scale"):
        gradcheck(sine(1.1), (x,))
    assert x.grad is None


def test_a_reference_checks_the_forward_too():
    assert gradcheck(sine(1), leaf(8), reference=torch.sin).ok
    report = gradcheck(sine(1), leaf(8), reference=torch.tanh, raise_exception=False)
    assert report.findings[0].cause == "forward"


def test_other_arguments_arrive_as_they_are():
    def function(x, bias, mode, axis, dtype, sizes, *, weight, eps):
        assert (bias, mode, dtype, sizes, eps) == (None, "tanh", torch.float32, [4, 8], 0.5)
        assert type(axis) is int
        return F.gelu(x * tampered(torch.clone, torch.neg)(weight), approximate=mode).softmax(axis)

    inputs, kwargs = (leaf(4, 8), None, "tanh", 0, torch.float32, [4, 8]), {"eps": 0.5}
    report = gradcheck(
        function, inputs, kwargs={"weight": leaf(8), **kwargs}, raise_exception=False
    )
    assert [finding.name for finding in report.findings] == ["weight"]
    assert "gradient for weight: wrong" in str(report)
    assert gradcheck(function, inputs, kwargs={"weight": leaf(8).detach(), **kwargs}).ok


def test_pytorchs_options():
    report = gradcheck(torch.sin, leaf(4), eps=1e-6, atol=1e-4, check_forward_ad=True, masked=False)
    assert not report.notes
    assert {check.mode for check in report.checks if check.order} == {"forward", "reverse"}
    only = gradcheck(torch.sin, leaf(4), check_forward_ad=True, check_backward_ad=False)
    assert {check.mode for check in only.checks if check.order} == {"forward"}
    with pytest.raises(TypeError, match="no option 'dim'"):
        gradcheck(torch.softmax, leaf(4), dim=0)
    with pytest.raises(ValueError, match="requires grad"):
        gradcheck(torch.sin, torch.ones(3))


def test_order_two():
    flat = kernel(torch.sin, lambda g, _, x: g * x.detach().cos())
    assert gradgradcheck(sine(1), leaf(8), (torch.linspace(1, 2, 8),), check_fwd_over_rev=False)
    assert gradcheck(flat, leaf(8)).ok
    assert {f.order for f in gradgradcheck(flat, leaf(8), raise_exception=False).findings} == {2}


def test_a_hidden_write_is_wrong_unless_allowed():
    def backward(g, _, x):
        return x.data.cos_() * g

    report = gradcheck(kernel(torch.sin, backward), leaf(8), raise_exception=False)
    assert report.verdict == "wrong" and "in-place" in str(report)
    assert gradcheck(kernel(torch.sin, backward), leaf(8), in_place=True).ok


def test_running_statistics_may_be_updated():
    mean, variance = torch.zeros(3), torch.ones(3)
    assert gradcheck(F.batch_norm, (leaf(8, 3), mean, variance, leaf(3), None, True)).ok
    assert not mean.any()


@pytest.mark.parametrize("rule", ["vjp", "jvp"])
def test_custom_rules_in_jax_are_ignored(rule):
    def check(factor):
        if rule == "vjp":
            inner = jax.custom_vjp(lambda x: jax.nn.softplus(x))
            inner.defvjp(lambda x: (inner(x), x), lambda x, g: (factor * g * jax.nn.sigmoid(x),))
        else:
            inner = jax.custom_jvp(lambda x: jax.nn.softplus(x))
            inner.defjvps(lambda t, _, x: factor * t * jax.nn.sigmoid(x))

        def outer(x, axis):
            return jax.lax.map(jax.jit(inner), x).sum(axis)

        return gradcheck(outer, (jnp.linspace(-2, 2, 12).reshape(3, 4), 0), raise_exception=False)

    assert check(1).ok and check(1.01).verdict == "wrong"


@jax.custom_vjp
def doubled(x):
    return x


doubled.defvjp(lambda x: (x, None), lambda _, g: (2 * g,))
Pair = collections.namedtuple("Pair", "w b")


@dataclasses.dataclass(frozen=True)
class Layer:
    w: jax.Array
    b: jax.Array
    name: str = "dense"


@pytest.mark.parametrize(
    ("pack", "unpack", "path"),
    [
        (lambda w, b: {"w": w, "rest": [None, b]}, lambda p: (p["w"], p["rest"][1]), "['rest'][1]"),
        (lambda w, b: (w, b), tuple, "[1]"),
        (Pair, tuple, ".b"),
        (Layer, lambda p: (p.w, p.b), ".b"),
    ],
)
def test_findings_name_a_leaf_by_its_path(pack, unpack, path):
    def layer(params, x, mode, change=lambda b: b):
        w, b = unpack(params)
        return getattr(jnp, mode)(x @ w + change(b))

    inputs = [pack(jnp.eye(3, 2), jnp.ones(2)), jnp.linspace(-1, 1, 3), "tanh"]
    assert gradoracle.compare(layer, inputs, candidate=layer).checked == 2 + 6 + 2 + 3

    def faulty(*inputs):
        return layer(*inputs, doubled)

    report = gradoracle.compare(layer, inputs, candidate=faulty)
    assert [finding.name for finding in report.findings] == [f"input 0{path}"]
    assert gradoracle.compare(layer, inputs, candidate=faulty, wrt=1).ok


def test_none_stands_for_an_absent_argument_of_the_catalogue():
    def shifted(x, weight, bias):
        return F.layer_norm(x, [4], weight, tampered(torch.clone, torch.neg)(bias))

    report = gradoracle.compare("layer_norm", [leaf(3, 4), None, leaf(4)], candidate=shifted)
    assert [finding.name for finding in report.findings] == ["input 2"]
    assert gradoracle.compare("linear", [leaf(3, 4), leaf(2, 4), None]).ok


def test_a_list_of_rows_is_still_one_array():
    found = gradoracle.reference(lambda x: x.T**2, [[np.ones(3), np.arange(3.0)]])
    np.testing.assert_array_equal(found.grad(), [[2, 2, 2], [0, 2, 4]])


def test_an_equinox_model():
    equinox = pytest.importorskip("equinox")
    model, x = equinox.nn.MLP(3, 2, 4, 1, jnp.tanh, key=jax.random.key(0)), jnp.linspace(-1, 1, 3)

    def faulty(model, x):
        return equinox.tree_at(lambda m: m.layers[1].bias, model, replace_fn=doubled)(x)

    assert gradcheck(lambda model, x: model(x), (model, x)).ok
    report = gradcheck(faulty, (model, x), raise_exception=False)
    assert [finding.name for finding in report.findings] == ["input 0.layers[1].bias"]


def test_flax_models():
    linen, nnx = (pytest.importorskip(f"flax.{name}") for name in ("linen", "nnx"))
    model, x = linen.Dense(2), jnp.linspace(-1, 1, 6).reshape(2, 3)
    report = gradcheck(model.apply, (model.init(jax.random.key(0), x), x))
    assert "input 0['params']['kernel']" in {check.name for check in report.checks}
    report = gradcheck(lambda model, x: model(x), (nnx.Linear(3, 2, rngs=nnx.Rngs(0)), x))
    assert report.checked == 4 + 6 + 2 + 6


@pytest.mark.parametrize(
    ("func", "options", "message"),
    [
        (sine(1).__self__, {}, r"func must be a function, not the autograd.Function .*\.apply"),
        (torch.nn.Tanh, {}, "the class Tanh; for a module, pass an instance"),
        (leaf(3).sin(), {}, "func must be a function, not an array"),
        (torch.sin, {"reference": leaf(3).sin()}, "reference must be a function, not an array"),
        (torch.sin, {"ref": torch.sin}, "did you mean 'reference'"),
    ],
)
def test_a_first_mistake_is_explained(func, options, message):
    with pytest.raises(TypeError, match=message):
        gradcheck(func, leaf(3), **options)


def test_a_function_that_takes_a_gradient_itself():
    def force(x):
        return torch.autograd.grad(x.sin().sum(), x, create_graph=True)[0]

    x = torch.linspace(-1, 1, 8, requires_grad=True)
    assert gradcheck(force, (x,), reference=torch.cos)
    assert gradcheck(force, (x,))
    assert not gradcheck(force, (x,), reference=torch.sin, raise_exception=False)
