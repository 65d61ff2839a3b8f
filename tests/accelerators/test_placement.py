"""Where the candidate and the oracle run. A second CPU device stands in for a GPU."""

import os
import subprocess
import sys
from importlib import metadata

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch

from gradoracle import Adapter, adapter, compare, reference, testing
from gradoracle._sweep import execute
from gradoracle._sweep.tasks import Settings, Task

X = np.linspace(0.1, 1, 4, dtype=np.float32)


def test_a_definitions_preset_does_not_round_the_reference():
    a, b = np.random.default_rng(0).normal(size=(2, 16, 16)).astype("f")
    found = reference(lambda a, b: jnp.dot(a, b, precision="BF16_BF16_F32"), [a, b], device="cpu:1")
    np.testing.assert_allclose(found.value, a.astype(float) @ b, rtol=1e-9)


@pytest.mark.parametrize("framework", ["jax", adapter("jax")], ids=["name", "object"])
@pytest.mark.parametrize("named", [True, False])
def test_device_moves_the_candidate_and_the_oracle(framework, named):
    def sine(x):
        seen.update(() if isinstance(x, jax.core.Tracer) else x.devices())
        return jnp.sin(x)

    seen, second = set(), jax.devices("cpu")[1]
    device = "cpu:1" if named else second
    report = compare("sin", [X], candidate=sine, framework=framework, device=device)
    assert report.ok and report.device == "cpu:1" and seen == {second}


def test_an_adapter_that_cannot_be_moved_is_refused():
    class Configured(Adapter):
        name = "configured"

        def __init__(self, options):
            self.options = options

    with pytest.raises(ValueError, match="cannot move"):
        compare("sin", [X], framework=Configured({}), device="cpu:1")


@pytest.mark.parametrize("asked", [True, False])
def test_a_reproducer_runs_on_the_same_device(asked, capsys):
    x, device = (X, "cpu:1") if asked else (jax.device_put(X, jax.devices("cpu")[1]), None)
    seen = []

    def cos(x):
        seen.extend([] if isinstance(x, jax.core.Tracer) else x.devices())
        return jnp.cos(x)

    exec(compare("sin", [x], candidate=jnp.cos, device=device).reproducer, {"cos": cos})
    assert capsys.readouterr().out.startswith("wrong") and set(seen) == {jax.devices("cpu")[1]}


def test_a_candidate_may_run_where_the_oracle_cannot():
    """PyTorch takes any number for its CPU, and JAX has only two."""
    report = compare("sin", [X], framework="torch", device="cpu:7")
    assert report.ok and report.device == "cpu"
    settings = Settings("torch", device="cpu:7", cache=False, precision="matmul=tf32")
    results = execute.run(vars(settings), Task("sin", "float32", 0, 0, "first", False))
    assert {result["verdict"] for result in results} == {"pass"}


@pytest.mark.parametrize("started", ["", "jax.devices()"], ids=["fresh", "started"])
def test_jax_platforms_may_leave_out_the_cpu(started):
    code = f"""
import gradoracle, jax
from jax._src import xla_bridge
xla_bridge.register_backend_factory("standin", xla_bridge.make_cpu_client)
{started}
assert gradoracle.compare("softmax", [[0.5, 1.0, 2.0]]).ok
"""
    subprocess.run(
        [sys.executable, "-c", code], env=os.environ | {"JAX_PLATFORMS": "standin"}, check=True
    )


def test_cuffts_refusal_is_unsupported():
    def refuse(x):
        raise RuntimeError(
            "cuFFT only supports dimensions whose sizes are powers of two when computing in half "
            "precision, but got a signal size of[5]"
        )

    assert compare("sin", [torch.ones(5).half()], candidate=refuse).verdict == "unsupported"


def test_the_plugin_leaves_an_unrelated_suites_environment_alone():
    name = "XLA_PYTHON_CLIENT_PREALLOCATE"
    code = f"""
import os, pytest, gradoracle.pytest_plugin
assert {name!r} not in os.environ
gradoracle.Verdict
assert os.environ[{name!r}] == "false"
"""
    env = {key: value for key, value in os.environ.items() if key != name}
    subprocess.run([sys.executable, "-c", code], env=env, check=True)


def test_an_unsupported_triton_is_refused_by_name(monkeypatch):
    monkeypatch.setattr(metadata, "version", lambda name: "2.1.0")
    with pytest.raises(RuntimeError, match=r"supports Triton 3\.2 to 3\.9, not 2\.1\.0"):
        testing.interpret_triton()
