"""MLX."""

import numpy as np
import pytest

from gradoracle import adapter, compare

mx = pytest.importorskip("mlx.core")

X = np.array([[0.5, -0.3, 2.0], [1.25, -1.5, 0.75]])


def sine(slope):
    kernel = mx.custom_function(lambda x: mx.sin(x))
    kernel.vjp(lambda x, v, y: v * slope(x))
    return kernel


@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float32", "float64"])
def test_arrays_name_their_framework_and_keep_their_dtype(dtype):
    x = mx.array(X, getattr(mx, dtype))
    report = compare("multiply", [x, x], order=2, mode="both")
    assert (report.verdict, report.framework, report.dtypes) == ("pass", "mlx", (dtype, dtype))


@pytest.mark.parametrize("dtype", [mx.bfloat16, mx.float32], ids=str)
def test_strides_reach_the_candidate(dtype):
    seen = []

    def kernel(x):
        seen.append(adapter("mlx").data(x).strides)
        return -x

    assert compare("negative", [mx.array(X, dtype).T], candidate=kernel).ok
    assert seen[:2] == [(1, 3)] * 2 and len(set(seen)) > 1


def test_a_custom_vjp_is_what_is_checked():
    x = mx.array(X)
    assert compare("sin", [x], candidate=sine(mx.cos)).ok
    (finding,) = compare("sin", [x], candidate=sine(lambda x: 2 * mx.cos(x))).findings
    assert finding.cause == "scale"


def test_a_kernel_may_update_its_argument():
    def kernel(x):
        x *= x
        return x

    assert compare("square", [mx.array(X)], candidate=kernel, order=2, mode="both").ok


def test_missing_rules_are_unsupported():
    assert compare("inv", [mx.eye(2)], candidate=mx.linalg.inv).verdict == "unsupported"
    assert compare("cumprod", [mx.array(X)], mode="forward").verdict == "unsupported"


def test_devices():
    assert compare("sin", [mx.array(X)], framework=adapter("mlx", device="cpu")).ok
    with pytest.raises(ValueError, match="MLX has no device 'tpu'"):
        adapter("mlx", device="tpu")
