"""TensorFlow, and Keras on top of it."""

import jax.numpy as jnp
import numpy as np
import pytest

from gradoracle import adapter, compare

tf = pytest.importorskip("tensorflow")

X = np.array([[0.5, -0.3, 2.0], [1.25, -1.5, 0.75]], np.float32)


def sine(slope):
    @tf.custom_gradient
    def kernel(x):
        return tf.sin(x), lambda v: v * slope(x)

    return kernel


@pytest.mark.parametrize("make", [tf.constant, tf.Variable])
@pytest.mark.parametrize("dtype", ["bfloat16", "float64"])
def test_tensors_and_variables_name_their_framework(make, dtype):
    report = compare("exp", [make(tf.cast(X, dtype))])
    assert (report.verdict, report.framework, report.dtypes) == ("pass", "tensorflow", (dtype,))


def test_keras_functions_layers_and_variables():
    keras = pytest.importorskip("keras")
    x = keras.Variable(X)
    assert compare("silu", [x], candidate=keras.activations.silu, order=2).ok
    layer = keras.layers.LayerNormalization(epsilon=1e-5)
    assert compare("layer_norm", [x], candidate=layer).ok
    assert compare("gelu", [x], candidate=keras.ops.gelu).verdict == "imprecise"  # It uses tanh.


def test_a_custom_gradient_is_what_is_checked():
    x = tf.constant(X)
    assert compare("sin", [x], candidate=sine(tf.cos)).ok
    (finding,) = compare("sin", [x], candidate=sine(lambda x: -tf.cos(x))).findings
    assert finding.cause == "sign"


def test_a_traced_function_is_a_candidate():
    assert compare("tanh", [tf.constant(X)], candidate=tf.function(tf.tanh), order=2).ok


def test_indexed_slices_are_summed_at_every_order():
    def rows(xp_take):
        return lambda x, indices: xp_take(x**3, indices, axis=0)

    inputs = [tf.constant(X), tf.constant([1, 0, 1])]
    assert compare("take", inputs, params={"axis": 0}, order=2).ok
    assert compare(rows(jnp.take), inputs, candidate=rows(tf.gather), order=2).ok


def test_none_is_judged_as_zero():
    assert compare("floor", [tf.constant(X)], order=2).ok
    report = compare("sin", [tf.constant(X)], candidate=lambda x: tf.stop_gradient(tf.sin(x)))
    assert [finding.cause for finding in report.findings] == ["missing"]


def test_a_missing_gradient_or_kernel_is_unsupported():
    report = compare("fmod", [tf.constant(X), tf.constant(X + 3)], candidate=tf.truncatemod)
    assert report.verdict == "unsupported"
    assert "TruncateMod" in str(report)
    for op in "inv", "expm", "fft", "rfft":
        assert compare(op, [tf.eye(2, dtype="bfloat16")]).verdict == "unsupported"


def test_devices():
    assert compare("sin", [X], framework=adapter("tensorflow", device="cpu")).ok
    with pytest.raises(ValueError, match="TensorFlow has no device 'cuda:7'"):
        adapter("tensorflow", device="cuda:7")
