"""`check_step` on one process. A sound step passes, and a faulty one is described truly."""

import copy
import os
import sys
import termios

import numpy as np
import pytest
import torch
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.nn import functional as F

import gradoracle
from tests.watch.models import Apply, plant, transformer


@pytest.fixture
def x():
    torch.manual_seed(0)
    return torch.randn(16, 8)


def mlp(*middle):
    return nn.Sequential(nn.Linear(8, 8), *middle, nn.Tanh(), nn.Linear(8, 8))


def on(x):
    return lambda model: (model(x) - 1).square().mean()


def checked(model, loss, **options):
    return gradoracle.check_step(model, loss, raise_exception=False, **options)


def stepped(model, loss, **options):
    loss(model).backward()
    return checked(model, loss, **options)


def names(parts):
    return [part.name for part in parts]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("mean_of_means", [False, True])
def test_accumulation_over_batches_with_unequal_padding(dtype, mean_of_means):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Embedding(20, 16), nn.SiLU(), nn.Linear(16, 20)).to(dtype)
    tokens, labels = torch.randint(20, (2, 8, 12))
    labels[torch.arange(12) > 11 - torch.arange(8)[:, None]] = -100

    def loss(model, tokens=tokens, labels=labels, reduction="mean"):
        return F.cross_entropy(model(tokens).float().mT, labels, reduction=reduction)

    for batch in zip(tokens.chunk(4), labels.chunk(4)):
        share = loss(model, *batch, "sum") / (labels >= 0).sum()
        (loss(model, *batch) / 4 if mean_of_means else share).backward()
    report = checked(model, loss)
    assert report.verdict == ("wrong" if mean_of_means else "pass"), str(report)


def test_findings_start_at_the_loss_and_name_where_the_fault_begins():
    model, batch = transformer(layers=2)
    plant(model.blocks[1].mlp[2], 1.5)
    report = stepped(model, lambda plain: plain(batch))
    assert names(report.checks)[:2] == ["blocks.1.mlp.2.weight", "blocks.1.mlp.2.bias"]
    assert names(report.findings) == names(report.checks)[2:]
    assert names(report.findings)[-1] == "embed.weight"  # It is tied to the head.
    assert "wrong from blocks.1.mlp.0 back" in report.notes[0]


@pytest.mark.parametrize(
    ("factor", "options", "words"),
    [
        (4, {}, "every gradient is 4 times too large"),
        (1, {"scale": 1024.0}, "1,024 times too small, which is the scale"),
        (0.37, {}, "2.7 times too small, as after clipping"),
        (1.01, {}, "every gradient is 1% too large"),
        (-1, {}, "every gradient is -1 times what it should be"),
    ],
)
def test_a_common_factor_is_named(x, factor, options, words):
    model = mlp()
    (factor * on(x)(model)).backward()
    with pytest.raises(gradoracle.GradientError, match=words) as raised:
        gradoracle.check_step(model, on(x), **options)
    assert isinstance(raised.value.report, gradoracle.Report)


def test_one_parameter_with_a_hook(x):
    model = mlp()
    model[2].bias.register_hook(lambda grad: 2 * grad)
    report = stepped(model, on(x))
    assert names(report.findings) == ["2.bias"]
    assert "2.bias" in report.notes[0] and "2 times too large" in report.notes[0]


def test_missing_unused_and_frozen_parameters(x):
    plain = Apply(lambda self, x: self.b(self.a(x)), a=mlp(), b=mlp(), unused=nn.Linear(2, 2))
    model = copy.deepcopy(plain)
    model.b[0].requires_grad_(False)
    report = stepped(model, on(x), reference=plain)
    assert report.ok and len(report.checks) == 8, str(report)
    model.zero_grad()
    model.function = lambda self, x: self.b(self.a(x).detach())
    model.unused.bias.grad = torch.ones(2)
    report = stepped(model, on(x), reference=plain)
    missing = ["a.2.weight", "a.2.bias", "a.0.weight", "a.0.bias"]
    assert names(report.findings) == [*missing, "unused.bias"]
    assert f"have no gradient, and should: {', '.join(missing)}" in report.notes[0]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_autocast_with_a_scaler(dtype):
    model, batch = transformer()
    scaler, optimizer = torch.amp.GradScaler("cpu", 4096), torch.optim.SGD(model.parameters())

    def loss(model):
        with torch.autocast("cpu", dtype):
            return model(batch)

    scaler.scale(loss(model)).backward()
    assert gradoracle.check_step(model, loss, scale=scaler.get_scale()).ok
    scaler.unscale_(optimizer)
    assert gradoracle.check_step(model, lambda plain: plain(batch), precision=dtype).ok
    report = checked(model, lambda plain: plain(batch))
    assert report.verdict == "imprecise" and "precision=" in str(report)
    model.blocks[0].norm1.weight.grad *= 1.3
    assert names(checked(model, loss).findings) == ["blocks.0.norm1.weight"]


def test_16_bit_parameters_with_a_float32_reference_and_float32_gradients(x):
    plain = mlp()
    model = copy.deepcopy(plain).bfloat16()
    for parameter in model.parameters():
        parameter.grad_dtype = torch.float32
    for part in x.chunk(4):
        (on(part.bfloat16())(model) / 4).backward()
    assert model[0].weight.grad.dtype == torch.float32
    assert gradoracle.check_step(model, on(x), reference=plain).ok


def test_a_float32_adapter_in_a_16_bit_model(x):
    def forward(self, x):
        return self.last(self.first(x) + self.adapter(x.float()).to(x.dtype))

    model = Apply(forward, first=mlp(), last=mlp()).bfloat16().requires_grad_(False)
    model.adapter = nn.Linear(8, 8)
    assert stepped(model, on(x.bfloat16())).ok


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_it_changes_nothing_and_a_bias_before_a_norm_passes(x, dtype):
    model, x = mlp(nn.BatchNorm1d(8)).to(dtype), x.to(dtype)
    plain = mlp(nn.BatchNorm1d(8)).to(dtype)
    on(x)(model).backward()

    def state():
        tensors = [*model.state_dict().values(), *plain.state_dict().values()]
        return [torch.get_rng_state(), *tensors, *(p.grad for p in model.parameters())]

    before, objects = copy.deepcopy(state()), list(plain.parameters())
    assert gradoracle.check_step(model, on(x)) and gradoracle.check_step(
        model, on(x), reference=plain
    )
    assert all(map(torch.equal, before, state()))
    assert all(p is q and p.grad is None for p, q in zip(plain.parameters(), objects))
    model[0].bias.grad += 0.05
    assert names(checked(model, on(x)).findings) == ["0.bias"]


def test_buffers_come_from_the_model(x):
    model, plain = mlp(nn.BatchNorm1d(8)), mlp(nn.BatchNorm1d(8)).eval()
    model(3 * x)
    assert stepped(model.eval(), on(x), reference=plain).ok
    with torch.device("meta"):
        empty = mlp(nn.BatchNorm1d(8)).eval()
    assert gradoracle.check_step(model, on(x), reference=empty).ok


def test_batch_statistics_of_micro_batches_are_not_those_of_the_batch(x):
    model = mlp(nn.BatchNorm1d(8))
    for part in x.chunk(2):
        (on(part)(model) / 2).backward()
    assert checked(model, on(x)).verdict == "wrong"


@pytest.mark.parametrize("with_reference", [False, True])
def test_wrappers_do_not_change_names(x, with_reference):
    plain = nn.Sequential(mlp(), mlp())
    model = copy.deepcopy(plain)
    model[0], model[1] = checkpoint_wrapper(model[0]), torch.compile(model[1], backend="aot_eager")
    model = nn.DataParallel(model)
    report = stepped(model, on(x), reference=plain if with_reference else None)
    assert report.ok and sorted(names(report.checks)) == sorted(dict(plain.named_parameters()))


def test_a_tie_that_the_model_has_lost():
    plain, batch = transformer()
    model = copy.deepcopy(plain)
    model.head.weight = nn.Parameter(model.embed.weight.detach().clone())
    report = stepped(model, lambda plain: plain(batch), reference=plain)
    assert sorted(names(report.findings)) == ["embed.weight", "head.weight"]
    model.head.weight.grad = model.embed.weight.grad = (
        model.head.weight.grad + model.embed.weight.grad
    )
    assert gradoracle.check_step(model, lambda plain: plain(batch), reference=plain).ok


@pytest.mark.parametrize("factor", [1, 1.5])
def test_a_gradient_penalty(x, factor):
    def loss(model, weight=1):
        given = x.clone().requires_grad_()
        (slope,) = torch.autograd.grad(model(given).sum(), given, create_graph=True)
        return on(x)(model) + weight * (slope.norm(dim=1) - 1).square().mean()

    convolution = nn.Unflatten(1, (2, 4)), nn.Conv1d(2, 2, 3, padding=1), nn.Flatten()
    loss(model := mlp(nn.SiLU(), nn.LayerNorm(8), *convolution, nn.ReLU()), factor).backward()
    assert checked(model, loss).verdict == ("pass" if factor == 1 else "wrong")


def test_dropout_must_be_repeatable(x):
    model = mlp(nn.Dropout())
    with pytest.raises(ValueError, match=r"cannot repeat the step.*dropout"):
        stepped(model, on(x))
    with pytest.raises(ValueError, match="dropout was on in 1"):
        checked(model, on(x), reference=copy.deepcopy(model).eval())

    def seeded(model):
        torch.manual_seed(5)
        return on(x)(model)

    model.zero_grad()
    assert stepped(model, seeded).ok


def test_a_draw_that_changes_nothing_is_no_obstacle(x):
    assert stepped(mlp(Apply(lambda _, x: x if torch.rand(()) < 2 else -x)), on(x)).ok


def test_a_buffer_that_each_call_changes_gets_an_error(x):
    model = mlp(nn.utils.parametrizations.spectral_norm(nn.Linear(8, 8)))
    nn.init.normal_(model[1].parametrizations.weight.original)
    with pytest.raises(ValueError, match="changes state"):
        stepped(model, on(x))


def test_progress_shows_in_a_terminal(x, monkeypatch):
    reader, terminal = os.openpty()
    termios.tcsetwinsize(terminal, (24, 80))
    with open(terminal, "w") as stream, open(reader, "rb", buffering=0) as shown:
        monkeypatch.setattr(sys, "stderr", stream)
        assert stepped(mlp(), on(x)).ok
        assert b"gradoracle" in shown.read(4096)


def test_bad_arguments(x):
    model = mlp()
    on(x)(model).backward()
    opaque = mlp(Apply(lambda _, x: x + torch.from_numpy(np.tanh(x.detach().numpy()))))
    for error, words, arguments, options in [
        (TypeError, "torch.nn.Module", (x, on(x)), {}),
        (TypeError, "loss must be a function", (model, on(x)(model)), {}),
        (TypeError, "one element", (model, lambda plain: plain(x)), {}),
        (TypeError, "gather must return", (model, on(x)), {"gather": lambda name, x: None}),
        (ValueError, "scale must", (model, on(x)), {"scale": 0}),
        (ValueError, "reference has no 2.weight", (model, on(x)), {"reference": model[:1]}),
        (ValueError, "model has no 2.weight", (model[:1], on(x)), {"reference": model}),
        (ValueError, "gather=", (nn.Linear(8, 4), on(x)), {"reference": nn.Linear(8, 8)}),
        (
            ValueError,
            "model that it is given",
            (model, lambda _: on(x)(model)),
            {"reference": mlp()},
        ),
        (ValueError, "no parameter", (mlp().requires_grad_(False), on(x)), {}),
        (ValueError, r"test_step\.py.*reference=", (opaque, on(x)), {}),
    ]:
        with pytest.raises(error, match=words):
            gradoracle.check_step(*arguments, **options)


def test_the_budget_of_memory_holds(monkeypatch):
    monkeypatch.setenv("GRADORACLE_MEMORY_GIB", "0.01")
    with pytest.raises(ValueError, match="budget"):
        stepped(nn.Linear(1024, 1024), on(torch.ones(1024)))


def test_state_in_a_plain_attribute_is_not_blamed_on_the_step(x):
    def recurrent(m, x):
        state = (m.linear(x) + m.state).tanh()
        m.state = state.detach()
        return state

    with pytest.raises(ValueError, match="each call changes state"):
        stepped(Apply(recurrent, linear=nn.Linear(8, 8), state=torch.zeros(16, 8)), on(x))


def test_functional_dropout_is_not_blamed_on_the_step(x):
    model = mlp(Apply(lambda m, x: F.dropout(x, 0.3, m.training)))
    with pytest.raises(ValueError, match="in training mode"):
        stepped(model, on(x), reference=copy.deepcopy(model).eval())


def test_a_ctc_loss_with_states_that_no_path_has_reached(x):
    def loss(model):
        return F.ctc_loss(model(x).log_softmax(-1)[:, None], torch.tensor([[1, 2, 3]]), [16], [3])

    model = mlp()
    assert stepped(model, loss).ok
    assert checked(model, loss, scale=1.01).findings
