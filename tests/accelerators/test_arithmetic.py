"""A GPU's arithmetic, emulated: fast functions, narrow products and sums, autocast and float8."""

import ast
import re

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from click.testing import CliRunner
from torch._subclasses import FakeTensorMode

from gradoracle import compare, fixtures
from gradoracle.adapters import _jax_settings, _torch_settings
from gradoracle.cli import main

FLOAT8 = ["float8_e4m3fn", "float8_e5m2"]


def randn(*shape, seed=0, dtype=np.float32):
    return np.random.default_rng(seed).normal(size=shape).astype(dtype)


def tensors(*arrays):
    return list(map(torch.from_numpy, arrays))


def scaling(function, position, factor):
    """The same PyTorch function, with one input's gradient off by a factor."""

    def faulty(*inputs):
        x = inputs[position].clone()
        if x.requires_grad:
            x.register_hook(lambda grad: None if grad is None else grad * factor)
        return function(*inputs[:position], x, *inputs[position + 1 :])

    return faulty


def exp(x):
    return np.exp2((x * np.float32(np.log2(np.e))).astype(float)).astype("f")


def sigmoid(x):
    return 1 / (1 + exp(-x))


def power(x, y):
    return np.exp2(y * np.log2(x))


def on_a_grid(function):
    """A function with an absolute error of up to 2⁻²², which is within NVIDIA's figures."""
    return lambda x: (np.round(function(x.astype(float)) * 2**21) / 2**21).astype("f")


sin, cos, log = map(on_a_grid, (np.sin, np.cos, np.log))
X = randn(4096)
FAST = {
    "exp": ([10 * X], exp, lambda g, x: g * exp(x)),
    "sigmoid": ([10 * X], sigmoid, lambda g, x: g * sigmoid(x) * (1 - sigmoid(x))),
    "log": ([1 + X / 10], log, lambda g, x: g / x),
    "sin": ([X.clip(-3, 3)], sin, lambda g, x: g * cos(x)),
    "cos": ([X.clip(-3, 3)], cos, lambda g, x: -g * sin(x)),
    "power": (
        [1 + 20 * abs(X), 4 * X[::-1]],
        power,
        lambda g, x, y: (g * y * power(x, y - 1), g * power(x, y) * np.log(x)),
    ),
}


@pytest.mark.parametrize("op", FAST)
def test_fast_functions_pass_and_a_small_fault_in_them_is_seen(op):
    inputs, forward, backward = FAST[op]
    assert compare(op, inputs, candidate=(forward, backward)).ok
    faulty = (forward, lambda g, *inputs: backward(g * np.float32(1.00002), *inputs))
    assert compare(op, inputs, candidate=faulty).findings


def test_a_fast_exp_is_not_sound_in_float64():
    pair = (lambda x: exp(x.astype("f")).astype(float), lambda g, x: g * np.exp(x))
    assert compare("exp", [X.astype(float)], candidate=pair).findings


def cut_to_tf32(x):
    return (np.ascontiguousarray(x).view(np.uint32) & 0xFFFFE000).view(np.float32)


def rounded_to(dtype):
    return lambda x: x.astype(dtype).astype("f")


def scaled_to_e4m3(x):
    scale = np.float32(448) / (abs(x).max() or 1)
    return rounded_to("float8_e4m3fn")((x * scale).clip(-448, 448)) / scale


def with_operands(narrow):
    return lambda a, b: narrow(a) @ narrow(b)


def with_sums_in(dtype):
    def product(a, b):
        total = np.zeros((len(a), b.shape[1]), dtype)
        for column, row in zip(a.T.astype("f"), b.astype("f")):
            total = (total + np.outer(column, row)).astype(dtype)
        return total.astype(a.dtype)

    return product


def matmul_pair(product, fault=1):
    return product, lambda g, a, b: (fault * product(g, b.T), product(a.T, g))


NARROW = [
    (with_operands(cut_to_tf32), "float32", 64, {"matmul": "tf32"}),
    (with_operands(rounded_to("bfloat16")), "float32", 64, {"matmul": "bfloat16"}),
    (with_operands(scaled_to_e4m3), "float32", 64, {"matmul": "float8_e4m3fn"}),
    (with_sums_in("float16"), "float16", 1024, {"accumulate": "float16"}),
    (with_sums_in("bfloat16"), "bfloat16", 512, {"accumulate": "bfloat16"}),
]


@pytest.mark.parametrize(("product", "dtype", "terms", "precision"), NARROW)
def test_the_report_names_the_precision_that_passes(product, dtype, terms, precision):
    inputs = [randn(16, terms, dtype=dtype), randn(terms, 16, seed=1, dtype=dtype)]
    report = compare("matmul", inputs, candidate=matmul_pair(product))
    assert report.findings
    assert ast.literal_eval(re.search("passes with precision=(.*?);", str(report))[1]) == precision
    assert compare("matmul", inputs, candidate=matmul_pair(product), precision=precision).ok
    faulty = compare("matmul", inputs, candidate=matmul_pair(product, 1.5), precision=precision)
    assert faulty.verdict == "wrong" and "passes with" not in str(faulty)


@pytest.mark.parametrize("cotangent", [[[1.0029296875], [0]], randn(4, 256)], ids=["one", "many"])
def test_a_float16_gradient_that_went_through_bfloat16_is_seen(cotangent):
    def check(through):
        pair = (np.add, lambda g, x, b: (g, g.astype("f").sum(0).astype(through).astype(b.dtype)))
        return compare("add", [g, g[0]], candidate=pair, cotangents=[g])

    g = np.asarray(cotangent, np.float16)
    assert check("float32").ok
    assert [found.wrt for found in check("bfloat16").findings] == [1]


def test_a_scale_error_gets_no_advice_to_loosen_the_check():
    report = compare("matmul", [randn(8, 8)] * 2, candidate=matmul_pair(np.matmul, 1.001))
    assert report.findings and "passes with" not in str(report)


def test_tf32_for_products_leaves_other_steps_as_tight():
    def kernel(a, b, x):
        return a @ b, x.sin()

    def check(candidate, precision):
        inputs = tensors(randn(16, 16), randn(16, 16, seed=1), randn(256, seed=2))
        definition = lambda a, b, x: (a @ b, jnp.sin(x))  # noqa: E731
        return compare(definition, inputs, candidate=candidate, precision=precision)

    assert check(kernel, {"matmul": "tf32"}).ok
    assert check(scaling(kernel, 2, 1.0001), {"matmul": "tf32"}).findings
    assert check(scaling(kernel, 2, 1.0001), "tf32").ok


@pytest.mark.parametrize(
    ("precision", "message"),
    [({"dot": "tf32"}, "keys compute"), ({"matmul": "int8"}, "unknown"), ("matmul=", "unknown")],
)
def test_a_bad_precision_is_refused(precision, message):
    with pytest.raises(ValueError, match=message):
        compare("sin", [X], precision=precision)


def mixed(x, w):
    with torch.autocast("cpu", torch.bfloat16):
        return F.gelu(F.linear(x, w))


def test_autocast_is_followed_and_named():
    def definition(x, w):
        return jax.nn.gelu(x @ w.T, approximate=False)

    inputs = tensors(randn(32, 64), randn(48, 64, seed=1) / 8)
    report = compare(definition, inputs, candidate=mixed)
    assert report.ok and not report.notes
    faulty = compare(definition, inputs, candidate=scaling(mixed, 1, 1.1))
    assert faulty.verdict == "wrong" and "autocast to bfloat16" in str(faulty)
    assert compare(definition, inputs, candidate=mixed, precision="float32").findings


def test_autocast_that_narrows_nothing_loosens_nothing():
    with torch.autocast("cpu", torch.bfloat16):
        assert compare("sin", tensors(X), candidate=scaling(torch.sin, 0, 1.001)).findings


def test_pytorchs_flags_are_followed():
    def narrow(a, b):  # Few CPUs act on the flag, so this kernel rounds for itself.
        return a.bfloat16().float() @ b.bfloat16().float()

    inputs = tensors(randn(16, 32), randn(32, 16, seed=1))
    assert compare("matmul", inputs, candidate=narrow).findings
    torch.set_float32_matmul_precision("medium")
    try:
        report = compare("matmul", inputs, candidate=narrow)
        faulty = compare("matmul", inputs, candidate=scaling(narrow, 1, 1.1))
    finally:
        torch.set_float32_matmul_precision("highest")
    assert report.ok and not report.notes
    assert faulty.findings and "PyTorch's flags allow bfloat16" in str(faulty)


def test_a_dot_preset_of_jaxs_is_followed():
    def narrow(a, b):  # The CPU may ignore the preset, so this kernel rounds for itself.
        a, b = (jax.lax.reduce_precision(x, 8, 7) for x in (a, b))
        return jnp.dot(a, b, precision="BF16_BF16_F32")

    inputs = [randn(16, 32), randn(32, 16, seed=1)]
    assert compare("matmul", inputs, candidate=narrow).ok
    faulty = compare("matmul", inputs, candidate=lambda a, b: 1.1 * narrow(a, b))
    assert faulty.findings and "JAX's matmul precision" in str(faulty)


@pytest.mark.parametrize(
    ("platform", "precision", "format"),
    [
        ("gpu", None, "tf32"),
        ("tpu", None, "bfloat16"),
        ("cpu", None, None),
        ("gpu", (jax.lax.Precision.HIGHEST,) * 2, None),
    ],
)
def test_jaxs_default_depends_on_the_platform(platform, precision, format):
    assert _jax_settings.float32_products(platform, precision) == format


def test_on_cuda_pytorch_convolves_in_tf32_by_default_and_multiplies_in_float32():
    assert _torch_settings.float32_products("cuda", "conv") == "tf32"
    assert _torch_settings.float32_products("cuda", "matmul") is None


@pytest.mark.parametrize(("dtype", "short"), [("float16", "fp16"), ("bfloat16", "bf16")])
def test_cublas_may_sum_in_16_bits_while_its_flag_is_set(dtype, short):
    def allowed(function, device="cuda"):
        with FakeTensorMode():
            x = torch.empty(2, 4, 4, dtype=getattr(torch, dtype), device=device)
            return dict(_torch_settings.narrowings(lambda: function(x)))

    flag = f"allow_{short}_reduced_precision_reduction"
    for product in (lambda x: x @ x, lambda x: x.baddbmm(x, x), lambda x: F.linear(x, x.sum(0))):
        assert allowed(product) == {f"split={dtype}": f"PyTorch's {flag} is set"}
        assert not allowed(product, "cpu")
    assert not allowed(lambda x: x.sum(-1).softmax(-1).lgamma())
    setattr(torch.backends.cuda.matmul, flag, False)
    try:
        assert not allowed(lambda x: x @ x)
    finally:
        setattr(torch.backends.cuda.matmul, flag, True)


def float8_pair(fault=1):
    def backward(g, a, b, scale):
        g, a, b = (x.astype("f") for x in (g, a, b))
        return fault * scale * g @ b.T, scale * a.T @ g, np.sum(g * (a @ b))

    return lambda a, b, scale: a.astype("f") @ b.astype("f") * scale, backward


def scaled_product(a, b, scale):
    return a.astype("f") @ b.astype("f") * scale


@pytest.mark.parametrize("dtypes", [FLOAT8[:1] * 2, FLOAT8])
def test_float8_inputs_with_a_scale_are_checked_and_stored(dtypes, tmp_path):
    inputs = [*(randn(32, 32, seed=k, dtype=d) for k, d in enumerate(dtypes)), np.float32(0.3)]
    assert compare(scaled_product, inputs, candidate=float8_pair()).ok
    path = fixtures.write(tmp_path / "case.safetensors", scaled_product, inputs)
    assert [x.dtype.name for x in fixtures.load(path).inputs[:2]] == dtypes
    assert fixtures.verify(path, candidate=float8_pair()).ok
    assert fixtures.verify(path, candidate=float8_pair(1.5)).verdict == "wrong"


@pytest.mark.parametrize("framework", ["jax", "torch"])
def test_frameworks_take_float8(framework):
    inputs = [randn(32, 32, seed=k, dtype=ml_dtypes.float8_e4m3fn) for k in range(2)]
    widened = {"jax": lambda x: x.astype("f"), "torch": torch.Tensor.float}[framework]
    kernel = lambda a, b: widened(a) @ widened(b)  # noqa: E731
    assert compare("matmul", inputs, candidate=kernel, framework=framework).ok


def test_a_definition_may_cast_to_float8_with_a_scale():
    def quantised(x, w):
        return (x * 64).astype(jnp.float8_e4m3fn).astype(x.dtype) @ w / 64

    def kernel(x, w, fault=1):
        narrow = (x * 64).to(torch.float8_e4m3fn).float() / 64
        return (x + (narrow - x).detach()) @ w

    inputs = tensors(randn(32, 32), randn(32, 32, seed=1))
    assert compare(quantised, inputs, candidate=kernel).ok
    assert compare(quantised, inputs, candidate=scaling(kernel, 1, 1.5)).verdict == "wrong"


def test_the_commands_take_a_precision(tmp_path):
    def run(*words):
        return CliRunner().invoke(main, [*words, "--ops", "matmul", "--dtypes", "float32"])

    write = ("fixtures", "write", str(tmp_path))
    assert run(*write, "--precision", "matmul=tf32").exit_code == 0
    assert run(*write, "--precision", "matmul=tf32", "--check").exit_code == 0
    assert "'precision' is matmul=tf32" in run(*write, "--check").output
    path = next(
        p for p in fixtures.find(tmp_path) if all(x.ndim == 2 for x in fixtures.load(p).inputs)
    )
    assert fixtures.verify(path, candidate=matmul_pair(with_operands(cut_to_tf32))).ok
    assert run("check", "torch", "--precision", "dot=tf32").exit_code == 2
