"""Under the same options, `gradcheck` fails what PyTorch's fails, and passes what it passes."""

import jax.numpy as jnp
import pytest
import torch
from torch.autograd.function import once_differentiable
from torch.utils import checkpoint

import gradoracle
from tests.candidate.test_probes import function
from tests.kernels import causes, randn

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::DeprecationWarning")


def leaves(count):
    return tuple(randn(3, 4, seed=k).double().requires_grad_() for k in range(count))


def zero_if_none(g, like):
    return torch.zeros_like(like) if g is None else g


def product(backward=None, push=None, materialize=True):
    """a · b as a Function. Its rules take the vectors and then a and b."""

    class Product(torch.autograd.Function):
        @staticmethod
        def forward(ctx, a, b):
            ctx.set_materialize_grads(materialize)
            ctx.save_for_backward(a, b)
            ctx.save_for_forward(a, b)
            return a * b

        @staticmethod
        def backward(ctx, g):
            return (backward or (lambda g, a, b: (g * b, g * a)))(g, *ctx.saved_tensors)

        if push:

            @staticmethod
            def jvp(ctx, s, t):
                return push(s, t, *ctx.saved_tensors)

    return Product.apply


def no_cotangent(fault):
    def backward(g, a, b):
        g = g if fault else zero_if_none(g, a)
        return g * b, g * a

    return product(backward, materialize=False)


def ones_for_no_cotangent(fault):
    def backward(g, a, b):
        g = torch.full_like(a, fault) if g is None else g
        return g * b, g * a

    return product(backward, materialize=False)


def hook_without_a_cotangent(fault):
    def hooked(a, b):
        y = a * b
        if y.requires_grad:
            y.register_hook(lambda g: g.clone() if fault else g)
        return y

    return hooked


def one_of_two_cotangents(fault):
    def backward(ctx, g, h, a, b):
        if g is None and h is None:
            return None, None
        return 2 * zero_if_none(g, a), 3 * (h if fault else zero_if_none(h, b))

    return function(lambda ctx, a, b: (2 * a, 3 * b), backward)


def second_backward(fault):
    def forward(ctx, a, b):
        ctx.factors = a.clone(), b.clone()
        return a * b

    def backward(ctx, g, *_):
        a, b = ctx.factors
        if fault:
            del ctx.factors
        return zero_if_none(g, a) * b, zero_if_none(g, a) * a

    return function(forward, backward)


def backward_under_vmap(fault):
    read = (lambda g: torch.tensor(g.tolist(), dtype=g.dtype)) if fault else torch.clone
    return product(lambda g, a, b: (read(g) * b, g * a))


def function_inside_a_batched_backward(fault):
    """PyTorch's gradcheck maps over a Function that `torch.vmap` refuses."""
    return backward_under_vmap(True) if fault else product(lambda g, a, b: (product()(g, b), g * a))


def no_forward_mode(fault):
    return product(push=None if fault else lambda s, t, a, b: s * b + t * a)


def second_tangent_lost(fault):
    def jvp(s, t, a, b):
        if fault and s is not None:
            return s * b
        return zero_if_none(s, a) * b + zero_if_none(t, a) * a

    def backward(g, a, b):
        return zero_if_none(g, a) * b, zero_if_none(g, a) * a

    return product(backward, jvp, materialize=False)


def forward_mode_under_vmap(fault):
    read = (lambda s: torch.tensor(s.tolist(), dtype=s.dtype)) if fault else torch.clone
    return product(push=lambda s, t, a, b: read(s) * b + t * a)


def with_inner(inner):
    """A product whose backward is `inner(g, a, b)`, and which has forward mode."""
    return product(inner, lambda s, t, a, b: s * b + t * a)


def double_backward(edit):
    def backward(ctx, v, w, g, a, b):
        edit(ctx, v, w)
        v, w = zero_if_none(v, a), zero_if_none(w, a)
        return v * b + w * a, w * g, v * g

    return with_inner(function(lambda ctx, g, a, b: (g * b, g * a), backward))


def double_backward_with_one_cotangent(fault):
    return double_backward(lambda ctx, v, w: fault and v is not None and w.shape)


def double_backward_with_no_cotangent(fault):
    return double_backward(lambda ctx, v, w: fault and v is None and w.shape)


def second_double_backward(fault):
    def edit(ctx, v, w):
        assert not (fault and hasattr(ctx, "is_used"))
        ctx.is_used = True

    return double_backward(edit)


def double_backward_under_vmap(fault):
    return double_backward(lambda ctx, v, w: fault and v is not None and v.tolist())


def other_gradient_while_a_graph_is_recorded(fault):
    def backward(g, a, b):
        return g * b + (g.detach() if fault and torch.is_grad_enabled() else 0), g * a

    return product(backward)


def no_double_backward(fault):
    rule = once_differentiable(lambda ctx, g, a, b: (g * b, g * a))
    return product((lambda *arrays: rule(None, *arrays)) if fault else None)


def strided_cotangent(fault):
    def backward(g, a, b):
        assert g.is_contiguous() or not fault
        return g * b, g * a

    return product(backward)


def forward_over_reverse(for_cotangent, for_input):
    inner = product(push=lambda s, t, g, b: for_cotangent * s * b + for_input * t * g)
    return with_inner(lambda g, a, b: (inner(g, b), g * a))


def forward_over_reverse_for_an_input(fault):
    return forward_over_reverse(1, 1 + fault)


def forward_over_reverse_for_the_cotangent(fault):
    return forward_over_reverse(1 + fault, 1)


def no_forward_over_reverse(fault):
    return with_inner(lambda g, a, b: (no_forward_mode(fault)(g, b), g * a))


FORWARD, MIXED = {"check_forward_ad": True}, {"check_fwd_over_rev": True}
CASES = {
    no_cotangent: ("gradcheck", {}),
    ones_for_no_cotangent: ("gradcheck", {}),
    hook_without_a_cotangent: ("gradcheck", {}),
    one_of_two_cotangents: ("gradcheck", {"check_undefined_grad": False}),
    second_backward: ("gradcheck", {}),
    backward_under_vmap: ("gradcheck", {"check_batched_grad": True}),
    function_inside_a_batched_backward: ("gradcheck", {"check_batched_grad": True}),
    no_forward_mode: ("gradcheck", FORWARD),
    second_tangent_lost: ("gradcheck", FORWARD),
    forward_mode_under_vmap: ("gradcheck", {**FORWARD, "check_batched_forward_grad": True}),
    double_backward_with_one_cotangent: ("gradgradcheck", {}),
    double_backward_with_no_cotangent: ("gradgradcheck", {}),
    second_double_backward: ("gradgradcheck", {}),
    double_backward_under_vmap: ("gradgradcheck", {"check_batched_grad": True}),
    other_gradient_while_a_graph_is_recorded: ("gradgradcheck", {}),
    no_double_backward: ("gradgradcheck", {}),
    strided_cotangent: ("gradgradcheck", {"gen_non_contig_grad_outputs": True}),
    forward_over_reverse_for_an_input: ("gradgradcheck", MIXED),
    forward_over_reverse_for_the_cotangent: ("gradgradcheck", MIXED),
    no_forward_over_reverse: ("gradgradcheck", MIXED),
}


def pytorch_passes(name, kernel, options):
    torch.manual_seed(0)
    try:
        return getattr(torch.autograd, name)(kernel, leaves(2), **options)
    except Exception:
        return False


@pytest.mark.parametrize("fault", [False, True], ids=["sound", "faulty"])
@pytest.mark.parametrize("make", CASES, ids=lambda make: make.__name__)
def test_the_verdict_is_pytorchs(make, fault):
    name, options = CASES[make]
    assert pytorch_passes(name, make(fault), options) is not fault
    report = getattr(gradoracle, name)(make(fault), leaves(2), raise_exception=False, **options)
    assert report.ok is not fault, report


@pytest.mark.parametrize(
    ("make", "options"),
    [
        (no_cotangent, {"check_undefined_grad": False}),
        (backward_under_vmap, {}),
        (no_forward_mode, {"eps": 1e-6, "atol": 1e-4, "nondet_tol": 1e-9, "masked": True}),
        (forward_mode_under_vmap, FORWARD),
    ],
)
def test_what_was_not_asked_for_is_neither_required_nor_noted(make, options):
    assert pytorch_passes("gradcheck", make(True), options)
    report = gradoracle.gradcheck(make(True), leaves(2), reference=torch.mul, **options)
    assert len(str(report).splitlines()) == 2


def test_a_crash_is_a_finding_and_a_check_that_cannot_run_is_unsupported():
    report = gradoracle.gradcheck(no_cotangent(True), leaves(2), raise_exception=False)
    assert causes(report) == {"unused-output"} and "raised TypeError" in str(report)
    options = {"check_batched_grad": True, "raise_exception": False}
    report = gradoracle.gradcheck(backward_under_vmap(True), leaves(2), **options)
    assert report.verdict == "unsupported" and "batched cotangents could not be" in str(report)


def test_forward_over_reverse_of_complex_numbers():
    z = torch.complex(*leaves(2)).detach().requires_grad_()
    assert gradoracle.gradgradcheck(lambda z: z.exp() * z.conj(), (z,), **MIXED)
    in_jax = jnp.asarray(z.detach().cfloat().numpy())
    assert gradoracle.gradgradcheck(lambda z: jnp.exp(z) * z.conj(), (in_jax,), **MIXED)


def test_a_selective_checkpoint_may_refuse_a_second_backward_pass():
    def saving():
        return checkpoint.create_selective_checkpoint_contexts([torch.ops.aten.mul.Tensor])

    def plain(a, b):
        return (a * b).sin() * b

    def kernel(a, b):
        return checkpoint.checkpoint(plain, a, b, use_reentrant=False, context_fn=saving)

    assert not gradoracle.gradcheck(kernel, leaves(2), reference=plain).notes


@pytest.mark.slow
def test_a_compiled_function_may_refuse_a_second_backward_pass():
    def plain(a, b):
        return torch.layer_norm(a * b, [4]).sin()

    compiled, inputs = torch.compile(plain, backend="aot_eager"), leaves(2)
    torch.autograd.grad(compiled(*inputs).sum(), inputs)
    with pytest.raises(RuntimeError, match="donated buffers"):
        torch.autograd.grad(compiled(*inputs).sum(), inputs, retain_graph=True)
    assert not gradoracle.gradcheck(compiled, inputs, reference=plain).notes
