"""Every form of input either works, or raises an error that names the cause."""

import inspect
import subprocess
import sys
import traceback
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch

import gradoracle
from gradoracle import compare, define, reference
from gradoracle._core.formats import parse_dtype
from tests.kernels import kernel, tampered

GRID = np.linspace(0.1, 0.9, 6).reshape(2, 3)


def read_only():
    array = GRID.copy()
    array.flags.writeable = False
    return array


def made_in_inference_mode():
    with torch.inference_mode():
        return torch.tensor(GRID)


FORMS = {
    "nested lists": lambda: [GRID.tolist()],
    "a Python float": lambda: [0.5],
    "a Python int": lambda: [2],
    "a bare float": lambda: 0.5,
    "a bare array": lambda: GRID,
    "a bare tensor": lambda: torch.tensor(GRID),
    "a NumPy scalar": lambda: [np.float32(0.5)],
    "a 0-d tensor": lambda: [torch.tensor(0.5, dtype=torch.bfloat16)],
    "read-only": lambda: [read_only()],
    "byte-swapped": lambda: [GRID.astype(">f4")],
    "Fortran order": lambda: [np.asfortranarray(GRID)],
    "reversed": lambda: [GRID[::-1, ::-2]],
    "broadcast": lambda: [np.broadcast_to(GRID[0], (4, 3))],
    "a field of records": lambda: [np.array([(1, 0.5), (2, 0.25)], "i1,f8")["f1"]],
    "a Parameter": lambda: [torch.nn.Parameter(torch.tensor(GRID))],
    "a non-leaf": lambda: [torch.tensor(GRID, requires_grad=True) * 2],
    "an expanded tensor": lambda: [torch.tensor(GRID[0]).bfloat16().expand(4, 3)],
    "an inference tensor": lambda: [made_in_inference_mode()],
    "a JAX array": lambda: [jnp.asarray(GRID, jnp.bfloat16)],
    "NaN and infinity": lambda: [[0.5, 1.0, 2.0, np.nan, np.inf]],
}


@pytest.mark.parametrize("form", FORMS)
def test_forms_of_input(form):
    assert compare("sin", FORMS[form](), framework="torch", order=2)
    faulty = tampered(torch.sin, torch.neg)
    assert compare("sin", FORMS[form](), framework="torch", candidate=faulty).verdict == "wrong"


def test_numpy_arrays_and_numbers_go_to_jax():
    assert compare("ASIN", [[0.5, -0.3]], order=2).framework == "jax"
    assert compare(lambda x: x * jnp.tanh(x), [GRID])


def test_a_python_number_beside_a_tensor():
    assert compare("power", [torch.tensor(GRID).float(), 1.7], order=2)


def test_an_empty_array_checks_nothing():
    report = compare("sin", [torch.zeros(0, 3)])
    assert report.verdict == "inconclusive" and "empty" in str(report)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_calls_with_autograd_off(mode):
    with mode():
        assert compare("sin", [torch.tensor(GRID)], order=2)
        assert not torch.is_grad_enabled()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize("hidden", [-torch.inf, -1e9])
def test_an_additive_attention_mask(hidden, dtype):
    # With only two scores in a row, the second derivative can be too small for bfloat16 to show.
    scores = torch.linspace(-2, 2, 32).reshape(4, 8)
    inputs = [scores.to(dtype), torch.full((4, 8), hidden).triu(5).to(dtype)]

    def masked(x, mask):
        return (x + mask).softmax(-1)

    def definition(x, mask):
        return jax.nn.softmax(x + mask)

    report = compare(definition, inputs, candidate=masked, order=2)
    assert report.ok and (report.unchecked == 0 or dtype == torch.bfloat16), report
    assert compare(definition, inputs, candidate=tampered(masked, torch.neg)).verdict == "wrong"


def test_a_nan_may_take_either_branch():
    x = torch.tensor([[torch.nan, 1.0, -1.0], [2.0, 1.0, -1.0]])
    for relu in (torch.relu, lambda x: x.clamp(min=0)):
        assert compare(
            lambda x: jax.nn.relu(x).sum(1), [x], candidate=lambda x, f=relu: f(x).sum(1)
        )


def test_integer_and_boolean_arguments_and_several_outputs():
    def definition(x, index, mask, *, gain):
        return jnp.where(mask, x[index], 0) * gain, x.argmax(), x.sum() ** 2

    def candidate(x, index, mask, *, gain):
        assert (index.dtype, mask.dtype) == (torch.int64, torch.bool)
        return x[index] * mask * gain, x.argmax(), x.sum() ** 2

    inputs = [torch.tensor([1.0, 2, 3]), torch.tensor([2, 2, 0]), torch.tensor([True, True, False])]
    assert compare(definition, inputs, candidate=candidate, params={"gain": 3.0}, order=3)
    found = reference(definition, inputs, params={"gain": 3.0}, cotangents=[([1, 2, 4], 0.5)])
    np.testing.assert_array_equal(found.grad(), [6, 6, 15])
    assert found.value[1] == 36


def test_wrt_is_a_position_in_inputs():
    faulty = tampered(torch.mul, torch.neg)
    inputs = [torch.tensor(GRID), torch.tensor(GRID[0])]
    assert compare("multiply", inputs, candidate=faulty, wrt=[1])
    assert compare("multiply", inputs, candidate=faulty, wrt=0).findings[0].wrt == 0
    np.testing.assert_allclose(reference("multiply", inputs, wrt=1).grad(wrt=1), GRID.sum(0))


def test_the_candidate_gets_copies_with_the_same_strides():
    x, seen = torch.tensor(GRID).T[::2], []
    v = torch.ones(2, 2, dtype=torch.float64)
    before = x.clone()

    def destructive(x):
        seen.append(x.stride())
        return kernel(torch.clone, lambda grad, *_: grad.mul_(1))(x.exp_())

    assert compare("exp", [x], candidate=destructive, cotangents=[v])
    assert seen[:2] == [x.stride()] * 2 and torch.equal(x, before) and v.eq(1).all()
    assert x.grad is None and not x.requires_grad


def test_global_settings_and_random_states_are_left_alone():
    def state():
        return dict(jax.config.values), np.geterr(), np.random.get_state()[1].tobytes()

    before, generator = state(), torch.get_rng_state()
    assert compare("arcsin", [GRID], order=2) and compare("arcsin", [torch.tensor(GRID)])
    assert state() == before and torch.equal(generator, torch.get_rng_state())
    assert jnp.ones(1).dtype == jnp.float32


def test_importing_loads_no_framework():
    code = "import sys, gradoracle; gradoracle.compare; print({'jax', 'torch'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"


def test_a_changed_closure_is_traced_again():
    gain = [2.0]

    def definition(x):
        return gain[0] * x

    assert reference(definition, [1.0]).grad() == 2
    gain[0] = 3.0
    assert reference(definition, [1.0]).grad() == 3


def test_a_function_named_like_a_library_function_keeps_its_own_meaning():
    @jax.jit
    def hypot(a, b):
        return a * b

    assert reference(hypot, [3.0, 4.0]).grad() == 4


def test_the_seed_fixes_the_report(monkeypatch):
    def report(**options):
        faulty = tampered(torch.sin, torch.neg)
        return compare("sin", [torch.tensor(GRID)], candidate=faulty, **options).to_dict()

    assert report() == report(seed=0) != report(seed=7)
    monkeypatch.setenv("GRADORACLE_SEED", "7")
    assert report() == report(seed=7)
    monkeypatch.setenv("GRADORACLE_SEED", "seven")
    with pytest.raises(ValueError, match="GRADORACLE_SEED"):
        report()


def test_threads_give_the_same_reports():
    calls = [(op, f) for op in ("tanh", "softmax", "relu") for f in ("torch", "jax")] * 3

    def report(call):
        return compare(call[0], [GRID - 0.1], framework=call[1], order=2, mode="both").to_dict()

    with ThreadPoolExecutor(6) as pool:
        together = list(pool.map(report, calls))
    assert together == list(map(report, calls))


@pytest.mark.parametrize(
    "spelling", ["fp16", "half", "Float16", torch.float16, np.float16, jnp.float16]
)
def test_dtype_spellings(spelling):
    assert parse_dtype(spelling) == np.float16
    assert compare("sin", [torch.tensor(GRID)], precision=spelling).power > 2**-11


def test_define():
    @define(domain=(-1, 1), elementwise=True)
    def cube(x, *, gain=1.0):
        return gain * x**3

    assert isinstance(cube, gradoracle.Op) and cube.name == "cube" and cube(2.0) == 8
    assert reference(cube, [[1.0, 2.0]], order=2, params={"gain": 2}).grad(2).tolist() == [12, 24]
    assert compare(cube, [torch.tensor(GRID)], candidate=lambda x: x * x * x, order=3)
    with pytest.raises(ValueError, match="declared elementwise"):
        reference(define(elementwise=True)(lambda x: jnp.cumsum(x[None])[0]), [GRID])


X = torch.tensor(GRID)


@pytest.mark.parametrize(
    ("op", "inputs", "options", "message"),
    [
        ("arcsine", [X], {}, "unknown operator 'arcsine'; did you mean 'arcsin'"),
        (3, [X], {}, "op must be"),
        ("sin", [0.5, -0.3], {}, r"takes 1 input \(x\), but got 2.*\[\[0.5, -0.3\]\]"),
        ("add", [X], {}, "takes 2 inputs"),
        ("add", [X, X.T], {}, r"does not fit inputs of shapes \(2, 3\), \(3, 2\)"),
        ("matmul", [X, X], {}, "does not fit inputs of shapes"),
        ("softmax", [X], {"params": {"axis": 4}}, "does not fit"),
        ("softmax", [X], {"params": {"dim": 0}}, "no parameter 'dim'; its parameters are: axis"),
        ("sin", [X], {"params": [1]}, "params must be a dict"),
        *[
            ("sin", [X], {"order": k}, "order must be a whole number")
            for k in (0, -1, 1.5, "2", 99)
        ],
        ("sin", [X], {"mode": "backward"}, "mode must be"),
        ("sin", [X], {"wrt": 1}, "wrt must be a whole number from 0 to 0"),
        ("sin", [X], {"wrt": []}, "nothing to differentiate"),
        ("sin", [torch.arange(3)], {}, "nothing to differentiate"),
        (jnp.argmax, [GRID], {}, "nothing to differentiate"),
        ("sin", ["0.5"], {}, "input 0 is str"),
        ("sin", [None], {}, "input 0 is NoneType"),
        ("sin", [[[1.0], [1.0, 2.0]]], {}, "not a rectangular array"),
        ("sin", [X.to(torch.float8_e5m2fnuz)], {}, "input 0 is float8_e5m2fnuz"),
        ("sin", [np.broadcast_to(0.5, (2**40,))], {}, "the budget is"),
        ("sin", [X], {"cotangents": [[1.0, 0.0]]}, r"cotangents\[0\] has shape \(2,\)"),
        ("sin", [X], {"cotangents": [X, X]}, "one entry per order"),
        ("sin", [X], {"cotangents": [X * torch.nan]}, "must be finite"),
        ("sin", [X], {"precision": "float8"}, "unknown precision"),
        ("sin", [X], {"seed": -1}, "seed must be"),
        ("sin", [X], {"framework": "torhc"}, "did you mean 'torch'"),
        ("sin", [X], {"candidate": 3}, "candidate must be a function"),
        ("add", [X, jnp.ones(3)], {}, "mix arrays of jax and torch"),
        (jnp.sin, [X], {}, "pass the function to check as candidate="),
        (torch.sin, [X], {"candidate": torch.sin}, "jax.numpy"),
        (lambda x: x if x.sum() > 0 else -x, [GRID], {}, "jax.numpy"),
    ],
)
def test_a_clear_error(op, inputs, options, message):
    with pytest.raises((ValueError, TypeError), match=message) as raised:
        compare(op, inputs, **options)
    assert len(str(raised.value)) < 400


def test_a_missing_framework_names_its_install_command():
    code = "import sys, gradoracle; sys.modules['torch'] = None; gradoracle.adapter('torch')"
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert "pip install torch" in result.stderr.splitlines()[-1]


@pytest.mark.parametrize("error", [KeyError, NotImplementedError])
def test_an_exception_in_the_candidate_keeps_its_traceback(error):
    def broken_backward(grad, y, x):
        raise error("mine")

    with pytest.raises(error, match="mine") as raised:
        compare("sin", [X], candidate=kernel(torch.sin, broken_backward))
    assert traceback.extract_tb(raised.tb)[-1].name == "broken_backward"


def test_assert_gradients_takes_the_arguments_of_compare():
    assert inspect.signature(gradoracle.assert_gradients) == inspect.signature(compare)


def test_a_kernels_message_may_name_an_input_that_the_call_lacks():
    def backward(grad, _, x):
        if not grad.any():
            raise RuntimeError("input 7 of the fused call is empty")
        return grad * x.cos()

    sine, tree = kernel(torch.sin, backward), {"w": torch.tensor(GRID, requires_grad=True)}
    report = gradoracle.gradcheck(lambda p: sine(p["w"]), (tree,), raise_exception=False)
    assert report.verdict == "wrong" and "input 7 of the fused call" in str(report)
