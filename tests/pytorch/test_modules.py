"""Modules as definitions and as candidates."""

import copy

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import gradoracle
from tests.kernels import kernel, tampered

LAYERS = {
    "conv": (lambda: nn.Conv2d(2, 4, 3, padding=1, padding_mode="reflect", groups=2), (2, 2, 5, 5)),
    "conv stack": (
        lambda: nn.Sequential(
            nn.ConvTranspose1d(2, 4, 3, 2, bias=False),
            nn.BatchNorm1d(4),
            nn.ReLU(inplace=True),
            nn.MaxPool1d(2),
            nn.Dropout(0.2),
            nn.AdaptiveAvgPool1d(2),
        ),
        (3, 2, 6),
    ),
    "norms": (
        lambda: nn.Sequential(
            nn.InstanceNorm1d(4, affine=True, track_running_stats=True),
            nn.Tanh(),
            nn.RMSNorm(6),
            nn.GroupNorm(2, 4),
        ),
        (2, 4, 6),
    ),
    "rrelu": (lambda: nn.Sequential(nn.Linear(4, 4), nn.RReLU(inplace=True)), (3, 4)),
    "group norm": (lambda: nn.GroupNorm(2, 4), (2, 4, 3, 3)),
    "eval": (lambda: nn.BatchNorm2d(3).eval(), (2, 3, 2, 2)),
    "spectral": (lambda: nn.utils.parametrizations.spectral_norm(nn.Linear(4, 3)), (2, 4)),
    "transformer": (lambda: nn.TransformerEncoderLayer(8, 2, 8, batch_first=True), (2, 3, 8)),
    "lstm": (lambda: nn.LSTM(3, 4, bidirectional=True), (3, 2, 3)),
    "gru": (lambda: nn.GRU(3, 4, batch_first=True), (2, 3, 3)),
}


@pytest.fixture(autouse=True)
def seeded():
    with torch.random.fork_rng():
        torch.manual_seed(0)
        yield


def planted(module, factor):
    """A copy of a module whose first input has its gradient scaled."""
    twin, scale = copy.deepcopy(module), tampered(torch.clone, lambda g: factor * g)
    twin.register_forward_pre_hook(lambda _, args: (scale(args[0]), *args[1:]))
    return twin


@pytest.mark.parametrize("name", LAYERS)
def test_stock_layers_pass_and_one_percent_is_seen(name):
    module, x = LAYERS[name][0](), torch.randn(LAYERS[name][1])
    before, tensors = copy.deepcopy(module.state_dict()), list(module.parameters())
    report = gradoracle.assert_gradients(module, [x])
    assert {f"parameter {key}" for key, _ in module.named_parameters()} < {
        check.name for check in report.checks
    }
    report = gradoracle.compare(module, [x], candidate=planted(module, 1.01))
    assert [finding.name for finding in report.findings] == ["input 0"]
    torch.testing.assert_close(module.state_dict(), before, atol=0, rtol=0)
    assert all(a is b and a.grad is None for a, b in zip(module.parameters(), tensors))


class Model(nn.Module):
    """Tied weights, a buffer, a counter, a keyword argument and a closure over itself."""

    def __init__(self, factor=1.0, tied=True):
        super().__init__()
        self.embedding, self.head = nn.Embedding(5, 4), nn.Linear(4, 5)
        if tied:
            self.head.weight = self.embedding.weight
        self.register_buffer("scale", torch.rand(4) + 1)
        self.calls = []
        self.bias = lambda: tampered(torch.clone, lambda g: factor * g)(self.head.bias)

    def forward(self, tokens, *, temperature=1.0):
        self.calls.append(self.scale.mul_(2))
        hidden = self.embedding(tokens) * self.scale * len(self.calls)
        logits = checkpoint(lambda h: h.sin() @ self.head.weight.T, hidden, use_reentrant=False)
        return {"logits": (logits + self.bias()) / temperature, "tokens": tokens}


TOKENS = torch.tensor([[0, 3, 3, 1]])


def test_parameters_and_buffers_are_matched_by_name():
    reference, candidate, options = Model(), Model(), {"params": {"temperature": 2.0}}
    own = candidate.embedding.weight.clone()
    report = gradoracle.assert_gradients(reference, [TOKENS], candidate=candidate, **options)
    names = [check.name for check in report.checks if check.order]
    assert names == ["parameter embedding.weight", "parameter head.bias"]
    assert torch.equal(candidate.embedding.weight, own) and candidate.calls == []
    report = gradoracle.compare(reference, [TOKENS], candidate=Model(2.0), **options)
    assert "gradient for parameter head.bias: wrong" in str(report)
    assert not gradoracle.gradcheck(Model(2.0), TOKENS, raise_exception=False)


def test_every_parameter_that_the_candidate_trains_is_checked():
    def names(definition, candidate):
        report = gradoracle.assert_gradients(definition, [x], candidate=candidate)
        assert not report.notes
        return {check.name for check in report.checks if check.order} - {"input 0"}

    layer, x = nn.Linear(3, 3), torch.randn(2, 3)
    frozen = copy.deepcopy(layer)
    frozen.bias.requires_grad_(False)
    assert names(layer, frozen) == {"parameter weight"}
    assert names(frozen, layer) == {"parameter weight", "parameter bias"}
    norm = nn.RMSNorm(3, eps=1e-5)
    assert names("rms_norm", norm) == {"parameter weight"}
    norm.weight.register_hook(lambda grad: 1.01 * grad)
    report = gradoracle.compare("rms_norm", [x], candidate=norm)
    assert [finding.name for finding in report.findings] == ["parameter weight"]


def test_a_parameter_that_nothing_defines_is_no_pass():
    class Scaled(nn.Module):
        def __init__(self):
            super().__init__()
            self.weight = nn.Parameter(torch.ones(3))

        def forward(self, x):
            return opaque(x.sin(), self.weight)

    opaque = kernel(
        lambda x, w: torch.from_numpy(x.numpy(force=True) * w.numpy(force=True)),
        lambda g, _, x, w: (g * w, g * x),
    )
    report = gradoracle.compare("sin", [torch.randn(3)], candidate=Scaled())
    assert report.verdict == "inconclusive" and "no parameter weight" in str(report)


def test_modules_that_do_not_match():
    x = torch.randn(2, 3)
    with pytest.raises(ValueError, match="candidate has no bias"):
        gradoracle.compare(nn.Linear(3, 3), [x], candidate=nn.Linear(3, 3, bias=False))
    with pytest.raises(ValueError, match=r"weight has the shape \[3, 3\]"):
        gradoracle.compare(nn.Linear(3, 3), [x], candidate=nn.Linear(3, 2))
    with pytest.raises(ValueError, match=r"ties head\.weight"):
        gradoracle.compare(Model(tied=False), [TOKENS], candidate=Model())
    report = gradoracle.compare(nn.BatchNorm1d(3), [x], candidate=nn.BatchNorm1d(3).eval())
    assert not report.ok and "evaluation mode" in str(report)


def test_a_module_is_restored_after_an_error():
    layer = nn.Linear(3, 3)
    weight = layer.weight
    with pytest.raises(RuntimeError, match="cannot be multiplied"):
        gradoracle.compare(layer, [torch.ones(2, 4)])
    assert layer.weight is weight


def test_autocast():
    class Mixed(nn.Linear):
        @torch.autocast("cpu", torch.bfloat16)
        def forward(self, x):
            return super().forward(x).tanh().float()

    layer, x = Mixed(16, 16), torch.randn(16, 16)
    assert gradoracle.compare(layer, [x]).ok
    assert gradoracle.compare(layer, [x], candidate=planted(layer, 1.3)).verdict == "wrong"


def test_a_hook_on_a_parameter_acts_on_its_gradient():
    plain, hooked = nn.Linear(3, 3), nn.Linear(3, 3)
    hooked.weight.register_hook(lambda grad: 1.01 * grad)
    report = gradoracle.compare(plain, [torch.linspace(-1, 1, 12).view(4, 3)], candidate=hooked)
    assert [found.cause for found in report.findings] == ["scale"]
    assert "parameter weight" in str(report)
