"""The compiled oracle: on a second CPU device, lowered for CUDA, and on a GPU if there is one."""

import math
import os
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from gradoracle import adapter, compare, reference
from gradoracle._catalogue import resolve
from gradoracle._oracle import devices
from gradoracle._rounding import ErrorInterpreter
from tests.oracle.lowering import lowered_for_cuda
from tests.routes.routes import forced


def has_gpu():
    try:
        return bool(jax.devices("cuda"))
    except RuntimeError:
        return False


needs_gpu = [pytest.mark.gpu, pytest.mark.skipif(not has_gpu(), reason="no CUDA device")]
DEVICES = ["cpu:1", pytest.param("cuda", marks=needs_gpu)]
X = np.linspace(-0.9, 0.9, 12, dtype=np.float32).reshape(3, 4)


def attention_like(x):
    return jax.nn.softmax(jnp.sort(x) @ x.T).max(0)


@pytest.mark.parametrize("device", DEVICES)
def test_references_stay_float64(device):
    x = np.array([0.5, 1.0, 1e-310])
    found = reference("arcsin", [x], order=2, cotangents=[[1, 0, 1]], device=device)
    np.testing.assert_allclose(found.grad(2), [0.5 / 0.75**1.5, 0, 1e-310], rtol=1e-12)
    found = reference("tanh", [np.float32([25, 0.5])], device=device)
    np.testing.assert_allclose(
        found.grad(), [math.cosh(25) ** -2, math.cosh(0.5) ** -2], rtol=1e-14
    )


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("op", [lambda x: jnp.abs(x - X[0, 0].item()) * jnp.exp(x), attention_like])
@pytest.mark.slow
def test_verdicts_on_a_device(op, device):
    report = compare(op, [X], device=device)
    assert report.ok and report.device == device and f"computed on {device}" in str(report), report
    faulty = jax.custom_jvp(op)
    faulty.defjvp(lambda x, t: (op(*x), 1.02 * jax.jvp(op, x, t)[1]))
    assert compare(op, [X], candidate=faulty, device=device).verdict == "wrong"


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("op", ["log", "clip", "mod", "softplus", "power", "gammaln", "sinc"])
def test_a_device_agrees_with_the_host(op, device):
    inputs = [X + 1, X + 2][: len(resolve(op).domain)]
    found, host = (reference(op, inputs, order=2, device=place) for place in (device, "cpu"))
    np.testing.assert_allclose(found.grad(2), host.grad(2), rtol=1e-12)


@pytest.mark.parametrize("device", DEVICES)
def test_the_error_of_xlas_own_functions_blames_no_kernel(device):
    pair = (np.log1p, lambda grad, x: grad / (1 + x))
    x = np.linspace(-0.45, -0.35, 4000)
    assert compare("log1p", [x], candidate=pair, framework=adapter("numpy"), device=device)


def test_a_large_problem_follows_its_inputs_and_a_small_one_stays_in_numpy():
    x = jax.device_put(X, jax.devices("cpu")[1])
    assert compare("sin", [x]).device == "cpu"
    with forced("compiled"):
        assert compare("sin", [x]).device == "cpu:1"


def test_a_new_shape_compiles_nothing():
    compiles = []

    def listen(event, duration, **_):
        compiles.extend([event] * ("backend_compile" in event))

    reference("cosh", [np.ones(5)], device="cpu:1")
    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        found = reference("cosh", [np.ones((7, 3))], device="cpu:1")
        assert not compiles
        reference("sinh", [np.ones(3)], order=2, device="cpu:1")
        assert compiles
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)
    np.testing.assert_allclose(found.grad(), np.full((7, 3), math.sinh(1)), rtol=1e-14)


def masked_recurrence(x):
    def advance(state, row):
        return (jax.nn.relu(state * jnp.exp(row) + row),) * 2

    states = jax.lax.scan(advance, x[0], x)[1]
    return jax.nn.softmax(jnp.where(np.tri(3, 4, dtype=bool), states, -jnp.inf))


@pytest.mark.parametrize("op", ["arcsin", "mod", "softmax", "layer_norm", attention_like])
def test_the_oracle_lowers_for_cuda_in_float64(op):
    exported = lowered_for_cuda(op, [X, X + 2] if op == "mod" else [X], order=2)
    assert exported.platforms == ("cuda",)
    assert {a.dtype.name for a in exported.out_avals} == {"float64"}


@pytest.mark.parametrize("settings", [{"flip": True, "count": 3}, {"track_zeros": True}])
def test_masks_branches_and_loops_lower_for_cuda(settings):
    code = lowered_for_cuda(masked_recurrence, [X], **settings).mlir_module()
    assert "stablehlo.while" in code and "callback" not in code


def test_a_product_on_a_device_never_takes_tf32():
    code = lowered_for_cuda("matmul", [X, X.T], dtype=np.float32).mlir_module()
    products = [line for line in code.splitlines() if "dot_general" in line and "stablehlo" in line]
    assert products and all("HIGHEST" in line for line in products)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("op", [masked_recurrence, lambda x: jnp.clip(x, -0.5, 0.5)])
@pytest.mark.slow
def test_masks_ties_and_loops_of_a_large_problem_run_on_the_device(op, device, monkeypatch):
    """Every program goes through this method, those of a survey of ties too."""

    def noting_the_namespace(interpreter, *arguments):
        seen.append(interpreter.xp)
        return run(interpreter, *arguments)

    seen, run = [], ErrorInterpreter.run
    monkeypatch.setattr(ErrorInterpreter, "run", noting_the_namespace)
    with forced("compiled"):
        report = compare(
            op, [np.where(X[1, 1] == X, 0, np.where(X[2, 1] == X, 0.5, X))], device=device
        )
    assert report.ok and report.device == device and set(seen) == {jnp}, report


@pytest.mark.parametrize("call", [compare, reference])
@pytest.mark.parametrize("device", ["cuda:99", "cpu:99", "abacus"])
def test_a_missing_device_is_an_error(call, device):
    with pytest.raises(ValueError, match=f"cannot use the device '{device}'"):
        call("sin", [X], device=device)


def test_inputs_on_a_device_that_jax_cannot_use_are_judged_on_the_cpu():
    assert devices.choose_device(None, ["mps:0"]).name == "cpu"


@pytest.mark.parametrize(("given", "found"), [(None, "false"), ("true", "true")])
def test_preallocation_is_off_unless_the_user_chose(given, found):
    name = "XLA_PYTHON_CLIENT_PREALLOCATE"
    env = {key: value for key, value in {**os.environ, name: given}.items() if value}
    code = f"import os, gradoracle; print(os.environ[{name!r}])"
    assert (
        subprocess.check_output([sys.executable, "-c", code], env=env, text=True).strip() == found
    )


@pytest.mark.gpu
@pytest.mark.skipif(not has_gpu(), reason="no CUDA device")
def test_cuda_tensors_are_taken_as_they_are():
    torch = pytest.importorskip("torch")
    seen = []

    def candidate(a, b):
        seen.append(a.device.type)
        return a @ b

    x = torch.from_numpy(X).cuda()
    report = compare("matmul", [x, x.T], candidate=candidate, order=2, device="cuda:0")
    assert report.ok and report.device == "cuda:0" and set(seen) == {"cuda"}
