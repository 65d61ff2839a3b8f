"""A kernel that is wrong only when it is called as training calls it, beside its sound twin.

A write through `.data` stands for a raw store, which the framework does not see.
"""

import itertools
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from torch.utils.checkpoint import checkpoint

import gradoracle
from gradoracle import compare, fixtures
from gradoracle._candidate.plan import subsets
from gradoracle.adapters.torch import Torch
from tests.kernels import DTYPES, causes, randn

X, W = randn(6, 16), randn(5, 16, seed=1)


def function(forward, backward):
    """Join `forward(ctx, *inputs)` and `backward(ctx, *cotangents, *inputs)`."""

    class Kernel(torch.autograd.Function):
        @staticmethod
        def forward(ctx, *inputs):
            ctx.set_materialize_grads(False)
            ctx.save_for_backward(*inputs)
            return forward(ctx, *inputs)

        @staticmethod
        def backward(ctx, *cotangents):
            return backward(ctx, *cotangents, *ctx.saved_tensors)

    return Kernel.apply


def sine(backward):
    return function(lambda ctx, x: x.sin(), lambda ctx, g, x: backward(g, x))


def linear(backward):
    return function(lambda ctx, x, w: x @ w.T, backward)


def row_major(x):
    return x.as_strided(x.shape, torch.empty(x.shape).stride())


MISREADS = {
    "ignores the strides": row_major,
    "guards only the last stride": lambda x: row_major(x if x.stride(-1) == 1 else x.contiguous()),
    "trusts any dense array": lambda x: row_major(x) if x.mT.is_contiguous() else x,
    "ignores the offset": lambda x: (y := x.contiguous()).as_strided(y.shape, y.stride(), 0),
}


@pytest.mark.parametrize("which", ["input", "cotangent"])
@pytest.mark.parametrize("name", MISREADS)
def test_a_misread_layout(name, which):
    read = MISREADS[name]
    faulty = sine(lambda g, x: g * read(x).cos() if which == "input" else read(g) * x.cos())
    (found,) = compare("sin", [X], candidate=faulty).findings
    assert found.cause == "layout" and which in found.probe


def value_under_differentiation(fault):
    def forward(ctx, x):
        return x.sin() * (2 if fault and ctx.needs_input_grad[0] else 1)

    return "sin", [X], function(forward, lambda ctx, g, x: g * x.cos())


def heads_and_tokens_exchanged(fault):
    def backward(g, x):
        return g * (row_major(x) if fault and x.transpose(1, 2).is_contiguous() else x).cos()

    return "sin", [X.reshape(2, 3, 4, 4)], sine(backward)


def unused_output(fault):
    def backward(ctx, g, h, x):
        if fault and h is None:
            return None
        return (0 if g is None else g * x.cos()) + (0 if h is None else 2 * h)

    return lambda x: (jnp.sin(x), 2 * x), [X], function(lambda ctx, x: (x.sin(), 2 * x), backward)


def frozen_input(fault):
    def backward(ctx, g, x, w, b):
        return g @ w, g.T @ x, g.sum(0) if ctx.needs_input_grad[1 if fault else 2] else None

    return "linear", [X, W, W[:, 0].clone()], function(lambda ctx, x, w, b: x @ w.T + b, backward)


def one_tensor_twice(fault, other=X):
    def forward(ctx, a, b):
        ctx.drop = fault and a is b
        return a * b

    kernel = function(forward, lambda ctx, g, a, b: (g * b, None if ctx.drop else g * a))
    return "multiply", [X, other], kernel


def one_tensor_twice_unasked(fault):
    return one_tensor_twice(fault, X + 1)


def state_in_a_global(fault):
    state = {}

    def forward(ctx, x):
        state["slope"] = ctx.slope = x.cos()
        return x.sin()

    return "sin", [X], function(forward, lambda c, g, x: g * (state["slope"] if fault else c.slope))


def reused_output_buffer(fault):
    buffer = torch.empty(X.shape)

    def forward(ctx, x):
        return buffer.copy_(x.sin()).data if fault else x.sin()

    return "sin", [X], function(forward, lambda ctx, g, x: g * x.cos())


def reused_gradient_buffer(fault):
    buffer = torch.empty(W.shape)

    def backward(ctx, g, x, w):
        buffer.copy_(g.T @ x)
        return g @ w, buffer.detach() if fault else buffer.clone()

    return "linear", [X, W], linear(backward)


def cache_filled_without_gradients(fault):
    cache = {}

    def kernel(x):
        if not torch.is_grad_enabled():
            cache[x.data_ptr()] = x.sin()
        elif fault and x.data_ptr() in cache:
            return cache.pop(x.data_ptr()) + 0 * x
        return x.sin()

    return "sin", [X], kernel


def backward_in_float16(fault):
    t = torch.float16 if fault else torch.bfloat16
    kernel = linear(lambda ctx, g, x, w: (g.to(t) @ w.to(t), g.to(t).T @ x.to(t)))
    return "linear", [X.bfloat16(), W.bfloat16()], kernel


def clipped_cotangent(fault):
    return "sin", [X.half()], sine(lambda g, x: (g.clamp(-10, 10) if fault else g) * x.cos())


def batching_rule_of_jax(fault):
    slope = jax.custom_batching.custom_vmap(lambda x, g: g * jnp.cos(x))
    slope.def_vmap(lambda n, _, x, g: ((g[:1].repeat(n, 0) if fault else g) * jnp.cos(x), True))
    f = jax.custom_vjp(lambda x: jnp.sin(x))
    f.defvjp(lambda x: (jnp.sin(x), x), lambda x, g: (slope(x, g),))
    return "sin", [X.numpy()], f


def batching_rule_of_torch(fault):
    class Slope(torch.autograd.Function):
        forward = staticmethod(lambda g, x: g * x.cos())
        setup_context = staticmethod(lambda ctx, inputs, output: None)
        vmap = staticmethod(lambda info, dims, g, x: ((g.flip(0) if fault else g) * x.cos(), 0))

    return "sin", [X], sine(Slope.apply)


def forward_rule_of_jax(fault):
    f = jax.custom_vjp(lambda x: jnp.sin(x))
    f.defvjp(lambda x: (jnp.sin(x) + fault, x), lambda x, g: (g * jnp.cos(x),))
    return "sin", [X.numpy()], f


def frozen_input_in_jax(fault):
    f = jax.custom_vjp(lambda a, b: a * b)
    f.defvjp(
        lambda a, b: (a.value * b.value, (b.value, a.value * (a.perturbed or not fault))),
        lambda saved, g: (g * saved[0], g * saved[1]),
        symbolic_zeros=True,
    )
    return "multiply", [X.numpy(), X.numpy() + 1], f


def workspace_never_cleared(fault):
    total = torch.zeros(X.shape)
    return "sin", [X], sine(lambda g, x: (total if fault else total.zero_()).add_(g * x.cos()) * 1)


FAULTS = {
    value_under_differentiation: "grad-mode",
    forward_rule_of_jax: "grad-mode",
    heads_and_tokens_exchanged: "layout",
    unused_output: "unused-output",
    frozen_input: "frozen-input",
    frozen_input_in_jax: "frozen-input",
    one_tensor_twice: "aliasing",
    one_tensor_twice_unasked: "aliasing",
    state_in_a_global: "interleaving",
    reused_output_buffer: "interleaving",
    reused_gradient_buffer: "accumulation",
    cache_filled_without_gradients: "checkpoint",
    backward_in_float16: "cotangent-scale",
    clipped_cotangent: "cotangent-scale",
    batching_rule_of_jax: "batching",
    batching_rule_of_torch: "batching",
    workspace_never_cleared: "not-repeatable",
}


@pytest.mark.parametrize("make", FAULTS, ids=lambda make: make.__name__)
def test_a_fault_gets_its_own_cause_and_its_twin_passes(make):
    op, inputs, faulty = make(True)
    report = compare(op, inputs, candidate=faulty)
    assert report.verdict == "wrong" and causes(report) == {FAULTS[make]}, report
    assert all(found.probe for found in report.findings)
    assert compare(op, inputs, candidate=make(False)[2]).ok


@pytest.mark.parametrize("factor", [1, 2])
def test_forward_over_reverse(factor):
    class Cosine(torch.autograd.Function):
        forward = staticmethod(lambda x: x.cos())
        backward = staticmethod(lambda ctx, g: -g * ctx.saved_tensors[0].sin())
        jvp = staticmethod(lambda ctx, t: -factor * t * ctx.saved_tensors[0].sin())

        @staticmethod
        def setup_context(ctx, inputs, output):
            ctx.save_for_backward(*inputs)
            ctx.save_for_forward(*inputs)

    class Sine(Cosine):
        forward = staticmethod(lambda x: x.sin())
        backward = staticmethod(lambda ctx, g: g * Cosine.apply(ctx.saved_tensors[0]))
        jvp = staticmethod(lambda ctx, t: t * ctx.saved_tensors[0].cos())

    report = compare("sin", [X], candidate=Sine.apply, order=2, mode="both")
    reverse = {found.cause for found in report.findings if found.mode == "reverse"}
    assert reverse == ({"forward-over-reverse"} if factor == 2 else set()), report


@pytest.mark.filterwarnings("ignore:None of the inputs have requires_grad")
def test_a_reentrant_checkpoint_is_judged_and_leaves_other_gradients_alone():
    scale = torch.ones(16, requires_grad=True)

    def block(fault):
        def silu(x):
            return x * scale * (x.detach() if fault else x).sigmoid()

        return lambda x: checkpoint(silu, x, use_reentrant=True)

    assert compare("silu", [X], candidate=block(False)).ok
    assert compare("silu", [X], candidate=block(True)).verdict == "wrong"
    assert compare("silu", [X], candidate=block(False), order=2).verdict == "unsupported"
    assert scale.grad is None


def keeps_its_slope(ctx, x):
    ctx.slope = x.cos()
    return x.sin()


OVERWRITES = {
    "input 0": sine(lambda g, x: x.data.copy_(g * x.cos()).clone()),
    "the cotangent of output 0": sine(lambda g, x: g.contiguous().data.mul_(x.cos())),
    "what it saved": function(keeps_its_slope, lambda ctx, g, x: ctx.slope.mul_(g)),
}


@pytest.mark.parametrize("what", OVERWRITES)
def test_a_hidden_write_is_a_note_unless_it_is_forbidden(what):
    report = compare("sin", [X], candidate=OVERWRITES[what])
    noted = any(f"overwrites {what} " in note for note in report.notes)
    assert report.ok and (noted or what == "what it saved"), report
    (found,) = compare("sin", [X], candidate=OVERWRITES[what], in_place=False).findings
    assert found.cause == "in-place" and "in_place=True" in found.detail


def test_a_write_that_the_framework_knows_of_is_allowed():
    report = compare("exp", [X], candidate=torch.exp_, in_place=False)
    assert report.ok and not report.notes


def test_a_kernel_may_free_what_it_saved():
    def backward(ctx, g, x):
        gradient = g * ctx.slope
        ctx.slope.untyped_storage().resize_(0)
        return gradient

    assert compare("sin", [X], candidate=function(keeps_its_slope, backward)).ok


def test_a_refusal_is_a_note_and_hides_no_other_probe():
    def kernel(x, w, fault=False):
        assert x.is_contiguous(), "contiguous only"
        return backward_in_float16(fault)[2](x, w)

    inputs = [X.bfloat16(), W.bfloat16()]
    report = compare("linear", inputs, candidate=kernel)
    assert report.ok and "under transposed input 0 the candidate raised" in str(report)
    report = compare("linear", inputs, candidate=lambda x, w: kernel(x, w, True))
    assert causes(report) == {"cotangent-scale"}


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_scaled_cotangents_blame_no_kernel_near_the_ends_of_its_range(dtype):
    info = torch.finfo(dtype)
    top = float(np.log(info.max))
    assert not compare("exp", [torch.linspace(-top, top - 1, 50).to(dtype)]).findings
    assert not compare("prod", [torch.tensor([8 * info.tiny, 0.5, 3.0], dtype=dtype)]).findings


def test_a_cast_to_float16_is_no_fault_of_scale_if_the_definition_has_it_too():
    def definition(x):
        return jnp.sin(x.astype(jnp.float16)).astype(x.dtype)

    assert compare(definition, [X], candidate=lambda x: x.half().sin().float()).ok
    report = compare("sin", [X], candidate=sine(lambda g, x: (g.half() * x.cos().half()).float()))
    assert report.verdict == "imprecise" and causes(report) == {"precision"}


def test_gradients_that_share_memory_are_blamed_only_on_the_kernel_that_returns_them():
    def add(twice):
        return function(lambda ctx, a, b: a + b, lambda ctx, g, a, b: twice(g * 1))

    def flat(a, b):
        return add(lambda g: (g, g))(a.reshape(-1), b.reshape(-1)).view(a.shape)

    assert compare("add", [X, X + 1], candidate=flat).ok
    faulty = add(lambda g: (g.detach(), g.detach()))
    assert causes(compare("add", [X, X + 1], candidate=faulty)) == {"accumulation"}


def test_a_kernel_that_sums_in_a_new_order_each_time_passes_and_is_called_random():
    orders = (
        torch.randperm(6, generator=torch.Generator().manual_seed(k)) for k in itertools.count()
    )
    kernel = linear(lambda c, g, x, w: (g @ w, sum(g[k, :, None] * x[k] for k in next(orders))))
    report = compare("linear", [X, W], candidate=kernel)
    assert report.ok and "random" in str(report)
    assert "random" in str(
        compare("sin", [X], candidate=lambda x: torch.dropout(x.sin(), 0.5, True))
    )
    assert not compare("linear", [X, W], candidate=lambda x, w: x @ w.T).notes


@pytest.mark.parametrize("count", [2, 4, 5, 11])
def test_every_input_is_live_once_while_each_other_is_frozen(count):
    groups = subsets(tuple(range(count)))
    for live, frozen in itertools.permutations(range(count), 2):
        assert any(live in group and frozen not in group for group in groups)


def test_a_fixture_gets_the_probes(tmp_path):
    op, inputs, faulty = frozen_input(True)
    fixtures.write(path := tmp_path / "linear.safetensors", op, inputs)
    assert causes(fixtures.verify(path, candidate=faulty, framework="torch")) == {"frozen-input"}


def test_an_adapter_that_replaces_vjp_is_still_the_one_that_runs():
    class Doubling(Torch):
        def vjp(self, *arguments):
            return [2 * g for g in super().vjp(*arguments)]

    assert causes(compare("sin", [X.bfloat16()], framework=Doubling())) == {"scale"}
    op, inputs, faulty = state_in_a_global(True)

    class Plain(Torch):
        def array(self, data):
            return super().array(data)

    assert causes(compare(op, inputs, candidate=faulty, framework=Plain())) == {"interleaving"}


def test_probes_reach_another_interpreter(tmp_path):
    (source := tmp_path / "kernel.py").write_text(
        "import numpy as np\n"
        "pair = np.sin, lambda g, x: np.where(abs(g) < 1e-6, 0, g) * np.cos(x, out=x)\n"
    )
    remote = gradoracle.adapter("numpy", python=sys.executable)
    report = compare("sin", [X.numpy()], candidate=f"{source}:pair", framework=remote)
    assert causes(report) == {"cotangent-scale"} and "overwrites input 0" in str(report)
