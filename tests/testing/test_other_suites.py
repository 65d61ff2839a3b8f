"""`pytest --gradoracle` on suites that know nothing of gradoracle."""

import pytest

pytest_plugins = ["pytester"]
pytest.importorskip("torch")

CONFTEST = """
from functools import partial
import pytest, torch
from torch.autograd import gradcheck

@pytest.fixture
def early():
    return partial(gradcheck, fast_mode=True)

@pytest.fixture
def x():
    return torch.linspace(0.5, 2, 12, dtype=torch.float64).requires_grad_()
"""
SINE = """
import pytest, torch
from torch.autograd import gradcheck, gradgradcheck
from torch.autograd.gradcheck import GradcheckError

def sine(slope):
    class Sine(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return x.sin()

        @staticmethod
        def backward(ctx, grad):
            return grad * slope(*ctx.saved_tensors)
    return Sine.apply
"""
CALLS = """
def test_sound(x):
    assert gradcheck(sine(torch.cos), (x,), eps=1e-6, atol=1e-4) is True
    assert gradgradcheck(func=sine(torch.cos), inputs=x) is True

def test_expects_a_failure(x):
    with pytest.raises(GradcheckError, match="Jacobian mismatch"):
        torch.autograd.gradcheck(sine(torch.sin), x)
    assert gradcheck(sine(torch.sin), x, raise_exception=False) is False

def test_expects_an_error(x):
    with pytest.raises(ValueError, match="expects at least one input tensor"):
        gradcheck(torch.sin, x.detach())

def test_slightly_wrong(x, early):
    early(sine(lambda x: 1.0001 * x.cos()), x)
"""
DTYPES = """
def test_module(x):
    gradcheck(torch.nn.Linear(12, 2).double(), x)

def test_refuses(x):
    weight = torch.ones(12, dtype=torch.float64)
    gradcheck(lambda x: x.dot(weight), x)

def test_reads_its_input_from_outside(x):
    gradcheck(lambda _: x.sin(), x)

def test_wrong_in_16_bits(x):
    gradcheck(sine(lambda x: x.cos() * (2 if x.itemsize == 2 else 1)), x)
"""
JAX = """
import os, sys
assert "jax" not in sys.modules
os.environ["JAX_ENABLE_X64"] = "1"
import jax, jax.numpy as jnp
from jax.test_util import check_grads

def sine(factor):
    f = jax.custom_jvp(lambda x: jnp.sin(x))
    f.defjvps(lambda t, y, x: factor * t * jnp.cos(x))
    return f

def test_sound():
    assert check_grads(sine(1), (jnp.linspace(0.5, 2, 12),), order=2) is None

def test_slightly_wrong():
    check_grads(sine(1 + 1e-7), (jnp.linspace(0.5, 2, 12),), 1)
"""


@pytest.fixture
def run(pytester, monkeypatch):
    """Run a PyTorch suite in this process, which has imported the frameworks already."""
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
    # pytester would unload every module that the suite imports, and frameworks cannot load twice.
    monkeypatch.setattr("_pytest.pytester.SysModulesSnapshot.restore", lambda self: None)
    pytester.makeconftest(CONFTEST)

    def run(tests, *options, runner=pytester.runpytest_inprocess):
        pytester.makepyfile(SINE + tests)
        return runner("-p", "gradoracle.pytest_plugin", "--import-mode=importlib", *options)

    return run


def assert_calls_were_checked(result):
    result.assert_outcomes(passed=3, failed=1)
    result.stdout.fnmatch_lines(
        [
            "E *own checker passes this call.",
            "6 calls: 1 left to the framework, 2 pass, 3 wrong",
            "  left to the framework: *test_expects_an_error: ValueError*",
            "  wrong: *test_slightly_wrong: *cause: scale*",
        ]
    )


def test_calls_are_checked_only_with_the_option(run):
    assert_calls_were_checked(run(CALLS, "--gradoracle"))
    result = run(CALLS)
    result.assert_outcomes(passed=4)
    result.stdout.no_fnmatch_line("*= gradoracle =*")


@pytest.mark.slow
def test_workers_send_their_outcomes(run, pytester):
    options = "--gradoracle", "-p", "xdist", "-n", "2"
    assert_calls_were_checked(run(CALLS, *options, runner=pytester.runpytest_subprocess))


def test_float64_calls_are_repeated(run):
    result = run(DTYPES, "--gradoracle", "--gradoracle-dtypes", "float32,bfloat16")
    result.assert_outcomes(passed=3, failed=1)
    result.stdout.fnmatch_lines(
        [
            "4 calls: 4 pass",
            "4 calls repeated in bfloat16: 1 inconclusive, 1 pass, 1 refused, 1 wrong",
            "  wrong: *test_wrong_in_16_bits*",
            "4 calls repeated in float32: 1 inconclusive, 2 pass, 1 refused",
        ]
    )


def test_an_unknown_dtype_is_named(run):
    result = run("", "--gradoracle-dtypes", "int8")
    result.stderr.fnmatch_lines(["*must list float32, float16 or bfloat16, not 'int8'"])


@pytest.mark.slow
def test_jax_is_imported_by_the_suite_and_then_checked(pytester):
    pytester.makepyfile(JAX)
    result = pytester.runpytest_subprocess("--gradoracle-dtypes=float32", "-p", "no:jaxtyping")
    result.assert_outcomes(passed=1, failed=1)
    result.stdout.fnmatch_lines(
        ["2 calls: 1 imprecise, 1 pass", "1 call repeated in float32: 1 pass"]
    )


def test_parameters_that_the_call_does_not_name_are_left_alone(run):
    tests = """
class Teacher(torch.nn.Linear):
    def forward(self, x):
        return self.weight.detach() @ x + self.weight.sum()

def test_teacher(x):
    gradcheck(Teacher(12, 2).double(), x)
"""
    result = run(tests, "--gradoracle")
    result.assert_outcomes(passed=1)
    result.stdout.fnmatch_lines(["1 call: 1 pass"])
