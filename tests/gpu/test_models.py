"""`watch` on a small Llama and a small ResNet, as transformers builds them."""

import pytest
import torch

import gradoracle
from gradoracle._core.arrays import LARGE
from tests.watch.models import plant

pytestmark = pytest.mark.exhaustive


def llama(transformers, dtype, device):
    # On a GPU the output layer is large enough for its check to stay there.
    width, vocabulary = (256, LARGE // 256) if device == "cuda" else (64, 256)
    config = transformers.LlamaConfig(
        num_hidden_layers=2,
        hidden_size=width,
        intermediate_size=2 * width,
        vocab_size=vocabulary,
        num_attention_heads=4,
        num_key_value_heads=2,
    )
    tokens = torch.randint(vocabulary, (2, width // 4), device=device)
    batch = {"input_ids": tokens, "labels": tokens}
    return transformers.LlamaForCausalLM(config), batch, "model.layers.1.mlp.down_proj"


def resnet(transformers, dtype, device):
    width, side = (32, 64) if device == "cuda" else (8, 32)
    config = transformers.ResNetConfig(
        embedding_size=width,
        hidden_sizes=[width, 2 * width],
        depths=[1, 1],
        layer_type="basic",
        num_labels=10,
    )
    images = torch.randn(4, 3, side, side, dtype=dtype, device=device)
    batch = {"pixel_values": images, "labels": torch.randint(10, (4,), device=device)}
    path = "resnet.encoder.stages.1.layers.0.layer.0.convolution"
    return transformers.ResNetForImageClassification(config), batch, path


@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
@pytest.mark.parametrize("build", [llama, resnet])
def test_watch_passes_a_model_and_names_a_planted_fault(build, dtype, device):
    torch.manual_seed(0)
    dtype = getattr(torch, dtype)
    model, batch, path = build(pytest.importorskip("transformers"), dtype, device)
    model.to(device, dtype)

    def watched():
        model.zero_grad()
        with gradoracle.watch(model) as run:
            model(**batch).loss.backward()
        return run

    run = watched()
    assert run.ok and path in run.reports, str(run)
    if build is llama:
        assert run.reports["lm_head"].device.startswith(device)
    plant(model.get_submodule(path), 1.1)
    run = watched()
    assert (run.failures, run.unchecked) == ([path], {}), str(run)
