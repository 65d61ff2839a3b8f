"""Whole models: a deep one, a pretrained one, one with Triton kernels, and small published ones."""

import copy
from pathlib import Path

import pytest
import torch

import gradoracle
from gradoracle.testing import interpret_triton
from tests.watch.models import plant, transformer

pytestmark = pytest.mark.slow
ROOT = Path(__file__).parents[2]


def first(count, values):
    """Parameters of which CI runs only the first `count`."""
    rest = [pytest.param(x, marks=pytest.mark.exhaustive) for x in values[count:]]
    return [*values[:count], *rest]


def watched(model, batch):
    with gradoracle.watch(model) as run:
        model(batch).backward()
    return run


@pytest.mark.parametrize("seed", first(3, range(20)))
def test_twelve_sound_layers_raise_no_alarm(seed):
    run = watched(*transformer(seed, torch.bfloat16, layers=12))
    assert run.ok and len(run.reports) == 12 * 9 + 3, str(run)


@pytest.mark.parametrize("layer", first(4, [0, 11, *range(1, 11)]))
def test_five_percent_in_any_of_twelve_layers_names_that_module(layer):
    model, batch = transformer(layer, torch.bfloat16, layers=12)
    path = f"blocks.{layer}"
    paths = [name for name, _ in model.get_submodule(path).named_modules(prefix=path)]
    path = paths[layer % len(paths)]
    plant(model.get_submodule(path))
    run = watched(model, batch)
    assert (run.failures, run.unchecked) == ([path], {}), str(run)


@pytest.mark.exhaustive
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_distilgpt2_on_real_text(dtype):
    transformers, name = pytest.importorskip("transformers"), "distilbert/distilgpt2"
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=dtype)
    text = " ".join((ROOT / "LICENSE").read_text().split()[:128])
    tokens = transformers.AutoTokenizer.from_pretrained(name)(text, return_tensors="pt").input_ids
    norms, exact = [m for m in model.modules() if isinstance(m, torch.nn.LayerNorm)], {}

    def keep(norm, args, y):
        x = torch.nn.functional.layer_norm(args[0].detach().double(), y.shape[-1:], eps=norm.eps)
        y.register_hook(
            lambda v: exact.update({norm: {"weight": (v * x).sum(1), "bias": v.double().sum(1)}})
        )

    hooks = [norm.register_forward_hook(keep) for norm in norms]
    tokens = tokens[:, :128]
    with gradoracle.watch(model) as run:
        loss = model(tokens, labels=tokens).loss
        for hook in hooks:
            hook.remove()
        loss.backward()
    assert not run.unchecked and len(run.reports) == 6 * 9 + 6, str(run)
    assert run.ok or dtype is torch.bfloat16, str(run)
    for path in run.failures:  # float64 must confirm that PyTorch's layer norm loses digits.
        norm = model.get_submodule(path)
        assert norm in norms and run.reports[path].verdict == "imprecise", str(run)
        for found in run.reports[path].findings:
            truth, got = exact[norm][found.name], norm.get_parameter(found.name).grad
            assert (got - truth).norm() > 3 * (truth.to(dtype) - truth).norm()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_llama_with_ligers_kernels(dtype, monkeypatch):
    pytest.importorskip("triton")
    interpret_triton()
    transformers = pytest.importorskip("transformers")
    liger = pytest.importorskip("liger_kernel.transformers")
    llama = transformers.models.llama.modeling_llama
    torch.manual_seed(0)
    sizes = {"hidden_size": 64, "intermediate_size": 128, "vocab_size": 256}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2}
    config = transformers.LlamaConfig(num_hidden_layers=2, **sizes, **heads)
    plain = llama.LlamaForCausalLM(config).to(dtype)
    model, tokens = copy.deepcopy(plain), torch.randint(256, (2, 16))
    # Liger replaces names in Llama's Python module, which the reference would then use too.
    originals = dict(vars(llama))
    liger.apply_liger_kernel_to_llama(model=model)
    patched = {name: x for name, x in vars(llama).items() if x is not originals.get(name)}
    vars(llama).update(originals)
    assert "apply_rotary_pos_emb" in patched

    def step(**options):
        with gradoracle.watch(model, **options) as run:
            with monkeypatch.context() as patch:
                patch.setattr(llama, "apply_rotary_pos_emb", patched["apply_rotary_pos_emb"])
                loss = model(tokens, labels=tokens).loss
            loss.backward()
        return run

    run = step(reference=plain)
    assert run.ok, str(run)
    assert {"", "model.norm", "model.layers.0.mlp", "model.layers.0.self_attn"} <= set(run.reports)
    assert list(step(only="model.norm").unchecked) == ["model.norm", "(outside)"]
    plant(model.model.layers[1].mlp)
    assert step(reference=plain, only="*.mlp").failures == ["model.layers.1.mlp"]


def llama(transformers, kind="Llama", **options):
    sizes = {"hidden_size": 32, "intermediate_size": 48, "vocab_size": 64, "num_hidden_layers": 2}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 8}
    config = getattr(transformers, f"{kind}Config")(**sizes, **heads, **options)
    return getattr(transformers, f"{kind}ForCausalLM")(config)


def qwen3_moe(transformers):
    experts = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
    return llama(transformers, "Qwen3Moe", output_router_logits=True, **experts)


def mamba(transformers):
    sizes = {"hidden_size": 16, "state_size": 4, "vocab_size": 64, "num_hidden_layers": 2}
    return transformers.MambaForCausalLM(transformers.MambaConfig(**sizes))


def t5(transformers):
    sizes = {
        "d_model": 32,
        "d_kv": 8,
        "d_ff": 48,
        "num_layers": 1,
        "num_heads": 4,
        "vocab_size": 64,
    }
    config = transformers.T5Config(dropout_rate=0.0, decoder_start_token_id=0, **sizes)
    return transformers.T5ForConditionalGeneration(config)


def vit(transformers):
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_labels": 5}
    config = transformers.ViTConfig(image_size=12, patch_size=4, num_attention_heads=4, **sizes)
    return transformers.ViTForImageClassification(config)


def lora(transformers, dtype):
    """Its first step, in which one factor is 0. The factors stay in float32 in any model."""
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(r=4, target_modules=["q_proj", "v_proj"])
    return peft.get_peft_model(llama(transformers).to(dtype), config)


@pytest.mark.parametrize("seed", first(1, range(5)))
@pytest.mark.parametrize("arithmetic", first(2, ["float32", "bfloat16", "autocast"]))
@pytest.mark.parametrize("build", [llama, qwen3_moe, mamba, t5, vit, lora])
def test_published_architectures_pass_both_checks(build, arithmetic, seed):
    transformers = pytest.importorskip("transformers")
    torch.manual_seed(seed)
    dtype = torch.bfloat16 if arithmetic == "bfloat16" else torch.float32
    model = lora(transformers, dtype) if build is lora else build(transformers).to(dtype)
    tokens = torch.randint(64, (2, 8))
    batch = {"input_ids": tokens, "labels": tokens}
    if build is vit:
        batch = {"pixel_values": torch.randn(2, 3, 12, 12).to(dtype), "labels": torch.arange(2)}

    def loss(model):
        with torch.autocast("cpu", enabled=arithmetic == "autocast"):
            return model(**batch).loss

    with gradoracle.watch(model.train()) as run:
        loss(model).backward()
    report = gradoracle.check_step(model, loss, raise_exception=False)
    assert run.ok and report.ok, f"{run}\n{report}"
    last = model.get_parameter(next(check.name for check in report.checks if check.power))
    last.grad *= 1.5
    assert len(gradoracle.check_step(model, loss, raise_exception=False).findings) == 1
