"""A kernel that is wrong only when it is called as training calls it, beside its sound twin.

A write through `.data` stands for a raw store, which the framework does not see.
"""

import itertools
import sys
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from torch.utils.checkpoint import checkpoint

import gradoracle
from gradoracle import compare, fixtures
from gradoracle._candidate.plan import subsets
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


def one_gradient_object(fault):
    buffer = torch.empty(X.shape)
    return (
        "sin",
        [X],
        sine(lambda g, x: torch.mul(g, x.cos(), out=buffer) if fault else g * x.cos()),
    )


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
    one_gradient_object: "interleaving",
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
def test_a_hidden_write_is_wrong_unless_it_is_allowed(what, tmp_path):
    fixtures.write(path := tmp_path / "sin.safetensors", "sin", [X])
    for check in partial(compare, "sin", [X]), partial(fixtures.verify, path, framework="torch"):
        report = check(candidate=OVERWRITES[what])
        assert causes(report) == {"in-place"} and f"overwrites {what}" in str(report)
        assert "in_place" not in str(report)
        assert (allowed := check(candidate=OVERWRITES[what], in_place=True)) and not allowed.notes


def adds_to_grad_too(g, x):
    x.grad = g * x.cos() if x.grad is None else x.grad + g * x.cos()
    return x.grad.clone()


def adds_to_grad_if_it_exists(g, x):
    if x.grad is not None:
        x.grad += g * x.cos()
    return g * x.cos()


@pytest.mark.filterwarnings("ignore:The .grad attribute")
@pytest.mark.parametrize("in_place", [False, True])
@pytest.mark.parametrize("backward", [adds_to_grad_too, adds_to_grad_if_it_exists])
def test_a_backward_that_writes_to_grad_is_never_allowed(backward, in_place):
    report = compare("sin", [X], candidate=sine(backward), in_place=in_place)
    assert causes(report) == {"accumulation"}


@pytest.mark.parametrize("make", [reused_gradient_buffer, one_gradient_object, state_in_a_global])
def test_leave_to_overwrite_excuses_no_other_fault(make):
    op, inputs, faulty = make(True)
    assert causes(compare(op, inputs, candidate=faulty, in_place=True)) == {FAULTS[make]}


def test_pytorchs_immutable_zeros_are_no_fault_of_a_kernel():
    assert compare("sign", [X], candidate=torch.sgn).ok


def test_a_write_that_the_framework_knows_of_is_allowed():
    report = compare("exp", [X], candidate=torch.exp_)
    assert report.ok and not report.notes


def test_a_kernel_may_free_what_it_saved():
    def backward(ctx, g, x):
        gradient = g * ctx.slope
        ctx.slope.untyped_storage().resize_(0)
        return gradient

    assert compare("sin", [X], candidate=function(keeps_its_slope, backward), in_place=True).ok


def test_a_forward_pass_may_refuse_a_layout_and_that_hides_no_other_probe():
    def kernel(x, w, fault=False):
        assert x.is_contiguous(), "contiguous only"
        return backward_in_float16(fault)[2](x, w)

    inputs = [X.bfloat16(), W.bfloat16()]
    report = compare("linear", inputs, candidate=kernel)
    assert report.ok and not report.notes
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


def test_a_kernel_that_sums_in_a_new_order_each_time_passes_and_a_random_one_is_named():
    orders = itertools.cycle(itertools.permutations(range(6)))
    kernel = linear(lambda c, g, x, w: (g @ w, sum(g[k, :, None] * x[k] for k in next(orders))))
    report = compare("linear", [X, W], candidate=kernel)
    assert report.ok and not report.notes
    report = compare("sin", [X], candidate=lambda x: torch.dropout(x.sin(), 0.5, True))
    assert report.findings[0].cause == "not-repeatable" and "random" in str(report)


@pytest.mark.parametrize("count", [2, 4, 5, 11])
def test_every_input_is_live_once_while_each_other_is_frozen(count):
    groups = subsets(tuple(range(count)))
    for live, frozen in itertools.permutations(range(count), 2):
        assert any(live in group and frozen not in group for group in groups)


def test_a_fixture_gets_the_probes(tmp_path):
    op, inputs, faulty = frozen_input(True)
    fixtures.write(path := tmp_path / "linear.safetensors", op, inputs)
    assert causes(fixtures.verify(path, candidate=faulty, framework="torch")) == {"frozen-input"}


def crashes_if(condition):
    def backward(ctx, g, a, b):
        assert not condition(ctx, g, a, b), "a bug"
        return g * b, g * a

    return function(lambda ctx, a, b: a * b, backward)


@pytest.mark.parametrize(
    ("cause", "condition"),
    [
        ("frozen-input", lambda ctx, g, a, b: not ctx.needs_input_grad[1]),
        ("aliasing", lambda ctx, g, a, b: a.data_ptr() == b.data_ptr()),
        ("unknown", lambda ctx, g, a, b: not g.any()),
    ],
)
def test_a_backward_that_crashes_after_its_forward_ran_is_wrong(cause, condition):
    report = compare("multiply", [X, X + 1], candidate=crashes_if(condition))
    assert causes(report) == {cause} and "AssertionError: a bug" in str(report)


def test_a_forward_pass_may_refuse_frozen_and_aliased_inputs():
    def picky(a, b):
        assert a is not b and a.requires_grad == b.requires_grad
        return a * b

    report = compare("multiply", [X, X + 1], candidate=picky)
    assert report.ok and not report.notes


@pytest.mark.parametrize(("dtype", "error"), [(torch.bfloat16, 0.03), (torch.float64, 1e-12)])
@pytest.mark.parametrize("way", ["aliasing", "unused-output"])
def test_a_small_error_is_seen_where_the_kernel_is_compared_with_itself(way, dtype, error):
    def check(factor):
        def backward(ctx, g, h, a, b):
            is_special = a.data_ptr() == b.data_ptr() if way == "aliasing" else h is None
            g, h = (0 if v is None else v.double() for v in (g, h))
            found = g * b + h, g * a - h
            # A shortcut of a sound kernel may round differently.
            return tuple((v / 3).to(dtype) * (3 * factor) if is_special else v for v in found)

        kernel = function(lambda ctx, a, b: (a * b, a - b), backward)
        inputs = [randn(32, 32, seed=k).to(dtype) for k in (0, 1)]
        return compare(lambda a, b: (a * b, a - b), inputs, candidate=kernel)

    assert check(1).ok and causes(check(1 + error)) == {way}


@pytest.mark.parametrize("dtype", DTYPES[::2], ids=str)
def test_rows_of_very_different_sizes_do_not_fail_such_a_comparison(dtype):
    def block(a, b):
        mixed = torch.layer_norm(a @ weight + b, [16]) @ weight
        return mixed * scales, (mixed + a - b) @ weight * scales

    weight, scales = (randn(16, 16) / 4).to(dtype), torch.ones(200, 1, dtype=dtype)
    scales[::50] = 1000
    inputs = [randn(200, 16, seed=k).to(dtype).requires_grad_() for k in (1, 2)]
    assert gradoracle.gradcheck(block, inputs, mode="both")


@pytest.mark.parametrize("frozen", ["an input", "the cotangent", "nothing"])
def test_a_double_backward_is_tried_as_a_gradient_penalty_calls_it(frozen):
    def backward(ctx, v, w, g, a, b):
        is_right = ctx.needs_input_grad[{"an input": 1, "the cotangent": 0}.get(frozen, 2)]
        v, w = (torch.zeros_like(a) if u is None else u for u in (v, w))
        return v * b + w * a, w * g, v * g + (0 if is_right else w * g + 1)

    inner = function(lambda ctx, g, a, b: (g * b, g * a), backward)
    kernel = function(lambda ctx, a, b: a * b, lambda ctx, *arrays: inner(*arrays))
    report = compare("multiply", [X, X + 1], candidate=kernel, order=2)
    assert causes(report) == (set() if frozen == "nothing" else {"frozen-input"})


def test_probes_reach_another_interpreter(tmp_path):
    (source := tmp_path / "kernel.py").write_text(
        "import numpy as np\n"
        "pair = np.sin, lambda g, x: np.where(abs(g) < 1e-6, 0, g) * np.cos(x, out=x)\n"
    )
    remote = gradoracle.adapter("numpy", python=sys.executable)
    check = partial(compare, "sin", [X.numpy()], candidate=f"{source}:pair", framework=remote)
    assert "overwrites input 0" in str(check())
    assert causes(check(in_place=True)) == {"cotangent-scale"}
