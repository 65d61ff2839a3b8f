"""Other people's kernels: on a GPU if there is one, and in the interpreters otherwise.

The default test run leaves this folder out. Name it to run it: `pytest tests/real_kernels`.
"""

import os

import pytest
import torch

from gradoracle import testing

GPU = torch.cuda.is_available()
if GPU:
    # Triton's float32 products would be in TF32, which the tests would have to declare.
    os.environ.setdefault("TRITON_F32_DEFAULT", "ieee")
else:
    testing.interpret_triton()


def pytest_generate_tests(metafunc):
    if "device" in metafunc.fixturenames:
        metafunc.parametrize(
            "device", [pytest.param("cuda", marks=pytest.mark.gpu) if GPU else "cpu"]
        )


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """The interpreters take a minute for some kernels, so there CI runs only bfloat16."""
    for item in items:
        is_long = item.path.name in ("test_linear_attention.py", "test_pallas.py")
        dtype = item.callspec.params.get("dtype") if hasattr(item, "callspec") else None
        if is_long and dtype in ("float16", "float32") and not GPU:
            item.add_marker(pytest.mark.exhaustive)


@pytest.fixture(params=["float32", "float16", "bfloat16"])
def dtype(request):
    return request.param


@pytest.fixture
def draw(dtype, device):
    """A function that draws normal numbers, applies `then`, and returns a tensor under test."""
    random = torch.Generator().manual_seed(int(os.environ.get("GRADORACLE_SEED", "0")))

    def draw(*shape, then=lambda x: x, grad=True):
        x = then(torch.randn(shape, generator=random))
        return x.to(device, getattr(torch, dtype)).requires_grad_(grad)

    return draw
