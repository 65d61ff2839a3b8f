"""`watch` on real training steps. A planted fault must be named, and nothing else."""

import copy

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F

import gradoracle
from tests.watch.models import Apply, Scaled, plant, transformer


def watched(model, *batch, **options):
    with gradoracle.watch(model, **options) as run:
        y = model(*batch)
        (y.float() * torch.linspace(0.5, 1.5, y.numel()).reshape(y.shape)).sum().backward()
    return run


def assert_blames(run, *paths):
    assert (run.failures, run.unchecked) == (list(paths), {}), str(run)


@pytest.fixture
def x():
    torch.manual_seed(0)
    return torch.randn(2, 16, 32, requires_grad=True)


def test_a_sound_model_passes_in_every_module_that_computes():
    model, batch = transformer(dtype=torch.bfloat16)
    run = watched(model, batch)
    assert run.ok, str(run)
    containers = {"blocks", "blocks.0.mlp"}
    assert set(run.reports) == {path for path, _ in model.named_modules()} - containers


@pytest.mark.parametrize("path", ["blocks.0", "blocks.0.attention", "blocks.0.norm2", "head"])
def test_a_fault_names_its_module_alone(path):
    model, batch = transformer(dtype=torch.bfloat16)
    plant(model.get_submodule(path))
    run = watched(model, batch)
    assert_blames(run, path)
    (found,) = run.reports[path].findings
    assert (found.name, found.factor) == ("x", pytest.approx(1.05, abs=0.01))
    assert "ScaledBackward" in run.reports[path].notes[-1]
    assert str(run).splitlines()[2].startswith(f"module {path} is wrong")


def test_the_step_keeps_its_bits_its_statistics_and_its_random_state(x):
    def shared(self, x):
        h = self.norm(self.a(x))
        return self.b(h) * F.dropout(h) + self.b(self.drop(h)) + h

    parts = {"a": nn.Linear(32, 32), "b": nn.Linear(32, 32), "norm": nn.BatchNorm1d(16)}
    model = Apply(shared, drop=nn.Dropout(), **parts)
    plain = copy.deepcopy(model)

    def step(model):
        torch.manual_seed(1)
        (y := model(x)).square().sum().backward()
        return [y, torch.rand(3), *model.buffers(), *(p.grad for p in model.parameters())]

    with gradoracle.watch(model) as run:
        got = step(model)
    assert all(map(torch.equal, got, step(plain)))
    assert_blames(run)
    assert [check.name for check in run.reports["b"].checks].count("weight") == 2


def test_nothing_stays_behind_after_an_exception(x):
    model = nn.Sequential(nn.Linear(32, 32), nn.Linear(5, 5))
    with pytest.raises(RuntimeError, match="shapes"), gradoracle.watch(model) as run:
        y = model[0](x)
        model(x)
    y.sum().backward()
    assert nn.Module.__call__ is nn.Module._wrapped_call_impl
    assert not any("forward" in vars(module) for module in model.modules())
    assert not torch.overrides.has_torch_function((x,))
    assert not run.ok and "no backward" in str(run)


@pytest.mark.parametrize("reentrant", [True, False])
def test_checkpointing(reentrant):
    model, batch = transformer(dtype=torch.bfloat16, reentrant=reentrant)
    plant(model.blocks[0].mlp[0])
    run = watched(model, batch)
    assert_blames(run, "blocks.0.mlp.0")
    assert run.reports["blocks.0"].ok and run.reports[""].ok


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_autocast_with_gradient_scaling_and_an_optimizer_step(dtype):
    model, batch = transformer()
    plant(model.blocks[0].mlp[2], 1.1)
    scaler, optimizer = torch.amp.GradScaler("cpu", 1024), torch.optim.SGD(model.parameters())
    with gradoracle.watch(model) as run:
        with torch.autocast("cpu", dtype):
            loss = model(batch) + model(batch.flip(1))
        scaler.scale(loss).backward()
        scaler.step(optimizer)
    assert_blames(run, "blocks.0.mlp.2")


def test_in_place_activations_and_frozen_layers(x):
    model = nn.Sequential(nn.Linear(32, 32), nn.ReLU(inplace=True), nn.Linear(32, 32))
    model[2].requires_grad_(False)
    assert_blames(run := watched(model, x))
    assert list(run.reports) == ["0", "1", "2"]
    plant(model[2])
    assert_blames(watched(model, x), "2")


def test_a_compiled_submodule_is_checked_whole(x):
    inner = nn.Sequential(nn.Linear(32, 32), Apply(lambda _, x: Scaled.apply(x, 1.05)))
    model = nn.Sequential(nn.Linear(32, 32), torch.compile(inner, backend="aot_eager"))
    assert_blames(watched(model, x), "1")


class NumPyTanh(torch.autograd.Function):
    """An opaque kernel, which overwrites its cotangent."""

    @staticmethod
    def forward(ctx, x, last):
        ctx.y, ctx.last = np.tanh(x.detach().numpy()), last
        return torch.from_numpy(ctx.y.copy())

    @staticmethod
    def backward(ctx, grad):
        grad.numpy()[...] *= 1 - ctx.y**2
        grad[..., -4:] *= ctx.last
        return grad, None


def opaque(last):
    return nn.Sequential(nn.Linear(32, 32), Apply(lambda _, x: NumPyTanh.apply(x, last)))


def test_an_opaque_kernel_is_unchecked_without_a_reference(x):
    run = watched(opaque(0.0), x)
    assert not run.ok and list(run.reports) == ["0"]
    assert "reference=" in run.unchecked["1"]


def test_a_reference_covers_it_and_a_failure_replays_from_a_fixture(x, tmp_path):
    reference = nn.Sequential(nn.Linear(32, 32), nn.Tanh())
    before = reference[0].weight.clone()
    assert_blames(watched(opaque(1.0), x, reference=reference))
    assert_blames(run := watched(opaque(0.0), x, reference=reference), "1")
    assert torch.equal(reference[0].weight, before) and reference[0].weight.grad is None
    file = run.save("1", tmp_path / "tanh.safetensors")
    assert gradoracle.fixtures.verify(file, candidate=torch.tanh, framework="torch").ok
    faulty = gradoracle.fixtures.verify(
        file, candidate=lambda x: Scaled.apply(x, 1.01).tanh(), framework="torch"
    )
    assert faulty.verdict == "wrong"
    with pytest.raises(ValueError, match="only a failing call"):
        run.save("0", file)


@pytest.mark.parametrize(
    ("function", "outcome"),
    [
        (lambda self, x: self.a(x) * self.a(x).detach(), "wrong"),
        (lambda self, x: self.a(x) * self.a(x.detach()), "unchecked"),
        (lambda self, x: self.a(x).square(), "wrong"),
    ],
)
def test_glue_that_departs_from_its_reference_does_not_pass(x, function, outcome):
    reference = Apply(lambda self, x: self.a(x) * self.a(x), a=nn.Linear(32, 32))
    run = watched(Apply(function, a=nn.Linear(32, 32)), x, reference=reference)
    assert "" in (run.failures if outcome == "wrong" else run.unchecked), str(run)


def test_a_module_that_two_parents_share(x):
    shared = nn.Tanh()
    model = nn.Sequential(*(Apply(lambda self, x: x * self.f(x), f=shared) for _ in range(2)))
    assert_blames(run := watched(model, x))
    assert list(run.reports) == ["0", "0.f", "1"]


@pytest.mark.slow
@pytest.mark.parametrize("row", [None, 3, 7, 99])
def test_a_large_embedding_is_checked_in_used_padded_and_unused_rows(row):
    model = nn.Embedding(2**14, 64, padding_idx=7)
    reference, tokens = copy.deepcopy(model), torch.tensor([5, 3, 7, 3, 2000])
    if row:
        stray = lambda x: model.weight[row] - model.weight[row].detach()  # noqa: E731
        model.forward = lambda x: F.embedding(x, model.weight, 7) + stray(x)
    assert_blames(run := watched(model, tokens, reference=reference), *[""] * bool(row))
    assert [found.index[0] for found in run.reports[""].findings] == [row] * bool(row)


def test_pytorchs_own_layers(x):
    encoder = nn.TransformerEncoderLayer(32, 2, 32, dropout=0.1, batch_first=True)
    recurrent = Apply(lambda self, x: self.gru(x[:, :3])[0], gru=nn.GRU(32, 8, batch_first=True))
    normed = nn.utils.parametrizations.weight_norm(nn.Conv1d(3, 4, 3))
    model = nn.Sequential(encoder, recurrent, normed, nn.MaxPool1d(2), nn.Flatten())
    assert_blames(run := watched(model, x))
    assert {"0.self_attn", "1.gru", "2", "2.parametrizations.weight.0"} <= set(run.reports)


def test_pytorchs_16_bit_layer_norm_is_imprecise_and_listed_after_a_wrong_module():
    torch.manual_seed(0)
    model = nn.Sequential(nn.LayerNorm(256), nn.Tanh()).bfloat16()
    x, cotangent = torch.randn(2, 256, 256).bfloat16()
    model[0](x).backward(cotangent)
    exact = cotangent.double().sum(0)
    assert (model[0].bias.grad - exact).norm() > 5 * (exact.bfloat16() - exact).norm()
    plant(model[1], 1.1)

    def step(**options):
        with gradoracle.watch(model, **options) as run:
            model(x).backward(cotangent)
        return run

    run = step()
    assert [report.verdict for report in run.reports.values()] == ["imprecise", "wrong"]
    assert str(run).index("1 is wrong") < str(run).index("0 is imprecise")
    assert_blames(step(precision={"accumulate": "bfloat16"}), "1")


def test_a_backward_pass_for_some_inputs_alone(x):
    model = nn.Linear(32, 32)
    with gradoracle.watch(model) as run:
        torch.autograd.grad(model(x).square().sum(), x)
    assert run.ok and [check.name for check in run.reports[""].checks] == [None, "input"]


def test_choosing_modules_and_showing_progress(capsys):
    model, batch = transformer(dtype=torch.bfloat16)
    run = watched(model, batch, only=["*.mlp", nn.Embedding], progress=True)
    assert list(run.reports) == ["embed", *(f"blocks.0.mlp.{k}" for k in range(3))]
    assert list(run.unchecked) == ["(outside)"] and not run.ok
    assert "blocks.0.mlp.1" in capsys.readouterr().err
    with pytest.raises(ValueError, match="matches no module"):
        watched(model, batch, only="mlp")


def test_a_module_that_cuts_the_graph_is_blamed_against_its_reference(x):
    def model(function):
        return nn.Sequential(nn.Linear(32, 32), Apply(function), nn.Linear(32, 32))

    cut, plain = model(lambda _, x: x.detach().tanh()), model(lambda _, x: x.tanh())
    run = watched(cut, x, reference=plain)
    assert_blames(run, "1")
    assert run.reports["1"].findings[0].cause == "missing"


def test_an_expert_without_tokens_has_nothing_to_check(x):
    experts = {"a": nn.Linear(32, 32), "b": nn.Linear(32, 32)}
    run = watched(Apply(lambda self, x: torch.cat([self.a(x), self.b(x[:0])]), **experts), x)
    assert run.ok and set(run.reports) == {"", "a"}, str(run)
