"""`watch` accounts for every backward pass: the loss, hooks, side doors and second orders."""

import copy
import gc
import threading

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

import gradoracle
from tests.watch.models import Apply, Scaled, plant

OUTSIDE = "(outside)"


@pytest.fixture
def x():
    torch.manual_seed(0)
    return torch.randn(8, 16, requires_grad=True)


def between(*layers):
    return nn.Sequential(nn.Linear(16, 16), *layers, nn.Linear(16, 16))


def watched(model, x, loss=lambda y: (y - 1).square().mean(), **options):
    with gradoracle.watch(model, **options) as run:
        loss(model(x)).backward()
    return run


def assert_blames(run, *paths):
    assert (run.failures, run.unchecked) == (list(paths), {}), str(run)


def kernel(forward, backward):
    """An `autograd.Function` of one tensor. Its `apply` is bound before any block begins."""

    class Kernel(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return forward(x)

        @staticmethod
        def backward(ctx, grad):
            return backward(grad, *ctx.saved_tensors)

    return Kernel.apply


def sine(factor):
    return kernel(torch.sin, lambda grad, x: factor * grad * x.cos())


def layer(function):
    return Apply(lambda _, x: function(x))


SOUND_AND_FAULTY = pytest.mark.parametrize("factor", [1, 1.5])


def blamed(factor, *paths):
    return paths if factor != 1 else ()


@SOUND_AND_FAULTY
def test_the_loss_is_judged(x, factor):
    function = sine(factor)
    run = watched(between(), x, lambda y: F.mse_loss(function(y), torch.ones(8, 16)))
    assert_blames(run, *blamed(factor, OUTSIDE))
    if factor != 1:
        report = run.reports[OUTSIDE]
        assert report.findings[0].name == "x of Kernel" and __file__ in str(report)


@SOUND_AND_FAULTY
def test_code_before_the_model_and_other_modules_are_judged(x, factor):
    model, critic = between(), between(layer(sine(factor)))
    with gradoracle.watch(model) as run:
        nn.MSELoss()(critic(model(x.tanh())), x.detach()).backward()
    assert_blames(run, *blamed(factor, OUTSIDE))


def test_a_loss_may_change_the_result_in_place(x):
    def loss(y):
        y /= 2
        y[:, 0] *= 3
        y[0] = 0
        total = y.square().mean()
        total += y.T[1].sum()
        return total

    assert_blames(
        watched(between(), x.detach().view(2, 4, 16), lambda y: loss(y.flatten(0, 1) + 1))
    )
    assert_blames(watched(between(), x, loss))


def test_nodes_from_before_the_block_are_unchecked(x):
    model, early = between(), sine(2)(x)
    run = watched(model, early)
    assert not run.failures and "before the block" in run.unchecked[OUTSIDE]


@SOUND_AND_FAULTY
@pytest.mark.parametrize("door", ["attribute", "closure", "argument"])
def test_a_tensor_that_leaves_by_a_side_door(x, factor, door):
    kept, function = [], sine(factor)

    def router(self, x, given):
        self.auxiliary = function(x).mean()
        (given if door == "argument" else kept).append(self.auxiliary)
        return x.tanh()

    def parent(self, x):
        y = self.router(self.first(x), given := [])
        found = {"attribute": [self.router.auxiliary], "closure": kept, "argument": given}[door]
        return y + found[0]

    model = Apply(parent, first=nn.Linear(16, 16), router=Apply(router))
    assert_blames(watched(model, x), *blamed(factor, "router"))


@SOUND_AND_FAULTY
def test_a_stored_loss_is_held_to_the_reference(x, factor):
    def build(function):
        def router(self, x):
            self.auxiliary = function(x).mean()
            return x.tanh()

        return Apply(lambda self, x: self.a(x) * self.a.auxiliary, a=Apply(router))

    run = watched(build(sine(factor)), x, reference=build(torch.sin))
    assert_blames(run, *blamed(factor, "a"))


@pytest.mark.parametrize("skip", [0, 1])
def test_a_step_in_numpy_without_a_backward_is_unchecked(x, skip):
    def outside(x):
        y = torch.from_numpy(np.tanh(x.detach().numpy()))
        return x + y if skip else y

    run = watched(between(layer(outside)), x)
    assert not run.failures and list(run.unchecked) == ["1"] and __file__ in run.unchecked["1"]


@pytest.mark.parametrize("convert", [torch.from_numpy, torch.tensor, None])
def test_a_term_of_the_loss_in_numpy_is_unchecked_and_logging_is_not(x, convert):
    def loss(y):
        squares = y.detach().numpy() ** 2
        return y.sin().mean() + (convert(squares).mean() if convert else 0)

    run = watched(between(), x, loss)
    assert not run.failures and list(run.unchecked) == ([OUTSIDE] if convert else [])


def test_a_module_whose_saved_tensor_another_overwrites_is_told_so(x):
    overwriting = kernel(torch.sin, lambda grad, x: grad * x.data.cos_())
    run = watched(between(nn.Tanh(), layer(overwriting)), x)
    assert "passes when it is run alone" in str(run.reports["1"])


def test_stops_and_logging_are_part_of_the_definition(x):
    def function(x):
        with torch.no_grad():
            scale = x.abs().max()
        return x + ((x / scale).round() - x).detach() + x.mean().item()

    log = []
    logging = layer(lambda x: log.append(x.detach().numpy().mean()) or x.tanh())
    assert_blames(watched(between(layer(function), logging), x))


def test_a_backward_that_overwrites_a_cotangent_is_blamed_only_if_it_is_shared(x):
    overwriting = layer(kernel(torch.sin, lambda grad, x: grad.mul_(x.cos())))
    assert_blames(watched(between(overwriting), x))
    residual = Apply(lambda self, x: x + self.b(self.a(x)), a=nn.Linear(16, 16), b=overwriting)
    run = watched(between(residual), x)
    assert_blames(run, "1.b")
    assert run.reports["1.b"].findings[0].cause == "in-place"


@SOUND_AND_FAULTY
@pytest.mark.parametrize("kind", ["parameter", "accumulated", "activation", "module", "before"])
def test_hooks(x, factor, kind):
    model = between(nn.Tanh())
    if kind == "parameter":
        model[0].weight.register_hook(lambda grad: grad * factor)
    elif kind == "accumulated":
        model[0].bias.register_post_accumulate_grad_hook(
            lambda p: p.grad.mul_(factor) is None or None
        )
    elif kind == "activation":
        model[0].register_forward_hook(lambda _, x, y: y.register_hook(lambda g: g * factor) and y)
    elif kind == "module":
        model[0].register_full_backward_hook(lambda _, sent, got: (sent[0] * factor,))
    else:
        model[0].register_forward_pre_hook(lambda _, args: Scaled.apply(*args, factor))
    run = watched(model, x)
    assert_blames(run, *blamed(factor, "0"))
    assert [found.factor for found in run.reports["0"].findings] == pytest.approx(
        blamed(factor, 1.5)
    )


def test_a_hook_that_clips_a_few_elements_is_seen_in_an_accumulated_16_bit_gradient(x):
    model, x = between().bfloat16(), x.bfloat16()
    model(x).square().mean().backward()
    assert_blames(watched(model, x.detach()))
    model[0].weight.register_hook(lambda grad: grad.clamp(max=0.8 * grad.max()))
    assert_blames(watched(model, x.detach()), "0")


def test_a_hook_changes_what_autograd_grad_returns(x):
    model = between()
    x.register_hook(lambda grad: -grad)
    with gradoracle.watch(model) as run:
        torch.autograd.grad(model(x).sum(), x)
    assert_blames(run, OUTSIDE)


def test_a_backward_that_adds_to_grad_itself_is_not_blamed(x):
    class Fused(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, weight):
            ctx.x, ctx.weight = x, weight
            return x @ weight.T

        @staticmethod
        def backward(ctx, grad):
            ctx.weight.grad = grad.T @ ctx.x
            return grad @ ctx.weight, None

    model = Apply(lambda self, x: Fused.apply(x, self.w), w=nn.Parameter(torch.randn(16, 16)))
    run = watched(model, x)
    assert not run.failures and list(run.unchecked) == [""]


@SOUND_AND_FAULTY
def test_a_second_pass_is_judged_too(x, factor):
    last = nn.Linear(16, 16)
    last.forward = lambda x: F.linear(x, Scaled.apply(last.weight, factor))
    model = between(last)
    with gradoracle.watch(model) as run:
        y = model(x)
        torch.autograd.grad(y.sum(), x, retain_graph=True)
        y.square().mean().backward()
    assert_blames(run, *blamed(factor, "1"))


def test_several_steps_with_an_optimizer_and_clipping(x):
    model = between(nn.BatchNorm1d(16), nn.Dropout(0.2))
    optimizer = torch.optim.AdamW(model.parameters())
    with gradoracle.watch(model) as run:
        for _ in range(2):
            for half in x.detach().chunk(2):
                model(half).square().mean().backward()
            nn.utils.clip_grad_norm_(model.parameters(), 0.01)
            optimizer.step()
            optimizer.zero_grad()
            with torch.no_grad():
                model(x)
    assert_blames(run)
    assert [check.name for check in run.reports["0"].checks].count("weight") == 4


def second_derivative(kind):
    cosines = {
        "sound": torch.cos,
        "doubled": kernel(torch.cos, lambda grad, x: -2 * grad * x.sin()),
        "cut": lambda x: x.detach().cos(),
    }
    return layer(kernel(torch.sin, lambda grad, x: grad * cosines[kind](x)))


@pytest.mark.parametrize("kind", ["sound", "doubled", "cut"])
@pytest.mark.parametrize("inside", [False, True])
def test_forces_in_the_loss(x, kind, inside):
    def forces(self, x):
        energy = self.net(x).square().sum(-1)
        (force,) = torch.autograd.grad(energy, x, torch.ones(8), create_graph=True)
        return energy.mean() + (force.norm(dim=-1) - 1).square().mean()

    model = Apply(forces, net=between(nn.LayerNorm(16), nn.SiLU(), second_derivative(kind)))
    with gradoracle.watch(model) as run:
        (model(x) if inside else forces(model, x)).backward()
    assert_blames(run, *[] if kind == "sound" else ["net.3"])
    assert {found.order for found in run.reports["net.3"].findings} <= {2}


def test_a_second_order_pass_does_not_adopt_nodes_from_before_the_block(x):
    model, scale = between(), torch.ones(16, requires_grad=True)
    early = sine(2)(scale)
    with gradoracle.watch(model) as run:
        (force,) = torch.autograd.grad((model(x) * early).square().sum(), x, create_graph=True)
        force.square().sum().backward()
    assert not run.failures and "before the block" in run.unchecked[OUTSIDE]


def test_a_third_order_is_unchecked(x):
    model = between(nn.Tanh())
    with gradoracle.watch(model) as run:
        y = model(x)
        for _ in range(2):
            (y,) = torch.autograd.grad(y.square().sum(), x, create_graph=True)
        y.sum().backward()
    assert not run.failures and "third time" in run.unchecked["1"]


@SOUND_AND_FAULTY
def test_a_zero_cotangent_hides_no_fault(x, factor):
    model = between(layer(sine(factor)))
    nn.init.zeros_(model[2].weight)
    assert_blames(watched(model, x), *blamed(factor, "1"))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("fault", [0, 0.1])
def test_a_gradient_that_is_zero_in_theory(x, dtype, fault):
    def attention(self, x):
        return F.scaled_dot_product_attention(self.q(x), self.k(x), self.v(x))

    model = Apply(attention, **{name: nn.Linear(16, 16) for name in "qkv"}).to(dtype)
    bias = lambda: Scaled.apply(model.k.bias, 1 - 10 * fault)  # noqa: E731
    model.k.forward = lambda x: F.linear(x, model.k.weight, bias())
    assert_blames(watched(model, x.detach()[None].to(dtype)), *["k"] if fault else [])


@SOUND_AND_FAULTY
@pytest.mark.parametrize("reentrant", [True, False])
def test_a_checkpoint_around_several_steps(x, factor, reentrant):
    def forward(self, x):
        block = lambda x: x + self.b(F.dropout(self.a(x)).tanh())  # noqa: E731
        return checkpoint(block, 2 * x, use_reentrant=reentrant).sin()

    model = Apply(forward, a=nn.Linear(16, 16), b=nn.Linear(16, 16))
    plant(model.b, factor)
    assert_blames(watched(model, x), *blamed(factor, "b"))


@pytest.mark.parametrize("reentrant", [True, False])
def test_a_checkpoint_that_draws_other_numbers_the_second_time_is_not_ok(x, reentrant):
    def forward(self, x):
        return checkpoint(self.a, x, use_reentrant=reentrant, preserve_rng_state=False)

    assert not watched(Apply(forward, a=between(nn.Dropout())), x).ok


@SOUND_AND_FAULTY
def test_a_reference_needs_no_checkpoint(x, factor):
    plain = Apply(lambda self, x: self.a(x).sin(), a=between(nn.Tanh()))
    model = copy.deepcopy(plain)
    model.function = lambda self, x: checkpoint(self.a, x, use_reentrant=True).sin()
    plant(model.a[1], factor)
    assert_blames(watched(model, x, reference=plain), *blamed(factor, "a.1"))


@SOUND_AND_FAULTY
@pytest.mark.parametrize("how", ["wrapper", "method", "function"])
def test_compiled_code_that_has_run_before(x, factor, how):
    torch.compiler.reset()
    inner = Apply(lambda self, x: Scaled.apply(self.a(x), factor).tanh(), a=nn.Linear(16, 16))
    options = {"backend": "aot_eager", "fullgraph": True}
    if how == "method":
        inner.compile(**options)
    elif how == "function":
        inner.function = torch.compile(inner.function, **options)
    model = between(torch.compile(inner, **options) if how == "wrapper" else inner)
    (model(x) - 1).square().mean().backward()
    before, x.grad = x.grad, None
    assert_blames(watched(model, x), *blamed(factor, "1"))
    assert torch.equal(x.grad, before)


class Tagged(torch.Tensor):
    """A subclass that only passes its type on."""


def test_tensor_subclasses_never_break_the_step(x):
    from torch.testing._internal.two_tensor import TwoTensor

    model = between(nn.Tanh())
    assert_blames(watched(model, x.detach().as_subclass(Tagged)))
    pair = TwoTensor(x.detach(), 2 * x.detach()).requires_grad_()
    run = watched(nn.Tanh(), pair)
    assert not run.failures and "TwoTensor" in str(run.unchecked) and pair.grad is not None
    nested = torch.nested.nested_tensor(list(x.detach().split([3, 5])), layout=torch.jagged)
    run = watched(model, nested, lambda y: y.values().sum())
    assert not run.failures and not run.ok


def test_sparse_gradients():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Embedding(20, 16, sparse=True), nn.Linear(16, 16))
    assert_blames(watched(model, torch.randint(20, (12,))))


def test_two_models_are_watched_at_once(x):
    first, second = between(nn.Tanh()), between(layer(sine(1.5)))
    with gradoracle.watch(first) as one, gradoracle.watch(second) as other:
        second(first(x)).square().mean().backward()
    assert_blames(one, OUTSIDE)
    assert_blames(other, "1")


def test_other_threads_are_left_alone(x):
    model, other = between(), between(layer(sine(2)))
    with gradoracle.watch(model) as run:
        thread = threading.Thread(target=lambda: other(x.detach()).sum().backward())
        thread.start()
        thread.join()
        model(x).square().mean().backward()
    assert_blames(run)
    assert other[0].weight.grad is not None


def test_the_copies_of_a_step_are_freed_after_its_pass(x):
    def copies():
        gc.collect()
        return sum(type(t) is torch.Tensor and t.shape == (7, 16) for t in gc.get_objects())

    model, counts, losses = between(nn.Tanh()), [], []
    with gradoracle.watch(model):
        for _ in range(3):
            losses.append(model(x.detach()[:7]).square().mean())
            losses[-1].backward()
            counts.append(copies())
    assert counts[0] == counts[2]
