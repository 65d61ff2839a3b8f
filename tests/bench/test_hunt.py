"""`python -m benchmarks.hunt`: each of its two checks sees a fault, and passes a sound layer."""

import pytest

torch = pytest.importorskip("torch")
hunt = pytest.importorskip("benchmarks.hunt")


class IgnoresStrides(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return 2 * x

    @staticmethod
    def backward(ctx, grad):
        if grad.is_contiguous(memory_format=torch.channels_last):
            return 2 * grad.movedim(1, 3).reshape(grad.shape)
        return 2 * grad


@pytest.mark.parametrize("layout", hunt.LAYOUTS)
def test_a_layout_changes_only_the_strides(layout):
    x = torch.arange(120.0).view(2, 3, 4, 5)
    copy = hunt.LAYOUTS[layout](x)
    assert torch.equal(copy, x) and copy.is_contiguous() == (layout == "contiguous")


def test_a_sound_layer_passes_both_checks():
    report, layouts = hunt.examine("conv", (1, 4, 2, 3))
    assert report.ok and layouts == []


@pytest.mark.parametrize("image", [(2, 4, 2, 3), (1, 4, 2, 3)])
def test_both_checks_try_a_channels_last_cotangent(image, monkeypatch):
    monkeypatch.setitem(hunt.LAYERS, "planted", lambda x: IgnoresStrides.apply(x))
    report, layouts = hunt.examine("planted", image)
    assert [finding.cause for finding in report.findings] == ["layout"]
    assert "contiguous x, contiguous other inputs, channels-last cotangent" in layouts
    assert not any(layout.endswith("contiguous cotangent") for layout in layouts)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("layer", "image", "backend"),
    [
        ("instance_norm", (1, 4, 5, 6), None),
        ("instance_norm_rows", (2, 4, 1, 6), None),
        ("conv_norm_tokens", (1, 4, 5, 6), None),
        ("conv_norm_tokens", (2, 4, 1, 6), None),
        ("avg_pool_ceil", (2, 4, 5, 6), "inductor"),
        ("bilinear_by_factor", (2, 4, 5, 6), "aot_eager"),
    ],
)
def test_both_checks_find_what_the_manual_lists(layer, image, backend):
    report, layouts = hunt.examine(layer, image, backend)
    assert report.verdict == "wrong" and layouts
