"""A hand-written forward and backward pair."""

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest

from gradoracle import compare

X = np.linspace(-1.5, 1.5, 12).reshape(3, 4)


def sine_backward(v, x):
    return v * np.cos(x)


@pytest.mark.parametrize("dtype", [ml_dtypes.bfloat16, np.float16, np.float32, np.float64])
def test_a_pair_is_judged_in_its_own_dtype(dtype):
    x, seen = X.astype(dtype), set()

    def backward(v, x):
        seen.update([v.dtype, x.dtype])
        return v * np.cos(x)

    assert compare("sin", [x], candidate=(np.sin, backward)).ok
    assert seen == {np.dtype(dtype)}
    (finding,) = compare("sin", [x], candidate=(np.sin, lambda v, x: -v * np.cos(x))).findings
    assert finding.cause == "sign"


def test_params_and_integer_inputs_are_passed_on():
    def backward(v, x, indices, axis):
        gradient = np.zeros_like(x)
        np.add.at(gradient, indices, v)
        return gradient, None

    def overwriting(v, x, indices, axis):
        gradient = np.zeros_like(x)
        gradient[indices] = v
        return gradient, None

    arguments = {"inputs": [X, [2, 0, 2]], "params": {"axis": 0}}
    assert compare("take", candidate=(np.take, backward), **arguments).ok
    assert compare("take", candidate=(np.take, overwriting), **arguments).verdict == "wrong"


def test_complex_gradients_follow_pytorchs_convention():
    z = X + 0.5j
    assert compare("sin", [z], candidate=(np.sin, lambda v, z: v * np.cos(z).conj())).ok
    assert compare("sin", [z], candidate=(np.sin, sine_backward)).verdict == "wrong"


def test_a_kernel_may_write_into_its_arguments_only_by_leave():
    def backward(v, x):
        np.cos(x, out=x)
        x *= v
        v[...] = 0
        return x

    x = X.copy()
    pair = (lambda x: np.sin(x, out=x), backward)
    assert compare("sin", [x], candidate=pair, in_place=True).ok
    report = compare("sin", [x], candidate=pair)
    assert "overwrites input 0 and the cotangent of output 0 without" in str(report)
    np.testing.assert_array_equal(x, X)


def test_a_reused_buffer_hides_nothing():
    buffer = np.empty_like(X)

    def backward(v, x):
        return np.multiply(
            v.ravel("K").reshape(v.shape) if all(v.strides) else v, np.cos(x), buffer
        )

    (finding,) = compare("sin", [X], candidate=(np.sin, backward)).findings
    assert finding.cause == "layout"


def test_inputs_keep_their_strides():
    def as_if_contiguous(x):
        return np.lib.stride_tricks.as_strided(x, x.shape, np.empty_like(x, order="C").strides)

    pair = (np.sin, lambda v, x: v * np.cos(as_if_contiguous(x)))
    for x, probed in (X, True), (X.T, False):
        (finding,) = compare("sin", [x], candidate=pair).findings
        assert finding.cause == "layout" and bool(finding.probe) == probed


def test_python_numbers_count_as_arrays():
    pair = (lambda x: float(x) ** 2, lambda v, x: 2 * float(v) * float(x))
    assert compare("square", [0.3], candidate=pair).ok


def test_a_double_backward_is_the_backward_of_the_backward():
    def gradient(v, x):
        return jax.vjp(jnp.sin, x)[1](v)[0]

    def double_backward(w, v, x):
        return w * np.cos(x), -w * v * np.sin(x)

    assert compare(gradient, [X + 2, X], candidate=(sine_backward, double_backward)).ok


@pytest.mark.parametrize("options", [{"order": 2}, {"mode": "both"}])
def test_what_a_pair_cannot_give_is_unsupported(options):
    assert (
        compare("sin", [X], candidate=(np.sin, sine_backward), **options).verdict == "unsupported"
    )


def test_there_are_no_operators_without_a_pair():
    report = compare("sin", [X], framework="numpy")
    assert report.verdict == "unsupported"
    assert "candidate=(forward, backward)" in str(report)


@pytest.mark.parametrize(
    ("candidate", "error", "message"),
    [
        (np.sin, TypeError, "needs two functions"),
        ((np.sin,), TypeError, "needs two functions"),
        ((np.sin, None), TypeError, "needs two functions"),
        ((np.sin, sine_backward, sine_backward), TypeError, "needs two functions"),
        ((lambda x: None, sine_backward), TypeError, "forward must return NumPy arrays, not None"),
        ((np.sin, lambda v, x: "slope"), TypeError, "backward must return NumPy arrays, .* str"),
        ((np.sin, lambda v, x: (v, v)), ValueError, "one NumPy array per input.* 2 for 1"),
    ],
)
def test_a_wrong_pair_is_named(candidate, error, message):
    with pytest.raises(error, match=message):
        compare("sin", [X], framework="numpy", candidate=candidate)
